import io
import os
import re
import signal
import subprocess
import sys

import gymnasium
import pytest

import rollick
from rollick.cli import main
from rollick.cli.arguments import parse
from rollick.cli.terminal import error_message, show_warning
from rollick.training import Run, Status
from rollick.training.algorithms import ALGORITHMS
from rollick.training.progress import ProgressDisplay
from rollick.training.runs.config import make_settings
from tests.training.users_envs import PREFIX
from tests.unavailable_libraries import require_library

TINY = "--total-frames 64 --num-envs 2 --steps-per-batch 16 --epochs 1 --eval-episodes 3"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and returns its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line: (main(line.split(" ")), *capsys.readouterr())


def test_train_then_eval_plot_export_and_resume(command, tmp_path):
    status, out, err = command(f"train ppo CartPole-v1 --out run {TINY}")
    assert status == 0
    assert re.fullmatch(r"Trained 64 frames in .* run\n(Mean return .* over 3 episodes \(95% .*\)\n)", out)
    assert re.search(r"\n 50%  32 frames  [\d,]+/s.* left\n100%  64 frames", err)
    assert "\x1b" not in err
    assert command("eval run")[1] == out.partition("\n")[2]
    assert command("plot run")[:2] == (0, "Wrote learning.png\n")
    assert "float32[rows, 4]" in command("export run policy.pt2")[1]
    assert {path.name for path in tmp_path.iterdir()} == {"run", "learning.png", "policy.pt2"}
    assert "already finished" in command("resume run")[2]
    status, out, err = command("resume run --total-frames 1e2")
    assert err.startswith("warning: total_frames goes from 64 to 100")
    assert out.startswith("Trained 128 frames")


def test_an_old_config_is_warned_of_once(command, tmp_path):
    (tmp_path / "old.toml").write_text("format_version = 1")
    assert command(f"train ppo CartPole-v1 --config old.toml {TINY}")[2].count("keeps the rules") == 1


@pytest.mark.parametrize(
    "flags",
    [
        "--total-frames 1000 --hidden-sizes 4 5 --no-save-buffer --tensorboard",
        "--total_frames=1e3 --hidden_sizes 4,5 --save-buffer false --tensorboard yes",
        "--total-frames 1_000 --hidden-sizes [4,5] --no_save_buffer --tensorboard=True",
    ],
)
def test_flags_are_read_as_people_write_them(flags):
    settings = make_settings("ppo", "x", parse(["train", "ppo", "x", *flags.split()]).settings)
    found = (settings.total_frames, settings.hidden_sizes, settings.save_buffer, settings.tensorboard)
    assert found == (1000, (4, 5), False, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train ppo", "required: ENV"),
        ("train pop CartPole-v1 --gamma 0.9", "Did you mean 'ppo'?"),
        ("train ppo CartPole-v9", "Did you mean 'CartPole-v"),
        ("train ppo \x1b[2J[red]", r"'\x1b[2J[red]'"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'?"),
        ("train ppo CartPole-v1 --lr 0.1", "Did you mean '--learning-rate'?"),
        ("train ppo CartPole-v1 --hidden-sizes 1,024", "no thousands separator"),
        ("train iql Pendulum-v1 --dataset absent-v0", "minari download"),
        ("train ppo CartPole-v1 --seed -1", "seed must be between 0 and"),
        ("train ppo CartPole-v1 --total-frames 100,000", "such as 100000"),
        ("train ppo CartPole-v1 --config \x1bnone.toml", r"No such file or directory: \x1bnone.toml"),
        ("train ppo CartPole-v1 --device gpu", "cannot use the device 'gpu'"),
        ("train ppo CartPole-v1 --processes 9", "num_envs is only 8"),
        ("train dqn Pendulum-v1 --out a/b", "discrete"),
        ("train cql Pendulum-v1", "--dataset"),
        ("train td3bc CartPole-v1 --dataset any-v0", "or with a dataset bc, cql or iql"),
        ("resume nowhere", "does not exist"),
        ("eval .", "not a run folder"),
        (f"check {PREFIX}Unseeded", "ignores its seed"),
        (f"check {PREFIX}OutOfBounds", "breaks its specs"),
    ],
)
def test_a_mistake_prints_one_message_and_leaves_nothing(line, message, command, tmp_path):
    if "minari" in message:
        require_library("minari")
    status, _, err = command(line)
    assert status != 0
    assert re.fullmatch(r"error: [^\n]*\n", err)
    assert message in err
    assert list(tmp_path.iterdir()) == []


def test_an_error_in_a_users_env_gives_its_place_and_on_request_its_traceback(command):
    status, _, err = command(f"train ppo {PREFIX}Broken")
    assert status == 1
    assert re.search(r"error: KeyError: 'wheel' \(from .*users_envs.py, line \d+\)", err)
    with pytest.raises(KeyError):
        command(f"train ppo {PREFIX}Broken --traceback")


@pytest.mark.parametrize("env", ["py:my_maze:make", "my_maze:CartPole-v1"])
def test_a_saved_run_imports_a_module_only_on_trust(env, command, tmp_path, monkeypatch):
    (tmp_path / "my_maze.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
    assert command(f"train ppo {env} --out run {TINY}")[0] == 0
    del sys.modules["my_maze"]
    for line in ("eval run", "resume run --total-frames 96"):
        status, _, err = command(line)
        assert (status, "--trust" in err) == (1, True)
    assert command("plot run")[0] == 0
    assert rollick.load("run")([0, 0, 0, 0]) in (0, 1)
    assert "my_maze" not in sys.modules
    assert command("eval run --trust")[0] == 0
    del sys.modules["my_maze"]


def test_check_reports_specs_seeding_and_speed(command):
    status, out, _ = command("check CartPole-v1")
    assert status == 0
    assert re.search(
        r"observation: Bounded.*action: Categorical.*Specs: .*Seeding: .*Speed: [\d,]+ steps", out, re.S
    )


def test_a_terminal_gets_a_live_bar_and_its_cursor_back(monkeypatch, tmp_path):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen)
    display = ProgressDisplay()
    display.on_start(Status(tmp_path, 0, 1000, 0.0, None))
    for frames in (500, 1000):
        display.on_batch(Status(tmp_path, frames, 1000, frames / 100, 21.0))
    assert "500 frames  100/s  return 21.0  0:00:05 left" in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[?25hEvaluating...\n")
    assert sys.stderr is screen


@pytest.mark.parametrize("line", ["--help", "--version", "list", "train sac --help", "train sac x --tau 2"])
def test_quick_answers_import_no_torch(line):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rollick", *line.split()], capture_output=True
    )
    assert done.returncode == ("--tau" in line)
    assert not re.search(rb"\| +(torch|numpy)$", done.stderr, re.M)


def test_train_prints_nothing_after_its_result(tmp_path):
    line = [sys.executable, "-m", "rollick", "train", "ppo", "CartPole-v1", *TINY.split()]
    output = subprocess.check_output(line, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)
    assert output.splitlines()[-1].startswith("Mean return")


@pytest.mark.parametrize(("env", "gamma"), [([], 0.99), (["CartPole-v1"], 0.98)])
def test_help_shows_the_values_that_apply_in_any_code_page(env, gamma, capsys):
    with pytest.raises(SystemExit):
        main(["train", "ppo", *env, "--help"])
    text = " ".join(capsys.readouterr().out.encode("ascii").decode().split())
    assert "at the start. (above 0; default 0.001)" in text and "default linear" in text
    assert f"for each step. (between 0 and 1; default {gamma})" in text


def test_check_keeps_to_a_mask_and_says_what_an_agent_makes_of_the_env(command):
    status, out, _ = command("check py:gymnasium.envs.toy_text:TaxiEnv")
    assert status == 0
    assert "observation: 500 numbers, one-hot" in out
    assert "discrete actions, which keep to the env's mask: ppo, a2c, reinforce, dqn or sac, or with" in out


def test_list_names_every_algorithm(command):
    assert re.findall(r"^  (\w+)  ", command("list")[1], re.M) == list(ALGORITHMS)


def test_sigterm_saves_and_says_how_to_go_on(tmp_path):
    line = [
        sys.executable,
        "-m",
        "rollick",
        "train",
        "ppo",
        "CartPole-v1",
        "--total-frames",
        "1e9",
        "--out",
        "a b",
    ]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        for printed in process.stderr:
            if printed.startswith("Training in"):
                os.kill(process.pid, signal.SIGTERM)
    assert (process.returncode, printed) == (143, "To continue: rollick resume 'a b'\n")
    assert not Run(tmp_path / "a b").finished
    assert (tmp_path / "a b" / "policy.safetensors").exists()


def test_a_simulators_warning_is_shown_without_its_colours(capsys):
    with pytest.warns(UserWarning) as caught:
        gymnasium.logger.warn("The env is old.")
    show_warning(caught[0].message)
    assert capsys.readouterr().err == "warning: The env is old.\n"


def test_an_error_without_words_is_named():
    assert error_message(NotImplementedError()).startswith("error: NotImplementedError")
