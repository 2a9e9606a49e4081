"""A batch of envs, stepped one after another in this process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from rollick._core.layout import Layout
from rollick.data.specs.base import Device
from rollick.envs._engine.stepper import Stepper, converted, overrides
from rollick.envs.base import EnvBase
from rollick.envs.batched.gym_rows import gym_rows_stepper
from rollick.envs.batched.rows import (
    Factories,
    FactoryKwargs,
    factories_of,
    made_by,
    note_row,
    refuse_own_statistics,
    saved_rows,
    stacked_specs,
)
from rollick.envs.batched.stepping import serial_stepper


class SerialEnv(EnvBase):
    """A batch of envs that step one after another in this process.

    The envs must have the same specs, apart from their bounds. Reading an attribute that the batch lacks gives a
    list with each env's value, and calling such a method calls each env's.

    Args:
        num_workers: The number of envs, which is the size of the new first dimension.
        create_env_fn: A function that makes an env, or a list with one for each.
        create_env_kwargs: Keywords for that function, or a list with a dict for each env.
        device: Where the batch's tensors go. The default is the envs' own device.
        use_buffers: Accepted for TorchRL's sake, and ignored.
        serial_for_single: Accepted for TorchRL's sake, and ignored.
        auto_wrap_envs: Accepted so that this can stand in for a `ParallelEnv`, and ignored.
        mp_start_method: Accepted so that this can stand in for a `ParallelEnv`, and ignored.
        shared_memory: Accepted for TorchRL's sake, and ignored.
        pin_memory: Accepted for TorchRL's sake, and ignored.
        non_blocking: Accepted for TorchRL's sake, and ignored.
        num_threads: Accepted for TorchRL's sake, and ignored.
        num_sub_threads: Accepted for TorchRL's sake, and ignored.

    Example:
        >>> from rollick.envs import GymEnv, SerialEnv
        >>> env = SerialEnv(4, lambda: GymEnv("CartPole-v1"))
        >>> env.rollout(100, break_when_any_done=False)["observation"].shape
        torch.Size([4, 100, 4])
    """

    _first_row = 0
    """The number that errors give to the first env, where this is part of a larger batch."""

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factories,
        *,
        create_env_kwargs: FactoryKwargs = None,
        device: Device = None,
        use_buffers: bool | None = None,
        serial_for_single: bool = False,
        auto_wrap_envs: bool = True,
        mp_start_method: str | None = None,
        shared_memory: bool = True,
        pin_memory: bool = False,
        non_blocking: bool = False,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
    ) -> None:
        envs: list[EnvBase] = []
        try:
            for factory, kwargs in factories_of(num_workers, create_env_fn, create_env_kwargs):
                try:
                    envs.append(made_by(factory, kwargs))
                except Exception as error:
                    note_row(error, self._first_row + len(envs))
                    raise
                if num_workers > 1:
                    refuse_own_statistics(envs[-1])
            if len({id(getattr(env, "base_env", env)) for env in envs}) < len(envs):
                raise ValueError(
                    "create_env_fn returned the same env twice. Have it make a new one each time."
                )
            specs = stacked_specs([env._specs for env in envs])
        except BaseException:
            for env in envs:
                env.close()
            raise
        super().__init__(batch_size=specs.batch_size, device=envs[0].device if device is None else device)
        self.num_workers = len(envs)
        self._envs: Any = nn.ModuleList(envs)
        self._uses_numpy = all(env._uses_numpy for env in envs)
        self._set_specs(specs.map(lambda spec: spec.to(self.device)))
        self.register_load_state_dict_pre_hook(_take_parallel_state_dict)

    def _inner_attribute(self, name: str) -> Any:
        values = [getattr(env, name) for env in self._envs]
        if all(callable(value) for value in values):
            return lambda *args, **kwargs: [method(*args, **kwargs) for method in values]
        return values

    def extra_repr(self) -> str:
        return f"{self.num_workers} × {type(self._envs[0]).__name__}({self._envs[0].extra_repr()})"

    @property
    def _may_step(self) -> bool:
        return self._engine.is_started

    def _bind(self, layout: Layout) -> Stepper:
        if stepper := gym_rows_stepper(self._envs, layout, self._first_row):
            return stepper
        rows = [
            converted(env._stepper(), env._specs.layout(env.batch_size, self.device, layout.uses_numpy))
            for env in self._envs
        ]
        return serial_stepper(rows, layout, self._first_row)

    def _read_attribute(self, path: str) -> Any:
        return [env._read_attribute(path) for env in self._envs]

    def _seed(self, seed: int, static_seed: bool) -> int:
        following = seed
        for env in self._envs:
            following = env.set_seed(following, static_seed)
        torch.manual_seed(seed)  # as it would be with the envs in other processes
        return following

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [self._envs[row]._last_infos([0], keys)[0] for row in rows]

    def _save_state(self) -> Any:
        return [env._state_dict() for env in self._envs]

    def _load_state(self, state: Any) -> bool:
        rows, is_whole = saved_rows(state, self.num_workers)
        exact = [env._load_state_dict(snapshot) for env, snapshot in zip(self._envs, rows, strict=True)]
        return all(exact) and is_whole

    def _close(self) -> None:
        for env in self._envs:
            env.close()


def _take_parallel_state_dict(env: SerialEnv, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Spell out a `ParallelEnv`'s ``state_dict``, which has a list of its envs' own, in a `SerialEnv`'s keys."""
    if not overrides(env, nn.Module, "set_extra_state"):
        for row, own in enumerate(state_dict.pop(f"{prefix}_extra_state", ())):
            state_dict.update({f"{prefix}_envs.{row}.{name}": value for name, value in own.items()})
