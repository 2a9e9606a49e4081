"""Hindsight experience replay (Andrychowicz et al., 2017), with the paper's "future" goals.

Once an episode has ended, copies of its steps with other goals join the buffer. So sampling and the update are as ever.
"""

import itertools
import math
import warnings
from typing import Any

import numpy as np
import torch

from rollick._core.batch import Batch
from rollick._core.keys import Key
from rollick.training.agent.policy import Agent
from rollick.training.envs.goals import ACHIEVED, DESIRED, Goals
from rollick.training.loops.acting import observation_names
from rollick.training.loops.collection import EPISODE, IS_SUCCESS
from rollick.training.settings.families import OffPolicySettings

Steps = dict[Key, np.ndarray]
"""Steps of one episode, in order."""

_LONGEST_WAIT = 1000  # steps, after which an episode that goes on is relabelled as far as it has come
_REWARD, _DONE, _TERMINATED = (("next", name) for name in ("reward", "done", "terminated"))
_OWN_KEYS = (ACHIEVED, DESIRED, ("next", ACHIEVED), ("next", DESIRED), EPISODE, IS_SUCCESS)


class Hindsight:
    """Keeps the open episodes, and relabels those that end."""

    def __init__(self, settings: OffPolicySettings, agent: Agent) -> None:
        self._copies, self._goals = settings.her_goals, Goals(settings, agent.specs)
        position = list(agent.specs.observations).index(DESIRED)
        if position in agent.preprocessing.pictures:
            self.close()
            raise ValueError(
                f"her cannot relabel {DESIRED} as a stack of pictures. Give an encoder, which gets them as they are."
            )
        self._name, self._cast = observation_names(agent)[position], agent.preprocessing.numbers.get(position)
        self._open: dict[int, tuple[int, list[Steps]]] = {}  # each episode's length and pieces
        # Of the goal's rewards: the highest after which an episode went on, and the lowest that ended one with success.
        self._goes_on_at, self._ends_at = -math.inf, math.inf

    def follow(self, batch: Batch) -> Batch | None:
        """Take from a collected batch the keys that only this reads. Return the copies that are now due, if any."""
        columns = {key: value.numpy(force=True).copy() for key, value in batch.values.items()}
        for key in _OWN_KEYS:
            del batch.values[key]
        copies = []
        for row, numbers in enumerate(columns.pop(EPISODE)):
            changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
            for start, end in itertools.pairwise([0, *changes, len(numbers)]):
                length, pieces = self._open.pop(int(numbers[start]), (0, []))
                pieces.append({key: column[row, start:end] for key, column in columns.items()})
                if pieces[-1][_DONE][-1] or length + end - start >= _LONGEST_WAIT:
                    copies.append(self._relabelled(_joined(pieces)))
                else:
                    self._open[int(numbers[start])] = int(length + end - start), pieces
        if not copies:
            return None
        steps = {key: torch.from_numpy(column)[None] for key, column in _joined(copies).items()}
        return Batch(steps, tuple(steps[_DONE].shape[:2]))

    def state_dict(self) -> dict[str, Any]:
        """Return the open episodes, and what is known of the env's endings."""
        episodes = [(number, _joined(pieces)) for number, (_, pieces) in self._open.items()]
        return {"open": episodes, "goes_on_at": self._goes_on_at, "ends_at": self._ends_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._open = {number: (len(steps[_DONE]), [steps]) for number, steps in state["open"]}
        self._goes_on_at, self._ends_at = state["goes_on_at"], state["ends_at"]

    def close(self) -> None:
        """Close the env that is asked about goals."""
        self._goals.close()

    def _relabelled(self, steps: Steps) -> Steps:
        """Return copies of each step, whose goal is what that step or a later one achieved."""
        achieved, length = steps["next", ACHIEVED], len(steps[_DONE])
        at = np.tile(np.arange(length), self._copies)
        later = at + torch.randint(2**62, at.shape).numpy() % (length - at)
        goals = self._goals.as_desired(achieved[later])
        old, new = (
            self._goals.rewards(achieved, steps["next", DESIRED]),
            self._goals.rewards(achieved[at], goals),
        )
        # What a step paid beyond its goal, such as the cost of a crash, it pays with any goal.
        others = steps[_REWARD][:, 0] - old
        differs = abs(others) > 1e-3 * np.maximum(abs(old), 1e-3)
        if length > 1 and (differs.all() or (old.any() and differs[old != 0].all())):  # no scale shows on a 0
            warnings.warn(
                "The env's rewards are not what its compute_reward gives. her takes the difference to be the same "
                "for every goal. If a wrapper scales the rewards or the goals, take it off.",
                stacklevel=1,
            )
        copies = {key: column[at] for key, column in steps.items() if key not in _OWN_KEYS}
        copies[self._name] = copies["next", self._name] = goals if self._cast is None else self._cast(goals)
        copies[_REWARD] = (others[at] + new)[:, None].astype(np.float32)
        if (endings := self._goals.endings(achieved[at], goals)) is not None:
            for_its_goal = self._goals.endings(achieved, steps["next", DESIRED])
            endings |= (steps[_TERMINATED][:, 0] > for_its_goal)[at]
        else:
            self._note_endings(steps, old)
            # A step that terminated is the last, so its copies all reach their goal, and end as it did.
            endings = copies[_TERMINATED][:, 0] | ((new > self._goes_on_at) & (new >= self._ends_at))
        copies[_TERMINATED], copies[_DONE] = endings[:, None], endings[:, None] | copies[_DONE]
        return copies

    def _note_endings(self, steps: Steps, rewards: np.ndarray) -> None:
        """Learn from real episodes how well a goal must be reached to end one, if that ends any."""
        goes_on, success = ~steps[_TERMINATED][:, 0], steps[IS_SUCCESS][-1]
        self._goes_on_at = float(rewards.max(initial=self._goes_on_at, where=goes_on))
        if goes_on[-1]:
            return
        if np.isnan(success):  # the env does not say, so only a perfect reward counts
            goal = steps["next", ACHIEVED][-1:]
            success = rewards[-1] >= self._goals.rewards(goal, self._goals.as_desired(goal))[0]
        if success:
            self._ends_at = min(self._ends_at, float(rewards[-1]))


def _joined(pieces: list[Steps]) -> Steps:
    return {key: np.concatenate([piece[key] for piece in pieces]) for key in pieces[0]}
