"""Taking back what a function did while it was recorded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rollick._capture.views import View
from rollick._core.compat.dispatch import generator_identity


class UndoLog:
    """Is told of each change before it happens."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], Any]] = []
        self._saved: set[Any] = set()

    def save_tensor(self, tensor: Tensor, operation: str, arguments: dict[str, Any]) -> None:
        """Keep the part of ``tensor`` that the operation may write. Of a large table, that is a few rows."""
        view = View.of(tensor, 0)
        target = view.unexpanded().on(tensor.untyped_storage())
        index: Any = None
        if operation in ("index_put_", "_index_put_impl_"):
            index = [slice(None) if each is None else each.clone() for each in arguments["indices"]]
        elif operation in ("index_copy_", "index_add_", "index_fill_") and tensor.ndim:
            index = [slice(None)] * (arguments["dim"] % tensor.ndim) + [arguments["index"].clone()]
        if index is not None and target.shape == tensor.shape:
            self._actions.append(partial(target.__setitem__, tuple(index), target[tuple(index)].clone()))
        elif self._is_new((tensor.data_ptr(), view)):
            # Moments start as zeros, which take no memory to remember.
            span = View(0, view.start, (view.end - view.start,), (1,), torch.uint8)
            is_zero = target.is_contiguous() and not span.on(tensor.untyped_storage()).any()
            self._actions.append(target.zero_ if is_zero else partial(target.copy_, target.clone()))

    def save_generator(self, generator: torch.Generator) -> None:
        if self._is_new(generator_identity(generator)):
            self._actions.append(partial(generator.set_state, generator.get_state()))

    def restore_last(self, generator: torch.Generator, state: Tensor) -> None:
        """Have `undo` end by putting ``generator`` in a state that is older than any that was saved."""
        self._actions.insert(0, partial(generator.set_state, state))

    def save_attributes(self, owner: object) -> None:
        """Keep ``owner``'s attributes, and the entries of the dicts and lists among them."""
        self._save_container(vars(owner))

    def undo(self) -> None:
        with torch.inference_mode():  # the one mode in which any tensor may be written to
            while self._actions:
                self._actions.pop()()

    def _save_container(self, value: Any) -> None:
        if isinstance(value, LRScheduler):
            self.save_attributes(value)
        elif isinstance(value, Optimizer):  # a scheduler's
            self._save_container(value.param_groups)
        elif isinstance(value, dict | list) and self._is_new(("container", id(value))):
            self._actions.append(partial(_refill, value, value.copy()))
            for item in value.values() if isinstance(value, dict) else value:
                self._save_container(item)

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._saved
        self._saved.add(key)
        return is_new


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(content)
