"""Offline IQL on Pendulum, from a Minari dataset that this program records if it is missing.

Half of the recorded episodes come from a noisy hand-written controller, and half from random actions.
Needs rollick's ``minari`` extra.
"""

import warnings

import gymnasium as gym
import minari
import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
from torch import nn

from rollick import capture
from rollick.data.datasets import MinariExperienceReplay
from rollick.envs import DoubleToFloat, ExplorationType, GymEnv, RewardScaling, set_exploration_type
from rollick.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
from rollick.objectives import IQLLoss, SoftUpdate

DATASET = "pendulum/rollick-example-v0"


def swing_up(cos, sin, speed):
    """Add energy until the pendulum can reach the top, and then balance it there."""
    if cos > 0.85:
        return -10 * sin - 2 * speed
    return speed * (15 - 15 * cos - speed**2 / 2)


def record(episodes=100):
    """Save the dataset in Minari's folder: $MINARI_DATASETS_PATH, or else ~/.minari/datasets."""
    env, random, recorded = gym.make("Pendulum-v1"), np.random.default_rng(0), []
    for episode in range(episodes):
        observations, actions, outcomes = [env.reset(seed=episode)[0]], [], []
        for _ in range(200):
            skilled = np.clip(swing_up(*observations[-1]), -2, 2) + random.normal(0, 0.3)
            torque = np.clip(skilled, -1.95, 1.95) if episode % 2 else random.uniform(-1.95, 1.95)
            actions.append(np.float32([torque]))
            observation, *outcome, _ = env.step(actions[-1])
            observations.append(observation)
            outcomes.append(outcome)
        rewards, terminations, truncations = map(list, zip(*outcomes, strict=True))
        recorded.append(
            minari.data_collector.EpisodeBuffer(
                observations=np.array(observations),
                actions=np.array(actions),
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
            )
        )
    with warnings.catch_warnings(action="ignore"):  # that it names no author or link
        minari.create_dataset_from_buffers(DATASET, recorded, env=env)


def network(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[64, 64], activation_class=nn.ReLU)


def main(updates=8_000, seed=0):
    """Train, and return the mean return of ten deterministic episodes."""
    if DATASET not in minari.list_local_datasets():
        record()
    torch.manual_seed(seed)
    buffer = MinariExperienceReplay(DATASET, batch_size=256, load_from_local_minari=True)
    buffer.append_transform(DoubleToFloat())  # the recorded rewards are float64
    buffer.append_transform(RewardScaling(0.0, 0.1, in_keys=[("next", "reward")]))

    actor = ProbabilisticActor(
        TensorDictModule(
            nn.Sequential(network(3, 1), AddStateIndependentNormalScale(1)), ["observation"], ["loc", "scale"]
        ),
        ["loc", "scale"],
        distribution_class=IndependentNormal,  # the env clips its actions
    )
    critic = ValueOperator(network(4, 1), ["observation", "action"])
    value = ValueOperator(network(3, 1), ["observation"])
    loss = IQLLoss(actor, critic, value, expectile=0.8, temperature=10.0, loss_function="l2")
    loss.make_value_estimator(gamma=0.98)
    updater = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)

    @capture
    def update(batch):
        terms = loss(batch)
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_value"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()

    for number in range(updates):
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - number / updates)
        update(buffer.sample())

    env = GymEnv("Pendulum-v1")
    env.set_seed(seed)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        score = sum(env.rollout(200, actor)["next", "reward"].sum().item() for _ in range(10)) / 10
    env.close()
    return score


if __name__ == "__main__":
    print(f"Mean return: {main():.0f}")
