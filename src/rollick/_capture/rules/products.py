"""Rules for matrix products."""

import math

import torch

from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Unsupported
from rollick._capture.views import View

RULES = Rules()
_MOST_IN_A_BATCH = 64


@RULES.of("mm", "bmm", "addmm", "baddbmm", "mv", "addmv")
def product(tape: Builder, op: Arguments, out: View) -> None:
    *added, left, right = [value for value in op.values() if isinstance(value, View)]
    if op.name.endswith("mv"):
        right, out, added = (
            right.unsqueeze(1),
            out.unsqueeze(1),
            [x.expand(out.shape).unsqueeze(1) for x in added],
        )
    *batch, rows, depth = left.shape
    # Torch is as fast on a large product, and faster the more threads it has.
    is_large = rows * depth * right.shape[-1] > max(2**26 // torch.get_num_threads() ** 2, 2**22)
    if is_large or math.prod(batch) > _MOST_IN_A_BATCH or not left.dtype.is_floating_point:
        raise Unsupported
    result = tape.product(left, right)
    if not added:
        tape.copy(result, out)
    elif op.alpha == op.beta == 1:
        tape.map("x + y", out, x=result, y=added[0])
    else:  # with a beta of 0, a NaN in the addend is ignored
        formula = "alpha * x + beta * y" if op.beta else "alpha * x"
        tape.map(formula, out, x=result, y=added[0], alpha=op.alpha, beta=op.beta)
