"""Filming an episode of a run."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollick._core import arrays
from rollick._core.layout import Frame, Layout
from rollick.envs import EnvBase, SerialEnv, Transform, TransformedEnv
from rollick.record.video import check_video_file, video_writer
from rollick.training.agent.preprocessing import is_picture, is_picture_stack
from rollick.training.agent.specs import EnvSpecs
from rollick.training.envs.making import adapt, make_simulator, open_batch
from rollick.training.envs.names import family_of
from rollick.training.settings.common import Settings

MOST_STEPS = 3000
_USUAL_RATE = 30.0

Draw = Callable[[Frame], np.ndarray]


@contextlib.contextmanager
def filmed_env(settings: Settings, specs: EnvSpecs, file: Path) -> Iterator[EnvBase]:
    """Yield a batch of one env, whose first episode is written to ``file``."""
    check_video_file(file)
    env, draw, rate = _env_and_camera(settings, specs)
    with env, video_writer(file, rate) as write:
        yield TransformedEnv(env, _Filming(lambda frame: write(draw(frame))))


class _Filming(Transform):
    """Shows each frame that the agent acts on."""

    def __init__(self, show: Callable[[Frame], None]) -> None:
        super().__init__()
        self.show = show
        self.resets = 0

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        self.resets += 1
        if self.resets == 1:
            self.show(fresh)
        return fresh

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        if self.resets == 1 and not arrays.any_true(after["done"]):
            self.show(after)
        return after


def _env_and_camera(settings: Settings, specs: EnvSpecs) -> tuple[EnvBase, Draw, float]:
    """Return a batch of one env, a function from its frame to a picture, and its steps a second."""
    for key, spec in () if specs.team else specs.observations.items():  # an agent sees only its own part
        if is_picture(spec, settings) or is_picture_stack(spec, settings):
            newest = (0,) if is_picture(spec, settings) else (0, -1)
            return open_batch(settings, 1), lambda frame: arrays.to_numpy(frame[key][newest]), _USUAL_RATE  # noqa: B023
    simulator: Any = make_simulator(settings, draws=True)
    env = adapt(simulator, settings)
    batch = env if env.batch_size else SerialEnv(1, lambda: env)
    if family_of(settings.env) == "dm_control":
        return batch, lambda _: simulator.physics.render(camera_id=0), 1 / simulator.control_timestep()
    if hasattr(simulator, "get_from_scenario"):  # VMAS
        return batch, lambda _: np.asarray(simulator.render("rgb_array")), 1 / simulator.world.dt

    def draw(_: Frame) -> np.ndarray:
        try:
            picture = np.asarray(simulator.render() if hasattr(simulator, "render") else None)
        except NotImplementedError:  # from the render() that a Gymnasium env inherits
            picture = np.asarray(None)
        if picture.ndim != 3 or picture.dtype != np.uint8:
            raise ValueError(
                f"{settings.env} draws no pictures. For a video, its render() must return a [height, width, 3] "
                "array of bytes. A factory with a render_mode parameter is given 'rgb_array'."
            )
        return picture

    return batch, draw, getattr(simulator, "metadata", {}).get("render_fps") or _USUAL_RATE
