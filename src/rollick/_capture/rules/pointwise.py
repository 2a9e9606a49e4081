"""Rules for formulas, copies and fills."""

import torch

from rollick._capture.native.functions import variables
from rollick._capture.rules.formulas import ELU_SLOPES, FOR_ANY_DTYPE, FOR_FLOATS, POWERS
from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Unsupported, common_dtype
from rollick._capture.views import View

RULES = Rules()


@RULES.of(*FOR_ANY_DTYPE, *FOR_FLOATS)
def formula(tape: Builder, op: Arguments, out: View) -> None:
    text = _formula_for(op, out)
    data = [name for name in variables(text) if name not in ("condition", "mask", "alpha", "value")]
    dtype = common_dtype([op[name] for name in data])
    if out.dtype.is_floating_point and not dtype.is_floating_point and op.name in FOR_FLOATS:
        dtype = out.dtype
    if op.name in FOR_FLOATS and not dtype.is_floating_point:
        raise Unsupported
    tape.map(text, out, dtype, **{name: op[name] for name in variables(text)})


def _formula_for(op: Arguments, out: View) -> str:
    """Return the table's formula, or a simpler one that these arguments allow."""
    name, text = op.name, FOR_ANY_DTYPE.get(op.name) or FOR_FLOATS[op.name]
    if op.rounding_mode or op.decimals:
        raise Unsupported
    if name in ("add", "sub", "rsub") and op.alpha in (1, None):
        return text.replace("alpha * ", "")
    if name == "clamp" and None in (op.min, op.max):
        return FOR_ANY_DTYPE["clamp_max" if op.min is None else "clamp_min"]
    if name == "pow" and not isinstance(op.exponent, View):
        return POWERS.get(op.exponent, text)
    if name == "lerp" and not isinstance(op.weight, View) and abs(op.weight) < 0.5:
        return "self + weight * (end - self)"
    if name == "bitwise_not" and out.dtype is torch.bool:
        return FOR_ANY_DTYPE["logical_not"]
    if name == "nan_to_num" and out.dtype.is_floating_point:
        limits = torch.finfo(out.dtype)
        usual = {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
        op.update({key: value for key, value in usual.items() if op[key] is None})
    elif name == "nan_to_num":
        raise Unsupported
    return text


@RULES.of("elu_backward")
def elu_backward(tape: Builder, op: Arguments, out: View) -> None:
    numbers = {name: op[name] for name in ("grad_output", "alpha", "scale", "input_scale")}
    tape.map(ELU_SLOPES[op.is_result], out, x=op.self_or_result, **numbers)


@RULES.of("log_sigmoid_forward")
def log_sigmoid(tape: Builder, op: Arguments, out: View, buffer: View) -> None:
    tape.map("exp(-abs(x))", buffer, x=op.self)
    tape.map("minimum(x, 0) - log1p(small)", out, x=op.self, small=buffer)


@RULES.of("remainder", "floor_divide")
def whole_division(tape: Builder, op: Arguments, out: View) -> None:
    """Only by a positive Python integer, since a division by zero would stop the process."""
    if type(op.other) is not int or op.other < 1 or out.dtype not in (torch.int64, torch.int32):
        raise Unsupported
    rest = tape.map("where(x % y < 0, x % y + y, x % y)", x=op.self, y=op.other)
    if op.name == "remainder":
        tape.copy(rest, out)
    else:
        tape.map("x // y - (x % y != rest)", out, x=op.self, y=op.other, rest=rest)


@RULES.of("masked_fill")
def masked_fill(tape: Builder, op: Arguments, out: View) -> None:
    tape.map("where(mask, value, x)", out, out.dtype, mask=op.mask, value=op.value, x=op.self)


@RULES.of("clone", "_to_copy")
def clone(tape: Builder, op: Arguments, out: View) -> None:
    tape.copy(op.self, out)


@RULES.of("copy")
def copy(tape: Builder, op: Arguments, out: View) -> None:
    tape.copy(op.src, out)


@RULES.of("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def empty(tape: Builder, op: Arguments, out: View) -> None:
    pass


@RULES.of("zero", "zeros", "zeros_like", "new_zeros")
def zeros(tape: Builder, op: Arguments, out: View) -> None:
    tape.copy(0, out)


@RULES.of("ones", "ones_like", "new_ones")
def ones(tape: Builder, op: Arguments, out: View) -> None:
    tape.copy(1, out)


@RULES.of("fill", "full", "full_like", "new_full", "scalar_tensor")
def fill(tape: Builder, op: Arguments, out: View) -> None:
    tape.copy(next(op[name] for name in ("value", "fill_value", "s") if name in op), out)


@RULES.of("arange")
def arange(tape: Builder, op: Arguments, out: View) -> None:
    if out.dtype.is_floating_point or any(isinstance(each, float) for each in (op.start, op.step)):
        raise Unsupported
    count = tape.constant(range(out.size), torch.int64)
    tape.map("start + count * step", out, start=op.start or 0, count=count, step=op.step or 1)


@RULES.of("cat", "stack")
def join(tape: Builder, op: Arguments, out: View) -> None:
    dim, start = op.dim % len(out.shape), 0
    for part in op.tensors:
        part = part.unsqueeze(dim) if op.name == "stack" else part
        tape.copy(part, out.slice(dim, start, start + part.shape[dim]))
        start += part.shape[dim]


@RULES.of("roll")
def roll(tape: Builder, op: Arguments, out: View) -> None:
    dims = op.dims or [0] * (len(out.shape) == 1)  # with no dims, torch rolls the flattened tensor
    if len(dims) != 1 or not out.shape:
        raise Unsupported
    dim, size = dims[0], out.shape[dims[0]]
    shift = op.shifts[0] % size
    tape.copy(op.self.slice(dim, 0, size - shift), out.slice(dim, shift, size))
    if shift:
        tape.copy(op.self.slice(dim, size - shift, size), out.slice(dim, 0, shift))


@RULES.of("slice_backward", "select_backward")
def pad_with_zeros(tape: Builder, op: Arguments, out: View) -> None:
    dim = op.dim % len(out.shape)
    tape.copy(0, out)
    if op.name == "slice_backward":
        tape.copy(op.grad_output, out.slice(dim, op.start, op.end, op.step))
    else:
        index = op.index % out.shape[dim]
        tape.copy(op.grad_output.unsqueeze(dim), out.slice(dim, index, index + 1))
