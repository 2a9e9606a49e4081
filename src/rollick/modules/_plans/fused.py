"""A whole MLP as one autograd node, for batches on the CPU. `unfused_mlp` defines what it computes.

One node is free to use the fastest kernel for each part: our own ``tanh``, NumPy's product for narrow layers,
and with AVX-512 oneDNN's for large ones, since torch's usual MKL leaves that unused on AMD processors.
It serves plain calls only. A recording sees `unfused_mlp`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rollick._core.compat.torch import HAS_ONEDNN_LINEAR, may_use_numpy, onednn_linear

Activation = Callable[[Tensor], Tensor]
Activations = Sequence[Activation | None]

FUSIBLE = (None, torch.tanh, torch.relu)

# Below these sizes, in elements and in multiplications, the faster kernel does not repay its set-up.
_LARGE_TANH = 2**12
_LARGE_PRODUCT = 2**22
_FEW_ROWS = 32
_NARROW = 16
_SMALL_PRODUCT = 2**18
"""Up to this size, NumPy's BLAS keeps to one thread."""

_USES_ONEDNN = HAS_ONEDNN_LINEAR and torch.backends.cpu.get_cpu_capability() == "AVX512"


def unfused_mlp(features: Tensor, weights: Sequence[Tensor], activations: Activations) -> Tensor:
    """Return an MLP's output. ``weights`` holds each layer's weight, then its bias."""
    for index, activation in enumerate(activations):
        features = linear(features, weights[2 * index], weights[2 * index + 1])
        if activation is not None:
            features = activation(features)
    return features


def fused_mlp(features: Tensor, weights: Sequence[Tensor], activations: Activations) -> Tensor:
    """Return what `unfused_mlp` does, given `FUSIBLE` activations and tensors that `should_fuse` accepts."""
    rows = features if features.ndim == 2 else features.reshape(-1, features.shape[-1])
    if torch.is_grad_enabled():
        output = _FusedMLP.apply(activations, rows, *weights)
    else:
        output = _forward(rows, weights, activations)[-1]
    return output if features.ndim == 2 else output.view(*features.shape[:-1], -1)


def should_fuse(features: Tensor, weights: Sequence[Tensor], activations: Activations) -> bool:
    """Tell whether `fused_mlp` can take these tensors, and some layer is large enough to gain from it."""
    if type(features) is not Tensor or not features.is_cpu or features.dtype is not torch.float32:
        return False
    rows = features.shape[:-1].numel()
    if (
        rows < _FEW_ROWS
        or features.shape[-1] != weights[0].shape[-1]
        or weights[0].dtype is not torch.float32
    ):
        return False
    for weight, activation in zip(weights[::2], activations, strict=True):
        if rows * weight.numel() >= _LARGE_PRODUCT or (
            activation is torch.tanh and rows * weight.shape[0] >= _LARGE_TANH
        ):
            return may_use_numpy()
    return False


def tanh_(values: Tensor) -> Tensor:
    """Do what ``torch.tanh_`` does, with our own kernel where that is faster."""
    is_plain = type(values) is Tensor and values.is_cpu and values.dtype is torch.float32
    if is_plain and may_use_numpy() and values.numel() >= _LARGE_TANH and values.is_contiguous():
        return _Tanh.apply(values)
    return values.tanh_()


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        from rollick._kernels.tanh import tanh_in_place

        tanh_in_place(values.numpy().reshape(-1))
        ctx.mark_dirty(values)
        ctx.save_for_backward(values)
        return values

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward.default(grad, *ctx.saved_tensors)


class _FusedMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activations: Activations, features: Tensor, *weights: Tensor) -> Tensor:
        *inputs, output = _forward(features, weights, activations)
        ctx.activations = activations
        # An output that the backward pass does not read stays free to be edited in place.
        ctx.save_for_backward(*weights, *inputs, None if activations[-1] is None else output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, activations, needed = ctx.saved_tensors, ctx.activations, ctx.needs_input_grad
        weights, stages = saved[: 2 * len(activations)], saved[2 * len(activations) :]
        if torch.is_grad_enabled():
            return None, *_differentiable_grads(grad, stages[0], weights, activations, needed[1:])
        grads: list[Tensor | None] = [None] * len(needed)
        for index in reversed(range(len(activations))):
            weight, features, place = weights[2 * index], stages[index], 2 * index + 2
            if activations[index] is torch.tanh:
                grad = torch.ops.aten.tanh_backward.default(grad, stages[index + 1])
            elif activations[index] is torch.relu:
                grad = torch.ops.aten.threshold_backward.default(grad, stages[index + 1], 0)
            if needed[place]:
                grads[place] = _product(grad.t(), features)
            if needed[place + 1]:
                grads[place + 1] = grad.sum(0)
            if True not in needed[:place]:
                return tuple(grads)
            grad = _product(grad, weight)
        grads[1] = grad
        return tuple(grads)


def _forward(features: Tensor, weights: Sequence[Tensor], activations: Activations) -> list[Tensor]:
    """Return the input, then each layer's output."""
    from rollick._kernels.tanh import tanh_in_place

    stages = [features]
    for index, activation in enumerate(activations):
        features = _product(features, weights[2 * index].t(), weights[2 * index + 1])
        if activation is torch.tanh:
            tanh_in_place(features.numpy().reshape(-1))
        elif activation is torch.relu:
            features.relu_()
        stages.append(features)
    return stages


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``left @ right + bias``."""
    (rows, inner), columns = left.shape, right.shape[1]
    size = rows * inner * columns
    if size <= _SMALL_PRODUCT and inner > 1 and (bias is None or columns <= _NARROW):
        result = left.detach().numpy() @ right.detach().numpy()
        return torch.from_numpy(result if bias is None else result + bias.detach().numpy())
    if size >= _LARGE_PRODUCT and _USES_ONEDNN and torch.backends.mkldnn.enabled:
        return onednn_linear(left, right.t(), bias)
    return left.mm(right) if bias is None else torch.addmm(bias, left, right)


def _differentiable_grads(
    grad: Tensor,
    features: Tensor,
    weights: Sequence[Tensor],
    activations: Activations,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    # Each input gets an alias of its own, or a weight that is used twice would be counted twice each time.
    inputs = [tensor.view_as(tensor) for tensor in (features, *weights)]
    output = unfused_mlp(inputs[0], inputs[1:], activations)
    wanted = [tensor for tensor, is_needed in zip(inputs, needed, strict=True) if is_needed]
    grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=True))
    return [next(grads) if is_needed else None for is_needed in needed]
