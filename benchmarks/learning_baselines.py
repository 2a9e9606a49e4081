"""The datasets that the offline rows learn from, and the simple policies that some targets go by."""

import statistics

import gymnasium
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer

from benchmarks.learning_tasks import MIXED, SPREAD, TAUGHT
from rollick import training

EPISODES = 200


def record_datasets(teacher):
    """Record what is missing. ``teacher()`` returns a finished run on Pendulum-v1."""
    if TAUGHT not in minari.list_local_datasets():
        training.record(teacher(), TAUGHT, episodes=EPISODES)
    if MIXED not in minari.list_local_datasets():
        with gymnasium.make("Pendulum-v1") as env:
            env.action_space.seed(0)
            policies = [lambda _: env.action_space.sample(), teacher().policy()]
            episodes = [play(env, policies[seed % 2], seed) for seed in range(EPISODES)]
            minari.create_dataset_from_buffers(MIXED, episodes, env=env, algorithm_name="random and SAC")


def play(env, policy, seed):
    observations, actions, rewards = [env.reset(seed=seed)[0]], [], []
    for _ in range(env.spec.max_episode_steps):
        actions.append(policy(observations[-1]))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    last = np.arange(len(rewards)) == len(rewards) - 1
    columns = {"observations": observations, "actions": actions, "rewards": rewards}
    arrays = {name: np.array(column) for name, column in columns.items()}
    return EpisodeBuffer(**arrays, terminations=np.zeros_like(last), truncations=last)


def dataset_returns(dataset):
    return [float(episode.rewards.sum()) for episode in minari.load_dataset(dataset)]


def spread_return(choose):
    """Return the agents' mean return when each takes ``choose(generator)``."""
    from mpe2 import simple_spread_v4

    game, generator, total = simple_spread_v4.parallel_env(), np.random.default_rng(0), 0.0
    for seed in range(EPISODES):
        game.reset(seed=seed)
        while game.agents:
            total += statistics.fmean(
                game.step({agent: choose(generator) for agent in game.agents})[1].values()
            )
    return total / EPISODES


def target_of(task):
    """Return the least mean return, and the returns that it is set against, by name."""
    if task.dataset == MIXED:
        mean = statistics.fmean(dataset_returns(MIXED))
        return max(task.target, mean), {"dataset": mean}
    if task.dataset == TAUGHT:  # within a tenth of the teacher's lead
        teacher, random = (
            statistics.fmean(dataset_returns(TAUGHT)),
            statistics.fmean(dataset_returns(MIXED)[::2]),
        )
        return teacher - (teacher - random) / 10, {"teacher": teacher, "random": random}
    if task.env == SPREAD:  # a fifth better than either. All its returns are negative.
        simple = {
            "random": spread_return(lambda generator: generator.integers(5)),
            "still": spread_return(lambda _: 0),
        }
        return 0.8 * max(simple.values()), simple
    return task.target, {}
