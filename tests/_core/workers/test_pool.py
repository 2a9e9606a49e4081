"""What holds for the workers of a `ParallelEnv` and of a collector alike."""

import os
import random
import signal
import socket
import sys
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from rollick._core.saving.states import load_state, save_state
from rollick._core.workers import cores
from rollick._core.workers.channel import Channel
from rollick._core.workers.processes import ProcessPool
from rollick.collectors import Collector, MultiSyncCollector
from rollick.data import Unbounded
from rollick.envs import EnvBase, ParallelEnv
from tests import simulated_device
from tests.envs.faulty_envs import Faulty, is_running


class Dice(EnvBase):
    """Shows a draw from each global generator, an accelerator's included. Make it only in a worker."""

    def __init__(self):
        super().__init__()
        simulated_device.install()
        self.observation_spec, self.action_spec = Unbounded((4,)), Unbounded((1,))

    def _reset(self, tensordict):
        draws = [
            random.random(),
            np.random.rand(),
            torch.rand(()).item(),
            torch.randn((), device="sim").item(),
        ]
        return self.observation_spec.zero().set("observation", torch.tensor(draws))

    def _step(self, tensordict):
        return self._reset(None).update({"reward": torch.zeros(1), "done": torch.zeros(1, dtype=bool)})

    def _set_seed(self, seed):
        pass


def in_a_batch(processes=2):
    return Collector(ParallelEnv(2, Dice, processes=processes), frames_per_batch=6)


def in_collectors():
    return MultiSyncCollector([Dice] * 2, frames_per_batch=6)


def draws(collector):
    return collector.next()["next", "observation"]


def are_distinct(*values):
    values = torch.cat([value.flatten() for value in values])
    return len(values.unique()) == len(values)


@pytest.mark.parametrize("make", [in_a_batch, in_collectors])
def test_each_worker_has_its_own_stream_of_every_generator_from_the_seed(make, tmp_path):
    with make() as first, make() as second:
        unseeded = draws(first)[..., :3], draws(second)[..., :3]  # this device appears only after seeding
        first.set_seed(1), second.set_seed(1)
        here, seeded = torch.rand(9), draws(first)
        assert torch.equal(draws(second), seeded) and are_distinct(*unseeded, here, seeded)

        save_state(tmp_path / "state", first.state_dict())
        second.set_seed(2)
        other = draws(second)
        second.load_state_dict(load_state(tmp_path / "state"))
        assert torch.equal(draws(second), later := draws(first)) and are_distinct(seeded, other, later)


@pytest.mark.parametrize("make", [in_a_batch, in_collectors])
def test_a_state_that_has_only_torchs_generator_loads(make):
    with make() as collector:
        draws(collector)
        state = collector.state_dict()
        for worker in state.get("workers") or state["env_state_dict"]["state"]["workers"]:
            del worker["numpy"], worker["python"], worker["sim"]
        expected = draws(collector)
        collector.load_state_dict(state)
        assert torch.equal(draws(collector)[..., 2], expected[..., 2])


def test_other_processes_go_on_with_draws_that_are_new_and_repeatable():
    with in_a_batch(2) as first, in_a_batch(1) as second:
        first.set_seed(0), second.set_seed(0)
        earlier, state = draws(first), first.state_dict()
        second.load_state_dict(state)
        later = draws(second)
        second.load_state_dict(state)
        assert torch.equal(draws(second), later) and are_distinct(earlier, later)


def test_a_frozen_worker_is_stuck_even_if_it_cannot_be_sent_its_call():
    with ParallelEnv(1, Faulty, timeout=60) as env:
        [pid], pool = env.pid, env._pool
        pool.timeout = 0.2
        pool._workers[0].channel.socket.settimeout(pool.timeout)
        os.kill(pid, signal.SIGSTOP)
        while psutil.Process(pid).status() != psutil.STATUS_STOPPED:  # a signal takes effect a little later
            time.sleep(0.001)
        with pytest.raises(RuntimeError, match="env 0 is stuck"):
            env.maybe_fail(bytes(2**24))
    assert not is_running(pid)


def test_sending_memory_waits_for_no_answer_and_half_a_message_times_out():
    ours, theirs = map(partial(Channel, timeout=0.05), socket.socketpair())
    for size in (1, 1000, 1):
        ours.send("a" * size, {"x": np.arange(size), "objects": np.array([None])})
        message, arrays = theirs.receive()
        assert (len(message), arrays["x"].tolist(), list(arrays["objects"])) == (size, [*range(size)], [None])
    ours.socket.sendall((100).to_bytes(8) + b"half")
    with pytest.raises(TimeoutError):
        theirs.receive()
    ours.close(), theirs.close()


def test_macos_spawns(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert ProcessPool([], None, 0)._context.get_start_method() == "spawn"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota_limits_the_cores(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.usable_cores() == expected
    assert cores.spinning_pays(2) == (expected == 64 and sys.platform == "linux")


@pytest.mark.skipif(sys.platform != "linux", reason="workers spin only on Linux")
@pytest.mark.parametrize(("count", "workers", "spins"), [(1, 1, False), (2, 4, True), (2, 5, False)])
def test_workers_do_not_spin_on_crowded_cores(count, workers, spins, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))
    assert cores.spinning_pays(workers) == spins


@pytest.mark.skipif(sys.platform != "linux", reason="workers spin only on Linux")
def test_a_worker_that_spins_falls_asleep_and_wakes_for_the_next_call(monkeypatch):
    monkeypatch.setattr("rollick._core.workers.processes.spinning_pays", lambda _: True)
    with ParallelEnv(1, Dice) as env:
        env.rollout(20)
        worker, deadline = psutil.Process(env._pool._workers[0].process.pid), time.monotonic() + 30
        while worker.status() != psutil.STATUS_SLEEPING:
            assert time.monotonic() < deadline
        assert env.rollout(3).shape == (1, 3)
