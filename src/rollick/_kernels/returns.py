"""The reverse scan behind every return estimator."""

import numpy as np

from rollick._kernels.jit import kernel


@kernel
def scan_returns(
    gamma: np.ndarray,
    lmbda: np.ndarray,
    value: np.ndarray,
    next_value: np.ndarray,
    reward: np.ndarray,
    done: np.ndarray,
    terminated: np.ndarray,
    steps: int,
    stride: int,
    as_advantage: bool,
    out: np.ndarray,
) -> None:
    """Fill ``out`` with GAE's advantages, or else with λ-returns, for which ``value`` is not used.

    Every array is the flat form of ``[rows, steps, stride]``; ``gamma`` and ``lmbda`` may hold one number.
    """
    # Unsigned indices spare numba its test for negative ones.
    gamma_varies, lmbda_varies = np.uint64(gamma.size > 1), np.uint64(lmbda.size > 1)
    zero = out.dtype.type(0)
    for start in range(0, out.size, steps * stride):
        for first in range(start, start + stride):
            later = zero
            for step in range(steps - 1, -1, -1):
                at = np.uint64(first + step * stride)
                # Every load comes before its condition, so that endings cost no mispredicted branch.
                ahead, here, ended = next_value[at], value[at], terminated[at]
                discount = gamma[at * gamma_varies]
                cut = done[at] | ended | (step == steps - 1)
                decay = discount * lmbda[at * lmbda_varies]
                decay = zero if cut else decay
                ahead = zero if ended else ahead
                if as_advantage:
                    own = reward[at] + discount * ahead - here
                else:
                    own = reward[at] + (discount - decay) * ahead
                later = own + decay * (zero if cut else later)
                out[at] = later


@kernel
def one_step_returns(
    gamma: np.ndarray, next_value: np.ndarray, reward: np.ndarray, terminated: np.ndarray, out: np.ndarray
) -> None:
    """Fill ``out`` with TD(0) returns. All arrays are flat, and ``gamma`` holds one number."""
    discount, zero = gamma[0], out.dtype.type(0)
    for at in range(out.size):
        ahead = next_value[at]
        out[at] = reward[at] + discount * (zero if terminated[at] else ahead)
