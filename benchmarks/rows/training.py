"""Whole training loops beside Stable-Baselines3, SBX, rejax, RLtools and TorchRL, each on one core.

A ``_frame`` row is the cost of a frame after warm-up. Its ``_run`` twin trains to the end and checks the return.
"""

import contextlib
import threading
import time
from functools import partial
from queue import SimpleQueue

import numpy as np

from benchmarks import trainers
from benchmarks.harness import DEVICE, LEVEL, ROLLICK, TORCHRL, Measure, Miss, Row, targets_on

SOLVED, SWUNG_UP = 475, -200

# RL Baselines3 Zoo's settings, written out in full so that a changed preset changes no row.
PLAIN = {"normalize_observations": False, "reward_scale": 1.0}
PPO = PLAIN | {
    "total_frames": 100_000,
    "num_envs": 8,
    "steps_per_batch": 32,
    "batch_size": 256,
    "epochs": 20,
    "hidden_sizes": (64, 64),
    "activation": "tanh",
    "gamma": 0.98,
    "gae_lambda": 0.8,
    "learning_rate": 1e-3,
    "schedule": "linear",
    "clip_epsilon": 0.2,
    "schedule_clip": True,
    "entropy_coeff": 0.0,
    "critic_coeff": 0.5,
    "max_grad_norm": 0.5,
    "normalize_advantage": True,
    "normalize_rewards": False,
}
OFF_POLICY = PLAIN | {
    "num_envs": 1,
    "hidden_sizes": (256, 256),
    "activation": "relu",
    "schedule": "constant",
    "gamma": 0.99,
    "n_steps": 1,
}
SAC = OFF_POLICY | {
    "total_frames": 20_000,
    "steps_per_batch": 1,
    "updates_per_frame": 1.0,
    "buffer_size": 1_000_000,
    "warmup_frames": 256,  # the Zoo has 100, but RLtools needs a whole batch
    "batch_size": 256,
    "learning_rate": 1e-3,
    "tau": 0.005,
    "initial_alpha": 1.0,
}
DQN = OFF_POLICY | {
    "total_frames": 50_000,
    "steps_per_batch": 256,
    "updates_per_frame": 0.5,
    "buffer_size": 100_000,
    "warmup_frames": 1000,
    "batch_size": 64,
    "learning_rate": 2.3e-3,
    "max_grad_norm": 10.0,  # Stable-Baselines3's default. SBX clips nothing.
    "double_dqn": False,
    "target_interval": 128,
    "exploration_frames": 8000,
    "final_epsilon": 0.04,
}
WIDE_PPO = PPO | {"total_frames": 4_000_000, "num_envs": 1024, "batch_size": 4096, "epochs": 1}
WIDE_PPO |= {
    "learning_rate": 5e-3,
    "gae_lambda": 0.95,
}  # with so few updates, rejax learns little at the Zoo's
SMALL_SAC = SAC | {"hidden_sizes": (64, 64)}
OTHER_WAYS = {"no graphs": {"cuda_graph": False}, "one core": {"device": "cpu"}}
"""What rollick on a GPU is also set against."""


class Enough(Exception):
    """Raised into a trainer, to end it early."""


def in_stretches(train, warm_up, stretch):
    """Yield a function that lets ``train(report)`` do ``stretch`` more frames, and returns how many it did.

    Each library keeps its own loop, which waits in a thread between the calls.
    """
    goals, reached = SimpleQueue(), SimpleQueue()
    goal = warm_up + 2 * stretch  # by then everything is compiled

    def report(frames):
        nonlocal goal
        if frames >= goal:
            reached.put(frames)
            if (goal := goals.get()) is None:
                raise Enough

    def run():
        try:
            train(report)
            raise RuntimeError("The run ended before the timing did.")
        except Exception as error:
            reached.put(error)

    def wait():
        if isinstance(answer := reached.get(), Exception):
            raise answer
        return answer

    def advance():
        nonlocal done
        goals.put(done + stretch)
        before, done = done, wait()
        return done - before

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    done = wait()
    yield advance
    goals.put(None)
    thread.join()


def mean_return(act, env, episodes=100):
    """Return the mean return of one episode in each of many Gymnasium envs: the same test for everyone."""
    import gymnasium

    env_id = "CartPole-v1" if env == "native/CartPole" else env
    with contextlib.closing(gymnasium.make_vec(env_id, episodes, "sync")) as envs:
        observations, _ = envs.reset(seed=1_000_000)
        returns, running = np.zeros(episodes), np.ones(episodes, bool)
        while running.any():
            observations, rewards, terminated, truncated, _ = envs.step(act(observations))
            returns += rewards * running
            running &= ~(terminated | truncated)
    return returns.mean()


def whole_run(train, score, least):
    """Return the seconds from a trainer's first report to its last, which include its compiling."""
    times = []
    result = score(train(lambda frames: times.append(time.perf_counter())))
    seconds = times[-1] - times[0]
    if result < least:
        raise Miss(f"return {result:.0f} after {seconds:.0f} s, short of {least}")
    return seconds, f"return {result:.0f}"


def frame_row(name, trains, targets, warm_up, stretch):
    return Row(
        name,
        {contender: partial(in_stretches, train, warm_up, stretch) for contender, train in trains.items()},
        targets,
        check=lambda frames: frames == stretch,
        unit="frame",
        per_call=stretch,
        seconds=2,
        timeout=300,
        pinned=True,
    )


def run_row(name, trains, targets, score, least):
    contenders = {contender: partial(whole_run, train, score, least) for contender, train in trains.items()}
    return Measure(name, contenders, targets, unit="s", suite="long", timeout=3000, pinned=True)


def loop_rows(name, algorithm, env, settings, targets, stretch, run_targets=()):
    targets = targets_on(DEVICE, targets)

    def trains(settings):
        found = {
            who: partial(getattr(trainers, who), algorithm, env, settings) for who in ["rollick", *targets]
        }
        for who, changes in OTHER_WAYS.items() if DEVICE.startswith("cuda") else ():
            found[who] = partial(trainers.rollick, algorithm, env, settings | changes)
        return found

    # Exploring is cheaper than acting, so the timing starts from DQN's final share of random actions.
    endless = settings | {"total_frames": 10**9} | ({"exploration_frames": 1} if algorithm == "dqn" else {})
    least = SWUNG_UP if "Pendulum" in env else SOLVED
    return [
        frame_row(f"{name}_frame", trains(endless), targets, settings.get("warmup_frames", 0), stretch),
        run_row(f"{name}_run", trains(settings), dict(run_targets), partial(mean_return, env=env), least),
    ]


def example_rows(name, frames, stretch, least):
    def trains(flat_adam, frames):
        return {
            "rollick": partial(trainers.example, ROLLICK, name, flat_adam, frames),
            "torchrl": partial(trainers.example, TORCHRL, name, False, frames),
        }

    for adam, target in (("Adam", 6), ("FlatAdam", 10)):
        flat = adam == "FlatAdam"
        yield frame_row(
            f"example_{name}_frame[{adam}]", trains(flat, 100 * frames), {"torchrl": target}, 0, stretch
        )
        yield run_row(f"example_{name}_run[{adam}]", trains(flat, frames), {}, float, least)


ROWS = [
    *loop_rows("ppo_cartpole", "ppo", "CartPole-v1", PPO, {"sb3": 8, "sbx": 4}, 256, {"sb3": 3.5}),
    *loop_rows("ppo_native", "ppo", "native/CartPole", PPO, {"rejax": LEVEL}, 1024),
    *loop_rows("ppo_native_1024", "ppo", "native/CartPole", WIDE_PPO, {"rejax": LEVEL}, 1024 * 32),
    *loop_rows("sac_pendulum_64", "sac", "Pendulum-v1", SMALL_SAC, {"sb3": 7, "sbx": 2, "rltools": 0.9}, 20),
    *loop_rows(
        "sac_pendulum", "sac", "Pendulum-v1", SAC, {"sb3": 2, "sbx": 1.1, "rltools": LEVEL}, 10, {"sb3": 1.7}
    ),
    *loop_rows("dqn_cartpole", "dqn", "CartPole-v1", DQN, {"sb3": 3.5, "sbx": 1.3}, 256),
    *example_rows("ppo", 102_400, 512, SOLVED),
    *example_rows("sac", 8000, 50, SWUNG_UP),
]
