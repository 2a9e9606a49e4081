"""A batch of envs, stepped at once in worker processes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.checks import whole_number
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout, unnest_next
from rollick._core.workers.pool import Failure
from rollick._core.workers.processes import ProcessPool
from rollick.data.specs.base import Device
from rollick.envs._engine.stepper import EpisodesLost, Stepper
from rollick.envs.base import EnvBase
from rollick.envs.batched.creator import Registrations, picklable
from rollick.envs.batched.rows import (
    Factories,
    FactoryKwargs,
    factories_of,
    join_rows,
    rows_to_reset,
    saved_rows,
    spread_rows,
    stacked_specs,
)
from rollick.envs.batched.worker import RowsHost


class ParallelEnv(EnvBase):
    """A batch of envs that step at the same time in worker processes. It gives the same steps as a `SerialEnv`.

    Reading an attribute that the batch lacks gives a list with each env's value, and calling such a method calls
    each env's. If an env raises while it steps or resets, the batch closes and the exception is raised here.

    Workers import your main module, so make it under ``if __name__ == "__main__":``.

    Args:
        num_workers: The number of envs, which is the size of the new first dimension.
        create_env_fn: A function that makes an env, or a list with one for each. It runs only in the workers.
        create_env_kwargs: Keywords for that function, or a list with a dict for each env.
        device: Where the batch's tensors go. The default is the envs' own device.
        mp_start_method: How to start the workers. The default is what the program gave to
            ``multiprocessing.set_start_method``, or else ``"forkserver"`` on Linux and ``"spawn"`` elsewhere.
        auto_wrap_envs: Whether to wrap lambdas and closures in `EnvCreator`, rather than refuse them.
        processes: How many worker processes the envs are divided among. The default is one for each env.
        timeout: The most seconds that a worker may take to build its envs, or to answer a call. After that it
            counts as stuck. By default there is no limit.
        max_restarts: How many dead or stuck workers to replace, before that is an error.
        use_buffers: Accepted for TorchRL's sake, and ignored.
        serial_for_single: Accepted for TorchRL's sake, and ignored.
        shared_memory: Accepted for TorchRL's sake, and ignored.
        pin_memory: Accepted for TorchRL's sake, and ignored.
        non_blocking: Accepted for TorchRL's sake, and ignored.
        num_threads: Accepted for TorchRL's sake, and ignored.
        num_sub_threads: Accepted for TorchRL's sake, and ignored. Each worker has one torch thread.

    Example:
        >>> from rollick.envs import GymEnv, ParallelEnv
        >>> if __name__ == "__main__":
        ...     with ParallelEnv(4, lambda: GymEnv("Pendulum-v1"), processes=2) as env:
        ...         print(env.rollout(10)["observation"].shape)
        torch.Size([4, 10, 3])
    """

    _uses_numpy = True

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Factories,
        *,
        create_env_kwargs: FactoryKwargs = None,
        device: Device = None,
        mp_start_method: str | None = None,
        auto_wrap_envs: bool = True,
        processes: int | None = None,
        timeout: float | None = None,
        max_restarts: int = 0,
        use_buffers: bool | None = None,
        serial_for_single: bool = False,
        shared_memory: bool = True,
        pin_memory: bool = False,
        non_blocking: bool = False,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
    ) -> None:
        factories, kwargs = zip(*factories_of(num_workers, create_env_fn, create_env_kwargs), strict=True)
        num_workers = len(factories)
        processes = None if processes is None else whole_number("processes", processes)
        super().__init__()
        self.num_workers = num_workers
        self.create_env_fn = picklable(list(factories), auto_wrap_envs)
        self.create_env_kwargs = list(kwargs)
        parts = np.array_split(range(num_workers), min(processes or num_workers, num_workers))
        self._rows = [slice(int(part[0]), int(part[-1]) + 1) for part in parts]
        self._worker_of = [worker for worker, part in enumerate(parts) for _ in part]
        names = [
            f"worker of env {part[0]}" if len(part) == 1 else f"worker of envs {part[0]} to {part[-1]}"
            for part in parts
        ]
        self._pool = ProcessPool(names, timeout, max_restarts, mp_start_method)
        self._results: dict[int, Frame] = {}  # the other workers' steps, kept while lost rows are reset
        self._lost = np.zeros(num_workers, bool)  # rows whose worker was replaced, until they are reset
        registrations = Registrations()
        hosts = [
            partial(
                RowsHost, rows.start, self.create_env_fn[rows], self.create_env_kwargs[rows], registrations
            )
            for rows in self._rows
        ]
        with self._closing_on_error():
            rows, devices, actions_only, titles = zip(*self._pool.start(hosts), strict=True)
            specs = stacked_specs([row for some in rows for row in some])
        self._title, self._actions_only = titles[0], all(actions_only)
        self._engine.device = devices[0] if device is None else torch.device(device)
        self._set_specs(specs.map(lambda spec: spec.to(self.device)))
        self.register_load_state_dict_pre_hook(_take_serial_state_dict)

    def _inner_attribute(self, name: str) -> Any:
        found: list[Any] = (
            self._ask_all("attribute", name) if "_title" in vars(self) and not self.is_closed else [None]
        )
        if any(values is None for values in found):
            return super()._inner_attribute(name)
        return partial(self._call_each, name) if "method" in found else self._listed(found)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A ParallelEnv has running workers, so it cannot be copied. Pass on a function that makes one."
        )

    def get_extra_state(self) -> list[Any]:
        """Return a list with each env's ``state_dict``, which torch puts in the batch's own."""
        return self._call_each("state_dict")

    def set_extra_state(self, state: list[Any]) -> None:
        """Give each env its entry of ``state``, which is what `get_extra_state` returned."""
        for worker, rows in enumerate(self._rows):
            self._ask(worker, "load_rows", state[rows])

    def extra_repr(self) -> str:
        return f"{self.num_workers} × {self._title}, processes={len(self._rows)}"

    @property
    def _may_step(self) -> bool:
        return self._engine.is_started

    def _bind(self, layout: Layout) -> Stepper:
        workers, pool, parts, lost = range(len(self._rows)), self._pool, self._rows, self._lost
        actions_only, count = self._actions_only, self.num_workers

        def exchange(due: Sequence[int], method: str, frame: Frame, *args: Any) -> dict[int, Frame]:
            """Give each worker its rows of ``frame``, and return the results of those that were not lost."""
            try:
                for worker in due:
                    rows = parts[worker]
                    pool.send(
                        worker, method, *args, arrays={key: value[rows] for key, value in frame.items()}
                    )
                return {worker: result for worker, (_, result) in pool.gather(due).items()}
            except BaseException:
                self.close()
                raise

        def step(frame: Frame) -> Frame:
            results = self._results
            if not self._has_lost_rows():
                inputs = {key: frame[key] for key in layout.actions} if actions_only else unnest_next(frame)
                results.update(
                    exchange([worker for worker in workers if worker not in results], "step", inputs)
                )
            if self._has_lost_rows():
                results.update({worker: _copy(result) for worker, result in results.items()})
                raise EpisodesLost(lost.copy())
            return join_rows([results.pop(worker) for worker in workers], _concatenated)

        def reset(request: Frame | None, **kwargs: Any) -> Frame:
            chosen = rows_to_reset(request, layout)
            asked = sorted({self._worker_of[row] for row in chosen})
            fresh: dict[int, Frame] = {}
            while due := [worker for worker in asked if worker not in fresh]:
                fresh.update(exchange(due, "reset", request or {}, kwargs))
            if self._has_lost_rows():
                lost[chosen] = False
            for worker in asked:
                self._results.pop(worker, None)
            rows = [row for worker in asked for row in range(count)[parts[worker]]]
            return spread_rows(join_rows([fresh[worker] for worker in asked], _concatenated), rows, count)

        return Stepper(layout, reset, step, actions_only)

    def _has_lost_rows(self) -> bool:
        """Mark the rows of any worker that the pool has replaced, and tell whether any row is marked."""
        while self._pool.replaced:
            self._lost[self._rows[self._pool.replaced.pop()]] = True
        return arrays.any_true(self._lost)

    def _ask(self, worker: int, method: str, *args: Any) -> Any:
        with self._closing_on_error():
            return self._pool.call(worker, method, *args)

    def _ask_all(self, method: str, *args: Any) -> list[Any]:
        self._refuse_if_closed()
        return [self._ask(worker, method, *args) for worker in range(len(self._rows))]

    def _call_each(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._listed(self._ask_all("call", name, args, kwargs))

    def _listed(self, answers: list[list[Any]]) -> list[Any]:
        for worker, values in zip(self._pool.names, answers, strict=True):
            if isinstance(values[0], Failure):
                raise values[0].error(worker)
        return [value for values in answers for value in values]

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # the workers are in mid-step, so nothing more could be trusted
            self.close()
            raise

    def _read_attribute(self, path: str) -> Any:
        return self._call_each("_read_attribute", path)

    def _seed(self, seed: int, static_seed: bool) -> int:
        with self._closing_on_error():
            return self._pool.set_seed(seed, static_seed)

    def _last_infos(self, rows: Sequence[int], keys: Sequence[str] | None) -> list[dict[str, Any]]:
        return [
            info
            for worker, own in itertools.groupby(rows, self._worker_of.__getitem__)
            for info in self._ask(worker, "last_infos", [row - self._rows[worker].start for row in own], keys)
        ]

    def _save_state(self) -> Any:
        return {"workers": self._ask_all("save"), "is_whole": not self._has_lost_rows()}

    def _load_state(self, state: Any) -> bool:
        rows, is_whole = saved_rows(state, self.num_workers)
        saved = [] if isinstance(state, list) else state["workers"]
        # A worker's global generators carry over only to a worker with the same rows.
        generators = saved if len(saved) == len(self._rows) else [None] * len(self._rows)
        exact = [
            self._ask(worker, "load", rows[own], generators[worker]) for worker, own in enumerate(self._rows)
        ]
        return all(exact) and is_whole

    def _close(self) -> None:
        self._results.clear()
        self._pool.close()


def _take_serial_state_dict(env: ParallelEnv, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Sort the entries of a `SerialEnv`'s ``state_dict`` into a list of its envs' own, as this class has them."""
    if f"{prefix}_extra_state" not in state_dict:
        starts = [f"{prefix}_envs.{row}." for row in range(env.num_workers)]
        state_dict[f"{prefix}_extra_state"] = [
            {
                name.removeprefix(start): state_dict.pop(name)
                for name in list(state_dict)
                if name.startswith(start)
            }
            for start in starts
        ]


def _copy(frame: Frame) -> Frame:
    return {key: arrays.to_numpy(value) for key, value in frame.items()}


def _concatenated(_: Key, parts: list[Array]) -> Array:
    return arrays.concatenate(parts, 0)
