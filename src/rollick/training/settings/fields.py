"""How a setting is declared: once, as a dataclass field, from which its flag and its config key are made."""

import dataclasses
import typing
from annotationlib import Format
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Rule:
    """What a setting means, and which values it takes. For a list, the limits hold for each item."""

    help: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    choices: tuple[str, ...] = ()
    may_change: bool = False


def setting(
    default: Any,
    help: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    choices: tuple[str, ...] = (),
    may_change: bool = False,
) -> Any:
    """Declare a field of a settings class. It becomes a keyword of `train`, a config key and a flag.

    Annotate the field as bool, int, float, str, ``tuple[int, ...]`` or ``tuple[str, ...]``. No setting can be None,
    since a TOML file could not hold that. For a tuple, the limits hold for each item.

    Args:
        default: Its value unless a preset, a config or a flag gives another.
        help: One sentence on what it does, for ``--help``.
        at_least: The smallest value allowed.
        above: A value that it must exceed.
        at_most: The largest value allowed.
        choices: The only values that a text setting takes, in lower case. By default it takes any.
        may_change: Whether a resumed run may change it, because it does not decide what is learned.

    Returns:
        A dataclass field.
    """
    metadata = {"rule": Rule(help, at_least, above, at_most, choices, may_change)}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=default.copy, hash=False, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def inherited(parent: type, name: str, default: Any) -> Any:
    """Declare another class's setting again with a new default, keeping its help and its limits.

    Args:
        parent: The settings class that has it.
        name: The setting's name.
        default: Its new default.

    Returns:
        A dataclass field.
    """
    (declared,) = [field for field in dataclasses.fields(parent) if field.name == name]
    return dataclasses.field(default=default, metadata=declared.metadata)


def declared_settings(settings_class: Any) -> dict[str, tuple[Any, Rule]]:
    """Return the type and the rule of each setting."""
    kinds = typing.get_type_hints(settings_class, format=Format.FORWARDREF)
    fields = dataclasses.fields(settings_class)
    if plain := [field.name for field in fields if "rule" not in field.metadata]:
        raise TypeError(
            f"{settings_class.__name__}.{plain[0]} is not a setting. Declare it as "
            f'{plain[0]} = setting(default, "What it does.").'
        )
    return {field.name: (kinds[field.name], field.metadata["rule"]) for field in fields}


def defaults_of(settings_class: Any) -> dict[str, Any]:
    """Return each setting's default, where it has one."""
    return {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(settings_class)
        if field.default is not field.default_factory
    }


def changeable_settings(settings_class: Any) -> set[str]:
    """Return the settings that say how a run is carried out and watched, and not what it learns."""
    return {name for name, (_, rule) in declared_settings(settings_class).items() if rule.may_change}
