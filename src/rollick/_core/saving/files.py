"""Files and folders that are replaced whole or not at all, and checked when they are opened.

A saved folder holds ``manifest.json`` and the one data folder that it names. A new save fills a second data
folder and then swaps the manifest, so the only step that matters is one rename, on every platform.

Only what we made is ever deleted. Two notes beside the manifest say what that is, even after a kill: an empty
file marks a data folder that is being filled, and a copy of a replaced manifest lists the files that may go.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollick._core.saving.disk import exclusive, flush, format_bytes, require_free_space

PathLike = str | os.PathLike[str]
MANIFEST = "manifest.json"
_REPLACED = ".replaced-manifest.json"
_UNFINISHED = ".unfinished-"
_DATA_FOLDER = re.compile(r"rollick-data-([0-9]{1,18})")
_LARGEST_MANIFEST = 2**26  # room for half a million files
_NO_MANIFEST = (ValueError, KeyError, TypeError, AttributeError, RecursionError)
"""What reading any other JSON, or any other file, as a manifest can raise."""


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, with the same suffix. It replaces ``path`` if the block ends well."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{path.name}")  # fixed, so the next write clears what a kill left
    try:
        temporary.unlink(missing_ok=True)
        yield temporary
        flush(temporary)
        os.replace(temporary, path)
        flush(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Replace a file with UTF-8 text, whole or not at all."""
    with atomic_file(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def saving(folder: PathLike, kind: str, version: int, *, nbytes: int = 0) -> Iterator[Path]:
    """Yield an empty folder to fill. It replaces the save in ``folder`` if the block ends well.

    Other files in ``folder`` are left alone. ``nbytes`` is checked against the free space first.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder):
        _check_replaceable(folder, kind)
        _remove_unused(folder)
        require_free_space(folder, nbytes)
        data = folder / f"rollick-data-{max(_data_numbers(folder), default=0) + 1}"
        try:
            (folder / f"{_UNFINISHED}{data.name}").touch(exist_ok=False)
            data.mkdir()
            yield data
            files = {path.relative_to(data).as_posix(): _seal(path) for path in _own_files(data)}
            if _entry(folder / MANIFEST, "folder") is not None:
                with open(folder / _REPLACED, "xb") as copy:
                    copy.write((folder / MANIFEST).read_bytes())
            flush(folder)
            manifest = {"format": f"rollick {kind}", "version": version, "folder": data.name, "files": files}
            write_text(folder / MANIFEST, json.dumps(manifest, indent=1))
        finally:
            _remove_unused(folder)


def remove_saved(folder: PathLike, kind: str | None = None) -> None:
    """Remove the save in ``folder``, or what a kill left of one, and then the folder if that empties it.

    Anything else stays: other files, a link, a save that is not of this ``kind``, and one whose manifest is damaged.
    """
    folder = Path(folder)
    if folder.is_symlink() or not folder.is_dir():
        return
    _remove_unused(folder)
    found = str(_entry(folder / MANIFEST, "format"))
    if found == f"rollick {kind}" or (kind is None and found.startswith("rollick ")):
        os.replace(folder / MANIFEST, folder / _REPLACED)  # so that half a removal is not taken for damage
        _remove_unused(folder)
    with suppress(OSError):
        folder.rmdir()


def is_saved(folder: PathLike) -> bool:
    """Tell whether a save into ``folder`` was ever completed."""
    return (Path(folder) / MANIFEST).is_file()


def open_saved(folder: PathLike, kind: str, version: int) -> Path:
    """Check every file of the save in ``folder``, and return the folder that holds them.

    ``version`` is the newest that the caller can read.
    """
    path = Path(folder) / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no saved {kind}: {path} is missing.")
    try:
        manifest = _read(path)
        found_format, found_version = manifest["format"], manifest["version"]
        readable = found_format == f"rollick {kind}" and found_version <= version
        if readable:
            data = path.with_name(manifest["folder"])
            files = {file: (sums["bytes"], sums["sha256"]) for file, sums in _listed(path, manifest).items()}
    except _NO_MANIFEST as error:
        raise damaged(path, f"it is not a manifest ({error!r:.200})") from error
    if found_format != f"rollick {kind}":
        raise ValueError(f"{path} describes a {found_format}, not a rollick {kind}.")
    if not readable:
        raise ValueError(
            f"{path} has format version {found_version}, which is newer than the {version} that this release "
            "reads. Upgrade rollick to open it."
        )
    for file, (size, digest) in files.items():
        if not _is_within(file, path.parent):
            raise damaged(path, f"it names {file}, which is outside its folder")
        if not os.path.isfile(file):
            raise damaged(file, "the file is missing")
        if file.stat().st_size != size:
            raise damaged(file, f"it has {file.stat().st_size} bytes, and had {size} when it was saved")
        if checksum(file) != digest:
            raise damaged(file, "its checksum has changed since it was saved")
    return data


def damaged(path: PathLike, reason: str) -> ValueError:
    """Return the error for a file that cannot be trusted."""
    return ValueError(f"{path} is damaged: {reason}. Use another copy, or an earlier save.")


def checksum(path: PathLike) -> str:
    """Return the SHA-256 of a file, as ``sha256sum`` prints it."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(path: Path) -> dict[str, Any]:
    flush(path)
    flush(path.parent)
    return {"bytes": path.stat().st_size, "sha256": checksum(path)}


def _own_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif is_saved(path):  # a save within a save: its manifest vouches for its files when it is opened
            yield path / MANIFEST
        else:
            yield from _own_files(path)


def _read(manifest: Path) -> Any:
    if not manifest.is_file() or manifest.stat().st_size > _LARGEST_MANIFEST:  # a pipe would block for ever
        raise ValueError(f"it is no file of at most {format_bytes(_LARGEST_MANIFEST)}")
    return json.loads(manifest.read_bytes())


def _entry(manifest: Path, name: str) -> Any:
    try:
        return _read(manifest)[name]
    except _NO_MANIFEST:
        return None


def _listed(path: Path, manifest: Any) -> dict[Path, Any]:
    """Return the files that the manifest at ``path`` lists, all of which are below a data folder."""
    if not _DATA_FOLDER.fullmatch(manifest["folder"]):
        raise ValueError(f"{manifest['folder']!r} is no data folder")
    for name in manifest["files"]:
        if Path(name).anchor or ".." in Path(name).parts or not Path(name).parts or "\0" in name:
            raise ValueError(f"it names {name!r}, which is outside its folder")
        os.fsencode(name)  # raises for what no file can be called
    return {path.with_name(manifest["folder"]) / name: sums for name, sums in manifest["files"].items()}


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _data_numbers(folder: Path) -> list[int]:
    return [int(match[1]) for name in os.listdir(folder) if (match := _DATA_FOLDER.fullmatch(name))]


def _check_replaceable(folder: Path, kind: str) -> None:
    found = _entry(folder / MANIFEST, "format")
    ours_but_damaged = found is None and is_saved(folder) and _data_numbers(folder)
    if os.path.lexists(folder / MANIFEST) and found != f"rollick {kind}" and not ours_but_damaged:
        raise FileExistsError(
            f"{folder / MANIFEST} belongs to something other than a saved {kind}. Choose another folder."
        )


def _remove_unused(folder: Path) -> None:
    """Remove a save that was replaced, and those that were cut short."""
    current = _entry(folder / MANIFEST, "folder")
    for mark in folder.glob(f"{_UNFINISHED}*"):
        if _DATA_FOLDER.fullmatch(name := mark.name.removeprefix(_UNFINISHED)):
            if name != current:
                shutil.rmtree(folder / name, ignore_errors=True)  # which follows no link
            mark.unlink()
    if _entry(folder / _REPLACED, "folder") != current:
        _remove_listed(folder / _REPLACED)
    for note in (_REPLACED, f".partial-{MANIFEST}"):
        (folder / note).unlink(missing_ok=True)


def _remove_listed(manifest: Path) -> None:
    """Remove the files that a manifest lists, and the folders that this empties."""
    try:
        files, data = _listed(manifest, _read(manifest)), manifest.with_name(_entry(manifest, "folder"))
    except _NO_MANIFEST:
        return
    if data.is_symlink():
        return
    # The walk goes through no link, and meets a folder after everything in it.
    for place, _, names in os.walk(data, topdown=False):
        inner = Path(place)
        if inner / MANIFEST in files:
            remove_saved(inner)
        for file in files.keys() & {inner / name for name in names}:
            with suppress(OSError):  # as on Windows, while it is open
                file.unlink()
        with suppress(OSError):
            inner.rmdir()
