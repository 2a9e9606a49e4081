"""A pool of worker processes on this machine."""

import contextlib
import math
import multiprocessing
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from multiprocessing import util
from multiprocessing.process import BaseProcess
from typing import Any

from rollick._core.compat.accelerators import accelerator_is_running
from rollick._core.workers import fork_server
from rollick._core.workers.channel import Channel
from rollick._core.workers.cores import spinning_pays
from rollick._core.workers.pool import Pool, Reply, WorkerLost
from rollick._core.workers.serve import ORPHAN_SECONDS, serve

_LOOK_EVERY = 0.25
"""Seconds between looks at a silent worker. A death usually shows at once, as a closed socket."""
_IMPORT_SECONDS = 120.0
"""The time that a new worker has to import torch and the main module, before ``timeout`` starts to count."""
_CLOSING_SECONDS = 5.0
_SERVER_GONE = 255
"""The exit code that Python gives to all workers, dead or alive, if the fork server dies."""


@dataclass
class _Worker:
    process: BaseProcess
    channel: Channel
    recipe: bytes | None
    """What it is sent once it has said that it runs."""
    is_busy: bool = True


class ProcessPool(Pool):
    """Its workers end with `close`, when it is collected, at exit, and when this process is killed."""

    def __init__(
        self, names: Sequence[str], timeout: float | None, max_restarts: int, start_method: str | None = None
    ) -> None:
        super().__init__(names, timeout, max_restarts)
        self._context = worker_context(start_method)
        self._workers: dict[int, _Worker] = {}
        # Workers are no daemons, which could have no workers of their own. This runs before exit joins them.
        self._finalizer = util.Finalize(self, _stop, (self._workers,), exitpriority=10)

    def gather(self, indices: Sequence[int]) -> dict[int, Reply]:
        # Waking for each reply would take a core from the workers. The last one asked usually replies last.
        if len(indices) > 1:
            self._readable(indices[-1:], _LOOK_EVERY)
        return super().gather(indices)

    def close(self) -> None:
        self._finalizer()

    def _launch(self, index: int, recipe: bytes) -> None:
        if index in self._workers:
            _stop({index: self._workers.pop(index)}, seconds=0)
        ours, theirs = socket.socketpair()
        arguments = theirs, spinning_pays(len(self.names))
        process = self._context.Process(target=serve, args=arguments, name=f"rollick {self.names[index]}")
        # A forked worker would otherwise hold this end too, and never see it close.
        util.register_after_fork(ours, socket.socket.close)
        with theirs:
            start_process(process, self._context)
        self._workers[index] = _Worker(process, Channel(ours, self.timeout), recipe)
        self._asked_at[index] = time.monotonic() + _IMPORT_SECONDS

    def _send(self, index: int, method: str, args: tuple[Any, ...], arrays: Any) -> None:
        worker = self._workers[index]
        worker.is_busy = True
        try:  # noqa: SIM105  (contextlib.suppress would add a microsecond to every step)
            worker.channel.send((method, args), arrays)
        except (ConnectionError, TimeoutError):  # it is dead or stuck, which shows when its reply is due
            pass

    def _wait(self, indices: Collection[int], seconds: float | None) -> list[int]:
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        while True:
            ready = self._readable(indices, max(0.0, min(deadline - time.monotonic(), _LOOK_EVERY)))
            if not ready:
                self._require_alive(indices)
            starting = [index for index in ready if self._workers[index].recipe is not None]
            if starting:
                self._build(starting[0])
                if seconds is not None:  # its deadline has moved
                    return []
            elif ready or time.monotonic() >= deadline:
                return ready

    def _read(self, index: int) -> Reply:
        worker = self._workers[index]
        try:
            reply = worker.channel.receive()
        except (EOFError, ConnectionError):
            raise self._death(index) from None
        except TimeoutError:
            raise self._stuck(index) from None
        worker.is_busy = False
        return reply

    def _build(self, index: int) -> None:
        """Hear that a new worker runs, and have it build its host."""
        worker = self._workers[index]
        self._read(index)
        recipe, worker.recipe = worker.recipe, None
        self.send(index, "build", recipe, dict(os.environ))

    def _readable(self, indices: Collection[int], seconds: float) -> list[int]:
        ends = {self._workers[index].channel.socket.fileno(): index for index in indices}
        if sys.platform == "win32":  # which has no poll. Elsewhere, select fails past 1,024 open files
            return [ends[end] for end in select.select(list(ends), [], [], seconds)[0]]
        poller = select.poll()
        for end in ends:
            poller.register(end, select.POLLIN)
        return [ends[end] for end, _ in poller.poll(1000 * seconds)]

    def _require_alive(self, indices: Collection[int]) -> None:
        """Notice a death that leaves the socket open, as it does if the env has forked a process."""
        for index in indices:
            has_ended = self._workers[index].process.exitcode not in (None, _SERVER_GONE)
            if has_ended and not self._readable([index], 0):
                raise self._death(index)

    def _death(self, index: int) -> RuntimeError:
        worker = self._workers[index]
        worker.process.join(_LOOK_EVERY)
        code = worker.process.exitcode
        if worker.recipe is not None and code == 1:
            return lacks_main_guard(self.names[index])
        return WorkerLost(f"The {self.names[index]} died ({cause_of_death(code)}).", index)


def worker_context(start_method: str | None = None, preload: Sequence[str] = ("rollick.collectors",)) -> Any:
    """Return what starts workers. If this starts the fork server, that imports ``preload`` once for all of them."""
    methods = multiprocessing.get_all_start_methods()
    if start_method is not None and start_method not in methods:
        raise ValueError(f"mp_start_method is one of {methods}, not {start_method!r}.")
    start_method = start_method or _usual_start_method()
    context = multiprocessing.get_context(start_method)
    if start_method == "forkserver":
        context.set_forkserver_preload([fork_server.__name__, *preload])
    return context


def start_process(process: BaseProcess, context: Any) -> None:
    """Start a process of ``context``, and leave the program's own start method as it is.

    Python would set its default, here and in the new process, where it would pass for the program's choice.
    """
    chosen = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(context.get_start_method(), force=True)
    try:
        process.start()
    finally:
        multiprocessing.set_start_method(chosen, force=True)


def lacks_main_guard(worker: str) -> RuntimeError:
    """Return the error for a worker that has exited with 1 before it said that it runs."""
    return RuntimeError(
        f"The {worker} ended while it imported your main module, as every worker must. "
        "Put the code that starts workers in a file, under: if __name__ == '__main__':"
    )


def cause_of_death(code: int | None) -> str:
    """Return a process's exit code in words."""
    cause = f"exit code {code}" if code is None or code >= 0 else signal.Signals(-code).name
    return cause + (", which may mean that memory ran out" if cause == "SIGKILL" else "")


def _usual_start_method() -> str:
    """Return the start method that the program has set, or else a safe one."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen == "fork" and accelerator_is_running():
        return safe_start_method()  # no forked worker could use a running GPU
    return chosen or safe_start_method()


def safe_start_method() -> str:
    """A plain fork hangs if it uses the threads that torch had started. On macOS, any fork can crash."""
    return "forkserver" if sys.platform == "linux" else "spawn"


def _stop(workers: dict[int, _Worker], seconds: float = _CLOSING_SECONDS) -> None:
    """Let idle workers close their hosts, and kill the rest."""
    start = time.monotonic()
    for worker in workers.values():
        if not worker.is_busy:
            with contextlib.suppress(OSError):
                worker.channel.send(("close", ()))
        worker.channel.close()
    try:
        for worker in workers.values():
            patience = min(seconds, ORPHAN_SECONDS) if worker.is_busy else seconds
            worker.process.join(max(0.0, start + patience - time.monotonic()))
    finally:
        for worker in workers.values():
            worker.process.kill()
            worker.process.join()
            worker.process.close()
        workers.clear()
