"""The command as a whole: how soon it starts to learn, how long it takes, and the memory that it needs."""

import contextlib
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

from benchmarks import trainers
from benchmarks.commits import source_of
from benchmarks.harness import DEVICE, Measure, Row
from benchmarks.rows.training import PPO, SAC, Enough

FIRST_RELEASE = "b3add1d"
COMMAND = [sys.executable, "-m", "rollick", "train"]


def to_first_update(**variables):
    """Run the command until it has collected its first batch and learned from it. Return that row of metrics."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "metrics.csv")
        command = [*COMMAND, "ppo", "CartPole-v1", "--out", folder, "--log-every", "256", "--device", DEVICE]
        with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.DEVNULL) as process:
            while len(lines := table.read_text().splitlines() if table.exists() else []) < 2:
                assert process.poll() is None, "the command ended without a row of metrics"
                time.sleep(0.01)
            process.kill()
    return lines[1]


def imports():
    # The command is killed, so this leaves out Python's slow exit too.
    code = "import torch, tensordict, gymnasium, os; print('done', flush=True); os._exit(0)"
    return subprocess.check_output([sys.executable, "-c", code])


def seconds_of(function, *args, **kwargs):
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start


def cold_start(commit=None):
    source = {"PYTHONPATH": str(source_of(commit))} if commit else {}
    with tempfile.TemporaryDirectory() as empty:
        return seconds_of(to_first_update, NUMBA_CACHE_DIR=empty, ROLLICK_CACHE_DIR=empty, **source)


def native_run(*flags):
    import tomli_w

    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text(tomli_w.dumps(PPO))
        command = [*COMMAND, "ppo", "native/CartPole", "--config", config, "--out", Path(folder, "run")]
        subprocess.run([*command, "--device", DEVICE, *flags], check=True, capture_output=True)


@cache
def fill_the_cache_of_kernels():
    native_run("--total-frames", "1024")


def rollick_command():
    fill_the_cache_of_kernels()
    return seconds_of(native_run)


def rejax_script():
    """Train in rejax's usual way: the whole run and its final evaluation in one compiled call."""
    import jax

    jax.block_until_ready(jax.jit(trainers.rejax_ppo(PPO).train)(jax.random.PRNGKey(0)))


def rejax_command():
    command = [sys.executable, "-c", f"from {__name__} import rejax_script; rejax_script()"]
    return seconds_of(subprocess.run, command, check=True, capture_output=True)


def short_seeds(folder, *flags):
    command = [*COMMAND, "ppo", "CartPole-v1", "--total-frames", "20k", "--device", DEVICE, "--out", folder]
    subprocess.run([*command, *flags], check=True, capture_output=True)


def eight_seeds(side_by_side):
    fill_the_cache_of_kernels()
    with tempfile.TemporaryDirectory() as folder:
        if side_by_side:
            seconds = seconds_of(short_seeds, folder, "--seeds", "0-7", "--jobs", "2")
        else:
            seconds = sum(
                seconds_of(short_seeds, f"{folder}/seed{seed}", "--seed", str(seed)) for seed in range(8)
            )
        assert len(list(Path(folder).glob("seed*/summary.json"))) == 8
    return seconds


def resident_after(algorithm, env, settings, frames):
    """Train for some frames, and return the bytes that this process then holds."""
    import psutil

    def report(done):
        if done >= frames:
            held.append(psutil.Process().memory_info().rss)
            raise Enough

    held = []
    with contextlib.suppress(Enough):
        trainers.rollick(algorithm, env, settings | {"total_frames": 10**9}, report)
    gc.collect()
    return held[0]


def update_peak(algorithm, env, small, large, frames, **options):
    """Return the MB by which updates on a large batch, and their recording, raise the peak of a small run."""
    before = resident_after(algorithm, env, small | options, 260)
    resident_after(algorithm, env, small | large | options, frames)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6


def atari_step_size():
    """Return the kB that DQN holds for each further step in a full buffer, with no learning."""
    few, many = 2000, 14_000
    # Each in a new process, or the second would also hold what the first had left with the allocator.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = (
            pool.submit(
                resident_after, "dqn", "ALE/Pong-v5", {"buffer_size": size, "warmup_frames": size}, size - 100
            ).result()
            for size in (few, many)
        )
    return (large - small) / (many - few) / 1000


def memory_row(algorithm, *work):
    peak = partial(update_peak, algorithm, *work)
    contenders = {"rollick": peak, "plain": partial(peak, capture=False)}
    return Measure(f"update_memory[{algorithm}]", contenders, {"plain": 0.667}, unit="MB", pinned=True)


LARGE_PPO = {"num_envs": 1024, "batch_size": 32_768, "epochs": 3, "hidden_sizes": (256, 256)}
ROWS = [
    Row(
        "command_to_first_update[warm]",
        {"rollick": lambda: to_first_update, "imports": lambda: imports},
        {"imports": 0.77},
        check=bool,
        unit="command",
        multiprocess=True,
    ),
    Measure(
        "command_to_first_update[cold]",
        {"rollick": cold_start, "first release": partial(cold_start, FIRST_RELEASE)},
        {"first release": 1},
        unit="s",
        repeats=2,
    ),
    Measure(
        "ppo_native_command",
        {"rollick": rollick_command} | ({"rejax": rejax_command} if DEVICE == "cpu" else {}),
        {"rejax": 2} if DEVICE == "cpu" else {},
        unit="s",
        repeats=2,
        pinned=True,
    ),
    Measure(
        "eight_seeds_command",
        {"rollick": partial(eight_seeds, True), "in turn": partial(eight_seeds, False)},
        {"in turn": 1.67},
        unit="s",
        timeout=600,
    ),
    memory_row("ppo", "native/CartPole", PPO, LARGE_PPO, 32_768),
    memory_row("sac", "Pendulum-v1", SAC, {"batch_size": 16_384}, 259),
    Measure(
        "atari_step_size", {"rollick": atari_step_size}, unit="kB", at_most=7.5, pinned=True, timeout=300
    ),
]
