"""Standardising by running statistics. Only the loop counts, and workers get the result with the weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick._core.moments import Moments, merge_moments, moments_of
from rollick.training.settings.revisions import Revision

_LIMIT = 10.0
_EPSILON = 1e-8


class Standardizer(nn.Module):
    """Shifts and scales a vector. Past ten deviations it grows as a logarithm, so that outliers stay apart.

    Flags stay 0 or 1. Standardised, a rare one would drown the other inputs.
    """

    _is_pure = True
    shift: Tensor
    scale: Tensor

    def __init__(self, size: int, rules: Revision, flags: tuple[tuple[int, int], ...] = ()) -> None:
        super().__init__()
        self.clips = rules.clips_normalized_values
        self._flags = () if rules.standardizes_flags else flags  # where each stretch of them starts and ends
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def forward(self, vectors: Tensor) -> Tensor:
        standardized = (vectors - self.shift) * self.scale
        clipped = standardized.clamp(-_LIMIT, _LIMIT)
        if self.clips:
            return clipped
        return clipped * (1 + (standardized - clipped).abs().log1p() / _LIMIT)

    def follow(self, moments: Moments) -> None:
        """Standardise by these moments from now on."""
        shift, scale = moments.mean.copy(), (moments.variance + _EPSILON) ** -0.5
        for start, end in self._flags:
            shift[start:end], scale[start:end] = 0, 1
        self.shift.copy_(torch.from_numpy(shift.astype(np.float32)))
        self.scale.copy_(torch.from_numpy(scale.astype(np.float32)))


class RunningMoments:
    """The count, mean and variance of all vectors so far. They are float64, and so are kept on the host."""

    def __init__(self, size: int) -> None:
        self.moments = Moments(0, np.zeros(size), np.ones(size))

    def update(self, vectors: np.ndarray) -> Moments:
        """Count each of ``vectors``, which may have any batch dimensions, once."""
        with np.errstate(invalid="ignore"):
            latest = moments_of(vectors.reshape(-1, len(self.moments.mean)).astype(np.float64))
        if not np.isfinite(latest.mean).all():
            raise FloatingPointError("The env gave a NaN or an infinity, which would spoil the statistics.")
        self.moments = merge_moments(self.moments, latest)
        return self.moments

    def state_dict(self) -> dict[str, Any]:
        """Return the three moments by name."""
        return self.moments._asdict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.moments = Moments(**state)


class RewardNormalizer:
    """Divides rewards by the running deviation of the discounted sum of each episode's rewards so far."""

    def __init__(self, rows: tuple[int, ...], gamma: float, rules: Revision) -> None:
        self.gamma = gamma
        self.clips = rules.clips_normalized_values
        self.statistics = RunningMoments(1)
        self.sums = np.zeros((*rows, 1))

    def __call__(self, reward: Tensor, done: Tensor) -> Tensor:
        """Count and scale the next ``[rows, steps, 1]`` rewards, or a team's ``[rows, steps, agents, 1]``."""
        sums = reward.numpy(force=True).astype(np.float64).swapaxes(0, 1).copy()
        for step_sums, goes_on in zip(sums, ~done.numpy(force=True).swapaxes(0, 1), strict=True):
            step_sums += self.gamma * self.sums
            self.sums = step_sums * goes_on
        _, mean, variance = self.statistics.update(sums)
        deviation = (variance.item() + _EPSILON) ** 0.5
        if self.clips:
            return (reward / deviation).clamp(-_LIMIT, _LIMIT)
        # Returns that hardly vary, such as 100 or 101, would otherwise become too large for the critic to reach.
        return reward / max(deviation, abs(mean.item()) / _LIMIT)

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics and the open episodes' sums."""
        return {"statistics": self.statistics.state_dict(), "sums": self.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.statistics.load_state_dict(state["statistics"])
        self.sums = state["sums"]
