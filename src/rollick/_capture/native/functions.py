"""The functions that a formula may call.

The common float32 ones are polynomials, good to a few units in the last place, which run on all lanes at
once. The others call C's maths library, a lane at a time.
"""

import functools
import math
from collections.abc import Callable
from types import CodeType
from typing import Any

from rollick._capture.native.ir import Vector

_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to a whole number, which the sum then has in its low bits."""
_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXPM1_OF_TWICE = [2, 1.99999993, 1.33332345, 0.666675229, 0.267730575, 0.0888480485]
"""A minimax fit of ``expm1(2 r) / r`` for ``|r| <= log(2) / 4``, within 1.4e-8."""


def where(condition: Vector, chosen: Any, otherwise: Any) -> Vector:
    model = chosen if isinstance(chosen, Vector) else otherwise
    return model.new(f"select {condition}, {model.like(chosen)}, {model.like(otherwise)}")


def maximum(x: Vector, y: Any) -> Vector:
    """A NaN on either side wins, as in torch."""
    larger = where(x < y, y, x)
    return where(y != y, y, larger) if isinstance(y, Vector) and x.is_float else larger


def minimum(x: Vector, y: Any) -> Vector:
    smaller = where(x > y, y, x)
    return where(y != y, y, smaller) if isinstance(y, Vector) and x.is_float else smaller


def absolute(x: Vector) -> Vector:
    return x.intrinsic("fabs") if x.is_float else where(x < 0, -x, x)


def sign(x: Vector) -> Vector:
    return x.like(x > 0) - x.like(x < 0)


def _for_float32(function: Callable[[Vector], Vector]) -> Callable[[Vector], Vector]:
    return lambda x: function(x) if x.dtype == "float32" else x.from_libm(function.__name__)


def _polynomial(x: Vector, coefficients: list[float]) -> Vector:
    """The first coefficient is the constant term."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _split_exp(x: Vector) -> tuple[Vector, Vector]:
    """Return a whole ``n`` and a small ``rest`` such that ``exp(x) = 2 ** n * (1 + rest)``."""
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    rest = r * _polynomial(r, [1 / math.factorial(power) for power in range(1, 8)])
    return shifted.bits_as("int32") - 0x4B400000, rest


def _power_of_two(n: Vector) -> Vector:
    return ((n + 127) << 23).bits_as("float32")


@_for_float32
def exp(x: Vector) -> Vector:
    n, rest = _split_exp(minimum(maximum(x, -105), 89))
    half = n >> 1  # two factors, so that the result can overflow or be subnormal
    return (rest + 1) * _power_of_two(half) * _power_of_two(n - half)


@_for_float32
def expm1(x: Vector) -> Vector:
    n, rest = _split_exp(x)
    scale = _power_of_two(n)
    return where(absolute(x) < 20, scale.intrinsic("fmuladd", rest, scale - 1), exp(x) - 1)


@_for_float32
def tanh(x: Vector) -> Vector:
    """It is ``g / (g + 2)`` with ``g = expm1(2 |x|)``, which is spelled out since networks spend their time here."""
    size = minimum(absolute(x), 10)
    shifted = size.intrinsic("fmuladd", 2 / math.log(2), _ROUNDER + 127)
    r = (shifted - (_ROUNDER + 127)).intrinsic("fmuladd", -math.log(2) / 2, size)
    scale = (shifted.bits_as("int32") << 23).bits_as("float32")
    grown = (scale * r).intrinsic("fmuladd", _polynomial(r, _EXPM1_OF_TWICE), scale - 1)
    sign_bit = x.bits_as("int32") & -(2**31)
    return ((grown / (grown + 2)).bits_as("int32") | sign_bit).bits_as("float32")


@_for_float32
def log(x: Vector) -> Vector:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bits_as("int32")
    # x = 2 ** n * m, with m between the roots of 1/2 and 2. Then log(m) = 2 atanh(s).
    n = (bits - 0x3F3504F3) >> 23
    m = (bits - (n << 23)).bits_as("float32")
    s = (m - 1) / (m + 1)
    exponent = where(subnormal, n - 23, n).to("float32")
    result = exponent.intrinsic(
        "fmuladd", math.log(2), s * _polynomial(s * s, [2, 2 / 3, 2 / 5, 2 / 7, 2 / 9])
    )
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, x.like(-math.inf), math.nan))


@_for_float32
def log1p(x: Vector) -> Vector:
    rounded = x + 1  # the last factor makes up for what this sum lost
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def _method(method: Callable[..., Vector], name: str) -> Callable[..., Vector]:
    return lambda x, *others: method(x, name, *others)


_NAMES: dict[str, Any] = {
    "where": where,
    "maximum": maximum,
    "minimum": minimum,
    "abs": absolute,
    "sign": sign,
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "inf": math.inf,
    "fma": _method(Vector.intrinsic, "fmuladd"),
    **{name: _method(Vector.intrinsic, name) for name in ("sqrt", "floor", "ceil", "trunc", "rint")},
    **{name: _method(Vector.from_libm, name) for name in ("pow", "sin", "cos", "erf", "atan2")},
}


@functools.cache
def _compiled(formula: str) -> CodeType:
    return compile(formula, "<formula>", "eval")


@functools.cache
def variables(formula: str) -> tuple[str, ...]:
    """Return the names of a formula's operands, in the order in which they first appear."""
    return tuple(name for name in _compiled(formula).co_names if name not in _NAMES)


def evaluate(formula: str, dtype: str, operands: list[Vector]) -> Vector:
    """Write the code of ``formula``, computed in ``dtype``. An operand named condition or mask is boolean."""
    if dtype == "bool":  # arithmetic uses bytes, once each operand has been converted to 0 or 1
        dtype, operands = "uint8", [operand.to("bool") for operand in operands]
    named = zip(variables(formula), operands, strict=True)
    values = {name: operand.to("bool" if name in ("condition", "mask") else dtype) for name, operand in named}
    return eval(_compiled(formula), _NAMES, values)  # formulas are the package's own text, never a user's
