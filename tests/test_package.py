"""The promises that the package as a whole keeps."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.public_api import SAVED, grouped

ROOT = Path(__file__).parents[1]


def test_nothing_public_has_gone_or_changed():
    present = {head: set(parts) for head, parts in grouped().items()}
    broken = [
        (head, part) for head, parts in SAVED.items() for part in parts if part not in present.get(head, ())
    ]
    assert not broken, "Programs rely on these, so they must stay."
    assert present == SAVED, "Something new is public. If that is meant, run: python -m tests.public_api"


def test_importing_changes_no_global_state_and_a_rollout_needs_no_numba():
    code = """
import logging, multiprocessing, signal, sys, warnings
import gymnasium, tensordict, tensordict.nn, torch

def state():
    return (
        multiprocessing.get_start_method(allow_none=True), torch.get_num_threads(), torch.get_rng_state().tolist(),
        list(warnings.filters), list(logging.root.handlers), signal.getsignal(signal.SIGINT),
    )

before = state()
import rollick.collectors, rollick.data, rollick.envs, rollick.modules, rollick.objectives, rollick.training
assert state() == before
rollick.envs.GymEnv("CartPole-v1").rollout(3)
assert not {"numba", "ray", "torchrl"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_training_never_imports_the_compiler_itself(tmp_path):
    code = """
import sys
import tensordict, tensordict.nn, torch

# tensordict imports the compiler. From here on, any import of it raises.
sys.modules["torch._dynamo"] = None
del torch._dynamo
torch.manual_seed = torch.random.manual_seed  # without the compiler's wrapper
import rollick

for algorithm, frames in ("ppo", 512), ("dqn", 1280):
    rollick.train(algorithm, "CartPole-v1", out=algorithm, total_frames=frames, eval_episodes=1)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs git's list of the project's files")
def test_the_distributions_hold_the_projects_files_and_no_stray_one(tmp_path):
    listed = subprocess.run(["git", "ls-files"], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    ours = {name for name in listed.splitlines() if (ROOT / name).exists()}
    strays = """notes.txt try.py .env lander.gif first/config.toml shared/notes.md examples/runs/a/metrics.csv
        docs/notes.txt tests/policy.pt2 benchmarks/log.txt src/rollick/cli/commands.py.orig"""
    for name in [*ours, *strays.split()]:
        copy = tmp_path / "checkout" / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / (name if name in ours else "LICENSE"), copy)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-d", tmp_path], cwd=tmp_path / "checkout", check=True
    )
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as source:
        packed = {name.partition("/")[2] for name in source.getnames()}
    assert packed == {name for name in ours if not name.startswith(".")} | {".gitignore", "PKG-INFO"}
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {f"src/{name}" for name in wheel.namelist() if ".dist-info/" not in name}
    assert packed == {name for name in ours if name.startswith("src/")}


def test_the_wheel_is_pure_and_trains_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [wheel] = tmp_path.glob("rollick-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site" / "rollick" / "py.typed").exists()
    # Without `site`, the checkout's editable install is out of sight.
    paths = [str(tmp_path / "site"), sysconfig.get_path("purelib")]
    code = f"import sys; sys.path[:0] = {paths}; from rollick.cli import main; sys.exit(main())"
    arguments = [
        "train",
        "ppo",
        "CartPole-v1",
        "--total-frames",
        "256",
        "--eval-episodes",
        "1",
        "--out",
        "run",
    ]
    subprocess.run([sys.executable, "-S", "-c", code, *arguments], cwd=tmp_path, check=True)
    assert "epochs = 20" in (tmp_path / "run" / "config.toml").read_text()  # from the preset
