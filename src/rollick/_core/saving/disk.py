"""Asking the disk for room, and for what was written to last."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_NOT_OFFERED = {errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.ENOLCK}
"""What network, FUSE and container mounts answer to a request that they do not implement."""


def require_free_space(path: str | os.PathLike[str], nbytes: int) -> None:
    """Raise unless the disk that holds ``path``, which need not exist yet, has room for ``nbytes``."""
    path = Path(path).absolute()
    free = shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free
    if nbytes > free:
        raise OSError(
            errno.ENOSPC,
            f"No space left on the disk for {path}: it needs {format_bytes(nbytes)}, and "
            f"{format_bytes(free)} is free. Free some space, or choose another folder",
        )


def format_bytes(nbytes: float) -> str:
    """Return a size for people to read, such as ``1.5 GiB``."""
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.{0 if unit == 'bytes' else 1}f} {unit}"


def reserve(file: IO[bytes], nbytes: int) -> None:
    """Make a file this long, and claim its room now. Once it is mapped, a full disk would kill the process."""
    file.truncate(nbytes)
    if hasattr(os, "posix_fallocate"):
        with _where_offered():
            os.posix_fallocate(file.fileno(), 0, nbytes)


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on the disk."""
    is_folder = path.is_dir()
    if os.name == "nt" and is_folder:  # Windows cannot open a folder
        return
    with (
        _opened(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY) as descriptor,
        _where_offered(),
    ):
        os.fsync(descriptor)


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Wait until nobody else is in this block for ``folder``. The lock is on the folder, so it leaves no file."""
    if os.name == "nt":
        yield
        return
    import fcntl

    with _opened(folder, os.O_RDONLY) as descriptor:
        with _where_offered():
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with _where_offered():  # closing would not do, if a forked child has the descriptor too
                fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _where_offered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise
