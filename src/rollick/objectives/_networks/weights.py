"""Sets of weights for a user's module: its own, an ensemble's, or a target's.

The module is never copied. Another set is put into it for the length of a call, so that hooks, the training
mode and custom code behave alike for all of them.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rollick._core.compat.torch import buffer_table, copy_for_backward, is_saved, parameter_table


class Slot(NamedTuple):
    """Where a module keeps one parameter or buffer."""

    table: dict[str, Any]
    name: str
    is_parameter: bool
    is_saved: bool


def slots_of(module: nn.Module) -> dict[str, Slot]:
    """Return every slot of ``module`` by its path, in which slashes stand for dots."""
    slots = {}
    for path, owner in module.named_modules():
        for is_parameter, table in (True, parameter_table(owner)), (False, buffer_table(owner)):
            for name, tensor in table.items():
                if tensor is not None:
                    slot = Slot(table, name, is_parameter, is_saved(owner, name))
                    slots[f"{path}.{name}".strip(".").replace(".", "/")] = slot
    return slots


class Weights(nn.Module):
    """A module's own weights. Those in ``borrowed`` belong to another network, and are only read."""

    module: nn.Module

    def __init__(self, module: nn.Module, borrowed: Iterable[Tensor] = (), size: int | None = None) -> None:
        super().__init__()
        # Not a submodule: where the weights are copies, the module's own must not reach an optimiser.
        self.__dict__["module"] = module
        self.size = size
        """The number of members, for an ensemble."""
        slots = slots_of(module)
        self.paths, self.slots = list(slots), list(slots.values())
        borrowed_ids = {id(tensor) for tensor in borrowed}
        self.borrowed = [id(tensor) in borrowed_ids for tensor in self.installed()]
        self.copies: list[str | None] = [None] * len(slots)
        """For each slot, the name of the copy held here."""

    def follow(self, module: nn.Module) -> None:
        """Find the slots again, after ``module`` has been edited or has taken the place of the first."""
        slots = slots_of(module)
        self._require_fit(slots)
        if list(slots) != self.paths:
            self.paths, self.borrowed, self.copies = list(slots), [False] * len(slots), [None] * len(slots)
        self.__dict__["module"], self.slots = module, list(slots.values())

    def _require_fit(self, slots: dict[str, Slot]) -> None:
        if (any(self.copies) or any(self.borrowed)) and list(slots) != self.paths:
            raise self._outdated(sorted(set(slots) ^ set(self.paths)), "a target or a shared trunk")

    def _outdated(self, paths: list[str], reason: str) -> RuntimeError:
        return RuntimeError(
            f"The weights {paths} of a {type(self.module).__name__} changed after its loss was built, and "
            f"{reason} cannot follow that. Build the loss again, and then its optimiser and updater."
        )

    @property
    def is_in_module(self) -> bool:
        """Whether a call that trains these weights can use the module just as it is."""
        return type(self) is Weights and True not in self.borrowed

    def installed(self) -> list[Tensor]:
        """Return what the module holds now."""
        return [slot.table[slot.name] for slot in self.slots]

    def has_lazy_layers(self) -> bool:
        return any(is_lazy(tensor) for tensor in self.installed())

    def tensors(self) -> list[Tensor]:
        """Return one tensor for each slot, with the members on dimension 0 for an ensemble."""
        tensors, parameters, buffers = [], parameter_table(self), buffer_table(self)
        for slot, copy, borrowed in zip(self.slots, self.copies, self.borrowed, strict=True):
            if copy is not None:
                tensor = parameters[copy] if copy in parameters else buffers[copy]
            else:
                tensor = slot.table[slot.name]
                tensor = tensor.detach() if borrowed else tensor
                tensor = tensor if self.size is None else tensor.expand(self.size, *tensor.shape)
            tensors.append(tensor)
        return tensors

    def for_call(self, frozen: bool) -> list[Tensor]:
        """Return the tensors to compute with. A frozen call neither trains them nor moves statistics."""
        tensors = self.tensors()
        if not frozen and True not in self.borrowed:
            return tensors
        # A graph gets copies, so that its backward pass may come after another optimiser's step.
        in_graph = torch.is_grad_enabled()
        return [
            (tensor.detach().clone() if slot.is_parameter else copy_for_backward(tensor.detach()))
            if (frozen or borrowed) and (in_graph or not slot.is_parameter)
            else tensor
            for tensor, slot, borrowed in zip(tensors, self.slots, self.borrowed, strict=True)
        ]

    def install(self, tensors: Sequence[Tensor]) -> None:
        for slot, tensor in zip(self.slots, tensors, strict=True):
            slot.table[slot.name] = tensor

    @contextmanager
    def using(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Put ``tensors`` into the module for the length of the block."""
        own = self.installed()
        self.install(tensors)
        try:
            yield
        finally:
            self.install(own)

    def as_tensordict(self) -> TensorDictBase:
        """Return the tensors themselves, nested like the module."""
        with self.using(self.tensors()):
            params = TensorDict.from_module(self.module)
        params.batch_size = () if self.size is None else (self.size,)
        # Locked, since replacing an entry would change nothing in the loss.
        return TensorDictParams(params, no_convert="skip", lock=True)

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return super().train(mode)

    def _hold(self, index: int, copy: Tensor) -> None:
        path, slot = self.paths[index], self.slots[index]
        if isinstance(copy, nn.Parameter):
            self.register_parameter(path, copy)
        else:
            self.register_buffer(path, copy, persistent=slot.is_saved)
        self.copies[index] = path

    def _distinct_slots(self) -> list[int]:
        """Return the slots that need a copy, and let a tied weight share that of its first slot."""
        first: dict[int, int] = {}
        for index, tensor in enumerate(self.installed()):
            if not self.borrowed[index]:
                self.copies[index] = self.paths[first.setdefault(id(tensor), index)]
        return list(first.values())


class EnsembleWeights(Weights):
    """Stacked copies: of several like modules, or of one module, whose entries are then shuffled."""

    def __init__(self, modules: Sequence[nn.Module], size: int, borrowed: Iterable[Tensor] = ()) -> None:
        super().__init__(modules[0], borrowed, size)
        indices = self._distinct_slots()
        members = [Weights(module) for module in modules]
        if any(member.has_lazy_layers() for member in members):
            raise RuntimeError(
                f"An ensemble copies the weights of its {type(self.module).__name__}, whose size is not "
                "known yet. Give its layers an input size, or call it once on a batch first."
            )
        shapes = [[tensor.shape for tensor in member.installed()] for member in members]
        if any(member.paths != self.paths for member in members) or any(s != shapes[0] for s in shapes):
            raise ValueError("The networks of an ensemble must have the same layers, of the same sizes.")
        given = [member.installed() for member in members]
        for index in indices:
            original = given[0][index]
            rows = [tensors[index].detach() for tensors in given]
            while len(rows) < size:
                rows.append(_shuffled(rows[0]) if original.requires_grad else rows[0])
            stack = torch.stack(rows)
            is_parameter = self.slots[index].is_parameter
            self._hold(index, nn.Parameter(stack, original.requires_grad) if is_parameter else stack)

    def _require_fit(self, slots: dict[str, Slot]) -> None:
        super()._require_fit(slots)
        pairs = zip(self.paths, self.slots, self.copies, strict=True)
        if replaced := [path for path, slot, copy in pairs if copy and slots[path].table is not slot.table]:
            raise self._outdated(replaced, "an ensemble, which trains copies,")


class TargetWeights(Weights):
    """Weights that no loss trains: a copy of ``source`` if ``delayed``, or else a view of it."""

    source: Weights

    def __init__(self, source: Weights, delayed: bool) -> None:
        super().__init__(source.module, size=source.size)
        self.__dict__["source"] = source
        self.delayed = delayed
        self.distinct = self._distinct_slots() if delayed else []
        self._is_copied = False
        self._copy_once()

    def tensors(self) -> list[Tensor]:
        if self._copy_once():
            return super().tensors()
        return [tensor if is_lazy(tensor) else tensor.detach() for tensor in self.source.tensors()]

    def _require_fit(self, slots: dict[str, Slot]) -> None:
        super()._require_fit(slots)
        if self._is_copied and self.size is None:
            pairs = zip(slots.items(), self.tensors(), strict=True)
            if resized := [path for (path, slot), copy in pairs if slot.table[slot.name].shape != copy.shape]:
                raise self._outdated(resized, "a target of the old size")

    def _copy_once(self) -> bool:
        """Make the copy, which must wait for lazy layers to learn their size, and tell whether it exists."""
        if self.delayed and not self._is_copied and not self.source.has_lazy_layers():
            live = self.source.tensors()
            for index in self.distinct:
                self._hold(index, live[index].detach().clone(memory_format=torch.contiguous_format))
            self._is_copied = True
        return self._is_copied

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._copy_once()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._copy_once()
        super()._load_from_state_dict(*args, **kwargs)

    def for_call(self, frozen: bool) -> list[Tensor]:
        return super().for_call(frozen=True) if self._copy_once() else self.source.for_call(frozen=True)

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Return each tensor of the copy once, with the live tensor that it follows."""
        targets, live = self.tensors(), self.source.tensors()
        return [(targets[index], live[index]) for index in self.distinct if self._is_copied]


def _shuffled(tensor: Tensor) -> Tensor:
    """Return the same numbers in a new order: a fresh draw from whatever initialised them."""
    return tensor.flatten()[torch.randperm(tensor.numel(), device=tensor.device)].view(tensor.shape)
