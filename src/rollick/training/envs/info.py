"""What an env says of an episode at its last step: the run's ``info_keys``, and ``is_success``."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.layout import Frame, Layout
from rollick._core.saving.generators import own_generators
from rollick.envs import EnvBase, StepCounter
from rollick.training.agent.specs import PRIVATE
from rollick.training.envs.atari import is_atari
from rollick.training.envs.making import open_batch
from rollick.training.envs.names import family_of, gymnasium_spec
from rollick.training.settings.common import Settings
from rollick.training.settings.messages import suggestion

INFO = f"{PRIVATE}info"
SUCCESS = "is_success"
_TRIAL_STEPS = 1000


def watched_keys(settings: Settings) -> list[str]:
    """Return the keys to look for. An env that is known to have no ``is_success`` is spared the search."""
    family = family_of(settings.env)
    is_known = family in ("native", "dm_control")
    if family == "gymnasium":
        spec = gymnasium_spec(settings.env)
        is_known = str(spec.entry_point).startswith("gymnasium.envs.") or is_atari(spec)
    is_spared = is_known and not settings.wrappers and not getattr(settings, "her", False)
    return list(dict.fromkeys([*settings.info_keys, *([] if is_spared else [SUCCESS])]))


class InfoCounter(StepCounter):
    """A step counter that also writes the values of ``keys`` at each episode's end, wherever that is cut.

    They go under `INFO`, with NaN for one that is missing. That is no observation, so no later step holds it.
    """

    def __init__(self, env: EnvBase, keys: Sequence[str], max_steps: int | None, step_count_key: str) -> None:
        super().__init__(max_steps, step_count_key=step_count_key)
        self._keys, self._infos_of = list(keys), env._last_infos
        self._nothing = np.full((env.batch_size[0], len(keys)), np.nan, np.float32)

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        after, values = super()._step_frame(frame, after, layout), self._nothing
        if arrays.any_true(after["done"]):
            rows, values = np.flatnonzero(arrays.to_numpy(after["done"])).tolist(), values.copy()
            # A rollick env has no info, and gives such values among its observations.
            shown = {key: arrays.to_numpy(after[key]) for key in self._keys if key in after}
            for row, info in zip(rows, self._infos_of(rows, self._keys), strict=True):
                given = {key: column[row] for key, column in shown.items()} | info
                values[row] = [_number(given.get(key)) for key in self._keys]
        after[INFO] = arrays.like(values, after["done"])
        return after


def episode_metrics(keys: Sequence[str], values: np.ndarray, settings: Settings) -> dict[str, list[float]]:
    """Return each key's values under its metric's name, from a row of `INFO` for each episode."""
    metrics = {}
    for key, column in zip(keys, values.T, strict=True):
        given = column[~np.isnan(column)].tolist()
        if len(given) < len(column) and (given or key in settings.info_keys):
            warnings.warn(
                f"Some episodes end with no number in info[{key!r}], and its mean leaves them out. "
                "Have the env give it on each episode's last step.",
                stacklevel=1,
            )
        if given and key in settings.info_keys:
            metrics[f"info_{key}"] = given
        if given and key == SUCCESS:
            metrics["success_rate"] = given
    return metrics


def require_info_keys(settings: Settings) -> None:
    """Play an episode at random, and raise if it ends without a number for each of ``info_keys``."""
    if not settings.info_keys:
        return
    with own_generators(0), torch.no_grad(), open_batch(settings, 1) as env:
        env.set_seed(0)
        last = env.rollout(_TRIAL_STEPS)["next"][:, -1]
        for row in last["done"].flatten().nonzero()[:1, 0].tolist():
            shown = {key: last[key][row] for key in env.observation_spec if isinstance(key, str)}
            _require_numbers(shown | env._last_infos([row], None)[0], settings)


def _require_numbers(info: Mapping[str, Any], settings: Settings) -> None:
    for key in settings.info_keys:
        if key not in info:
            advice = suggestion(key, [name for name in info if isinstance(name, str)])
            raise ValueError(
                f"info_keys: an episode of {settings.env} ended with no {key!r} in its info. {advice}"
            )
        if math.isnan(_number(info[key])):
            raise ValueError(
                f"info_keys: {settings.env} gives {key!r} as {info[key]!r}, which has no mean. Have it give one number."
            )


def _number(value: Any) -> float:
    if isinstance(value, (np.ndarray, np.generic, torch.Tensor)) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else math.nan
