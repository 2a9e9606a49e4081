import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import rollick
from rollick.cli import main
from rollick.training import RunGroup, compare, evaluate_seeds, resume, resume_seeds, train_seeds
from rollick.training.experiments.display import Display
from rollick.training.experiments.news import Progress
from rollick.training.runs.groups import seeds_of
from tests.training.experiments.tasks import ENV, TINY, Guess, SignalParent, Trouble, in_this_process
from tests.training.short_runs import every_file, results

FIXTURES = Path(__file__).parents[2] / "fixtures" / "experiments-v1"
FLAGS = "--total-frames 64 --num-envs 2 --steps-per-batch 16 --epochs 1 --eval-episodes 2 --no-capture"


def alone(path, seed, env="CartPole-v1", **changes):
    return results(rollick.train("ppo", env, out=path / f"alone{seed}", seed=seed, **TINY | changes).path)


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    with in_this_process():
        return train_seeds("ppo", ENV, "0-1", out=tmp_path_factory.mktemp("seeds") / "group", **TINY)


@pytest.fixture
def copy(group, tmp_path):
    return shutil.copytree(group.path, tmp_path / "copy")


def test_each_seed_equals_its_own_run_with_capture_too(tmp_path):
    options = TINY | {"capture": True, "total_frames": 160}
    runs = train_seeds("ppo", "CartPole-v1", [3, 7], jobs=2, out=tmp_path / "group", **options).runs
    for seed in (3, 7):
        assert results(runs[seed].path) == alone(tmp_path, seed, **options)
        assert runs[seed].settings == rollick.training.Run(tmp_path / f"alone{seed}").settings
    assert results(runs[3].path) != results(runs[7].path)


@in_this_process()
def test_the_command_finishes_only_what_is_left_and_the_others_take_its_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(line):
        assert main(line.split()) == 0
        return capsys.readouterr()

    folder = "runs/ppo-CartPole-v1-seeds"
    command(f"train ppo CartPole-v1 --seeds 1-1 {FLAGS}")
    first = every_file(Path(folder, "seed1"))
    out, err = command(f"train ppo CartPole-v1 --seeds 0 1 --jobs 2 {FLAGS}")
    assert re.fullmatch(
        rf"Training 2 seeds in {folder}, 2 at a time \(1 finished before\)\n\[2/2\] seed0: return .*\n", err
    )
    assert every_file(Path(folder, "seed1")) == first
    assert re.search(r"\n0 +[\d.]+\n1 +[\d.]+\nMean return [\d.]+ over 2 seeds \(too few", out)
    assert command(f"resume {folder}").out == out
    assert command(f"eval {folder}").out == out.partition("\n")[2]
    assert command(f"plot {folder}").out == "Wrote learning.png\n"
    out, err = command(f"compare {folder} --target 9 --out table.md")
    assert "ppo-CartPole-v1-seeds  " in out and "Reached 9" in out and "Too few seeds" in err


def test_failed_seeds_do_not_stop_the_others_and_are_reported(group, tmp_path):
    with (
        pytest.warns(UserWarning) as caught,
        pytest.raises(RuntimeError, match="2 of 3 seeds failed") as failure,
    ):
        train_seeds("ppo", Guess, [1, 2, 0], out=tmp_path, callbacks=[Trouble()], jobs=2, **TINY)
    assert re.search(r"seed1: KeyError: 'wheel'\n  seed2: Its process died \(SIGKILL", str(failure.value))
    assert "in on_start" in str(failure.value.__cause__)
    assert [str(each.message) for each in caught].count("Every seed says this.") == 1
    assert results(tmp_path / "seed0") == results(group.path / "seed0")
    with pytest.warns(UserWarning) as caught:
        assert list(compare(tmp_path).groups[0].returns) == [0]
    assert re.search("no run for seed 1.*not finished.*seed2", " ".join(str(each.message) for each in caught))


def test_a_signal_saves_each_run_and_resume_ends_the_same(tmp_path):
    options = TINY | {"total_frames": 128}
    with pytest.raises(KeyboardInterrupt, match="with a checkpoint") as stop:
        stopper = SignalParent(os.getpid(), "seed0", signal.SIGTERM, 2)
        train_seeds("ppo", "CartPole-v1", "0-1", out=tmp_path / "group", callbacks=[stopper], **options)
    assert "rollick resume" in stop.value.__notes__[0]
    [begun] = RunGroup(tmp_path / "group").runs.values()
    assert not begun.finished and (begun.path / "policy.safetensors").exists()
    with in_this_process():
        runs = resume_seeds(tmp_path / "group").runs
    assert [results(run.path) for run in runs.values()] == [
        alone(tmp_path, seed, **options) for seed in (0, 1)
    ]


def test_a_killed_parent_leaves_no_process_and_the_same_call_finishes_what_is_left(group, copy):
    shutil.rmtree(copy / "seed1")
    code = f"""
import os, signal
from rollick.training import train_seeds
from tests.training.experiments.tasks import ENV, TINY, SignalParent
killer = SignalParent(os.getpid(), "seed1", signal.SIGKILL, 60)
train_seeds("ppo", ENV, "0-1", out={str(copy)!r}, callbacks=[killer], **TINY)
"""
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as parent:
        assert parent.wait(300) == -signal.SIGKILL
    family = [each for each in psutil.process_iter() if session_of(each) == parent.pid]
    assert all(each.status() == "zombie" for each in psutil.wait_procs(family, timeout=10)[1])
    first = every_file(copy / "seed0")
    assert [run.finished for run in RunGroup(copy).runs.values()] == [True, False]
    with in_this_process():
        again = train_seeds("ppo", ENV, "0-1", out=copy, **TINY)
    assert every_file(again.path / "seed0") == first
    assert results(again.path / "seed1") == results(group.path / "seed1")


def session_of(process):
    try:
        return os.getsid(process.pid)
    except OSError:
        return None


@in_this_process()
def test_the_folder_is_data(copy, tmp_path):
    for call in (resume_seeds, evaluate_seeds):
        with pytest.raises(PermissionError, match="--trust"):
            call(copy)
    assert list(evaluate_seeds(copy, trust=True)) == [0, 1]
    config = copy / "seed1" / "config.toml"
    config.write_text(config.read_text().replace(ENV, "py:planted:make"))
    with pytest.raises(RuntimeError, match=r"seed1: .*another run, with env = 'py:planted:make'"):
        train_seeds("ppo", ENV, "0-1", out=copy, **TINY)
    (copy / "seed2").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="seed2 is a link"):
        train_seeds("ppo", ENV, "0-2", out=copy, **TINY)


def test_other_settings_are_refused_and_change_nothing(copy):
    before = every_file(copy)
    for changes, message in [
        ({"gamma": 0.5}, "gamma = 0.99, not 0.5"),
        ({"total_frames": 99}, "rollick resume"),
    ]:
        with pytest.raises(FileExistsError, match=message):
            train_seeds("ppo", ENV, "0-2", out=copy, **TINY | changes)
    for changes, message in [
        ({"gamma": 0.5}, "gamma = 0.99, not 0.5"),
        ({"total_frames": 9}, "already done 64"),
    ]:
        with pytest.raises(ValueError, match=message):
            resume_seeds(copy, trust=True, **changes)
    with pytest.raises(FileExistsError, match="holds a group of seeds"):
        rollick.train("ppo", ENV, out=copy)
    with pytest.raises(FileNotFoundError, match="resume_seeds"):
        resume(copy)
    assert every_file(copy) == before


def test_a_change_that_comes_too_late_for_a_seed_is_named(copy):
    with pytest.warns(UserWarning, match="eval_episodes has no effect on the seeds that have finished"):
        resume_seeds(copy, trust=True, eval_episodes=5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ppo CartPole-v1 --seeds 5", "could be a count or a seed"),
        ("train ppo CartPole-v1 --seeds 4-0", "goes upwards"),
        ("train ppo CartPole-v1 --seeds 0-999999999999", "10,000 seeds"),
        ("train ppo CartPole-v1 --seeds -1", "a range or a list"),
        ("train ppo CartPole-v1 --seeds 0-1 --seed 2", "Keep one"),
        ("train ppo CartPole-v1 --seeds 0-1 --jobs 0", "jobs must be between 1"),
        ("train ppo CartPole-v1 --jobs 2", "Add --seeds"),
        ("train ppo CartPole-v9 --seeds 0-1", "Did you mean"),
        ("train dqn Pendulum-v1 --seeds 0-1", "discrete"),
        ("train ppo CartPole-v1 --seeds 0-1 --cluster local --collector ray", "Drop one"),
        ("train ppo CartPole-v1 --seeds 0-0 --device gpu", "cannot use the device"),
    ],
)
@in_this_process()
def test_a_mistake_gets_one_message_and_leaves_nothing(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(line.split()) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("given", ["0-2,5", "5, 0 1 2", "0–2;5", "[0..2, 5]", "0 - 2, 5, 5", (5, 0, 1, 2)])
def test_seeds_are_read_as_people_write_them(given):
    assert seeds_of(given) == [0, 1, 2, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "newer"),
        ("[", "damaged"),
        ('{"format_version": 1, "seeds": ["../x"]}', "damaged"),
    ],
)
def test_a_newer_or_damaged_index_is_refused_by_name(text, message, tmp_path):
    (tmp_path / "seeds.json").write_text(text)
    with pytest.raises(ValueError, match=rf"seeds\.json.*{message}"):
        resume_seeds(tmp_path)


@in_this_process()
def test_a_saved_group_opens_and_goes_on(tmp_path):
    path = shutil.copytree(FIXTURES / "seeds", tmp_path / "seeds")
    assert json.loads((path / "seeds.json").read_text())["format_version"] == 1
    saved = {seed: run.summary["eval_return_mean"] for seed, run in RunGroup(path).runs.items()}
    assert {seed: evaluation.mean for seed, evaluation in evaluate_seeds(path).items()} == saved
    with pytest.warns(UserWarning, match="total_frames goes from 64 to 96"):
        runs = resume_seeds(path, total_frames=96, jobs=2).runs
    assert {seed: run.summary["frames"] for seed, run in runs.items()} == {0: 96, 1: 96}


def test_a_terminal_gets_a_bar_for_each_run_and_its_cursor_back(monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    display = Display(True)
    display.begin("In [red]a[/red]\x1b[2J", 1, 4)
    display.update("seed1", Progress(500, 1000, 21.0))
    display.update("seed2", None)
    display.refresh()
    display.close()
    for text in (
        r"In [red]a[/red]\x1b[2J",
        "1 of 4 done",
        "seed1  500 frames  return 21.0",
        "seed2  starting",
        "\x1b[?25h",
    ):
        assert text in screen.getvalue()
    assert sys.stderr is screen
