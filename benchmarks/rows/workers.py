"""`ParallelEnv` and the process collectors: their speed, their start-up and a long run's memory."""

import subprocess
import sys
import time
from functools import partial

import gymnasium
import psutil

from benchmarks.harness import ROLLICK, Library, Measure, Row, both
from benchmarks.rows import dm_control, gym
from benchmarks.rows.dm_control import BATCH, EPISODE, STEPS, cheetah

SOAK_STEPS = 1_000_000


def parallel(make, count, lib, **options):
    return lib.envs.ParallelEnv(count, partial(make, lib), **options)


def half_cheetah(lib):
    return lib.envs.GymEnv("HalfCheetah-v5")


def pong(lib):
    import ale_py  # noqa: F401 (TorchRL does not register the games itself)

    return lib.envs.TransformedEnv(lib.envs.GymEnv("ALE/Pong-v5"), lib.envs.StepCounter(EPISODE))


def short_cheetah(lib):
    return cheetah(lib, EPISODE)


def collect(lib, kind, make):
    with_spec = make(lib)
    policy = lib.modules.RandomPolicy(with_spec.action_spec)
    envs = with_spec if kind == "Collector" else [partial(make, lib)] * 2
    collector = getattr(lib.collectors, kind)(envs, policy, frames_per_batch=BATCH, total_frames=-1)
    yield partial(next, iter(collector))
    collector.shutdown()


def is_batch(key, result):
    return (
        result.numel() == BATCH
        and int(result["next", "done"].sum()) == 2
        and result["next", key].float().std() > 0
    )


def first_step(library):
    """Print the seconds from making a ParallelEnv to its first step."""
    lib = Library(library)
    lib.envs.ParallelEnv  # noqa: B018 (this process's own imports do not count)
    start = time.perf_counter()
    env = parallel(gym.cartpole, 4, lib)
    env.rollout(1)
    print(time.perf_counter() - start, flush=True)
    env.close()


def start_up(lib):
    """Run in a new process, so that no fork server is there from an earlier row."""
    code = f"from {__name__} import first_step; first_step({lib.__name__!r})"
    return float(
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split()[-1]
    )


def soak():
    """Return the growth in memory, of this process and its workers, after the first tenth of a million steps."""

    def held():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(member.memory_full_info().uss for member in family), sum(
            member.num_fds() for member in family
        )

    env = parallel(gym.counted_cartpole, 16, ROLLICK, processes=2)
    with ROLLICK.collectors.Collector(
        env, frames_per_batch=SOAK_STEPS // 100, total_frames=SOAK_STEPS
    ) as collector:
        (memory, files), *_, (last_memory, last_files) = [held() for _ in collector][9:]
    assert last_files == files, f"the open files went from {files} to {last_files}"
    return (
        last_memory / memory,
        f"{memory / 2**20:.0f} MiB, then {last_memory / 2**20:.0f}; {files} open files throughout",
    )


def collector_row(name, kind, make, key, target):
    options = {"unit": "step", "per_call": BATCH, "seconds": 2, "multiprocess": kind != "Collector"}
    return Row(name, both(collect, kind, make), {"torchrl": target}, check=partial(is_batch, key), **options)


ROWS = [
    Row(
        "parallel",
        both(gym.rollout, partial(parallel, cheetah, 3), STEPS),
        {"torchrl": 4},
        check=partial(dm_control.is_right, STEPS, STEPS, 3),
        unit="step",
        per_call=3 * STEPS,
        multiprocess=True,
    ),
    gym.row(
        "parallel_4_cartpoles",
        both(gym.rollout, partial(parallel, gym.cartpole, 4), 200),
        {"torchrl": 6},
        (4, 200, 4),
        multiprocess=True,
        seconds=2,
    ),
    Measure("parallel_4_cartpoles_start_up", both(start_up), {"torchrl": 2}, unit="s", repeats=3),
    gym.row(
        "parallel_16_half_cheetahs",
        {
            "rollick": partial(gym.rollout, ROLLICK, partial(parallel, half_cheetah, 16, processes=2), 100),
            "gymnasium": partial(
                gym.vector_loop, partial(gymnasium.make_vec, "HalfCheetah-v5", 16, "async"), 16, 100
            ),
        },
        {"gymnasium": 2},
        (16, 100, 17),
        multiprocess=True,
        seconds=2,
    ),
    collector_row("sync", "MultiSyncCollector", short_cheetah, "velocity", 3),
    collector_row("async", "MultiAsyncCollector", short_cheetah, "velocity", 3),
    collector_row("single_pixels", "Collector", pong, "pixels", 1.3),
    collector_row("sync_pixels", "MultiSyncCollector", pong, "pixels", 1.3),
    collector_row("async_pixels", "MultiAsyncCollector", pong, "pixels", 1.3),
    Measure("parallel_soak_memory", {"rollick": soak}, unit="×", at_most=1.05, timeout=600),
]
