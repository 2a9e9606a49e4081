"""Which modules a plan can see into, and the steps of each."""

from collections.abc import Callable
from typing import Any

from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn

from rollick._core.compat.tensordict import calls_plainly
from rollick._core.compat.torch import is_hooked
from rollick.modules._plans.mlp import function_of
from rollick.modules._plans.sampling import sample_steps
from rollick.modules._plans.step import OpaqueStep, Step


def steps_of(module: Any) -> list[Step]:
    """Return the steps that have the effect of calling ``module`` on a TensorDict.

    A class of ours gives its own, from a method ``_plan_steps``, which returns None where it cannot. A
    subclass does not inherit that, since it may compute something else.
    """
    planner = _TENSORDICT_PLANNERS.get(type(module)) or vars(type(module)).get("_plan_steps")
    steps = planner(module) if planner is not None and not is_hooked(module) else None
    return [OpaqueStep(module)] if steps is None else steps


def module_steps(module: TensorDictModule) -> list[Step] | None:
    """Return the one step of a module that wraps a network."""
    if not calls_plainly(module):
        return None
    return [Step(module, function_of(module.module), module.in_keys, module.out_keys_source)]


def sequence_steps(sequence: TensorDictSequential) -> list[Step] | None:
    """Return the steps of a sequence's members, if it runs them all and keeps all that they write."""
    keeps_all = sequence.inplace in (None, True) and sequence.out_keys == sequence.out_keys_source
    members = members_of(sequence)
    # A member that is not in place hands on only its own outputs.
    if sequence.partial_tolerant or not keeps_all or any(_starts_afresh(member) for member in members):
        return None
    return [step for member in members for step in steps_of(member)]


def probabilistic_sequence_steps(sequence: ProbabilisticTensorDictSequential) -> list[Step] | None:
    """Return the steps of a sequence that ends in sampling."""
    *earlier, last = members_of(sequence)
    written = {key for member in earlier for key in member.out_keys}
    # An action that an earlier member wrote is scored, not drawn again.
    if written.issuperset(getattr(last, "dist_sample_keys", [None])):
        return None
    return sequence_steps(sequence)


def members_of(sequence: TensorDictSequential) -> list[Any]:
    """Return the modules of a sequence, in order."""
    members = sequence.module
    return list(members.values() if isinstance(members, nn.ModuleDict) else members)


def _starts_afresh(member: Any) -> bool:
    return isinstance(member, TensorDictModule) and member.inplace in (False, "empty")


_TENSORDICT_PLANNERS: dict[type, Callable[[Any], list[Step] | None]] = {
    TensorDictModule: module_steps,
    TensorDictSequential: sequence_steps,
    ProbabilisticTensorDictModule: sample_steps,
    ProbabilisticTensorDictSequential: probabilistic_sequence_steps,
}
