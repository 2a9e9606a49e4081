"""The choice between Gymnasium and its forerunner, Gym, of which rollick runs only the first."""

import importlib
import warnings
from contextlib import ContextDecorator
from types import ModuleType
from typing import Self

import gymnasium


class set_gym_backend(ContextDecorator):
    """A context or decorator that is accepted for TorchRL's sake. It changes nothing: `GymEnv` always uses Gymnasium.

    Args:
        backend: ``"gymnasium"`` or that module. ``"gym"`` gives a warning, and anything else an error.
    """

    backend = gymnasium
    """The module that makes the envs."""

    def __init__(self, backend: str | ModuleType) -> None:
        name = backend.__name__ if isinstance(backend, ModuleType) else backend
        if name == "gym":
            warnings.warn(
                "rollick makes envs with Gymnasium, and not with Gym, so only Gymnasium's ids are known. "
                "Ask for 'gymnasium' to go without this warning.",
                stacklevel=2,
            )
        elif name != "gymnasium":
            raise ValueError(f"The Gym back end is 'gymnasium', not {backend!r}.")

    def set(self) -> None:
        """Do nothing, since Gymnasium is the back end already."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None


def gym_backend(submodule: str | None = None) -> ModuleType:
    """Return the module ``gymnasium``, or its ``submodule`` of that name, such as ``"spaces"``."""
    return importlib.import_module(f"gymnasium.{submodule.lstrip('.')}") if submodule else gymnasium
