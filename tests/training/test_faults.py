import errno
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest

from rollick.training import Run, resume
from rollick.training.interrupts import Interrupted
from tests.training.short_runs import checkpoints, every_file, results, short, stop_at, stopped
from tests.training.users_envs import PREFIX

FILE_EVENTS = {"open", "os.rename", "os.remove", "os.mkdir", "os.rmdir"}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return results(short("dqn", tmp_path_factory.mktemp("unbroken")).path)


@pytest.fixture
def halfway(tmp_path):
    """A run with checkpoints at 256 and 320 of its 640 frames."""
    return stopped("dqn", tmp_path / "run", share=0.5, checkpoint_every=128)


def work_until_killed(path, moment):
    """Start or resume a run, and die just before one of its operations on files. Most are part of a save."""
    events = itertools.count()

    def count(event, arguments):
        ours = event in FILE_EVENTS and (event in ("os.remove", "os.rmdir") or str(path) in str(arguments[0]))
        if ours and next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    if (path / "config.toml").exists():
        resume(path)
    else:
        short("dqn", path, checkpoint_every=32)


@pytest.mark.parametrize("seed", [0, 1])
def test_sigkill_at_any_moment_resumes_to_the_same_result(seed, tmp_path, unbroken, in_new_process):
    moments = random.Random(seed)
    path, kills, kills_within_a_save = tmp_path / "run", 0, 0
    while (code := in_new_process(work_until_killed, path, moments.randrange(10 if kills < 2 else 250))) != 0:
        assert code == -signal.SIGKILL
        kills += 1
        kills_within_a_save += any(
            not (save / "manifest.json").exists() for save in path.glob("checkpoints/*")
        )
    assert kills >= 10
    assert kills_within_a_save >= 3
    assert results(path) == unbroken
    assert Run(path).summary["frames"] == 640
    assert not list(path.glob("checkpoints/refused-*"))


def resume_with_room_for(path, nbytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, nbytes))
    with pytest.raises(OSError, match="too large"):
        resume(path)


def test_a_write_that_fails_halfway_loses_no_checkpoint(halfway, unbroken, in_new_process):
    before = every_file(halfway / "checkpoints")
    assert in_new_process(resume_with_room_for, halfway, max(map(len, before.values())) // 2) == 0
    assert every_file(halfway / "checkpoints") == before
    assert results(resume(halfway).path) == unbroken


def test_a_full_disk_is_noticed_before_writing(halfway, monkeypatch):
    before = every_file(halfway / "checkpoints")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(OSError, match="--no-save-buffer") as raised:
        resume(halfway)
    assert raised.value.errno == errno.ENOSPC
    assert every_file(halfway / "checkpoints") == before
    assert checkpoints(halfway) == ["000000000256", "000000000320"]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)


def from_the_future(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))


@pytest.mark.parametrize(
    ("pattern", "spoil"),
    [
        ("*/state.safetensors", flip_a_bit),
        ("*/state.json", os.remove),
        ("*/buffer/*/*.json", flip_a_bit),
        ("manifest.json", lambda file: file.write_text("")),
        ("manifest.json", from_the_future),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pattern, spoil, halfway, unbroken):
    file = min((halfway / "checkpoints" / "000000000320").glob(pattern))
    spoil(file)
    with pytest.warns(UserWarning, match=f"earlier checkpoint 000000000256.*{file.name}"):
        resume(halfway)
    assert results(halfway) == unbroken


def test_with_only_damaged_checkpoints_nothing_is_touched(halfway):
    for file in halfway.glob("checkpoints/*/*/state.safetensors"):
        flip_a_bit(file)
    before = every_file(halfway)
    with pytest.raises(ValueError, match=r"No checkpoint .* can be used.*state\.safetensors is damaged"):
        resume(halfway)
    assert every_file(halfway) == before


def test_metrics_are_restored_from_the_checkpoint(halfway, unbroken):
    (halfway / "metrics.csv").write_text("frames,episodes\n48,")
    assert results(resume(halfway).path) == unbroken


def expect_to_be_locked_out(path):
    with pytest.raises(RuntimeError, match="Another process is training"):
        resume(path)


def test_two_processes_cannot_write_to_one_run(halfway, in_new_process):
    codes = []

    def intrude(status):
        if not codes:
            codes.append(in_new_process(expect_to_be_locked_out, halfway))

    resume(halfway, on_progress=intrude)
    assert codes == [0]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def insist(status):
        for _ in range(2):
            stop_at(0.5)(status)

    with pytest.raises(Interrupted, match="no new checkpoint"):
        short("ppo", tmp_path, on_progress=insist)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_run_that_fails_at_once_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError, match="wheel"):
        short("ppo", tmp_path / "new" / "run", PREFIX + "Broken")
    assert list(tmp_path.iterdir()) == []
