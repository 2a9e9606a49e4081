"""A run's folder: what is in it, and who may write to it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

import rollick
from rollick._core.saving.files import PathLike, damaged, write_text
from rollick.training.algorithms import algorithm_name
from rollick.training.runs.config import changed_settings, config_text, saved_settings, saved_values
from rollick.training.runs.metrics import Row
from rollick.training.runs.metrics_reader import read_metrics
from rollick.training.runs.trust import require_trust
from rollick.training.settings.common import Settings
from rollick.training.settings.references import CODE_SETTINGS, is_unnamed

if TYPE_CHECKING:
    from rollick.training.results.loaded_policy import LoadedPolicy

CONFIG, METRICS, SUMMARY = "config.toml", "metrics.csv", "summary.json"
POLICY, BEST_POLICY = "policy.safetensors", "best.safetensors"
CHECKPOINTS, TENSORBOARD = "checkpoints", "tensorboard"
TRACKER, WANDB = "tracker.json", "wandb"
CONTENTS = (CONFIG, METRICS, SUMMARY, POLICY, BEST_POLICY, CHECKPOINTS, TENSORBOARD, TRACKER, WANDB)
LOCK = ".lock"
SEEDS, STUDY = "seeds.json", "study.json"
"""These mark a folder of several runs: a group of seeds, and a sweep."""


class Run:
    """A run's folder, finished or not, with its settings, metrics and summary. `train` returns one.

    Each property reads its file again, so it can follow a run that is still training. Pass a `Run` wherever a run's
    folder is expected.

    Args:
        path: The folder.
        trust: Allow the modules that the run names to be imported, here and in the functions that get this `Run`.
            `settings` needs that if the algorithm is a user's own.
    """

    def __init__(self, path: PathLike, *, trust: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._trust: bool = trust or getattr(path, "_trust", False)
        # A run that `train` has returned knows the objects that it was given, and is trusted.
        self._trained_with: Settings | None = getattr(path, "_trained_with", None)
        if not self.path.exists():
            raise FileNotFoundError(f"There is no run at {self.path}: that folder does not exist.")
        if not (self.path / CONFIG).is_file():
            inside = sorted(config.parent for config in self.path.glob(f"*/{CONFIG}"))
            advice = f"Did you mean {inside[0]}?" if inside else "Give the folder that 'rollick train' made."
            if (self.path / SEEDS).is_file():
                advice += " For all its seeds, Python has resume_seeds and evaluate_seeds."
            elif (self.path / STUDY).is_file():
                advice = "It holds a sweep, which the same 'rollick sweep' command continues."
            raise FileNotFoundError(f"{self.path} is not a run folder: it holds no {CONFIG}. {advice}")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        try:
            values = saved_values(self.path / CONFIG)
            state = f"mean return {self.summary['eval_return_mean']:.4g}" if self.finished else "unfinished"
        except (OSError, ValueError, KeyError, TypeError):
            return f"<Run {str(self.path)!r}>"
        return f"<Run {str(self.path)!r}: {values['algorithm']} on {values['env']}, {state}>"

    @property
    def settings(self) -> Settings:
        """Every setting of the run, as attributes, such as ``run.settings.gamma``."""
        return self._settings(trust=False, needed=())

    @property
    def metrics(self) -> list[Row]:
        """The rows of ``metrics.csv``, each as a dict from column to value, without the empty cells."""
        if not (self.path / METRICS).is_file():
            raise FileNotFoundError(f"{self.path} has no {METRICS}. 'rollick resume' makes it again.")
        return read_metrics(self.path / METRICS)

    @property
    def finished(self) -> bool:
        """Whether it has been trained to the end and evaluated."""
        return (self.path / SUMMARY).is_file()

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of ``summary.json``, such as ``eval_return_mean``. Only a finished run has one."""
        if not self.finished:
            raise FileNotFoundError(f"{self.path} has no {SUMMARY} yet. 'rollick resume' finishes the run.")
        try:
            return dict(json.loads((self.path / SUMMARY).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            refusal = damaged(self.path / SUMMARY, f"it is not a JSON object ({error})")
            refusal.add_note("'rollick resume' makes it again.")
            raise refusal from None

    def policy(self) -> LoadedPolicy:
        """Return the latest policy, as `load` does."""
        return rollick.load(self)

    def _has_rows(self) -> bool:
        return (self.path / METRICS).is_file() and bool(self.metrics)

    @property
    def _is_trusted(self) -> bool:
        return self._trust or self._trained_with is not None

    def _settings(self, trust: bool, needed: Collection[str], changes: Mapping[str, Any] = {}) -> Settings:
        """Return the settings with ``changes``, once the code in the ``needed`` ones may be imported."""
        changes, saved = dict(changes), saved_values(self.path / CONFIG)
        known = self._trained_with
        if known is not None:
            changes = {name: getattr(known, name) for name in CODE_SETTINGS} | changes
        trust = trust or self._is_trusted
        algorithm = changes.pop("algorithm", None)
        if algorithm is None:
            require_trust({"algorithm": saved["algorithm"]}, trust)
        else:
            algorithm = algorithm_name(algorithm)
        settings = changed_settings(saved_settings(self.path / CONFIG, algorithm), changes)
        require_trust({name: getattr(settings, name) for name in needed if name not in changes}, trust)
        return settings


def warn_of_unnamed_code(settings: Settings) -> None:
    """Say which of a new run's settings another process will have to be given again."""
    named = {name: [getattr(settings, name)] for name in ("algorithm", "env", "encoder")}
    named["wrappers"] = [wrapper["name"] for wrapper in settings.wrappers]
    if unnamed := [setting for setting, names in named.items() if any(map(is_unnamed, names))]:
        warnings.warn(
            f"The run's {' and '.join(unnamed)} cannot be imported by name. To resume or evaluate it in another "
            f"process, pass {', '.join(f'{name}=' for name in unnamed)} again. A class or a function at the top "
            "level of a module of its own needs no such thing.",
            stacklevel=3,
        )


def require_no_links(run_path: Path, trust: bool) -> None:
    """Refuse to write through a link, which may lead anywhere, unless the user has said so."""
    written = [run_path / name for name in (CHECKPOINTS, TENSORBOARD, WANDB, LOCK)]
    for path in [*written, *(run_path / CHECKPOINTS).glob("[0-9]*")]:
        if path.is_symlink() and not trust:
            raise PermissionError(
                f"{path} is a link, so resuming would write outside the run, to {os.readlink(path)}. "
                "If that is meant, add --trust (in Python, trust=True)."
            )


def write_config(folder: Path, settings: Settings, name: str = CONFIG) -> None:
    """Write a config file, which by default is the ``config.toml`` of a run."""
    write_text(folder / name, config_text(settings))


def write_summary(run_path: Path, summary: dict[str, Any]) -> None:
    """Write ``summary.json``, which marks the run as finished."""
    write_text(run_path / SUMMARY, json.dumps(summary, indent=2) + "\n")


def require_unused(out: Path, first_file: str = CONFIG) -> None:
    """Raise unless a new run, or whatever else begins with ``first_file``, may go in ``out``."""
    if out.is_dir():
        # A process that was killed while it made the folder may have left these two.
        if not {entry.name for entry in out.iterdir()} - {LOCK, f".partial-{first_file}"}:
            return
    elif not out.exists():
        return
    for name, holds in ((CONFIG, "a run"), (SEEDS, "a group of seeds")):
        if (out / name).is_file():
            raise FileExistsError(
                f"{out} already holds {holds}. Continue it with 'rollick resume', or use another --out."
            )
    raise FileExistsError(f"{out} already exists, and is not an empty folder. Use another --out.")


@contextlib.contextmanager
def locked(run_path: Path) -> Iterator[None]:
    """Be the only writer of a run. The system frees the lock however the process ends."""
    lock = filelock.FileLock(run_path / LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise RuntimeError(f"Another process is training in {run_path}. Stop it, or wait for it.") from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def new_run(settings: Settings, out: Path | None) -> Iterator[Run]:
    """Make and lock a run's folder, and take it away again if the run fails before it has any result."""
    target = Path("runs", f"{default_name(settings)}-seed{settings.seed}") if out is None else out
    made = list(itertools.takewhile(lambda folder: not folder.exists(), target.absolute().parents))
    path = _numbered_folder(target) if out is None else out
    if out is None or not out.exists():
        made.insert(0, path)
    path.mkdir(parents=True, exist_ok=True)
    failed_at_once = False
    try:
        with locked(path):
            require_unused(path)
            try:
                write_config(path, settings)
                run = Run(path)
                run._trained_with = settings
                yield run
            except Exception:
                failed_at_once = not _has_results(path)
                raise
    finally:
        if failed_at_once:
            _remove(path, made)


def default_name(settings: Settings) -> str:
    """Return the start of a folder's name: the algorithm and the env."""
    name = f"{settings.algorithm.rpartition(':')[2]}-{settings.env.replace('py:<unnamed>:', '')[:80]}"
    return re.sub(r"[^\w.-]+", "-", name)


def _numbered_folder(target: Path) -> Path:
    """Make the first free one of ``name``, ``name-2``, ``name-3``, even if other processes want it too."""
    path, number = target, 1
    target.parent.mkdir(parents=True, exist_ok=True)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            number += 1
            path = target.with_name(f"{target.name}-{number}")
        else:
            return path


def _has_results(path: Path) -> bool:
    return any(path.glob(f"{CHECKPOINTS}/*/")) or ((path / CONFIG).is_file() and Run(path)._has_rows())


def _remove(path: Path, made: list[Path]) -> None:
    for name in (CHECKPOINTS, TENSORBOARD, WANDB):
        shutil.rmtree(path / name, ignore_errors=True)
    for name in (CONFIG, METRICS, TRACKER, LOCK):
        (path / name).unlink(missing_ok=True)
    for folder in made:
        with contextlib.suppress(OSError):  # something else has been put there since
            folder.rmdir()
