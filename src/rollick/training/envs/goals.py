"""An env whose task is a goal, and which can say what any other goal would have paid."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rollick._core.saving.generators import own_generators
from rollick.training.agent.specs import EnvSpecs
from rollick.training.envs.making import make_env
from rollick.training.settings.common import Settings
from rollick.training.settings.messages import noting

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_TRIAL_RESETS = 10


class Goals:
    """The env's own functions of two goals, called on one pair at a time, since few are written for batches."""

    def __init__(self, settings: Settings, specs: EnvSpecs) -> None:
        with own_generators(0):
            self._env = make_env(settings)
            try:
                self._require_goals(settings.env, specs)
                self._env.set_seed(0)
                self._try_functions(settings.env)
            except BaseException:
                self.close()
                raise

    def rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Return the reward for each pair of goals."""
        return self._each("compute_reward", achieved, desired).astype(np.float32)

    def endings(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray | None:
        """Tell for each pair whether the episode terminates there, or return None if the env cannot say."""
        if not self._knows_endings:
            return None
        return self._each("compute_terminated", achieved, desired).astype(bool)

    def as_desired(self, achieved: np.ndarray) -> np.ndarray:
        """Return goals that were achieved as the steps would hold them if they were desired."""
        if any(np.any(start) for start in self._starts):
            achieved = achieved + self._starts[0] - self._starts[1]
        return achieved.astype(self._desired_dtype)

    def close(self) -> None:
        """Close the env."""
        self._env.close()

    def _require_goals(self, name: str, specs: EnvSpecs) -> None:
        lacking = [
            f"an observation {key!r} that is an array"
            for key in (ACHIEVED, DESIRED)
            if key not in specs.observations
        ]
        if not hasattr(self._env, "compute_reward"):
            lacking.append("a method compute_reward(achieved_goal, desired_goal, info)")
        if lacking:
            raise ValueError(
                f"her needs a goal env, and {name} lacks {', and '.join(lacking)}. Add that, or drop --her."
            )
        achieved, desired = specs.observations[ACHIEVED], specs.observations[DESIRED]
        if achieved.shape != desired.shape:
            raise ValueError(
                f"her puts {ACHIEVED} in the place of {DESIRED}, and in {name} they have the shapes "
                f"{list(achieved.shape)} and {list(desired.shape)}. Give both the same space."
            )
        self._shape, self._desired_dtype = tuple(desired.shape), desired.zero().numpy().dtype
        # Steps count choices from 0, wherever their space starts.
        self._starts = [np.array(spec._start) if spec._start else False for spec in (achieved, desired)]

    def _try_functions(self, name: str) -> None:
        """Call the env's functions before the run begins, and see that the reward follows the goal that is given."""
        achieved, desired = self._first_goals()
        self._knows_endings = hasattr(self._env, "compute_terminated")
        try:
            self.endings(achieved, desired)
        except NotImplementedError:  # as Gymnasium-Robotics' base class has it
            self._knows_endings = False
        is_any_unmet = False
        for _ in range(_TRIAL_RESETS):
            met = self.as_desired(achieved)
            if (self.rewards(achieved, desired) != self.rewards(achieved, met)).any():
                return
            is_any_unmet |= not np.array_equal(met, desired)
            achieved, desired = self._first_goals()
        if is_any_unmet:
            warnings.warn(
                f"At the start of an episode, compute_reward of {name} pays the same whether the goal is met or not. "
                "If it reads the env's own goal or state, her teaches nothing. Have it use only its arguments.",
                stacklevel=1,
            )

    def _first_goals(self) -> list[np.ndarray]:
        first = self._env.reset()  # the env's functions may also read what this sets
        return [first[key].numpy(force=True).reshape(-1, *self._shape) for key in (ACHIEVED, DESIRED)]

    def _each(self, name: str, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        function: Callable[..., Any] = getattr(self._env, name)
        pairs = zip(achieved + self._starts[0], desired + self._starts[1], strict=True)
        with noting(f"her called the env's {name} with one pair of goals, and an empty info."):
            return np.array([np.asarray(function(*pair, {})).item() for pair in pairs])
