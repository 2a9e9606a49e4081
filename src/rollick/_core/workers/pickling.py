"""Serialization of user code for another process."""

import io
from annotationlib import ForwardRef
from typing import Any, TypeVar

import cloudpickle

from rollick._core.compat.python import make_annotations_readable


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that also accepts annotations that use names imported under ``TYPE_CHECKING``."""

    def reducer_override(self, value: Any) -> Any:
        # A dataclass field may hold a ForwardRef, whose state includes all the globals of its module.
        if isinstance(value, ForwardRef):
            return ForwardRef, (value.__forward_arg__,)
        if isinstance(value, TypeVar) and not _has_readable_bounds(value):
            return TypeVar, (value.__name__,)
        try:
            return super().reducer_override(value)
        except (NameError, AttributeError):  # cloudpickle has read a function's __annotations__
            return super().reducer_override(make_annotations_readable(value))


def serialize(value: Any, pickler_class: type[Pickler] = Pickler) -> bytes:
    """Return ``value`` as bytes for ``pickle.loads``. Lambdas, closures and local classes are included by value."""
    file = io.BytesIO()
    pickler_class(file).dump(value)
    return file.getvalue()


def _has_readable_bounds(parameter: TypeVar) -> bool:
    try:
        _ = parameter.__bound__, parameter.__constraints__
    except (NameError, AttributeError):
        return False
    return True
