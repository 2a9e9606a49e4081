import subprocess
import sys

from rollick.cli import main

SCRIPT = """
import importlib.util
import sys

import package
import rollick
import torchrl.objectives.sac

if __name__ == "__main__":
    from torchrl.envs import ParallelEnv

    assert torchrl is rollick and torchrl.objectives.sac.SACLoss is rollick.objectives.SACLoss
    assert importlib.util.find_spec("torchrl.envs.libs.brax") is None
    with ParallelEnv(1, package.make) as env:
        print(env.rollout(2).shape[1], sys.argv[1:])
    try:
        from torchrl.envs.libs.brax import BraxEnv
    except ImportError as error:
        print(error)
    sys.exit(7)
"""
PACKAGE = """
def make():
    from torchrl.envs.libs.gym import GymEnv

    assert GymEnv.__module__.startswith("rollick")
    return GymEnv("CartPole-v1")
"""


def test_a_script_its_packages_and_its_workers_get_rollick(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "package.py").write_text(PACKAGE)
    command = [sys.executable, "-m", "rollick", "run", tmp_path / "script.py", "--my_flag", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 7, result.stderr
    steps, refusal = result.stdout.splitlines()
    assert steps == "2 ['--my_flag', '--help']"
    assert refusal.startswith("torchrl.envs.libs.brax is not in rollick. Use GymWrapper")


def test_a_script_that_is_missing_or_lies_beside_torchrl_is_refused(tmp_path, capsys):
    assert main(["run", str(tmp_path / "script.py")]) == 1
    (tmp_path / "script.py").touch()
    (tmp_path / "torchrl.py").touch()
    assert main(["run", str(tmp_path / "script.py")]) == 1
    assert main(["run"]) == 2
    errors = capsys.readouterr().err
    assert "There is no script" in errors and "torchrl.py before rollick" in errors and "SCRIPT" in errors
