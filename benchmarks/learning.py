"""Train the default presets on standard tasks, and write docs/results.md.

Each finished seed is kept in results/learning.json with its whole config, and runs again only if that changes.
A run that is cut short goes on from its checkpoint. Several of these processes may run at once.
"""

import argparse
import dataclasses
import functools
import hashlib
import json
import os
import sys
import tempfile
import time

import filelock
import numpy as np

from benchmarks import learning_page, report
from benchmarks.learning_baselines import record_datasets, target_of
from benchmarks.learning_tasks import SEEDS, TASKS, Task
from benchmarks.remote import ROOT
from rollick import training

RESULTS = ROOT / "benchmarks" / "results" / "learning.json"
WORK = ROOT / "benchmarks" / "out" / "learning"
CURVE_POINTS = 25
TEACHER = Task("sac", "Pendulum-v1", 0, None)


class Started(Exception):
    """Raised into a run, to end it before its first batch."""


def resolved(algorithm, env, **settings):
    """Return every setting that such a run would have, in the form that JSON gives back."""

    def stop(status):
        raise Started(dataclasses.asdict(training.Run(status.path).settings))

    with tempfile.TemporaryDirectory() as folder:
        try:
            training.train(algorithm, env, out=folder, on_progress=stop, **settings)
        except Started as started:
            return json.loads(json.dumps(started.args[0]))


def overrides(task, seed):
    """Return all that a run sets beyond its preset, none of which tunes it."""
    if not task.dataset:
        return {"seed": seed, "threads": 1}
    steps = resolved(task.algorithm, task.env, dataset=task.dataset)["total_frames"]
    return {"seed": seed, "threads": 1, "dataset": task.dataset, "eval_every": steps // 8}


@functools.cache
def config_of(task, seed):
    return resolved(task.algorithm, task.env, **overrides(task, seed))


def folder_of(task, seed):
    digest = hashlib.sha256(json.dumps(config_of(task, seed), sort_keys=True).encode()).hexdigest()
    return WORK / f"{task.algorithm}-{task.env}-{seed}-{digest[:8]}".replace("/", "-")


def saved_records():
    """Return the saved record of each task and seed that has one."""
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    return {
        (task, seed): saved[key]
        for task in TASKS
        for seed in SEEDS
        if (key := f"{task.name}:{seed}") in saved
    }


def save(task, seed, record):
    with filelock.FileLock(WORK / "results.lock"):
        saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        saved[f"{task.name}:{seed}"] = record
        lines = [f"{json.dumps(name)}: {json.dumps(saved[name])}" for name in sorted(saved)]
        draft = RESULTS.with_suffix(".draft")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        draft.replace(RESULTS)


def finished_run(task, seed):
    folder = folder_of(task, seed)
    if folder.exists():
        return training.resume(folder)
    return training.train(task.algorithm, task.env, out=folder, **overrides(task, seed))


def curve_of(run, column):
    """Return a few ``[frames, return]`` points, each the mean of a stretch of the run."""
    points = np.array([[row["frames"], row[column]] for row in run.metrics if row.get(column) is not None])
    means = [part.mean(0) for part in np.array_split(points, min(CURVE_POINTS, len(points)))]
    return [[round(frames), round(value, 2)] for frames, value in means]


def run_seed(task, seed):
    target, beside = target_of(task)
    start, cpu_start = time.perf_counter(), time.process_time()
    run = finished_run(task, seed)
    cpu_share = (time.process_time() - cpu_start) / (time.perf_counter() - start)
    return {
        "target": target,
        "beside": beside,
        "return": round(run.summary["eval_return_mean"], 3),
        "seconds": round(run.summary["train_seconds"], 1),
        "busy": cpu_share < 0.95 or os.getloadavg()[0] > 1.5,
        "machine": report.describe_machine(),
        "curve": curve_of(run, "eval_return" if task.dataset else "episode_return"),
        "config": config_of(task, seed),
    }


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="rows, such as ppo:Hopper-v5 or '*:Pendulum*'"
    )
    parser.add_argument(
        "--page-only", action="store_true", help="write the page from what is saved, and stop"
    )
    options = parser.parse_args()
    chosen = [task for pattern in options.patterns for task in TASKS if report.matches(task.name, [pattern])]
    if not chosen:
        sys.exit(f"No row matches. They are: {', '.join(task.name for task in TASKS)}")
    WORK.mkdir(parents=True, exist_ok=True)
    os.environ["MINARI_DATASETS_PATH"] = str(WORK / "datasets")
    for task in [] if options.page_only else chosen:
        if task.dataset:
            with filelock.FileLock(WORK / "dataset.lock"):
                record_datasets(lambda: finished_run(TEACHER, seed=0))
        for seed in SEEDS:
            try:
                with filelock.FileLock(f"{folder_of(task, seed)}.lock", blocking=False):
                    if saved_records().get((task, seed), {}).get("config") != config_of(task, seed):
                        save(task, seed, record := run_seed(task, seed))
                        print(
                            f"{task.name} seed {seed}: {record['return']} in {record['seconds']} s",
                            flush=True,
                        )
            except filelock.Timeout:
                print(f"{task.name} seed {seed} is running in another process.", flush=True)
    learning_page.write(saved_records())


if __name__ == "__main__":
    main()
