"""Run folders of each format version, which every later release must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rollick
from rollick.training import Run, evaluate, export, plot, resume
from tests.fixtures import saved_envs

FIXTURES = Path(__file__).parents[2] / "fixtures"
EXPECTED = {
    name: expected
    for file in sorted(FIXTURES.glob("runs-v*/expected.json"))
    for name, expected in json.loads(file.read_text()).items()
}
"""What the release that saved each run made of it."""


@pytest.fixture
def sac(tmp_path):
    return shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")


@pytest.fixture(params=EXPECTED)
def run(request, tmp_path):
    shutil.unpack_archive(next(FIXTURES.glob(f"runs-v*/{request.param}.tar.xz")), tmp_path, filter="data")
    return Run(tmp_path / request.param)


def fixed_episodes(run):
    """Yield the first three observations of four episodes that no policy plays."""
    name = run.settings.env
    env = getattr(saved_envs, name.split(":")[-1])() if name.startswith("py:") else gymnasium.make(name)
    if not is_team(run):
        env.action_space.seed(0)
    draw = (lambda: dict.fromkeys(env.agents, 0)) if is_team(run) else env.action_space.sample
    for seed in range(4):
        first, _ = env.reset(seed=seed)
        yield [first, *(env.step(draw())[0] for _ in range(3))][:3]


def is_team(run):
    return run.settings.env.endswith("Porters")


def exported_inputs(run, observation):
    if is_team(run):
        padded = np.stack([observation["tall"], np.pad(observation["short"], (0, 1))])
        return [padded, np.array([[True, True, True], [True, True, False]])]
    return [observation[key] for key in sorted(observation)] if type(observation) is dict else [observation]


def test_the_sac_policy_still_acts_the_same(sac):
    assert rollick.load(sac)([1.0, 0.0, 0.5]).item() == pytest.approx(0.229309, abs=1e-5)
    assert evaluate(sac).mean == pytest.approx(-1678.96, rel=1e-3)


def test_the_sac_run_can_be_plotted_extended_and_exported(sac):
    rows = Run(sac).metrics
    assert plot(sac, sac / "curve.png").stat().st_size > 0
    export(sac, sac / "policy.pt2")
    action = torch.export.load(sac / "policy.pt2").module()(torch.tensor([[1.0, 0.0, 0.5]]))
    assert action.item() == pytest.approx(0.229309, abs=1e-5)
    with pytest.warns(UserWarning, match="schedules stretch"):
        extended = resume(sac, total_frames=480)
    assert extended.metrics[: len(rows)] == rows
    assert extended.summary["frames"] == 480


def test_it_acts_and_scores_the_same(run):
    expected, policy, actions = EXPECTED[run.path.name], rollick.load(run), []
    for observations in fixed_episodes(run):
        policy.reset()
        actions += [list(each.values()) if is_team(run) else each for each in map(policy, observations)]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-5)
    assert evaluate(run, trust=True).mean == pytest.approx(expected["return"], rel=1e-3)


def test_its_export_acts_the_same(run):
    signature = export(run, run.path / "policy.pt2")
    program, actions = torch.export.load(run.path / "policy.pt2").module(), []
    for observations in fixed_episodes(run):
        memory = [torch.zeros(1, int(signature.split(", ")[-1].strip("])")))] if "memory" in signature else []
        for observation in observations:
            parts = exported_inputs(run, observation)
            action = program(*[torch.as_tensor(part)[None] for part in parts], *memory)
            if memory:
                action, *memory = action
            actions.append(action[0].numpy())
    np.testing.assert_allclose(actions, EXPECTED[run.path.name]["actions"], atol=1e-5)


def test_it_goes_on_as_it_would_have(run, dataset):
    """The losses that follow depend on the weights, targets, moments, statistics, buffer and generators."""
    expected, rows = EXPECTED[run.path.name], run.metrics
    with pytest.warns(UserWarning, match="schedules stretch") as warnings:
        resume(run, trust=True, total_frames=expected["extended_to"])
    assert not [warning for warning in warnings if "exact" in str(warning.message)]
    assert run.metrics[: len(rows)] == rows
    last = {name: run.metrics[-1][name] for name in expected["extended_metrics"]}
    assert last == pytest.approx(expected["extended_metrics"], rel=1e-3, abs=1e-5)
