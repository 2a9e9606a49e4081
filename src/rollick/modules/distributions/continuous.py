"""Distributions over real actions, as plain formulas with no validation or transform stack."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints
from torch.nn.functional import softplus

from rollick.modules.distributions.interval import Interval, like

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_LOG_FOUR = math.log(4)


class Normal(distributions.Normal):
    """Torch's `Normal` without its set-up cost. Plans use it in that one's place."""

    def __init__(self, loc: Tensor, scale: Tensor | float) -> None:
        if not (isinstance(loc, Tensor) and isinstance(scale, Tensor) and loc.shape == scale.shape):
            if loc is None or scale is None:
                raise TypeError("A normal distribution needs both loc and scale, and one of them is None.")
            loc, scale = distributions.utils.broadcast_all(loc, scale)
        self.loc, self.scale = loc, scale
        Distribution.__init__(self, loc.shape, validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.loc

    def noise(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return standard normal noise of a sample's shape."""
        return torch.randn((*sample_shape, *self.batch_shape), dtype=self.loc.dtype, device=self.loc.device)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.addcmul(self.loc, self.noise(sample_shape), self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return -_LOG_ROOT_TWO_PI - self.neg_log_prob((value - self.loc) / self.scale)

    def neg_log_prob(self, noise: Tensor) -> Tensor:
        """Return minus the log-density at ``loc + scale * noise``, up to a constant."""
        return torch.addcmul(self.scale.log(), noise, noise, value=0.5)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Normal":
        return Normal(self.loc.expand(batch_shape), self.scale.expand(batch_shape))


class ClippedNormal(Normal):
    """A normal distribution whose samples its actor clips to ``[low, high]`` (Fujita and Maeda, 2018).

    A value on a bound stands for all that lie past it, so it is scored by their probability.
    """

    def __init__(self, loc: Tensor, scale: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(loc, scale)
        self.low, self.high = low, high

    def log_prob(self, value: Tensor) -> Tensor:
        noise = (value - self.loc) / self.scale
        is_low, is_high = value == self.low.to(value), value == self.high.to(value)
        log_tail = torch.special.log_ndtr(torch.where(is_low, noise, -noise))
        return torch.where(is_low | is_high, log_tail, -_LOG_ROOT_TWO_PI - self.neg_log_prob(noise))

    def expand(self, batch_shape: Any, _instance: Any = None) -> "ClippedNormal":
        return ClippedNormal(
            self.loc.expand(batch_shape), self.scale.expand(batch_shape), self.low, self.high
        )


def clipped(distribution: Distribution, low: Tensor, high: Tensor) -> Distribution:
    """Return a normal ``distribution``, which this may change, as a `ClippedNormal`, and any other as it is."""
    if isinstance(distribution, distributions.Independent):
        distribution.base_dist = clipped(distribution.base_dist, low, high)
    elif type(distribution) in (Normal, distributions.Normal):
        return ClippedNormal(distribution.mean, distribution.stddev, low, high)
    return distribution


class IndependentNormal(distributions.Independent):
    """A normal distribution over actions whose entries are independent. Its samples have no bounds.

    Args:
        loc: The mean of each entry.
        scale: The standard deviation of each entry.
        upscale: The limit that ``tanh_loc`` puts on ``loc``.
        tanh_loc: Replace ``loc`` with ``upscale * tanh(loc / upscale)``, so that it cannot grow without
            limit.
        event_dim: How many trailing dimensions make one action. Log-probabilities are summed over them.
    """

    def __init__(
        self, loc: Tensor, scale: Tensor, upscale: float = 5.0, tanh_loc: bool = False, event_dim: int = 1
    ) -> None:
        self.base_dist = Normal(upscale * (loc / upscale).tanh() if tanh_loc else loc, scale)
        self.reinterpreted_batch_ndims = event_dim
        Distribution.__init__(self, *_split_shape(self.base_dist.loc, event_dim), validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mean."""
        return self.base_dist.loc

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of ``value``."""
        return _sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        """Return the entropy, in closed form."""
        return _sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)


class Squashed(Distribution):
    """A distribution whose values have gone through ``tanh`` and been stretched to ``(low, high)``."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    has_rsample = True

    def __init__(self, centre: Tensor, low: Any, high: Any, event_dims: int, strictly_inside: bool) -> None:
        # A plan works out the interval once, and passes it as `low`.
        self.interval = low if isinstance(low, Interval) else Interval(low, high)
        self.strictly_inside = strictly_inside
        super().__init__(*_split_shape(centre, event_dims), validate_args=False)
        self._centre = centre

    @property
    def low(self) -> Tensor | float:
        """The lower bound."""
        return self.interval.low

    @property
    def high(self) -> Tensor | float:
        """The upper bound."""
        return self.interval.high

    @property
    def support(self) -> constraints.Constraint:
        """The closed interval from ``low`` to ``high``."""
        return constraints.independent(constraints.interval(self.low, self.high), len(self.event_shape))

    @property
    def deterministic_sample(self) -> Tensor:
        """The value that no noise gives, which is the median."""
        return self.interval.squash(self._centre, self.strictly_inside)

    median = deterministic_sample

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self._centre.shape)}, low={self.low}, high={self.high})"


class TanhNormal(Squashed):
    """A normal distribution squashed by ``tanh`` into ``(low, high)``, as in SAC.

    It remembers what its latest sample was before squashing, so `log_prob` is exact for that sample even
    where ``tanh`` has rounded to 1. Any other value on a bound is scored as if it lay just inside.

    Args:
        loc: The mean of the normal distribution, before squashing.
        scale: Its standard deviation.
        upscale: The limit that ``tanh_loc`` puts on ``loc``.
        low: The lower bound: one finite number, or one for each entry of the action.
        high: The upper bound, given in the same way.
        event_dims: How many trailing dimensions make one action, over which log-probabilities are summed. The
            default is 1, or 0 for a scalar.
        tanh_loc: Replace ``loc`` with ``upscale * tanh(loc / upscale)``, so that it cannot grow without
            limit.
        safe_tanh: Keep samples strictly inside the bounds.

    Example:
        >>> import torch
        >>> from rollick.modules import TanhNormal
        >>> distribution = TanhNormal(torch.zeros(8, 2), torch.ones(8, 2), low=0.0, high=4.0)
        >>> action = distribution.rsample()
        >>> action.shape, distribution.log_prob(action).shape
        (torch.Size([8, 2]), torch.Size([8]))
        >>> distribution.deterministic_sample[0]
        tensor([2., 2.])
    """

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor,
        upscale: float = 5.0,
        low: Any = -1.0,
        high: Any = 1.0,
        event_dims: int | None = None,
        tanh_loc: bool = False,
        safe_tanh: bool = True,
    ) -> None:
        normal = Normal(loc, scale)
        if event_dims is None:
            event_dims = min(1, normal.loc.ndim)
        super().__init__(normal.loc, low, high, event_dims, safe_tanh)
        if tanh_loc:
            self._centre = upscale * (normal.loc / upscale).tanh()
            normal = Normal(self._centre, normal.scale)
        self.root_dist = normal
        self.loc, self.scale = normal.loc, normal.scale
        self._latest: tuple[Tensor, Tensor] | None = None

    @property
    def mode(self) -> Tensor:
        """Not available: the density may have two peaks, and neither has a closed form."""
        raise NotImplementedError(
            "TanhNormal's mode has no closed form. Use deterministic_sample, or ExplorationType.DETERMINISTIC."
        )

    @property
    def deterministic_sample(self) -> Tensor:
        """The value that no noise gives, which is the median."""
        return self._remembered(self.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return a sample through which gradients reach ``loc`` and ``scale``.

        ``sample_shape`` adds leading dimensions.
        """
        return self._remembered(self.root_dist.rsample(sample_shape))

    def _remembered(self, unsquashed: Tensor) -> Tensor:
        sample = self.interval.squash(unsquashed, self.strictly_inside)
        self._latest = sample, unsquashed
        return sample

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """Return a sample, as `rsample` does for ``sample_shape``, and its exact log-density."""
        noise = self.root_dist.noise(sample_shape)
        unsquashed = torch.addcmul(self.loc, noise, self.scale)
        return self.interval.squash(unsquashed, self.strictly_inside), self._log_density(unsquashed, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of ``value``."""
        if self._latest is None or value is not self._latest[0]:
            return self.stored_log_prob(value)
        unsquashed = self._latest[1]
        return self._log_density(unsquashed, (unsquashed - self.loc) / self.scale)

    def stored_log_prob(self, value: Tensor) -> Tensor:
        """Return the log-density of ``value`` without the memory of the latest sample, as a loss later finds it."""
        unsquashed = self.interval.unsquash(value)
        return self._log_density(unsquashed, (unsquashed - self.loc) / self.scale)

    def _log_density(self, unsquashed: Tensor, noise: Tensor) -> Tensor:
        # log(1 - tanh(x)²) = log 4 - 2 log(exp(x) + exp(-x)), which stays exact for large x. Written with
        # softplus, its backward pass takes a third of the operations that logaddexp's does.
        log_sum = unsquashed.sub(softplus(unsquashed, beta=-2, threshold=40), alpha=2)
        neg_log_prob = self.root_dist.neg_log_prob(noise).sub(log_sum, alpha=2)
        constant = -_LOG_ROOT_TWO_PI - _LOG_FOUR - like(self.interval.log_radius, noise)
        return _sum_last(torch.rsub(neg_log_prob, constant), len(self.event_shape))


class TanhDelta(Squashed):
    """A deterministic action as a distribution, with all its mass on one point between ``low`` and ``high``.

    The point is ``tanh(param + midpoint)``, stretched from (-1, 1) to the bounds, where ``midpoint`` is the
    middle of the bounds.

    Args:
        param: The network's output, before squashing.
        low: The lower bound: one finite number, or one for each entry of the action.
        high: The upper bound, given in the same way.
        event_dims: How many trailing dimensions make one action.
        atol: The absolute tolerance within which `log_prob` takes a value to be the point.
        rtol: The relative tolerance for the same, as in ``torch.isclose``.
        safe: Keep the point strictly inside the bounds.
    """

    def __init__(
        self,
        param: Tensor,
        low: Any = -1.0,
        high: Any = 1.0,
        event_dims: int = 1,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        safe: bool = True,
    ) -> None:
        super().__init__(param, low, high, min(event_dims, param.ndim), safe)
        if not self.interval.is_centred:
            self._centre = param + like(self.interval.centre, param)
        self.param, self.atol, self.rtol = param, atol, rtol

    mode = mean = Squashed.deterministic_sample

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return the point, repeated along the leading dimensions ``sample_shape``."""
        point = self.deterministic_sample
        return point.expand((*sample_shape, *point.shape)) if sample_shape else point

    def log_prob(self, value: Tensor) -> Tensor:
        """Return infinity where ``value`` is the point, and minus infinity elsewhere."""
        misses = ~torch.isclose(value, self.deterministic_sample, self.rtol, self.atol)
        return torch.where(_sum_last(misses, len(self.event_shape)) > 0, -math.inf, math.inf).to(value.dtype)


def _split_shape(parameter: Tensor, event_dims: int) -> tuple[torch.Size, torch.Size]:
    shape = parameter.shape
    batch_dims = len(shape) - event_dims
    if batch_dims < 0:
        raise ValueError(f"Parameters of shape {tuple(shape)} cannot have {event_dims} event dimensions.")
    return shape[:batch_dims], shape[batch_dims:]


def _sum_last(values: Tensor, dims: int) -> Tensor:
    if dims == 1:
        return values.sum(-1)
    return values.sum(tuple(range(-dims, 0))) if dims else values
