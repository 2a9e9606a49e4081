"""An env's private state, and its metaclass."""

from __future__ import annotations

import inspect
from abc import ABCMeta
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch

from rollick._core.compat.python import get_signature
from rollick.envs._engine.auto_reset import AutoReset
from rollick.envs._engine.episodes import Episodes
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper


@dataclass
class Binding:
    """An env's layers for one set of specs and one batch size."""

    specs: SpecSet
    native: Stepper
    """The class's own frame methods, which its inherited TensorDict hooks call."""
    episodes: Episodes
    """The whole env: with the user's hooks in their place, and auto-reset around them."""
    looped: Episodes
    """What the rollout loop drives: `episodes`, or a user's own public ``step`` and ``reset``."""


@dataclass
class Engine:
    """Everything that `EnvBase` keeps, in one attribute, so that a subclass may use any other name."""

    specs: SpecSet
    device: torch.device | None
    allow_done_after_reset: bool = False
    auto_reset: AutoReset | None = None
    generator: torch.Generator | None = None
    """For random actions. Until the env is seeded, they come from torch's global generator."""
    is_built: bool = False
    is_started: bool = False
    is_closed: bool = False
    may_reopen: bool = False
    """Whether it was a collector that closed the env, so that its owner may go on using it."""
    bindings: dict[torch.Size, Binding] = field(default_factory=dict)
    dependents: WeakSet[Any] = field(default_factory=WeakSet)
    """The transformed envs above this one, whose keys must not clash with a new spec either."""

    def __getstate__(self) -> dict[str, Any]:
        # Both refer to the original env, not to its copy.
        return {name: value for name, value in vars(self).items() if name not in ("bindings", "dependents")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, bindings={}, dependents=WeakSet())


class EnvType(ABCMeta):
    """Takes the auto-reset keywords for any subclass, and checks the specs once ``__init__`` has ended."""

    def __call__(
        cls, *args: Any, auto_reset: bool = False, auto_reset_replace: bool = True, **kwargs: Any
    ) -> Any:
        env = super().__call__(*args, **kwargs)
        if "_engine" not in vars(env):
            raise RuntimeError(f"{cls.__name__}.__init__ must call super().__init__().")
        env._finish_building(AutoReset(auto_reset_replace) if auto_reset else None)
        return env

    @property
    def __signature__(cls) -> inspect.Signature:
        signature = get_signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])
