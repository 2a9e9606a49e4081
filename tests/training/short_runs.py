"""Runs that take a fraction of a second, and what tests compare of them."""

import multiprocessing
import os
import signal

import pytest

import rollick
from rollick.training import OfflineSettings, OffPolicySettings
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.building import built_loop
from rollick.training.interrupts import Interrupted
from rollick.training.runs.config import make_settings

DATASET = "tests/pendulum-v0"
OFFLINE = [name for name in ALGORITHMS if issubclass(settings_class(name), OfflineSettings)]
OFF_POLICY = [name for name in ALGORITHMS if issubclass(settings_class(name), OffPolicySettings)]


def tiny_settings(algorithm):
    common = {"hidden_sizes": [8], "batch_size": 16, "eval_episodes": 2, "schedule": "linear"}
    common |= {"normalize_observations": True, "log_every": 48}
    declared = settings_class(algorithm) if isinstance(algorithm, str) else algorithm.settings_class
    if issubclass(declared, OfflineSettings):
        return common | {"total_frames": 20, "log_every": 3, "dataset": DATASET}
    common |= {"total_frames": 640, "num_envs": 2, "steps_per_batch": 16}
    if issubclass(declared, OffPolicySettings):
        return common | {"buffer_size": 300, "warmup_frames": 64, "updates_per_frame": 0.05}
    return common | {"epochs": 1, "normalize_rewards": True}


def usual_env(algorithm):
    return "CartPole-v1" if algorithm in ("ppo", "reinforce", "dqn") else "Pendulum-v1"


def short(algorithm, out, env=None, **settings):
    return rollick.train(
        algorithm, env or usual_env(algorithm), out=out, **tiny_settings(algorithm) | settings
    )


def built(algorithm, env, **changes):
    """Return a context with a small loop that has not begun."""
    small = {"hidden_sizes": [8], "batch_size": 6, "normalize_observations": True}
    if issubclass(settings_class(algorithm), OfflineSettings):
        small["dataset"] = DATASET
    else:
        small |= {"num_envs": 2, "steps_per_batch": 6}
    if issubclass(settings_class(algorithm), OffPolicySettings):
        small["n_steps"] = 1
    return built_loop(make_settings(algorithm, env, small | changes))


def stop_at(share, number=signal.SIGINT):
    """Return an ``on_progress`` that sends this process a signal once that share of the run is done."""

    def on_progress(status):
        if status.frames >= share * status.total_frames:
            os.kill(os.getpid(), number)

    return on_progress


def stopped(algorithm, out, env=None, share=0.35, **settings):
    with pytest.raises(Interrupted):
        short(algorithm, out, env, on_progress=stop_at(share), **settings)
    return out


def results(path):
    return {name: (path / name).read_bytes() for name in ("metrics.csv", "policy.safetensors")}


def every_file(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file() and file.name != ".lock"}


def checkpoints(path):
    return sorted(folder.name for folder in (path / "checkpoints").iterdir())


def exit_code_of_fork(environment, function, arguments):
    """Call ``function`` in a fork of this process, which has imported everything and trained nothing."""
    import torch._dynamo  # noqa: F401 (torch's optimisers import it, which takes seconds)

    os.environ.update(environment)
    child = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    child.start()
    child.join(120)
    child.kill()
    child.join()
    return child.exitcode
