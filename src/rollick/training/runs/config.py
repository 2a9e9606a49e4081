"""Settings from presets, a config file and overrides, in that order; and ``config.toml`` from settings."""

import dataclasses
import re
import reprlib
import tomllib
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import tomli_w

from rollick._core.saving.files import PathLike
from rollick.training.algorithms import known_algorithm, presets_of, settings_class
from rollick.training.runs.text import decoded
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import Rule, declared_settings
from rollick.training.settings.messages import suggestion
from rollick.training.settings.values import MOST_NESTING, checked_value, toml_float

FORMAT_VERSION = 2
_MOST_BYTES = 1_000_000
_STRING_OR_COMMENT = re.compile(
    r'''("""(?s:.*?)(?:"""|\Z)|\'\'\'(?s:.*?)(?:\'\'\'|\Z)|"(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?|#.*)'''
)


class UnknownSettingError(ValueError, TypeError):
    """A key that the algorithm lacks: a bad value in a file, and a bad keyword in a call."""


def make_settings(
    algorithm: str, env: Any, overrides: Mapping[str, Any] | None = None, config: PathLike | None = None
) -> Settings:
    """Return the settings of a new run."""
    return with_presets(given_settings(algorithm, env, overrides or {}, config))


def given_settings(
    algorithm: str, env: Any, overrides: Mapping[str, Any], config: PathLike | None = None
) -> dict[str, Any]:
    """Return what the user has chosen for a new run, checked one by one."""
    algorithm = known_algorithm(algorithm)
    values: dict[str, Any] = {}
    if config is not None:
        written, version = read_config(config)
        if version == 1 and "revision" not in {*written, *overrides}:
            written["revision"] = 1
            warnings.warn(
                f"{config} has format_version = 1, so this run keeps the rules of that time, faults included. "
                "Delete that line to train by today's.",
                stacklevel=3,
            )
        values = _checked(algorithm, written, f"In {config}: ")
    return values | _checked(algorithm, {**overrides, "algorithm": algorithm, "env": env})


def with_presets(given: Mapping[str, Any]) -> Settings:
    """Return the ``given`` settings on top of the presets for their env."""
    algorithm, preset = given["algorithm"], given.get("preset")
    if preset and not _matching_presets(algorithm, preset, general=False):
        known = [name for entry in presets_of(algorithm) for name in entry["envs"] if name != "*"]
        raise ValueError(f"{algorithm} has no preset for {preset!r}. {suggestion(preset, known)}")
    values = preset_values(algorithm, preset or given["env"])
    if preset:
        values.pop("env_kwargs", None)  # they are for the preset's own env, and this one may not take them
    return settings_class(algorithm)(**values | dict(given))


def preset_values(algorithm: str, env: str) -> dict[str, Any]:
    """Return the settings that an algorithm's presets give for an env."""
    values: dict[str, Any] = {}
    for preset in _matching_presets(algorithm, env):
        values |= _checked(algorithm, {key: value for key, value in preset.items() if key != "envs"})
    return values


def has_preset(algorithm: str, env: str) -> bool:
    """Tell whether a preset is made for this env, beyond those for every env."""
    return bool(_matching_presets(algorithm, env, general=False))


def saved_values(path: Path) -> dict[str, Any]:
    """Return what a run's ``config.toml`` holds, unchecked. Nothing that it names is imported."""
    values, _ = read_config(path)
    if not all(isinstance(values.get(key), str) for key in ("algorithm", "env")):
        raise ValueError(f"{path} must name an algorithm and an env, as every run's config does.")
    return {"revision": 1} | values  # format 1 had no such setting


def saved_settings(path: Path, algorithm: str | None = None) -> Settings:
    """Return the settings in a run's ``config.toml``. Presets may have changed since, so none applies."""
    values = saved_values(path)
    algorithm = algorithm or known_algorithm(values["algorithm"])
    return settings_class(algorithm)(**_checked(algorithm, values | {"algorithm": algorithm}, f"In {path}: "))


def changed_settings(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Return ``settings`` with ``changes``, which are checked like any other input."""
    return dataclasses.replace(settings, **_checked(settings.algorithm, changes))


def config_text(settings: Settings) -> str:
    """Return every setting as TOML."""
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)})


def read_config(path: PathLike) -> tuple[dict[str, Any], int | None]:
    """Return the entries of a config file, and its format version if it states one."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(
            f"{path} is larger than 1 MB, which is too large for a config. Is it the right file?"
        )
    try:
        pieces = _STRING_OR_COMMENT.split(decoded(data))
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise ValueError(f"{path} is not UTF-8 text, at line {line}. Save it as UTF-8.") from None
    pieces[::2] = [
        code.replace("\N{NO-BREAK SPACE}", " ") for code in pieces[::2]
    ]  # as pasted from a web page
    # The parser's memory grows with the square of a dotted key's length.
    if any(piece.count(".") > MOST_NESTING for piece in re.split(r"[\n,=]", "".join(pieces[::2]))):
        raise ValueError(
            f"{path} has a key that is nested more than {MOST_NESTING} deep, which is the limit."
        )
    try:
        values = tomllib.loads("".join(pieces), parse_float=toml_float)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not valid TOML: {error}. Write one setting a line, with text in straight quotes: "
            'seed = 1, or device = "cpu".'
        ) from None
    version = None
    for key in [key for key in values if plain_key(key) == "format_version"]:
        version = checked_value(f"In {path}: format_version", values.pop(key), int, Rule("", at_least=1))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that this "
                "release reads. Upgrade rollick to open it."
            )
    # The algorithm comes first, since a wrong one explains every other mistake.
    return dict(sorted(values.items(), key=lambda item: item[0] != "algorithm")), version


def _matching_presets(algorithm: str, env: str, general: bool = True) -> list[dict[str, Any]]:
    return [
        preset
        for preset in presets_of(algorithm)
        if any(fnmatchcase(env, pattern) and (general or pattern != "*") for pattern in preset["envs"])
    ]


def _checked(algorithm: str, values: Mapping[str, Any], where: str = "") -> dict[str, Any]:
    declared = declared_settings(settings_class(algorithm))
    checked: dict[str, Any] = {}
    for key, value in values.items():
        name = plain_key(key)
        if name not in declared:
            advice = suggestion(name, declared, f"'rollick train {algorithm} --help' lists them.")
            if isinstance(value, dict) and where:
                advice = "Settings go at the top level, under no [table] heading."
            raise UnknownSettingError(f"{where}{algorithm} has no setting {reprlib.repr(key)}. {advice}")
        if name in checked:
            raise ValueError(f"{where}{name} is given twice, in two spellings. Keep one.")
        if name == "algorithm":
            if str(value).lower() != algorithm.lower():
                raise ValueError(f"{where}the algorithm is {reprlib.repr(value)}, not {algorithm!r}.")
            value = algorithm
        checked[name] = checked_value(where + name, value, *declared[name])
    return checked


def plain_key(key: str) -> str:
    """Return a key as the settings spell it."""
    return key.strip().lower().replace("-", "_")
