"""Env factories on their way to other processes."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import torch

from rollick._core.workers.pickling import serialize
from rollick.envs.base import EnvBase
from rollick.envs.batched.rows import made_by


class EnvCreator:
    """Wraps a function that makes an env, so that it can be pickled even if it is a lambda or a closure.

    Calling it makes the env. `ParallelEnv` wraps such functions by itself, so you seldom need this.

    Args:
        create_env_fn: The function. Nothing calls it until this object is called.
        create_env_kwargs: Keywords for the function.
        share_memory: Accepted for TorchRL's sake, and ignored.
        **kwargs: More keywords for the function.
    """

    def __init__(
        self,
        create_env_fn: Callable[..., EnvBase],
        create_env_kwargs: Mapping[str, Any] | None = None,
        share_memory: bool = True,
        **kwargs: Any,
    ) -> None:
        if isinstance(create_env_fn, EnvBase) or not callable(create_env_fn):
            raise TypeError(
                f"EnvCreator takes a function that makes an env, not a {type(create_env_fn).__name__}."
            )
        self.create_env_fn = create_env_fn
        self.create_env_kwargs = {**(create_env_kwargs or {}), **kwargs}

    def __call__(self, **kwargs: Any) -> EnvBase:
        return made_by(self.create_env_fn, {**self.create_env_kwargs, **kwargs})

    def __getstate__(self) -> bytes:
        return serialize(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __repr__(self) -> str:
        return f"EnvCreator({self.create_env_fn!r})"


def picklable(factories: list[Any], auto_wrap: bool) -> list[Any]:
    """Return ``factories``, with one `EnvCreator` for each distinct one that needs it."""
    ready: dict[int, Any] = {}
    for factory in {id(factory): factory for factory in factories}.values():
        try:
            pickle.dumps(factory)
            ready[id(factory)] = factory
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            if not auto_wrap:
                raise TypeError(
                    f"The factory {factory!r} cannot be pickled ({error}), so it cannot reach a worker. Use "
                    "functools.partial over a function at a module's top level, or pass auto_wrap_envs=True."
                ) from error
            ready[id(factory)] = EnvCreator(factory)
    return [ready[id(factory)] for factory in factories]


class Registrations:
    """The ids that Gymnasium knows in this process, and torch's default dtype, for a worker to have too."""

    def __init__(self) -> None:
        self._dtype, self._specs = torch.get_default_dtype(), []
        for spec in gymnasium.registry.values():
            if not str(spec.entry_point).startswith("ale_py"):  # hundreds, which register themselves
                # One that cannot be pickled matters only if it is used, and then Gymnasium says so.
                with contextlib.suppress(Exception):
                    self._specs.append(serialize(spec))

    def install(self) -> None:
        """Register them in this process."""
        torch.set_default_dtype(self._dtype)
        for pickled in self._specs:
            with contextlib.suppress(Exception):
                spec = pickle.loads(pickled)
                gymnasium.registry[spec.id] = spec
