"""Numbers among a function's arguments, which it is given as tensors so that a replay can change them.

Arithmetic keeps such a number a tensor. Anything else gets its value, and the recording is then *pinned*: it
serves only calls with that value.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollick._core.compat.dispatch import unseen

_AMONG_NUMBERS = {"add", "sub", "mul", "div", "truediv", "neg"}
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}
_WITH_TENSORS = {"pow", "lerp", "where", "masked_fill", "fill", "lt", "le", "gt", "ge", "eq", "ne"}
_WITH_TENSORS |= _AMONG_NUMBERS | _CLAMPS
_KEYWORDS = {"min", "max", "other", "weight"}


class _Number(NamedTuple):
    tensor: Tensor
    leaves: frozenset[int]
    """The arguments that it was computed from."""


class Numbers:
    def __init__(self, pinned: set[int]) -> None:
        self._known: dict[int, _Number] = {}
        self._pinned = pinned

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, tensor: Tensor, leaves: frozenset[int]) -> Tensor:
        self._known[id(tensor)] = _Number(tensor, leaves)
        return tensor

    def forget(self) -> None:
        self._known.clear()

    def are_in(self, value: Any) -> bool:
        if type(value) is slice:
            return self.are_in((value.start, value.stop, value.step))
        return any(map(self.are_in, value)) if type(value) in (tuple, list) else id(value) in self._known

    def by_value(self, value: Any) -> Any:
        """Return ``value`` with plain numbers, which pins them."""
        if type(value) is slice:
            return slice(*self.by_value((value.start, value.stop, value.step)))
        if type(value) in (tuple, list):
            return type(value)(map(self.by_value, value))
        if id(value) not in self._known:
            return value
        self._pinned |= self._known[id(value)].leaves
        with unseen():
            return value.item()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a torch function, some of whose arguments are numbers, as it would treat plain ones."""
        name = function.__name__.strip("_")
        name = name[1:] if name[:1] in "ri" and name[1:] in _WITH_TENSORS else name
        values = [*args, *kwargs.values()]
        numbers = [self._known[id(value)] for value in values if id(value) in self._known]
        tensors = [value for value in values if isinstance(value, Tensor) and id(value) not in self._known]
        is_simple = bool(numbers) and kwargs.keys() <= _KEYWORDS
        if is_simple and not tensors and name in _AMONG_NUMBERS:
            return self._among_numbers(function, name, args, numbers)
        if is_simple and tensors and name in _WITH_TENSORS and id(args[0]) not in self._known:
            dtype = _dtype_beside(tensors, numbers)
        elif is_simple and tensors and name in _WITH_TENSORS:  # `number += tensor` leaves the number alone
            function, dtype = _out_of_place(function), _dtype_beside(tensors, numbers)
        else:
            dtype = None
        if dtype is None:
            return self._with_values(function, args, kwargs)

        def converted(value: Any) -> Any:
            if name in _CLAMPS and isinstance(value, int | float):  # both bounds must be tensors, or neither
                return torch.scalar_tensor(value, dtype=dtype, device=tensors[0].device)
            return value.to(tensors[0].device, dtype) if id(value) in self._known else value

        return function(*map(converted, args), **{key: converted(value) for key, value in kwargs.items()})

    def _among_numbers(self, function: Any, name: str, args: tuple[Any, ...], numbers: list[_Number]) -> Any:
        if "div" in name or any(isinstance(value, float) for value in args):
            args = tuple(value.double() if isinstance(value, Tensor) else value for value in args)
        result = _out_of_place(function)(*args)
        return self.add(result, frozenset().union(*[number.leaves for number in numbers]))

    def _with_values(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_method = (
            bool(args)
            and id(args[0]) in self._known
            and getattr(torch, function.__name__, None) is not function
        )
        args, kwargs = self.by_value(args), {key: self.by_value(value) for key, value in kwargs.items()}
        if not is_method:
            return function(*args, **kwargs)
        # Python made this call on the tensor, for an operator or a conversion. Make it on the number.
        name = function.__name__.strip("_")
        if name == "item":
            return args[0]
        operation = getattr(operator, f"__{name}__", None)
        if operation is None and hasattr(operator, f"__{name[1:]}__") and name.startswith("r"):
            return getattr(operator, f"__{name[1:]}__")(*reversed(args))
        return operation(*args) if operation else getattr(args[0], f"__{name}__")(*args[1:])


def _out_of_place(function: Any) -> Any:
    name = function.__name__
    return getattr(Tensor, name[:-1]) if name.endswith("_") and not name.endswith("__") else function


def _dtype_beside(tensors: list[Tensor], numbers: list[_Number]) -> torch.dtype | None:
    """Return the dtype that torch would give plain numbers beside these tensors, if it loses nothing."""
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if not dtype.is_floating_point and any(number.tensor.is_floating_point() for number in numbers):
        dtype = torch.get_default_dtype()
    return dtype if dtype in (torch.float32, torch.float64, torch.int64) else None
