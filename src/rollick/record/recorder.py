"""Transforms that draw an env, and that film it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.checks import whole_number
from rollick._core.layout import Frame, Layout
from rollick.data import NonTensor, Unbounded
from rollick.envs import EnvBase, Transform
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms.base import Keys
from rollick.record.loggers import Logger
from rollick.record.video import as_bytes, tiled


class VideoRecorder(Transform):
    """A transform that keeps the pictures of resets and steps, and logs them as a video on `dump`. It changes no data.

    Args:
        logger: The logger that gets the videos.
        tag: The name that they are logged under.
        in_keys: The pictures, with their colours first or last. They are bytes, or floats from 0 to 1. The default
            is ``"pixels"``.
        skip: Keeps one picture in this many. The default is 2 in an env, and 1 for stored steps.
        center_crop: If given, only a square with sides of this length is kept, from the middle.
        make_grid: Whether the pictures of a batch lie side by side, rather than follow one another. By default they
            do in an env, and not for stored steps.
        fps: The pictures a second. The default is the logger's own.
        max_frames: The most pictures to keep in memory between two dumps. Later ones are dropped. By default there
            is no limit.
        dump_on_done: Whether to dump at each step on which every row is done.
        **kwargs: More keywords for the logger's ``log_video``.
    """

    _latest: Frame = {}
    """The pictures that the env below gave last. This dict is replaced, and never changed."""

    def __init__(
        self,
        logger: Logger,
        tag: str,
        in_keys: Keys = None,
        skip: int | None = None,
        center_crop: int | None = None,
        make_grid: bool | None = None,
        *,
        fps: float | None = None,
        max_frames: int | None = None,
        dump_on_done: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(in_keys or ["pixels"])
        self.logger, self.tag, self.dump_on_done = logger, tag, dump_on_done
        self._skip = None if skip is None else whole_number("skip", skip)
        self._make_grid = make_grid
        self.center_crop = None if center_crop is None else whole_number("center_crop", center_crop)
        self.max_frames = None if max_frames is None else whole_number("max_frames", max_frames)
        self.video_kwargs = kwargs if fps is None else {**kwargs, "fps": fps}
        self.obs: list[Tensor] = []
        """The pictures since the last dump, as ``[3, height, width]`` bytes."""
        self._seen = 0
        self._dumps = 0

    @property
    def skip(self) -> int:
        """One picture in this many is kept."""
        return self._skip or (1 if self._engine.owner is None else 2)

    @property
    def make_grid(self) -> bool:
        """Whether a batch's pictures lie side by side."""
        return self._engine.owner is not None if self._make_grid is None else self._make_grid

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:  # type: ignore[override]
        """Log the pictures so far as one video, and forget them.

        Args:
            suffix: If given, the video's name is the tag, an underscore and this.
            step: The step to log it at. The default is the number of earlier dumps.
        """
        if self.obs and self.logger is not None:
            self.logger.log_video(
                name=self.tag if suffix is None else f"{self.tag}_{suffix}",
                video=torch.stack(self.obs)[None],
                step=self._dumps if step is None else step,
                **self.video_kwargs,
            )
        self.obs, self._seen = [], 0
        self._dumps += 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        memo[id(self.logger)] = self.logger  # a copy writes to the same record
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _map(self, value: Array) -> Array:
        self._seen += 1
        if self._seen % self.skip == 0 and len(self.obs) != self.max_frames:
            pictures = self._pictures_of(value)
            self.obs += [tiled(pictures)] if self.make_grid else pictures.unbind()
            self.obs = self.obs[: self.max_frames]
        return value

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        self._record(after, strict=True)
        if self.dump_on_done and all(arrays.all_true(after[group.done]) for group in layout.reset_groups):
            self.dump()
        return after

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        # After a partial reset, the rows that go on hold stand-ins for their pictures.
        self._record(layout.restore(request, fresh, self._latest), strict=False)
        return fresh

    def _record(self, frame: Frame, strict: bool) -> None:
        self._call_frame(frame, strict)
        # A Python object may be the picture of a whole batch, which has no rows to restore.
        self._latest = {
            key: frame[key]
            for key in self.in_keys
            if key in frame and arrays.dtype_of(frame[key]) is not None
        }

    def _pictures_of(self, value: Array) -> Tensor:
        """Return a copy of the shape ``[count, 3, height, width]``."""
        if arrays.dtype_of(value) is None:  # objects, of which one may stand for a whole batch
            value = np.stack(list({id(picture): picture for picture in value.flat}.values()))
        pictures = as_bytes(arrays.to_tensor(value))
        pictures = pictures[None] if pictures.ndim == 2 else pictures
        if pictures.ndim >= 3 and pictures.shape[-1] in (1, 3, 4):
            pictures = pictures.movedim(-1, -3)
        if pictures.ndim < 3 or pictures.shape[-3] not in (1, 3, 4):
            raise ValueError(
                f"VideoRecorder takes pictures with 1, 3 or 4 colours, not the shape {list(value.shape)}. "
                "Put it before any transform that stacks or flattens them."
            )
        height, width = pictures.shape[-2:]
        pictures = pictures.reshape(-1, *pictures.shape[-3:])[:, :3].expand(-1, 3, -1, -1)
        if self.center_crop is not None:
            top, left = (max(0, round((side - self.center_crop) / 2)) for side in (height, width))
            pictures = pictures[..., top : top + self.center_crop, left : left + self.center_crop]
        return pictures


class PixelRenderTransform(Transform):
    """Adds what the env's ``render`` returns to each reset and step, for an env that has no ``from_pixels``.

    When it is added to an env it renders once, to learn the picture's shape. If the env has not been reset yet, it
    resets it first.

    Args:
        out_keys: The one key where the picture goes. The default is ``"pixels"``.
        preproc: A function that is applied to each picture.
        as_non_tensor: Whether to store the picture as one Python object. By default that is done if a batched env
            renders one picture for all its rows.
        render_method: The name of the env's method that renders.
        pass_tensordict: Whether that method is given the result of the step or reset.
        **kwargs: Keywords for that method.
    """

    def __init__(
        self,
        out_keys: Keys = None,
        preproc: Callable[[Any], Any] | None = None,
        as_non_tensor: bool | None = None,
        render_method: str = "render",
        pass_tensordict: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(None, out_keys or ["pixels"])
        if len(self.out_keys) != 1:
            raise RuntimeError(f"PixelRenderTransform writes one key, not {self.out_keys}.")
        self.preproc, self.as_non_tensor = preproc, as_non_tensor
        self.render_method, self.pass_tensordict, self.kwargs = render_method, pass_tensordict, kwargs
        self._enabled = True
        self._example: np.ndarray | None = None

    @property
    def enabled(self) -> bool:
        """Whether it draws."""
        return self._enabled

    def switch(self, mode: str | bool | None = None) -> None:
        """Turn rendering on or off. While it is off, steps have no picture.

        ``mode`` is ``"on"``, ``"off"`` or a boolean. By default it switches to the other state.
        """
        if mode not in (None, True, False, "on", "off"):
            raise ValueError(f"mode is 'on', 'off', a bool or None, not {mode!r}.")
        self._enabled = not self._enabled if mode is None else mode in (True, "on")
        self.empty_cache()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise RuntimeError("PixelRenderTransform draws a live env, so it cannot be applied to stored steps.")

    @property
    def _env(self) -> EnvBase:
        assert self._engine.owner is not None
        return self._engine.owner.base_env

    def _transform_specs(self, specs: SpecSet) -> None:
        if not self._enabled:
            return
        if self._example is None:
            env = self._env
            first = env.reset() if self.pass_tensordict or not env._engine.is_started else None
            self._example = self._draw(lambda: first)
        size, example = specs.batch_size, self._example
        if self.as_non_tensor is None:
            self.as_non_tensor = bool(size) and example.ndim == 3
        specs.observation[self.out_keys[0]] = (
            NonTensor(size, example_data=example)
            if self.as_non_tensor
            else Unbounded(example.shape, specs.observation.device, arrays.dtype_of(example))
        )

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        return self._with_picture(after, layout)

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        return self._with_picture(fresh, layout)

    def _with_picture(self, frame: Frame, layout: Layout) -> Frame:
        if not self._enabled:
            return frame
        picture = self._draw(lambda: layout.tensordict_of(frame))
        if not self.as_non_tensor:
            return {**frame, self.out_keys[0]: layout.copy_in(picture)}
        objects = np.empty(layout.batch_size, object)
        objects.fill(picture.copy())
        return {**frame, self.out_keys[0]: objects}

    def _draw(self, tensordict: Callable[[], TensorDictBase | None]) -> np.ndarray:
        arguments = [tensordict()] if self.pass_tensordict else []
        picture = getattr(self._env, self.render_method)(*arguments, **self.kwargs)
        if picture is None or (isinstance(picture, list) and picture[0] is None):
            raise RuntimeError(
                f"The env's {self.render_method}() returned no picture. Make it with render_mode='rgb_array'."
            )
        picture = picture if self.preproc is None else self.preproc(picture)
        return picture.numpy(force=True) if isinstance(picture, Tensor) else np.asarray(picture)
