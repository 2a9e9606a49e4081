import numpy as np
import pytest
import torch

from rollick._core.moments import Moments, merge_moments, moments_of


@pytest.mark.parametrize("decay", [1.0, 0.9])
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_merged_moments_are_the_weighted_moments_of_all_rows(kind, decay):
    random = np.random.default_rng(0)
    batches = [1e6 + random.normal(size=(rows, 3)) for rows in (1, 7, 2, 30)]
    moments = Moments(kind(np.zeros(())), kind(np.zeros(3)), kind(np.ones(3)))
    for batch in batches:
        moments = merge_moments(moments, moments_of(kind(batch)), decay)

    rows = np.concatenate(batches)
    weights = np.concatenate([np.full(len(batch), decay ** (3 - at)) for at, batch in enumerate(batches)])
    mean = np.average(rows, 0, weights)
    np.testing.assert_allclose(np.asarray(moments.count), weights.sum())
    np.testing.assert_allclose(np.asarray(moments.mean), mean, rtol=1e-14)
    np.testing.assert_allclose(
        np.asarray(moments.variance), np.average((rows - mean) ** 2, 0, weights), rtol=1e-8
    )
