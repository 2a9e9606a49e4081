"""Behaviour of the interpreter that several packages have to account for. This module imports no torch."""

import atexit
import gc
import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from types import FunctionType
from typing import Any

_FUNCTION_ATTRIBUTES = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__dict__",
    "__defaults__",
    "__kwdefaults__",
)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of ``function``, even if an annotation uses a name imported under ``TYPE_CHECKING``."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def make_annotations_readable(function: Any) -> Any:
    """Return ``function``, or a copy with string annotations if evaluating its own would raise.

    Use it before passing user code to a library that reads ``__annotations__``, such as cloudpickle or numba.
    """
    if not isinstance(function, FunctionType):
        return function
    try:
        get_annotations(function)
    except (NameError, AttributeError):
        copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        for name in _FUNCTION_ATTRIBUTES:
            setattr(copy, name, getattr(function, name))
        copy.__annotations__ = get_annotations(function, format=Format.STRING)
        return copy
    return function


def freeze_heap() -> None:
    """Exclude all existing objects from garbage collection until the interpreter exits."""
    gc.freeze()
    # Extensions built with nanobind, such as triton, print a leak report for objects that are never collected.
    atexit.register(gc.unfreeze)
