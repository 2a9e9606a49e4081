"""Adam over flat arrays."""

import numpy as np

from rollick._kernels.jit import kernel


@kernel
def adam_changes(
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    scale: float,
    beta1: float,
    beta2: float,
    step_size: float,
    eps: float,
) -> None:
    """Move both moments towards ``scale * gradient``, and overwrite ``gradient`` with the weights' change."""
    number = gradient.dtype.type  # all arithmetic in one dtype, or the loop is not vectorised in it
    factor, rate, offset = number(scale), number(-step_size), number(eps)
    fresh1, kept2, fresh2 = number(1 - beta1), number(beta2), number(1 - beta2)
    zero, tiny = number(0), number(1e-30)
    for at in range(gradient.size):
        scaled = gradient[at] * factor
        first = mean[at] + fresh1 * (scaled - mean[at])
        second = kept2 * square[at] + fresh2 * scaled * scaled
        # A dead unit's moments would decay into subnormal numbers, on which arithmetic is many times slower.
        idle = abs(first) < tiny
        mean[at] = zero if idle else first
        square[at] = zero if idle & (second < tiny) else second
        gradient[at] = rate * first / (np.sqrt(second) + offset)
