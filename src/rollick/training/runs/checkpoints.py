"""A run's checkpoints: one folder each, named by its frames, of which the latest two are kept."""

from __future__ import annotations

import contextlib
import itertools
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollick._core.saving.files import is_saved, open_saved, remove_saved, saving
from rollick._core.saving.states import load_state, save_state, state_bytes

if TYPE_CHECKING:
    from rollick.data import ReplayBuffer

_KIND, VERSION = "checkpoint", 2
_KEPT = 2


def save_checkpoint(folder: Path, frames: int, state: dict[str, Any], buffer: ReplayBuffer | None) -> None:
    """Add a checkpoint. Older ones go only once it is whole, so a kill or a full disk loses none."""
    target = folder / f"{frames:012d}"
    needed = state_bytes(state) + (0 if buffer is None else buffer.dump_bytes())
    _remove_all_but_latest(folder)
    try:
        with saving(target, _KIND, VERSION, nbytes=needed) as data:
            save_state(data / "state", {"version": VERSION, **state})
            if buffer is not None:
                buffer.dumps(data / "buffer")
    except OSError:
        with contextlib.suppress(OSError):
            target.rmdir()
        raise
    _remove_all_but_latest(folder)


def open_checkpoint(
    folder: Path, buffer: ReplayBuffer | None, resuming: bool = True
) -> dict[str, Any] | None:
    """Return the state in the newest sound checkpoint, and fill ``buffer`` from it if it holds one.

    Return None if none was ever completed, and raise if there are only damaged ones. If ``resuming``, newer
    ones that cannot be used are renamed, to make way.
    """
    refused: dict[Path, Exception] = {}
    for path in reversed(_completed(folder)):
        try:
            data = open_saved(path, _KIND, VERSION)
            state = load_state(data / "state")
            if (
                not isinstance(state, dict)
                or not {"frames", "settings", "trainer", "has_buffer"} <= state.keys()
            ):
                raise ValueError(f"{data} does not hold a run's state.")
            if buffer is not None and state["has_buffer"]:
                buffer.loads(data / "buffer")
        except (ValueError, FileNotFoundError) as error:
            refused[path] = error
            continue
        for newer, reason in refused.items():
            # Set aside, not deleted: it may be sound, and written by a later release.
            kept = f"keeping {newer.name} as {_set_aside(newer).name}" if resuming else f"not {newer.name}"
            warnings.warn(f"Using the earlier checkpoint {path.name}, and {kept}. {reason}", stacklevel=2)
        return state
    if refused:
        raise ValueError(f"No checkpoint in {folder} can be used. " + " ".join(map(str, refused.values())))
    return None


def _set_aside(path: Path) -> Path:
    names = (f"refused-{path.name}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return path.rename(next(free for name in names if not (free := path.with_name(name)).exists()))


def _numbered(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("*/") if re.fullmatch("[0-9]{12,19}", path.name)]
    return sorted(paths, key=lambda path: int(path.name))


def _completed(folder: Path) -> list[Path]:
    return [path for path in _numbered(folder) if is_saved(path)]


def _remove_all_but_latest(folder: Path) -> None:
    kept = _completed(folder)[-_KEPT:]
    for path in _numbered(folder):
        if path not in kept:
            remove_saved(path, _KIND)
