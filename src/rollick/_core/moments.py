"""Running statistics, as pure functions that take NumPy arrays or tensors."""

from typing import NamedTuple

from rollick._core.arrays import Array


class Moments(NamedTuple):
    """How many rows have been seen, and their mean and population variance.

    ``count`` is a number, or an array of the same kind as the others. With a count of 0, the mean and variance
    may be any finite values: the first rows replace them.
    """

    count: Array
    mean: Array
    variance: Array


def moments_of(rows: Array) -> Moments:
    """Return the moments of ``rows``, which is ``[n, ...]`` with ``n`` at least 1, in its own float dtype."""
    mean = rows.mean(0)
    return Moments(len(rows), mean, ((rows - mean) ** 2).mean(0))


def merge_moments(earlier: Moments, latest: Moments, decay: float = 1.0) -> Moments:
    """Return the moments of two sets of rows together (Chan, Golub and LeVeque, 1979).

    Each earlier row's weight is first multiplied by ``decay``. Nothing here waits for a device, and so nothing
    looks for a NaN: the caller must, before it keeps the result.
    """
    count = earlier.count * decay + latest.count
    share, gap = latest.count / count, latest.mean - earlier.mean
    variance = (1 - share) * (earlier.variance + share * gap**2) + share * latest.variance
    return Moments(count, earlier.mean + share * gap, variance)
