"""The DeepMind Control Suite."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from rollick._core import arrays
from rollick._core.arrays import FALSE, TRUE
from rollick._core.checks import whole_number
from rollick._core.errors import import_extra
from rollick._core.layout import Frame
from rollick._core.saving.generators import load_generator, save_generator
from rollick._core.seeds import derive_seed, fresh_seed
from rollick.data.specs import Bounded, Composite, TensorSpec, Unbounded
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs.base import EnvBase
from rollick.envs.libs._catalog import Catalog

__all__ = ["DMControlEnv"]


def import_suite() -> ModuleType:
    """Return ``dm_control.suite``, or say how to install it."""
    return import_extra("dm_control.suite", "dm-control")


class DMControlEnv(EnvBase):
    """A task of the DeepMind Control Suite, such as ``DMControlEnv("cheetah", "run")``.

    Each of the task's observations has a key of its own. They, the action and the reward are float64. Attributes
    that this env lacks, such as ``physics``, are looked up on the simulator. It needs the ``dm-control`` extra.

    Tassa et al. (2018), "DeepMind Control Suite".

    Args:
        env_name: The domain, such as ``"cheetah"``.
        task_name: A task of that domain, such as ``"run"``.
        frame_skip: How many times each action is applied. The rewards are summed.
        from_pixels: Whether to add a rendered picture, as ``"pixels"``.
        pixels_only: Whether that picture is the only observation.
        camera_id: The number or name of the camera that takes the picture.
        render_kwargs: More keywords for ``physics.render``, such as ``height`` and ``width``.
        device: Where the env's tensors go. The simulator runs on the CPU.
        **task_kwargs: Keywords for the task, such as ``time_limit`` and ``environment_kwargs``.
    """

    available_envs = Catalog(
        lambda: [(name, list(tasks)) for name, tasks in import_suite().TASKS_BY_DOMAIN.items()]
    )
    """Each domain, with its tasks."""
    _uses_numpy = _actions_only = True

    def __init__(
        self,
        env_name: str,
        task_name: str,
        *,
        frame_skip: int = 1,
        from_pixels: bool = False,
        pixels_only: bool = False,
        camera_id: int | str = 0,
        render_kwargs: Mapping[str, Any] | None = None,
        device: Device = None,
        **task_kwargs: Any,
    ) -> None:
        tasks = import_suite().TASKS_BY_DOMAIN
        if env_name not in tasks:
            raise ValueError(f"dm_control has no domain {env_name!r}. Choose one of {sorted(tasks)}.")
        if task_name not in tasks[env_name]:
            raise ValueError(f"{env_name} has no task {task_name!r}. Choose one of {list(tasks[env_name])}.")
        frame_skip = whole_number("frame_skip", frame_skip)
        if pixels_only and not from_pixels:
            raise ValueError("pixels_only=True leaves no observation. Add from_pixels=True.")
        if "random" in task_kwargs:
            raise TypeError("DMControlEnv takes no 'random' keyword. Call set_seed on the env.")
        super().__init__(device=device)
        self.env_name, self.task_name, self.frame_skip = env_name, task_name, frame_skip
        self._task_kwargs = task_kwargs
        self._camera: Any = {"camera_id": camera_id, **(render_kwargs or {})} if from_pixels else None
        self._env = self._load(0)
        self._latest_seed: int | None = None
        self._random_at_reset: dict[str, Any] | None = None
        self._is_over = False

        seen = {} if pixels_only else self._env.observation_spec()
        observations = {key: _spec_of(spec) for key, spec in seen.items()}
        self._observed = list(observations)
        if from_pixels:
            picture = self._picture()
            observations["pixels"] = Unbounded(picture.shape, dtype=arrays.torch_dtype(picture.dtype))
        self.observation_spec = Composite(observations)
        self.action_spec = _spec_of(self._env.action_spec())
        self.reward_spec = _spec_of(self._env.reward_spec())
        self.done_spec = ending_flags()

    def _inner_attribute(self, name: str) -> Any:
        return getattr(self._env, name)

    def extra_repr(self) -> str:
        return f"{self.env_name!r}, {self.task_name!r}"

    def _load(self, seed: int) -> Any:
        return import_suite().load(self.env_name, self.task_name, {**self._task_kwargs, "random": seed})

    def _set_seed(self, seed: int) -> None:
        self._latest_seed = seed = seed if seed < 2**32 else derive_seed(seed)  # RandomState takes 32 bits
        if self.env_name == "lqr":  # the one domain that draws its model, too
            self._env, self._is_over = self._load(seed), True
        else:
            self._env.task.random.seed(seed)

    def _reset_frame(self, request: Frame | None, **kwargs: Any) -> Frame:
        if kwargs:
            raise TypeError(f"DMControlEnv.reset takes no {list(kwargs)}. To seed it, call set_seed.")
        if self._latest_seed is None:
            self._set_seed(fresh_seed())
        self._random_at_reset = save_generator(self._env.task.random)[1]
        self._is_over = False
        return self._frame_of(self._env.reset().observation)

    def _step_frame(self, frame: Frame) -> Frame:
        if self._is_over:  # the simulator would reset, and pass that off as a step
            raise RuntimeError("This DMControlEnv's episode has ended. Call reset before step.")
        total = 0.0
        for _ in range(self.frame_skip):
            step_type, reward, discount, observation = self._env.step(frame["action"])
            total += reward
            if is_last := step_type.last():
                break
        after = self._frame_of(observation)
        after["reward"] = np.array((total,), np.float64)
        if is_last:
            self._is_over = True
            after["done"] = after["truncated" if discount > 0 else "terminated"] = TRUE
        return after

    def _frame_of(self, observation: Mapping[str, Any]) -> Frame:
        frame: Frame = {"done": FALSE, "terminated": FALSE, "truncated": FALSE}
        for key in self._observed:
            frame[key] = np.array(observation[key], ndmin=1)  # a copy, since some are views of the physics
        if self._camera is not None:
            frame["pixels"] = self._picture()
        return frame

    def _picture(self) -> np.ndarray:
        try:
            return np.array(self._env.physics.render(**self._camera), order="C")
        except Exception as error:
            error.add_note(
                "from_pixels needs OpenGL. Without a display, install EGL or OSMesa, and set MUJOCO_GL=egl "
                "or MUJOCO_GL=osmesa before Python starts."
            )
            raise

    def _save_state(self) -> Any:
        return {
            "seed": self._latest_seed,
            "random_at_reset": self._random_at_reset,
            "random": save_generator(self._env.task.random)[1],
            "physics": self._env.physics.get_state(_whole_state()),
            "step_count": self._env._step_count,
            "is_over": self._is_over,
        }

    def _load_state(self, state: Any) -> bool:
        self._latest_seed = None
        if state["seed"] is not None:
            self._set_seed(state["seed"])
        env = self._env
        if state["random_at_reset"] is not None:
            # A reset also edits the model, as when it moves a target, so it is repeated first.
            load_generator("numpy.legacy", state["random_at_reset"], env.task.random)
            env.reset()
            if state["step_count"]:
                env.physics.set_state(state["physics"], _whole_state())
                # A step starts from the positions and contacts that the one before worked out.
                import_extra("mujoco", "dm-control").mj_step1(env.physics.model.ptr, env.physics.data.ptr)
                env._step_count = state["step_count"]
        load_generator("numpy.legacy", state["random"], env.task.random)
        self._random_at_reset, self._is_over = state["random_at_reset"], state["is_over"]
        return True

    def _close(self) -> None:
        self._env.physics.free()


def _whole_state() -> int:
    return int(import_extra("mujoco", "dm-control").mjtState.mjSTATE_INTEGRATION)


def _spec_of(array: Any) -> TensorSpec:
    shape, dtype = array.shape or (1,), arrays.torch_dtype(array.dtype)
    if hasattr(array, "minimum"):
        return Bounded(array.minimum, array.maximum, shape, dtype=dtype)
    return Unbounded(shape, dtype=dtype)
