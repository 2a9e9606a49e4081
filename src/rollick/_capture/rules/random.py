"""Rules for random draws. Torch makes the bare draw, in place, just as the operation itself would."""

import torch

from rollick._capture.rules.reductions import place_of_extreme
from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Unsupported
from rollick._capture.views import View, dense_strides

RULES = Rules()
aten = torch.ops.aten


@RULES.of("randn", "randn_like", "rand", "rand_like")
def standard(tape: Builder, op: Arguments, out: View) -> None:
    draw = aten.normal_ if op.name.startswith("randn") else aten.uniform_
    tape.in_torch(draw.default, self=out, generator=op.generator)


@RULES.of("randint")
def randint(tape: Builder, op: Arguments, out: View) -> None:
    bounds = {"from": op.low or 0, "to": op.high}
    tape.in_torch(getattr(aten.random_, "from"), self=out, generator=op.generator, **bounds)


@RULES.of("normal")
def normal(tape: Builder, op: Arguments, out: View) -> None:
    if not isinstance(op.std, View):
        raise Unsupported
    is_valid = tape.map("std >= 0", tape.new(op.std.shape, torch.bool), std=op.std)
    tape.check(is_valid, (RuntimeError, "normal expects all elements of std >= 0.0"))
    tape.in_torch(aten.normal_.default, self=out, generator=op.generator)
    tape.map("noise * std + mean", out, noise=out, std=op.std, mean=op.mean)


@RULES.of("multinomial")
def multinomial(tape: Builder, op: Arguments, out: View) -> None:
    """One sample is the winner of a race between exponential clocks."""
    weights, last = op.self, [len(op.self.shape) - 1]
    if op.num_samples != 1 or weights.strides != dense_strides(weights.shape):
        raise Unsupported
    total = tape.reduce("sum", "where((x >= 0) & (x < inf), x, -inf)", last, x=weights)
    is_valid = tape.map("total > 0", tape.new(total.shape, torch.bool), total=total)
    message = "A row of probabilities contains inf, nan or an element below 0, or its sum is 0."
    tape.check(is_valid, (RuntimeError, message))
    times = tape.new(weights.shape, weights.dtype)
    tape.in_torch(aten.exponential_.default, self=times, generator=op.generator)
    place_of_extreme(tape, "max", tape.map("x / time", x=weights, time=times), last, out)
