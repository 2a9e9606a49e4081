"""The folder of a group of seeds or of a sweep. The same command continues it, and another is refused."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollick._core.saving.files import PathLike
from rollick._core.saving.generators import own_generators
from rollick.training.algorithms.base import make_agent
from rollick.training.commands import with_built_envs_preset
from rollick.training.envs.reading import read_specs
from rollick.training.runs import folder
from rollick.training.runs.config import saved_settings, saved_values, with_presets
from rollick.training.runs.groups import SETTINGS
from rollick.training.settings.common import Settings
from rollick.training.settings.fields import changeable_settings


def tried_settings(chosen: dict[str, Any]) -> Settings:
    """Return the settings that the runs share, once an agent has been built from them for the env."""
    settings = with_presets(with_built_envs_preset(chosen))
    with own_generators(settings.seed):
        make_agent(settings, read_specs(settings))
    return settings


def first_change(config: Path, settings: Settings, but: str = "") -> str:
    """Return in words a setting that decides what is learned, and differs from a saved config. Or nothing."""
    saved: Mapping[str, Any] = saved_values(config)
    if saved["algorithm"] == settings.algorithm:  # or reading the rest might import another
        saved = dataclasses.asdict(saved_settings(config, settings.algorithm))
    free = changeable_settings(type(settings)) | {but}
    for name, value in dataclasses.asdict(settings).items():
        if name not in free and saved[name] != value:
            return f"{name} = {saved[name]!r}, not {value!r}"
    return ""


def chosen_folder(out: PathLike | None, index: str, settings: Settings) -> Path:
    """Return ``out``, or else the first folder in ``runs/`` that is new or was made with these settings."""
    if out is not None:
        return Path(out).expanduser()
    name = f"{folder.default_name(settings)}-{Path(index).stem}"
    for number in itertools.count(1):
        path = Path("runs", name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError, ValueError):
            require_continuable(path, index, settings)
            break
    return path


def require_continuable(path: Path, index: str, settings: Settings) -> None:
    """Raise unless ``path`` is unused, or is marked by the file ``index`` and has these settings."""
    if not (path / index).is_file():
        folder.require_unused(path, index)
    elif (path / SETTINGS).is_file() and (change := first_change(path / SETTINGS, settings)):
        extending = index == folder.SEEDS and change.startswith("total_frames")
        advice = "Extend it with 'rollick resume'" if extending else "To continue it, give the same settings"
        raise FileExistsError(f"{path} was made with {change}. {advice}, or use another --out.")


@contextlib.contextmanager
def claimed(path: Path, index: str, follows_links: bool = False) -> Iterator[None]:
    """Make and lock the folder. If it is new, and an error comes before any run has a result, it goes again."""
    made = list(itertools.takewhile(lambda place: not place.exists(), [path, *path.absolute().parents]))
    is_new = not (path / index).exists()
    if not follows_links:
        _require_no_links(path)
    path.mkdir(parents=True, exist_ok=True)
    is_void = False
    try:
        with folder.locked(path):
            try:
                yield
            except Exception:
                is_void = is_new and not any(path.rglob(folder.CONFIG))
                raise
    finally:
        if is_void:
            for name in (SETTINGS, index, folder.LOCK):
                (path / name).unlink(missing_ok=True)
            for place in [*path.glob("*/"), *made]:
                with contextlib.suppress(OSError):  # something else has been put there since
                    place.rmdir()


def _require_no_links(path: Path) -> None:
    """A link among the folders that runs are written to may lead anywhere."""
    for place, folders, files in os.walk(path):
        for name in [*folders, *{folder.LOCK} & set(files)]:
            if (link := Path(place, name)).is_symlink():
                raise PermissionError(
                    f"{link} is a link, so going on could write outside the folder, to {os.readlink(link)}. "
                    "If that is meant, use 'rollick resume' with --trust (in Python, trust=True)."
                )
        folders[:] = [name for name in folders if name != folder.WANDB]  # which keeps links of its own
