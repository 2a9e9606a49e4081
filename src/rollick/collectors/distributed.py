"""Collection on a Ray cluster."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rollick._core.workers.pool import Pool
from rollick._core.workers.ray import RayPool
from rollick.collectors.base import BACKENDS
from rollick.collectors.pooled import EnvSource, PooledCollector
from rollick.collectors.weights import on_device

__all__ = ["RayCollector"]


class RayCollector(PooledCollector):
    """A collector whose workers are Ray actors, on this machine or on a cluster. It needs the ``ray`` extra.

    It behaves as a `MultiSyncCollector`, or with ``sync=False`` as a `MultiAsyncCollector`. If this process has
    started Ray already, it uses that one and leaves it running.

    Args:
        create_env_fn: A function that makes an env, or a list with one for each worker.
        policy: A TensorDict module or function, a plain module from observation to action, or None for random
            actions.
        sync: Whether all workers contribute to each batch. If not, each collects whole batches at its own pace.
        address: The ``host:port`` of the cluster's head. The default is the variable ``RAY_ADDRESS``. With neither,
            or with ``"local"``, Ray is started on this machine and `shutdown` stops it.
        ray_init_config: More keywords for ``ray.init``.
        remote_configs: Ray's options for each actor, such as ``{"num_cpus": 2}``, or a list with a dict for each.
            The default is one CPU. A worker with no ``num_gpus`` collects on the CPU, wherever the policy is here.
        num_collectors: How many workers there are, if ``create_env_fn`` is not a list.
        timeout: The most seconds that connecting, starting a worker or collecting a batch may take.
        **kwargs: The other keywords of `rollick.collectors.pooled.PooledCollector`, such as ``frames_per_batch``,
            which is required, and ``max_restarts``.
    """

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        sync: bool = True,
        address: str | None = None,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_configs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        num_collectors: int | None = None,
        timeout: float | None = 600.0,
        **kwargs: Any,
    ) -> None:
        self._is_synchronous = sync
        self._init = {**(ray_init_config or {}), **({"address": address} if address else {})}
        self._remote_configs = remote_configs or {}
        if num_collectors is not None:
            kwargs["num_workers"] = num_collectors
        super().__init__(create_env_fn, policy, timeout=timeout, **kwargs)

    def _make_pool(self, names: list[str], timeout: float | None, max_restarts: int) -> Pool:
        return RayPool(names, timeout, max_restarts, self._resources(), self._init)

    def _resources(self) -> Sequence[Mapping[str, Any]]:
        given = self._remote_configs
        resources = [given] * self.num_workers if isinstance(given, Mapping) else given
        if len(resources) != self.num_workers:
            raise ValueError(
                f"remote_configs has {len(resources)} entries for {self.num_workers} workers. "
                "Give one, or one for each."
            )
        return resources

    def _placed(self, worker: int, options: dict[str, Any]) -> dict[str, Any]:
        return options if self._resources()[worker].get("num_gpus") else on_cpu(options)


BACKENDS["ray"] = RayCollector


def on_cpu(options: dict[str, Any]) -> dict[str, Any]:
    """Return a `Collector`'s keywords for a worker with no GPU, which could not even unpickle a CUDA tensor."""
    asked = {
        name: options[name] for name in ("device", "policy_device", "env_device") if options[name] is not None
    }
    if others := sorted({str(device) for device in asked.values() if torch.device(device).type != "cpu"}):
        warnings.warn(
            f"Ray's workers ask for no GPU, so they collect on the CPU, and not on {', '.join(others)}. "
            "In Python, remote_configs={'num_gpus': 1} gives each a GPU.",
            stacklevel=2,
        )
    return {
        **options,
        **dict.fromkeys(asked, "cpu"),
        "policy": on_device(options["policy"], torch.device("cpu")),
    }
