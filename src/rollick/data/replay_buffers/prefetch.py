"""Batches that a background thread reads ahead of time."""

import functools
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from rollick.data.replay_buffers.forms import holds_tensors, mapped
from rollick.data.replay_buffers.samplers.base import Info


class Sample(NamedTuple):
    """A batch as it is handed out."""

    batch: Any
    info: Info


class Pending(NamedTuple):
    """A batch that was drawn, and may still be on its way."""

    future: Future[Sample]
    items: int
    ends_pass: bool


class PrefetchLock:
    """A buffer's lock that its prefetch thread may not take, since a holder may be waiting for that thread."""

    def __init__(self, prefetcher: "Prefetcher") -> None:
        self._prefetcher, self._lock = prefetcher, threading.RLock()

    def __enter__(self) -> None:
        if self._prefetcher.is_this_thread():
            raise RuntimeError(
                "With prefetch, transforms and collate_fn run in a background thread, and cannot use their own "
                "buffer. Call it after sample() instead, or leave out prefetch."
            )
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class Prefetcher:
    """A queue of batches. The caller draws them and writers `settle` first, so timing changes no result."""

    def __init__(self) -> None:
        self.queue: deque[Pending] = deque()
        self._executor: ThreadPoolExecutor | None = None
        self._thread = threading.local()

    def submit(self, read: Callable[[], Sample], items: int, ends_pass: bool) -> None:
        """Start to read a batch."""
        if self._executor is None:  # its thread ends when it is collected
            self._executor = ThreadPoolExecutor(1, "rollick-prefetch", setattr, (self._thread, "reads", True))
            _running().add(self)
        self.queue.append(Pending(self._executor.submit(read), items, ends_pass))

    def settle(self) -> None:
        """Wait until nothing reads the storage."""
        if self._executor is not None and not self.is_this_thread():
            self._executor.submit(int).result()  # one thread, so this runs after all others

    def is_this_thread(self) -> bool:
        """Tell whether the caller is the background thread."""
        return hasattr(self._thread, "reads")

    def state(self) -> list[dict[str, Any]]:
        """Return the waiting batches, whose items may since have been overwritten."""
        samples = [tuple(pending.future.result()) for pending in self.queue]
        return [
            {"sample": sample, "devices": _devices(sample), "items": items, "ends_pass": ends_pass}
            for sample, (_, items, ends_pass) in zip(samples, self.queue, strict=True)
        ]

    def restore(self, states: list[dict[str, Any]]) -> None:
        """Take up `state`."""
        self.queue.clear()
        for state in states:
            future: Future[Sample] = Future()
            future.set_result(Sample(*_copied_to(state["sample"], state["devices"])))
            self.queue.append(Pending(future, operator.index(state["items"]), state["ends_pass"] is True))

    def __getstate__(self) -> dict[str, Any]:
        return {"waiting": self.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Prefetcher.__init__(self)
        self.restore(state["waiting"])


@functools.cache
def _running() -> "weakref.WeakSet[Prefetcher]":
    """Return the prefetchers that have a thread. A forked child gets their batches, and starts its own threads."""
    running: weakref.WeakSet[Prefetcher] = weakref.WeakSet()

    def settle() -> None:
        for prefetcher in list(running):
            prefetcher.settle()

    def forget_threads() -> None:
        for prefetcher in running:
            prefetcher._executor = None

    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(before=settle, after_in_child=forget_threads)
    return running


def _devices(sample: Any) -> list[str | None]:
    parts: list[Any] = []
    mapped(sample, parts.append)
    return [part.device and str(part.device) for part in parts if holds_tensors(part)]


def _copied_to(sample: Any, devices: list[str | None]) -> Any:
    remaining = iter(devices)

    def move(part: Any) -> Any:
        if not holds_tensors(part):
            return part
        device = next(remaining)
        return part.clone() if device is None else part.clone().to(device)

    return mapped(sample, move)
