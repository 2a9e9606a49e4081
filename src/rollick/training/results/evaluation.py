"""How good a policy is: whole episodes, on seeds that training never used."""

import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rollick._core.exploration import ExplorationType
from rollick._core.saving.files import PathLike
from rollick._core.saving.generators import own_generators
from rollick._core.seeds import derive_seed
from rollick.collectors import Collector
from rollick.envs import EnvBase
from rollick.training.agent.policy import Agent
from rollick.training.envs.info import INFO, episode_metrics, watched_keys
from rollick.training.envs.making import OWN_TIME_LIMIT, Simulator, has_time_limit, open_batch
from rollick.training.envs.reading import require_same_specs
from rollick.training.envs.teams import REWARDS
from rollick.training.loops.acting import LENGTH, Acting, EnvWrapper
from rollick.training.results.loading import given, open_agent
from rollick.training.results.video import MOST_STEPS, filmed_env
from rollick.training.runs.folder import Run
from rollick.training.runs.trust import NEEDED_TO_PLAY
from rollick.training.settings.common import Settings

_MOST_ROWS = 20
_STEPS_AT_ONCE = 50
_OUTCOMES = [("next", key) for key in ("reward", "done", "terminated", LENGTH)]


@dataclass(frozen=True)
class Evaluation:
    """The result of an evaluation: each episode's return and length, with their statistics.

    Attributes:
        returns: The sum of the env's own rewards in each episode.
        lengths: The steps in each episode.
        max_steps: The steps after which an episode was cut, or None if the env's own time limit applied.
        episodes_cut: How many episodes were cut at ``max_steps``.
        infos: Other means over the episodes: ``info_KEY`` for each of the run's ``info_keys``, ``success_rate`` if
            the env gives ``is_success``, and in a team ``return_of_NAME`` for each agent.
    """

    returns: tuple[float, ...]
    lengths: tuple[int, ...]
    max_steps: int | None
    episodes_cut: int
    infos: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __repr__(self) -> str:
        interval = "" if self.interval is None else ", 95% interval {:.4g} to {:.4g}".format(*self.interval)
        return f"<Evaluation of {len(self.returns)} episodes: mean return {self.mean:.4g}{interval}>"

    @property
    def mean(self) -> float:
        """The mean return."""
        return statistics.fmean(self.returns)

    @property
    def deviation(self) -> float:
        """The returns' sample standard deviation."""
        squares = math.fsum((value - self.mean) ** 2 for value in self.returns)
        return math.sqrt(squares / max(len(self.returns) - 1, 1))

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of the mean return, or None if there is only one episode."""
        count = len(self.returns)
        if count < 2:
            return None
        from scipy.special import stdtrit  # Student's quantile. scipy.stats takes far longer to import.

        margin = float(stdtrit(count - 1, 0.975)) * self.deviation / math.sqrt(count)
        return self.mean - margin, self.mean + margin

    def summary(self) -> dict[str, Any]:
        """Return the statistics under the names that they have in ``summary.json``."""
        return {
            "eval_episodes": len(self.returns),
            "eval_return_mean": self.mean,
            "eval_return_std": self.deviation,
            "eval_return_ci95": self.interval,
            "eval_length_mean": statistics.fmean(self.lengths),
            "eval_max_steps": self.max_steps,
            "eval_episodes_cut": self.episodes_cut,
            **{f"eval_{name}": mean for name, mean in self.infos.items()},
        }


def evaluate(
    run: PathLike,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    max_steps: int | None = None,
    video: PathLike | None = None,
    trust: bool = False,
    best: bool = False,
    stochastic: bool = False,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Any = None,
    encoder: Any = None,
    algorithm: Any = None,
) -> Evaluation:
    """Measure a run's policy over whole episodes, on seeds that training did not use. This is ``rollick eval``.

    With no options, this repeats the evaluation in the run's summary. It changes nothing in the run's folder.

    Args:
        run: The run's folder, or the `Run` that `train` returned.
        episodes: How many episodes to play. By default, the run's ``eval_episodes``.
        seed: Decides which episodes are played. By default, the run's seed does.
        max_steps: The steps after which an episode is cut, if the env has no registered time limit. By default,
            the run's ``eval_max_steps``.
        video: A ``.gif`` or ``.mp4`` file in which to record one more episode. This needs the ``video`` extra.
        trust: Allow the modules that the run names to be imported, such as that of its own env.
        best: As in `load`.
        stochastic: As in `load`.
        env: Another env with the same observations and actions, in any form that `train` takes.
        env_kwargs: Other keywords for the env, in place of all the run's.
        wrappers: Other wrappers, in place of all the run's.
        encoder: As in `load`.
        algorithm: As in `load`.

    Returns:
        An `Evaluation`, with each episode's return, their ``mean`` and its confidence ``interval``.

    Example:
        >>> from rollick.training import evaluate, train
        >>> run = train("ppo", "CartPole-v1", total_frames=256, eval_episodes=2)
        >>> evaluate(run).mean == run.summary["eval_return_mean"]
        True
        >>> evaluate(run, episodes=5, seed=1)
        <Evaluation of 5 episodes: mean return ..., 95% interval ... to ...>
    """
    opened = Run(run)
    if isinstance(env, Simulator) and env_kwargs is None:  # the run's keywords were for making one
        env_kwargs = {}
    changes = given(eval_episodes=episodes, seed=seed, eval_max_steps=max_steps, env_kwargs=env_kwargs)
    changes |= given(env=env, wrappers=wrappers, encoder=encoder, algorithm=algorithm)
    settings = opened._settings(trust, NEEDED_TO_PLAY, changes)
    agent = open_agent(opened, settings, best, stochastic)
    if max_steps is not None and has_time_limit(settings):
        warnings.warn(f"max_steps has no effect here: {OWN_TIME_LIMIT}.", stacklevel=2)
    if video is not None:
        seed = derive_seed(settings.seed, "evaluation")
        require_same_specs(agent.specs, settings)
        with own_generators(seed), filmed_env(settings, agent.specs, Path(video).expanduser()) as filmed:
            _play(filmed, agent, settings, 1, MOST_STEPS, stochastic, steps_at_once=1)
    return score(agent, settings, stochastic)


def score(agent: Agent, settings: Settings, stochastic: bool = False) -> Evaluation:
    """Evaluate a frozen agent in envs of its own, and leave the global generators as they were."""
    seed = derive_seed(settings.seed, "evaluation")
    with own_generators(seed):
        require_same_specs(agent.specs, settings)
    with own_generators(seed), open_batch(settings, min(settings.eval_episodes, _MOST_ROWS)) as env:
        return _play(env, agent, settings, settings.eval_episodes, step_cap(settings), stochastic)


def step_cap(settings: Settings) -> int | None:
    """Return where a frozen agent's episodes are cut, or None if the env's own time limit ends them."""
    return None if has_time_limit(settings) else settings.eval_max_steps


def playing(env: EnvBase, agent: Agent, stochastic: bool, steps_at_once: int = _STEPS_AT_ONCE) -> Collector:
    """Return a collector in which a frozen agent acts, in an env that `EnvWrapper` has wrapped."""
    collector = Collector(
        env,
        Acting(agent).as_policy(),
        frames_per_batch=env.batch_size[0] * steps_at_once,
        exploration_type=ExplorationType.RANDOM if stochastic else ExplorationType.DETERMINISTIC,
        policy_device="cpu",
    )
    collector._capture, collector._is_sealed = agent.settings.capture, True
    return collector


def _play(
    env: EnvBase,
    agent: Agent,
    settings: Settings,
    episodes: int,
    max_steps: int | None,
    stochastic: bool,
    steps_at_once: int = _STEPS_AT_ONCE,
) -> Evaluation:
    rows, info_keys = env.batch_size[0], watched_keys(settings)
    collector = playing(EnvWrapper(agent, max_steps, info_keys)(env), agent, stochastic, steps_at_once)
    collector._keep_only([*_OUTCOMES, ("next", INFO), ("next", REWARDS)])
    collector.set_seed(derive_seed(settings.seed, "evaluation"))
    # Each row plays a number of episodes that is fixed beforehand. Taking the first to end would favour short ones.
    owed = [len(range(row, episodes, rows)) for row in range(rows)]
    ended: list[list[tuple[float, int, bool, list[float]]]] = [[] for _ in range(rows)]
    totals, of_agents = [0.0] * rows, np.zeros((rows, len(agent.specs.team)))
    while any(len(played) < count for played, count in zip(ended, owed, strict=True)):
        batch = collector._next_batch()
        for row, steps in enumerate(zip(*[batch[key][..., 0].tolist() for key in _OUTCOMES], strict=True)):
            for time, (reward, done, terminated, length) in enumerate(zip(*steps, strict=True)):
                totals[row] += reward
                if agent.specs.team and len(ended[row]) < owed[row]:
                    of_agents[row] += batch["next", REWARDS][row, time].numpy(force=True)
                if done:
                    info = batch["next", INFO][row, time].tolist() if info_keys else []
                    ended[row].append((totals[row], length, length == max_steps and not terminated, info))
                    totals[row] = 0.0
    counted = [episode for played, count in zip(ended, owed, strict=True) for episode in played[:count]]
    returns, lengths, cuts, infos = zip(*counted, strict=True)
    metrics = episode_metrics(info_keys, np.array(infos), settings)
    means = {name: statistics.fmean(values) for name, values in metrics.items()}
    for member, total in zip(agent.specs.team, of_agents.sum(0).tolist(), strict=True):
        means[f"return_of_{member.name}"] = total / episodes
    return Evaluation(returns, lengths, max_steps, sum(cuts), means)
