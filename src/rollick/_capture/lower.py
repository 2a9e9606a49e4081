"""From a recording's operations to steps: by a rule where one applies, and otherwise as a call in torch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from rollick._capture.native.ir import SIZES
from rollick._capture.recording import Check, Operation, PythonCall, Recording
from rollick._capture.rules import RULES
from rollick._capture.rules.table import Arguments
from rollick._capture.steps import Builder, Unsupported
from rollick._capture.views import Kind, View, views_in
from rollick._core.compat.dispatch import schema_of

_LARGEST = 2**22
"""Elements in a result. Beyond this torch's threads win, and its memory is freed between calls."""
_FOREACH = ("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "copy", "zero", "neg", "sqrt", "norm")
_FOREACH_NAMES = {"scalar": "other", "scalars": "other", "tensors1": "end", "weights": "weight"}


class Lowered:
    """A recording as steps. ``results`` has a new, contiguous buffer for each view that the function returns."""

    def __init__(self, recording: Recording) -> None:
        self.tape = tape = Builder([replace(buffer) for buffer in recording.buffers])
        self.on_tape = 0
        for view, gradient in recording.gradient_tensors.items():
            tape.buffers[view.buffer] = replace(
                tape.buffers[view.buffer], kind=Kind.OUTSIDE, storage=gradient.untyped_storage()
            )
        for operation in recording.operations:
            if isinstance(operation, PythonCall):
                tape.steps.append(operation)
            elif isinstance(operation, Check):
                self._check(operation)
            elif not self._by_rule(operation):
                self._in_torch(operation)
        returned = dict.fromkeys(view for view in recording.outputs if isinstance(view, View))
        self.results = {view: self._result(view) for view in returned}

    def _by_rule(self, operation: Operation) -> bool:
        tape, start = self.tape, len(self.tape.steps)
        try:
            for arguments, outputs in _elementary(operation):
                is_covered = all(map(_is_native, views_in([arguments, outputs])))
                if (
                    arguments.name not in RULES
                    or not is_covered
                    or any(x.size > _LARGEST for x in operation.outputs if x)
                ):
                    raise Unsupported
                RULES[arguments.name](tape, arguments, *outputs)
        except Unsupported:
            del tape.steps[start:]
            return False
        self.on_tape += 1
        return True

    def _in_torch(self, operation: Operation) -> None:
        self.tape.steps.append(operation)
        for view in views_in(operation.outputs):
            # The tensor that torch returns serves as the buffer, if it covers all that is used of that.
            buffer = self.tape.buffers[view.buffer]
            if buffer.kind is Kind.TEMPORARY and view.offset == 0 and view.end >= buffer.nbytes:
                buffer.kind = Kind.FRESH

    def _check(self, check: Check) -> None:
        flag = check.flag
        if not _is_native(flag):
            flag = self.tape.new(flag.shape, torch.bool)
            self.tape.in_torch(torch.ops.aten.copy_.default, self=flag, src=check.flag)
        self.tape.check(flag, (check.error, check.message))

    def _result(self, view: View) -> View:
        result = self.tape.new(view.shape, view.dtype, Kind.FRESH)
        if _is_native(view):
            self.tape.copy(view, result)
        elif view.size:
            self.tape.in_torch(torch.ops.aten.copy_.default, self=result, src=view)
        return result


def _is_native(view: View) -> bool:
    return str(view.dtype).removeprefix("torch.") in SIZES and 0 not in view.shape


def _elementary(operation: Operation) -> Iterator[tuple[Arguments, list[Any]]]:
    """Yield the arguments and the outputs of the plain, out-of-place operations that this one amounts to."""
    schema = schema_of(operation.operator)
    name, arguments = schema.name.removesuffix("_"), operation.arguments
    is_in_place = schema.name.endswith("_")
    if schema.written and (not is_in_place or schema.is_random):  # an out= form may overlap its inputs anyhow
        raise Unsupported
    if not name.startswith("_foreach_"):
        yield _named(name, arguments), [arguments["self"]] if is_in_place else operation.outputs
        return
    name = name.removeprefix("_foreach_")
    if name not in _FOREACH or isinstance(arguments.get("scalars"), View):
        raise Unsupported
    names = _FOREACH_NAMES | ({"scalars": "value"} if name.startswith("addc") else {})
    for index, output in enumerate(arguments["self"] if is_in_place else operation.outputs):
        each = {names.get(key, key): x[index] if isinstance(x, list) else x for key, x in arguments.items()}
        yield _named(name, each), [output]


def _named(name: str, arguments: dict[str, Any]) -> Arguments:
    named = Arguments(arguments)
    named.name = name
    return named
