"""The user's own code in a setting: an env, a wrapper, an encoder or an algorithm, named ``py:module:name``."""

import importlib
import os
import sys
from typing import Any, NewType

from rollick.training.settings.messages import suggestion

CodeName = NewType("CodeName", str)
"""A setting that names code, as in ``py:module:name``. In Python it may be given as the object itself."""

CODE_SETTINGS = ("algorithm", "env", "encoder", "wrappers")
"""The settings that may hold such objects."""

_NO_MODULE = "<unnamed>"


class Reference(str):
    """The name of an object that the caller has handed over, so that nothing need be imported or trusted.

    A config holds only the text.
    """

    target: Any

    def __deepcopy__(self, memo: Any) -> str:
        return str(self)


def reference_to(target: Any) -> Reference:
    """Return the name under which ``target`` can be imported again, or else one that says it cannot."""
    module = getattr(target, "__module__", None) or _NO_MODULE
    name = getattr(target, "__qualname__", type(target).__name__)
    # Importing a script again would run it again.
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not target:
        module, name = _NO_MODULE, name.rpartition(".")[2]
    reference = Reference(f"py:{module}:{name}")
    reference.target = target
    return reference


def is_unnamed(name: str) -> bool:
    """Tell whether ``name`` stands for an object that no other process can import."""
    return name.startswith(f"py:{_NO_MODULE}:")


def imports_code(name: str) -> bool:
    """Tell whether using ``name`` imports a module that it chooses, as ``module:Env-v0`` does too."""
    return ":" in name and not isinstance(name, Reference)


def resolve(name: str, setting: str) -> Any:
    """Return the object that ``py:module:name`` or ``module:name`` stands for, in the given ``setting``."""
    if isinstance(name, Reference):
        return name.target
    if is_unnamed(name):
        raise ValueError(
            f"This run's {setting} was given as an object that cannot be imported ({name.rpartition(':')[2]}). "
            f"In Python, pass it again as {setting}=."
        )
    parts = name.removeprefix("py:").split(":")
    if len(parts) != 2 or not all(parts) or "/" in name or parts[0].endswith(".py"):
        raise ValueError(
            f"The {setting} {name!r} should read py:module:name. For make_{setting.rstrip('s')} in "
            f"project/maze.py, that is py:project.maze:make_{setting.rstrip('s')}."
        )
    module = import_from_working_directory(parts[0], name)
    found = getattr(module, parts[1], None)
    if not callable(found):
        known = getattr(module, "__all__", None) or [
            key for key, value in vars(module).items() if callable(value)
        ]
        advice = suggestion(parts[1], known, f"Name one that gives the {setting}.")
        raise ValueError(f"The module {parts[0]} has no function or class {parts[1]!r}. {advice}")
    return found


def import_from_working_directory(module: str, name: str) -> Any:
    """Import a module that ``name`` needs, which may lie in the working directory."""
    # It stays on the path, since the module may import its neighbours later, and workers inherit the path.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # it exists, and lacks something that it imports
            raise
        raise ValueError(
            f"{name} needs the module {module!r}, which is neither installed nor in the working directory, "
            f"{os.getcwd()}."
        ) from None
