"""D4RL's files as replay buffers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rollick._core import arrays
from rollick._core.compat.tensordict import Values, assemble
from rollick._core.errors import import_extra
from rollick._core.keys import Key, join
from rollick._core.saving.files import PathLike
from rollick.data.datasets.minari_replay import DatasetNotFoundError
from rollick.data.replay_buffers import TensorDictReplayBuffer, TensorStorage
from rollick.data.trajectories import split_trajectories

_REQUIRED = ("observations", "actions", "rewards", "terminals")


class D4RLExperienceReplay(TensorDictReplayBuffer):
    """A buffer filled with the steps in one of D4RL's HDF5 files, which must be on this machine.

    Steps have the keys of a rollout, plus ``"episode"`` and any ``"info"``. A time-out counts as a
    truncation. If the file has no ``next_observations``, each episode's last observation is unknown, and
    ``("next", "placeholder")`` is true there. The datasets are from Fu et al., 2020, "D4RL: Datasets for Deep
    Data-Driven Reinforcement Learning".

    Args:
        dataset_id: The file's path, or a name such as ``"halfcheetah-medium-v2"``.
        batch_size: The default size of a batch.
        root: A folder of such files, searched before D4RL's own (``$D4RL_DATASET_DIR``, or
            ``~/.d4rl/datasets``).
        split_trajs: Make each item a whole episode, padded with zeros. ``"mask"`` is true on the real steps.
        download: Accepted for TorchRL's sake. Nothing is downloaded, and a missing file is an error.
        direct_download: Accepted for TorchRL's sake. The file is always read without the ``d4rl`` package.
        **options: The arguments of `TensorDictReplayBuffer` except ``storage``, such as ``sampler`` and
            ``transform``.
    """

    def __init__(
        self,
        dataset_id: PathLike,
        batch_size: int,
        *,
        root: PathLike | None = None,
        split_trajs: bool = False,
        download: bool = False,
        direct_download: bool | None = None,
        **options: Any,
    ) -> None:
        self.dataset_id = dataset_id
        self.data_path = _find(dataset_id, root, download)
        """The file that was read."""
        with import_extra("h5py", "d4rl").File(self.data_path, "r") as file:
            steps = _steps_in(file)
        storage = TensorStorage(split_trajectories(steps) if split_trajs else steps)
        super().__init__(storage=storage, batch_size=batch_size, **options)


def _find(dataset_id: PathLike, root: PathLike | None, download: bool) -> Path:
    if Path(dataset_id).is_file():
        return Path(dataset_id)
    own = os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")
    folders = [Path(folder).expanduser() for folder in (root, own) if folder is not None]
    for folder in folders:
        for path in sorted(folder.glob("*.hdf5")):
            # The file of hopper-medium-v2 is hopper_medium-v2.hdf5.
            if path.stem.replace("_", "-") == str(dataset_id).removesuffix(".hdf5").replace("_", "-"):
                return path
    raise DatasetNotFoundError(
        f"The dataset {str(dataset_id)!r} is no file, and is not in {' or '.join(map(str, folders))}. "
        f"{'rollick cannot download it. ' if download else ''}Give the path of its HDF5 file, or use Minari's "
        "version, with MinariExperienceReplay."
    )


def _steps_in(file: Any) -> TensorDict:
    if missing := [name for name in _REQUIRED if name not in file]:
        raise ValueError(f"{file.filename} is no D4RL dataset: it has no {missing}.")
    count = len(file["rewards"])
    columns = {
        name: torch.from_numpy(file[name][()])
        for name in (*_REQUIRED, "timeouts", "next_observations")
        if name in file
    }
    if not count or any(len(column) != count for column in columns.values()):
        lengths = {name: len(column) for name, column in columns.items()}
        raise ValueError(f"{file.filename} must have one row for each step, and has {lengths}.")
    terminated = columns["terminals"].reshape(count, 1).bool()
    truncated = columns.get("timeouts", torch.zeros(count)).reshape(count, 1).bool()
    truncated[-1] |= ~terminated[-1]  # a recording that just stops was cut short
    done, observation = terminated | truncated, columns["observations"]
    values: Values = {
        "episode": done[:, 0].cumsum(0) - done[:, 0].long(),
        "observation": observation,
        "action": columns["actions"],
        ("next", "reward"): columns["rewards"].reshape(count, 1),
        ("next", "terminated"): terminated,
        ("next", "truncated"): truncated,
        ("next", "done"): done,
        **dict(_infos("info", file.get("infos", {}), count)),
    }
    if "next_observations" in columns:
        values["next", "observation"] = columns["next_observations"]
    else:
        fill = torch.nan if observation.is_floating_point() else -1 if observation.dtype.is_signed else 0
        values["next", "observation"] = arrays.where(
            done, torch.full_like(observation, fill), observation.roll(-1, 0)
        )
        values["next", "placeholder"] = done
    return assemble(values, [count])


def _infos(key: Key, group: Any, count: int) -> Iterator[tuple[Key, torch.Tensor]]:
    for name, entry in group.items():
        if hasattr(entry, "items"):
            yield from _infos(join(key, name), entry, count)
        elif entry.shape[:1] == (count,) and np.dtype(entry.dtype).kind in "biuf":
            yield join(key, name), torch.from_numpy(entry[()])
