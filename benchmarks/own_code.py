"""Run the examples in ``examples/own_code`` at full size, and the warehouse on Stable-Baselines3 beside ours."""

import contextlib
import importlib
import re
import shlex
import statistics
import tempfile
from pathlib import Path

from benchmarks.remote import ROOT
from rollick.cli import main as rollick
from rollick.training import Run

FOLDER = ROOT / "examples" / "own_code"
SEEDS = (0, 1, 2)


def run_commands(name, runs, training_flags=()):
    """Run the commands in an example's docstring, with ``runs`` in place of its own, and return the trained run."""
    lines = re.findall(r"^ *rollick (.*)", (FOLDER / f"{name}.py").read_text(), re.MULTILINE)
    for line in lines:
        words = [re.sub("^runs/", f"{runs}/", word) for word in shlex.split(line)]
        if words[0] == "train":
            out, words = words[-1], [*words, *training_flags]
        with contextlib.chdir(FOLDER):
            if status := rollick(words):
                raise RuntimeError(f"'rollick {line}' ended with the status {status}.")
    return Run(out, trust=True)


def peers_return(settings):
    """Train sb3-contrib's MaskablePPO with a run's settings, and return its mean over 100 episodes."""
    import torch
    from sb3_contrib import MaskablePPO
    from sb3_contrib.common.maskable.evaluation import evaluate_policy
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)
    warehouse = importlib.import_module("examples.own_code.warehouse").Warehouse
    plain = make_vec_env(warehouse, settings.num_envs, settings.seed, env_kwargs=settings.env_kwargs)
    env = VecNormalize(plain, norm_obs_keys=["stock"], gamma=settings.gamma)
    model = MaskablePPO(
        "MultiInputPolicy",
        env,
        learning_rate=lambda left: left * settings.learning_rate,
        n_steps=settings.steps_per_batch,
        batch_size=settings.batch_size,
        n_epochs=settings.epochs,
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
        clip_range=settings.clip_epsilon,
        ent_coef=settings.entropy_coeff,
        vf_coef=settings.critic_coeff,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
    ).learn(settings.total_frames)
    env.training = False
    return evaluate_policy(model, env, settings.eval_episodes)[0]


def main():
    returns = {}
    for name in sorted(path.stem for path in FOLDER.glob("*.py")):
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as runs:
                run = run_commands(name, Path(runs), ["--seed", str(seed)])
                returns.setdefault(name, []).append(run.summary["eval_return_mean"])
                if name == "warehouse":
                    returns.setdefault("warehouse, MaskablePPO", []).append(peers_return(run.settings))
    for name, values in returns.items():
        print(f"{name}: {', '.join(f'{value:.1f}' for value in values)}; mean {statistics.fmean(values):.1f}")


if __name__ == "__main__":
    main()
