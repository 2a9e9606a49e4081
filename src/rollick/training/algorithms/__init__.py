"""The built-in algorithms and their settings, such as ``PPO`` and ``PPOSettings``.

The reference shows the defaults for an env with no preset of its own. To see the values for one env, run
``rollick train ALGO ENV --help``. Subclass an algorithm to vary it.
"""

from __future__ import annotations

import importlib
import reprlib
import tomllib
from importlib import resources
from typing import TYPE_CHECKING, Any

from rollick.training.settings.common import Settings
from rollick.training.settings.messages import suggestion
from rollick.training.settings.references import reference_to, resolve

if TYPE_CHECKING:
    from rollick.training.algorithms.base import Algorithm

# Each algorithm is a folder with its settings, its recipe and its presets.
# Here is each folder's name, and that of the class in its recipe.py. Its settings.py has that name plus "Settings".
ALGORITHMS = {
    "ppo": "PPO",
    "a2c": "A2C",
    "reinforce": "Reinforce",
    "dqn": "DQN",
    "ddpg": "DDPG",
    "td3": "TD3",
    "sac": "SAC",
    "tqc": "TQC",
    "crossq": "CrossQ",
    "redq": "REDQ",
    "bc": "BC",
    "td3bc": "TD3BC",
    "cql": "CQL",
    "iql": "IQL",
}
__all__ = [name + suffix for name in ALGORITHMS.values() for suffix in ("", "Settings")]


def algorithm_name(algorithm: Any) -> str:
    """Return the name of an algorithm that may be given as its class."""
    return algorithm if isinstance(algorithm, str) else reference_to(algorithm)


def known_algorithm(name: str) -> str:
    """Return an algorithm's name as the registry has it. A user's, ``py:module:name``, stays as it is."""
    if ":" in name:
        return name
    if name.strip().lower() not in ALGORITHMS:
        raise ValueError(f"There is no algorithm {reprlib.repr(name)}. {suggestion(name, ALGORITHMS)}")
    return name.strip().lower()


def settings_class(name: str) -> type[Settings]:
    """Return an algorithm's settings. For a built-in one, this imports no torch."""
    if name in ALGORITHMS:
        return getattr(importlib.import_module(f"{__name__}.{name}.settings"), f"{ALGORITHMS[name]}Settings")
    return algorithm_class(name).settings_class


def algorithm_class(name: str) -> type[Algorithm]:
    """Return an algorithm's recipe."""
    if name in ALGORITHMS:
        return getattr(importlib.import_module(f"{__name__}.{name}.recipe"), ALGORITHMS[name])
    found = resolve(name, "algorithm")
    if not all(hasattr(found, part) for part in ("settings_class", "head", "make_loop", "without_effect")):
        raise ValueError(
            f"{name} is not an algorithm. Subclass rollick.training.Algorithm, and give it a settings_class, "
            "a head and a make_loop method."
        )
    return found


def presets_of(name: str) -> list[dict[str, Any]]:
    """Return an algorithm's presets: each has settings, and the patterns of the ``envs`` that it is for.

    A user's variant of a built-in algorithm has that one's presets.
    """
    if name not in ALGORITHMS:
        recipes = {f"{__name__}.{folder}.recipe": folder for folder in ALGORITHMS}
        bases = [
            recipes[base.__module__] for base in algorithm_class(name).__mro__ if base.__module__ in recipes
        ]
        return presets_of(bases[0]) if bases else []
    file = resources.files(f"{__name__}.{name}") / "presets.toml"
    return tomllib.loads(file.read_text("utf-8"))["preset"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    (folder,) = [folder for folder, known in ALGORITHMS.items() if name in (known, f"{known}Settings")]
    return settings_class(folder) if name.endswith("Settings") else algorithm_class(folder)
