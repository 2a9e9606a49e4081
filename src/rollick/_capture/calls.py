"""Watching a function's calls to torch's Python API, for what the dispatcher never sees."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode, redispatch_function

from rollick._capture.hooks import current
from rollick._capture.torch_adam import is_plain_adam, record_step
from rollick._core.compat.dispatch import unseen

if TYPE_CHECKING:
    from rollick._capture.record import Recorder

_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__float__, Tensor.__int__}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_RECURRENT = {torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh}
_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_hidden_groups: dict[Optimizer, list[dict[str, Any]]] = {}


class CallWatcher(TorchFunctionMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self.recorder, kwargs or {}
        if recorder.numbers and recorder.numbers.are_in([args, list(kwargs.values())]):
            return recorder.numbers.call(func, args, kwargs)
        owner = getattr(func, "__self__", None)
        if owner is _GRAD and recorder.refusal is None:
            with unseen():
                recorder.note_gradient(args[0], is_read=func.__name__ == "__get__")
        elif owner is _DATA and func.__name__ == "__set__":
            recorder.refuse("it replaces a tensor's .data")
        elif not recorder.is_listening:
            pass
        elif func in _READS or (func in _FROM_DATA and any(map(_lists_tensors, args))):
            recorder.refuse("it reads a tensor's values into Python")
        elif func in _BACKWARD:
            return self._backward(func, types, args, kwargs)
        elif func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        elif func in _RECURRENT:
            return _without_cudnn(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _backward(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        self.recorder.ran_backward = True
        with unseen():
            self.recorder.gradients.begin_backward()
        try:
            # Keep watching, for hooks and hand-written backward passes. A GPU's would run in another thread.
            with self, torch.autograd.set_multithreading_enabled(False):
                return redispatch_function(func, types, args, kwargs)
        finally:
            self.recorder.gradients.end_backward()


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(x, Tensor) or _lists_tensors(x) for x in value)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the extremes back to check them, which scatter does by itself."""
    if num_classes < 1 or input.dtype != torch.int64:
        return torch.nn.functional.one_hot(input, num_classes)
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


def _without_cudnn(layer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """cuDNN's recurrent layers point new tensors at the weights' memory, which a recording cannot follow."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        return layer(*args, **kwargs)
    finally:
        torch.backends.cudnn.enabled = was_enabled


@functools.cache
def watch_optimizers() -> None:
    """Have every torch optimiser tell this thread's recorder, if there is one, when it steps."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and current.recorder is not None:
        if any(value is not None for value in (*args[1:], *kwargs.values())):
            current.recorder.refuse("it gives an optimiser's step a closure")
        if current.recorder.is_listening and is_plain_adam(optimizer):
            current.recorder.check_settings()
            record_step(optimizer)
            # The step that follows then finds nothing to do.
            _hidden_groups[optimizer], optimizer.param_groups = optimizer.param_groups, []
        else:
            current.recorder.begin_python_call(optimizer.step, optimizer)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_compiling() or current.recorder is None:
        return
    if optimizer in _hidden_groups:
        optimizer.param_groups = _hidden_groups.pop(optimizer)
    else:
        current.recorder.end_python_call()
