"""A policy's plan and its recordings, kept for as long as the policy stays as it is."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from tensordict.nn.utils import composite_lp_aggregate
from torch import Tensor

from rollick._core.compat.tensordict import NO_GROUPS, GroupShapes
from rollick._core.compat.torch import may_use_numpy
from rollick._core.exploration import exploration_type
from rollick._core.fingerprint import Fingerprint
from rollick._core.keys import Key
from rollick.modules._plans.plan import plan_of

if TYPE_CHECKING:
    from rollick._capture import OnArrays

_MOST_RECORDINGS = 16


class Recorded(NamedTuple):
    """A policy's recording for inputs of one shape."""

    function: "OnArrays"
    in_keys: list[Key]
    out_keys: list[Key]


class PolicyRunner:
    """Runs a policy as its `plan` on tensors, or replays that on NumPy arrays with no call into torch.

    Call `refresh` whenever other code may have edited the policy or set another exploration type.
    """

    def __init__(self, policy: Callable[..., object]) -> None:
        self.plan = plan_of(policy)
        self._policy = policy
        self._fingerprint: Fingerprint | None = None  # a short rollout needs none
        self._aggregates: bool | None = None
        self._refused_under: tuple[object, ...] = ()
        self._recordings: dict[tuple[object, ...], Recorded | None] = {}
        self.is_pure = False
        """Whether the policy is known to do nothing but torch operations on the CPU."""

    def refresh(self) -> None:
        """Plan again if the policy has been edited, and drop the recordings that no longer hold."""
        aggregates = composite_lp_aggregate(nowarn=True)
        if self._fingerprint is None or aggregates != self._aggregates or not self._fingerprint.is_current():
            self.plan, self._aggregates, self._recordings = plan_of(self._policy), aggregates, {}
            self._fingerprint = Fingerprint(self._policy)
            self.is_pure = self._fingerprint.is_pure and self.plan.in_keys is not None
        for found in self._recordings.values():
            if not (found.function.is_current() if found else self._refused_under == _switches()):
                self._recordings = {}
                break

    def replay(
        self, inputs: Mapping[Key, np.ndarray], batch_size: Sequence[int], groups: GroupShapes = NO_GROUPS
    ) -> dict[Key, np.ndarray] | None:
        """Return what the policy writes, without gradients, or None if it has to be run as its `plan`.

        The first call with each shape records. Whether there is a result never depends on the calls before.
        """
        found = self.recording_for(inputs, batch_size, groups)
        return (
            None
            if found is None
            else dict(zip(found.out_keys, found.function(*inputs.values()), strict=True))
        )

    def recording_for(
        self, inputs: Mapping[Key, np.ndarray], batch_size: Sequence[int], groups: GroupShapes
    ) -> Recorded | None:
        """Return what `replay` would call. It holds until the next `refresh`."""
        if self._fingerprint is None:
            self.refresh()
        if not self.is_pure:
            return None
        signature = (*batch_size, *[(key, value.shape, value.dtype) for key, value in inputs.items()])
        if signature not in self._recordings:
            if len(self._recordings) == _MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]
            self._recordings[signature] = self._record(inputs, batch_size, groups)
        return self._recordings[signature]

    def _record(
        self, inputs: Mapping[Key, np.ndarray], batch_size: Sequence[int], groups: GroupShapes
    ) -> Recorded | None:
        from rollick._capture import capture  # here, so that a short run never loads the compiler

        plan, in_keys = self.plan, list(inputs)
        out_keys: list[Key] = []

        def act(*tensors: Tensor) -> tuple[Tensor, ...]:
            # Copies, since a layer may work in place, and the arrays belong to the caller.
            written = plan(dict(zip(in_keys, map(torch.clone, tensors), strict=True)), batch_size, groups)
            out_keys[:] = written
            return tuple(written.values())

        recording = capture(act).on_arrays(*inputs.values())
        self._refused_under = _switches()
        return None if recording is None else Recorded(recording, in_keys, out_keys)


def _switches() -> tuple[object, ...]:
    """Return what decides, besides the policy, whether it can be recorded."""
    return exploration_type(), may_use_numpy()
