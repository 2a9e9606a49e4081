"""A folder of runs that differ only by seed, and the index file that marks such a folder."""

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollick._core.saving.files import PathLike, damaged, write_text
from rollick.training.runs.folder import CONFIG, SEEDS, Run
from rollick.training.runs.text import decoded

SETTINGS = "settings.toml"
INDEX_VERSION = 1
MOST_SEEDS = 10_000
_MOST_INDEX_BYTES = 2**26
_SEED_OR_RANGE = re.compile(r"([0-9]{1,19})(?:-([0-9]{1,19}))?")


class RunGroup:
    """A folder of runs that differ only by seed, finished or not. `train_seeds` returns one.

    Each property reads the folder again. Pass a `RunGroup` wherever such a folder is expected.

    Args:
        path: The folder.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        if not is_group(self.path):
            raise FileNotFoundError(
                f"{self.path} is not a group of seeds: it holds no {SEEDS}. Give the folder that "
                "'rollick train --seeds' made."
            )

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        finished = sum(run.finished for run in self.runs.values())
        return f"<RunGroup {str(self.path)!r}: {finished} of {len(self.seeds)} seeds finished>"

    @property
    def seeds(self) -> list[int]:
        """Every seed that was asked for."""
        seeds = read_index(self.path / SEEDS).get("seeds")
        if not isinstance(seeds, list) or not all(type(seed) is int and seed >= 0 for seed in seeds):
            raise damaged(self.path / SEEDS, "it has no list of seeds")
        return sorted(set(seeds))

    @property
    def runs(self) -> dict[int, Run]:
        """The `Run` of each seed that has begun, by seed."""
        paths = {seed: seed_folder(self.path, seed) for seed in self.seeds}
        return {seed: Run(path) for seed, path in paths.items() if (path / CONFIG).is_file()}


def is_group(path: PathLike) -> bool:
    """Tell whether a folder is a group of seeds."""
    return (Path(path).expanduser() / SEEDS).is_file()


def seed_folder(group: Path, seed: int) -> Path:
    """Return where a seed's run lies."""
    return group / f"seed{seed}"


def seeds_of(given: str | Iterable[int]) -> list[int]:
    """Return the seeds in text such as ``0-4`` or ``1,2,10-12``, or in a list or a range."""
    usage = f"seeds must be a range or a list, such as 0-4 or 1,2,3, not {reprlib.repr(given)}."
    if isinstance(given, range) and given[MOST_SEEDS:]:
        raise ValueError(f"There are more than {MOST_SEEDS:,} seeds, which is the limit.")
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    text = " ".join(map(str, given)) if is_list else str(given)
    if not is_list and text.strip().isdecimal():
        count = text.strip()
        raise ValueError(
            f"seeds {count} could be a count or a seed. Write a range: 1-{count} is {count} seeds, and "
            f"{count}-{count} is that one."
        )
    seeds: set[int] = set()
    for word in re.findall(r"[^\s,;\[\]]+", re.sub(r"\s*[–—−]\s*|\s+-\s+|\.\.", "-", text)):
        if not (match := _SEED_OR_RANGE.fullmatch(word)):
            raise ValueError(usage)
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last or last >= 2**63:
            raise ValueError(f"{usage} A range goes upwards, and stays below 2**63.")
        seeds.update(range(first, min(last, first + MOST_SEEDS) + 1))
        if len(seeds) > MOST_SEEDS:
            raise ValueError(f"There are more than {MOST_SEEDS:,} seeds, which is the limit.")
    if not seeds:
        raise ValueError(usage)
    return sorted(seeds)


def read_index(path: Path) -> dict[str, Any]:
    """Return what ``seeds.json``, ``study.json`` or ``tracker.json`` holds."""
    if path.stat().st_size > _MOST_INDEX_BYTES:
        raise damaged(path, "it is larger than 64 MiB")
    try:
        index = json.loads(decoded(path.read_bytes()))
        is_newer = index["format_version"] > INDEX_VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, f"it is not a JSON object with a format_version ({error!s:.200})") from None
    if is_newer:
        raise ValueError(
            f"{path} has format version {index['format_version']}, which is newer than the {INDEX_VERSION} "
            "that this release reads. Upgrade rollick to open it."
        )
    return index


def write_index(path: Path, entries: Mapping[str, Any]) -> None:
    """Replace a file that `read_index` reads."""
    write_text(path, json.dumps({"format_version": INDEX_VERSION, **entries}, indent=1) + "\n")
