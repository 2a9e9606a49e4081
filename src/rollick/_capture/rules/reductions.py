"""Rules for reductions, and for the operations that are a few of them in a row."""

import math
from collections.abc import Sequence

import torch

from rollick._capture.rules.formulas import LOSSES
from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Unsupported
from rollick._capture.views import View

RULES = Rules()
_NO_REDUCTION, _MEAN = 0, 1  # a loss's `reduction`, as aten numbers it


def _dims(x: View, dim: int | Sequence[int] | None) -> list[int]:
    """None, or an empty list, stands for all."""
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    return sorted(each % len(x.shape) for each in dims) if x.shape else []


def _kept(out: View, x: View, dims: list[int]) -> View:
    """Return ``out`` as it would be with ``keepdim``."""
    return out if len(out.shape) == len(x.shape) else out.unsqueeze(*dims)


def _count(x: View, dims: Sequence[int]) -> int:
    return math.prod(x.shape[dim] for dim in dims)


def _mean(
    tape: Builder, formula: str, dims: Sequence[int], x: View, into: View | None = None, **others: View
) -> View:
    dtype = (into or x).dtype
    total = tape.reduce("sum", formula, dims, None, dtype, x=x, **others)
    return tape.map("total / count", into, dtype, total=total, count=_count(x, dims))


@RULES.of("sum", "prod", "amax", "amin")
def plain(tape: Builder, op: Arguments, out: View) -> None:
    dims = _dims(op.self, op.dim)
    if out.dtype is torch.bool and op.name in ("sum", "prod"):
        raise Unsupported
    tape.reduce(op.name.removeprefix("a"), "x", dims, _kept(out, op.self, dims), out.dtype, x=op.self)


@RULES.of("mean")
def mean(tape: Builder, op: Arguments, out: View) -> None:
    dims = _dims(op.self, op.dim)
    _mean(tape, "x", dims, op.self, _kept(out, op.self, dims))


@RULES.of("all", "any", "_is_all_true", "_is_any_true")
def all_or_any(tape: Builder, op: Arguments, out: View) -> None:
    dims = [] if op.dim == [] else _dims(op.self, op.dim)
    tape.reduce(
        "min" if "all" in op.name else "max",
        "mask",
        dims,
        _kept(out, op.self, dims),
        torch.uint8,
        mask=op.self,
    )


@RULES.of("max", "min")
def extreme(tape: Builder, op: Arguments, out: View, index: View | None = None) -> None:
    if op.other is not None:
        raise Unsupported
    dims = _dims(op.self, op.dim)
    best = tape.reduce(op.name, "x", dims, _kept(out, op.self, dims), x=op.self)
    if index is not None:
        _first_place(tape, op.self, best, dims, _kept(index, op.self, dims))


@RULES.of("argmax", "argmin")
def arg_extreme(tape: Builder, op: Arguments, out: View) -> None:
    dims = _dims(op.self, op.dim)
    place_of_extreme(tape, op.name[3:], op.self, dims, _kept(out, op.self, dims))


def place_of_extreme(tape: Builder, how: str, x: View, dims: list[int], into: View) -> None:
    _first_place(tape, x, tape.reduce(how, "x", dims, x=x), dims, into)


def _first_place(tape: Builder, x: View, best: View, dims: list[int], into: View) -> None:
    count = _count(x, dims)
    strides = [
        _count(x, [each for each in dims if each > dim]) * (dim in dims) for dim in range(len(x.shape))
    ]
    places = tape.constant(range(count), torch.int32).laid_out(x.shape, strides)
    hits = tape.map("(x == best) | (x != x)", tape.new(x.shape, torch.bool), x=x, best=best)
    tape.reduce("min", "where(mask, place, last)", dims, into, mask=hits, place=places, last=count - 1)


@RULES.of("var", "std", "var_mean", "std_mean")
def variance(tape: Builder, op: Arguments, out: View, mean_out: View | None = None) -> None:
    x, dims = op.self, _dims(op.self, op.dim)
    mean = _mean(tape, "x", dims, x, mean_out and _kept(mean_out, x, dims))
    # Subtracting the square of the deviations' own sum makes up for the mean's rounding.
    squares = tape.reduce("sum", "(x - mean) * (x - mean)", dims, x=x, mean=mean)
    drift = tape.reduce("sum", "x - mean", dims, x=x, mean=mean)
    count = _count(x, dims)
    freedom = max(0, count - (1 if op.correction is None else op.correction))
    formula = "maximum(squares - drift * drift / count, 0) / freedom"
    formula = f"sqrt({formula})" if op.name.startswith("std") else formula
    tape.map(formula, _kept(out, x, dims), squares=squares, drift=drift, count=count, freedom=freedom)


@RULES.of("linalg_vector_norm", "norm")
def norm(tape: Builder, op: Arguments, out: View) -> None:
    dims = _dims(op.self, op.dim)
    into = _kept(out, op.self, dims)
    if op.ord == 2:
        tape.map("sqrt(total)", into, total=tape.reduce("sum", "x * x", dims, None, out.dtype, x=op.self))
    elif op.ord in (1, math.inf):
        tape.reduce("sum" if op.ord == 1 else "max", "abs(x)", dims, into, out.dtype, x=op.self)
    else:
        raise Unsupported


@RULES.of("dot")
def dot(tape: Builder, op: Arguments, out: View) -> None:
    tape.reduce("sum", "x * y", [0], out.unsqueeze(0), x=op.self, y=op.tensor)


@RULES.of("logsumexp")
def logsumexp(tape: Builder, op: Arguments, out: View) -> None:
    x, dims = op.self, _dims(op.self, op.dim)
    top = tape.map("where(abs(x) == inf, 0, x)", x=tape.reduce("max", "x", dims, None, out.dtype, x=x))
    total = tape.reduce("sum", "exp(x - top)", dims, x=x, top=top)
    tape.map("log(total) + top", _kept(out, x, dims), total=total, top=top)


@RULES.of("_softmax", "_log_softmax")
def softmax(tape: Builder, op: Arguments, out: View) -> None:
    x, dims = op.self, _dims(op.self, op.dim)
    top = tape.reduce("max", "x", dims, x=x)
    if op.name == "_softmax":
        weights = tape.map("exp(x - top)", x=x, top=top)
        tape.map("x / total", out, x=weights, total=tape.reduce("sum", "x", dims, x=weights))
    else:
        log_total = tape.map("log(x)", x=tape.reduce("sum", "exp(x - top)", dims, x=x, top=top))
        tape.map("x - top - log_total", out, x=x, top=top, log_total=log_total)


@RULES.of("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(tape: Builder, op: Arguments, out: View) -> None:
    dims, operands = _dims(op.output, op.dim), {"grad": op.grad_output, "y": op.output}
    summed, formula = (
        ("grad", "grad - exp(y) * total") if "log" in op.name else ("grad * y", "y * (grad - total)")
    )
    tape.map(formula, out, total=tape.reduce("sum", summed, dims, **operands), **operands)


@RULES.of(*LOSSES)
def loss(tape: Builder, op: Arguments, out: View) -> None:
    difference = tape.map("x - y", x=op.self, y=op.target)
    into = out if op.reduction == _NO_REDUCTION else None
    each = tape.map(LOSSES[op.name][0], into, d=difference, beta=op.beta, delta=op.delta)
    dims = _dims(each, None)
    if op.reduction == _MEAN:
        _mean(tape, "x", dims, each, _kept(out, each, dims))
    elif op.reduction != _NO_REDUCTION:
        tape.reduce("sum", "x", dims, _kept(out, each, dims), x=each)


@RULES.of(*[f"{name}_backward" for name in LOSSES])
def loss_backward(tape: Builder, op: Arguments, out: View) -> None:
    formula = f"({LOSSES[op.name.removesuffix('_backward')][1]}) * share * grad"
    share = 1 / op.self.size if op.reduction == _MEAN else 1
    difference = tape.map("x - y", x=op.self, y=op.target)
    tape.map(formula, out, d=difference, share=share, grad=op.grad_output, beta=op.beta, delta=op.delta)


@RULES.of("native_layer_norm")
def layer_norm(tape: Builder, op: Arguments, out: View, mean: View, scale: View) -> None:
    x, dims = op.input, _dims(op.input, range(-len(op.normalized_shape), 0))
    _mean(tape, "x", dims, x, mean)
    variance = _mean(tape, "(x - mean) * (x - mean)", dims, x, mean=mean)
    tape.map("1 / sqrt(variance + eps)", scale, variance=variance, eps=op.eps)
    operands = {"x": x, "mean": mean, "scale": scale, "weight": op.weight or 1, "bias": op.bias or 0}
    tape.map("(x - mean) * scale * weight + bias", out, **operands)


@RULES.of("native_layer_norm_backward")
def layer_norm_backward(
    tape: Builder, op: Arguments, of_input: View | None, of_weight: View | None, of_bias: View | None
) -> None:
    dims = _dims(op.input, range(-len(op.normalized_shape), 0))
    rows = list(range(dims[0]))
    normal = tape.map("(x - mean) * scale", x=op.input, mean=op.mean, scale=op.rstd)
    if of_input is not None:
        grad = tape.map("grad * weight", grad=op.grad_out, weight=op.weight or 1)
        means = {
            "along": _mean(tape, "x * normal", dims, grad, normal=normal),
            "mean": _mean(tape, "x", dims, grad),
        }
        tape.map(
            "scale * (grad - mean - normal * along)",
            of_input,
            scale=op.rstd,
            grad=grad,
            normal=normal,
            **means,
        )
    for into, formula in (of_weight, "grad * normal"), (of_bias, "grad"):
        if into is not None:
            tape.reduce("sum", formula, rows, into.unsqueeze(*rows), grad=op.grad_out, normal=normal)
