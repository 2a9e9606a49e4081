import math

import numpy as np
import pytest
from scipy import stats

from rollick.training.results.statistics import (
    bootstrap_interval,
    estimate,
    interquartile_mean,
    probability_of_beating,
)

RETURNS = [212.0, 500.0, 97.5, 431.0, 500.0, 388.0, 465.5, 301.0, 479.0, 150.0]
OTHERS = [120.0, 500.0, 64.0, 301.0, 255.0, 410.0, 18.0]


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    middle = sorted(RETURNS)[2:8]
    assert estimate(RETURNS, interquartile_mean).value == pytest.approx(sum(middle) / 6)
    assert estimate([1, 2, 9], interquartile_mean).value == 4


@pytest.mark.parametrize("statistic", [np.mean, interquartile_mean])
def test_the_interval_is_scipys_percentile_one_at_the_expanded_level(statistic):
    # For ten seeds, sqrt(10 / 9) times Student's 2.262 is 2.385 deviations, which leaves 0.855% at each end.
    options = {"confidence_level": 0.9829, "method": "percentile", "n_resamples": 200_000, "rng": 1}
    expected = stats.bootstrap((RETURNS,), statistic, **options).confidence_interval
    assert estimate(RETURNS, statistic)[1:] == pytest.approx(tuple(expected), rel=0.03)
    assert estimate(RETURNS[::-1], statistic) == estimate(RETURNS, statistic)


def test_the_probability_of_beating_counts_pairs_and_half_of_the_ties():
    wins = sum((ours > theirs) + (ours == theirs) / 2 for ours in RETURNS for theirs in OTHERS)
    assert probability_of_beating(RETURNS, OTHERS) == (wins / 70, stats.mannwhitneyu(RETURNS, OTHERS).pvalue)
    assert probability_of_beating([4, 5, 6], [1, 2, 3]) == pytest.approx((1, 2 / math.comb(6, 3)))
    assert probability_of_beating([500] * 5, [500] * 5) == (0.5, 1)


def test_one_seed_has_no_interval_and_equal_seeds_a_point():
    assert math.isnan(estimate([3.0]).low) and estimate([500.0] * 5) == (500, 500, 500)


@pytest.mark.parametrize(
    ("returns", "statistic", "least", "most"),
    [
        (stats.norm(300, 50), np.mean, 0.93, 0.97),
        (stats.norm(300, 50), interquartile_mean, 0.93, 0.98),
        (stats.beta(0.5, 0.5, scale=500), np.mean, 0.93, 0.97),  # a seed either learns or does not
        (stats.beta(3, 1, scale=500), interquartile_mean, 0.93, 0.98),  # most come near the ceiling
    ],
)
def test_at_ten_seeds_the_interval_holds_the_truth_about_95_times_in_100(returns, statistic, least, most):
    truth = statistic(returns.ppf(np.linspace(0, 1, 20_001)[1:-1]))
    low, high = bootstrap_interval(returns.rvs((10, 1500), random_state=0), statistic, resamples=1000)
    assert least <= np.mean((low <= truth) & (truth <= high)) <= most
