"""Everything public, one line each. After adding to it, run ``python -m tests.public_api`` to keep it."""

import enum
import importlib
import inspect
import re
from pathlib import Path

from rollick.cli.arguments import _parsers
from rollick.training.algorithms import ALGORITHMS

SNAPSHOT = Path(__file__).parent / "fixtures" / "public-api.txt"
SAVED = {}
for line in SNAPSHOT.read_text().splitlines():
    SAVED.setdefault(line.split(" :: ")[0], set()).update(line.split(" :: ")[1].split(" | "))
PACKAGES = """
    rollick rollick._utils rollick.collectors rollick.collectors.distributed rollick.collectors.utils rollick.data
    rollick.data.datasets rollick.data.replay_buffers rollick.data.replay_buffers.samplers
    rollick.data.replay_buffers.storages rollick.envs rollick.envs.libs.dm_control rollick.envs.libs.envpool
    rollick.envs.libs.gym rollick.envs.libs.pettingzoo rollick.envs.libs.vmas
    rollick.envs.native rollick.envs.transforms rollick.envs.utils
    rollick.modules rollick.modules.distributions rollick.objectives rollick.objectives.utils rollick.objectives.value
    rollick.objectives.value.functional rollick.record rollick.record.loggers
    rollick.training rollick.training.algorithms
"""
# The protocols between a buffer's parts, between a module and its plan, and within the trainer.
INTERNAL = {
    "Storage": "append chunks for_collate index_of item_dims kind oldest overwrite prepare prepare_steps read "
    "read_leaves read_steps restore ring_state slots_at slots_of stacked_index_of",
    "Sampler": "check check_state checked draw follow kind reset restore state take_back update",
    "Module": "as_step compute optional_keys required",
    "^Actions$": "__init__ forward invert join_choices",
    "^Agent$": "__init__",
    "^Batch$": "holding plus",
    "Settings": "rules",
    "^(Status|Comparison|GroupResult|Sweep|Finalist|Trial)$": "__init__",
    "": "dump_bytes extra_repr",
}


def is_internal(kind, name):
    return any(
        re.search(family, kind.__name__) and name in names.split() for family, names in INTERNAL.items()
    )


def is_ours(value):
    return getattr(value, "__module__", "").startswith("rollick")


def parameter_lines(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        shown = parameter.replace(annotation=parameter.empty)
        if callable(parameter.default) and parameter.default is not parameter.empty:
            shown = shown.replace(default=parameter.default.__name__)
        if type(parameter.default) is object:  # a marker for "not given"
            shown = shown.replace(default=...)
        if parameter.name not in ("self", "cls"):
            position = f" at {place}" if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({shown}){position}"


def class_lines(kind, seen):
    if issubclass(kind, enum.Enum):
        yield from (f"{kind.__name__}.{member}" for member in kind.__members__)
        return
    for name in ["__init__", *(name for name in dir(kind) if not name.startswith("_"))]:
        owner = next(base for base in kind.__mro__ if name in vars(base))
        value = vars(owner)[name]
        if is_ours(owner) and not is_internal(kind, name):
            yield f"{kind.__name__}.{name}"
            # An inherited method is listed once, and again for each class that had it as its own.
            if inspect.isfunction(value) and (value not in seen or f"{kind.__name__}.{name}" in SAVED):
                seen.add(value)
                yield from parameter_lines(f"{kind.__name__}.{name}", value)


def lines():
    seen = set()
    for package in PACKAGES.split():
        module = importlib.import_module(package)
        for name in module.__all__:
            yield f"{package}.{name}"
            value = getattr(module, name)
            if is_ours(value) and value not in seen:
                seen.add(value)
                yield from (
                    class_lines(value, seen) if isinstance(value, type) else parameter_lines(name, value)
                )
    for algorithm in ALGORITHMS:
        for command, parser in _parsers(algorithm)[1].items():
            yield from (
                f"$ {command} {algorithm if command == 'train' else ''} {flag}" for flag in parser.flags
            )


def grouped():
    """Return the lines with one for each name, such as ``MLP.__init__``, and all that belongs to it."""
    groups = {}
    for line in dict.fromkeys(lines()):
        head, mark, rest = (
            line.partition("(") if "(" in line else line.rpartition(" " if line[0] == "$" else ".")
        )
        groups.setdefault(head.strip(), []).append(mark.strip(". ") + rest)
    return groups


if __name__ == "__main__":
    with SNAPSHOT.open("a") as file:  # no line ever changes, so none can be lost unseen
        for head, parts in grouped().items():
            if new := [part for part in parts if part not in SAVED.get(head, ())]:
                file.write(f"{head} :: {' | '.join(new)}\n")
