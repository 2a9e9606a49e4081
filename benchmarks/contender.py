"""The part of a benchmark that runs in a contender's process."""

import contextlib
import gc
import importlib
import inspect
import os
import time

from benchmarks.harness import COMPILED_PEERS, DEVICE

_prepared = {}
_cleanups = contextlib.ExitStack()


def _row(area, name):
    return next(row for row in importlib.import_module(f"benchmarks.rows.{area}").ROWS if row.name == name)


def _synchronize():
    if DEVICE != "cpu":
        import torch

        torch.accelerator.synchronize()


def _seed(contender):
    # They take seeds of their own, and RLtools refuses to load beside torch.
    if contender not in COMPILED_PEERS:
        import torch

        torch.manual_seed(0)


def _run_on(cores):
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def prepare(area, name, contender):
    """Set a contender up and check its first result. Return the seconds that the first call took."""
    row = _row(area, name)
    _seed(contender)
    work = row.contenders[contender]()
    if inspect.isgenerator(work):
        _cleanups.callback(next, work, None)
        work = next(work)
    _prepared[contender] = work
    start = time.perf_counter()
    result = work()
    _synchronize()
    seconds = time.perf_counter() - start
    verdict = row.check(result)
    if verdict is not None and not verdict:
        raise AssertionError("The result failed the row's check.")
    if not row.multiprocess:
        # The cores of a virtual machine differ in speed from moment to moment, so rivals share one.
        cores = os.sched_getaffinity(0)
        _cleanups.callback(_run_on, cores)
        _run_on({max(cores)})
    return seconds


def time_round(contender, seconds, cpu_time):
    """Call a prepared contender for about ``seconds``, and return the mean time of a call."""
    work = _prepared[contender]
    clock = time.process_time if cpu_time else time.perf_counter
    calls, burst, start = 0, 1, clock()
    while True:
        # Bursts keep the cost of reading the clock out of calls that take microseconds.
        for _ in range(burst):
            work()
        _synchronize()
        calls += burst
        elapsed = clock() - start
        if elapsed >= seconds:
            return elapsed / calls
        burst = max(1, min(calls, int((seconds - elapsed) * calls / max(elapsed, 1e-9))))


def measure(area, name, contender):
    """Return a contender's own measurement, and its remark."""
    _seed(contender)
    result = _row(area, name).contenders[contender]()
    number, remark = result if isinstance(result, tuple) else (result, "")
    return float(number), remark


def clean_up():
    """Release everything that was prepared."""
    _prepared.clear()
    _cleanups.close()
    gc.collect(1)
