"""The part of a `ParallelEnv` that runs in a worker."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rollick._core.layout import Frame, nest_next, unnest_next
from rollick._core.saving.generators import generator_states, restore_generators, seed_generators
from rollick._core.seeds import derive_seed
from rollick._core.workers.pickling import serialize
from rollick._core.workers.pool import Failure, Reply
from rollick.envs._engine.stepper import converted
from rollick.envs.batched.creator import Registrations
from rollick.envs.batched.rows import Factory, Snapshot, refuse_own_statistics
from rollick.envs.batched.serial import SerialEnv


class _Rows(SerialEnv):
    def __init__(self, first_row: int, factories: list[Factory], kwargs: list[dict[str, Any]]) -> None:
        self._first_row = first_row
        super().__init__(len(factories), factories, create_env_kwargs=kwargs)


class RowsHost:
    """Some consecutive rows of the batch, as a `SerialEnv`."""

    def __init__(
        self,
        first_row: int,
        factories: list[Factory],
        kwargs: list[dict[str, Any]],
        registrations: Registrations,
    ) -> None:
        registrations.install()
        torch.set_grad_enabled(False)  # no gradient could cross to the parent
        self.env = _Rows(first_row, factories, kwargs)
        refuse_own_statistics(self.env)
        self._bind()

    def _bind(self) -> None:
        layout = self.env._specs.layout(self.env.batch_size, None, uses_numpy=True)
        self.stepper = converted(self.env._stepper(), layout)

    def describe(self, _: Frame) -> Reply:
        first = self.env._envs[0]
        title = f"{type(first).__name__}({first.extra_repr()})"
        return ([env._specs for env in self.env._envs], self.env.device, self.stepper.actions_only, title), {}

    def reset(self, request: Frame, kwargs: dict[str, Any]) -> Reply:
        return None, self.stepper.reset(_owned(request) or None, **kwargs)

    def step(self, frame: Frame) -> Reply:
        return None, unnest_next(self.stepper.step(_owned(frame)))

    def set_seed(self, _: Frame, seed: int, static_seed: bool) -> Reply:
        seed_generators(derive_seed(seed, "rows"))  # first, so that an env that seeds NumPy has the last word
        following = self.env.set_seed(seed, static_seed)
        # That seeded torch with the seed itself, as in the parent, whose policy would draw the very same numbers.
        torch.manual_seed(derive_seed(seed, "rows", "torch"))
        return following, {}

    def save(self, _: Frame) -> Reply:
        return {"env": self.env._state_dict(), **generator_states()}, {}

    def load(self, _: Frame, rows: list[Snapshot], generators: dict[str, Any] | None) -> Reply:
        """Restore the rows, and the global generators if these rows were saved by one worker."""
        is_exact = self.env._load_state(rows)
        if generators is not None:
            restore_generators(generators)
        else:  # new streams, which depend on how far the rows have come, so that no earlier draws repeat
            seed_generators(derive_seed(self.env._first_row, repr(rows)))
        self._bind()
        return is_exact, {}

    def load_rows(self, _: Frame, states: list[Any]) -> Reply:
        for env, state in zip(self.env._envs, states, strict=True):
            env.load_state_dict(state)
        return None, {}

    def last_infos(self, _: Frame, rows: list[int], keys: list[str] | None) -> Reply:
        return self.env._last_infos(rows, keys), {}

    def attribute(self, _: Frame, name: str) -> Reply:
        """Return each env's value, "method" for methods, or None if they have no such attribute."""
        if not all(hasattr(env, name) for env in self.env._envs):
            return None, {}
        values = [getattr(env, name) for env in self.env._envs]
        return "method" if all(map(callable, values)) else _sendable(lambda: values), {}

    def call(self, _: Frame, name: str, args: Any, kwargs: Any) -> Reply:
        return _sendable(lambda: [getattr(env, name)(*args, **kwargs) for env in self.env._envs]), {}

    def close(self) -> None:
        self.env.close()


def _sendable(values_of: Callable[[], list[Any]]) -> list[Any]:
    """Return the values, or any failure to get or pickle them. That is in a list, so that the workers go on."""
    try:
        serialize(values := values_of())
    except Exception as error:
        return [Failure.of(error)]
    return values


def _owned(frame: Frame) -> Frame:
    """Return a frame with its own copy of what lies in shared memory."""
    return nest_next(
        {key: value.copy() if type(value) is np.ndarray else value for key, value in frame.items()}
    )
