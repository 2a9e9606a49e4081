import json
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import safetensors.torch
import torch

import rollick
from rollick.training import export
from rollick.training.algorithms import ALGORITHMS
from tests.training import users_envs
from tests.training.short_runs import OFFLINE, short, usual_env
from tests.training.users_envs import PREFIX


@pytest.fixture(scope="module")
def trained(tmp_path_factory, dataset):
    runs = {}

    def run_of(algorithm, env, **settings):
        key = (algorithm, env, *settings.items())
        if key not in runs:
            frames = {} if algorithm in OFFLINE else {"total_frames": 96}
            runs[key] = short(algorithm, tmp_path_factory.mktemp("run"), env, **frames, **settings)
        return runs[key]

    return run_of


def simulator(name):
    return (
        getattr(users_envs, name.removeprefix(PREFIX))() if name.startswith(PREFIX) else gymnasium.make(name)
    )


def episode(policy, env, seed, most_steps=8):
    """Return the raw observations and the actions of the start of an episode."""
    policy.reset()
    observations, actions, done = [env.reset(seed=seed)[0]], [], False
    while not done and len(actions) < most_steps:
        actions.append(policy(observations[-1]))
        assert env.action_space.contains(actions[-1])
        observation, _, done, _, _ = env.step(actions[-1])
        observations.append(observation)
    return observations[:-1], actions


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [(algorithm, usual_env(algorithm)) for algorithm in ALGORITHMS]
    + [("ppo", "FrozenLake-v1"), ("dqn", "Blackjack-v1")]
    + [("ppo", PREFIX + name) for name in ("InParts", "InTuple", "FromFive", "Screen")],
)
def test_a_loaded_policy_plays_the_bare_simulator(algorithm, env, trained):
    policy = rollick.load(trained(algorithm, env))
    _, actions = episode(policy, simulator(env), seed=0)
    np.testing.assert_array_equal(episode(policy, simulator(env), seed=0)[1], actions)


def test_a_loaded_policy_takes_batches_and_tensors_and_names_a_wrong_shape(trained):
    policy = rollick.load(trained("sac", "Pendulum-v1"))
    observations = np.random.default_rng(0).normal(size=(2, 5, 3))
    actions = policy(observations)
    assert (actions.shape, actions.dtype) == ((2, 5, 1), np.float32)
    np.testing.assert_allclose(policy(observations[1, 2].tolist()), actions[1, 2], atol=1e-6)
    assert torch.equal(policy({"observation": torch.from_numpy(observations)}), torch.from_numpy(actions))
    with pytest.raises(ValueError, match=r"shape \(3,\).* got \(4,\)"):
        policy(np.zeros(4))


def test_a_loaded_policy_forgets_only_the_rows_that_are_reset(trained):
    policy = rollick.load(trained("ppo", "Pendulum-v1", recurrent_size=4))
    observations = np.ones((2, 3))
    first = policy(observations)
    policy.reset([True, False])
    assert (policy(observations) == first).tolist() == [[True], [False]]


def runner_of(file):
    if file.suffix == ".pt2":
        module = torch.export.load(file).module()
        return lambda *inputs: torch.utils._pytree.tree_leaves(module(*map(torch.from_numpy, inputs)))
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("dqn", "CartPole-v1", {}),
        ("sac", "Pendulum-v1", {}),
        ("ppo", "Pendulum-v1", {"recurrent_size": 4}),
        ("ppo", PREFIX + "InParts", {}),
        ("ppo", PREFIX + "Screen", {}),
    ],
)
def test_an_exported_policy_acts_as_the_loaded_one(algorithm, env, settings, suffix, trained, tmp_path):
    run = trained(algorithm, env, **settings)
    export(run, tmp_path / f"policy{suffix}")
    assert [path.name for path in tmp_path.iterdir()] == [f"policy{suffix}"]
    exported = runner_of(tmp_path / f"policy{suffix}")
    observations, actions = episode(rollick.load(run), simulator(env), seed=1)
    size = rollick.load(run)._agent.memory_size
    for rows in (1, 3):
        memory = [np.zeros((rows, size), np.float32)] if size else []
        for observation, action in zip(observations, actions, strict=True):
            parts = [observation["arm"]["angles"], observation["left"]] if "InParts" in env else [observation]
            found, *memory = map(np.asarray, exported(*[np.stack([part] * rows) for part in parts], *memory))
            np.testing.assert_allclose(found, np.stack([action] * rows), atol=1e-4)


def one_named_action():
    space = gymnasium.spaces.Dict(push=gymnasium.spaces.Discrete(2))
    return gymnasium.wrappers.TransformAction(
        gymnasium.make("CartPole-v1"), lambda parts: parts["push"], space
    )


def test_an_only_action_is_exported_as_action_whatever_its_key(trained, tmp_path):
    run = trained("ppo", f"py:{__name__}:one_named_action")
    assert export(run, tmp_path / "policy.pt2").endswith("-> (action: int64[rows])")


def test_an_exported_policy_runs_with_torch_alone(trained, tmp_path):
    run = trained("sac", "Pendulum-v1")
    signature = export(run, tmp_path / "policy.pt2")
    assert signature == "(observation: float32[rows, 3]) -> (action: float32[rows, 1])"
    program = (
        "import sys; sys.modules.update(rollick=None, tensordict=None); import torch;"
        "print(torch.export.load('policy.pt2').module()(torch.ones(1, 3)).item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert float(printed) == pytest.approx(rollick.load(run)(np.ones(3)).item())


def test_a_damaged_newer_or_mismatched_policy_is_refused_by_name(tmp_path):
    short("ppo", tmp_path, total_frames=32)
    file, config = tmp_path / "policy.safetensors", tmp_path / "config.toml"
    sound = file.read_bytes()
    newer = safetensors.torch.save({}, {"rollick": json.dumps({"version": 3})})
    flipped = sound[:-1] + bytes([sound[-1] ^ 1])
    for content, message in [
        (sound[:-9], "is damaged"),
        (flipped, "is damaged"),
        (newer, "has format version 3"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"policy.safetensors {message}"):
            rollick.load(tmp_path)
    file.write_bytes(sound)
    config.write_text(config.read_text().replace("    8,", "    9,"))
    with pytest.raises(ValueError, match="does not fit the networks"):
        rollick.load(tmp_path)
