"""The step of a plan that builds a distribution, and chooses an action from it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from tensordict.nn.utils import composite_lp_aggregate
from torch import Tensor
from torch.distributions import Distribution

from rollick._core.compat.tensordict import choose_from, samples_plainly
from rollick._core.exploration import ExplorationType, exploration_type
from rollick._core.keys import Key, join, key_list, path_of, sibling
from rollick.data.specs import Bounded, TensorSpec
from rollick.modules._plans.step import Step
from rollick.modules.distributions.continuous import Normal, TanhDelta, TanhNormal, clipped
from rollick.modules.distributions.discrete import Categorical
from rollick.modules.distributions.interval import Interval
from rollick.modules.distributions.truncated import TruncatedNormal

_LEAN_TWINS: dict[Any, type] = {
    torch.distributions.Categorical: Categorical,
    torch.distributions.Normal: Normal,
}


class Head(NamedTuple):
    """One part of an action, with a distribution of its own."""

    name: Key | None
    """Where its parameters lie in a ``CompositeDistribution``'s, or None outside one."""
    kind: Any
    """The distribution's class, or a function that builds it."""
    keywords: Mapping[str, Any]


class SampleStep(Step):
    """One action head. ``build(*inputs)`` returns its distribution, whose choice is projected into ``spec``."""

    def __init__(
        self,
        module: ProbabilisticTensorDictModule,
        build: Callable[..., Distribution],
        in_keys: list[Key],
        action_key: Key,
        log_prob_key: Key,
        spec: TensorSpec | None,
    ) -> None:
        self.build = build if spec is None else lambda *inputs: as_projected(build(*inputs), spec)
        self.action_key, self.log_prob_key = action_key, log_prob_key
        self._spec = spec
        self._records = module.return_log_prob
        super().__init__(
            module, self._act, in_keys, [action_key, log_prob_key] if self._records else [action_key]
        )

    def _act(self, *inputs: Any) -> Tensor | tuple[Tensor, Tensor]:
        distribution = self.build(*inputs)
        interaction = exploration_type() or self.module.default_interaction_type
        if interaction is ExplorationType.RANDOM:
            action = draw(distribution)
        else:
            action = choose_from(self.module, distribution, interaction)
        if self._spec is not None:
            action = self._spec.project(action)
        if not self._records:
            return action
        if not isinstance(distribution, TanhNormal):
            return action, distribution.log_prob(action)
        stored = distribution.stored_log_prob(action)
        if not stored.requires_grad:
            return action, stored
        return action, with_gradient_of(distribution.log_prob(action), stored)


def as_projected(distribution: Distribution, spec: TensorSpec) -> Distribution:
    """Return the distribution that scores actions of ``distribution`` which were projected into ``spec``."""
    if isinstance(spec, Bounded) and spec.dtype.is_floating_point:
        return clipped(distribution, spec.low, spec.high)
    return distribution


def draw(distribution: Distribution, shape: tuple[int, ...] = ()) -> Tensor:
    """Return a sample, reparameterised where the distribution can be."""
    return distribution.rsample(shape) if distribution.has_rsample else distribution.sample(shape)


def with_gradient_of(exact: Tensor, stored: Tensor) -> Tensor:
    """Return the log-probability that an actor records.

    Its value is the one that will later be computed from the stored action, so that PPO's ratio starts at 1
    even where ``tanh`` has saturated. Its gradient is the exact one, for whoever trains through the actor.
    """
    return stored.detach() + (exact - exact.detach()) if exact.requires_grad else stored.detach()


def default_log_prob_key(action_key: Key) -> Key:
    """Return the key beside ``action_key`` under which its log-probability is recorded."""
    return sibling(action_key, f"{path_of(action_key)[-1]}_log_prob")


def heads_of(module: ProbabilisticTensorDictModule) -> dict[Key, Head]:
    """Return a module's action heads, by the keys of their actions."""
    kind, keywords = module.distribution_class, dict(module.distribution_kwargs.items())
    if isinstance(kind, partial) and kind.func is CompositeDistribution and not kind.args:
        kind, keywords = kind.func, kind.keywords | keywords
    if kind is not CompositeDistribution:
        return dict.fromkeys(key_list(module.dist_sample_keys), Head(None, kind, keywords))
    renames = {join(name): join(key) for name, key in (keywords.get("name_map") or {}).items()}
    extras = {join(name): extra for name, extra in (keywords.get("extra_kwargs") or {}).items()}
    classes = {join(name): kind for name, kind in keywords["distribution_map"].items()}
    return {renames.get(name, name): Head(name, kind, extras.get(name, {})) for name, kind in classes.items()}


def sample_steps(
    module: ProbabilisticTensorDictModule, safe_specs: Mapping[Key, TensorSpec] | None = None
) -> list[Step] | None:
    """Return a step for each of the module's action heads."""
    is_composite = module.distribution_class is CompositeDistribution
    if is_composite:
        is_known = not composite_lp_aggregate() and list(module.dist_keys) == ["params"]
    else:
        is_known = len(module.dist_sample_keys) == 1 and not builds(
            module.distribution_class, CompositeDistribution
        )
    if not is_known or not samples_plainly(module):
        return None
    in_keys = key_list(list(module.in_keys))
    recorded = dict(zip(key_list(module.dist_sample_keys), key_list(module.log_prob_keys), strict=False))
    names = [path_of(name)[-1] for name in module.dist_keys]
    steps: list[Step] = []
    for action_key, (name, kind, keywords) in heads_of(module).items():
        build = _builder(kind, keywords, None if is_composite else names)
        reads = in_keys if name is None else [join(in_keys[0], name)]
        log_prob_key = recorded.get(action_key, default_log_prob_key(action_key))
        steps.append(
            SampleStep(module, build, reads, action_key, log_prob_key, (safe_specs or {}).get(action_key))
        )
    return steps


def builds(kind: Any, base: type | tuple[type, ...]) -> bool:
    """Tell whether ``kind`` is a subclass of ``base``, or a ``functools.partial`` of one."""
    kind = getattr(kind, "func", kind)
    return isinstance(kind, type) and issubclass(kind, base)


def _builder(kind: Any, given: Mapping[str, Any], names: list[str] | None) -> Callable[..., Distribution]:
    """Return a function from the parameters called ``names``, or from one group of them, to a distribution."""
    keywords = dict(given.items())
    if kind in _LEAN_TWINS and not keywords.get("validate_args"):
        kind = _LEAN_TWINS[kind]
        keywords.pop("validate_args", None)
    elif kind in (TanhNormal, TanhDelta, TruncatedNormal) and {"low", "high"} <= keywords.keys():
        keywords["low"] = Interval(keywords["low"], keywords.pop("high"))
    if names is None:
        return lambda group: kind(**dict(group.items()), **keywords)
    return lambda *inputs: kind(**dict(zip(names, inputs)), **keywords)  # noqa: B905
