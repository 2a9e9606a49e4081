"""Errors shared by several packages: for bad specs, and for a missing extra."""

import importlib
from types import ModuleType


class SpecError(RuntimeError):
    """Specs contradict each other, or data contradicts its spec."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it. No other message should say that."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        second_step = " Then run: pip install --no-deps dm_control." if extra == "dm-control" else ""
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with rollick's {extra!r} extra. "
            f"In a clone of rollick, run: pip install '.[{extra}]'. "
            f"If you installed from git, run: pip install 'rollick[{extra}] @ git+URL', with the same URL."
            f"{second_step} If pip fails, as some extras do on Python 3.15, see docs/installation.md.",
            name=error.name,
        ) from error
