"""A run's policy at play, as a Minari dataset."""

import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from rollick._core import arrays
from rollick._core.batch import next_entries
from rollick._core.errors import import_extra
from rollick._core.keys import Key, join, nest
from rollick._core.layout import Frame
from rollick._core.saving.files import PathLike
from rollick._core.saving.generators import own_generators
from rollick._core.seeds import derive_seed
from rollick.data import OneHot, TensorSpec
from rollick.envs import EnvBase, GymWrapper
from rollick.envs.libs._masks import MASK
from rollick.envs.libs._spaces import root_codec
from rollick.envs.libs._to_gymnasium import space_of
from rollick.training.agent.policy import Agent
from rollick.training.envs.atari import is_atari
from rollick.training.envs.making import make_env, open_batch
from rollick.training.envs.names import family_of
from rollick.training.envs.reading import require_same_specs
from rollick.training.loops.acting import EnvWrapper
from rollick.training.results.evaluation import playing, step_cap
from rollick.training.results.loading import given, open_agent
from rollick.training.runs.folder import Run
from rollick.training.runs.trust import NEEDED_TO_PLAY
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import Rule
from rollick.training.settings.values import checked_value

_ID = re.compile(r"([-\w]{2,}/)*[-\w]+-v\d+")


def record(
    run: PathLike,
    dataset_id: str,
    *,
    episodes: int = 100,
    seed: int | None = None,
    best: bool = False,
    stochastic: bool = False,
    trust: bool = False,
    env: Any = None,
    encoder: Any = None,
    algorithm: Any = None,
) -> Any:
    """Play a run's policy, and save the episodes as a local Minari dataset. This is ``rollick record``.

    It needs the ``minari`` extra. An offline algorithm can then learn from the dataset.

    Args:
        run: The run's folder, or the `Run` that `train` returned.
        dataset_id: An id that no local dataset has yet, such as ``"pendulum/expert-v0"``.
        episodes: How many episodes to record.
        seed: Decides which episodes are played. By default, the run's seed does. They are never those of an
            evaluation.
        best: As in `load`.
        stochastic: As in `load`. Sampled actions show more of the env.
        trust: As in `evaluate`.
        env: As in `evaluate`.
        encoder: As in `load`.
        algorithm: As in `load`.

    Returns:
        The ``minari.MinariDataset``.
    """
    minari = import_extra("minari", "minari")
    episodes = checked_value("episodes", episodes, int, Rule("", at_least=1))
    if not _ID.fullmatch(dataset_id):
        raise ValueError(
            f"{dataset_id!r} is no Minari id. Give a name and a version, as in pendulum/expert-v0."
        )
    folder = Path(minari.storage.get_dataset_path(dataset_id))
    if folder.exists():
        raise FileExistsError(
            f"The dataset {dataset_id} exists already, in {folder}. Raise its version, or 'minari delete' it."
        )
    opened, changes = Run(run), given(seed=seed, env=env, encoder=encoder, algorithm=algorithm)
    settings = opened._settings(trust, NEEDED_TO_PLAY, changes)
    agent = open_agent(opened, settings, best, stochastic)
    if agent.specs.team:
        raise ValueError(f"A Minari dataset holds one agent's episodes, and {settings.env} has a team.")
    seed = derive_seed(settings.seed, "recording")
    with own_generators(seed):
        require_same_specs(agent.specs, settings)
        described = _described_env(settings, agent)
        description = (
            f"A trained policy's {'sampled' if stochastic else 'likeliest'} actions in {settings.env}."
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="minari")  # it asks for an author and the like
                dataset = minari.create_dataset_from_buffers(
                    dataset_id,
                    [],
                    algorithm_name=settings.algorithm,
                    description=description,
                    jpeg_encoding=False,
                    **described,
                )
            with open_batch(settings, 1) as batch:
                played = _episodes(batch, agent, settings, stochastic, seed)
                for _, (shown, steps) in zip(range(episodes), played, strict=False):
                    dataset.update_dataset_from_buffer([_as_buffer(shown, steps, dataset)])
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # a part of it would pass for the whole
            raise
    return minari.load_dataset(dataset_id)


def _described_env(settings: Settings, agent: Agent) -> dict[str, Any]:
    """Return the spaces, and the Gymnasium spec if that alone makes the same env again."""
    with make_env(settings) as env:
        if not isinstance(env, GymWrapper):
            specs = agent.specs
            return {
                "observation_space": _space(specs.observations, "observation"),
                "action_space": _space(specs.actions, "action"),
            }
        prefix = "single_" if env.batch_size else ""
        described = {name: getattr(env, prefix + name) for name in ("observation_space", "action_space")}
        is_plain = (
            family_of(settings.env) == "gymnasium" and not settings.wrappers and settings.frame_skip < 2
        )
        return described | ({"env": env.spec} if is_plain and not is_atari(env.spec) else {})


def _space(specs: dict[Key, TensorSpec], name: str) -> spaces.Space:
    """Return the space whose values lie under these keys in an env's steps."""
    leaves = {
        key: spaces.MultiBinary(tuple(spec.shape)) if isinstance(spec, OneHot) else space_of(key, spec)
        for key, spec in specs.items()
    }
    return leaves[name] if list(specs) == [name] else nest(leaves, spaces.Dict)


def _episodes(
    env: EnvBase, agent: Agent, settings: Settings, stochastic: bool, seed: int
) -> Iterator[tuple[list[Frame], list[Frame]]]:
    """Yield, for each episode of the first row, its observations and its steps, of which there is one fewer."""
    collector = playing(EnvWrapper(agent, step_cap(settings))(env), agent, stochastic)
    collector.set_seed(seed)
    seen = env.observation_keys
    outcomes = [("next", name) for name in ("reward", "done", "terminated")]
    shown: list[Frame] = []
    steps: list[Frame] = []
    while True:
        values = collector._next_batch().values
        first_row = {key: arrays.to_numpy(values[key][0]) for key in [*seen, *agent.specs.actions, *outcomes]}
        following = {key: arrays.to_numpy(value[0]) for key, value in next_entries(values, seen).items()}
        for time, is_last in enumerate(first_row["next", "done"][:, 0]):
            shown.append({key: first_row[key][time, ...] for key in seen})
            steps.append({key: first_row[key][time, ...] for key in [*agent.specs.actions, *outcomes]})
            if is_last:
                yield [*shown, {key: following[key][time, ...] for key in seen}], steps
                shown, steps = [], []


def _as_buffer(shown: list[Frame], steps: list[Frame], dataset: Any) -> Any:
    from minari.data_collector import EpisodeBuffer

    columns: dict[str, Any] = {}
    held: set[Key] = set()
    for name, frames in ("observation", shown), ("action", steps):
        space = getattr(dataset, f"{name}_space")
        codec = root_codec(space, name, categorical=True)
        empty: Any = create_empty_array(space, len(frames))
        columns[f"{name}s"] = concatenate(space, list(map(codec.write, frames)), empty)
        held |= codec.specs.keys()
    reward, done, terminated = (
        np.concatenate([step[join("next", name)] for step in steps])
        for name in ("reward", "done", "terminated")
    )
    # What the agent sees beyond the env's space is a mask, which Gymnasium's envs give in their info.
    infos = {key: np.stack([frame[key] for frame in shown]) for key in (shown[0].keys() - held) & {MASK}}
    return EpisodeBuffer(
        rewards=reward,
        terminations=terminated,
        truncations=done & ~terminated,
        infos=infos or None,
        **columns,
    )
