"""An ensemble of plain MLPs, as one batched matmul for each layer."""

from typing import Any

import torch
from torch import Tensor

from rollick._core.compat.torch import may_use_numpy, parameter_table
from rollick._core.keys import Key
from rollick.modules._plans.fused import FUSIBLE, Activation, fused_mlp, should_fuse, tanh_
from rollick.modules._plans.mlp import PlainMLP
from rollick.modules._plans.step import Step

# An ensemble's activations outgrow the cache, and these need only their output for the backward pass.
_IN_PLACE: dict[Activation | None, Activation] = {
    torch.tanh: tanh_,
    torch.relu: torch.relu_,
    torch.sigmoid: torch.sigmoid_,
}

_MANY_ROWS, _MANY_PRODUCTS = 512, 2**22


class BatchedMLP:
    """Runs ``mlp`` while its layers hold stacked weights. The output has the members on dimension 0.

    ``is_stacked`` tells which of the inputs have that dimension already.
    """

    def __init__(self, mlp: PlainMLP, is_stacked: list[bool]) -> None:
        self.layers, self.activations, self.is_stacked = mlp.layers, mlp.activations, is_stacked
        self._is_fusible = all(activation in FUSIBLE for activation in mlp.activations)
        self._in_place = [_IN_PLACE.get(activation, activation) for activation in mlp.activations]

    def __call__(self, *inputs: Tensor) -> Tensor:
        weights: list[Any] = [
            parameter_table(layer)[name] for layer in self.layers for name in ("weight", "bias")
        ]
        count = weights[0].shape[0]
        rows = self._joined(inputs, count)
        if self._is_fusible and may_use_numpy() and _is_large(rows, weights):
            stacks = [[None] * count if weight is None else weight.unbind() for weight in weights]
            members: list[Any] = list(zip(*stacks, strict=True))
            if should_fuse(rows[0], members[0], self.activations):
                pairs = zip(rows.unbind(), members, strict=True)
                return torch.stack([fused_mlp(features, own, self.activations) for features, own in pairs])
        # With one column for each row, the weights' gradients come out in the weights' own layout.
        columns = rows.reshape(count, -1, rows.shape[-1]).mT
        for weight, bias, activation in zip(weights[::2], weights[1::2], self._in_place, strict=True):
            columns = weight.bmm(columns) if bias is None else bias.unsqueeze(-1).baddbmm(weight, columns)
            columns = columns if activation is None else activation(columns)
        return columns.mT.view(*rows.shape[:-1], columns.shape[1])

    def _joined(self, inputs: tuple[Tensor, ...], count: int) -> Tensor:
        """Return the inputs side by side, for each member. What all members share is joined only once."""
        if True not in self.is_stacked:
            shared = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
            return shared.expand(count, *shared.shape)
        pairs = zip(inputs, self.is_stacked, strict=True)
        parts = [part if stacked else part.expand(count, *part.shape) for part, stacked in pairs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _is_large(rows: Tensor, weights: list[Tensor]) -> bool:
    """Tell whether the fused kernels, member by member, gain more on the CPU than batching the members does."""
    count = rows.shape[1:-1].numel()
    return count >= _MANY_ROWS or any(
        count * weight.shape[1:].numel() >= _MANY_PRODUCTS for weight in weights[::2]
    )


def batched(steps: list[Step]) -> list[Step]:
    """Return steps of plain MLPs in their batched form."""
    result: list[Step] = []
    stacked: list[Key] = []
    for step in steps:
        mlp: Any = step.function
        function = BatchedMLP(mlp, [key in stacked for key in step.in_keys])
        result.append(Step(step.module, function, step.in_keys, step.out_keys))
        stacked += step.out_keys
    return result
