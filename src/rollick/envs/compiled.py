"""Envs written for one instance, and compiled into a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rollick._core import arrays
from rollick._core.checks import whole_number
from rollick._core.compat.python import make_annotations_readable
from rollick._core.errors import SpecError
from rollick._core.layout import Frame, Layout
from rollick._core.saving.generators import load_generator, save_generator
from rollick._core.seeds import fresh_seed, seed_chain
from rollick.data.specs import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded
from rollick.data.specs.base import Device
from rollick.envs._engine.spec_set import ending_flags
from rollick.envs._engine.stepper import Stepper
from rollick.envs.base import EnvBase
from rollick.envs.libs._spaces import action_copy

_NO_LIMIT = 2**62


class CompiledEnv(EnvBase):
    """A batch of envs that numba compiles, from plain functions that simulate one instance.

    In these functions, ``state`` is the instance's float64 vector, which they change in place, and ``random`` is
    its own ``numpy.random.Generator``.

    Args:
        reset: A function ``reset(state, random)`` that fills in a first state. It is given zeros.
        step: A function ``step(state, action, random)`` that returns the reward and whether the episode has
            terminated. An action with no dimensions arrives as a number.
        num_envs: The batch's size, or None for one env with no batch dimension.
        state_size: The length of a state.
        action_spec: The spec of one instance's action: `Categorical`, `MultiCategorical`, `Bounded` or `Unbounded`.
        observe: A function ``observe(state, observation)`` that fills in an observation. It is given zeros. By
            default the observation is the whole state.
        observation_spec: The spec of one instance's observation, with at least one dimension. It is required with
            ``observe``. The default is ``state_size`` float32 numbers.
        max_steps: The length at which an episode is truncated. By default there is no limit.
        device: Where the env's tensors go. The functions run on the CPU.
    """

    _uses_numpy = True

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[float, bool]],
        num_envs: int | None = None,
        *,
        state_size: int,
        action_spec: TensorSpec,
        observe: Callable[..., None] | None = None,
        observation_spec: TensorSpec | None = None,
        max_steps: int | None = None,
        device: Device = None,
    ) -> None:
        batch_size = () if num_envs is None else (whole_number("num_envs", num_envs),)
        state_size = whole_number("state_size", state_size)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        if not isinstance(action_spec, (Categorical, MultiCategorical, Bounded, Unbounded)):
            raise TypeError(
                f"action_spec is Categorical, MultiCategorical, Bounded or Unbounded, not {action_spec!r}."
            )
        seen = Unbounded(state_size) if observation_spec is None else observation_spec
        if isinstance(seen, Composite) or seen.dtype is None or not seen.ndim:
            raise TypeError(f"observation_spec is of one array with at least one dimension, not {seen!r}.")
        if (observe is None and seen.shape != (state_size,)) or (
            observe is not None and observation_spec is None
        ):
            raise ValueError(
                "An observation that is not the whole state needs both observe and observation_spec."
            )
        super().__init__(device=device, batch_size=batch_size)
        self.max_steps = max_steps
        self._functions = reset, step, observe
        self._states = np.zeros((self.batch_size.numel(), state_size))
        self._ages = np.zeros(len(self._states), np.int64)
        self._generators = [np.random.default_rng(0) for _ in self._states]
        self._is_seeded = False
        self.observation_spec_unbatched = Composite(observation=seen)
        self.action_spec_unbatched = action_spec
        self.done_spec = ending_flags(*batch_size)

    @property
    def state(self) -> np.ndarray:
        """A copy of every instance's state. Assign to it to move them."""
        return self._states.reshape(*self.batch_size, -1).copy()

    @state.setter
    def state(self, state: Any) -> None:
        self._states[:] = state

    def extra_repr(self) -> str:
        return f"max_steps={self.max_steps}"

    def _bind(self, layout: Layout) -> Stepper:
        from rollick._kernels.compiled_env import row_loops, stream_list, whole_state

        functions = *self._functions[:2], self._functions[2] or whole_state
        reset_rows, step_rows = row_loops(*map(_prepare_for_numba, functions))
        states, ages, streams = self._states, self._ages, stream_list(self._generators)
        rows, spec, seen = len(states), self.action_spec_unbatched, layout.observations["observation"]
        seen_shape, seen_dtype = (rows, *seen.shape[len(layout.batch_size) :]), arrays.numpy_dtype(seen.dtype)
        action_shape, action_dtype = (rows, *spec.shape), arrays.numpy_dtype(spec.dtype)
        counts = _option_counts(spec)
        cleared: Frame = dict.fromkeys(("done", "terminated", "truncated"), layout.cleared_flags["done"])
        every_row, flags = np.ones(rows, bool), np.empty((3, rows, 1), bool)
        is_batch = bool(layout.batch_size)  # the kernels have a dimension for rows even if the env has none

        def reset(request: Frame | None) -> Frame:
            if not self._is_seeded:
                self._seed(fresh_seed(), static_seed=False)
            marked = layout.rows_to_reset(request)
            observations = np.zeros(seen_shape, seen_dtype)
            reset_rows(every_row if marked is None else marked.flatten(), states, ages, streams, observations)
            return {"observation": observations if is_batch else observations[0], **layout.cleared_flags}

        def step(frame: Frame) -> Frame:
            actions = frame["action"]
            # A copy, since the user's step may change it.
            actions = (
                np.array(actions, order="C")
                if actions.dtype is action_dtype
                else action_copy("action", actions, action_dtype)
            )
            if actions.shape != action_shape:
                actions = actions.reshape(action_shape)
            observations, rewards = np.zeros(seen_shape, seen_dtype), np.empty((rows, 1), np.float32)
            limit = int(self.max_steps or _NO_LIMIT)
            endings = step_rows(actions, counts, states, ages, streams, limit, observations, rewards, flags)
            if endings < 0:
                raise SpecError(
                    f"The action is {actions}, which is out of range. Give at least 0 and less than {counts}."
                )
            if not is_batch:
                observations, rewards = observations[0], rewards[0]
            if not endings:
                return {"observation": observations, "reward": rewards, **cleared}
            own = flags.copy() if is_batch else flags[:, 0].copy()
            return {
                "observation": observations,
                "reward": rewards,
                "done": own[0],
                "terminated": own[1],
                "truncated": own[2],
            }

        return Stepper(layout, reset, step, actions_only=True)

    def _seed(self, seed: int, static_seed: bool) -> int:
        rows = len(self._generators)
        seeds = [seed] * (rows + 1) if static_seed else seed_chain(seed, rows)
        self._set_streams([np.random.PCG64(own).state for own in seeds[:-1]])
        self._is_seeded = True
        return seeds[-1]

    def _set_streams(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            load_generator("numpy", state, generator)  # in place, since the kernels hold these generators

    def _save_state(self) -> Any:
        return {
            "states": self._states.copy(),
            "ages": self._ages.copy(),
            "streams": [save_generator(generator)[1] for generator in self._generators],
            "is_seeded": self._is_seeded,
        }

    def _load_state(self, state: Any) -> bool:
        if state["states"].shape != self._states.shape:
            raise ValueError(
                f"The saved states are {state['states'].shape}, and this env's {self._states.shape}."
            )
        self._states[:], self._ages[:], self._is_seeded = state["states"], state["ages"], state["is_seeded"]
        self._set_streams(state["streams"])
        return True


_prepare_for_numba = functools.cache(make_annotations_readable)
"""Cached, so that envs with the same functions share their compiled loops."""


def _option_counts(spec: TensorSpec) -> np.ndarray:
    """Return how many options each number of an action has, or nothing if it is no choice."""
    if isinstance(spec, MultiCategorical):
        return spec.nvec.cpu().numpy().flatten()
    return np.full(spec.shape.numel(), spec.n) if isinstance(spec, Categorical) else np.empty(0, np.int64)
