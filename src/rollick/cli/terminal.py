"""What the command shows: results on standard output; warnings and errors on standard error."""

from __future__ import annotations

import contextlib
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any, TextIO

import rollick
from rollick.training.settings.messages import printable


def say(text: str) -> None:
    """Print a result."""
    _print(text, sys.stdout)


def tell(text: str) -> None:
    """Print something that is not a result."""
    with contextlib.suppress(OSError):  # the terminal or the pipe has closed
        _print(text, sys.stderr)


def show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    """Stand in for `warnings.showwarning`, without the line of our source."""
    from rich.text import Text

    plain = Text.from_ansi(str(message)).plain  # Gymnasium colours its warnings
    tell(f"warning: {plain.removeprefix('WARN: ')}")


def error_message(error: Exception) -> str:
    """Return what went wrong and, if it went wrong in the user's own code, where."""
    text = str(error)
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename}" if error.filename else f"{error.strerror}."
    libraries = [Path(rollick.__file__).parent, *map(Path, sysconfig.get_paths().values())]
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file() and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    if theirs or not text or not isinstance(error, (ValueError, OSError, ImportError, RuntimeError)):
        where = f" (from {theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        text = f"{type(error).__name__}: {text}{where}\nAdd --traceback to see the calls that led there."
    return "\n".join([f"error: {text}", *getattr(error, "__notes__", [])])


def _print(text: str, stream: TextIO) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=stream, flush=True)
