"""Everything about a module that a plan or a recording takes for granted, in a form that is quick to check."""

import enum
import functools
import operator
import types
import weakref
from collections.abc import Collection
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollick._core.compat.dispatch import dict_version
from rollick._core.compat.torch import buffer_table, global_hooks, version_of

_SCALARS = (type(None), bool, int, float, str, bytes)
_CONSTANTS = (*_SCALARS, torch.dtype, torch.device, enum.Enum, np.number, slice, type(...), weakref.ref)
# Code from these packages computes on tensors alone. Anyone else's may count, or draw from NumPy.
_PURE_PACKAGES = (
    "torch.nn.",
    "torch.distributions.",
    "torch.functional.",
    "torch._C._nn.",
    "torch.utils.hooks.",  # the handles that a lazy layer keeps until its first call
    "tensordict.",
    "rollick.",
)
_FEW_VALUES = 4096
_END = (object(),)


class Fingerprint:
    """The attributes of ``root`` and of all that it holds, but not the values of parameters and buffers."""

    def __init__(self, root: object) -> None:
        self.is_pure = True
        """Whether a call is known to do nothing but torch operations, which a recording can repeat."""
        self._seen: dict[int, object] = {}
        self._dicts: list[dict[Any, Any]] = []
        self._sequences: list[Collection[object]] = []
        self._empty: list[Collection[object]] = []
        self._tensors: list[Tensor] = []
        for part in (root, *global_hooks()):
            self._visit(part)
        self._dict_values = self._values_in_dicts()
        self._dict_versions = list(map(dict_version, self._dicts))
        self._items = list(chain(*self._sequences, _END))
        self._versions = list(map(version_of, self._tensors))
        self._copies = [
            t.detach().clone() if _is_plain(t) and t.numel() <= _FEW_VALUES else None for t in self._tensors
        ]

    def is_current(self) -> bool:
        """Tell whether nothing has been assigned, added or removed since."""
        if any(self._empty) or not self._tensors_stand():
            return False
        if not all(map(operator.is_, chain(*self._sequences, _END), self._items)):
            return False
        versions = list(map(dict_version, self._dicts))
        # A dict that was written to may hold what it did, as after eval() and train().
        if versions != self._dict_versions and not all(
            map(_is_same, self._values_in_dicts(), self._dict_values)
        ):
            return False
        self._dict_versions = versions
        return True

    def _tensors_stand(self) -> bool:
        versions = list(map(version_of, self._tensors))
        if versions == self._versions:
            return True
        # Loading weights writes to every tensor, mostly what it holds already.
        for tensor, copy, now, before in zip(
            self._tensors, self._copies, versions, self._versions, strict=True
        ):
            if now != before and (copy is None or not torch.equal(tensor, copy)):
                return False
        self._versions = versions
        return True

    def _values_in_dicts(self) -> list[object]:
        return [item for table in self._dicts for item in (*table, *table.values(), _END)]

    def _visit(self, value: object) -> None:
        if isinstance(value, _CONSTANTS) or id(value) in self._seen or hasattr(type(value), "_is_constant"):
            return
        self._seen[id(value)] = value  # held, so that its id is not used again
        if isinstance(value, Tensor):
            self.is_pure &= _is_plain(value)
            if not isinstance(value, nn.Parameter) and not value.is_inference():
                self._tensors.append(value)  # such as a distribution's bounds, from which a plan derives more
        elif isinstance(value, (dict, list, set, tuple, frozenset)):
            self._visit_items(value)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            self._visit((value.__self__, value.__func__))
        elif isinstance(value, types.BuiltinFunctionType):
            self.is_pure &= value.__module__ == "torch" or _is_pure(value)
        elif isinstance(value, types.FunctionType) and value.__name__ == "__annotate__":
            pass  # functools.update_wrapper copies it, and its closure holds a whole class namespace
        elif isinstance(value, (type, types.FunctionType)):
            self.is_pure &= _is_pure(value)
            if self.is_pure:
                self._visit([cell.cell_contents for cell in getattr(value, "__closure__", None) or ()])
        else:
            self._visit_object(value)

    def _visit_items(self, container: Collection[object]) -> None:
        self._watch(container)
        for item in container.values() if isinstance(container, dict) else container:
            self._visit(item)

    def _watch(self, container: Collection[object]) -> None:
        if not container:
            self._empty.append(container)
        elif isinstance(container, dict):
            self._dicts.append(container)
        elif not isinstance(container, (tuple, frozenset)):
            self._sequences.append(container)

    def _visit_object(self, value: object) -> None:
        attributes = getattr(value, "__dict__", None)
        if not _is_pure(type(value)):
            # A plan just calls it, so only the keys that it declares matter.
            self.is_pure = False
            if attributes and isinstance(value, nn.Module):
                self._dicts.append(attributes)
                self._visit([part for name, part in attributes.items() if name.endswith("_keys")])
            return
        if attributes is None:
            self._visit([getattr(value, name, None) for name in getattr(value, "__slots__", ())])
            return
        if attributes.get("mask") is not None and not isinstance(value, nn.Module):
            self.is_pure = False  # an env may replace the mask of a spec at any step
        if isinstance(value, nn.Module):  # every call reads a buffer afresh, so its values are free to change
            buffers = buffer_table(value)
            self._seen[id(buffers)] = buffers
            self._watch(buffers)
            self.is_pure &= all(buffer is None or _is_plain(buffer) for buffer in buffers.values())
        self._visit_items(attributes)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter, nn.Buffer) and tensor.is_cpu


def _is_pure(code: object) -> bool:
    """Tell whether a class or a function is from a known package, or a class that says itself that it is pure."""
    package = f"{getattr(code, '__module__', None)}."
    if package.startswith("torch.nn.utils."):  # hooks, and parametrisations that keep a cache
        return False
    if not isinstance(code, type):
        return package.startswith(_PURE_PACKAGES)
    if package.startswith("rollick.") and issubclass(code, nn.Module):  # envs and transforms keep state
        return package.startswith("rollick.modules.") or getattr(code, "_is_pure", False)
    return package.startswith(_PURE_PACKAGES) or vars(code).get("_is_pure", False)


def _is_same(now: object, before: object) -> bool:
    return now is before or (type(now) is type(before) and type(now) in _SCALARS and now == before)
