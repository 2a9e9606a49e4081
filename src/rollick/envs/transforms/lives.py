"""The loss of a life, as in Atari games."""

from typing import Any

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.keys import Key, join
from rollick._core.layout import Frame, Layout
from rollick.data.specs import Unbounded
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import carry, put, refuse_to_replace
from rollick.envs.transforms.base import Transform
from rollick.envs.transforms.counters import carried_value


class EndOfLifeTransform(Transform):
    """Adds the lives left in an Atari game, and a flag for each step that loses a life or ends the episode.

    Losing a life causes no reset. To have a loss treat it as a termination, call `register_keys`.

    Args:
        eol_key: Where the flag goes.
        lives_key: Where the number of lives goes.
        done_key: The flag that ends an episode.
        eol_attribute: The dotted path of the env's attribute or method that gives the lives. In a batch, it is read
            from each row's env.
    """

    _reads_frame = True

    def __init__(
        self,
        eol_key: Key = "end-of-life",
        lives_key: Key = "lives",
        done_key: Key = "done",
        eol_attribute: str = "unwrapped.ale.lives",
    ) -> None:
        super().__init__()
        self.eol_key, self.lives_key, self.done_key = join(eol_key), join(lives_key), join(done_key)
        self.eol_attribute = eol_attribute

    def register_keys(self, loss_or_advantage: Any) -> None:
        """Have ``loss_or_advantage``, a loss or an estimator, treat each flagged step as a termination.

        The flag is also set when an episode is truncated, so nothing is bootstrapped there either.
        """
        loss_or_advantage.set_keys(done=self.eol_key, terminated=self.eol_key)

    def _transform_specs(self, specs: SpecSet) -> None:
        if self.done_key not in specs.done:
            raise KeyError(
                f"EndOfLifeTransform reads {self.done_key!r}, but the flags are {specs.done_keys()}."
            )
        refuse_to_replace(self, specs, self.lives_key, "lives_key")
        refuse_to_replace(self, specs, self.eol_key, "eol_key")
        carry(specs, self.lives_key, Unbounded(specs.batch_size, dtype=torch.int64))
        put(specs, specs.observation, self.eol_key, specs.done[self.done_key])

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        return {
            **fresh,
            self.lives_key: self._lives(layout),
            self.eol_key: layout.cleared_flags[self.done_key],
        }

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        lives, done = self._lives(layout), after[self.done_key]
        has_lost = carried_value(self, frame, self.lives_key) > lives
        has_lost = has_lost.reshape(*has_lost.shape, *[1] * (done.ndim - has_lost.ndim))
        return {**after, self.lives_key: lives, self.eol_key: done | has_lost}

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        raise RuntimeError("EndOfLifeTransform asks the simulator, so it works only in an env. Put it there.")

    def _lives(self, layout: Layout) -> Array:
        env = self._engine.owner
        assert env is not None
        try:
            lives = env._read_attribute(self.eol_attribute)
        except AttributeError as error:
            error.add_note(
                f"EndOfLifeTransform reads {self.eol_attribute!r}. Name another with eol_attribute=."
            )
            raise
        lives = np.array(lives.cpu() if isinstance(lives, torch.Tensor) else lives, np.int64)
        if lives.size != layout.batch_size.numel():
            raise ValueError(
                f"{self.eol_attribute!r} gave {lives.size} numbers for the batch size {tuple(layout.batch_size)}. "
                "Have it give one for each row."
            )
        lives = lives.reshape(layout.batch_size)
        return lives if layout.uses_numpy else arrays.to_tensor(lives, layout.device)
