"""The bases of our modules that are sequences of other modules."""

from typing import Any

from tensordict.nn import ProbabilisticTensorDictSequential, TensorDictSequential

from rollick.data.specs import Composite
from rollick.modules._plans.planners import members_of, probabilistic_sequence_steps, sequence_steps


class _WithSpec:
    module: Any
    out_keys: Any

    @property
    def spec(self) -> Composite:
        """The spec of each output, or None where no member has one."""
        leaves = dict.fromkeys(self.out_keys)
        for member in members_of(self):
            spec = getattr(member, "spec", None)
            if isinstance(spec, Composite):
                leaves |= {
                    key: leaf
                    for key, leaf in spec.items(include_nested=True, leaves_only=True)
                    if leaf is not None
                }
        return Composite(leaves)

    # tensordict builds a part of a sequence by passing modules to its class, and our actors take other things.
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self.module[index]
        members = members_of(self)
        return sequence_of(*members[index]) if isinstance(index, slice) else members[index]

    def select_subsequence(self, in_keys: Any = None, out_keys: Any = None) -> TensorDictSequential:
        """Return the members that lead from ``in_keys`` to ``out_keys``."""
        whole = TensorDictSequential(*members_of(self))
        return sequence_of(*members_of(whole.select_subsequence(in_keys, out_keys)))


class SafeSequential(_WithSpec, TensorDictSequential):
    """A ``TensorDictSequential`` with a ``spec``, which it gathers from its members.

    It takes the same arguments: the TensorDict modules to run, in order.
    """

    _plan_steps = sequence_steps


class SafeProbabilisticTensorDictSequential(_WithSpec, ProbabilisticTensorDictSequential):
    """A ``ProbabilisticTensorDictSequential`` with a ``spec``, which it gathers from its members.

    It takes the same arguments: the TensorDict modules to run, of which the last chooses the action.
    """

    _plan_steps = probabilistic_sequence_steps


# A pickled module may hold them under these names.
ModuleSequence, SamplingSequence = SafeSequential, SafeProbabilisticTensorDictSequential


def sequence_of(*members: Any) -> TensorDictSequential:
    """Return ``members`` in sequence, with ``get_dist`` if the last one samples."""
    samples = members and hasattr(type(members[-1]), "dist_sample_keys")
    return SafeProbabilisticTensorDictSequential(*members) if samples else SafeSequential(*members)
