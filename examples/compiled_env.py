"""An env written for one instance and compiled into a batch: keep a drifting boat near the middle of a river.

From this folder, ``rollick train ppo py:compiled_env:make_env`` trains on it too.
"""

import time

from rollick.data import Bounded
from rollick.envs import CompiledEnv


def reset(state, random):
    state[0] = random.uniform(-1.0, 1.0)  # the position; the speed, state[1], starts at 0


def step(state, action, random):
    state[1] += 0.1 * min(max(action[0], -1.0), 1.0) + 0.02 * random.standard_normal()
    state[0] += state[1]
    return 1.0 - abs(state[0]) / 3, abs(state[0]) > 3  # the reward, and whether it has run aground


def make_env(num_envs):
    return CompiledEnv(reset, step, num_envs, state_size=2, action_spec=Bounded(-1, 1, (1,)), max_steps=100)


def steer(steps):
    position, speed = steps["observation"].unbind(-1)
    return steps.set("action", (-position - 5 * speed).clamp(-1, 1).unsqueeze(-1))


def main(total_frames=1_024_000, seed=0):
    """Return the mean reward of a hand-written controller."""
    env = make_env(1024)
    env.set_seed(seed)
    env.rollout(1)  # compiles
    start = time.perf_counter()
    steps = env.rollout(total_frames // 1024, steer, break_when_any_done=False)
    print(f"{steps.numel() / (time.perf_counter() - start):,.0f} frames a second")
    return steps["next", "reward"].mean().item()


if __name__ == "__main__":
    print(f"Mean reward: {main():.3f} of 1")
