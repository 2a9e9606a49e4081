"""One buffer for several processes. It stays in the process that made it, and the others send it their calls."""

import contextlib
import multiprocessing
import os
import pickle
import secrets
import socket
import struct
import sys
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from multiprocessing import util
from multiprocessing.connection import Client, Connection, Listener, answer_challenge, deliver_challenge
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from rollick._core.workers.pickling import Pickler, serialize
from rollick._core.workers.pool import Failure

_addresses: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""Where each shared buffer of this process listens."""


class RemoteBuffer:
    """A shared buffer as another process sees it, with the same methods. Its attributes are copies."""

    def __init__(self, address: Any) -> None:
        self._address = address
        self._connections: dict[int, Connection] = {}  # by process, since a forked child needs its own
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return RemoteBuffer, (self._address,)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        is_method, value = self._ask(name, None)
        return vars(self).setdefault(name, partial(self._call, name)) if is_method else value

    def __len__(self) -> int:
        return self._call("__len__")

    def __getitem__(self, index: Any) -> Any:
        return self._call("__getitem__", index)

    def __setitem__(self, index: Any, data: Any) -> None:
        self._call("__setitem__", index, data)

    def __iter__(self) -> Iterator[Any]:
        ends_pass = False
        while not ends_pass:
            sample, ends_pass = self._call("_next_uncompiled")
            yield sample.batch

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._ask(name, (args, kwargs))

    def _ask(self, name: str, arguments: Any) -> Any:
        request = _dumps((name, arguments))
        with self._lock:
            # It is put back only after a whole exchange, so that an interrupted one leaves no stale answer.
            connection = self._connections.pop(os.getpid(), None)
            try:
                connection = connection or Client(self._address, authkey=_key())
                connection.send_bytes(request)
                answer = pickle.loads(connection.recv_bytes())
            except (EOFError, OSError) as error:
                raise RuntimeError(
                    "The shared buffer has gone. Keep it, and the process that made it, alive while others use it."
                ) from error
            self._connections[os.getpid()] = connection
        if isinstance(answer, Failure):
            raise answer.error("the process that holds the buffer")
        return answer


def share(buffer: Any) -> None:
    """Have ``buffer`` arrive as a `RemoteBuffer` in each process that ``multiprocessing`` gives it to."""
    # Linux offers a name that is no file, which not even a kill can leave behind.
    listener = Listener(f"\0rollick-{secrets.token_hex(16)}" if sys.platform == "linux" else None, backlog=64)
    # A forked child that kept it open would wait for ever once this process has gone.
    util.register_after_fork(listener, Listener.close)
    _addresses[buffer] = address = listener.address
    threading.Thread(target=_accept, args=(listener, weakref.ref(buffer)), daemon=True).start()
    util.Finalize(buffer, _wake, (address,))
    ForkingPickler.register(type(buffer), _reduce)
    util.register_after_fork(buffer, _become_remote)


class _TensorPickler(Pickler):
    """Sends tensors as NumPy arrays. torch's own way is slow, and sends all of the tensor that one is a part of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu:
            with contextlib.suppress(TypeError):  # a dtype that NumPy lacks
                return torch.from_numpy, (value.numpy(force=True),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    return serialize(value, _TensorPickler)


def _key() -> bytes:
    """Return the secret that a process and its children share, and that a caller must know."""
    return bytes(multiprocessing.current_process().authkey)


def _reduce(buffer: Any) -> Any:
    if buffer in _addresses:
        return RemoteBuffer, (_addresses[buffer],)
    return buffer.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _become_remote(buffer: Any) -> None:
    if (address := _addresses.pop(buffer, None)) is not None:
        vars(buffer).clear()
        buffer.__class__ = RemoteBuffer
        RemoteBuffer.__init__(buffer, address)


def _wake(address: Any) -> None:
    """Let `_accept` see that its buffer has gone."""
    with contextlib.suppress(OSError):
        Client(address).close()


def _accept(listener: Listener, buffer: weakref.ref) -> None:
    with listener:
        while buffer() is not None:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=_serve, args=(listener.accept(), buffer), daemon=True).start()


def _serve(connection: Connection, buffer: weakref.ref) -> None:
    util.register_after_fork(connection, type(connection).close)
    with (
        connection,
        contextlib.suppress(EOFError, OSError, ReferenceError, multiprocessing.AuthenticationError),
    ):
        if not _is_same_user(connection):
            return
        # Here and not in `_accept`, so that a silent caller holds up no other.
        deliver_challenge(connection, _key())
        answer_challenge(connection, _key())
        while True:
            request = connection.recv_bytes()
            connection.send_bytes(_answer(buffer(), request))


def _is_same_user(connection: Connection) -> bool:
    """Ask Linux who calls. On macOS, the socket lies in a folder that only this user can enter."""
    if sys.platform != "linux":
        return True
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as end:
        _, user, _ = struct.unpack("iII", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _answer(buffer: Any, request: bytes) -> bytes:
    if buffer is None:
        raise ReferenceError
    try:
        name, arguments = pickle.loads(request)
        value = getattr(buffer, name)
        if arguments is None:
            return _dumps((True, None) if callable(value) else (False, value))
        result = value(*arguments[0], **arguments[1])
        return _dumps(RemoteBuffer(_addresses[buffer]) if result is buffer else result)
    except Exception as error:
        return pickle.dumps(Failure.of(error))
