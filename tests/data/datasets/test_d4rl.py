import numpy as np
import pytest
import torch

from rollick.data import SliceSampler
from rollick.data.datasets import D4RLExperienceReplay
from tests.unavailable_libraries import SKIP_REASON

h5py = pytest.importorskip("h5py", reason="h5py" + SKIP_REASON)


def create(path, **changes):
    """Three episodes: terminated, timed out, and one whose recording just stops."""
    columns = {
        "observations": np.float32([[10], [11], [20], [21], [22], [30]]),
        "next_observations": np.float32([[11], [12], [21], [22], [23], [31]]),
        "actions": np.ones((6, 2), np.float32),
        "rewards": np.arange(6.0),
        "terminals": np.arange(6) == 1,
        "timeouts": np.arange(6) == 4,
        "infos/qpos": np.arange(6),
        "metadata/algorithm": "SAC",
    }
    with h5py.File(path, "w") as file:
        file.update({name: column for name, column in (columns | changes).items() if column is not None})
    return path


def test_every_row_is_one_recorded_step(tmp_path):
    create(tmp_path / "toy_medium-v2.hdf5")
    buffer = D4RLExperienceReplay("toy-medium-v2", 6, root=tmp_path, sampler=SliceSampler(slice_len=3))
    assert {key: leaf.view(-1).tolist() for key, leaf in buffer.storage[:].items(True, True)} == {
        "episode": [0, 0, 1, 1, 1, 2],
        "observation": [10, 11, 20, 21, 22, 30],
        "action": [1] * 12,
        ("info", "qpos"): [0, 1, 2, 3, 4, 5],
        ("next", "observation"): [11, 12, 21, 22, 23, 31],
        ("next", "reward"): [0, 1, 2, 3, 4, 5],
        ("next", "terminated"): [0, 1, 0, 0, 0, 0],
        ("next", "truncated"): [0, 0, 0, 0, 1, 1],
        ("next", "done"): [0, 1, 0, 0, 1, 1],
    }
    assert buffer.sample()["observation"].view(-1).tolist() == [20, 21, 22] * 2


def test_a_last_observation_that_was_not_recorded_is_marked(tmp_path):
    after = D4RLExperienceReplay(create(tmp_path / "maze.hdf5", next_observations=None), 1)[:]["next"]
    assert after["observation"].nan_to_num(-1).view(-1).tolist() == [11, -1, 21, 22, -1, -1]
    assert torch.equal(after["placeholder"], after["done"])


def test_split_trajectories_are_padded(tmp_path):
    episodes = D4RLExperienceReplay(create(tmp_path / "toy.hdf5"), 1, split_trajs=True)[:]
    assert episodes["observation"][..., 0].tolist() == [[10, 11, 0], [20, 21, 22], [30, 0, 0]]
    assert torch.equal(episodes["mask"], episodes["observation"][..., 0] > 0)


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    with pytest.raises(FileNotFoundError, match="cannot download"):
        D4RLExperienceReplay("hopper-expert-v2", 1, download=True)
    with pytest.raises(ValueError, match=r"has no \['actions'\]"):
        D4RLExperienceReplay(create(tmp_path / "a.hdf5", actions=None), 1)
    with pytest.raises(ValueError, match="one row for each step"):
        D4RLExperienceReplay(create(tmp_path / "b.hdf5", timeouts=np.zeros(5)), 1)
