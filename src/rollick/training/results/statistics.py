"""Statistics over seeds. SciPy takes a second to import, so that waits until it is needed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

FEWEST_SEEDS = 5
"""With fewer, even the range of the values misses the true median more than one time in eight."""

Statistic = Callable[..., np.ndarray]


class Estimate(NamedTuple):
    """A statistic over seeds, with its 95% confidence interval.

    Attributes:
        value: The statistic, such as the mean return.
        low: The lower end of the interval, or NaN if there is only one seed.
        high: The upper end, or NaN if there is only one seed.
    """

    value: float
    low: float
    high: float


def interquartile_mean(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the mean without the lowest and the highest quarter (Agarwal et al., 2021)."""
    from scipy import stats

    return stats.trim_mean(values, 0.25, axis=axis)


def estimate(values: Sequence[float], statistic: Statistic = np.mean) -> Estimate:
    """Return a statistic of one value for each seed."""
    ordered = np.sort(np.asarray(values, float))  # so that the order of the seeds does not matter
    low, high = bootstrap_interval(ordered, statistic)
    return Estimate(float(statistic(ordered, axis=0)), float(low), float(high))


def bootstrap_interval(
    values: np.ndarray, statistic: Statistic = np.mean, resamples: int = 10_000
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ends of the 95% interval of a statistic over the first dimension, which is the seeds.

    A plain percentile interval is too narrow for few seeds: at ten, it holds the mean nine times in ten. This
    is the expanded one (Hesterberg, 2015), which reads percentiles as far out as Student's t would reach.
    """
    from scipy import stats

    count = len(values)
    if count < 2:
        return np.full(values.shape[1:], math.nan), np.full(values.shape[1:], math.nan)
    reach = math.sqrt(count / (count - 1)) * stats.t.ppf(0.975, count - 1)
    found = stats.bootstrap(
        (values,),
        statistic,
        n_resamples=resamples,
        batch=max(1, 2**22 // values.size),
        confidence_level=1 - 2 * max(stats.norm.sf(reach), 1e-9),
        method="percentile",
        rng=0,
    )
    return found.confidence_interval.low, found.confidence_interval.high


def probability_of_beating(first: Sequence[float], second: Sequence[float]) -> tuple[float, float]:
    """Return how often a seed of ``first`` beats one of ``second``, a tie counting half, and that share's p-value.

    Both are from the two-sided Mann-Whitney test.
    """
    from scipy import stats

    if len({*first, *second}) == 1:  # the test has nothing to rank
        return 0.5, 1.0
    test = stats.mannwhitneyu(first, second)
    return float(test.statistic) / (len(first) * len(second)), float(test.pvalue)
