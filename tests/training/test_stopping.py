"""However a run is asked to stop, it leaves a checkpoint that resumes to the same bytes."""

import errno
import os
import signal
import subprocess
import sys
import time

import pytest

from rollick.training import Callback, Run, resume
from rollick.training.interrupts import Interrupted
from tests.training.short_runs import checkpoints, results, short
from tests.training.users_envs import PREFIX

SIGNALS = [
    getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")
]
ERRORS = [
    ValueError("a slip"),
    SystemExit(),
    KeyboardInterrupt(),
    OSError(errno.EIO, "the terminal has closed"),
]
SETTINGS = {"capture": False, "total_frames": 32 * 22}


class Stopper(Callback):
    def __init__(self, stop):
        self.stop = stop

    def on_batch(self, status):
        self.stop()


def raising(error):
    def stop():
        raise error

    return stop


def stop_in_every_way(folder, workers):
    """Stop after every batch, each time in another way, and go on."""
    os.setsid()  # so that the group holds only this process and its workers
    for number in SIGNALS[2:]:
        signal.signal(number, signal.SIG_DFL)
    ways = [(raising(error), type(error)) for error in ERRORS]
    for send in (os.kill, os.killpg):
        ways += [
            (lambda send=send, number=number: send(os.getpid(), number), Interrupted) for number in SIGNALS
        ]
    for batches, (stop, error) in enumerate(ways, start=1):
        with pytest.raises(error):
            if batches == 1:
                short("dqn", folder / "broken", callbacks=[Stopper(stop)], **SETTINGS, **workers)
            resume(folder / "broken", callbacks=[Stopper(stop)])
        assert int(checkpoints(folder / "broken")[-1]) == 32 * batches
    assert results(resume(folder / "broken").path) == results(
        short("dqn", folder / "whole", **SETTINGS, **workers).path
    )


@pytest.mark.parametrize("workers", [{}, {"processes": 2}, {"collector": "processes"}])
def test_each_way_of_stopping_with_each_kind_of_worker(workers, tmp_path, in_new_process):
    assert in_new_process(stop_in_every_way, tmp_path, workers) == 0


def test_a_closed_pipe_leaves_a_checkpoint(tmp_path):
    line = "-m rollick train ppo CartPole-v1 --total-frames 30k --epochs 1 --no-capture --out ~/run"
    with subprocess.Popen(
        [sys.executable, *line.split()], stderr=subprocess.PIPE, env=os.environ | {"HOME": str(tmp_path)}
    ) as process:
        while not process.stderr.readline().startswith(b"Training in"):
            assert process.poll() is None
        process.stderr.close()
    assert process.returncode == 141
    assert 0 < int(checkpoints(tmp_path / "run")[-1]) < 30_000 and not Run(tmp_path / "run").finished


def test_a_second_signal_stops_a_run_that_is_stuck(tmp_path, monkeypatch):
    def hang():
        os.kill(os.getpid(), signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)  # an echo, as from `timeout`
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    monkeypatch.setattr("rollick.training.interrupts._SECONDS_OF_ECHO", 0.2)
    monkeypatch.setattr("rollick.training.interrupts._SECONDS_OF_SILENCE", 0)
    with pytest.warns(UserWarning, match="A second signal"), pytest.raises(Interrupted, match="at once"):
        short("ppo", tmp_path, callbacks=[Stopper(hang)], capture=False)


def test_a_stuck_worker_is_replaced_or_named(tmp_path):
    options = {"processes": 2, "timeout": 3, "total_frames": 64, "capture": False}
    run = short(
        "ppo",
        tmp_path / "a",
        PREFIX + "DiesOnce",
        env_kwargs={"mark": str(tmp_path / "died")},
        max_restarts=1,
        **options | {"timeout": 0},
    )
    assert run.finished and (tmp_path / "died").exists()
    with pytest.raises(Exception, match="stuck"):
        short("ppo", tmp_path / "b", PREFIX + "Stuck", **options)


@pytest.mark.parametrize(("before", "after"), [(0, 2), (2, 1), (2, 0)])
def test_a_resumed_run_may_change_its_processes(before, after, tmp_path):
    options = {"capture": False, "total_frames": 96}
    with pytest.raises(SystemExit):
        short("ppo", tmp_path / "broken", callbacks=[Stopper(sys.exit)], processes=before, **options)
    resumed = resume(tmp_path / "broken", processes=after)
    assert results(resumed.path) == results(short("ppo", tmp_path / "whole", **options).path)
