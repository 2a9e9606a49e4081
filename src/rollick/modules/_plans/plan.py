"""Policy plans: a tree of known module types, flattened once into functions over flat values.

Calling a TensorDict module costs several times its arithmetic. Collectors and losses run a plan instead.
A subclass, a hooked module or any other callable is one opaque step that is simply called.
"""

from collections.abc import Sequence
from typing import Any

from rollick._core.compat.tensordict import NO_GROUPS, GroupShapes, Values
from rollick._core.keys import Key, is_within
from rollick.modules._plans.planners import steps_of
from rollick.modules._plans.step import OpaqueStep, Step


class Plan:
    """A module's effect on flat values. It reads the module's live parameters, and never copies them.

    It does not follow a change of layers or hooks: whoever keeps a plan keeps a `ModuleSnapshot` too.
    """

    def __init__(self, steps: list[Step], module: Any = None) -> None:
        self.steps = steps
        self.in_keys = inputs_of(steps)
        """The leaves and groups that it reads, or None if it may read anything."""
        self._module = module

    def __call__(self, values: Values, batch_size: Sequence[int], groups: GroupShapes = NO_GROUPS) -> Values:
        """Return what the module writes, given ``values``, which stay as they are."""
        if len(self.steps) == 1:
            return self.steps[0](values, batch_size, groups)
        known = dict(values)
        written: Values = {}
        for step in self.steps:
            outputs = step(known, batch_size, groups)
            known.update(outputs)
            written.update(outputs)
        return written

    def steps_shared_with(self, earlier: list[Step]) -> int:
        """Return how many of the first steps can be skipped, given all that the ``earlier`` steps wrote."""
        shared = 0
        for ours, theirs in zip(self.steps, earlier, strict=False):
            if ours.module is not theirs.module:
                break
            shared += 1
        overwritten = [key for step in earlier[shared:] for key in step.out_keys]
        needed = [key for step in self.steps[shared:] for key in step.in_keys]
        needed += [key for step in self.steps[:shared] for key in step.out_keys]
        clashes = any(
            is_within(key, other) or is_within(other, key) for key in needed for other in overwritten
        )
        return 0 if clashes else shared

    def __reduce__(self) -> tuple[Any, ...]:
        # Steps hold closures over the modules, so a copy must be planned afresh from the copied modules.
        if self._module is None:
            raise TypeError("A plan made of loose steps cannot be copied. Copy its module and plan that.")
        return plan_of, (self._module,)


def plan_of(module: Any) -> Plan:
    """Return the plan of any TensorDict module or callable."""
    return Plan(steps_of(module), module)


def inputs_of(steps: list[Step]) -> list[Key] | None:
    """Return the keys that ``steps`` read and do not write first, or None if they may read anything."""
    inputs: list[Key] = []
    written: list[Key] = []
    for step in steps:
        if isinstance(step, OpaqueStep):
            return None
        inputs += [
            key
            for key in step.in_keys
            if key not in inputs and not any(is_within(key, output) for output in written)
        ]
        written += step.out_keys
    return inputs
