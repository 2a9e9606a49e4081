import errno
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import gymnasium
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollick import envs
from rollick._core.saving.states import load_state, save_state
from rollick._core.workers.processes import worker_context
from rollick.collectors import Collector
from rollick.envs import EnvCreator, GymEnv, ParallelEnv, SerialEnv, SpecError, TransformedEnv
from tests.envs.faulty_envs import Faulty, is_running, workers
from tests.envs.toy_envs import Agents, BatchedCounter, Counter, Diary, NumpyCounter, SelfResetting, Wanderer


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = workers()
    yield
    assert workers() <= before
    gc.collect()  # a traceback may hold views of it
    assert not [area for area in psutil.Process().memory_maps() if area.path.startswith("/dev/shm/#")]


def dressed(env):
    return TransformedEnv(env, envs.Compose(envs.StepCounter(4), envs.RewardSum(), envs.InitTracker()))


MAKERS = {
    "wanderer": lambda length: dressed(Wanderer()),
    "cartpole": lambda length: GymEnv("CartPole-v1", max_episode_steps=length + 1),
    "only done": lambda length: Counter(length, "done"),
    "only terminated": lambda length: NumpyCounter(length),
    "self-resetting": lambda length: SelfResetting(length, auto_reset=True),
    "agents": lambda length: Agents((length, 3)),
    "batched": lambda length: BatchedCounter((length, 2)),
    "objects": Diary,
}


@pytest.mark.parametrize("kind", MAKERS)
@settings(max_examples=4)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(1, 4), st.integers(0, 99))
def test_it_equals_a_serial_env(kind, lengths, processes, seed):
    results = []
    for batch in (SerialEnv, partial(ParallelEnv, processes=processes)):
        env = batch(len(lengths), MAKERS[kind], create_env_kwargs=[{"length": length} for length in lengths])
        with env if kind == "wanderer" else dressed(env) as env:
            following = env.set_seed(seed)
            results.append((following, env.rollout(12, break_when_any_done=False)))
    (seed, serial), (same_seed, parallel) = results
    assert seed == same_seed
    torch.testing.assert_close(
        *(dict(steps.items(True, True)) for steps in (parallel, serial)), atol=0, rtol=0, equal_nan=True
    )
    if kind == "objects":
        assert parallel["next", "notes"] == serial["next", "notes"]


def test_a_partial_reset_attributes_and_methods():
    with ParallelEnv(3, Counter, create_env_kwargs={"length": 9}, processes=2) as env:
        step = env.rand_step(env.reset())["next"].exclude("reward")
        step["_reset"] = torch.tensor([[False], [True], [False]])
        assert env.reset(step)["observation"].flatten().tolist() == [2, 1, 2]
        assert env.resets == [1, 2, 1] and not hasattr(env, "absent")
    with ParallelEnv(2, Faulty, create_env_kwargs={"fault": "raise", "where": "call", "after": 2}) as env:
        assert env.maybe_fail("call") == [None, None]
        with pytest.raises(ZeroDivisionError):
            env.maybe_fail(where="call")
        assert env.rollout(2).shape == (2, 2)


def test_workers_see_registrations_and_the_environment_of_the_moment(monkeypatch):
    ParallelEnv(1, Counter).close()  # so that the fork server is older than both
    monkeypatch.setenv("ROLLICK_TEST_LENGTH", "3")
    spec = gymnasium.envs.registration.EnvSpec("Short-v0", "gymnasium.envs.classic_control:PendulumEnv")
    monkeypatch.setitem(gymnasium.registry, "Short-v0", spec)
    with ParallelEnv(
        2, lambda: GymEnv("Short-v0", max_episode_steps=int(os.environ["ROLLICK_TEST_LENGTH"]))
    ) as env:
        assert env.rollout(9).shape == (2, 3)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_lambda_is_wrapped_once_and_never_called_here(method):
    parent = os.getpid()

    def make():
        assert os.getpid() != parent
        return Counter()

    with ParallelEnv(3, [make, Counter, make], processes=1, mp_start_method=method) as env:
        first, plain, last = env.create_env_fn
        assert isinstance(first, EnvCreator) and first is last and plain is Counter


def test_without_wrapping_a_lambda_is_refused():
    with pytest.raises(TypeError, match=r"functools\.partial.*auto_wrap_envs=True"):
        ParallelEnv(2, lambda: Counter(), auto_wrap_envs=False)
    with ParallelEnv(1, partial(Counter, 2), auto_wrap_envs=False) as env:
        assert env.length == [2]


def test_envs_that_cannot_share_a_batch():
    with pytest.raises(SpecError, match="'observation'"):
        ParallelEnv(2, [Counter, Wanderer])
    with pytest.raises(ValueError, match="Put one outside"):
        ParallelEnv(2, lambda: TransformedEnv(Counter(), envs.VecNorm()))


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 3), (2, 0), (0, 2)])
def test_it_goes_on_bit_for_bit_with_any_number_of_processes(before, after, tmp_path):
    def collector(processes):
        batch = partial(ParallelEnv, processes=processes) if processes else SerialEnv
        return Collector(dressed(batch(3, partial(GymEnv, "CartPole-v1"))), frames_per_batch=63)

    with collector(before) as first, collector(after) as second:
        first.set_seed(0)
        first.next()
        save_state(tmp_path / "state", first.state_dict())
        second.load_state_dict(load_state(tmp_path / "state"))
        assert (first.next() == second.next()).all()


def test_the_envs_state_dicts_and_an_attribute_that_cannot_travel():
    def make(loc):
        env = TransformedEnv(Counter(), envs.ObservationNorm(loc, 1.0, ["observation"]))
        env.lock = threading.Lock()
        return env

    with (
        ParallelEnv(2, [partial(make, 1.0), partial(make, 2.0)]) as saved,
        ParallelEnv(2, partial(make, 0.0), processes=1) as env,
    ):
        with pytest.raises(TypeError, match="pickle"):
            _ = env.lock
        env.load_state_dict(saved.state_dict())
        assert env.reset()["observation"].flatten().tolist() == [2, 3]
        serial = SerialEnv(2, partial(make, 5.0))
        state = serial.state_dict()
        env.load_state_dict(state)
        assert env.reset()["observation"].flatten().tolist() == [6, 6]
        serial.load_state_dict(saved.state_dict())
        assert serial.reset()["observation"].flatten().tolist() == [2, 3]


def with_fault(options=None, **fault):
    return ParallelEnv(3, Faulty, create_env_kwargs=[{}, {}, fault], **{"processes": 3, **(options or {})})


@pytest.mark.parametrize("where", ["construction", "reset", "step"])
def test_an_exception_arrives_whole(where):
    with pytest.raises(ZeroDivisionError, match="the env's own words") as caught:
        with_fault({"processes": 1}, fault="raise", where=where).rollout(3)
    notes = "".join(caught.value.__notes__)
    assert "env 2 of the batch" in notes and "in maybe_fail" in notes


@pytest.mark.parametrize(("fault", "words"), [("die", r"env 2 died \(SIGKILL"), ("hang", "env 2 is stuck")])
def test_a_lost_worker_is_an_error(fault, words):
    env = with_fault({"timeout": 3}, fault=fault, after=2)
    with pytest.raises(RuntimeError, match=words):
        env.rollout(3)
    assert env.is_closed
    env.close()


@pytest.mark.parametrize(
    ("fault", "counts"),
    [
        ({"fault": "die", "after": 3}, [1, 2, 1, 2, 3, 4, 5, 1]),
        ({"fault": "hang", "after": 3}, [1, 2, 1, 2, 3, 4, 5, 1]),
        ({"fault": "die", "after": 5}, [1, 2, 3, 4, 1, 2, 3, 4]),  # on a batch's first step
        ({"fault": "die", "after": 2, "where": "reset"}, [1, 2, 3, 4, 5, 1, 2, 3]),
    ],
)
def test_a_replaced_worker_adds_no_invented_step(fault, counts, tmp_path):
    env = with_fault({"timeout": 3, "max_restarts": 1}, once=tmp_path / "once", **fault)
    env = TransformedEnv(env, envs.RewardSum())

    def policy(step):
        return step.set("action", step["observation"] / 10)

    with (
        Collector(env, policy, frames_per_batch=12) as collector,
        pytest.warns(RuntimeWarning, match="replaced"),
    ):
        steps = torch.cat([collector.next(), collector.next()], 1)
    seen = steps["observation"]
    assert seen.squeeze(-1).tolist() == [[1, 2, 3, 4, 5, 1, 2, 3]] * 2 + [counts]
    assert torch.equal(steps["next", "observation"], seen + 1) and torch.equal(steps["action"], seen / 10)
    assert torch.equal(steps["next", "episode_reward"], seen)
    assert torch.equal(steps["collector", "traj_ids"].diff() != 0, seen[:, 1:, 0] == 1)
    assert steps["next", "truncated"].nonzero()[:, :2].tolist() == ([[2, 1]] if fault["after"] == 3 else [])


def test_a_step_by_hand_shows_the_new_episode(tmp_path):
    with with_fault({"max_restarts": 1}, fault="die", after=2, once=tmp_path / "once") as env:
        _, step = env.step_and_maybe_reset(env.rand_action(env.reset()))
        with pytest.warns(RuntimeWarning, match="replaced"):
            step = env.rand_step(step)
    assert step["observation"].flatten().tolist() == [2, 2, 1]
    assert step["next", "observation"].flatten().tolist() == [3, 3, 2]


def test_full_shared_memory_says_what_to_do(monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    env = ParallelEnv(1, Counter)
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(RuntimeError, match="--shm-size"):
        env.rollout(2)


SCRIPT = """
import sys
from rollick.envs import ParallelEnv
from tests.envs.faulty_envs import Faulty

if {guard}:
    env = ParallelEnv(2, Faulty, create_env_kwargs=[{{}}, {{"fault": {fault!r}}}])
    print(*env.pid, flush=True)
    env.rollout(3)
"""


def script(tmp_path, fault=None, guard="__name__ == '__main__'", text=SCRIPT, **variables):
    (tmp_path / "script.py").write_text(text.format(fault=fault, guard=guard))
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], env=environment, start_new_session=True, **pipes
    )


@pytest.fixture
def short_folder():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for a socket's name
        yield folder


@pytest.mark.parametrize("ending", ["no close", "Ctrl-C", "SIGKILL"])
def test_no_worker_or_file_outlives_its_parent(ending, tmp_path, short_folder):
    fault = {"no close": None, "Ctrl-C": "hang", "SIGKILL": "hang in C"}[ending]
    parent = script(tmp_path, fault, TMPDIR=short_folder)
    pids = [int(pid) for pid in parent.stdout.readline().split()]
    assert len(pids) == 2
    if ending != "no close":
        time.sleep(0.5)
        os.killpg(parent.pid, signal.SIGINT) if ending == "Ctrl-C" else parent.kill()
    _, errors = parent.communicate(timeout=60)  # the pipes close only when every descendant has ended
    psutil.wait_procs([psutil.Process(pid) for pid in pids if is_running(pid)], timeout=5)
    assert not any(map(is_running, pids))
    assert errors.count("Traceback") == (ending == "Ctrl-C")
    assert not os.listdir(short_folder)


SIGNALLED = """
import os, signal, time
from rollick.collectors import MultiSyncCollector
from rollick.envs import ParallelEnv
from tests.envs.toy_envs import Counter

class Slow(Counter):
    def _step(self, tensordict):
        time.sleep(0.3)  # long enough for the parent to look whether its workers live
        return super()._step(tensordict)

if {guard}:
    with ParallelEnv(1, Slow) as env, MultiSyncCollector([Slow], frames_per_batch=1) as collector:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
            os.killpg(os.getpid(), number)
        env.rollout(1), collector.next()
        print(collector.state_dict()["frames"])
"""


def test_workers_outlast_signals_to_the_whole_group(tmp_path):
    assert script(tmp_path, text=SIGNALLED).communicate(timeout=120) == ("1\n", "")


def test_a_missing_main_guard_says_what_to_do(tmp_path):
    _, errors = script(tmp_path, guard="True").communicate(timeout=120)
    assert "if __name__ == '__main__'" in errors.strip().splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="the usual method differs")
def test_workers_start_as_the_program_has_chosen(monkeypatch):
    def are_forked():
        with ParallelEnv(1, Faulty) as env:
            return psutil.Process(env.pid[0]).ppid() == os.getpid()

    monkeypatch.setattr("rollick._core.workers.processes.accelerator_is_running", lambda: False)
    assert not are_forked() and not are_forked() and multiprocessing.get_start_method(allow_none=True) is None
    multiprocessing.set_start_method("fork")
    assert are_forked()
    monkeypatch.setattr("rollick._core.workers.processes.accelerator_is_running", lambda: True)
    assert not are_forked() and multiprocessing.get_start_method() == "fork"


@pytest.mark.skipif(sys.platform != "linux", reason="the usual method differs")
def test_a_library_that_makes_a_lock_has_not_chosen_to_fork(monkeypatch):
    monkeypatch.setattr("rollick._core.workers.processes.accelerator_is_running", lambda: False)
    multiprocessing.RLock()  # as a progress bar does
    assert worker_context().get_start_method() == "forkserver"
    multiprocessing.set_start_method("fork", force=True)
    assert worker_context().get_start_method() == "fork"
