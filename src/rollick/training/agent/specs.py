"""What a policy needs to know of its env, in a form that can be saved and rebuilt without the env."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import Any

import torch
from gymnasium import spaces

from rollick._core.keys import Key, join, path_of
from rollick.data import Binary, Bounded, Categorical, MultiCategorical, OneHot, TensorSpec, Unbounded

PRIVATE = "_agent_"
"""What the trainer adds to an env's steps has a key that starts so, and no key of the env may."""

MOST_ENTRIES = 2**26
MOST_OPTIONS = 2**22
_KINDS = (Bounded, Binary, Categorical, OneHot, MultiCategorical)


@dataclass(frozen=True)
class Member:
    """One agent of a team. All are padded to the same specs, so this has what is its own."""

    name: str
    widths: dict[str, int]
    """For each `dotted` key that it has in a narrower form than the team, the length of the last dimension."""
    gives_mask: bool
    """Whether the game says which of its actions are allowed. If not, any mask only rules out the padding."""
    action_form: Any
    """As in `EnvSpecs`."""


@dataclass(frozen=True)
class EnvSpecs:
    """The tensors that an env shows to one agent and takes from it, without batch dimensions, on the CPU."""

    observations: dict[Key, TensorSpec]
    actions: dict[Key, TensorSpec]
    action_form: Any = None
    """How a Gymnasium env nests its action: ``{"dict": [[name, form], ...]}``, ``{"tuple": [form, ...]}`` or
    ``{"shape": [...]}``. Other envs have None."""
    team: tuple[Member, ...] = ()
    """The agents, if there are several."""

    def __post_init__(self) -> None:
        for key, spec in (self.observations | self.actions).items():
            if path_of(key)[0].startswith(PRIVATE):
                raise ValueError(
                    f"The env's key {key!r} starts with {PRIVATE!r}, which is reserved. Rename it."
                )
            counts = options_per_entry(spec)
            if counts and len(counts) * max(counts) > MOST_OPTIONS:
                raise ValueError(
                    f"{key!r} has {len(counts):,} entries of up to {max(counts):,} options, and the limit is "
                    f"{MOST_OPTIONS:,} in all. Declare it as numbers, in a Box, or split it into smaller choices."
                )

    @property
    def team_shape(self) -> tuple[int, ...]:
        """What comes between an env's batch dimensions and these specs."""
        return (len(self.team),) if self.team else ()

    def description(self) -> dict[str, Any]:
        """Return the specs as JSON data."""
        described = {
            name: [{"key": list(path_of(key)), **describe(spec)} for key, spec in specs.items()]
            for name, specs in (("observations", self.observations), ("actions", self.actions))
        }
        team = {"team": [asdict(member) for member in self.team]} if self.team else {}
        return described | {"action_form": self.action_form} | team

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> EnvSpecs:
        """The inverse of `description`."""
        observations, actions = (
            {join(*entry["key"]): rebuild(entry) for entry in description[name]}
            for name in ("observations", "actions")
        )
        team = tuple(Member(**member) for member in description.get("team", ()))
        return cls(observations, actions, description["action_form"], team)

    def outline(self) -> str:
        """Return the keys, shapes and options in one line. Envs with the same outline can run the same policy."""

        def outlined(key: Key, spec: TensorSpec) -> str:
            counts = sorted(set(options_per_entry(spec) or []))
            return f"{dotted(key)} {list(spec.shape)}" + (f" of {counts} options" if counts else "")

        line = ", ".join(outlined(*item) for item in (self.observations | self.actions).items())
        return f"{line} for each of {', '.join(member.name for member in self.team)}" if self.team else line


def dotted(key: Key) -> str:
    """Return a key as people write it."""
    return ".".join(path_of(key))


def form_of(space: Any) -> dict[str, Any]:
    """Return how a Gymnasium space nests its values. See `EnvSpecs.action_form`."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[name, form_of(part)] for name, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [form_of(part) for part in space]}
    return {"shape": list(space.shape), "dtype": space.dtype.name}


def options_per_entry(spec: TensorSpec) -> list[int] | None:
    """Return how many values each entry of a spec of indices takes, or None if it holds no indices."""
    if isinstance(spec, MultiCategorical):
        return spec.nvec.expand(spec.shape).flatten().tolist()
    if isinstance(spec, Categorical) and not isinstance(spec, Binary):
        return [spec.n] * math.prod(spec.shape)
    return None


def describe(spec: TensorSpec) -> dict[str, Any]:
    """Return one spec as JSON data."""
    kind = next((kind for kind in _KINDS if isinstance(spec, kind)), Unbounded)
    entry = {
        "kind": kind.__name__,
        "shape": list(spec.shape),
        "dtype": str(spec.dtype).removeprefix("torch."),
    }
    if spec._start != 0 and torch.tensor(spec._start).any():
        entry["start"] = spec._start
    if isinstance(spec, Bounded):
        return entry | {"low": _numbers(spec.low), "high": _numbers(spec.high)}
    if isinstance(spec, MultiCategorical):
        return entry | {"nvec": spec.nvec.tolist()}
    if isinstance(spec, (Categorical, OneHot)):
        return entry | {"n": spec.n}
    return entry


def rebuild(entry: dict[str, Any]) -> TensorSpec:
    """The inverse of `describe`. The spec is on the CPU."""
    if math.prod(max(int(side), 1) for side in entry["shape"]) > MOST_ENTRIES:
        raise ValueError(
            f"An observation or action has the shape {entry['shape']}, and the limit is {MOST_ENTRIES:,} entries."
        )
    spec = _of_kind(entry)
    spec._start = entry.get("start", 0)
    return spec


def _of_kind(entry: dict[str, Any]) -> TensorSpec:
    shape, dtype = entry["shape"], getattr(torch, entry["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{entry['dtype']!r} is not a dtype.")
    common: dict[str, Any] = {"shape": shape, "dtype": dtype, "device": "cpu"}
    match entry["kind"]:
        case "Bounded":
            low, high = (
                torch.tensor([float(n) if isinstance(n, str) else n for n in entry[end]], dtype=dtype)
                for end in ("low", "high")
            )
            low, high = (end.reshape(() if len(end) == 1 else shape) for end in (low, high))
            return Bounded(low, high, **common)
        case "MultiCategorical":
            return MultiCategorical(entry["nvec"], **common)
        case "Categorical":
            return Categorical(entry["n"], **common)
        case "OneHot":
            return OneHot(entry["n"], **common)
        case "Binary":
            return Binary(**common)
    return Unbounded(**common)


def _numbers(bound: torch.Tensor) -> list[Any]:
    """Return a bound flat, as one number if all are the same. JSON has no infinity, so that is text."""
    flat = bound.flatten()
    numbers = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [number if math.isfinite(number) else str(number) for number in numbers]
