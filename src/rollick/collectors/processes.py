"""Collection in processes on this machine."""

from collections.abc import Callable, Sequence
from typing import Any

from rollick._core.workers.pool import Pool
from rollick._core.workers.processes import ProcessPool
from rollick.collectors.base import BACKENDS
from rollick.collectors.pooled import EnvSource, PooledCollector


class _InProcesses(PooledCollector):
    _start_method: str | None = None

    def _make_pool(self, names: list[str], timeout: float | None, max_restarts: int) -> Pool:
        return ProcessPool(names, timeout, max_restarts, self._start_method)


class MultiSyncCollector(_InProcesses):
    """A collector whose worker processes each collect an equal part of every batch.

    The workers wait while you use a batch. Its shape is ``[workers, *env.batch_size, time]`` by default, with the
    workers always in the same order, so a seeded run can be repeated.

    It takes the arguments of `rollick.collectors.pooled.PooledCollector`. Workers import your main module, so make
    it under ``if __name__ == "__main__":``.
    """


class MultiAsyncCollector(_InProcesses):
    """A collector whose worker processes each collect whole batches, and go on while you use one.

    You get whichever batch is ready first, with the shape ``[*env.batch_size, time]``, so a run cannot be repeated
    exactly. A worker is at most one batch ahead, and a batch may come from the weights of a few updates ago.

    It takes the arguments of `rollick.collectors.pooled.PooledCollector`. Workers import your main module, so make
    it under ``if __name__ == "__main__":``.
    """

    _is_synchronous = False


class AsyncCollector(MultiAsyncCollector):
    """A `MultiAsyncCollector` with one worker, which collects the next batch while you use this one.

    Args:
        create_env_fn: A function that makes the env.
        policy: A TensorDict module or function, a plain module from observation to action, or None for random
            actions.
        **kwargs: The other keywords of `rollick.collectors.pooled.PooledCollector`, such as ``frames_per_batch``,
            which is required.
    """

    def __init__(
        self, create_env_fn: EnvSource, policy: Callable[..., Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__([create_env_fn], policy, **kwargs)


class MultiCollector(_InProcesses):
    """A collector with worker processes, for a program that chooses by a setting whether they are synchronous.

    Args:
        create_env_fn: A function that makes an env, or a list with one for each worker.
        policy: A TensorDict module or function, a plain module from observation to action, or None for random
            actions.
        sync: True to behave as a `MultiSyncCollector`, and False as a `MultiAsyncCollector`.
        **kwargs: The other keywords of `rollick.collectors.pooled.PooledCollector`, such as ``frames_per_batch``,
            which is required.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        sync: bool,
        **kwargs: Any,
    ) -> None:
        self._is_synchronous = sync
        super().__init__(create_env_fn, policy, **kwargs)


BACKENDS["process"] = MultiCollector
