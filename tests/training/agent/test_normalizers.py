import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollick._core.moments import Moments
from rollick.data import Binary, Categorical, Unbounded
from rollick.training.agent.inputs import Inputs
from rollick.training.agent.normalizers import RewardNormalizer, RunningMoments, Standardizer
from rollick.training.runs.config import make_settings
from rollick.training.settings.revisions import Revision


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_statistics_are_those_of_all_samples_however_they_were_batched(sizes):
    samples = 100 + torch.randn(sum(sizes), 2)
    running = RunningMoments(2)
    for part in samples.split(sizes):
        running.update(part.numpy())
    np.testing.assert_allclose(running.moments.mean, samples.double().mean(0))
    np.testing.assert_allclose(running.moments.variance, samples.double().var(0, correction=0), atol=1e-12)


def test_a_nan_leaves_the_statistics_as_they_were():
    running = RunningMoments(1)
    with pytest.raises(FloatingPointError, match="NaN"):
        running.update(np.array([[1.0], [np.nan]]))
    assert running.moments[:2] == (0, 0)


def test_outliers_stay_apart_and_in_order():
    values = torch.tensor([[-1e6], [-50.0], [-10.0], [3.0], [50.0], [60.0], [1e6]])
    standardized = Standardizer(1, Revision())(values).flatten()
    assert standardized[2:4].tolist() == [-10, 3]
    assert (standardized.diff() > 0).all() and standardized.abs().max() < 25


def test_the_discounted_sum_restarts_with_each_episode_and_not_with_each_batch():
    normalizer = RewardNormalizer((1,), 0.5, Revision())
    normalizer(torch.ones(1, 3, 1), torch.tensor([[[False], [True], [False]]]))
    scaled = normalizer(torch.ones(1, 1, 1), torch.tensor([[[False]]]))
    assert scaled.item() == pytest.approx(4)  # the sums are 1, 1.5, 1 and 1.5


@pytest.mark.parametrize(("low", "high", "steps"), [(5, 6, 1), (100, 101, 1), (1, 1.4, 200), (7, 7, 1)])
def test_rewards_keep_their_ratio_and_a_size_that_a_critic_can_reach(low, high, steps):
    reward, done = torch.zeros(2, steps, 1), torch.zeros(2, steps, 1, dtype=torch.bool)
    reward[:, -1, 0], done[:, -1] = torch.tensor([low, high]), True
    first, second = RewardNormalizer((2,), 0.99, Revision())(reward, done)[:, -1, 0].tolist()
    assert second / first == pytest.approx(high / low)
    assert 1 < first < 20


def test_flags_and_indices_are_not_standardised():
    settings = make_settings("ppo", "any", {"normalize_observations": True})
    inputs = Inputs([Categorical(3), Unbounded((1,)), Binary(shape=(2,))], settings)
    inputs.standardizer.follow(Moments(9, np.full(6, 0.01), np.full(6, 0.01)))
    (vector,) = inputs([torch.tensor([2]), torch.tensor([[0.51]]), torch.tensor([[1, 0]])])
    assert vector[0].tolist() == pytest.approx([0, 0, 1, 5, 1, 0], abs=1e-4)
