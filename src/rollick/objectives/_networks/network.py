"""A user's module with one set of weights, run on flat values."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from torch import Tensor

from rollick._core.batch import Batch
from rollick._core.compat.tensordict import Values
from rollick._core.exploration import ExplorationType, set_exploration_type
from rollick._core.keys import Key, is_within, join, key_list, path_of
from rollick.modules._plans.actor import ActorPlan
from rollick.modules._plans.mlp import PlainMLP
from rollick.modules._plans.plan import Plan
from rollick.modules._plans.planners import steps_of
from rollick.modules._plans.step import OpaqueStep
from rollick.modules.noisy import training_the_noise
from rollick.modules.recurrent import set_recurrent_mode, state_keys_of
from rollick.objectives._networks.batched_mlp import batched
from rollick.objectives._networks.weights import Weights

Members = Tensor | slice | None
"""Which members of an ensemble to run: by index, or None for all."""


@contextmanager
def learning_modes() -> Iterator[None]:
    """Make recurrent modules read whole sequences, exploration modules do nothing, and noisy layers learn."""
    no_exploration = set_exploration_type(ExplorationType.DETERMINISTIC, thread_local=True)
    with set_recurrent_mode(True), no_exploration, training_the_noise():
        yield


class Network:
    """Runs ``weights.module`` with ``weights``. An ensemble of plain MLPs runs at once, any other in turn."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.module = weights, weights.module
        self.in_keys = key_list(list(self.module.in_keys))  # type: ignore[arg-type]
        self.is_recurrent = "is_init" in self.in_keys
        self.state_keys = state_keys_of(self.module)
        paths = [path_of(key) for key in getattr(self.module, "out_keys", ())]
        outputs = [join(path[1:] if path[0] == "next" else path) for path in paths]
        self.produced_keys = [key for key in outputs if key not in self.in_keys or key in self.state_keys]
        """What a rollout holds because this network wrote it, and not because the env did."""
        steps = steps_of(self.module)
        self._is_plain = all(isinstance(step.function, PlainMLP) for step in steps)
        self.is_batched = weights.size is not None and self._is_plain and bool(steps)
        steps = batched(steps) if self.is_batched else steps
        self.plan = Plan(steps)
        self.trunks = [Plan(steps[:split]) for split in range(len(steps) + 1)]
        self.tails = [Plan(steps[split:]) for split in range(len(steps) + 1)]
        self.actor: ActorPlan | None = None
        with suppress(TypeError):  # it has no distribution
            self.actor = ActorPlan(self.module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self.weights,)

    def __call__(self, batch: Batch, frozen: bool = False) -> Values:
        """Return what a single network writes."""
        return self.run(self.plan, batch, frozen=frozen)[0]

    def read(self, batch: Batch, key: Key) -> Tensor:
        """Return one output of a single network, and skip the steps that come after it."""
        count = len(self.plan.steps)
        writers = [index for index, step in enumerate(self.plan.steps) if key in step.out_keys]
        return output_of(self.run(self.trunks[writers[-1] + 1 if writers else count], batch)[0], key)

    def in_place(self, frozen: bool = False) -> AbstractContextManager[None]:
        """Put a single network's weights into its module, for the length of a block."""
        if self.weights.is_in_module and not frozen:
            return nullcontext()
        return self.weights.using(self.weights.for_call(frozen))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the module in evaluation mode for the length of a block, and then each layer back as it was."""
        layers = [] if self._is_plain else [layer for layer in self.module.modules() if layer.training]
        for layer in layers:
            layer.training = False
        try:
            yield
        finally:
            for layer in layers:
                layer.training = True

    def run(
        self,
        plan: Plan,
        batch: Batch,
        features: list[Values] | None = None,
        frozen: bool = False,
        members: Members = None,
    ) -> list[Values]:
        """Return what ``plan`` writes in each pass, given the ``features`` that an earlier plan wrote in it.

        There is one pass for a single network or a batched ensemble, and otherwise one for each member.
        """
        written = []
        with nullcontext() if self._is_plain else learning_modes():
            for index, weights in enumerate(self._passes(frozen, members)):
                values = batch.values if features is None else {**batch.values, **features[index]}
                with weights:
                    written.append(plan(values, batch.size, batch.groups))
        return written

    def _passes(self, frozen: bool, members: Members) -> list[AbstractContextManager[None]]:
        """Return, for each pass, the context in which the module holds that pass's weights."""
        size = self.weights.size
        if size is None:
            return [self.in_place(frozen)]
        tensors = self.weights.for_call(frozen)
        if isinstance(members, slice):
            tensors, size = [tensor[members] for tensor in tensors], len(range(size)[members])
        elif members is not None:
            tensors, size = [tensor.index_select(0, members) for tensor in tensors], len(members)
        if self.is_batched:
            return [self.weights.using(tensors)]
        # cuDNN moves a recurrent layer's weights into one block, which it must not do to views.
        rows = [
            [row.clone() for row in tensor] if self.is_recurrent and slot.is_parameter else tensor.unbind()
            for tensor, slot in zip(tensors, self.weights.slots, strict=True)
        ]
        return [self.weights.using([row[member] for row in rows]) for member in range(size)]

    def steps_before(self, keys: Sequence[Key]) -> int:
        """Return how many of the first steps have nothing to do with ``keys``."""
        for index, step in enumerate(self.plan.steps):
            if isinstance(step, OpaqueStep) or overlap(keys, step.in_keys + step.out_keys):
                return index
        return 0

    def require_inputs(self, action_keys: Sequence[Key]) -> None:
        """Raise if the network ignores the actions, which would leave the actor without a gradient."""
        if action_keys and not overlap(action_keys, self.in_keys):
            raise KeyError(
                f"The actor chooses {list(action_keys)}, but the critic reads only {self.in_keys}."
            )


def output_of(written: Values, key: Key) -> Tensor:
    """Return one of a network's outputs."""
    if key not in written:
        raise KeyError(
            f"The loss needs {key!r} from a network that wrote {list(written)}. "
            "Change the network's out_keys, or give that name to the loss's set_keys."
        )
    return written[key]


def overlap(keys: Sequence[Key], others: Sequence[Key]) -> bool:
    """Tell whether any of ``keys`` is, or lies within, any of ``others``."""
    return any(key in others for key in keys) or any(
        is_within(key, other) for key in keys for other in others
    )
