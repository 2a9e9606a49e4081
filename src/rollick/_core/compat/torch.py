"""Torch's private names, but for those of dispatch. Every other file asks through this one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame  # part of torch's core: this imports no compiler
from torch.autograd import forward_ad


def is_tracing() -> bool:
    """Tell whether torch's operations are being recorded, by `capture`, a compiler or an exporter.

    A recording cannot follow a value into Python, so code that reads one must then take another way.
    """
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch.jit.is_tracing()


def exclude_from_compile[Function: Callable[..., Any]](function: Function) -> Function:
    """Make ``torch.compile`` run ``function`` and all that it calls eagerly.

    Unlike ``torch.compiler.disable``, this decorator imports no compiler and adds no wrapper to each call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # prevents inlining into a compiled caller
    return function


def may_use_numpy() -> bool:
    """Tell whether NumPy or a kernel may stand in for torch: nothing records or rewrites its operations."""
    return not (
        is_tracing()
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def require(flag: Tensor, message: str, error: type[Exception] = RuntimeError) -> None:
    """Raise unless ``flag``, a single boolean, is true. A recording repeats the check on each replay.

    The host never waits for a device: CUDA checks as it runs, and other accelerators do not check.
    """
    if is_tracing() or flag.is_cuda:
        torch._assert_async(flag, message)
    elif flag.is_cpu and not torch._C._are_functorch_transforms_active() and not flag:
        raise error(message)


def copy_for_backward(tensor: Tensor) -> Tensor:
    """Return a copy that a backward pass will see as it is now, though its source is then written to.

    torch.compile would drop a plain clone, and read the changed source again. It never repeats a ``cumsum``.
    """
    if torch.compiler.is_compiling() and tensor.is_floating_point():
        return torch.stack([tensor, tensor]).cumsum(0)[0]
    return tensor.clone()


def version_of(tensor: Tensor) -> int:
    """Return a number that grows with each write into ``tensor``."""
    return tensor._version


def global_hooks() -> tuple[object, ...]:
    """Return the live tables of the hooks that run around every module's ``forward``."""
    return torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which ``module`` keeps its own parameters. Writing to it swaps them, unchecked."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which ``module`` keeps its own buffers. Writing to it swaps them, unchecked."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict in which ``module`` keeps its submodules, which is empty before it is initialised."""
    return module.__dict__.get("_modules", {})


def is_saved(module: nn.Module, name: str) -> bool:
    """Tell whether a parameter or buffer of ``module`` is part of its ``state_dict``."""
    return name not in module._non_persistent_buffers_set


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Return the dicts in which ``module`` keeps the hooks that a call runs, for reading only."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def is_hooked(module: object) -> bool:
    """Tell whether calling ``module`` does more than its class's ``forward``."""
    if not isinstance(module, nn.Module):
        return False
    return any(hook_tables(module)) or "forward" in vars(module) or module._compiled_call_impl is not None


def plain_weights(layer: nn.Linear) -> tuple[Tensor, Tensor | None] | None:
    """Return a layer's weight and bias, or None if only calling the layer gives the right result."""
    own: dict[str, Any] = layer._parameters
    # A lazy layer is hooked until its first call, and a swap may keep weights outside the table.
    if len(own) != 2 or layer._forward_pre_hooks or layer._forward_hooks:
        return None
    return own["weight"], own["bias"]


def size_lazy_module(module: Any, *inputs: Tensor) -> None:
    """Do what a lazy module's first call does before it computes: make its weights, and drop its hooks."""
    module._infer_parameters(module, inputs)


def finish_categorical(distribution: torch.distributions.Categorical) -> None:
    """Set what torch's `Categorical` would, unchecked, on one that has only its normalised ``logits``."""
    logits = distribution.logits
    distribution._param, distribution._num_events = logits, logits.shape[-1]
    torch.distributions.Distribution.__init__(distribution, logits.shape[:-1], validate_args=False)


def lerp_all_(targets: list[Tensor], sources: Sequence[Tensor], weight: float) -> None:
    """Move each target that fraction of the way to its source, in one call."""
    torch._foreach_lerp_(targets, list(sources), weight)


HAS_ONEDNN_LINEAR = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``features @ weight.T + bias`` from oneDNN, for float32 on the CPU and with no gradient."""
    # It reads a bias as if it were contiguous, and has no fast kernel for a weight with gaps.
    weight = weight if weight.t().is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(features, weight, bias, "none", [], "")


def set_grad_mode(is_enabled: bool) -> None:
    """Turn gradients on or off in this thread. ``torch.no_grad()`` takes as long as a cheap env's step."""
    torch._C._set_grad_enabled(is_enabled)
