"""Transforms that take several steps of the env below for one of their own."""

from dataclasses import replace
from typing import Any

import torch

from rollick._core.checks import whole_number
from rollick._core.layout import Frame
from rollick.envs._engine.acting import RandomActions
from rollick.envs._engine.episodes import Episodes, carry
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs._engine.stepper import Stepper
from rollick.envs.transforms.base import RandomTransform, Transform
from rollick.envs.transforms.counters import InitTracker

_MOST_TRIES = 100


class FrameSkipTransform(Transform):
    """Applies each action several times, or until the episode ends, and sums the rewards.

    It needs a single env. For a batch, put it in the function that makes each row.

    Args:
        frame_skip: How many times each action is applied.
    """

    def __init__(self, frame_skip: int = 1) -> None:
        super().__init__()
        self.frame_skip = whole_number("frame_skip", frame_skip)

    def _transform_specs(self, specs: SpecSet) -> None:
        _require_one_row(self, specs)

    def _wrap(self, below: Stepper) -> Stepper:
        ended, rewards = Episodes(below).ended, below.layout.rewards

        def step(frame: Frame) -> Frame:
            after = below.step(frame)
            for _ in range(self.frame_skip - 1):
                if ended(after):
                    break
                frame = {**frame, **{key: value for key, value in after.items() if key not in rewards}}
                later = below.step(frame)
                after = {**later, **{key: after[key] + later[key] for key in rewards}}
            return after

        return replace(below, step=step)


class NoopResetEnv(RandomTransform):
    """Starts each episode with some random actions, so that the policy meets varied first states.

    Despite the name, which is TorchRL's, the actions are random and not no-ops. It needs a single env. For a batch,
    put it in the function that makes each row.

    Args:
        noops: How many actions to take.
        random: Whether to draw that number anew for each episode, from 0 to ``noops - 1``.
    """

    def __init__(self, noops: int = 30, random: bool = True) -> None:
        super().__init__()
        self.noops, self.random = whole_number("noops", noops), random

    def _transform_specs(self, specs: SpecSet) -> None:
        _require_one_row(self, specs)

    def _wrap(self, below: Stepper) -> Stepper:
        episodes, specs = Episodes(below), self._engine.below
        assert specs is not None and self.parent is not None
        marks = [
            key
            for earlier in self.parent.transform
            if isinstance(earlier, InitTracker)
            for key in earlier._flags
        ]

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            for _ in range(_MOST_TRIES):
                frame = first = below.reset(request, **kwargs)
                count = (
                    int(torch.randint(self.noops, (), generator=self._generator))
                    if self.random
                    else self.noops
                )
                act = RandomActions(specs, below.layout, self._generator, count)
                for _ in range(count):
                    frame = act(frame)
                    after = below.step(frame)
                    frame = carry(frame, after, episodes.left_behind(frame, after))
                    if episodes.ended(frame):
                        break
                else:
                    return {**frame, **{key: first[key] for key in marks if key in first}}  # it starts here
            raise RuntimeError(
                f"{_MOST_TRIES} episodes in a row ended within {self.noops} steps. Lower noops."
            )

        return replace(below, reset=reset)


def _require_one_row(transform: Transform, specs: SpecSet) -> None:
    if specs.batch_size.numel() > 1:
        name = type(transform).__name__
        raise ValueError(
            f"{name} must stop where an episode ends, which the rows of a batch do at different times. "
            f"Put it inside each: SerialEnv(n, lambda: TransformedEnv(make_env(), {name}(...)))."
        )
