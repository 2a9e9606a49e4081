"""A normal distribution that is cut off at an action's bounds."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.special import log_ndtr, ndtri

from rollick.modules.distributions.continuous import Normal
from rollick.modules.distributions.interval import Interval, like


class TruncatedNormal(Distribution):
    """A normal distribution with no mass outside ``[low, high]``. The last dimension makes one action.

    It works with logarithms, in float64 where the device has it, so it stays accurate when ``loc`` lies many
    standard deviations outside the bounds.

    Args:
        loc: The mean of the normal distribution, before it is cut off.
        scale: Its standard deviation.
        upscale: The limit that ``tanh_loc`` puts on ``loc``.
        low: The lower bound: one finite number, or one for each entry of the action.
        high: The upper bound, given in the same way.
        tanh_loc: Replace ``loc`` with ``upscale * tanh(loc / upscale)``, so that it cannot grow without
            limit.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        upscale: float = 5.0,
        low: Any = -1.0,
        high: Any = 1.0,
        tanh_loc: bool = False,
    ) -> None:
        normal = Normal(upscale * (loc / upscale).tanh() if tanh_loc else loc, scale)
        self.loc, self.scale = normal.loc, normal.scale
        # A plan works out the interval once, and passes it as `low`.
        interval = low if isinstance(low, Interval) else Interval(low, high)
        self.low, self.high = like(interval.low, self.loc), like(interval.high, self.loc)
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=False)
        wide = torch.float32 if self.loc.is_mps else torch.float64
        self._loc, scale = self.loc.to(wide), self.scale.to(wide)
        # A value is loc + step * z, for a standard normal z between a and b. The sign of the step puts them
        # on the lower side, where the distribution function keeps its precision.
        self._is_mirrored = self._loc < like(interval.centre, self._loc)
        self._step = torch.where(self._is_mirrored, -scale, scale)
        ends = (self.low - self._loc) / self._step, (self.high - self._loc) / self._step
        self._a, self._b = torch.minimum(*ends), torch.maximum(*ends)
        self._log_cdf_a, self._log_cdf_b = log_ndtr(self._a), log_ndtr(self._b)
        self._log_mass = self._log_cdf_b + (-(self._log_cdf_a - self._log_cdf_b).expm1()).log()

    @property
    def support(self) -> constraints.Constraint:
        """The closed interval from ``low`` to ``high``."""
        return constraints.independent(constraints.interval(self.low, self.high), len(self.event_shape))

    @property
    def mode(self) -> Tensor:
        """The allowed value nearest to ``loc``."""
        return self.loc.clamp(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        """The mean, which lies within the bounds."""
        return self._value_at(self._moments()[0])

    deterministic_sample = mean

    @property
    def variance(self) -> Tensor:
        """The variance of each entry."""
        first, second = self._moments()
        return (self._step.square() * (second - first.square()).clamp_min(0)).to(self.loc.dtype)

    def entropy(self) -> Tensor:
        """Return the entropy, in closed form."""
        return -self._log_density(self._moments()[1])

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of ``value``, which is minus infinity outside the bounds."""
        is_outside = (value < self.low) | (value > self.high)
        return self._log_density(
            torch.where(is_outside, math.inf, ((value - self._loc) / self._step).square())
        )

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return a sample through which gradients reach ``loc`` and ``scale``.

        ``sample_shape`` adds leading dimensions.
        """
        share = torch.rand((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        edge = torch.finfo(self._loc.dtype).eps
        share = share.to(self._loc.dtype).clamp(edge, 1 - edge)
        share = torch.where(self._is_mirrored, 1 - share, share)
        log_cdf = torch.logaddexp(self._log_cdf_a + (-share).log1p(), self._log_cdf_b + share.log())
        with torch.no_grad():
            # Where the probability underflows, the tail's asymptote stands in for the inverse.
            underflows = log_cdf < math.log(torch.finfo(log_cdf.dtype).tiny)
            asymptote = -(-2 * log_cdf - (-4 * math.pi * log_cdf).log()).sqrt()
            guess = torch.where(underflows, asymptote, ndtri(log_cdf.exp())).clamp(self._a, self._b)
        # One step of Newton's method refines the guess, and gives it its gradient.
        reached = log_ndtr(guess)
        return self._value_at(guess + (log_cdf - reached) * (reached - _log_pdf(guess.square())).exp())

    def _value_at(self, z: Tensor) -> Tensor:
        return (self._loc + self._step * z).to(self.loc.dtype).clamp(self.low, self.high)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Return the means of z and of z²."""
        at_a, at_b = [(_log_pdf(end.square()) - self._log_mass).exp() for end in (self._a, self._b)]
        return at_a - at_b, 1 + self._a * at_a - self._b * at_b

    def _log_density(self, z_squared: Tensor) -> Tensor:
        each = _log_pdf(z_squared) - self._log_mass - self._step.abs().log()
        return (each.sum(-1) if self.event_shape else each).to(self.loc.dtype)

    def __repr__(self) -> str:
        return f"TruncatedNormal(shape={tuple(self.loc.shape)}, low={self.low}, high={self.high})"


def _log_pdf(z_squared: Tensor) -> Tensor:
    return -(z_squared + math.log(2 * math.pi)) / 2
