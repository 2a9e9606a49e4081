import functools
import warnings

import numpy as np
import pytest
from gymnasium import spaces

from tests.random_spaces import Recorder
from tests.training import toy_tasks as toys
from tests.training.short_runs import built

NUMBER = spaces.Box(-1, 1, (1,))


def column(space, length):
    if isinstance(space, spaces.Dict):
        return {name: column(part, length) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(column(part, length) for part in space)
    return np.array([space.sample() for _ in range(length)])


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Saves one episode of three steps as a dataset, and returns its id."""
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def save(seen, action, observations, actions):
        ends = {"terminations": np.array([False, False, True]), "truncations": np.zeros(3, bool)}
        episode = EpisodeBuffer(observations=observations, actions=actions, rewards=np.ones(3), **ends)
        with warnings.catch_warnings(action="ignore"):  # it asks for an author and the like
            minari.create_dataset_from_buffers(
                "any-v0", [episode], observation_space=seen, action_space=action
            )
        return "any-v0"

    return save


@pytest.mark.filterwarnings("error:The dataset")
@pytest.mark.parametrize(
    ("seen", "action"),
    [
        (spaces.Tuple([spaces.Discrete(3, start=5), NUMBER]), NUMBER),
        (spaces.Box(-1, 1, ()), spaces.Box(-1, 1, ())),
        (spaces.Dict(a=spaces.Dict(b=spaces.MultiDiscrete([2, 3]))), spaces.Dict(x=NUMBER, y=NUMBER)),
        (spaces.Discrete(3, start=-1), spaces.Tuple([NUMBER] * 2)),
        (spaces.Dict(observation=NUMBER, goal=NUMBER), NUMBER),
    ],
)
def test_a_dataset_fits_the_env_that_it_was_recorded_in(seen, action, saved):
    seen.seed(0), action.seed(0)
    saved(seen, action, column(seen, 4), column(action, 3))
    with built("iql", functools.partial(Recorder, seen, action), dataset="any-v0", capture=False) as loop:
        assert loop._dataset["action"].shape == (3, spaces.flatdim(action))
        assert np.isfinite(loop.advance().means()["loss_qvalue"])


@pytest.mark.parametrize(
    ("action", "actions"), [(spaces.Discrete(3), [0, 1, 2]), (spaces.Box(0, 1, ()), [0.2, 0.7, 0.9])]
)
def test_actions_that_the_env_does_not_have_are_refused(action, actions, saved):
    dataset = saved(NUMBER, action, column(NUMBER, 4), np.array(actions, action.dtype))
    with (
        pytest.raises(ValueError, match="not among the env's 2 options"),
        built("bc", toys.Sign, dataset=dataset),
    ):
        pass


@pytest.mark.parametrize(
    ("task", "action"), [(toys.Aim, spaces.Box(3, 5, (1,))), (toys.Sign, spaces.Discrete(1))]
)
def test_actions_of_another_range_are_reported(task, action, saved):
    dataset = saved(NUMBER, action, column(NUMBER, 4), column(action, 3))
    with pytest.warns(UserWarning, match="may mean something else"), built("bc", task, dataset=dataset):
        pass


@pytest.mark.parametrize("algorithm", ["bc", "cql"])
def test_an_action_that_its_mask_forbids_is_refused(algorithm, saved):
    masks = {"action_mask": np.array([[1, 0, 1]] * 4, np.int8)}
    dataset = saved(toys.Masked.observation_space, toys.Masked.action_space, masks, np.arange(3))
    with (
        pytest.raises(ValueError, match=r"In 1 steps .* mask forbids"),
        built(algorithm, toys.Masked, dataset=dataset),
    ):
        pass
