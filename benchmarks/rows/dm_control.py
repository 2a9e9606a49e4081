"""dm_control's cheetah under random actions, with a plain loop over the simulator beside each row."""

import os
from functools import partial

from benchmarks.harness import Row, both

os.environ.setdefault("MUJOCO_GL", "off")

STEPS, BATCH, EPISODE = 1000, 100, 50


def cheetah(lib, max_steps=None):
    env = lib.envs.DMControlEnv("cheetah", "run")
    return lib.envs.TransformedEnv(env, lib.envs.StepCounter(max_steps)) if max_steps else env


def rollout(lib, max_steps=None, count=None):
    make = partial(cheetah, lib, max_steps)
    env = lib.envs.SerialEnv(count, make) if count else make()
    env.set_seed(0)
    yield partial(env.rollout, STEPS, break_when_any_done=False)
    env.close()


def collect(lib):
    env = cheetah(lib, EPISODE)
    collector = lib.collectors.Collector(
        env, lib.modules.RandomPolicy(env.action_spec), frames_per_batch=BATCH, total_frames=-1
    )
    collector.set_seed(0)
    yield partial(next, iter(collector))
    collector.shutdown()


def bare(steps, max_steps=STEPS, count=None):
    """Take the same steps and resets, and keep only what the check reads."""
    import numpy as np
    import torch
    from dm_control import suite

    envs = [suite.load("cheetah", "run", task_kwargs={"random": seed}) for seed in range(count or 1)]
    random = np.random.default_rng(0)

    def run():
        results = []
        for env in envs:
            for step, action in enumerate(random.uniform(-1, 1, (steps, 6))):
                if step % max_steps == 0:
                    env.reset()
                results.append(env.step(action))
        shape = (count, steps, -1) if count else (steps, -1)
        velocity = np.array([result.observation["velocity"] for result in results]).reshape(shape)
        done = (np.arange(1, len(results) + 1) % max_steps == 0).reshape(shape)
        return {("next", "velocity"): torch.from_numpy(velocity), ("next", "done"): torch.from_numpy(done)}

    return run


def is_right(steps, max_steps, count, result):
    velocity, done = result["next", "velocity"], result["next", "done"]
    return (
        velocity.shape == ((count, steps, 9) if count else (steps, 9))
        and bool(velocity.isfinite().all() and velocity.std(-2).min() > 0)
        and bool(done[..., max_steps - 1 :: max_steps, :].all())
        and int(done.sum()) == (count or 1) * steps // max_steps
    )


def row(name, contenders, target, steps=STEPS, max_steps=STEPS, count=None):
    return Row(
        name,
        {**contenders, "bare": partial(bare, steps, max_steps, count)},
        {"torchrl": target},
        check=partial(is_right, steps, max_steps, count),
        unit="step",
        per_call=steps * (count or 1),
    )


ROWS = [
    row("simple", both(rollout), 4.5),
    row("transformed", both(rollout, EPISODE), 4.5, max_steps=EPISODE),
    row("serial", both(rollout, count=3), 4, count=3),
    row("single", both(collect), 4, BATCH, EPISODE),
]
