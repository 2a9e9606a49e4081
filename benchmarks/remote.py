"""Call functions in another Python process, so that rival libraries never share one.

Importing TorchRL changes its process's start method, which is why the parity tests use this too.
"""

import contextlib
import importlib
import io
import os
import pickle
import signal
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import ModuleType

import cloudpickle

ROOT = Path(__file__).parent.parent
TORCHRL_DIRECTORY = Path(sys.prefix, "torchrl")
"""Where the Makefile installs TorchRL and the tensordict that it requires."""
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class Library:
    """A package by name, whose submodules are imported as they are asked for: ``lib.envs.utils``."""

    def __init__(self, name):
        self.__name__ = name

    def __reduce__(self):
        return Library, (self.__name__,)

    def __getattr__(self, attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        module = importlib.import_module(self.__name__)
        if not hasattr(module, attribute):
            with contextlib.suppress(ModuleNotFoundError):
                importlib.import_module(f"{self.__name__}.{attribute}")
        value = getattr(module, attribute)
        return Library(value.__name__) if isinstance(value, ModuleType) else value


class RemoteError(RuntimeError):
    """The other process raised, died or ran out of time."""


class Remote:
    """A Python process with one torch thread. It starts at the first call, and again after a crash.

    ``pinned`` keeps it and all that it starts on one core. ``source`` is a directory to import from first.
    """

    def __init__(self, python=None, pinned=False, source=None):
        self.python = python or sys.executable
        self.pinned = pinned
        self.variables = ONE_THREAD | ({"PYTHONPATH": str(source)} if source else {})
        self.process = None

    def call(self, function, *args, timeout=300):
        """Return ``function(*args)`` as computed there."""
        request = cloudpickle.dumps((function, args))
        if self.process is None:
            self._start()
        self._signal(signal.SIGCONT)
        try:
            self.connection.send_bytes(request)
            if not self.connection.poll(timeout):
                raise RemoteError(f"No answer within {timeout:g} s.")
            reply = self.connection.recv_bytes()
        except BaseException as error:
            status = self.close(patience=0.1)  # a late answer would be taken for the next call's
            if isinstance(error, (EOFError, ConnectionError)):
                raise RemoteError(f"The process died with status {status}.") from None
            raise
        succeeded, result = _ResultUnpickler(io.BytesIO(reply)).load()
        if not succeeded:
            raise RemoteError(result)
        return result

    def freeze(self):
        """Stop the process and its workers until the next call, so that they take no time from a rival."""
        self._signal(signal.SIGSTOP)

    def close(self, patience=10):
        """End the process and all that it started, and return its exit status."""
        self._signal(signal.SIGCONT)
        process, self.process = self.process, None
        if process is None:
            return None
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _signal(self, number):
        if self.process is not None:
            os.killpg(self.process.pid, number)

    def _start(self):
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [self.python, "-m", "benchmarks.remote"],
                stdin=theirs.fileno(),
                cwd=ROOT,
                env={"MUJOCO_GL": "off", "RL_LOGGING_LEVEL": "WARNING", **os.environ, **self.variables},
                start_new_session=True,
            )
        if self.pinned:
            os.sched_setaffinity(self.process.pid, {max(os.sched_getaffinity(0))})


class _ResultUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.partition(".")[0] == "torchrl":
            raise RemoteError(f"The result holds a {module}.{name}. Return tensors or plain data instead.")
        return super().find_class(module, name)


def serve():
    """Answer calls on the socket that came as standard input, until the caller closes it."""
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, args = pickle.loads(request)
            reply = cloudpickle.dumps((True, function(*args)))
        except Exception:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


if __name__ == "__main__":
    serve()
