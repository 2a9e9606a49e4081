"""Gymnasium's cheapest envs, where the library's own cost shows most, and our compiled ones."""

import contextlib
import statistics
import timeit
from functools import partial

import gymnasium
import numpy as np
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule

from benchmarks.harness import LEVEL, ROLLICK, Measure, Row, both

STEPS, BATCH_STEPS, NATIVE_ROWS = 1000, 100, 1024
WARM_UP_STEPS = 1200
"""Both collectors take this many steps untimed, since ours records its policy after the first thousand."""


def cartpole(lib):
    return lib.envs.GymEnv("CartPole-v1")


def counted_cartpole(lib):
    return lib.envs.TransformedEnv(
        cartpole(lib), lib.envs.Compose(lib.envs.StepCounter(), lib.envs.RewardSum())
    )


def serial_cartpoles(lib):
    return lib.envs.SerialEnv(16, partial(cartpole, lib))


def rollout(lib, make, steps):
    env = make(lib)
    env.set_seed(0)
    yield partial(env.rollout, steps, break_when_any_done=False)
    env.close()


def bare():
    """The simulator alone: the same steps and resets, with nothing kept but what the check reads."""
    env, random = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
    env.reset(seed=0)

    def run():
        observations = []
        for action in random.integers(2, size=STEPS).tolist():
            observation, _, terminated, truncated, _ = env.step(action)
            observations.append(observation)
            if terminated or truncated:
                env.reset()
        return {("next", "observation"): torch.from_numpy(np.array(observations))}

    return run


def vector_loop(make, count, steps):
    """Step a vector env with random actions, and keep its transitions."""
    env = make()
    env.reset()
    space, random = getattr(env, "single_action_space", env.action_space), np.random.default_rng(0)

    def run():
        if isinstance(space, gymnasium.spaces.Discrete):
            actions = random.integers(space.n, size=(steps, count))
        else:
            actions = random.uniform(space.low, space.high, (steps, count, *space.shape)).astype(space.dtype)
        columns = [
            np.stack(column, 1) for column in zip(*[env.step(action)[:4] for action in actions], strict=True)
        ]
        return {("next", "observation"): torch.from_numpy(columns[0])}

    yield run
    env.close()


def envpool_cartpoles():
    import envpool

    return envpool.make_gymnasium("CartPole-v1", num_envs=NATIVE_ROWS)


def pendulum_policy(lib):
    network = torch.nn.Sequential(lib.modules.MLP(3, 2, num_cells=[64, 64]), NormalParamExtractor())
    return lib.modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=lib.modules.TanhNormal,
        distribution_kwargs={"low": -2.0, "high": 2.0},
        return_log_prob=True,
    )


def collect_pendulums(lib):
    env, policy = lib.envs.SerialEnv(16, partial(lib.envs.GymEnv, "Pendulum-v1")), pendulum_policy(lib)
    collector = lib.collectors.Collector(env, policy, frames_per_batch=16 * BATCH_STEPS, total_frames=-1)
    batches = iter(collector)
    for _ in range(WARM_UP_STEPS // BATCH_STEPS):
        next(batches)
    yield partial(next, batches)
    collector.shutdown()


def collect_in_batches(size):
    """Yield a function that collects `STEPS` frames from one Pendulum, and returns the batches."""
    env, policy = ROLLICK.envs.GymEnv("Pendulum-v1"), pendulum_policy(ROLLICK)
    with ROLLICK.collectors.Collector(env, policy, frames_per_batch=size, total_frames=-1) as collector:
        batches = iter(collector)
        yield lambda: [next(batches) for _ in range(STEPS // size)]


def one_frame_excess():
    """Return what a batch of one frame costs beyond two steps of a long batch, in µs."""
    with (
        contextlib.contextmanager(collect_in_batches)(1) as short,
        contextlib.contextmanager(collect_in_batches)(STEPS) as long,
    ):
        turns = [[timeit.timeit(work, number=1) / STEPS * 1e6 for work in (short, long)] for _ in range(4)]
    return statistics.median(one - 2 * step for one, step in turns[1:])


def moves(shape, result):
    observations = result["next", "observation"]
    return observations.shape == shape and bool(
        observations.isfinite().all() and observations.std(-2).min() > 0
    )


def row(name, contenders, targets, shape, **options):
    return Row(
        name,
        contenders,
        targets,
        check=partial(moves, shape),
        unit="step",
        per_call=int(np.prod(shape[:-1])),
        **options,
    )


ROWS = [
    row(
        "cartpole_rollout",
        {**both(rollout, cartpole, STEPS), "bare": bare},
        {"torchrl": 15, "bare": 0.5},
        (STEPS, 4),
    ),
    row(
        "cartpole_rollout_counted",
        {**both(rollout, counted_cartpole, STEPS), "bare": bare},
        {"torchrl": 15},
        (STEPS, 4),
    ),
    row(
        "serial_16_cartpoles",
        {
            **both(rollout, serial_cartpoles, BATCH_STEPS),
            "gymnasium": partial(
                vector_loop, partial(gymnasium.make_vec, "CartPole-v1", 16, "sync"), 16, BATCH_STEPS
            ),
        },
        {"torchrl": 15, "gymnasium": LEVEL},
        (16, BATCH_STEPS, 4),
    ),
    row("collector_16_pendulums", both(collect_pendulums), {"torchrl": 15}, (16, BATCH_STEPS, 3)),
    Row(
        "collector_one_frame",
        {"rollick": partial(collect_in_batches, 1), "long batch": partial(collect_in_batches, STEPS)},
        check=lambda batches: moves((STEPS, 3), torch.cat(batches)),
        unit="step",
        per_call=STEPS,
    ),
    Measure("collector_one_frame_excess", {"rollick": one_frame_excess}, unit="µs", at_most=50, repeats=3),
    row(
        "native_1024_cartpoles",
        {
            "rollick": partial(
                rollout, ROLLICK, lambda lib: lib.envs.native.CartPole(NATIVE_ROWS), BATCH_STEPS
            ),
            "envpool": partial(vector_loop, envpool_cartpoles, NATIVE_ROWS, BATCH_STEPS),
            "gymnasium": partial(
                vector_loop, partial(gymnasium.make_vec, "CartPole-v1", NATIVE_ROWS), NATIVE_ROWS, BATCH_STEPS
            ),
        },
        {"envpool": 10, "gymnasium": 1.5},
        (NATIVE_ROWS, BATCH_STEPS, 4),
        multiprocess=True,
    ),
]
