"""Training on an accelerator: a simulated one here, and CUDA where there is one."""

import warnings
from pathlib import Path

import gymnasium
import pytest
import torch
from safetensors.torch import load_file
from tensordict import TensorDict

from rollick.data import Bounded, Categorical, Composite
from rollick.envs import EnvBase
from rollick.training import resume
from rollick.training.algorithms import ALGORITHMS
from tests import simulated_device
from tests.training import toy_tasks as toys
from tests.training import toy_teams
from tests.training.short_runs import OFF_POLICY, OFFLINE, built, results, short, stopped, usual_env
from tests.unavailable_libraries import UNAVAILABLE_LIBRARIES


class Doubles(toys.Aim):
    """Shows and takes float64."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), float)
    action_space = gymnasium.spaces.Box(2, 6, (1,), float)


class DrawsOnTheDevice(EnvBase):
    def __init__(self, device):
        super().__init__(device=device)
        self.observation_spec = Composite(pixels=Bounded(0, 255, (40, 40, 3), dtype=torch.uint8))
        self.action_spec = Categorical(2)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict):
        return TensorDict(pixels=torch.full((40, 40, 3), 9, dtype=torch.uint8, device=self.device))

    def _step(self, tensordict):
        reward = tensordict["action"].float().reshape(1)
        return self._reset(None).update({"reward": reward, "terminated": reward > 0})


def cases():
    has_minari = "minari" not in UNAVAILABLE_LIBRARIES
    yield from ((name, usual_env(name), {}) for name in ALGORITHMS if has_minari or name not in OFFLINE)
    yield "ppo", Doubles, {"recurrent_size": 2}
    yield "ppo", toys.Mixed, {}
    yield "sac", Doubles, {"buffer_storage": "device"}
    yield "dqn", toys.Masked, {"prioritized": True, "n_steps": 2, "distributional": True, "max_return": 4}
    if "pettingzoo" not in UNAVAILABLE_LIBRARIES:
        yield "ppo", toy_teams.Leavers, {}


def train_and_resume(folder, algorithm, env, settings):
    frames = 6 if algorithm in OFFLINE else 160
    settings = {"total_frames": frames, "eval_every": frames // 2, "eval_episodes": 1} | settings
    whole = short(algorithm, Path(folder, "whole"), env, **settings)
    path = stopped(algorithm, Path(folder, "broken"), env, share=0.55, **settings)
    assert results(resume(path, trust=True).path) == results(whole.path), (algorithm, env)
    return whole


def train_on_pictures_from(device, folder):
    was_deterministic = torch.backends.cudnn.deterministic
    for algorithm in ("ppo", "dqn"):
        drawn = {
            "env_kwargs": {"device": device},
            "steps_per_batch": 4,
            "frame_stack": 1,
            "eval_max_steps": 2,
        }
        drawn |= {"warmup_frames": 8, "updates_per_frame": 0.1} if algorithm == "dqn" else {}
        drawn |= {"device": device, "total_frames": 32, "eval_every": 16}
        train_and_resume(Path(folder, algorithm), algorithm, DrawsOnTheDevice, drawn)
    assert torch.backends.cudnn.deterministic == was_deterministic


def update_without_waiting():
    for algorithm, env, settings in cases():
        warm_up = {"warmup_frames": 0} if algorithm in OFF_POLICY else {}
        with built(algorithm, env, device="sim", **settings, **warm_up) as loop:
            waits, update = [], loop.learner._update

            def counted(*arguments, waits=waits, update=update):
                with simulated_device.counting() as counts:
                    result = update(*arguments)
                waits.append(counts["waits"] + counts["to host"] - counts["non-blocking to host"])
                return result

            loop.learner._update = counted
            while loop.learner.updates < max(stage.every for stage in loop.learner.stages):
                loop.advance()
            # A GRU asks where episodes start, so that it can run each stretch between them in one call.
            assert waits and max(waits) == (2 if loop.agent.state_size else 0), (algorithm, waits)
            assert all(optimizer.state for optimizer in loop.learner.optimizers)


def all_on_the_simulated_device(folder):
    warnings.simplefilter("ignore")
    update_without_waiting()
    for number, (algorithm, env, settings) in enumerate(cases()):
        train_and_resume(Path(folder, str(number)), algorithm, env, settings | {"device": "sim"})
    train_on_pictures_from("sim", folder)


@pytest.mark.parametrize("float64", [True, False])
def test_every_algorithm_trains_and_resumes_on_a_device(float64, tmp_path, dataset):
    simulated_device.run(all_on_the_simulated_device, str(tmp_path), float64=float64)


@pytest.mark.cuda
@pytest.mark.parametrize(("algorithm", "env", "settings"), list(cases()))
def test_on_cuda_a_run_resumes_and_graphs_change_nothing(algorithm, env, settings, tmp_path, dataset):
    plain, graphed = (
        train_and_resume(
            tmp_path / str(graphs), algorithm, env, settings | {"device": "cuda", "cuda_graph": graphs}
        )
        for graphs in (False, True)
    )
    weights = (load_file(run.path / "policy.safetensors") for run in (plain, graphed))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
def test_pictures_that_are_drawn_on_cuda(tmp_path):
    train_on_pictures_from("cuda", tmp_path)


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [{"processes": 2}, {"collector": "processes"}])
def test_workers_collect_for_a_learner_on_cuda(workers, tmp_path):
    assert short("sac", tmp_path, device="cuda", **workers).finished
