"""Values as people write them, in a flag, a config file or a call, turned into a setting's type."""

import contextlib
import functools
import math
import numbers
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from rollick.training.settings.fields import Rule
from rollick.training.settings.messages import suggestion
from rollick.training.settings.references import CodeName, reference_to

MOST_ITEMS = 256
MOST_NESTING = 32
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_TRUTHS |= {"false": False, "no": False, "off": False, "0": False}
_MULTIPLES = {"k": 10**3, "m": 10**6}
# "1,024" is a thousand and more, far sooner than a layer of 1 and one of 24.
_THOUSANDS = re.compile(r"\d,0\d|(^|[\s,\[(])([1-4],\d{3}|8,192|16,384)\b")


class _Unclear(ValueError):
    """A value that could mean two things. Its message says how to write each."""


class _WrittenFloat(float):
    """A float that remembers how a file wrote it."""

    text: str

    def __repr__(self) -> str:
        return self.text


def toml_float(text: str) -> float:
    """Read a float for `tomllib`, so that a count can still refuse 100.000."""
    if not text.endswith(".000"):
        return float(text)
    number = _WrittenFloat(text)
    number.text = text
    return number


def checked_value(name: str, value: Any, kind: Any, rule: Rule) -> Any:
    """Return ``value`` as a ``kind``, or say what ``name`` takes."""
    convert, expected = _KINDS[kind]
    try:
        converted = convert(value)
        if kind is float and math.isinf(converted) and converted != rule.at_most:
            raise ValueError(converted)
    except _Unclear as error:
        raise ValueError(f"{name}: {error}") from None
    except (ValueError, TypeError, ArithmeticError):
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}.") from None
    if rule.choices:
        choice = converted.strip().lower()
        if choice not in rule.choices:
            raise ValueError(f"{name} cannot be {reprlib.repr(value)}. {suggestion(choice, rule.choices)}")
        return choice
    items = converted if isinstance(converted, tuple) else [converted]
    if len(items) > MOST_ITEMS:
        raise ValueError(f"{name} has {len(items):,} items, and the limit is {MOST_ITEMS}.")
    for item in items:
        if (
            (rule.at_least is not None and item < rule.at_least)
            or (rule.above is not None and item <= rule.above)
            or (rule.at_most is not None and item > rule.at_most)
        ):
            raise ValueError(f"{name} must be {allowed_values(rule)}, not {item}.")
    return converted


def allowed_values(rule: Rule) -> str:
    """Return the range or the choices of a setting in words, or nothing if it has neither."""
    if rule.choices:
        return "one of " + ", ".join(rule.choices)
    if rule.at_least is not None and rule.at_most is not None:
        return f"between {rule.at_least} and {rule.at_most}"
    limits = {"at least": rule.at_least, "above": rule.above, "at most": rule.at_most}
    return " and ".join(
        f"{words} {limit}" for words, limit in limits.items() if limit not in (None, math.inf)
    )


def in_words(value: Any) -> str:
    """Return a setting's value as the help shows it."""
    if isinstance(value, (tuple, dict)):
        return " ".join(map(str, value)) or "none"
    if isinstance(value, bool):
        return str(value).lower()
    return "none" if value in ("", math.inf) else str(value)


def _truth(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUTHS:
        raise ValueError(word)
    return _TRUTHS[word]


def _text(value: Any) -> str:
    text = os.fspath(value)
    text.encode()  # a file name that is not Unicode could not be written to config.toml
    return text


def _code_name(value: Any) -> str:
    if isinstance(value, (str, os.PathLike)):
        return _text(value)
    if not callable(value) and not hasattr(value, "step"):
        raise TypeError(value)
    return reference_to(value)


def whole_number_of(value: Any) -> int:
    """Return a count, which may be written as 1e5, 100_000 or 100k."""
    # In much of the world "100.000" is a hundred thousand, so it is not read as a hundred.
    if re.fullmatch(r"\s*\d{1,3}\.\d{3}\s*[kKmM]?\s*", str(value)):
        raise ValueError(value)
    multiple = _MULTIPLES.get(value.strip()[-1:].lower(), 1) if isinstance(value, str) else 1
    number = _decimal(value if multiple == 1 else value.strip()[:-1]) * multiple
    if not -(2**63) <= number < 2**63 or number != number.to_integral_value():
        raise ValueError(number)
    return int(number)


def _decimal(value: Any) -> Decimal:
    """Read a number exactly: through a float, a large seed would change."""
    if isinstance(value, bool) or not isinstance(value, (str, numbers.Real)):
        raise TypeError(value)
    number = Decimal(str(value).replace("\N{MINUS SIGN}", "-"))
    if number.is_nan():
        raise InvalidOperation(number)
    return number


def _items(value: Any) -> list[Any]:
    """Return the items of a list, or of text with commas or spaces between them. One value is a list of one."""
    given = list(value) if isinstance(value, (list, tuple)) else [value]
    return [
        item
        for entry in given
        for item in (re.findall(r"[^\s,\[\]()]+", entry) if isinstance(entry, str) else [entry])
    ]


def _whole_numbers(value: Any) -> tuple[int, ...]:
    for entry in value if isinstance(value, (list, tuple)) else [value]:
        if isinstance(entry, str) and _THOUSANDS.search(entry):
            raise ValueError(entry)
    return tuple(map(whole_number_of, _items(value)))


def _plain(value: Any, depth: int = 0) -> Any:
    """Return ``value`` as TOML would give it back."""
    if depth > MOST_NESTING:
        raise ValueError(depth)
    if isinstance(value, Mapping):
        return {_text(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value]
    if getattr(value, "shape", None) == ():  # one of NumPy's numbers
        value = value.item()
    if isinstance(value, float):
        return float(value)
    return value if type(value) in (bool, int) else _text(value)


def _table(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return _plain(value)
    table = {}
    for assignment in value.split() if isinstance(value, str) else value:
        name, equals, text = _text(assignment).partition("=")
        if not equals or not name.strip().replace("-", "_").isidentifier():
            raise ValueError(assignment)
        table[name.strip().replace("-", "_")] = _literal(text.strip())
    return _plain(table)


def _literal(text: str) -> Any:
    """Read what follows ``NAME=`` as in TOML, where a bare word is text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in ("none", "null") or len(text) > 10_000:
        raise ValueError(text)
    if text.startswith(tuple("[({\"'")):
        is_tuple = text[0] + text[-1] == "()"
        entries = tomllib.loads(f"value = {f'[{text[1:-1]}]' if is_tuple else text}")
        return entries["value"]
    # An env would take any of these texts for true, or fail far from here.
    for pattern, advice in (
        (r"[\s,;][\w-]+=|[,;]$", "Give each NAME=VALUE as a word of its own, with no comma between them."),
        (r"(?i)^(yes|no|on|off)$", "For a truth value, write true or false."),
        (r"^[-+]?[\d.]+(, ?[-+]?[\d.]+)+$", "Write a number as 9.81 or 1000, and a list as [9,81]."),
        (r"^0\d+$", "Write a number with no zero in front."),
    ):
        if re.search(pattern, text):
            raise _Unclear(
                f"{reprlib.repr(text)} is unclear. {advice} Text goes in two pairs of quotes: NAME='\"text\"'."
            )
    number = text.replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+.\d][-+\d._eE]*|[-+]?inf", number):
        for kind in (int, float):
            with contextlib.suppress(ValueError):  # as for a date, which is text
                return kind(number)
    return text


def _wrappers(value: Any) -> tuple[dict[str, Any], ...]:
    """Return each wrapper as a table of its ``name`` and its ``kwargs``."""
    wrappers: list[dict[str, Any]] = []
    name: Any
    kwargs: Any
    entries = (
        value.split() if isinstance(value, str) else value if isinstance(value, (list, tuple)) else [value]
    )
    for entry in entries:
        if isinstance(entry, str) and "=" in entry.partition(" ")[0] and wrappers:
            wrappers[-1]["kwargs"] |= _table([entry])
            continue
        if isinstance(entry, Mapping):
            others = {key: item for key, item in entry.items() if key not in ("name", "kwargs")}
            name, kwargs = entry.get("name"), {**entry.get("kwargs", {}), **others}
        elif isinstance(entry, functools.partial) and not entry.args:
            name, kwargs = entry.func, entry.keywords
        elif isinstance(entry, str):
            name, _, kwargs = entry.strip().partition(" ")
        else:
            name, kwargs = entry if isinstance(entry, (list, tuple)) else (entry, {})
        wrappers.append({"name": _code_name(name), "kwargs": _table(kwargs)})
    return tuple(wrappers)


_KINDS: dict[Any, tuple[Callable[[Any], Any], str]] = {
    bool: (_truth, "true or false"),
    int: (whole_number_of, "a whole number, such as 100000, 100_000, 1e5 or 100k"),
    float: (lambda value: float(_decimal(value)), "a finite number, such as 0.0003 or 3e-4"),
    str: (_text, "text, in quotes in a config file"),
    CodeName: (_code_name, "a name, in quotes in a config file, or in Python the object itself"),
    tuple[int, ...]: (
        _whole_numbers,
        "a list of whole numbers with no thousands separator, such as [1024, 64]",
    ),
    tuple[str, ...]: (lambda value: tuple(map(_text, _items(value))), 'a list of names, such as ["cost"]'),
    dict[str, Any]: (
        _table,
        "a table of numbers, truth values, text and lists, such as size=5. For anything else, None included, "
        "give a function that makes the env",
    ),
    tuple[dict[str, Any], ...]: (
        _wrappers,
        "a list of module:Name, each followed by any keywords with plain values, such as "
        "gymnasium.wrappers:TimeLimit max_episode_steps=200",
    ),
}
