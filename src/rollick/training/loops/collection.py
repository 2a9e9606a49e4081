"""The collector that acts in the training env, and the door through which its steps become the learner's batch."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rollick import collectors
from rollick._core import arrays
from rollick._core.batch import Batch, next_entries
from rollick._core.keys import Key, join
from rollick._core.seeds import derive_seed
from rollick._core.workers.processes import safe_start_method
from rollick.collectors.episodes import TRAJECTORY_IDS
from rollick.envs import EnvBase
from rollick.training.agent.policy import Agent
from rollick.training.envs import teams
from rollick.training.envs.goals import ACHIEVED, DESIRED
from rollick.training.envs.info import INFO, SUCCESS, episode_metrics, watched_keys
from rollick.training.envs.making import make_batch
from rollick.training.loops.acting import (
    LENGTH,
    RECURRENT_KEYS,
    RETURN,
    Acting,
    EnvWrapper,
    observation_keys,
    observation_names,
    private,
)
from rollick.training.settings.families import OnlineSettings

Episodes = dict[str, list[float]]
"""For each metric of whole episodes, its value in each one that has ended, earliest first."""

EPISODE, IS_SUCCESS = "episode", "is_success"
"""For hindsight, beside the goals: the number of each step's episode, and at its end the env's verdict or NaN."""
PLAYING = "playing"
"""In a team, which agents take part in each step."""

_OUTCOMES = [("next", name) for name in ("reward", "done", "terminated")]
_PLACEHOLDER, _INFO = ("next", "placeholder"), ("next", INFO)


class Collection:
    """Batches of shape ``[rows, steps_per_batch]``, which hold only what the learner reads.

    The ``num_envs`` envs are divided among any workers, so a preset means the same with every collector.

    Args:
        settings: The run's.
        agent: Whose actor acts.
        exploration: A TensorDict module that follows the actor.
        recorded: Outputs of the actor that batches hold beside the action.
        random_frames: How many frames come first with the env's own random actions.
    """

    def __init__(
        self,
        settings: OnlineSettings,
        agent: Agent,
        exploration: TensorDictModuleBase | None = None,
        recorded: Sequence[str] = (),
        random_frames: int = 0,
    ) -> None:
        self.agent, self._settings, self._info_keys = agent, settings, watched_keys(settings)
        self.acting = Acting(agent, exploration, ["action", *recorded]).to(settings.device)
        workers = 1 if settings.collector == "local" else settings.workers
        envs_each = math.ceil(settings.num_envs / workers)
        self.rows = envs_each if settings.asynchronous else envs_each * workers
        # An asynchronous worker may hand over a batch of the warm-up at any later time.
        self._random_frames = math.inf if random_frames and settings.asynchronous else random_frames

        self._observations = dict(zip(observation_names(agent), observation_keys(agent), strict=True))
        self._sources: dict[Key, Key] = {name: private(name) for name in ["action", *recorded]}
        self._sources |= {key: key for key in _OUTCOMES}
        if getattr(settings, "her", False):
            self._observations |= {ACHIEVED: ACHIEVED, DESIRED: DESIRED}
            self._sources[EPISODE] = TRAJECTORY_IDS
        for name, key in self._observations.items():
            self._sources |= {name: key, ("next", name): join("next", key)}
        for name in RECURRENT_KEYS if agent.state_size else ():
            self._sources |= {name: private(name), ("next", name): ("next", private(name))}
        self._episode_keys = {"episode_return": ("next", RETURN), "episode_length": ("next", LENGTH)}

        self.collector = _collector_for(
            settings,
            partial(_training_env, settings, envs_each, EnvWrapper(agent, info_keys=self._info_keys)),
        )(
            self.acting.as_policy(),
            frames_per_batch=self.rows * settings.steps_per_batch,
            init_random_frames=random_frames,
            policy_device="cpu" if settings.collector == "ray" else settings.device,
        )
        actions = agent.specs.actions if random_frames else ()
        of_team = [teams.PLAYING, *[("next", key) for key in teams.OUTCOMES]] if agent.specs.team else ()
        self.collector._keep_only(
            [*self._sources.values(), *self._episode_keys.values(), *actions, *of_team, _PLACEHOLDER, _INFO]
        )
        self.collector._capture = settings.capture
        self.collector._is_sealed = not settings._runs_users_modules
        self.collector.set_seed(derive_seed(settings.seed, "env"))

    def collect(self, frames: int) -> tuple[Batch, Episodes]:
        """Return the batch that follows ``frames``, made with the learner's current weights and statistics."""
        self.collector.update_policy_weights_()
        steps = self.collector._next_batch()
        values = {name: steps.values[key] for name, key in self._sources.items()}
        if _PLACEHOLDER in steps:
            shown = next_entries(steps.values, self._observations.values())
            values |= {("next", name): shown[key] for name, key in self._observations.items()}
        if frames < self._random_frames:
            values["action"] = self.agent.actions.invert([steps[key] for key in self.agent.specs.actions])
        if EPISODE in values:
            values[IS_SUCCESS] = steps[_INFO][..., self._info_keys.index(SUCCESS)]
        if self.agent.specs.team:
            values |= _outcomes_of_each_agent(steps)
        return Batch(values, steps.size), self._episodes(steps)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the envs and of exploration."""
        exploration = self.acting.exploration
        return {
            "exploration": {} if exploration is None else exploration.state_dict(),
            "collector": self.collector.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.collector.load_state_dict(state["collector"])
        if self.acting.exploration is not None:
            self.acting.exploration.load_state_dict(state["exploration"])

    def close(self) -> None:
        """Stop the envs and the workers."""
        self.collector.shutdown()

    def _episodes(self, steps: Batch) -> Episodes:
        done = steps["next", "done"].numpy(force=True)
        if not arrays.any_true(done):
            return {}
        done = done.swapaxes(0, 1)
        episodes = {
            name: steps[key].numpy(force=True).swapaxes(0, 1)[done].tolist()
            for name, key in self._episode_keys.items()
        }
        if self._info_keys:
            infos = steps[_INFO].numpy(force=True).swapaxes(0, 1)[done[..., 0]]
            episodes |= episode_metrics(self._info_keys, infos, self._settings)
        return episodes


def _outcomes_of_each_agent(steps: Batch) -> dict[Key, Tensor]:
    """An agent's episode ends when it leaves. While it is away, each step is an ending that pays nothing."""
    playing = steps[teams.PLAYING]
    terminated = steps["next", teams.TERMINATED] | ~playing
    outcomes = {
        "reward": torch.where(playing, steps["next", teams.REWARDS], 0.0),
        "terminated": terminated,
        "done": terminated | ~steps["next", teams.PLAYING] | steps["next", "done"],
    }
    return {PLAYING: playing} | {("next", name): value.unsqueeze(-1) for name, value in outcomes.items()}


def _training_env(settings: OnlineSettings, num_envs: int, wrap: EnvWrapper) -> EnvBase:
    # The transforms go outside the batch, where each runs once for all rows.
    return wrap(make_batch(settings, num_envs, min(settings.processes, num_envs)))


class _Workers(collectors.MultiCollector):
    """They never fork, so that a run does not depend on the state of the program that trains it."""

    _start_method = safe_start_method()


def _collector_for(settings: OnlineSettings, make_env: partial[EnvBase]) -> Any:
    if settings.collector == "local":
        return partial(collectors.Collector, make_env)
    options: dict[str, Any] = {"max_restarts": settings.max_restarts, "timeout": settings.timeout or None}
    if not settings.asynchronous:
        options["cat_results"] = 0
    if settings.collector == "ray":
        kind: Any = collectors.RayCollector
        options |= {"sync": not settings.asynchronous, "address": settings.ray_address or None}
    else:
        kind = partial(_Workers, sync=not settings.asynchronous)
    return partial(kind, [make_env] * settings.workers, **options)
