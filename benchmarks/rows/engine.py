"""`step_mdp`, an env with Python objects in its observations, and how rollouts grow."""

import itertools
import time
import tracemalloc
from functools import partial

import torch
from tensordict import TensorDict

from benchmarks.harness import ROLLICK, Measure, Row, both

STEPS = 1000


def next_input(lib, exclude_action, exclude_done, exclude_reward, keep_other, nested):
    def key(name):
        return ("nested", name) if nested else name

    def level(*names):
        return {key(name): torch.zeros(()) for name in names}

    step = TensorDict(
        {**level("state", "action", "done", "other"), "next": level("state", "reward", "done", "extra")}
    )
    switches = {
        "exclude_action": exclude_action,
        "exclude_done": exclude_done,
        "exclude_reward": exclude_reward,
    }
    keys = {f"{name}_keys": [key(name)] for name in ("action", "reward", "done")}
    return partial(lib.envs.step_mdp, step, keep_other=keep_other, **switches, **keys)


def is_next_input(exclude_action, exclude_done, exclude_reward, keep_other, nested, result):
    stays = {
        "action": not exclude_action,
        "done": not exclude_done,
        "reward": not exclude_reward,
        "other": keep_other,
    }
    return set((result["nested"] if nested else result).keys()) == {
        "state",
        "extra",
        *filter(stays.get, stays),
    }


def env_with_objects(lib):
    data = lib.data

    class Labelled(lib.envs.EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = data.Composite(tensor=data.Unbounded(3), label=data.NonTensor(shape=()))
            self.state_spec = data.Composite(label=data.NonTensor(shape=()))
            self.action_spec = data.Unbounded(1)
            self.reward_spec = data.Unbounded(1)

        def _reset(self, tensordict):
            return self.observation_spec.zero().set_non_tensor("label", 0).update(self.full_done_spec.zero())

        def _step(self, tensordict):
            result = self.observation_spec.zero().set_non_tensor("label", tensordict["label"] + 1)
            return result.update(self.full_done_spec.zero()).update(self.full_reward_spec.zero())

        def _set_seed(self, seed):
            pass

    return Labelled()


def rollout_with_objects(lib, kind, stops):
    make = partial(env_with_objects, lib)
    if kind == "single":
        env = make()
    else:
        batch = lib.envs.SerialEnv if kind.startswith("serial") else lib.envs.ParallelEnv
        env = batch(2, make, use_buffers="no-buffers" not in kind)
    yield partial(env.rollout, STEPS, break_when_any_done=stops)
    env.close()


def has_every_label(result):
    row = result if result.ndim == 1 else result[1]
    return row["next", "tensor"].shape == (STEPS, 3) and row.get(("next", "label")).tolist() == list(
        range(1, STEPS + 1)
    )


def cartpoles(count):
    return ROLLICK.envs.SerialEnv(count, partial(ROLLICK.envs.GymEnv, "CartPole-v1"))


def growth(make, small, large):
    """Return the time for each frame at the large ``(envs, steps)`` over that at the small."""

    def seconds_each(count, steps):
        env = make(count)
        env.rollout(2)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            env.rollout(steps, break_when_any_done=False)
            times.append(time.perf_counter() - start)
        return min(times) / (count * steps)

    return seconds_each(*large) / seconds_each(*small)


def peak_over_result(make, steps):
    env = make()
    env.rollout(2)
    tracemalloc.start()  # it sees NumPy's memory, which the columns are
    result = env.rollout(steps, break_when_any_done=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / result.bytes()


def natives(count):
    return ROLLICK.envs.native.CartPole(count)


KINDS = ["single", "serial-no-buffers", "serial-buffers", "parallel-no-buffers", "parallel-buffers"]
ROWS = [
    *[
        Row(
            f"step_mdp_speed[{'-'.join(map(str, settings))}]",
            both(next_input, *settings),
            {"torchrl": 3},
            check=partial(is_next_input, *settings),
            seconds=0.2,
        )
        for settings in itertools.product([True, False], repeat=5)
    ],
    *[
        Row(
            f"non_tensor_env_rollout_speed[{STEPS}-{kind}-{stops}]",
            both(rollout_with_objects, kind, stops),
            {"torchrl": 2.5},
            check=has_every_label,
            unit="step",
            per_call=STEPS,
            multiprocess=kind.startswith("parallel"),
        )
        for kind in KINDS
        for stops in (True, False)
    ],
    *[
        Measure(f"rollout_growth[{name}]", {"rollick": partial(growth, *sizes)}, unit="×", at_most=1.5)
        for name, sizes in {
            "steps": (cartpoles, (1, 5000), (1, 50_000)),
            "envs": (cartpoles, (8, 500), (80, 500)),
            "native-steps": (natives, (1024, 200), (1024, 2000)),
            "native-envs": (natives, (1024, 200), (10_240, 200)),
        }.items()
    ],
    *[
        Measure(
            f"rollout_memory[{name}]", {"rollick": partial(peak_over_result, *work)}, unit="×", at_most=1.3
        )
        for name, work in {
            "cartpole": (partial(cartpoles, 1), 100_000),
            "native": (partial(natives, 1024), 1000),
            "pixels": (lambda: ROLLICK.envs.GymEnv("ALE/Pong-v5"), 500),
        }.items()
    ],
]
