"""`RayCollector` beside the process collector, and on more and more workers. Ray runs on loopback alone."""

import statistics
import sys
import time
from functools import partial

import gymnasium
import torch

from benchmarks import loopback
from benchmarks.harness import ROLLICK, Measure, Skip

FRAMES = 2000
WAIT = 0.005


class Waiting(gymnasium.Wrapper):
    """An env that waits on each step, as one behind a network or a robot does."""

    def step(self, action):
        time.sleep(WAIT)
        return super().step(action)


def waiting_env():
    return ROLLICK.envs.GymWrapper(Waiting(gymnasium.make("Pendulum-v1")))


def seconds_per_batch(kind, make, workers, policy, frames, batches):
    """Return the median time of a batch, with a weight update before each."""
    options = {"ray_init_config": {"resources": {"TPU": 0}}} if kind == "RayCollector" else {}
    with getattr(ROLLICK.collectors, kind)(
        [make] * workers, policy, frames_per_batch=frames, **options
    ) as collector:
        times = []
        for _ in range(batches + 1):
            start = time.perf_counter()
            collector.update_policy_weights_()
            assert collector.next().numel() == frames
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def cheetah_batch(kind):
    policy = torch.nn.Sequential(ROLLICK.modules.MLP(17, 6, num_cells=[64, 64]), torch.nn.Tanh())

    def make():
        envs = ROLLICK.envs
        return envs.TransformedEnv(envs.GymEnv("HalfCheetah-v5"), envs.DoubleToFloat())

    return 1000 * seconds_per_batch(kind, make, 2, policy, FRAMES, 15)


def speed_up(workers):
    one, many = (
        seconds_per_batch("RayCollector", waiting_env, count, None, 800, 3) for count in (1, workers)
    )
    return one / many


def on_loopback(call):
    if loopback.namespace_command() is None:
        raise Skip(loopback.WHY_NOT)
    code = f"from {__name__} import *; loopback.require_inside(); print({call})"
    result = loopback.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return float(result.stdout.split()[-1])


ROWS = [
    Measure(
        "ray_batch_2000_half_cheetah",
        {
            "rollick": partial(on_loopback, "cheetah_batch('RayCollector')"),
            "processes": partial(on_loopback, "cheetah_batch('MultiSyncCollector')"),
        },
        {"processes": 0.77},
        unit="ms",
        repeats=3,
        timeout=300,
    ),
    Measure(
        "ray_scaling_1_to_8",
        {"rollick": partial(on_loopback, "speed_up(8)")},
        unit="×",
        at_least=6,
        timeout=600,
    ),
]
