"""The five specs of an env, and the rules between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

import torch

from rollick._core.errors import SpecError
from rollick._core.keys import Key, is_within, join, path_of, sibling
from rollick._core.layout import Layout, Leaf
from rollick.data.specs import Categorical, Composite, NonTensor, TensorSpec, Unbounded

SPEC_NAMES = ("observation", "reward", "done", "action", "state")
_EXCLUSIVE = [*combinations(("observation", "reward", "done"), 2), ("action", "state")]


def flag_spec(*batch_size: int) -> Categorical:
    """Return the spec of a done flag."""
    return Categorical(2, shape=(*batch_size, 1), dtype=torch.bool)


def ending_flags(*batch_size: int) -> Composite:
    """Return the done spec of a simulator that tells a termination from a truncation."""
    flags = {name: flag_spec(*batch_size) for name in ("done", "terminated", "truncated")}
    return Composite(flags, shape=batch_size)


@dataclass(eq=False)
class SpecSet:
    """An env's specs. Once sealed it never changes, so a new object means that bindings are stale."""

    observation: Composite
    reward: Composite
    done: Composite
    action: Composite
    state: Composite
    action_masks: dict[Key, Key] = field(default_factory=dict)
    """For an action key, the key in each frame that holds the mask for its random draws."""
    has_placeholders: bool = False
    """Whether the env resets itself, so that steps have a ``placeholder`` flag beside ``done``."""
    normalized: frozenset[str] = frozenset()
    """Which of ``"observation"`` and ``"reward"`` the simulator itself scales by running statistics."""
    _layouts: dict[tuple, Layout] = field(default_factory=dict, repr=False)

    @classmethod
    def empty(cls, batch_size: torch.Size, device: torch.device | None = None) -> SpecSet:
        """Return specs with no keys."""
        return cls(**{name: Composite(shape=batch_size, device=device) for name in SPEC_NAMES})  # type: ignore[arg-type]

    @property
    def batch_size(self) -> torch.Size:
        return self.done.shape

    def map(self, change: Callable[[Composite], Composite]) -> SpecSet:
        """Return new specs, with ``change`` applied to each of the five."""
        changed = (change(getattr(self, name)) for name in SPEC_NAMES)
        specs = SpecSet(*changed)  # type: ignore[arg-type]
        specs.action_masks, specs.has_placeholders = dict(self.action_masks), self.has_placeholders
        specs.normalized = self.normalized
        return specs

    def copy(self) -> SpecSet:
        """Return specs to edit. They share their leaves with these, so replace a leaf to change it."""
        return self.map(Composite.copy)

    def holding(self, key: Key, names: tuple[str, ...] = SPEC_NAMES) -> list[Composite]:
        """Return those of the named specs that have ``key``."""
        return [getattr(self, name) for name in names if key in getattr(self, name)]

    def add_defaults(self) -> None:
        """Give an env that declares no reward, or no done flag, the usual one."""
        if self.reward.is_empty():
            self.reward["reward"] = Unbounded((*self.batch_size, 1))
        if self.done.is_empty():
            self.done["done"] = flag_spec(*self.batch_size)

    def complete_flags(self) -> None:
        """Put ``done`` and ``terminated`` beside each flag that ends episodes."""
        for key, spec in self.done.items(include_nested=True, leaves_only=True):
            if path_of(key)[-1] in ("done", "terminated", "truncated"):
                for name in ("done", "terminated"):
                    if sibling(key, name) not in self.done:
                        self.done[sibling(key, name)] = spec.clone()

    def seal(self, culprit: str | None = None) -> SpecSet:
        """Complete the done flags, check that no two specs claim one key, and lock."""
        self.complete_flags()
        self._check(f" (added by {culprit})" if culprit else "")
        for name in SPEC_NAMES:
            getattr(self, name).lock_()
        return self

    def layout(self, batch_size: torch.Size, device: torch.device | None, uses_numpy: bool) -> Layout:
        """Flatten sealed specs. ``batch_size`` is their own, unless the env is not batch-locked."""
        wanted = (batch_size, device, uses_numpy)
        if wanted not in self._layouts:
            self._layouts[wanted] = self._flatten(*wanted)
        return self._layouts[wanted]

    def _flatten(self, batch_size: torch.Size, device: torch.device | None, uses_numpy: bool) -> Layout:
        own_dims = len(self.batch_size)

        def leaves(specs: Composite) -> dict[Key, Leaf]:
            shapes = {
                key: _shape_of(specs, key, spec)
                for key, spec in specs.items(include_nested=True, leaves_only=True)
            }
            return {
                key: Leaf((*batch_size, *shape[own_dims:]), specs[key].dtype) for key, shape in shapes.items()
            }

        groups = {
            path_of(key): tuple(spec.shape[own_dims:])
            for name in SPEC_NAMES
            for key, spec in getattr(self, name).items(True)
            if isinstance(spec, Composite) and spec.ndim > own_dims
        }
        parts = (self.observation, self.state, self.action, self.reward, self.done, self.placeholders())
        return Layout(batch_size, device, uses_numpy, groups, *map(leaves, parts))

    def done_keys(self, outermost: bool = False) -> list[Key]:
        """Return the key of each ``done`` flag, or only of those that no other one encloses."""
        keys = [
            key for key in self.done.keys(include_nested=True, leaves_only=True) if path_of(key)[-1] == "done"
        ]
        paths = [path_of(key)[:-1] for key in keys]
        enclosed = [any(path != outer and is_within(path, outer) for outer in paths) for path in paths]
        return [key for key, inner in zip(keys, enclosed, strict=True) if not (inner and outermost)]

    def placeholders(self) -> Composite:
        """Return the specs of the flags that mark steps whose next observation is unknown."""
        keys = self.done_keys(outermost=True) if self.has_placeholders else []
        flags = self.done.select(*keys)
        for key in keys:
            flags[sibling(key, "placeholder")] = flags.pop(key)
        return flags

    def _check(self, blame: str) -> None:
        leaves: dict[str, dict[Key, TensorSpec]] = {
            n: dict(getattr(self, n).items(include_nested=True, leaves_only=True)) for n in SPEC_NAMES
        }
        for first, second in _EXCLUSIVE:
            for key in leaves[first]:
                if key in leaves[second]:
                    raise SpecError(
                        f"key {key!r} is in both {first}_spec and {second}_spec{blame}. "
                        "Give one of them another name."
                    )
        owners = {key: name for name in SPEC_NAMES for key in leaves[name]}
        for key, name in owners.items():
            path = path_of(key)
            for group in (join(path[:length]) for length in range(1, len(path))):
                if group in owners:
                    raise SpecError(
                        f"key {group!r} is a leaf in {owners[group]}_spec and a group in {name}_spec{blame}. "
                        "Give one of them another name."
                    )
            if path[0] == "next" or leaves[name][key] is None:
                raise SpecError(
                    f"key {key!r} in {name}_spec{blame} needs a spec, and a name other than 'next'."
                )
        for key, spec in leaves["done"].items():
            if spec.dtype != torch.bool:
                raise SpecError(f"key {key!r} in done_spec{blame} is {spec.dtype}. Give it dtype=torch.bool.")
        for key in self.placeholders().keys(include_nested=True, leaves_only=True):
            if key in owners:
                raise SpecError(
                    f"key {key!r} in {owners[key]}_spec{blame} is kept for auto-reset. Rename it."
                )
        if not self.done_keys():
            raise SpecError(f"done_spec has no 'done', 'terminated' or 'truncated' key{blame}. Keep one.")


def _shape_of(specs: Composite, key: Key, spec: TensorSpec) -> torch.Size:
    group = specs if isinstance(key, str) else specs[key[:-1]]
    # NonTensor's default shape is (1,), by which users mean one object for each row.
    return (
        group.shape
        if isinstance(spec, NonTensor) and spec.shape.numel() == group.shape.numel()
        else spec.shape
    )
