"""Actors and critics: networks that read and write a TensorDict."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    dispatch,
)
from tensordict.nn.distributions import Delta
from torch import Tensor
from torch.distributions import Distribution

from rollick._core.compat.tensordict import flatten
from rollick._core.keys import Key, join, key_list
from rollick.data.specs import Bounded, Composite, TensorSpec
from rollick.modules._plans.flat_module import FlatModule, Rows, planned, spec_by_key
from rollick.modules._plans.planners import (
    members_of,
    module_steps,
    probabilistic_sequence_steps,
    sequence_steps,
)
from rollick.modules._plans.sampling import as_projected, builds, heads_of, sample_steps, with_gradient_of
from rollick.modules._plans.step import Step
from rollick.modules.distributions.continuous import TanhNormal
from rollick.modules.distributions.interval import Interval
from rollick.modules.reach import compare_reach
from rollick.modules.sequences import SafeProbabilisticTensorDictSequential, SafeSequential, sequence_of

Keys = Key | Sequence[Key] | None


class SafeModule(TensorDictModule):
    """A ``TensorDictModule`` that has a spec for its outputs, and can project them into it.

    Args:
        module: A network or function of tensors.
        in_keys: The entries that ``module`` is called with, in order.
        out_keys: The keys under which its results are written, in order.
        spec: A `Composite` of the outputs' specs. Any other spec describes ``"action"``, or else the only
            output.
        safe: Project each output that has a spec into it.
        inplace: Write into the TensorDict that is passed in. With False or ``"empty"``, return a new one that
            holds only the outputs.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Keys,
        out_keys: Keys,
        spec: TensorSpec | None = None,
        safe: bool = False,
        inplace: bool | str = True,
    ) -> None:
        super().__init__(module, in_keys, out_keys, inplace=inplace)
        self.spec = spec_by_key(
            spec, ["action"] if "action" in self.out_keys else self.out_keys, self.out_keys
        )
        self.safe = safe
        self.projections = _projections(self.spec, self.out_keys) if safe else {}

    @dispatch(auto_batch_size=False)
    def forward(self, tensordict: TensorDictBase, **kwargs: Any) -> TensorDictBase:
        """Write the outputs into ``tensordict``, and return it. ``**kwargs`` go to ``TensorDictModule.forward``."""
        return _projected(super().forward(tensordict, **kwargs), self.projections)

    def _plan_steps(self) -> list[Step] | None:
        steps = module_steps(self)
        projections = [Step(self, spec.project, [key], [key]) for key, spec in _safe_specs(self).items()]
        return None if steps is None else steps + projections


class Actor(SafeModule):
    """A deterministic policy, such as that of DDPG or TD3.

    Args:
        module: A network from observations to actions.
        in_keys: The entries that ``module`` is called with. The default is ``"observation"``.
        out_keys: The keys of its results. The default is ``"action"``.
        spec: The action's spec, or a `Composite` of the outputs' specs.
        safe: Project the action into ``spec``.
        inplace: Write into the TensorDict that is passed in. With False or ``"empty"``, return a new one that
            holds only the outputs.
    """

    _plan_steps = SafeModule._plan_steps

    def __init__(
        self,
        module: Callable[..., Any],
        in_keys: Keys = None,
        out_keys: Keys = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
        inplace: bool | str = True,
    ) -> None:
        super().__init__(module, in_keys or ["observation"], out_keys or ["action"], spec, safe, inplace)

    def get_dist(self, tensordict: TensorDictBase) -> Delta:
        """Run the actor on ``tensordict``, and return the distribution with all its mass on the action."""
        return Delta(self(tensordict).get(self.out_keys[0]))


class ValueOperator(TensorDictModule):
    """A critic, which values a state or an action in a state.

    Args:
        module: A network whose output ends in a dimension of size 1.
        in_keys: The entries that ``module`` is called with. The default is ``"observation"``.
        out_keys: The key of the value. The default is ``"state_action_value"`` if ``in_keys`` has
            ``"action"``, and else ``"state_value"``. Losses look for those names.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.modules import MLP, ValueOperator
        >>> critic = ValueOperator(MLP(3 + 2, 1, num_cells=[32]), in_keys=["observation", "action"])
        >>> steps = TensorDict(observation=torch.randn(8, 3), action=torch.randn(8, 2), batch_size=8)
        >>> critic(steps)["state_action_value"].shape
        torch.Size([8, 1])
    """

    _plan_steps = module_steps

    def __init__(self, module: Callable[..., Any], in_keys: Keys = None, out_keys: Keys = None) -> None:
        in_keys = in_keys or ["observation"]
        reads = list(in_keys.values()) if isinstance(in_keys, dict) else key_list(in_keys)
        super().__init__(
            module, in_keys, out_keys or ["state_action_value" if "action" in reads else "state_value"]
        )


class SafeProbabilisticModule(ProbabilisticTensorDictModule):
    """Builds a distribution from its parameters and chooses an action: the last part of a `ProbabilisticActor`.

    Args:
        in_keys: The keys of the distribution's parameters, as for `ProbabilisticActor`.
        out_keys: The key of the action.
        spec: The action's spec. The module warns if its distribution cannot reach all of it.
        safe: Project the action into ``spec``.
        **kwargs: The keywords of ``ProbabilisticTensorDictModule``, which `ProbabilisticActor` describes.
    """

    def __init__(
        self,
        in_keys: Any,
        out_keys: Keys = None,
        spec: TensorSpec | None = None,
        *,
        safe: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_keys, out_keys, **kwargs)
        heads = heads_of(self)
        self.spec = spec_by_key(spec, list(heads))
        self.safe = safe
        self.projections = _projections(self.spec, list(heads)) if safe else {}
        self._rescores = safe or any(builds(head.kind, TanhNormal) for head in heads.values())
        for key, (name, kind, keywords) in heads.items():
            if name is not None or {"low", "high"}.isdisjoint(self.dist_keys):
                compare_reach(key, self.spec[key], kind, keywords, safe)

    def forward(
        self,
        tensordict: TensorDictBase,
        tensordict_out: TensorDictBase | None = None,
        _requires_sample: bool = True,
    ) -> TensorDictBase:
        """Write the action, and with ``return_log_prob`` the log-probability that a loss will find for it.

        Args:
            tensordict: Holds the distribution's parameters.
            tensordict_out: Where to write, if not into ``tensordict``.

        Returns:
            The TensorDict that was written to.
        """
        output = _projected(super().forward(tensordict, tensordict_out, _requires_sample), self.projections)
        if self.return_log_prob and self._rescores:
            stored = self.log_prob(output, dist=self.get_dist(tensordict))
            scores = {self.log_prob_key: stored} if isinstance(stored, Tensor) else flatten(stored)
            for key, score in scores.items():
                output.set(key, score if self.safe else with_gradient_of(output.get(key), score))
        return output

    def get_dist(self, tensordict: TensorDictBase) -> Distribution:
        """Return the action's distribution, from the parameters in ``tensordict``."""
        distribution, specs = super().get_dist(tensordict), _safe_specs(self)
        if not isinstance(distribution, CompositeDistribution):
            return as_projected(distribution, *specs.values()) if len(specs) == 1 else distribution
        for key, head in distribution.dists.items():
            if join(key) in specs:
                distribution.dists[key] = as_projected(head, specs[join(key)])
        return distribution

    build_dist_from_params = get_dist

    def _plan_steps(self) -> list[Step] | None:
        return sample_steps(self, _safe_specs(self))


Sampler = ActionSampler = SafeProbabilisticModule  # A pickled actor may hold it under these names.


class ProbabilisticActor(SafeProbabilisticTensorDictSequential):
    """A stochastic policy: a network writes a distribution's parameters, and an action is chosen from it.

    It samples under ``ExplorationType.RANDOM``, as in a collector. Where no exploration type is set, it takes
    the distribution's deterministic action, unless ``default_interaction_type`` says otherwise.
    ``actor.get_dist(tensordict)`` returns the distribution itself.

    Args:
        module: A TensorDict module that writes the distribution's parameters.
        in_keys: The keys of those parameters. Either name them as the distribution's arguments are named,
            such as ``["loc", "scale"]``, or give a dict from each argument's name to its key.
        out_keys: The key of the action. The default is ``"action"``.
        spec: The action's spec. The actor warns if its distribution cannot reach all of it.
        safe: Project the action into ``spec``. An action that a normal distribution had to clip is scored by
            the probability of all that lies past its bound, which keeps the policy gradient unbiased (Fujita
            and Maeda, 2018, "Clipped Action Policy Gradient").
        **kwargs: The keywords of tensordict's ``ProbabilisticTensorDictModule``. ``distribution_class`` is
            the distribution, and ``distribution_kwargs`` holds its other arguments, such as bounds.
            ``return_log_prob=True`` also writes ``"action_log_prob"``, which PPO needs.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from tensordict.nn import TensorDictModule
        >>> from rollick.modules import MLP, NormalParamExtractor, ProbabilisticActor, TanhNormal
        >>> network = torch.nn.Sequential(MLP(3, 2 * 2, num_cells=[32]), NormalParamExtractor())
        >>> actor = ProbabilisticActor(
        ...     TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ...     in_keys=["loc", "scale"],
        ...     distribution_class=TanhNormal,
        ...     return_log_prob=True,
        ... )
        >>> steps = actor(TensorDict(observation=torch.randn(8, 3), batch_size=8))
        >>> steps["action"].shape, steps["action_log_prob"].shape
        (torch.Size([8, 2]), torch.Size([8]))
    """

    _plan_steps = probabilistic_sequence_steps

    def __init__(
        self,
        module: Any,
        in_keys: Any,
        out_keys: Keys = None,
        *,
        spec: TensorSpec | None = None,
        safe: bool = False,
        **kwargs: Any,
    ) -> None:
        _require_keys(module, "ProbabilisticActor")
        if out_keys is None and kwargs.get("distribution_class") is not CompositeDistribution:
            out_keys = ["action"]
        super().__init__(module, SafeProbabilisticModule(in_keys, out_keys, spec, safe=safe, **kwargs))


class ActorValueOperator(SafeSequential):
    """An actor and a critic of states that share their first layers, the trunk.

    Give a loss `get_policy_operator` and `get_value_operator`. An on-policy loss then runs the trunk once.

    Args:
        common_operator: The trunk: a TensorDict module that writes features.
        policy_operator: The policy's head, which reads the features and writes the action.
        value_operator: The critic's head, which reads the features and writes the value.
    """

    _plan_steps = sequence_steps

    def __init__(self, common_operator: Any, policy_operator: Any, value_operator: Any) -> None:
        for operator in (common_operator, policy_operator, value_operator):
            _require_keys(operator, type(self).__name__)
        super().__init__(common_operator, policy_operator, value_operator)

    def get_policy_operator(self) -> TensorDictSequential:
        """Return the trunk followed by the policy's head."""
        head = self.get_policy_head()
        samples = isinstance(head, ProbabilisticTensorDictSequential)
        return sequence_of(self[0], *(members_of(head) if samples else [head]))

    def get_value_operator(self) -> TensorDictSequential:
        """Return the trunk followed by the critic's head."""
        return sequence_of(self[0], self.get_value_head())

    def get_policy_head(self) -> Any:
        """Return the policy without the trunk."""
        return self[1]

    def get_value_head(self) -> Any:
        """Return the critic without the trunk."""
        return self[2]


class ActorCriticOperator(ActorValueOperator):
    """An `ActorValueOperator` whose critic also reads the action, and so gives its value."""

    _plan_steps = sequence_steps

    def get_critic_operator(self) -> TensorDictSequential:
        """Return the trunk, the policy and the critic in turn, which give the value of the policy's own action."""
        return self

    def get_value_operator(self) -> TensorDictSequential:
        """Raise `RuntimeError`, since there is no critic of states to return. Use `get_critic_operator`."""
        raise RuntimeError("This critic values an action, not a state. Use get_critic_operator().")


class ActorCriticWrapper(SafeSequential):
    """An actor and a critic that share no layers, called one after the other.

    Args:
        policy_operator: The actor, a TensorDict module.
        value_operator: The critic, a TensorDict module.
    """

    _plan_steps = sequence_steps

    def __init__(self, policy_operator: Any, value_operator: Any) -> None:
        for operator in (policy_operator, value_operator):
            _require_keys(operator, "ActorCriticWrapper")
        super().__init__(policy_operator, value_operator)

    def get_policy_operator(self) -> Any:
        """Return the actor."""
        return self[0]

    def get_value_operator(self) -> Any:
        """Return the critic."""
        return self[1]

    get_policy_head, get_value_head = get_policy_operator, get_value_operator


@planned
class TanhModule(FlatModule):
    """Squashes entries into their bounds with ``tanh``, such as the output of a deterministic actor.

    Args:
        in_keys: The entries to squash.
        out_keys: Where each result is written. By default it replaces its input.
        spec: A `Bounded` spec that gives the bounds, or for several entries a `Composite` of them.
        low: The lower bound of entries that have no spec. The default is -1.
        high: The upper bound of those entries. The default is 1.
        clamp: Keep the results strictly inside the bounds, even where ``tanh`` rounds to 1.
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys = None,
        *,
        spec: TensorSpec | None = None,
        low: Any = None,
        high: Any = None,
        clamp: bool = False,
    ) -> None:
        super().__init__()
        self.in_keys = key_list(in_keys)
        self.out_keys = key_list(out_keys) or self.in_keys
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError(
                f"TanhModule needs an out key for each of {self.in_keys}, and got {self.out_keys}."
            )
        self.spec = spec_by_key(spec, self.out_keys)
        self.clamp = clamp
        self.intervals = [_interval(key, self.spec[key], low, high) for key in self.out_keys]

    def compute(self, rows: Rows, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Return the squashed inputs."""
        pairs = zip(self.intervals, inputs, strict=True)
        return tuple([interval.squash(value, self.clamp) for interval, value in pairs])


def _interval(key: Key, spec: Any, low: Any, high: Any) -> Interval:
    if spec is None:
        return Interval(-1.0 if low is None else low, 1.0 if high is None else high)
    if not isinstance(spec, Bounded):
        raise ValueError(f"TanhModule needs a Bounded spec for {key!r}, not {spec!r}.")
    for given, bound in ((low, spec.low), (high, spec.high)):
        if given is not None and not torch.allclose(torch.as_tensor(given).to(bound), bound):
            raise ValueError(
                f"The bound {given} contradicts the spec of {key!r}, {spec!r}. Give only one of them."
            )
    return Interval(spec.low, spec.high)


def _projections(spec: Composite, keys: Sequence[Key]) -> dict[Key, Callable[[Tensor], Tensor]]:
    projections = {key: spec[key].project for key in keys if spec.get(key) is not None}
    if not projections:
        raise RuntimeError("safe=True projects the action into its spec, so give spec= as well.")
    return projections


def _safe_specs(module: SafeModule | SafeProbabilisticModule) -> dict[Key, TensorSpec]:
    """Return the specs that a module projects its actions into."""
    return {key: module.spec[key] for key in module.projections}


def _projected(
    tensordict: TensorDictBase, projections: dict[Key, Callable[[Tensor], Tensor]]
) -> TensorDictBase:
    for key, project in projections.items():
        tensordict.set(key, project(tensordict.get(key)))
    return tensordict


def _require_keys(module: Any, owner: str) -> None:
    if not (hasattr(module, "in_keys") and hasattr(module, "out_keys")):
        raise TypeError(
            f"{owner} needs a module with in_keys and out_keys, and {type(module).__name__} has none. "
            "Wrap it: TensorDictModule(network, in_keys=['observation'], out_keys=[...])."
        )
