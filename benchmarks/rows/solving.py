"""The time to a good policy: rollick at its own settings, beside Stable-Baselines3 at RL Baselines3 Zoo's."""

import tempfile
import time
from functools import partial

from benchmarks import trainers
from benchmarks.harness import DEVICE, ROLLICK, Measure, Miss
from benchmarks.rows.training import PPO, SAC, SOLVED, Enough, mean_return

FRAMES_BETWEEN_CHECKS = 4096
LANDED = 200
QUICK_PPO = PPO | {"num_envs": 64, "batch_size": 512, "epochs": 8, "learning_rate": 5e-3, "gae_lambda": 0.95}
ZOO_LANDER_PPO = PPO | {
    "total_frames": 1_000_000,
    "num_envs": 16,
    "steps_per_batch": 1024,
    "batch_size": 64,
    "epochs": 4,
    "gamma": 0.999,
    "gae_lambda": 0.98,
    "entropy_coeff": 0.01,
    "learning_rate": 3e-4,
    "schedule": "constant",
    "schedule_clip": False,
}
ZOO_LANDER_SAC = SAC | {
    "total_frames": 500_000,
    "hidden_sizes": (400, 300),
    "learning_rate": 7.3e-4,
    "schedule": "linear",
    "tau": 0.01,
    "warmup_frames": 10_000,
}


class Stopwatch:
    """Training time until a deterministic policy has a mean return of ``least``, with the checks left out."""

    def __init__(self, env, least, every):
        self.env, self.least, self.every = env, least, every
        self.seconds, self.checked_frames, self.start = 0.0, 0, time.perf_counter()

    def check(self, frames, load_policy):
        """Raise `Enough` once the policy is good."""
        if frames == 0:
            self.start = time.perf_counter()
        if frames - self.checked_frames >= self.every:
            self.seconds += time.perf_counter() - self.start
            self.checked_frames = frames
            if mean_return(load_policy(), self.env) >= self.least:
                raise Enough
            self.start = time.perf_counter()
        return True


def rollick_until_solved(algorithm, env, settings, check):
    with tempfile.TemporaryDirectory() as folder:
        ROLLICK.train(
            algorithm,
            env,
            out=folder,
            on_progress=lambda status: check(status.frames, lambda: status.policy),
            device=DEVICE,
            threads=1,
            **settings,
        )


def sb3_until_solved(algorithm, env, settings, check):
    import stable_baselines3

    model = trainers.baselines_model(stable_baselines3, algorithm, env, settings)
    policy = partial(trainers.baselines_policy, model)
    check(0, policy)
    model.learn(settings["total_frames"], callback=lambda *_: check(model.num_timesteps, policy))


def time_to_solve(train, algorithm, env, settings, least, every):
    watch = Stopwatch(env, least, every)
    try:
        train(algorithm, env, settings, watch.check)
    except Enough:
        return watch.seconds, f"{watch.checked_frames:,} frames"
    raise Miss(f"never reached {least}")


def lander_row(algorithm, env, zoo, every):
    contenders = {
        "rollick": partial(time_to_solve, rollick_until_solved, algorithm, env, {"seed": 100}, LANDED, every),
        "sb3": partial(time_to_solve, sb3_until_solved, algorithm, env, zoo, LANDED, every),
    }
    name = f"lander_time_to_200[{algorithm}]"
    return Measure(name, contenders, {"sb3": 5}, unit="s", suite="long", timeout=7200, pinned=True)


CARTPOLE = SOLVED, FRAMES_BETWEEN_CHECKS
ROWS = [
    Measure(
        "cartpole_time_to_475",
        {
            "rollick": partial(
                time_to_solve, rollick_until_solved, "ppo", "native/CartPole", QUICK_PPO, *CARTPOLE
            ),
            "sb3": partial(time_to_solve, sb3_until_solved, "ppo", "CartPole-v1", PPO, *CARTPOLE),
        },
        unit="s",
        timeout=600,
    ),
    lander_row("ppo", "LunarLander-v3", ZOO_LANDER_PPO, 8 * FRAMES_BETWEEN_CHECKS),
    lander_row("sac", "LunarLanderContinuous-v3", ZOO_LANDER_SAC, 2 * FRAMES_BETWEEN_CHECKS),
]
