"""A buffer's state and chunks of items, to and from a folder. docs/formats.md describes the files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from rollick._core.saving.files import PathLike, damaged, is_saved, open_saved, saving
from rollick._core.saving.states import load_state, save_state
from rollick.data.replay_buffers.storages.ring import State
from rollick.data.replay_buffers.torchrl_dumps import is_torchrl_dump, read_torchrl_dump

KIND = "replay buffer"
VERSION = 1


def write_dump(folder: PathLike, state: State, chunks: Iterable[Any], nbytes: int) -> None:
    """Replace the dump in ``folder``."""
    with saving(folder, KIND, VERSION, nbytes=nbytes) as data:
        save_state(data / "state", state)
        for number, chunk in enumerate(chunks):
            save_state(_chunk_stem(data, number), chunk)


def read_dump(folder: PathLike, ndim: int) -> tuple[State, Iterator[Any]]:
    """Check the dump in ``folder``, and return its state. The chunks are read one at a time."""
    if not is_saved(folder) and is_torchrl_dump(Path(folder)):
        return read_torchrl_dump(Path(folder), ndim)
    data = open_saved(folder, KIND, VERSION)
    stems = takewhile(
        lambda stem: stem.with_suffix(".json").exists(), (_chunk_stem(data, n) for n in count())
    )
    return load_state(data / "state"), map(load_state, stems)


@contextmanager
def refusing_damage(folder: PathLike) -> Iterator[None]:
    """Name the dump in what Python, NumPy and torch raise when its entries make no sense."""
    try:
        yield
    except MemoryError:
        raise
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, StopIteration) as error:
        raise damaged(folder, f"{error!r:.300}") from error
    except ValueError as error:
        error.add_note(f"This arose while loading the buffer in {folder}.")
        raise


def _chunk_stem(data: Path, number: int) -> Path:
    return data / f"items-{number:05}"
