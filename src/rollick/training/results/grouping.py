"""From the folders that a user names to groups of runs that differ only by seed, each with a short name."""

import dataclasses
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollick._core.saving.files import PathLike
from rollick.training.algorithms import ALGORITHMS, settings_class
from rollick.training.runs.config import saved_values
from rollick.training.runs.folder import CONFIG, SEEDS, STUDY, Run
from rollick.training.runs.groups import SETTINGS, RunGroup, is_group
from rollick.training.settings.families import OffPolicySettings
from rollick.training.settings.fields import changeable_settings

TRIALS, FINALISTS = "trials", "finalists"
"""The folders in which a sweep searches, and runs its leaders again."""


@dataclasses.dataclass
class Group:
    """Runs that share the ``settings`` which decide what is learned, and any parent ``folder``."""

    folder: Path | None
    settings: dict[str, Any]
    runs: list[Run]
    description: str = ""
    """The algorithm, and what sets the group apart from others of that algorithm on its env."""
    name: str = ""
    """The folder's name, or else the description. No other group on its env has it."""

    @property
    def env(self) -> str:
        return self.settings["env"]

    @property
    def label(self) -> str:
        return self.name if self.name.endswith(self.description) else f"{self.name}: {self.description}"


def groups_in(paths: PathLike | Sequence[PathLike]) -> list[Group]:
    """Return a group for each folder of seeds, and for each set of other runs that have equal settings."""
    listed = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    if not listed:
        raise ValueError("There are no runs. Give at least one folder.")
    found: dict[Path, tuple[Path | None, Run]] = {}
    for path in listed:
        for folder, run in _runs_in(Path(path)):
            if (
                folder is not None or run.path.resolve() not in found
            ):  # named twice, a seed stays in its group
                found[run.path.resolve()] = folder, run
    groups: list[Group] = []
    for folder, run in found.values():
        settings = _what_is_learned(run)
        if not (same := [group for group in groups if (group.folder, group.settings) == (folder, settings)]):
            groups.append(Group(folder, settings, [run]))
        else:
            same[0].runs.append(run)
    if not groups:
        raise ValueError(
            f"There is no run in {listed[0]}. If it is a folder of seeds, 'rollick resume' starts them."
        )
    for group in groups:
        group.description = _description(group, groups)
        group.name = group.description if group.folder is None else group.folder.resolve().name
    for longer in (lambda group: str(group.folder), lambda group: f"{group.folder}: {group.description}"):
        uses = Counter((group.env, group.name) for group in groups)
        for group in groups:
            if uses[group.env, group.name] > 1 and group.folder is not None:
                group.name = longer(group)
    return groups


def short(value: Any, digits: int = 3) -> str:
    """Return a setting's value for a legend or a table."""
    if isinstance(value, float):
        return f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}"
    if isinstance(value, (list, tuple)):
        return f"[{','.join(short(item, digits) for item in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}={short(item, digits)}' for key, item in value.items())}}}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _runs_in(path: Path) -> Iterator[tuple[Path | None, Run]]:
    """Yield each run at or just below ``path``, with its folder of seeds. A sweep stands for its finalists."""
    path = path.expanduser()
    if path.name in (SEEDS, SETTINGS) and is_group(
        path.parent
    ):  # a shell's DIR/seed* or DIR/* names these too
        return
    if is_group(path):
        group = RunGroup(path)
        if absent := sorted(set(group.seeds) - set(runs := group.runs)):
            warnings.warn(f"{path} has no run for seed {', '.join(map(str, absent))}.", stacklevel=2)
        yield from ((path, run) for run in runs.values())
        return
    if (path / STUDY).is_file():
        path = path / (FINALISTS if (path / FINALISTS).is_dir() else TRIALS)
    inside = [place for place in sorted(path.glob("*/")) if _holds_runs(place)]
    if (path / CONFIG).is_file() or not inside:
        yield None, Run(path)  # which says so if it is none
    else:
        for place in inside:
            yield from _runs_in(place)


def _holds_runs(path: Path) -> bool:
    is_sweep = (path / STUDY).is_file() and (path / TRIALS).is_dir()
    return is_sweep or is_group(path) or (path / CONFIG).is_file()


def _what_is_learned(run: Run) -> dict[str, Any]:
    """Return the settings that the runs of one group share. A user's algorithm is not imported."""
    values, ignored = saved_values(run.path / CONFIG), changeable_settings(OffPolicySettings)
    if values["algorithm"] in ALGORITHMS:
        values, ignored = (
            dataclasses.asdict(run.settings),
            changeable_settings(settings_class(values["algorithm"])),
        )
    return {name: value for name, value in values.items() if name not in ignored | {"seed"}}


def _description(group: Group, groups: list[Group]) -> str:
    algorithm = group.settings["algorithm"]
    rivals = [
        each.settings for each in groups if (each.settings["algorithm"], each.env) == (algorithm, group.env)
    ]
    words = [algorithm.upper() if algorithm in ALGORITHMS else algorithm.removeprefix("py:")]
    for name, value in group.settings.items():
        if others := [rival.get(name) for rival in rivals if rival.get(name) != value]:
            enough = (n for n in range(3, 17) if all(short(other, n) != short(value, n) for other in others))
            words.append(f"{name}={short(value, next(enough, 17))}")
    return " ".join(words)
