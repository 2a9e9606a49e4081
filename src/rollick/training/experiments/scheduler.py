"""Keeps a number of jobs running, here or on a cluster, and passes on what they tell."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from rollick.training.experiments.cluster import ClusterRunner
from rollick.training.experiments.display import Display
from rollick.training.experiments.jobs import Job, Runner
from rollick.training.experiments.local import LocalRunner
from rollick.training.experiments.news import Outcome, Progress, Warned
from rollick.training.interrupts import Interrupted, deferred_signals
from rollick.training.progress import number
from rollick.training.runs.folder import Run
from rollick.training.settings.common import MOST_WORKERS, Settings
from rollick.training.settings.fields import Rule
from rollick.training.settings.values import checked_value


class Scheduler:
    """Runs ``jobs`` at a time, on the Ray ``cluster`` if there is one. It is a context manager."""

    def __init__(self, settings: Settings, jobs: int | None, cluster: str | None, progress: bool) -> None:
        if jobs is not None:
            jobs = checked_value("jobs", jobs, int, Rule("", at_least=1, at_most=MOST_WORKERS))
        if cluster is not None and not checked_value("cluster", cluster, str, Rule("")).strip():
            raise ValueError("cluster is empty. Give Ray's address, such as HEAD:6379, auto or local.")
        if cluster is not None and settings.collector == "ray":
            raise ValueError(
                "With --cluster each run is a Ray task, and those could take every CPU that --collector ray "
                "needs. Drop one of the two."
            )
        self._jobs, self._cluster = jobs, cluster
        self.display = Display(progress)
        self._warned: set[str] = set()

    def __enter__(self) -> Self:
        self._runner: Runner = LocalRunner() if self._cluster is None else ClusterRunner(self._cluster)
        self.slots: int = self._jobs or self._runner.slots
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._runner.close()
        finally:
            self.display.close()

    def finish(self, heading: str, jobs: Sequence[Job]) -> dict[str, Outcome]:
        """Do those of ``jobs`` that are not done yet, and return the failures by name."""
        left = [job for job in jobs if not job.is_done()]
        failures = {}

        def on_end(job: Job, outcome: Outcome) -> str:
            if outcome.error:
                failures[job.name] = outcome
                return f"failed. {outcome.error}"
            summary = Run(job.path).summary
            return f"return {number(summary['eval_return_mean'])} in {summary['train_seconds']:,.1f} s"

        done = len(jobs) - len(left)
        self.display.begin(heading + (f" ({done} finished before)" if done else ""), done, len(jobs))
        self.run(lambda: left.pop(0) if left else None, on_end)
        return {job.name: failures[job.name] for job in jobs if job.name in failures}

    def run(self, next_job: Callable[[], Job | None], on_end: Callable[[Job, Outcome], str]) -> None:
        """Start jobs until none runs and ``next_job`` has none. ``on_end`` returns a job's result in words."""
        running: dict[str, Job] = {}
        with deferred_signals() as signals:
            while True:
                while not signals and len(running) < self.slots and (job := next_job()) is not None:
                    self._runner.start(job)
                    running[job.name] = job
                    self.display.update(job.name, None)
                if not running:
                    break
                self.display.refresh()
                for name, news in self._runner.news(stop=bool(signals)):
                    if isinstance(news, Warned):
                        self._warn_once(news.message)
                    elif isinstance(news, Progress):
                        self.display.update(name, news)
                    elif signals and news.error:  # it has not failed, and goes on next time
                        del running[name]
                    else:
                        self.display.end(name, on_end(running.pop(name), news))
        if signals:
            raise Interrupted(signals[0], "Stopped, with a checkpoint in each run that had begun.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)


class RunsFailed(RuntimeError):
    """Some runs have failed. The cause holds the first one's traceback."""

    def __init__(self, opening: str, failures: Mapping[str, Outcome]) -> None:
        names: dict[str, list[str]] = {}
        for name, outcome in failures.items():
            names.setdefault(outcome.error, []).append(name)
        super().__init__("\n".join([opening, *(f"  {', '.join(who)}: {why}" for why, who in names.items())]))
        if traces := [outcome.traceback for outcome in failures.values() if outcome.traceback]:
            self.__cause__ = RuntimeError(f"In the run's own process:\n{traces[0]}")
