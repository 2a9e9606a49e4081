"""Noticing that a module has been edited since it was planned."""

from operator import is_
from typing import Any

from tensordict.nn import NormalParamExtractor, TensorDictModuleBase
from torch import nn
from torch.compiler import is_dynamo_compiling

from rollick._core.compat.torch import child_table, hook_tables


class ModuleSnapshot:
    """What a plan takes from a module once: its layers, which of them have hooks, and its keys and settings.

    Weights and the training mode are no part of it, since a plan reads those on every call.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        parts = list(module.modules())
        self._families = [(part, dict(child_table(part))) for part in parts]
        # torch.compile stops at any mention of a torch RNN.
        self._compiled_families = [
            (part, list(children.values()))
            for part, children in self._families
            if children and not any(isinstance(child, nn.RNNBase) for child in children.values())
        ]
        self._unhooked = [table for part in parts for table in hook_tables(part) if not table]
        self._unpatched = [vars(part) for part in parts if "forward" not in vars(part)]
        self._settings = [
            (vars(part), *_settings_of(part))
            for part in parts
            if isinstance(part, (TensorDictModuleBase, NormalParamExtractor))
        ]

    def is_current(self) -> bool:
        """Tell whether a plan made now would be the same. Compiled code notices only changes of layers."""
        if is_dynamo_compiling():
            return all(
                _same(list(child_table(part).values()), then) for part, then in self._compiled_families
            )
        for part, children in self._families:
            if child_table(part) != children:
                return False
        for attributes, names, settings in self._settings:
            if not all(map(is_, map(attributes.get, names), settings)):
                return False
        return not any(self._unhooked) and not any("forward" in own for own in self._unpatched)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleSnapshot, (self.module,)


def _settings_of(module: nn.Module) -> tuple[list[str], list[Any]]:
    """Return the names and values of the attributes that a user may set."""
    names = [
        name for name in vars(module) if name.endswith("_keys") or not name.startswith(("_", "training"))
    ]
    return names, [vars(module)[name] for name in names]


def _same(modules: list[nn.Module], others: list[nn.Module]) -> bool:
    return len(modules) == len(others) and all(a is b for a, b in zip(modules, others, strict=True))
