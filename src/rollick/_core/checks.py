"""Checks of arguments that every package shares. This imports no torch, so that settings can use it."""

import functools
from collections.abc import Callable
from typing import Any, cast


class NotWholeNumber(TypeError, ValueError):
    """An argument is no count. It is both kinds of error, since ``"4"`` is a wrong type and 0 a wrong value."""


def whole_number(name: str, value: Any, least: int = 1, otherwise: str = "") -> int:
    """Return a count as a Python int, or raise an error that names the argument.

    Any number with no fraction will do, such as ``1e6``, ``np.int64(4)`` or a tensor of one element. A
    boolean or a string will not.

    Args:
        name: What the message calls the argument.
        value: What the user gave.
        least: The smallest count allowed.
        otherwise: Words for what else the caller accepts, such as ``", or None for no limit"``.
    """
    try:
        number = int(value)
        is_count = number == value and number >= least
    except (TypeError, ValueError, OverflowError, RuntimeError):  # None, NaN, infinity, several numbers
        is_count = False
    if not is_count or str(getattr(value, "dtype", type(value).__name__)).endswith("bool"):
        raise NotWholeNumber(f"{name} is a whole number of at least {least}{otherwise}, not {value!r}.")
    return number


def older_keywords[Function: Callable[..., Any]](**present_names: str) -> Callable[[Function], Function]:
    """Let a function also take keywords under older names, given as ``older="present"``."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def renaming(*args: Any, **keywords: Any) -> Any:
            for older, present in present_names.items():
                if (value := keywords.pop(older, None)) is not None:
                    if keywords.get(present) is not None:
                        raise TypeError(f"{older} is an older name for {present}. Give only one of them.")
                    keywords[present] = value
            return function(*args, **keywords)

        renaming.older_keywords = tuple(present_names)  # type: ignore[attr-defined]
        return cast(Function, renaming)

    return decorate
