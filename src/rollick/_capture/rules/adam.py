"""Adam's update of one parameter, as a single operator: it is quicker to record than its dozen operations."""

import torch
from torch import Tensor

from rollick._capture.rules.table import Arguments, Rules
from rollick._capture.steps import Builder, Unsupported
from rollick._capture.views import View
from rollick._core.compat.dispatch import bump_versions

RULES = Rules()
_TINY = 1e-30
"""A dead unit's moments would decay into subnormal numbers, on which arithmetic is many times slower."""


def adam_rates(steps: Tensor, lr: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor) -> Tensor:
    """Return a row of `adam_`'s ``rates`` for each step count. Both bias corrections are folded into two numbers."""
    root = (1 - beta2**steps).sqrt()
    columns = -lr * root / (1 - beta1**steps), eps * root, 1 - beta1, beta2, 1 - beta2
    return torch.stack(torch.broadcast_tensors(*columns), 1)


def _in_torch(
    self: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    rates: Tensor,
    scale: Tensor,
    weight_decay: float,
) -> None:
    """``rates`` are the step size, the offset of the root, ``1 - beta1``, ``beta2`` and ``1 - beta2``.

    The gradient is multiplied by ``scale``. If that is NaN, nothing changes.
    """
    step_size, offset, fresh1, kept2, fresh2 = rates
    gradient = (gradient * scale).add_(self, alpha=weight_decay) if weight_decay else gradient * scale
    gradient, is_skipped = gradient.to(self.dtype), scale.isnan()
    mean.add_((gradient - mean).mul_(fresh1).masked_fill_(is_skipped, 0))
    gradient.square_().mul_(fresh2).addcmul_(square, kept2)
    torch.where(is_skipped, square, gradient, out=square)
    root = torch.sqrt(square, out=gradient).add_(offset)
    self.add_(torch.div(mean, root, out=root).mul_(step_size).masked_fill_(is_skipped, 0))
    bump_versions([self])


_library = torch.library.Library("rollick", "FRAGMENT")
_library.define(
    "adam_(Tensor(a!) self, Tensor gradient, Tensor(b!) mean, Tensor(c!) square, Tensor rates, Tensor scale, "
    "float weight_decay) -> ()"
)
_library.impl("adam_", _in_torch, "CompositeExplicitAutograd")
adam_ = torch.ops.rollick.adam_.default


@RULES.of("rollick::adam")
def adam(tape: Builder, op: Arguments, parameter: View) -> None:
    """On the CPU the caller has checked that the scale is a number."""
    if parameter.dtype is not op.rates.dtype:
        raise Unsupported
    step_size, offset, fresh1, kept2, fresh2 = (op.rates.slice(0, at, at + 1).pick([]) for at in range(5))
    scaled = "gradient * scale + decay * weight" if op.weight_decay else "gradient * scale"
    g = tape.map(scaled, gradient=op.gradient, scale=op.scale, decay=op.weight_decay, weight=parameter)
    first = tape.map("fma(g - mean, fresh, mean)", g=g, mean=op.mean, fresh=fresh1)
    second = tape.map("fma(g * fresh, g, square * kept)", g=g, square=op.square, fresh=fresh2, kept=kept2)
    moments = {"first": first, "second": second}
    tape.map(
        "x + first * size / (sqrt(second) + offset)",
        parameter,
        x=parameter,
        size=step_size,
        offset=offset,
        **moments,
    )
    tape.map(f"where(abs(first) < {_TINY}, 0, first)", op.mean, **moments)
    tape.map(f"where((abs(first) < {_TINY}) & (second < {_TINY}), 0, second)", op.square, **moments)
