"""A search space: for each setting, a range or some choices. It is data, and is checked before any trial."""

import dataclasses
import json
import reprlib
import tomllib
from collections.abc import Mapping
from importlib import resources
from typing import Any

from rollick._core.saving.files import PathLike
from rollick.training.runs.config import UnknownSettingError, plain_key, read_config
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import Rule, declared_settings
from rollick.training.settings.messages import suggestion
from rollick.training.settings.values import checked_value

_FORMS = "Write a range as { low = 1e-4, high = 1e-2, log = true }, or choices as { choices = [64, 128] }."
_KEYS = ("low", "high", "log", "choices")
_FIXED = ("algorithm", "env", "preset", "revision", "seed", "total_frames")
_MOST_CHOICES = 1000


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from ``low`` to ``high``, which are whole if these are."""

    low: float
    high: float
    log: bool

    def __contains__(self, value: Any) -> bool:
        return type(value) is type(self.low) and self.low <= value <= self.high


@dataclasses.dataclass(frozen=True)
class Choices:
    """Some values, in no order."""

    choices: list[Any]

    def __contains__(self, value: Any) -> bool:
        return value in self.choices


Space = dict[str, Range | Choices]


def search_space(given: PathLike | Mapping[str, Any] | None, settings: Settings) -> Space:
    """Return the space in a TOML file or a dict, or by default the one for this algorithm."""
    if given is None:
        return _checked(_default_entries(settings), settings, "")
    if isinstance(given, Mapping):
        return _checked(given, settings, "In the space: ")
    try:
        entries, _ = read_config(given)
    except ValueError as error:
        if "not valid TOML" in str(error):
            error.add_note(_FORMS)
        raise
    return _checked(entries, settings, f"In {given}: ")


def as_data(value: Any) -> Any:
    """Return a space, or a setting's value, as JSON would give it back."""
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def _default_entries(settings: Settings) -> dict[str, Any]:
    tables = tomllib.loads((resources.files(__package__) / "spaces.toml").read_text("utf-8"))
    entries: dict[str, Any] = {}
    for base in reversed(type(settings).__mro__):
        if base.__module__.startswith("rollick."):
            entries |= tables.get(base.__name__, {})
    return {name: entry for name, entry in entries.items() if name not in settings.without_effect()}


def _checked(entries: Mapping[str, Any], settings: Settings, where: str) -> Space:
    declared = declared_settings(type(settings))
    space: Space = {}
    for key, entry in entries.items():
        name = plain_key(str(key))
        if name not in declared:
            advice = suggestion(name, declared, f"'rollick train {settings.algorithm} --help' lists them.")
            raise UnknownSettingError(
                f"{where}{settings.algorithm} has no setting {reprlib.repr(key)}. {advice}"
            )
        if name in space:
            raise ValueError(f"{where}{name} is given twice, in two spellings. Keep one.")
        kind, rule = declared[name]
        if name in _FIXED or rule.may_change:
            reason = (
                "trials must share it to be compared"
                if name in _FIXED
                else "it does not decide what is learned"
            )
            raise ValueError(f"{where}{name} cannot be searched: {reason}. Give it as a flag or in --config.")
        space[name] = _dimension(where + name, entry, kind, rule)
    if not space:
        raise ValueError(f"{where}there is no setting to search. {_FORMS}")
    return dict(sorted(space.items()))  # so that the order of the lines changes no trial


def _dimension(name: str, entry: Any, kind: Any, rule: Rule) -> Range | Choices:
    if not isinstance(entry, Mapping):  # a list of two could be a range or two choices
        raise ValueError(f"{name} is {reprlib.repr(entry)}, which is neither a range nor choices. {_FORMS}")
    parts = {plain_key(str(key)): value for key, value in entry.items()}
    if unknown := [key for key in parts if key not in _KEYS]:
        raise ValueError(
            f"{name} has the unknown key {unknown[0]!r}. {suggestion(unknown[0], _KEYS, _FORMS)}"
        )
    if len(parts) == len(entry) and parts.keys() == {"choices"}:
        return _choices(name, parts["choices"], kind, rule)
    if len(parts) < len(entry) or parts.keys() - {"log"} != {"low", "high"}:
        raise ValueError(f"{name} needs either low and high, or choices alone. {_FORMS}")
    if kind not in (int, float):
        raise ValueError(f"{name} is not one number, so it has no range. Give it choices.")
    low, high = (checked_value(f"{name}'s {end}", parts[end], kind, rule) for end in ("low", "high"))
    log = checked_value(f"{name}'s log", parts.get("log", False), bool, Rule(""))
    if not low < high:
        raise ValueError(f"{name} has an empty range: low is {low}, and high must be above that, not {high}.")
    if log and low <= 0:
        raise ValueError(f"{name} has log = true, so low must be above 0, not {low}.")
    return Range(low, high, log)


def _choices(name: str, given: Any, kind: Any, rule: Rule) -> Choices:
    if not isinstance(given, (list, tuple, range)) or not 0 < len(given) <= _MOST_CHOICES:
        raise ValueError(f"{name} needs a list of 1 to {_MOST_CHOICES:,} choices, not {reprlib.repr(given)}.")
    values = [as_data(checked_value(f"{name}'s choice", choice, kind, rule)) for choice in given]
    return Choices([value for at, value in enumerate(values) if value not in values[:at]])
