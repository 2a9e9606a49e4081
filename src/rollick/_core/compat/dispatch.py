"""The private names of torch's dispatcher, which `capture` needs to see and to guard operations."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import OpOverload as Operator
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["Operator"]

_guards = torch._C._dynamo.guards  # part of torch's core: this imports no compiler
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BARE_DRAWS = ("normal_", "uniform_", "exponential_")

dict_version: Callable[[dict[Any, Any]], int] = _guards.dict_version
"""A number that changes whenever the dict does."""

bump_versions: Callable[[Sequence[Tensor]], None] = torch._C._increment_version
"""Tell autograd that these tensors were written to."""

assert_on_device: Callable[[Tensor, str], None] = torch._assert_async

without_function_modes = torch._C.DisableTorchFunction
"""All that `unseen` has to do inside a dispatch mode's own handler, at a fraction of its cost."""


class DispatchMode(TorchDispatchMode):
    """Sees each aten operation, below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports the compiler


def unseen() -> AbstractContextManager[Any]:
    """Hide the block from every dispatch mode and function mode."""
    stack = ExitStack()
    stack.enter_context(torch._C.DisableTorchFunction())
    stack.enter_context(torch._C._DisableTorchDispatch())
    return stack


def layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a fast test that others match these in class, dtype, device, shape, strides and requires_grad."""
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_memory(tensor: Tensor) -> bool:
    """Tell whether a strided tensor's values are in its storage, unlike those of autograd's lazy zeros."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def was_written(tensor: Tensor) -> bool:
    """Tell whether anything has written to ``tensor`` since `set_` gave it its memory."""
    return not tensor.is_inference() and tensor._version > 1


def generator_identity(generator: torch.Generator) -> int:
    """Return what all Python objects for one generator share."""
    return generator._cdata  # type: ignore[attr-defined]


def tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts whose entries decide what ``module`` computes."""
    hooks = [module._forward_pre_hooks, module._forward_hooks]
    return [vars(module), module._parameters, module._buffers, module._modules, *hooks]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether hooks are registered on this optimiser's ``step``."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


class Schema(NamedTuple):
    """What an operator declares. ``name`` has no overload, and a namespace only if that is not aten."""

    name: str
    defaults: dict[str, Any]
    """Every argument in order, with its default or None."""
    required: frozenset[str]
    written: tuple[str, ...]
    is_composite: bool
    """Whether it only calls other operators. A dispatch mode meets such ones in inference mode."""
    is_random: bool
    changes_layout: bool
    shape_depends_on_data: bool


@functools.cache
def schema_of(operator: Operator) -> Schema:
    arguments, tags = operator._schema.arguments, operator.tags
    name = operator._schema.name.removeprefix("aten::")
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    written = [each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write]
    if name in ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"):  # they do not declare this
        written += ["running_mean", "running_var"]
    return Schema(
        name,
        {each.name: each.default_value for each in arguments},
        frozenset(each.name for each in arguments if not each.has_default_value()),
        tuple(written),
        is_composite=has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        changes_layout=torch.Tag.inplace_view in tags,
        shape_depends_on_data=torch.Tag.dynamic_output_shape in tags,
    )


def run_composite(operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run torch's C++ definition of a composite operator."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def bind(operator: Operator, arguments: dict[str, Any]) -> Callable[[], Any]:
    """Return a call of ``operator``, given its arguments by name."""
    schema = schema_of(operator)
    if schema.name in _BARE_DRAWS and all(
        arguments[x] == schema.defaults[x] for x in arguments if x != "self"
    ):
        return getattr(arguments["self"], schema.name)  # a third of the time
    given = {
        name: value
        for name, value in arguments.items()
        if value is not schema.defaults[name] or name in schema.required
    }
    return functools.partial(operator._op, **given)


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """Return the tables of the hooks that run around an optimiser's step, its own and everyone's."""
    shared = sys.modules["torch.optim.optimizer"]  # torch.optim deletes the attribute of that name
    own: list[Any] = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, shared._global_optimizer_pre_hooks, shared._global_optimizer_post_hooks]
