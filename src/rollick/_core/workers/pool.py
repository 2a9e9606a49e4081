"""What every pool of workers does, whether they are processes here or actors on a cluster.

A worker holds one object, its *host*, and answers one call at a time. A host's method takes a dict of arrays
and then its other arguments, and returns a value and a dict of arrays.
"""

import os
import pickle
import signal
import time
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from rollick._core.checks import whole_number
from rollick._core.layout import Frame
from rollick._core.saving.generators import seed_generators
from rollick._core.seeds import derive_seed, fresh_seed
from rollick._core.workers.pickling import serialize

Reply = tuple[Any, Frame]

_STOP_NAMES = (
    "SIGINT",
    "SIGTERM",
    "SIGHUP",
    "SIGQUIT",
    "SIGUSR1",
    "SIGUSR2",
    "SIGALRM",
    "SIGXCPU",
    "SIGBREAK",
)
STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]
"""A terminal or a scheduler sends these to every process of a job. Only the parent may act on them."""


class Host(Protocol):
    """The methods that a pool itself calls."""

    def describe(self, _: Frame, /) -> Reply:
        """Say what was built."""

    def set_seed(self, _: Frame, seed: int, static_seed: bool, /) -> Reply:
        """Seed the envs and the worker's global generators, and return the next unused seed."""

    def close(self) -> None:
        """Release the envs."""


class WorkerLost(RuntimeError):
    """A worker died, or did not answer in time."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


@dataclass
class Failure:
    """An exception on its way from a worker."""

    pickled: bytes | None
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        try:
            pickled = serialize(error) if isinstance(error, Exception) else None
        except Exception:
            pickled = None
        summary = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        return cls(pickled, summary, "".join(traceback.format_exception(error)))

    def error(self, worker: str) -> Exception:
        """Return the same exception, or if that cannot be rebuilt a `RuntimeError` that names its type."""
        try:
            error = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        error.add_note(f"Raised in {worker}:\n{self.trace}")
        return error


class Pool(ABC):
    """Workers with the given names, of which up to ``max_restarts`` are replaced when they die or are stuck.

    ``timeout`` is the most seconds that one call may take.
    """

    def __init__(self, names: Sequence[str], timeout: float | None, max_restarts: int) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout is a number of seconds above 0, or None, not {timeout!r}.")
        self.names = list(names)
        self.timeout = None if timeout == float("inf") else timeout
        self.max_restarts = whole_number("max_restarts", max_restarts, least=0)
        self.restarts = 0
        self.replaced: set[int] = set()
        """The workers that have been replaced. The owner takes them out once it has dealt with that."""
        self.seed = fresh_seed()
        """What the seeds of new workers are hashed from."""
        self._factories: Sequence[Callable[[], Host]] = ()
        self._asked_at: dict[int, float] = {}  # for each worker that owes a reply

    def start(self, factories: Sequence[Callable[[], Host]]) -> list[Any]:
        """Have each worker build its host, and return what the hosts ``describe``."""
        self._factories = factories
        for index in range(len(factories)):
            self._start(index, derive_seed(self.seed, "worker", index))
        descriptions = {}
        while self._asked_at:
            index = self._ready(self._asked_at)[0]
            descriptions[index] = self._reply(index)[0]
        return [descriptions[index] for index in range(len(factories))]

    def send(self, index: int, method: str, *args: Any, arrays: Any = None) -> None:
        """Call a method of a worker's host, without waiting."""
        self._asked_at[index] = time.monotonic()
        self._send(index, method, args, arrays)

    def receive(self, indices: Collection[int]) -> tuple[int, Reply | None]:
        """Return the first of these workers to reply, and its reply, or None if it had to be replaced.

        The reply's arrays are valid until that worker is next called.
        """
        try:
            index = self._ready(indices)[0]
            return index, self._reply(index)
        except WorkerLost as lost:
            self._replace(lost)
            return lost.index, None

    def gather(self, indices: Sequence[int]) -> dict[int, Reply]:
        """Wait for all of these workers, and return the replies of those that did not have to be replaced."""
        replies, waiting = {}, list(indices)
        while waiting:
            try:
                for index in self._ready(waiting):
                    replies[index] = self._reply(index)
                    waiting.remove(index)
            except WorkerLost as lost:
                self._replace(lost)
                waiting.remove(lost.index)
        return replies

    def call(self, index: int, method: str, *args: Any) -> Any:
        """Return the value of one call. If the worker is lost, its replacement is asked."""
        while True:
            self.send(index, method, *args)
            if (reply := self.receive([index])[1]) is not None:
                return reply[0]

    def set_seed(self, seed: int, static_seed: bool) -> int:
        """Seed the hosts in turn, and return the next unused seed."""
        self.seed = seed
        for index in range(len(self.names)):
            seed = self.call(index, "set_seed", seed, static_seed)
        return seed

    def share(self, arrays: Frame) -> Any:
        """Return ``arrays`` in the form that is cheapest to `send` to several workers."""
        return arrays

    @abstractmethod
    def close(self) -> None:
        """Have the hosts ``close``, and end the workers. Doing so again does nothing."""

    @abstractmethod
    def _launch(self, index: int, recipe: bytes) -> None:
        """Start a worker in place of any earlier one. It calls `built_host`, and replies with ``describe``."""

    @abstractmethod
    def _send(self, index: int, method: str, args: tuple[Any, ...], arrays: Any) -> None:
        """Pass on a call. If the worker has gone, `_read` reports that."""

    @abstractmethod
    def _wait(self, indices: Collection[int], seconds: float | None) -> list[int]:
        """Wait until some of these workers have replied or died, and return them in order, or none in time."""

    @abstractmethod
    def _read(self, index: int) -> Reply:
        """Return the reply of a worker that `_wait` has named, or raise `WorkerLost`."""

    def _stuck(self, index: int) -> RuntimeError:
        message = f"The {self.names[index]} is stuck: it gave no answer within timeout={self.timeout} s."
        return WorkerLost(message, index)

    def _start(self, index: int, seed: int) -> None:
        try:
            recipe = serialize((self._factories[index], seed))
        except Exception as error:
            raise TypeError(
                f"The env's factory, or the policy, cannot be sent to a worker: {error}. Have the factory make "
                "such things itself, rather than refer to ones that exist here."
            ) from error
        self._asked_at[index] = time.monotonic()
        self._launch(index, recipe)

    def _ready(self, indices: Collection[int]) -> list[int]:
        if self.timeout is None:
            return self._wait(indices, None)
        while True:
            oldest = min(indices, key=self._asked_at.__getitem__)
            asked_at = self._asked_at[oldest]
            left = asked_at + self.timeout - time.monotonic()
            # Once the oldest call is overdue, others' answers must not hide it.
            ready = self._wait(indices, left) if left > 0 else self._wait([oldest], 0)
            if ready:
                return ready
            # A worker that has just started has been asked anew, and so has more time.
            if left <= 0 and self._asked_at[oldest] == asked_at:
                raise self._stuck(oldest)

    def _reply(self, index: int) -> Reply:
        reply = self._read(index)
        del self._asked_at[index]
        if isinstance(reply[0], Failure):
            raise reply[0].error(self.names[index])
        return reply

    def _replace(self, lost: WorkerLost) -> None:
        """Put a new worker, with a fresh seed, in the place of a lost one, or raise if no more are allowed."""
        if self.restarts >= self.max_restarts:
            lost.add_note(
                f"To replace lost workers and go on, raise max_restarts, which is {self.max_restarts}."
            )
            raise lost
        self.restarts += 1
        warnings.warn(
            f"{lost} It is replaced ({self.restarts} of {self.max_restarts} restarts), and its open episodes "
            "end as truncated.",
            RuntimeWarning,
            stacklevel=2,
        )
        self.replaced.add(lost.index)
        seed = derive_seed(self.seed, "restart", self.restarts)
        self._start(lost.index, seed)
        if self.gather([lost.index]):  # or it was lost too, and the one after it has been seeded
            self.call(lost.index, "set_seed", seed, False)


def built_host(recipe: bytes) -> Host:
    """Build a host in a worker, which keeps to one thread so that workers do not crowd each other."""
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    factory, seed = pickle.loads(recipe)
    seed_generators(seed)  # or every worker would go on with the fork server's streams
    return factory()
