"""A policy as a file that runs without rollick."""

import contextlib
import io
import logging
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.errors import import_extra
from rollick._core.saving.files import PathLike, atomic_file
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import dotted
from rollick.training.results.loaded_policy import ForSimulator
from rollick.training.results.loading import frozen_copy, given, open_agent
from rollick.training.runs.folder import Run


def export(
    run: PathLike,
    file: PathLike,
    *,
    best: bool = False,
    trust: bool = False,
    encoder: Any = None,
    algorithm: Any = None,
) -> str:
    """Write a run's deterministic policy as a file that runs without rollick. This is ``rollick export``.

    The file includes the preprocessing and the normaliser. It takes a batch of each observation, and returns a batch
    of each part of the action. If the policy is recurrent or stacks pictures, its last input is its memory, which is
    zeros when an episode starts, and its last output is the memory for the next step. For a team, each tensor has a
    dimension of agents after the rows.

    Args:
        run: The run's folder, or the `Run` that `train` returned.
        file: The file to write. Its name ends in ``.pt2`` for ``torch.export``, or in ``.onnx``, which needs the
            ``onnx`` extra.
        best: As in `load`.
        trust: As in `load`.
        encoder: As in `load`.
        algorithm: As in `load`.

    Returns:
        The file's signature, such as ``(observation: float32[rows, 4]) -> (action: int64[rows])``.
    """
    file = Path(file).expanduser()
    is_onnx = file.suffix.lower() == ".onnx"
    if not is_onnx and file.suffix.lower() != ".pt2":
        raise ValueError(
            f"A policy is exported to a file that ends in .pt2 or .onnx, and {file.name!r} does not."
        )
    if is_onnx:
        import_extra("onnxscript", "onnx")
    opened = Run(run)
    agent = open_agent(
        opened, opened._settings(trust, ["encoder"], given(encoder=encoder, algorithm=algorithm)), best
    )
    inputs, outputs = _examples(agent)
    with _quiet_exporter():
        program = _traced(agent, inputs)
        # In memory first: torch's own writer ends the whole process if the disk is full.
        data = _as_onnx(program, inputs, outputs) if is_onnx else _as_pt2(program)
    with atomic_file(file) as path:
        path.write_bytes(data)
    return f"({_signature(inputs)}) -> ({_signature(outputs)})"


def warn_unless_exportable(agent: Agent) -> None:
    """Say before training that a user's encoder cannot be exported, and why."""
    try:
        with _quiet_exporter():
            _traced(frozen_copy(agent), _examples(agent)[0])
    except Exception as error:  # the exporter raises many kinds
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(
            f"The encoder {agent.settings.encoder} trains, but cannot be exported: {reason} "
            "For an export, its forward must use only torch's operations, and must not branch on a tensor's values.",
            stacklevel=3,
        )


class _Exported(nn.Module):
    """Returns a single output as it is, and not in a tuple."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.policy = ForSimulator(agent)

    def forward(self, *inputs: Tensor) -> Any:
        outputs = self.policy(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _examples(agent: Agent) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the inputs and the outputs by name, with two rows: the exporter takes a length of one to be fixed."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    actions, size = agent.specs.actions, (2, *agent.specs.team_shape)
    if len(actions) == 1:  # whatever the env calls it
        actions = {"action": next(iter(actions.values()))}
    for named, specs in (inputs, agent.specs.observations), (outputs, actions):
        for key, spec in specs.items():
            named[_unused(dotted(key), inputs | outputs)] = torch.ones(*size, *spec.shape, dtype=spec.dtype)
    if agent.memory_size:
        for named, name in (inputs, "memory"), (outputs, "next_memory"):
            named[_unused(name, inputs | outputs)] = torch.zeros(*size, agent.memory_size)
    return inputs, outputs


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _any_rows(inputs: Mapping[str, Tensor]) -> Any:
    rows = torch.export.Dim("rows")
    return (tuple({0: rows} for _ in inputs),)


def _traced(agent: Agent, inputs: Mapping[str, Tensor]) -> torch.export.ExportedProgram:
    program = torch.export.export(_Exported(agent), tuple(inputs.values()), dynamic_shapes=_any_rows(inputs))
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    return program


def _as_pt2(program: torch.export.ExportedProgram) -> bytes:
    stream = io.BytesIO()
    torch.export.save(program, stream)
    return stream.getvalue()


def _as_onnx(
    program: torch.export.ExportedProgram, inputs: Mapping[str, Tensor], outputs: Collection[str]
) -> bytes:
    names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs)}
    exported = torch.onnx.export(
        program, tuple(inputs.values()), dynamic_shapes=_any_rows(inputs), verbose=False, **names
    )
    assert exported is not None
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()
    return exported.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide the exporter's remarks on its own internals, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.filterwarnings("ignore", message=".*axis name.*")
            yield
    finally:
        logger.setLevel(level)


def _signature(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(
        f"{name}: "
        f"{str(tensor.dtype).removeprefix('torch.')}[{', '.join(['rows', *map(str, tensor.shape[1:])])}]"
        for name, tensor in tensors.items()
    )
