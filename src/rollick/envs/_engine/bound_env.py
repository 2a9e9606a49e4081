"""The private half of `EnvBase`: specs, bindings and saved state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import nn

from rollick._core.layout import Frame, Layout
from rollick._core.saving.generators import load_generator, save_generator
from rollick._core.seeds import seed_chain
from rollick.envs._engine import snapshots
from rollick.envs._engine.auto_reset import AutoReset
from rollick.envs._engine.binding import Binding, Engine, EnvType
from rollick.envs._engine.episodes import Episodes
from rollick.envs._engine.spec_access import SpecAccess
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper, overrides
from rollick.envs._engine.user_hooks import hooked_reset, hooked_step


class BoundEnv(SpecAccess, nn.Module, metaclass=EnvType):
    """A built-in env implements the frame methods here. A user's implements the three hooks."""

    batch_locked: bool = True
    """Whether inputs must have the env's batch size. A stateless env may set this to False."""

    _uses_numpy = False
    _actions_only = False
    _engine: Engine

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return self._inner_attribute(name)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        """Start new episodes, and return a TensorDict with their first observations. A subclass defines this.

        Args:
            tensordict: The reset's input, or None. If it has a ``"_reset"`` mask, start only the marked rows again.
                What you return for the other rows is ignored.
            **kwargs: The keywords that were given to `reset`.
        """
        native = self._binding(self._batch_size_of(tensordict)).native
        request = None if tensordict is None else native.layout.frame_of(tensordict)
        return native.layout.tensordict_of(native.reset(request, **kwargs))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Apply the action in ``tensordict``. A subclass defines this.

        Return a TensorDict with the next observations, the reward, and any of ``done``, ``terminated`` and
        ``truncated``.
        """
        native = self._binding(self._batch_size_of(tensordict)).native
        return native.layout.tensordict_of(native.step(native.layout.frame_of(tensordict)))

    def _set_seed(self, seed: int) -> None:
        """Seed the env's own generators with ``seed``. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} cannot be seeded. Define _set_seed(self, seed).")

    def _reset_frame(self, request: Frame | None, **kwargs: Any) -> Frame:
        raise NotImplementedError

    def _step_frame(self, frame: Frame) -> Frame:
        raise NotImplementedError

    def _bind(self, layout: Layout) -> Stepper:
        """Return the class's own stepper. Override this, or the two frame methods."""
        return Stepper(layout, self._reset_frame, self._step_frame, self._actions_only)

    def _seed(self, seed: int, static_seed: bool) -> int:
        """Seed the env and return the next unused seed. A batch overrides this, to use one for each row."""
        self._set_seed(seed)
        return seed if static_seed else seed_chain(seed, 1)[1]

    def _save_state(self) -> Any:
        """Return what this class needs to go on, as a tree of plain data. Each built-in env overrides this."""
        return snapshots.save_attributes(self)

    def _load_state(self, state: Any) -> bool:
        """Undo `_save_state` on an env built alike, and tell whether that was exact."""
        return snapshots.load_attributes(self, state)

    def _inner_attribute(self, name: str) -> Any:
        """Return a public attribute that this env lacks, from what it wraps, or raise `AttributeError`."""
        return super().__getattr__(name)

    def _read_attribute(self, path: str) -> Any:
        """Return an attribute such as ``"unwrapped.ale.lives"``, called if it is a method. A batch lists its rows'."""
        value = attrgetter(path)(self)
        return value() if callable(value) else value

    def _close(self) -> None:
        """Release what the env holds. This is called once."""

    def _state_dict(self) -> dict[str, Any]:
        """Return all that the env needs to go on. torch's ``state_dict`` has only its parameters and buffers."""
        engine = self._engine
        has_own = overrides(self, BoundEnv, "_save_state") and overrides(self, nn.Module, "state_dict")
        return {
            "state": self._save_state(),
            "state_dict": snapshots.copied(self.state_dict()) if has_own else None,
            "generator": None if engine.generator is None else save_generator(engine.generator)[1],
            "held": snapshots.copied(engine.auto_reset.held) if engine.auto_reset else {},
            "is_started": engine.is_started,
        }

    def _load_state_dict(self, state_dict: dict[str, Any]) -> bool:
        """Go back to a `_state_dict`, and tell whether that was exact. If not, reset before stepping."""
        engine = self._engine
        exact = self._load_state(state_dict["state"])
        if state_dict["state_dict"] is not None:
            self.load_state_dict(snapshots.copied(state_dict["state_dict"]))
        state = state_dict["generator"]
        engine.generator = None if state is None else load_generator("torch", state)
        if engine.auto_reset:
            held = state_dict["held"] if exact else {}
            engine.auto_reset.held = snapshots.loaded_frame(held, self._stepper().layout)
        engine.is_started = state_dict["is_started"]
        return exact

    def _running_statistics(self) -> frozenset[str]:
        """Return those of ``"observation"`` and ``"reward"`` that the env scales by statistics that it learns.

        A policy that was trained on such observations acts wrongly on those of a new env. This sees Gymnasium's
        wrappers and each `VecNorm` that is not frozen, through transforms and batches.
        """
        specs = self._specs
        learning = [module for module in self.modules() if getattr(module, "_keeps_statistics", False)]
        keys = [key for module in learning for key in cast(Any, module).out_keys]
        return specs.normalized | {"reward" if key in specs.reward else "observation" for key in keys}

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        """Return, for each of ``rows``, the ``info`` of its simulator's latest step: these ``keys``, or all."""
        return [{} for _ in rows]

    @property
    def _specs(self) -> SpecSet:
        return self._engine.specs if self._engine.is_built else self._sealed(self._engine.specs.copy())

    @property
    def _shown_specs(self) -> SpecSet:
        return self._engine.specs

    def _set_specs(self, specs: SpecSet) -> None:
        engine, before = self._engine, self._engine.specs
        engine.specs = self._sealed(specs) if engine.is_built else specs
        try:
            for env in list(engine.dependents):
                env._specs  # noqa: B018  (raises if keys clash)
        except BaseException:
            engine.specs = before
            raise

    def _sealed(self, specs: SpecSet) -> SpecSet:
        specs.add_defaults()
        specs.has_placeholders |= self._engine.auto_reset is not None
        return specs.seal()

    def _finish_building(self, auto_reset: AutoReset | None) -> None:
        for hook, frame_method in (("_reset", "_reset_frame"), ("_step", "_step_frame")):
            if not overrides(self, BoundEnv, hook, frame_method, "_bind"):
                raise TypeError(
                    f"{type(self).__name__} has no {hook} method. Define _reset, _step and _set_seed."
                )
        if auto_reset is not None and not self._engine.specs.has_placeholders:
            self._engine.auto_reset = auto_reset
        self._engine.is_built = True
        self._set_specs(self._engine.specs.copy())

    def _batch_size_of(self, tensordict: TensorDictBase | None) -> torch.Size:
        own = self.batch_size
        if tensordict is None or tensordict.batch_size == own:
            return own
        if not self.batch_locked:
            return tensordict.batch_size
        raise RuntimeError(
            f"{type(self).__name__} has the batch size {tuple(own)}, and the TensorDict has "
            f"{tuple(tensordict.batch_size)}. Give it batch_size=env.batch_size."
        )

    def _stepper(self, batch_size: torch.Size | None = None) -> Stepper:
        """Return the whole env as a stepper, for a layer to wrap."""
        return self._binding(self.batch_size if batch_size is None else batch_size).episodes.stepper

    def _binding(self, batch_size: torch.Size) -> Binding:
        engine, specs = self._engine, self._specs
        earlier = engine.bindings.get(batch_size)
        if earlier is not None and earlier.specs is specs:
            return earlier
        native = self._bind(specs.layout(batch_size, self.device, self._uses_numpy))
        episodes = Episodes(self._with_hooks(native))
        engine.bindings[batch_size] = binding = Binding(specs, native, episodes, self._looped(episodes))
        if earlier is not None:
            episodes.latest = binding.looped.latest = earlier.episodes.latest
        return binding

    def _with_hooks(self, stepper: Stepper) -> Stepper:
        engine, layout, name = self._engine, stepper.layout, type(self).__name__
        if overrides(self, BoundEnv, "_reset"):
            stepper = replace(
                stepper, reset=hooked_reset(self._reset, layout, name, engine.allow_done_after_reset)
            )
        if overrides(self, BoundEnv, "_step"):
            stepper = replace(stepper, step=hooked_step(self._step, layout, name), actions_only=False)
        if engine.auto_reset is not None:
            stepper = engine.auto_reset.wrap(stepper)
        inner_reset = stepper.reset

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            fresh = inner_reset(request, **kwargs)
            engine.is_started = True
            return fresh

        return replace(stepper, reset=reset)

    def _looped(self, episodes: Episodes) -> Episodes:
        raise NotImplementedError
