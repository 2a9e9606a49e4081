"""The life of a worker process."""

import functools
import multiprocessing
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rollick._core.workers.channel import Channel
from rollick._core.workers.pool import STOP_SIGNALS, Failure, built_host

ORPHAN_SECONDS = 1.0
"""How long a worker that is in mid-call gets to finish, once nobody waits for its answer."""

_SPIN_SECONDS = 3e-4


def serve(end: socket.socket, spins: bool) -> None:
    """Answer calls until the parent closes the socket, or dies. With ``spins``, stay awake a moment after each."""
    channel, host = Channel(end), None
    watch = functools.lru_cache(1)(bind_to_parent())  # no system call while the switch stays as it is
    is_called_soon = _spin_wait(end) if spins else None
    try:
        channel.send("running")
        while True:
            if not (is_called_soon and is_called_soon()):
                watch(False)
            (method, args), arrays = channel.receive()
            if method == "close":
                return
            try:
                watch(True)
                if method == "build":
                    recipe, environment = args
                    os.environ.clear()  # the fork server has the variables of the time when it started
                    os.environ.update(environment)
                    host, method, args = built_host(recipe), "describe", ()
                channel.send(*getattr(host, method)(arrays, *args))
            except BaseException as error:
                channel.send(Failure.of(error))
    except (EOFError, ConnectionError):
        pass
    finally:
        watch(False)
        if host is not None:
            host.close()


def _spin_wait(end: socket.socket) -> Callable[[], bool]:
    """Return a function that looks for a message for a moment, and lets any other process run meanwhile.

    Waking a process that sleeps, and its core, takes longer than a cheap env's step.
    """
    poller = select.poll()
    poller.register(end, select.POLLIN)

    def has_message() -> bool:
        until = time.monotonic() + _SPIN_SECONDS
        while not poller.poll(0):
            if time.monotonic() > until:
                return False
            os.sched_yield()
        return True

    return has_message


def bind_to_parent() -> Callable[[bool], Any]:
    """Leave the stop signals to the parent, and end soon after it does. Return the switch of `_death_watch`."""
    for number in STOP_SIGNALS:
        # The parent may first want a checkpoint. Unlike SIG_IGN, a handler is not passed on to an env's programs.
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    return _death_watch()


def _death_watch() -> Callable[[bool], Any]:
    """Return a switch. While it is on, the parent's death ends this process even if no Python can run here."""
    if sys.platform != "linux":
        return lambda is_on: None
    import fcntl

    pipe = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())  # its closing then sends SIGIO, which is fatal
    return lambda is_on: fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC if is_on else 0)


def _end_with_parent() -> None:
    """End a worker that is too busy, or too stuck, to see its socket close."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(ORPHAN_SECONDS)
    os._exit(1)
