"""What the default presets must learn."""

from dataclasses import dataclass

import gymnasium
import numpy as np

SEEDS = (100, 101, 102)  # no preset is tuned on these
MIXED, TAUGHT = "pendulum/half-random-v0", "pendulum/teacher-v0"
SPREAD = "pettingzoo/simple_spread_v4"


def cartpole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda seen: seen * np.float32([1, 0, 1, 0]), None)


gymnasium.register("CartPoleNoVel-v1", cartpole_without_velocities)  # RL Zoo's name for it


@dataclass(frozen=True)
class Task:
    """The mean return over the seeds must be at least ``target``, within ``budget`` frames.

    With no target, it goes by simple policies: see `learning_baselines`.
    """

    algorithm: str
    env: str
    budget: int
    target: float | None
    published: str = ""
    dataset: str = ""

    @property
    def name(self):
        return f"{self.algorithm}:{self.env}"


TASKS = [
    Task("ppo", "CartPole-v1", 100_000, 475, "500"),
    Task("a2c", "CartPole-v1", 500_000, 475, "500"),
    Task("reinforce", "CartPole-v1", 500_000, 450),
    Task("dqn", "CartPole-v1", 50_000, 475, "500"),
    Task("sac", "CartPole-v1", 100_000, 475),
    Task("ppo", "CartPoleNoVel-v1", 300_000, 475, "500"),
    Task("sac", "Pendulum-v1", 20_000, -175, "-157"),
    Task("tqc", "Pendulum-v1", 20_000, -175, "-151"),
    Task("crossq", "Pendulum-v1", 20_000, -175),
    Task("td3", "Pendulum-v1", 20_000, -175, "-152"),
    Task("ddpg", "Pendulum-v1", 20_000, -175, "-152"),
    Task("redq", "Pendulum-v1", 20_000, -175),
    Task("ppo", "Pendulum-v1", 200_000, -200, "-172 (100k frames, with gSDE)"),
    Task("bc", "Pendulum-v1", 0, None, dataset=TAUGHT),
    Task("td3bc", "Pendulum-v1", 0, None, dataset=TAUGHT),
    Task("cql", "Pendulum-v1", 0, -300, dataset=MIXED),
    Task("iql", "Pendulum-v1", 0, -300, dataset=MIXED),
    Task("ppo", "Acrobot-v1", 1_000_000, -80, "-73.5"),
    Task("dqn", "Acrobot-v1", 100_000, -80, "-76.6"),
    Task("dqn", "MountainCar-v0", 120_000, -120, "-100.8"),
    Task("ppo", "MiniGrid-DoorKey-5x5-v0", 100_000, 0.95, "0.964"),
    Task("ppo", "LunarLander-v3", 1_000_000, 242, "242 (v2)"),
    Task("dqn", "LunarLander-v3", 100_000, 154, "154 (v2)"),
    Task("sac", "LunarLanderContinuous-v3", 500_000, 250, "260 (v2)"),
    Task("tqc", "LunarLanderContinuous-v3", 500_000, 250, "278 (v2)"),
    Task("crossq", "LunarLanderContinuous-v3", 500_000, 250),
    Task("tqc", "parking-v0", 100_000, -10, "-6.8"),
    Task("ppo", SPREAD, 1_000_000, None),
    Task("ppo", "Hopper-v5", 1_000_000, 2000, "2383 ± 272 (v4)"),
    Task("ppo", "HalfCheetah-v5", 1_000_000, 1400, "1443 ± 46 (v4)"),
    Task("ppo", "Walker2d-v5", 1_000_000, 2300, "2288 ± 572 (v4)"),
]
