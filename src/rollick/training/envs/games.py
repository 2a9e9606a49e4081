"""PettingZoo's games and VMAS's worlds as the trainer runs them: with exact resume, and with ``info``."""

import abc
import functools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rollick._core import arrays
from rollick._core.errors import import_extra
from rollick._core.keys import Key
from rollick._core.layout import Frame
from rollick._core.seeds import derive_seed, fresh_seed
from rollick.envs import EnvBase, MarlGroupMapType, PettingZooWrapper, VmasWrapper
from rollick.envs._engine.snapshots import are_equal, loaded_frame
from rollick.envs.libs._gym_single import LONGEST_REPLAY
from rollick.envs.libs._infos import is_numeric
from rollick.training.envs.names import require_known

_VMAS_STEPS = 100  # many scenarios never end by themselves
_APART = MarlGroupMapType.ONE_GROUP_PER_AGENT


def _descends_from(kind: type, package: str, name: str) -> bool:
    return any(base.__name__ == name and base.__module__.startswith(f"{package}.") for base in kind.__mro__)


class Game(abc.ABC):  # noqa: B024 (only for isinstance, which then needs neither package)
    """A PettingZoo env, or what ``vmas.make_env`` returns."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        bases = ("pettingzoo", "ParallelEnv"), ("pettingzoo", "AECEnv"), ("vmas", "Environment")
        return any(_descends_from(kind, *base) for base in bases)


def make_world(scenario: str, num_envs: int, /, **kwargs: Any) -> Any:
    """Return a batch of a VMAS scenario."""
    vmas = import_extra("vmas", "vmas")
    require_known(f"vmas/{scenario}", [f"vmas/{known}" for known in VmasWrapper.available_envs])
    return vmas.make_env(scenario, num_envs, **{"max_steps": _VMAS_STEPS, "seed": 0} | kwargs)


def adapt_game(game: Any) -> EnvBase:
    """Return a `Game` as one of our envs, with a group for each agent."""
    if _descends_from(type(game), "pettingzoo", "AECEnv"):
        raise ValueError(
            f"In {game} the agents take turns. Give its parallel_env(), in which they act at once."
        )
    if _descends_from(type(game), "vmas", "Environment"):
        return _World(game, group_map=_APART)
    return _Parallel(game, group_map=_APART, use_mask=True, done_on_any=False)


class _Replayable(EnvBase):
    """Neither simulator can be saved. So each full reset has a seed of its own, and what followed is played again."""

    _run_seed: int | None = None
    _full_resets = 0
    _start: int | None = None
    _latest: Frame

    def _set_seed(self, seed: int) -> None:
        self._run_seed, self._full_resets = seed, 0

    def _reset_frame(self, request: Frame | None, **kwargs: Any) -> Frame:
        marked = request.get("_reset") if request else None
        if marked is not None and not arrays.all_true(marked):
            return self._noted({"_reset": marked}, super()._reset_frame({"_reset": marked}))
        self._run_seed = fresh_seed() if self._run_seed is None else self._run_seed
        self._full_resets += 1
        return self._begin(derive_seed(self._run_seed, "reset", self._full_resets) % 2**32)

    def _begin(self, seed: int) -> Frame:
        self._start = seed
        self._played: list[Frame] | None = []
        self._latest = self._seeded_reset(seed)
        return self._latest

    def _seeded_reset(self, seed: int) -> Frame:
        super()._set_seed(seed)
        return super()._reset_frame(None)

    @functools.cached_property
    def _taken_keys(self) -> list[Key]:
        return self.action_keys  # which walks the specs

    def _step_frame(self, frame: Frame) -> Frame:
        actions = {key: frame[key] for key in self._taken_keys}
        return self._noted(actions, super()._step_frame(frame))

    def _noted(self, given: Frame, result: Frame) -> Frame:
        if self._played is not None:
            self._played.append(given)
            self._played = self._played if len(self._played) < LONGEST_REPLAY else None
        self._latest = result
        return result

    def _save_state(self) -> Any:
        state = {"seed": self._run_seed, "resets": self._full_resets, "start": self._start}
        if self._start is None or self._played is None:
            return state
        columns: dict[Any, list[np.ndarray]] = {}
        for given in self._played:
            for key, value in given.items():
                columns.setdefault(key, []).append(arrays.to_numpy(value))
        return state | {
            "is_reset": np.array(["_reset" in given for given in self._played], bool),
            "given": {key: np.stack(column) for key, column in columns.items()},
            "latest": self._numbers_shown(),
        }

    def _load_state(self, state: Any) -> bool:
        self._run_seed, self._full_resets = state["seed"], state["resets"]
        if "given" not in state:
            return state["start"] is None
        self._begin(state["start"])
        columns, layout = (
            {key: iter(column) for key, column in state["given"].items()},
            self._stepper().layout,
        )
        for is_reset in state["is_reset"]:
            keys = [key for key in columns if (key == "_reset") == is_reset]
            given = loaded_frame({key: np.asarray(next(columns[key])) for key in keys}, layout)
            if not is_reset and not self.batch_size and self._latest["done"]:
                return False  # the game has gone another way, and has ended already
            if is_reset:
                self._reset_frame(given)
            else:
                self._step_frame(given)
        return are_equal(self._numbers_shown(), state["latest"])

    def _numbers_shown(self) -> Frame:
        return {key: arrays.to_numpy(value) for key, value in self._latest.items() if arrays.dtype_of(value)}


class _Parallel(_Replayable, PettingZooWrapper):
    _shows_info = False  # no network reads it, and it may change its shape or hold the time of day

    def _seeded_reset(self, seed: int) -> Frame:
        # Only one reset, since many games draw a new generator on a reset that has no seed.
        self._infos: dict[Any, Any] = {}
        self._in_play: list[Any] = []
        return self._new_game(seed=seed)

    def _observed(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> Frame:
        # An agent that has left keeps the info of its own last step.
        self._infos |= {agent: dict(infos.get(agent) or {}) for agent in self._in_play}
        self._in_play = list(self._env.agents)
        return super()._observed(observations, infos)

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        infos = [self._infos.get(agent) or {} for agent in self._env.possible_agents]
        return [_means((item for info in infos for item in info.items()), keys) for _ in rows]


class _World(_Replayable, VmasWrapper):
    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        infos = [(key[-1], arrays.to_numpy(value)) for key, value in self._latest.items() if key[1] == "info"]
        return [_means(((name, value[row]) for name, value in infos), keys) for row in rows]


def _means(entries: Iterable[tuple[str, Any]], keys: Sequence[str] | None) -> dict[str, Any]:
    """Return the mean over the agents of each number that they report."""
    numbers: dict[str, list[float]] = {}
    for name, value in entries:
        if (keys is None or name in keys) and is_numeric(value) and np.size(value) == 1:
            numbers.setdefault(name, []).append(float(np.asarray(value).item()))
    return {name: statistics.fmean(values) for name, values in numbers.items()}
