"""Minari's offline datasets as replay buffers."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rollick._core.compat.tensordict import Values, assemble
from rollick._core.errors import import_extra
from rollick._core.keys import Key, join
from rollick._core.saving.files import PathLike
from rollick.data.replay_buffers import (
    LazyMemmapStorage,
    LazyTensorStorage,
    TensorDictReplayBuffer,
    TensorStorage,
)
from rollick.data.replay_buffers.storages.columns import MismatchError
from rollick.data.replay_buffers.storages.memory import CapacityError
from rollick.data.trajectories import split_trajectories


class DatasetNotFoundError(FileNotFoundError):
    """A dataset is not on this machine, and was not to be downloaded."""


class UntrustedDatasetError(ValueError):
    """A dataset can be read only by running code that it names."""


class MinariExperienceReplay(TensorDictReplayBuffer):
    """A buffer filled with the steps of a Minari dataset, in memory if they fit and else memory-mapped.

    A step has ``"episode"``, ``"observation"``, ``"action"`` and any ``"info"``. Under ``"next"`` it has the
    following observation and info, the reward and the done flags. Values keep the dataset's dtypes. Discrete
    choices count from 0, wherever their space starts, as they do in an env's steps.

    Args:
        dataset_id: The dataset's name in Minari, such as ``"mujoco/hopper/expert-v0"``.
        batch_size: The default size of a batch.
        root: A folder of datasets, searched before Minari's own (``$MINARI_DATASETS_PATH``).
        download: Fetch the dataset into Minari's folder if it is in neither folder.
        split_trajs: Make each item a whole episode, padded with zeros. ``"mask"`` is true on the real steps.
        load_from_local_minari: Never download, whatever ``download`` says.
        trust: Open a dataset that does not record its spaces. Minari then makes the env that the dataset
            names, which runs code of the dataset's choosing.
        **options: The arguments of `TensorDictReplayBuffer` except ``storage``, such as ``sampler`` and
            ``transform``.
    """

    def __init__(
        self,
        dataset_id: str,
        batch_size: int,
        *,
        root: PathLike | None = None,
        download: bool = False,
        split_trajs: bool = False,
        load_from_local_minari: bool = False,
        trust: bool = False,
        **options: Any,
    ) -> None:
        self.dataset_id = dataset_id
        self.dataset = _open(dataset_id, root, download and not load_from_local_minari, trust)
        """The ``minari.MinariDataset``, for its spaces and its env."""
        if not self.dataset.total_steps:
            raise ValueError(f"The Minari dataset {dataset_id!r} has no steps.")
        try:
            storage = _stored(self.dataset, with_info=True)
        except MismatchError:
            storage = _stored(self.dataset, with_info=False)
            warnings.warn(
                f"The infos of {dataset_id!r} differ between episodes, so they are left out.", stacklevel=2
            )
        if split_trajs:
            storage = TensorStorage(split_trajectories(storage[:]))
        super().__init__(storage=storage, batch_size=batch_size, **options)


def _open(dataset_id: str, root: PathLike | None, download: bool, trust: bool) -> Any:
    minari = import_extra("minari", "minari")
    folder = None if root is None else Path(root) / dataset_id / "data"
    if folder is None or not folder.is_dir():
        folder = minari.storage.get_dataset_path(dataset_id) / "data"
    if not folder.is_dir():
        if not download:
            places = "Minari's folder" if root is None else f"{root} or Minari's folder"
            raise DatasetNotFoundError(
                f"The dataset {dataset_id!r} is not in {places} ($MINARI_DATASETS_PATH, or ~/.minari/datasets). "
                f"Pass download=True, or run: minari download {dataset_id}"
            )
        minari.storage.hosting.download_dataset(dataset_id)
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
    if not trust and not ("observation_space" in metadata and "action_space" in metadata):
        raise UntrustedDatasetError(
            f"The dataset {dataset_id!r} does not record its spaces, so Minari would make the env that it names, "
            "which runs code of the dataset's choosing. Pass trust=True if you know where it came from."
        )
    return minari.MinariDataset(folder)


def _stored(dataset: Any, with_info: bool) -> LazyTensorStorage:
    storage = LazyTensorStorage(dataset.total_steps)
    for episode in dataset.iterate_episodes():
        steps = storage.prepare(_steps_of(episode, dataset, with_info), single=False)
        try:
            storage.append(steps)
        except CapacityError:  # only the first write allocates
            storage = LazyMemmapStorage(dataset.total_steps)
            storage.append(steps)
    return storage


def _steps_of(episode: Any, dataset: Any, with_info: bool) -> TensorDict:
    length = len(episode.rewards)
    values: Values = {
        "episode": torch.full((length,), int(episode.id)),
        **dict(_leaves("action", episode.actions, dataset.action_space)),
    }
    for key, leaf in _leaves("observation", episode.observations, dataset.observation_space):
        if len(leaf) != length + 1:
            raise ValueError(f"Episode {episode.id} has {length} steps, but {len(leaf)} rows of {key!r}.")
        values |= {key: leaf[:-1], join("next", key): leaf[1:]}
    for key, leaf in _leaves("info", (episode.infos or {}) if with_info else {}):
        if leaf.shape[:1] == (length + 1,):
            values |= {key: leaf[:-1], join("next", key): leaf[1:]}
        elif leaf.shape[:1] == (length,):  # recorded by each step, but not by the reset
            values[join("next", key)] = leaf
    reward, terminated, truncated = (
        torch.tensor(np.asarray(column)).reshape(length, 1)
        for column in (episode.rewards, episode.terminations, episode.truncations)
    )
    terminated, truncated = terminated.bool(), truncated.bool()
    truncated[-1:] |= ~terminated[-1:]  # a recording that just stops was cut short
    outcome = {
        "reward": reward,
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    return assemble(values | {("next", name): leaf for name, leaf in outcome.items()}, [length])


def _leaves(key: Key, data: Any, space: Any = None) -> Iterator[tuple[Key, Any]]:
    if isinstance(data, (dict, tuple)):
        for name, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _leaves(join(key, str(name)), part, None if space is None else space[name])
    else:
        array = np.asarray(data)
        if np.any(start := getattr(space, "start", 0)):
            array = (array - start).astype(array.dtype)
        yield key, torch.tensor(array) if array.dtype.kind in "biuf" else array.astype(object)
