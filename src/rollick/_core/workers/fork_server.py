"""What Python's fork server does before it imports torch. Importing this anywhere else changes nothing."""

import atexit
import contextlib
import os
import signal
import sys
from multiprocessing import forkserver

from rollick._core.workers.pool import STOP_SIGNALS


def _prepare() -> None:
    """Keep the server, which reports each worker's exit, alive for as long as it has clients, and then clean up."""
    # It ignores Ctrl-C by itself.
    usual = {
        number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS if number != signal.SIGINT
    }
    atexit.register(_remove_socket)

    def undo() -> None:  # the server may also fork processes that are not ours
        atexit.unregister(_remove_socket)
        while usual:
            signal.signal(*usual.popitem())

    os.register_at_fork(after_in_child=undo)


def _remove_socket() -> None:
    """Remove the server's socket and its temporary folder, which a parent that was killed leaves behind."""
    address = forkserver._forkserver._forkserver_address  # type: ignore[attr-defined]
    with contextlib.suppress(OSError, ValueError, TypeError):
        os.unlink(address)
        os.rmdir(os.path.dirname(address))


if any("from multiprocessing.forkserver import main" in word for word in sys.orig_argv):
    _prepare()
