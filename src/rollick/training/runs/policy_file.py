"""``policy.safetensors``: an agent's weights, with the specs that it was trained for."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rollick._core.saving.files import atomic_file, damaged
from rollick.training.agent.policy import Agent
from rollick.training.agent.specs import EnvSpecs
from rollick.training.runs.migrations import migrate_specs, migrate_weights

VERSION = 2


@dataclass(frozen=True)
class SavedPolicy:
    """What a policy file holds, in today's form."""

    weights: dict[str, Tensor]
    specs: EnvSpecs
    version: int
    eval_return: float | None


def save_policy(path: Path, agent: Agent, eval_return: float | None = None) -> None:
    """Write a policy file. Equal policies give equal bytes."""
    tensors = {
        name: value.detach().to("cpu", copy=True).contiguous() for name, value in agent.state_dict().items()
    }
    described = agent.specs.description()
    header = {"version": VERSION, "specs": described, "sha256": _digest(tensors, described)}
    if eval_return is not None:
        header["eval_return"] = eval_return
    with atomic_file(path) as temporary:
        # One entry, since safetensors writes several in no fixed order.
        temporary.write_bytes(safetensors.torch.save(tensors, {"rollick": json.dumps(header)}))


def read_policy(path: Path) -> SavedPolicy:
    """Return a policy file's contents, once they are seen to be sound. No network is built."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["rollick"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        version, described = header["version"], header.get("specs")
        if version <= VERSION:
            if header["sha256"] != _digest(tensors, described):
                raise ValueError("its checksum has changed since it was saved")
            if version == 1:
                tensors, described = migrate_weights(tensors), migrate_specs(described)
            score = float(header["eval_return"]) if "eval_return" in header else None
            return SavedPolicy(tensors, EnvSpecs.from_description(described), version, score)
    except FileNotFoundError:
        raise
    except Exception as error:  # a header may hold anything
        raise damaged(path, f"it cannot be read ({error!s:.200})") from None
    raise ValueError(
        f"{path} has format version {version}, which is newer than this release reads. Upgrade rollick."
    )


def _digest(tensors: Mapping[str, Tensor], described_specs: Any) -> str:
    digest = hashlib.sha256(json.dumps(described_specs).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
