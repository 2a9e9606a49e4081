"""Jobs on this machine. Each gets a new process from the fork server, so none sees what another has left."""

import contextlib
import os
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from rollick._core.compat.python import freeze_heap
from rollick._core.workers.processes import (
    cause_of_death,
    lacks_main_guard,
    safe_start_method,
    start_process,
    worker_context,
)
from rollick._core.workers.serve import bind_to_parent
from rollick.training.experiments.jobs import SECONDS_BETWEEN_NEWS, Job, carry_out
from rollick.training.experiments.news import News, Outcome

_EXIT_SECONDS = 5.0
# Each run would import the last two for itself, for its first kernel and its summary, at over half a second.
_PRELOADED = (__name__, "numba.np.arraymath", "scipy.special")


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    has_spoken: bool = False
    is_stopping: bool = False


class LocalRunner:
    """See `Runner`."""

    slots = 1

    def __init__(self) -> None:
        self._context = worker_context(safe_start_method(), _PRELOADED)  # a run may use several threads
        self._workers: dict[str, _Worker] = {}

    def start(self, job: Job) -> None:
        ours, theirs = self._context.Pipe()
        arguments = (theirs, job.pickled(), job.path, dict(os.environ))
        process = self._context.Process(target=_work, args=arguments, name=f"rollick {job.name}")
        with theirs:
            start_process(process, self._context)
        self._workers[job.name] = _Worker(process, ours)

    def news(self, stop: bool) -> list[tuple[str, News]]:
        for worker in self._workers.values():
            if stop and not worker.is_stopping:
                worker.is_stopping = True
                with contextlib.suppress(OSError):  # it has ended already
                    worker.pipe.send("stop")
        wait([worker.pipe for worker in self._workers.values()], SECONDS_BETWEEN_NEWS)
        letters = []
        for name, worker in list(self._workers.items()):
            # If an env has forked, the pipe outlives the worker.
            if (not worker.process.is_alive() or worker.pipe.poll()) and (
                news := _read(name, worker)
            ) is not None:
                letters.append((name, news))
                if isinstance(news, Outcome):
                    _end(self._workers.pop(name), _EXIT_SECONDS)
        return letters

    def close(self) -> None:
        while self._workers:
            _end(self._workers.popitem()[1], 0)


def _read(name: str, worker: _Worker) -> News | None:
    with contextlib.suppress(EOFError, ConnectionError):
        if worker.pipe.poll():
            worker.has_spoken, news = True, worker.pipe.recv()
            return news
    worker.process.join(_EXIT_SECONDS)
    if not worker.has_spoken and worker.process.exitcode == 1 and not worker.is_stopping:
        raise lacks_main_guard(f"process of {name}")
    return Outcome(f"Its process died ({cause_of_death(worker.process.exitcode)}).")


def _end(worker: _Worker, patience: float) -> None:
    worker.process.join(patience)
    worker.process.kill()
    worker.process.join()
    worker.process.close()
    worker.pipe.close()


def _work(pipe: Connection, pickled_job: bytes, path: Path, environment: dict[str, str]) -> None:
    freeze_heap()  # scanning torch's objects for garbage would copy every page that the fork server shares
    end_at_once_with_parent = bind_to_parent()
    end_at_once_with_parent(True)
    os.environ.clear()  # the fork server has the variables of the time when it started
    os.environ.update(environment)
    turn = threading.RLock()  # a warning may come from another thread

    def tell(news: News | None) -> bool:
        with turn:
            pipe.send(news)
            return pipe.poll()

    tell(None)  # that it runs
    tell(carry_out(pickled_job, path, tell))
