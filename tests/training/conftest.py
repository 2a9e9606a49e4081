import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import gymnasium
import numpy as np
import pytest

from tests.unavailable_libraries import UNAVAILABLE_LIBRARIES


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """The id of a Minari dataset of two random episodes of Pendulum-v1."""
    from tests.training.short_runs import DATASET

    if "minari" in UNAVAILABLE_LIBRARIES:  # only the tests that go on to open the dataset are skipped
        yield DATASET
        return
    import minari
    from minari.data_collector import EpisodeBuffer

    env = gymnasium.make("Pendulum-v1")
    env.action_space.seed(0)
    episodes = []
    for seed in range(2):
        first, _ = env.reset(seed=seed)
        actions = np.array([env.action_space.sample() for _ in range(200)])
        seen, rewards, terminations, truncations, _ = zip(*map(env.step, actions), strict=True)
        columns = {"rewards": rewards, "terminations": terminations, "truncations": truncations}
        columns = {name: np.array(column) for name, column in columns.items()}
        episodes.append(EpisodeBuffer(observations=np.array([first, *seen]), actions=actions, **columns))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        with warnings.catch_warnings(action="ignore"):  # it asks for an author and the like
            minari.create_dataset_from_buffers(DATASET, episodes, env=env)
        yield DATASET


@pytest.fixture(scope="session")
def in_new_process():
    """Calls a function in a process of its own and returns the exit code, paying for imports only once."""
    from tests.training.short_runs import exit_code_of_fork

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as parent:
        yield lambda function, *args: parent.submit(
            exit_code_of_fork, dict(os.environ), function, args
        ).result()
