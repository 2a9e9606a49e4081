"""Policies and checkpoints of format version 1, in the form of version 2.

Only names and places change here. What a run of that time means is kept by its `Revision`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from rollick._core import arrays
from rollick.training.agent.policy import STATE, Agent
from rollick.training.loops.acting import LENGTH, RETURN, observation_keys, private

SCALE = "head.scale.state_independent_scale"
"""A Gaussian head's deviation, which a policy file of version 1 lacks."""

_MOMENTS = ("count", "mean", "variance")
_FRAME_KEYS = {"training_return": RETURN, "training_length": LENGTH}


def migrate_specs(described: Mapping[str, Any]) -> dict[str, Any]:
    """Return the specs of a policy file's header."""
    return {"observations": described["observations"], "actions": [described["action"]], "action_form": None}


def migrate_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return an agent's weights. The normaliser's moments now belong to the loop."""
    return {
        name.replace("head.", "head.network.").replace("trunk.vision.", "trunk.encoder."): tensor
        for name, tensor in weights.items()
        if name.rpartition(".")[2] not in _MOMENTS
    }


def migrate_checkpoint(state: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """Return a checkpoint's state, for a run whose untrained agent is ``agent``. One of version 2 is unchanged."""
    if "version" in state:
        return state
    old = state["trainer"]
    trainer = old | {"agent": migrate_weights(old["agent"])}
    for name, tensor in old["learner"]["loss"].items():
        if name.endswith(".state_independent_scale"):
            trainer["agent"][SCALE] = tensor
    if "inputs.standardizer.count" in old["agent"]:
        trainer["observations"] = _moments(old["agent"], "inputs.standardizer")
    if "rewards" in old:
        sums = old["rewards"]["sums"].double().numpy()
        trainer["rewards"] = {"statistics": _moments(old["rewards"], "statistics"), "sums": sums}
    if "collection" in old:
        trainer["collection"] = _collection(old["collection"], trainer["agent"], agent)
    metrics = state["metrics"] | {"latest": {}}
    settings = state["settings"] | {"revision": 1}
    return state | {
        "trainer": trainer,
        "metrics": metrics,
        "settings": settings,
        "callbacks": {},
        "stopped": False,
    }


def _moments(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Any]:
    count, mean, variance = (tensors[f"{prefix}.{name}"] for name in _MOMENTS)
    return {"count": int(count), "mean": mean.numpy(), "variance": variance.numpy()}


def _collection(old: dict[str, Any], weights: dict[str, Tensor], agent: Agent) -> dict[str, Any]:
    # The acting policy was a sequence of the inputs, the actor, any exploration, and the env's action.
    exploration = {name[9:]: value for name, value in old["policy"].items() if name.startswith("module.2.")}
    acting = {f"module.agent.{name}": value for name, value in weights.items()}
    acting |= {f"module.exploration.{name}": value for name, value in exploration.items()}
    collector = old["collector"] | {"policy_state_dict": acting}
    if "workers" in collector:
        # Every batch begins with an update of the workers' weights, so the last one need not be kept.
        collector["update"] = {"weights": {}, "outdated": [], "follows": False}
        collector["workers"] = [
            worker
            | {"collector": _local_collector(worker["collector"] | {"policy_state_dict": acting}, agent)}
            for worker in collector["workers"]
        ]
    else:
        collector = _local_collector(collector, agent)
    return {"exploration": exploration, "collector": collector}


def _local_collector(old: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """Two transforms for each picture have become one without state, for all preprocessing."""
    env, pictures = old["env_state_dict"], agent.preprocessing.pictures
    transforms = env["state"]["transform"]
    end = len(transforms) - (2 if agent.state_size else 0)
    start = end - 2 * len(pictures)
    stateless = transforms[start - 1 : start] if pictures or agent.preprocessing.numbers else []
    env = env | {"state": env["state"] | {"transform": transforms[:start] + stateless + transforms[end:]}}
    return old | {"env_state_dict": env, "frame": old["frame"] and _frame(old["frame"], agent)}


def _frame(old: dict[Any, Any], agent: Agent) -> dict[Any, Any]:
    frame = {_FRAME_KEYS.get(key, key): value for key, value in old.items()}
    for name in (STATE, "is_init") if agent.state_size else ():
        frame[private(name)] = frame[name]
    for position, ((key, spec), own) in enumerate(
        zip(agent.specs.observations.items(), observation_keys(agent), strict=True)
    ):
        if position in agent.preprocessing.numbers:
            frame[own] = agent.preprocessing.numbers[position](old[key])
        elif (
            position in agent.preprocessing.pictures
        ):  # the stack had replaced the picture, which nothing reads
            frame[own] = old[key]
            frame[key] = arrays.like(np.zeros((len(old[key]), *spec.shape), np.uint8), old[key])
    return frame
