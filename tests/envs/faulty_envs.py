"""Envs that fail on purpose, for tests with real workers."""

import ctypes
import os
import signal
import time

import psutil

from tests.envs.toy_envs import Counter


class Faulty(Counter):
    """`Counter` that raises, dies or hangs on its ``after``-th call of ``where``.

    With ``once``, a path, only the first env to get there does so.
    """

    def __init__(self, fault=None, where="step", after=1, once=None, length=5):
        super().__init__(length)
        self.fault, self.where, self.left, self.once, self.pid = fault, where, after, once, os.getpid()
        self.maybe_fail("construction")

    def maybe_fail(self, where):
        self.left -= where == self.where
        if where != self.where or self.left or not self.fault or (self.once and os.path.exists(self.once)):
            return
        if self.once:
            open(self.once, "w").close()
        if self.fault == "raise":
            raise ZeroDivisionError("the env's own words")
        if self.fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        # A C function that keeps the interpreter's lock lets no Python thread run.
        (ctypes.PyDLL(None).sleep if self.fault == "hang in C" else time.sleep)(120)

    def _reset(self, tensordict):
        self.maybe_fail("reset")
        return super()._reset(tensordict)

    def _step(self, tensordict):
        self.maybe_fail("step")
        return super()._step(tensordict)


def workers():
    """Return the live children of this process's fork server."""
    servers = [child for child in psutil.Process().children() if "forkserver" in " ".join(child.cmdline())]
    return {worker.pid for server in servers for worker in server.children() if is_running(worker.pid)}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
