"""Jobs as Ray tasks. A task works in a temporary folder on its node, so the run's files travel there and back."""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.saving.files import MANIFEST, atomic_file
from rollick._core.workers.ray import RayPool
from rollick.training.experiments.jobs import SECONDS_BETWEEN_NEWS, Job, carry_out, described
from rollick.training.experiments.news import Mailbox, News, Outcome
from rollick.training.runs import folder
from rollick.training.settings.common import Settings

Files = dict[str, bytes]

TASKS_PER_PROCESS = 1
"""As on one machine, no run sees what another has left in its process."""
_CONNECTING_SECONDS = 60.0
_JANITOR = """
import os, shutil, sys
if not hasattr(os, "fork") or os.fork() == 0:  # Ray kills a task's children with it, but not theirs
    sys.stdin.read()
    shutil.rmtree(sys.argv[1], ignore_errors=True)
"""


class ClusterRunner:
    """See `Runner`. Ray places the tasks, and starts one again if its process or its node is lost."""

    def __init__(self, address: str) -> None:
        self._ray = ray = import_extra("ray", "ray")
        # A pool of no workers joins or starts Ray as a collector would, and leaves it in the same way.
        self._connection = RayPool([], _CONNECTING_SECONDS, 0, [], {"address": address})
        self._mailbox = ray.remote(Mailbox).options(num_cpus=0, max_restarts=-1, max_task_retries=-1).remote()
        self._task = ray.remote(max_calls=TASKS_PER_PROCESS)(_work)
        self._running: dict[Any, tuple[Job, set[str]]] = {}
        self._begun: set[str] = set()
        self.slots = max(1, int(ray.cluster_resources().get("CPU", 1)))

    def start(self, job: Job) -> None:
        files, place = (
            _files_in(job.path),
            "/".join(job.path.resolve().parts[1:][-2:]),
        )  # a tracker shows these
        task = self._task.options(name=job.name, **_resources(job.settings))
        self._running[task.remote(job.name, job.pickled(), place, files, self._mailbox)] = job, set(files)

    def news(self, stop: bool) -> list[tuple[str, News]]:
        ray = self._ray
        ended, _ = ray.wait(list(self._running), timeout=SECONDS_BETWEEN_NEWS)
        letters = ray.get(self._mailbox.collect.remote(stop))
        self._begun |= {name for name, _ in letters}
        for task, (job, _) in self._running.items():
            if stop and job.name not in self._begun:  # it has nothing to save, and may wait long for a node
                ray.cancel(task, force=True)
        for task in ended:
            job, sent = self._running.pop(task)
            try:
                outcome, files = ray.get(task)
            except ray.exceptions.RayError as error:
                outcome = Outcome(described(error))
            else:
                _bring_home(job.path, files, sent)
            letters.append((job.name, outcome))
        return letters

    def close(self) -> None:
        try:
            while self._running:
                self._ray.cancel(self._running.popitem()[0], force=True)
            self._ray.kill(self._mailbox)
        finally:
            self._connection.close()


def _resources(settings: Settings) -> dict[str, int]:
    workers = settings.workers if settings.collector == "processes" else 0
    return {
        "num_cpus": max(1, settings.threads, settings.processes, workers),
        "num_gpus": int(settings.device.startswith("cuda")),
    }


def _work(name: str, pickled_job: bytes, place: str, files: Files, mailbox: Any) -> tuple[Outcome, Files]:
    ray = import_extra("ray", "ray")
    with _scratch_folder() as scratch:
        path = Path(scratch, place)
        _write(path, files)
        outcome = carry_out(pickled_job, path, lambda news: ray.get(mailbox.post.remote(name, news)))
        return outcome, _files_in(path)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yield a temporary folder. Ray ends tasks by killing them, so a second process removes it when this one ends."""
    with tempfile.TemporaryDirectory(prefix="rollick-", ignore_cleanup_errors=True) as scratch:
        janitor = [sys.executable, "-I", "-S", "-c", _JANITOR, scratch]
        with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True):
            yield scratch


def _files_in(path: Path) -> Files:
    """Return the files that the trainer has written in a run's folder. A user's own stay where they are."""
    tops = [path / name for name in folder.CONTENTS]
    every = [file for top in tops if not top.is_symlink() for file in (top, *top.rglob("*"))]
    return {
        file.relative_to(path).as_posix(): file.read_bytes()
        for file in every
        if file.is_file() and not file.is_symlink()
    }


def _write(path: Path, files: Files) -> None:
    """Write a run's files in an order that leaves, after a kill at any point, a run that can be resumed."""

    def turn(name: str) -> tuple[int, int]:
        last = {MANIFEST: 2, folder.METRICS: 3, folder.POLICY: 4, folder.SUMMARY: 5}
        return 0 if name == folder.CONFIG else last.get(Path(name).name, 1), -name.count("/")

    for name in sorted(files, key=turn):
        with atomic_file(path / name) as partial:
            partial.write_bytes(files[name])


def _bring_home(path: Path, files: Files, sent: set[str]) -> None:
    if not files:  # it failed before it had a result
        return
    path.mkdir(parents=True, exist_ok=True)
    with folder.locked(path):
        _write(path, files)
        # The task has dropped these, such as older checkpoints. Their manifests go first.
        for name in sorted(sent - files.keys(), key=lambda name: name.count("/")):
            (path / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it stops at the first folder that is not empty
                for parent in Path(name).parents[:-1]:
                    (path / parent).rmdir()
