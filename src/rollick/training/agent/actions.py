"""Between the env's actions, which may have several parts, and the agent's, which is one tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollick._core.keys import Key
from rollick.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded
from rollick.training.agent.specs import MOST_OPTIONS, EnvSpecs, options_per_entry
from rollick.training.settings.revisions import Revision

MOST_COMBINATIONS = 4096
_NO_BOUND = 1e10  # what MuJoCo writes for a bound that it does not have; others write more


class Choices(nn.Module):
    """A discrete part of an action. Each of its entries is an index, counted from 0."""

    _is_pure = True
    first: Tensor

    def __init__(self, key: Key, spec: TensorSpec) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(spec.shape), spec.dtype
        self.is_one_hot = isinstance(spec, OneHot)
        first = [0]
        if self.is_one_hot:
            self.options = [self.shape[-1]] * math.prod(self.shape[:-1])
        elif isinstance(spec, Binary):
            self.options = [2] * math.prod(self.shape)
        elif isinstance(spec, Bounded):
            first, last = (bound.expand(self.shape).flatten().tolist() for bound in (spec.low, spec.high))
            self.options = [high - low + 1 for low, high in zip(first, last, strict=True)]
        else:
            self.options = options_per_entry(spec) or [MOST_OPTIONS + 1]
        if len(self.options) * max(self.options) > MOST_OPTIONS:
            raise ValueError(
                f"The action {key!r} holds whole numbers with too many values to choose among: {spec}. "
                "Give it narrower bounds, or make it continuous and round it in the env."
            )
        self.size = len(self.options)
        self.register_buffer("first", torch.tensor(first), persistent=False)

    def forward(self, indices: Tensor) -> Tensor:
        """Return the env's form of ``[..., size]`` indices."""
        batch = indices.shape[:-1]
        if self.is_one_hot:
            action = indices.unsqueeze(-1) == torch.arange(self.shape[-1], device=indices.device)
        else:
            action = indices.long() + self.first
        return action.to(self.dtype).reshape(batch + self.shape)

    def invert(self, action: Tensor) -> Tensor:
        """Return the indices of the env's ``action``."""
        batch = action.shape[: action.ndim - len(self.shape)]
        if self.is_one_hot:
            return action.byte().argmax(-1).reshape(*batch, self.size)
        return action.reshape(*batch, self.size).long() - self.first.to(action.device)


class Numbers(nn.Module):
    """A continuous part of an action. It stretches [-1, 1] over each entry's range, and clips to that."""

    _is_pure = True
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, spec: TensorSpec, rules: Revision) -> None:
        super().__init__()
        self.shape = tuple(spec.shape)
        self.size = math.prod(self.shape)
        bounds = (spec.low, spec.high) if isinstance(spec, Bounded) else (-math.inf, math.inf)
        low, high = (torch.as_tensor(bound).double().expand(self.shape).flatten() for bound in bounds)
        if rules.distrusts_large_bounds:
            bounded, nearest = (low > -1e6) & (high < 1e6), torch.zeros_like(low)
        else:
            # Without a range, an entry starts out at the allowed value that is nearest to 0.
            nearest = torch.zeros_like(low).clamp(low, high)
            bounded = torch.maximum(-low, high) < _NO_BOUND * nearest.abs().clamp(min=1)
        self.is_bounded = bool(bounded.all())
        centre = torch.where(bounded, (high + low) / 2, nearest)
        radius = torch.where(bounded & (high > low), (high - low) / 2, nearest.abs().clamp(min=1))
        for name, value in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            if spec.dtype == torch.float64:  # stays on the host, since not every device has it
                setattr(self, name, value.clone())
            else:
                self.register_buffer(name, value.to(spec.dtype), persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        """Return the env's form of ``[..., size]`` numbers."""
        numbers = numbers.to(self.radius.device).to(self.radius.dtype)
        action = (self.centre + self.radius * numbers).clamp(self.low, self.high)
        return action.reshape(numbers.shape[:-1] + self.shape)

    def invert(self, action: Tensor) -> Tensor:
        """Return the numbers in [-1, 1] that stand for the env's ``action``."""
        flat = action.reshape(*action.shape[: action.ndim - len(self.shape)], self.size)
        return ((flat - self.centre.to(flat.device)) / self.radius.to(flat.device)).float()


class Actions(nn.Module):
    """What an agent has to choose, in a form that is the same for every env. A `Head` is built from this.

    The trainer makes it from the env's ``specs`` and the ``rules`` of the run's revision. The env's action may have
    several parts, but the agent's is always one tensor, of one of three kinds:

    - an index below ``options[0]``, if `is_one_choice`;
    - a vector of ``numbers`` entries in [-1, 1], if there are no ``options``;
    - otherwise a float vector, with an index for each of ``options`` and then the numbers.

    Attributes:
        options: For each discrete choice, how many options it has. It is empty for a continuous action.
        numbers: How many continuous entries the action has.
        is_bounded: Whether each continuous entry has a range.
        agents: In a team, how many agents each choose such an action, along the last batch dimension. Otherwise 0.
    """

    _is_pure = True
    combinations: Tensor

    def __init__(self, specs: EnvSpecs, rules: Revision) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            Choices(key, spec) if _is_discrete(spec) else Numbers(spec, rules)
            for key, spec in specs.actions.items()
        )
        self.entry_options = [count for part in self._of_kind(Choices) for count in part.options]
        self.options = self.entry_options
        self.numbers = sum(part.size for part in self._of_kind(Numbers))
        self.is_bounded = all(part.is_bounded for part in self._of_kind(Numbers))
        self.agents = len(specs.team)
        self._is_joint = False
        self._is_plain = [(type(s), s.shape, s.dtype) for s in specs.actions.values()] == [
            (Categorical, (), torch.int64)
        ]

    @property
    def is_one_choice(self) -> bool:
        """Whether the agent's action is a single index."""
        return len(self.options) == 1 and not self.numbers

    @property
    def kind(self) -> str:
        """``"discrete"``, ``"continuous"`` (with bounds), ``"unbounded"`` or ``"mixed"`` (choices and numbers)."""
        if self.options:
            return "mixed" if self.numbers else "discrete"
        return "continuous" if self.is_bounded else "unbounded"

    @property
    def spec(self) -> TensorSpec:
        """The spec of the agent's action."""
        if self.is_one_choice:
            return Categorical(self.options[0])
        size = len(self.options) + self.numbers
        return Unbounded((size,)) if self.options else Bounded(-1.0, 1.0, (size,))

    def join_choices(self) -> None:
        """Make the discrete entries one choice, among all their combinations."""
        if len(self.options) < 2:
            return
        count = math.prod(self.options)
        if count > MOST_COMBINATIONS:
            raise ValueError(
                f"The env's action has {count:,} combinations, and a single choice is among at most "
                f"{MOST_COMBINATIONS:,}. Use ppo, a2c or reinforce, which choose each part on its own."
            )
        combinations = torch.cartesian_prod(*map(torch.arange, self.options))
        self.register_buffer("combinations", combinations, persistent=False)
        self.options, self._is_joint = [count], True

    def forward(self, action: Tensor) -> list[Tensor]:
        """Return the env's action, as a tensor for each of its keys."""
        if self._is_plain:
            return [action]
        if self.is_one_choice:
            action = self.combinations[action] if self._is_joint else action.unsqueeze(-1)
        starts, parts = {Choices: 0, Numbers: len(self.entry_options)}, []
        for part in self._of_kind(nn.Module):
            parts.append(part(action.narrow(-1, starts[type(part)], part.size)))
            starts[type(part)] += part.size
        return parts

    def invert(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the agent's action that stands for the env's."""
        if self._is_plain:
            return parts[0]
        inverted = [part.invert(action) for part, action in zip(self._of_kind(nn.Module), parts, strict=True)]
        if not self.is_one_choice:
            indices_first = sorted(inverted, key=torch.is_floating_point)
            return torch.cat([part.float() for part in indices_first], -1)
        strides = [math.prod(self.entry_options[after + 1 :]) for after in range(len(self.entry_options))]
        indices = torch.cat(inverted, -1)
        return (indices * indices.new_tensor(strides)).sum(-1)

    def _of_kind(self, kind: type) -> list:
        return [part for part in self.parts if isinstance(part, kind)]


def _is_discrete(spec: TensorSpec) -> bool:
    return (
        isinstance(spec, (Categorical, MultiCategorical, OneHot, Binary)) or not spec.dtype.is_floating_point
    )
