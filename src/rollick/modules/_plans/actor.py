"""A stochastic actor's plan, which gives its distributions rather than an action."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensordict.nn import CompositeDistribution, ProbabilisticTensorDictModule
from tensordict.nn.utils import composite_lp_aggregate
from torch import Tensor
from torch.distributions import Distribution

from rollick._core.compat.tensordict import NO_GROUPS, GroupShapes, Values, assemble
from rollick._core.keys import Key, is_within, join, key_list
from rollick.modules._plans.plan import inputs_of
from rollick.modules._plans.planners import steps_of
from rollick.modules._plans.sampling import SampleStep, default_log_prob_key, draw, heads_of
from rollick.modules._plans.step import OpaqueStep, Step
from rollick.modules.distributions.continuous import TanhNormal


class ActorOutputs(NamedTuple):
    """What one pass through an actor gives."""

    distributions: dict[Key, Distribution]
    """By the keys of their actions."""
    written: Values
    """What the actor wrote on the way to them."""
    samples: dict[Key, tuple[Tensor, Tensor]]
    """Each head's action and its log-probability, if they were asked for."""


class ActorPlan:
    """A stochastic actor, flattened up to its last distribution."""

    def __init__(self, module: Any) -> None:
        steps = steps_of(module)
        heads = [_head_keys(step) for step in steps]
        if not any(heads):
            raise TypeError(f"{type(module).__name__} has no distribution.")
        count = 1 + max(index for index, keys in enumerate(heads) if keys)
        self.steps, self._heads = steps[:count], [keys and keys[0] for keys in heads[:count]]
        self.in_keys = inputs_of(self.steps)
        self.action_keys: list[Key] = [key for keys in heads if keys for key in keys[0]]
        self.log_prob_keys: list[Key] = [key for keys in heads if keys for key in keys[1]]
        self.is_chained = (
            any(
                is_within(head, key)
                for step in self.steps
                for key in step.in_keys
                for head in self.action_keys
            )
            and len(self.action_keys) > 1
        )
        """Whether a head reads the action of an earlier one."""

    def __call__(
        self, values: Values, batch_size: Sequence[int], groups: GroupShapes = NO_GROUPS, sample: bool = False
    ) -> ActorOutputs:
        """Run the actor. A head that depends on an earlier one sees the sampled action, or the stored one."""
        outputs, known = ActorOutputs({}, {}, {}), dict(values)
        for step, action_keys in zip(self.steps, self._heads, strict=True):
            if not action_keys:
                heads, written = {}, step(known, batch_size, groups)
            elif isinstance(step, SampleStep):
                heads, written = {step.action_key: step.apply(step.build, known, batch_size, groups)}, {}
            else:
                heads, written = _ask_for_distributions(step, action_keys, known, batch_size, groups)
            known.update(written)
            outputs.written.update(written)
            outputs.distributions.update(heads)
            if sample:
                for key, distribution in heads.items():
                    outputs.samples[key] = sample_with_log_prob(distribution)
                    known[key] = outputs.samples[key][0]
        return outputs

    def distributions_from(
        self, values: Values, batch_size: Sequence[int], groups: GroupShapes = NO_GROUPS
    ) -> dict[Key, Distribution]:
        """Return the distributions whose parameters are among ``values``, and run no network."""
        heads: dict[Key, Distribution] = {}
        for step, action_keys in zip(self.steps, self._heads, strict=True):
            if isinstance(step, SampleStep):
                heads[step.action_key] = step.apply(step.build, values, batch_size, groups)
            elif action_keys:
                tensordict = assemble(values, batch_size, groups=groups)
                heads |= _by_head(step.module.build_dist_from_params(tensordict), action_keys)
        return heads


def sample_with_log_prob(distribution: Distribution, shape: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    """Return a sample, reparameterised where it can be, and its exact log-probability."""
    if isinstance(distribution, TanhNormal):
        return distribution.rsample_and_log_prob(shape)
    action = draw(distribution, shape)
    return action, distribution.log_prob(action)


def _head_keys(step: Step) -> tuple[list[Key], list[Key]] | None:
    """Return the action keys and log-probability keys of a step that has distributions."""
    if isinstance(step, SampleStep):
        return [step.action_key], [step.log_prob_key]
    module: Any = step.module
    if not isinstance(step, OpaqueStep) or not hasattr(module, "get_dist"):
        return None
    parts = module.modules() if hasattr(module, "modules") else ()
    samplers = [part for part in parts if isinstance(part, ProbabilisticTensorDictModule)]
    recorded: dict[Key, Key] = {}
    for sampler in samplers:
        named = dict(zip(key_list(sampler.dist_sample_keys), key_list(sampler.log_prob_keys), strict=False))
        recorded |= {key: named.get(key, default_log_prob_key(key)) for key in heads_of(sampler)}
    if not samplers:
        actions = key_list(getattr(module, "dist_sample_keys", "action"))
        logged = key_list(getattr(module, "log_prob_keys", None)) or [
            default_log_prob_key(key) for key in actions
        ]
        return actions, logged
    if composite_lp_aggregate():
        return list(recorded), [samplers[-1].log_prob_key]
    return list(recorded), list(recorded.values())


def _ask_for_distributions(
    step: Any, action_keys: list[Key], values: Values, batch_size: Sequence[int], groups: GroupShapes
) -> tuple[dict[Key, Distribution], Values]:
    tensordict = assemble(values, batch_size, groups=groups)
    return _by_head(step.module.get_dist(tensordict), action_keys), step.changes(tensordict, values)


def _by_head(distribution: Any, action_keys: list[Key]) -> dict[Key, Distribution]:
    if not isinstance(distribution, CompositeDistribution):
        return {action_keys[-1]: distribution}
    # An action's key may name a group of heads.
    parts = {join(key): part for key, part in distribution.dists.items()}
    heads = {key: parts[key] for group in action_keys for key in parts if is_within(key, group)}
    if len(heads) != len(parts):
        raise KeyError(
            f"The actor's distribution has the heads {list(parts)}, but its out_keys are {action_keys}. "
            "Move the heads there with CompositeDistribution's name_map."
        )
    return heads
