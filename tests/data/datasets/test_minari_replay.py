import json
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest

from rollick.data import LazyMemmapStorage, SliceSampler
from rollick.data.datasets import MinariExperienceReplay
from rollick.data.datasets.minari_replay import DatasetNotFoundError, UntrustedDatasetError
from tests.unavailable_libraries import SKIP_REASON

minari = pytest.importorskip("minari", reason="h5py (for Minari)" + SKIP_REASON)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr("minari.storage.hosting.download_dataset", lambda name: pytest.fail("It downloaded."))


def create(name, infos=lambda start, length: {"height": np.arange(length + 1.0)}):
    """Three episodes: terminated, truncated, and one whose recording just stops."""
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"place": np.arange(start, start + length + 1, dtype=np.float32)[:, None]},
            actions=np.arange(length) % 2,
            rewards=[0.5] * length,
            terminations=[False] * (length - 1) + [start == 10],
            truncations=[False] * (length - 1) + [start == 20],
            infos=infos(start, length),
        )
        for start, length in [(10, 2), (20, 3), (30, 1)]
    ]
    space = gym.spaces.Dict(place=gym.spaces.Box(0, 99, (1,)))
    minari.create_dataset_from_buffers(
        name, episodes, observation_space=space, action_space=gym.spaces.Discrete(2)
    )


def test_every_row_is_one_recorded_step():
    create("toy/walk-v0")
    buffer = MinariExperienceReplay("toy/walk-v0", 6, sampler=SliceSampler(slice_len=3))
    assert {key: leaf.view(-1).tolist() for key, leaf in buffer.storage[:].items(True, True)} == {
        "episode": [0, 0, 1, 1, 1, 2],
        "action": [0, 1, 0, 1, 0, 0],
        ("observation", "place"): [10, 11, 20, 21, 22, 30],
        ("info", "height"): [0, 1, 0, 1, 2, 0],
        ("next", "observation", "place"): [11, 12, 21, 22, 23, 31],
        ("next", "info", "height"): [1, 2, 1, 2, 3, 1],
        ("next", "reward"): [0.5] * 6,
        ("next", "terminated"): [0, 1, 0, 0, 0, 0],
        ("next", "truncated"): [0, 0, 0, 0, 1, 1],
        ("next", "done"): [0, 1, 0, 0, 1, 1],
    }
    assert buffer.sample()["observation", "place"].view(-1).tolist() == [20, 21, 22] * 2


def test_a_dataset_under_root_that_exceeds_memory_is_mapped(tmp_path, monkeypatch):
    create("walk-v0", infos=lambda start, length: None)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setattr("rollick.data.replay_buffers.storages.columns.memory_limit", lambda: 10)
    buffer = MinariExperienceReplay("walk-v0", 2, root=tmp_path)
    assert (type(buffer.storage), len(buffer)) == (LazyMemmapStorage, 6)


def test_infos_that_differ_between_episodes_are_left_out():
    create("walk-v0", infos=lambda start, length: {f"only_{start}": np.zeros(length + 1)})
    with pytest.warns(UserWarning, match="infos of 'walk-v0' differ"):
        buffer = MinariExperienceReplay("walk-v0", 2)
    assert (len(buffer), "info" in buffer.sample()) == (6, False)


def test_it_downloads_only_when_asked(monkeypatch):
    with pytest.raises(DatasetNotFoundError, match="download=True"):
        MinariExperienceReplay("walk-v0", 2)
    monkeypatch.setattr("minari.storage.hosting.download_dataset", create)
    assert len(MinariExperienceReplay("walk-v0", 2, download=True)) == 6


def test_choices_count_from_zero_as_in_the_env():
    episode = minari.data_collector.EpisodeBuffer(
        observations={"cell": np.array([5, 7, 6]), "pair": (np.array([[-1, 3], [0, 2], [0, 3]]),)},
        actions=np.array([-2, -1]),
        rewards=[0.0, 1.0],
        terminations=[False, True],
        truncations=[False, False],
    )
    pair = gym.spaces.Tuple([gym.spaces.MultiDiscrete([2, 2], start=[-1, 2])])
    seen = gym.spaces.Dict(cell=gym.spaces.Discrete(3, start=5), pair=pair)
    minari.create_dataset_from_buffers(
        "shifted-v0", [episode], observation_space=seen, action_space=gym.spaces.Discrete(2, start=-2)
    )
    steps = MinariExperienceReplay("shifted-v0", 2)[:]
    assert steps["action"].tolist() == [0, 1]
    assert steps["next", "observation", "cell"].tolist() == [2, 1]
    assert steps["observation", "pair", "0"].tolist() == [[0, 1], [1, 0]]


MADE = []


def noted_env():
    MADE.append(True)
    return gym.make("CartPole-v1").unwrapped


@pytest.mark.parametrize("has_spaces", [True, False])
def test_reading_runs_nothing_that_a_dataset_names(tmp_path, has_spaces):
    create("walk-v0")
    path = tmp_path / "walk-v0" / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    metadata["env_spec"] = gym.envs.registration.EnvSpec("Noted-v0", f"{__name__}:noted_env").to_json()
    path.write_text(
        json.dumps({key: metadata[key] for key in metadata if has_spaces or key != "action_space"})
    )
    MADE.clear()
    with nullcontext() if has_spaces else pytest.raises(UntrustedDatasetError, match="trust=True"):
        MinariExperienceReplay("walk-v0", 2)
    assert not MADE
    assert len(MinariExperienceReplay("walk-v0", 2, trust=True)) == 6


def test_split_trajectories_are_padded():
    create("toy/walk-v0")
    episodes = MinariExperienceReplay("toy/walk-v0", 1, split_trajs=True)[:]
    assert episodes["observation", "place"][..., 0].tolist() == [[10, 11, 0], [20, 21, 22], [30, 0, 0]]
    assert episodes["mask"].sum(1).tolist() == [2, 3, 1]
