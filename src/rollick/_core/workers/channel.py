"""One end of a connection between two processes: a socket for messages, and shared memory for their arrays."""

import errno
import math
import mmap
import os
import pickle
import socket
import tempfile
from typing import Any

import numpy as np

from rollick._core.keys import Key
from rollick._core.layout import Frame
from rollick._core.saving.disk import format_bytes, reserve
from rollick._core.workers.pickling import serialize

Outline = tuple[tuple[Key, tuple[int, ...], np.dtype], ...]
"""The key, shape and dtype of each array in shared memory. It is sent once, and from then on only its number."""
Memory = mmap.mmap | bytes

_CAN_SHARE = hasattr(socket, "send_fds")  # on Windows, arrays travel in the message
_SHARED_FOLDER = "/dev/shm" if os.path.isdir("/dev/shm") else None
_ALIGNMENT = 64
_MOST_OUTLINES = 64
_LENGTH_BYTES = 8
_FIRST_READ = 448  # enough for a step's message, and small enough for Python's quick allocator


class Channel:
    """The two ends take turns. Arrays that `receive` returns are valid until this end next sends.

    The memory is a file with no name, handed over as a descriptor, so that no kill can leave it behind.
    A send or a receive that makes no headway for ``timeout`` seconds raises `TimeoutError`.
    """

    def __init__(self, end: socket.socket, timeout: float | None = None) -> None:
        end.settimeout(timeout)
        self.socket = end
        self._outgoing: Memory = b""
        self._incoming: Memory = b""
        self._sent: dict[Outline, tuple[int, list[np.ndarray]]] = {}
        self._received: dict[int, Frame] = {}

    def send(self, message: Any, arrays: Frame | None = None) -> None:
        """Send plain data, and a dict whose NumPy arrays of numbers need not go through the socket."""
        shared, described, others = [], [], {}
        for key, value in arrays.items() if arrays else ():
            if type(value) is np.ndarray and not value.dtype.hasobject and _CAN_SHARE:
                shared.append(value)
                described.append((key, value.shape, value.dtype))
            else:
                others[key] = value
        outline = tuple(described)
        known, descriptor = self._sent.get(outline), None
        try:
            if known is None:
                descriptor = self._make_room(outline)
            number, views = known or self._sent[outline]
            for view, value in zip(views, shared, strict=True):
                view[...] = value
            body = _pickled((message, others, number, None if known else outline))
            length = len(body).to_bytes(_LENGTH_BYTES)
            if descriptor is not None:
                # Unlike multiprocessing's send_handle, this never waits for the other end to answer.
                length = length[socket.send_fds(self.socket, [length], [descriptor]) :]
            self.socket.sendall(length + body)
        except BaseException:
            self._sent.clear()  # the other end may not have heard of this outline or memory
            self._outgoing = b""
            raise
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def receive(self) -> tuple[Any, Frame]:
        """Wait for a message and its arrays. Raise `EOFError` or `OSError` if the other end has gone."""
        # The ends take turns, so a read never runs into the next message.
        data, extras = self.socket.recvmsg(_FIRST_READ, 32)[:2] if _CAN_SHARE else (b"", [])
        for _, _, packed in extras:
            descriptor = int(np.frombuffer(packed, np.intc)[0])
            self._incoming = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        if len(data) < _LENGTH_BYTES:
            data = self._filled(data, _LENGTH_BYTES)
        length, body = int.from_bytes(data[:_LENGTH_BYTES]), data[_LENGTH_BYTES:]
        message, others, number, outline = pickle.loads(
            body if len(body) == length else self._filled(body, length)
        )
        if outline is not None:
            keys = [key for key, _, _ in outline]
            self._received[number] = dict(zip(keys, _views(self._incoming, outline), strict=True))
        return message, {**self._received[number], **others}

    def close(self) -> None:
        """Close the socket and let go of the memory."""
        self.socket.close()
        self._sent, self._received, self._outgoing, self._incoming = {}, {}, b"", b""

    def _make_room(self, outline: Outline) -> int | None:
        """Lay out a new outline's arrays. If that takes a larger memory, return its descriptor."""
        descriptor = None
        if (size := _offsets(outline)[-1]) > len(self._outgoing):
            descriptor = _shared_file(size)
            self._outgoing = mmap.mmap(descriptor, size)
        if descriptor is not None or len(self._sent) == _MOST_OUTLINES:
            self._sent.clear()
        self._sent[outline] = len(self._sent), _views(self._outgoing, outline)
        return descriptor

    def _filled(self, start: bytes, length: int) -> bytes:
        """Return ``start`` and as many more bytes from the socket as make up ``length``."""
        parts, missing = [start], length - len(start)
        while missing:
            if not (part := self.socket.recv(min(missing, 2**20))):
                raise EOFError
            parts.append(part)
            missing -= len(part)
        return b"".join(parts)


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError):  # a lambda or a local class
        return serialize(value)


def _offsets(outline: Outline) -> list[int]:
    """Return where each array starts, and then where the last ends."""
    offsets = [0]
    for _, shape, dtype in outline:
        offsets.append(offsets[-1] + math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT)
    return offsets


def _views(memory: Memory, outline: Outline) -> list[np.ndarray]:
    return [
        np.ndarray(shape, dtype, memory, offset) if math.prod(shape) else np.empty(shape, dtype)
        for (_, shape, dtype), offset in zip(outline, _offsets(outline), strict=False)
    ]


def _shared_file(size: int) -> int:
    try:
        with tempfile.TemporaryFile(dir=_SHARED_FOLDER) as file:
            reserve(file, size)
            return os.dup(file.fileno())
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        raise RuntimeError(
            f"{_SHARED_FOLDER or tempfile.gettempdir()} is full, and a worker needs {format_bytes(size)} of it. "
            "Enlarge it (in Docker, with --shm-size), or use fewer workers or smaller batches."
        ) from error
