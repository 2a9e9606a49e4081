"""A pool whose workers are Ray's actors."""

import contextlib
import math
import os
import signal
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.layout import Frame
from rollick._core.workers.cores import usable_cores
from rollick._core.workers.pool import STOP_SIGNALS, Failure, Pool, Reply, WorkerLost, built_host

_CLOSING_SECONDS = 5.0
_LEAST_WAIT = 1.0
"""The seconds that Ray may need to notice a reply that has long been there."""
_pools_on_our_ray: set[int] = set()
"""The open pools that use a Ray which one of them started or joined. The last to close ends that."""


class _Actor:
    def build(self, recipe: bytes) -> Reply:
        try:
            self.host = built_host(recipe)
        except Exception as error:
            return Failure.of(error), {}
        return self.call("describe", (), None)

    def call(self, method: str, args: Sequence[Any], arrays: Frame | None) -> Reply:
        try:
            return getattr(self.host, method)(arrays or {}, *args)
        except Exception as error:
            return Failure.of(error), {}

    def close(self) -> None:
        self.host.close()


class RayPool(Pool):
    """``resources`` has each actor's options, and ``init`` the keywords of ``ray.init``, if Ray is not running."""

    def __init__(
        self,
        names: Sequence[str],
        timeout: float | None,
        max_restarts: int,
        resources: Sequence[Mapping[str, Any]],
        init: Mapping[str, Any],
    ) -> None:
        super().__init__(names, timeout, max_restarts)
        self._ray = ray = import_extra("ray", "ray")
        self._resources = [{"num_cpus": 1, **options} for options in resources]
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, Any] = {}
        self._starting: set[int] = set()
        if not ray.is_initialized():
            self._connect(dict(init))
        elif not _pools_on_our_ray:
            return
        _pools_on_our_ray.add(id(self))

    def share(self, arrays: Frame) -> Any:
        return self._ray.put(arrays)

    def close(self) -> None:
        ray, actors, self._actors = self._ray, self._actors, {}
        if actors and ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):
                closing = [
                    actor.close.remote() for index, actor in actors.items() if index not in self._calls
                ]
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
            for actor in actors.values():
                ray.kill(actor)
        self._calls.clear()
        if id(self) in _pools_on_our_ray:
            _pools_on_our_ray.remove(id(self))
            if not _pools_on_our_ray:
                ray.shutdown()

    def _launch(self, index: int, recipe: bytes) -> None:
        if index in self._actors:
            self._ray.kill(self._actors.pop(index))
        self._actors[index] = actor = self._ray.remote(_Actor).options(**self._resources[index]).remote()
        self._calls[index] = actor.build.remote(recipe)
        self._starting.add(index)

    def _send(self, index: int, method: str, args: tuple[Any, ...], arrays: Any) -> None:
        self._calls[index] = self._actors[index].call.remote(method, args, arrays)

    def _wait(self, indices: Collection[int], seconds: float | None) -> list[int]:
        calls = {self._calls[index]: index for index in indices}
        ready, _ = self._ray.wait(list(calls), timeout=_LEAST_WAIT if seconds == 0 else seconds)
        return [calls[call] for call in ready]

    def _read(self, index: int) -> Reply:
        ray = self._ray
        try:
            reply = ray.get(self._calls.pop(index), timeout=self.timeout)
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise WorkerLost(f"The {self.names[index]} was lost ({type(error).__name__}).", index) from error
        self._starting.discard(index)
        return reply

    def _connect(self, init: dict[str, Any]) -> None:
        # Inside a Ray job, the variable is set.
        address = init.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local"
        if address != "local":
            _require_listener(address, self.timeout)
            self._ray.init(address, **init)
            return
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        cpus = max(usable_cores(), math.ceil(sum(options["num_cpus"] for options in self._resources)))
        with _stop_signals_blocked():
            self._ray.init(address, **{"include_dashboard": False, "num_cpus": cpus, **init})

    def _stuck(self, index: int) -> RuntimeError:
        if index not in self._starting:
            return super()._stuck(index)
        return RuntimeError(
            f"The {self.names[index]} did not start within timeout={self.timeout} s. It asks for "
            f"{self._resources[index]}, and the cluster has {self._ray.available_resources()} free. Add nodes, "
            "ask for less in remote_configs, or allow more time."
        )


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Processes started in the block never see these signals. This one sees them when the block ends."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _require_listener(address: str, timeout: float | None) -> None:
    """Fail now if nothing listens at ``address``, since Ray would try again for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not port.isdigit():  # such as "auto", which Ray looks up
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout).close()
    except OSError as error:
        raise ConnectionError(
            f"No Ray cluster answers at {address} ({error}). Check the address that 'ray start --head' printed."
        ) from error
