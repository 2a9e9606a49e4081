"""A recording as CUDA graphs: each run of operations on the device is one, and the rest is called between them."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollick._capture.player import Player, copy_with_strides, run_in_torch
from rollick._capture.recording import Check, Operation, PythonCall, Recording
from rollick._capture.views import Kind, View, dense_strides, views_in
from rollick._core.compat.dispatch import assert_on_device

DEVICE = "cuda"
_Step = Operation | Check | PythonCall
_WAITING = re.compile("normal|repeat_interleave|_?linalg_(?!vector_norm).*")
"""Operations that may read a value back, which a graph cannot hold."""


class Graphs(Player):
    """Every buffer keeps the memory that its first run gave it. Arguments are copied in, and results out."""

    def __init__(self, recording: Recording, python_call: Callable[[PythonCall], None]) -> None:
        self._buffers, self._python_call = recording.buffers, python_call
        returned = dict.fromkeys(view for view in recording.outputs if isinstance(view, View))
        self.results = {
            view: View(buffer, 0, view.shape, dense_strides(view.shape), view.dtype)
            for buffer, view in enumerate(returned, len(self._buffers))
        }
        arguments = [buffer for buffer, each in enumerate(self._buffers) if each.kind is Kind.ARGUMENT]
        super().__init__([*arguments, *(view.buffer for view in self.results.values())])
        self._storages = {x: each.storage for x, each in enumerate(self._buffers) if each.storage is not None}
        self._storages |= {view.buffer: x.untyped_storage() for view, x in recording.gradient_tensors.items()}
        self._lasting = {*self._storages, *arguments, *(view.buffer for view in returned)}
        self._last_use = {view.buffer: step for step in recording.operations for view in _views_of(step)}
        for view in recording.argument_views:
            device = self._buffers[view.buffer].device
            self._storages[view.buffer] = torch.UntypedStorage(view.end, device=device)
        copied_in = [view.unexpanded() for view in recording.argument_views]
        self._written = {view: view for view in copied_in if view.buffer in recording.written_buffers}
        self.parts.append(partial(self._copy_in, copied_in))
        for is_on_device, group in itertools.groupby(recording.operations, self._fits_a_graph):
            steps = list(group)
            if is_on_device:
                self.parts.append(self._graph(steps))
                self.on_tape, self.kernels = self.on_tape + len(steps), self.kernels + 1
            else:
                self.parts += [partial(self._run, step) for step in steps]
                self.elsewhere += [step.name for step in steps]
        self.parts += [partial(self._copy_out, self._written), partial(self._copy_out, self.results)]

    def _fits_a_graph(self, step: _Step) -> bool:
        if isinstance(step, PythonCall) or _WAITING.fullmatch(step.name):
            return False
        return all(map(self._is_on_device, _views_of(step)))

    def _is_on_device(self, view: View) -> bool:
        return self._buffers[view.buffer].device.type == DEVICE

    def _graph(self, steps: list[_Step]) -> Callable[[], None]:
        operations = [step for step in steps if isinstance(step, Operation)]
        made = {view.buffer for step in operations for view in views_in(step.outputs)} - self._lasting
        generators = [step.arguments.get("generator") for step in operations]

        def run_steps() -> None:
            for step in steps:
                self._run(step)
                for buffer in made & {view.buffer for view in _views_of(step)}:
                    if self._last_use[buffer] is step:
                        del self._storages[buffer]  # so that the graph uses this memory again

        @functools.cache  # it is captured at its first run, when the tensors that it reads exist
        def replay() -> Callable[[], None]:
            return capture_graph(run_steps, self._buffers[_views_of(steps[0])[0].buffer].device, generators)

        return lambda: replay()()

    def _run(self, step: _Step) -> None:
        if isinstance(step, Operation):
            self._operate(step)
        elif isinstance(step, PythonCall):  # an optimiser sees the caller's gradients, and not their copies
            self._copy_out(self._written)
            self._python_call(step)
            self._copy_in(self._written)
        elif (flag := self._tensor(step.flag)).is_cuda:
            assert_on_device(flag, step.message)
        elif not flag:
            raise step.error(step.message)

    def _operate(self, step: Operation) -> None:
        is_upload = step.name == "_to_copy" and any(map(self._is_on_device, views_in(step.outputs)))
        for view, tensor in run_in_torch(step, self._tensor, {"non_blocking": True} if is_upload else {}):
            if view.buffer in self._storages:
                self._tensor(view).copy_(tensor)
            elif tensor.stride() == view.strides:
                self._storages[view.buffer] = tensor.untyped_storage()
            else:
                self._storages[view.buffer] = copy_with_strides(tensor, view.strides).untyped_storage()

    def _tensor(self, view: View) -> Tensor:
        return view.on(self._storages[view.buffer])

    def _copy_in(self, views: Iterable[View]) -> None:
        for view in views:
            self._tensor(view).copy_(self.in_slot(view))

    def _copy_out(self, targets: dict[View, View]) -> None:
        for source, target in targets.items():
            self.in_slot(target).copy_(self._tensor(source))


def capture_graph(
    function: Callable[[], None], device: torch.device, generators: list[Any]
) -> Callable[[], None]:
    """Return a replay of ``function``, whose operations this does not run."""
    graph = torch.cuda.CUDAGraph()
    for generator in filter(None, generators):
        graph.register_generator_state(generator)
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"),
    ):
        function()
    return graph.replay


def _views_of(step: _Step) -> list[View]:
    if isinstance(step, Operation):
        return list(views_in([step.arguments, step.outputs]))
    return [step.flag] if isinstance(step, Check) else []
