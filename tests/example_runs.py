"""The examples at a small size, on either library."""

from pathlib import Path

from benchmarks.trainers import load_example

FOLDER = Path(__file__).parents[1] / "examples"
# Each example's size, and a score that it passes at that size. In the comment is what it scores with no updates.
GOALS = {
    "compiled_env": (20_480, 0.9),
    "custom_env_and_transform": (40, -2),
    "dqn_prioritized": (6000, 120),  # 10 to 90
    "multi_agent_ppo": (12_000, -30),  # -40 to -55
    "offline_iql": (5000, -900),  # about -1,200
    "ppo": (15_360, 120),  # 10 to 40
    "recurrent_slices": (2000, 0.9),  # about 0.5
    "sac": (4500, -600),  # about -1,200
}


def run_example(lib, name, size):
    return load_example(lib, name)["main"](size)
