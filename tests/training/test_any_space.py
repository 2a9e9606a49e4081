"""Whatever the env's spaces and names, what it shows reaches the network, and every action lies in its space."""

import functools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import rollick
from rollick.training import export
from rollick.training.results.loaded_policy import _part
from tests.random_spaces import NAMES, Recorder, boxes, choices, nested
from tests.training import toy_tasks as toys
from tests.training.short_runs import built, results, short

QUICK = {"capture": False, "total_frames": 16, "steps_per_batch": 4, "eval_episodes": 1, "batch_size": 8}
ACTION_NAMES = ["move", "tool", "action_value", "loc"]
OWN_NAMES = ["training_return", "learner_action", "input_vector", "outputs", "recurrent_features", "weight"]
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*cannot be imported", "ignore:.*too large for", "ignore:.*no effect"
)


def can_be_chosen(space):
    """Whole numbers are options, of which there may be only so many."""
    return space.dtype.kind in "fb" or (space.high.astype(float) - space.low < 300).all()


def spaces_of_envs():
    seen = nested(names=[name for name in NAMES if name not in ACTION_NAMES] + OWN_NAMES)
    return st.tuples(seen, nested(st.one_of(boxes().filter(can_be_chosen), choices()), ACTION_NAMES))


def leaves_of(policy, observation):
    specs = policy._specs.observations
    parts = [np.asarray(_part(observation, key, specs)) for key in specs]
    return [
        torch.tensor(part).to(spec.dtype).reshape(1, *spec.shape)
        for part, spec in zip(parts, specs.values(), strict=True)
    ]


def network_input(policy, leaves):
    agent, starts = policy._agent, policy._policy.starts[0]
    counted_from_0 = [
        leaf if start is None else leaf - start for leaf, start in zip(leaves, starts, strict=True)
    ]
    return agent._network_inputs(agent.preprocessing(counted_from_0, [])[0])["input_vector"]


def has_range(space):
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return all(map(has_range, space.values() if isinstance(space, spaces.Dict) else space))
    return not isinstance(space, spaces.Box) or space.is_bounded()


@settings(max_examples=40, phases=[Phase.generate])  # shrinking would take minutes
@given(spaces_of_envs(), st.booleans())
def test_through_training_and_load(tmp_path_factory, both, normalized):
    make = functools.partial(Recorder, *both)
    run = short("ppo", tmp_path_factory.mktemp("run"), make, normalize_observations=normalized, **QUICK)
    policy, env = rollick.load(run), make()
    observation, _ = env.reset(seed=0)
    for _ in range(2):
        observation, *_ = env.step(policy(observation))  # which checks the action
    # Far from 0, float32 can tell values apart only if their range is declared.
    assume(has_range(both[0]))
    first, second = (leaves_of(policy, seen) for seen in env.steps[0][::2])
    for at, (one, other) in enumerate(zip(first, second, strict=True)):
        changed = network_input(policy, [*first[:at], other, *first[at + 1 :]]) != network_input(
            policy, first
        )
        assert changed.sum() >= (one != other).sum()


@settings(max_examples=6, phases=[Phase.generate])
@given(spaces_of_envs())
def test_through_export(tmp_path_factory, both):
    make = functools.partial(Recorder, *both)
    run = short("ppo", tmp_path_factory.mktemp("run"), make, **QUICK)
    export(run, run.path / "policy.pt2")
    policy = rollick.load(run)
    leaves = leaves_of(policy, make().reset(seed=0)[0])
    exported = torch.export.load(run.path / "policy.pt2").module()(*leaves)
    loaded = policy._run([leaf.numpy() for leaf in leaves])
    for found, expected in zip(exported if isinstance(exported, tuple) else [exported], loaded, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("algorithm", "action", "changes"),
    [
        ("ppo", spaces.Box(-1, 1, (1,)), {"recurrent_size": 2, "epochs": 1}),
        (
            "dqn",
            spaces.Discrete(2),
            {"prioritized": True, "n_steps": 2, "warmup_frames": 0, "updates_per_frame": 0.2},
        ),
        ("sac", spaces.Box(-1, 1, (1,)), {"warmup_frames": 0, "updates_per_frame": 0.1}),
    ],
)
def test_an_observations_name_changes_no_weight(algorithm, action, changes):
    def weights(name):
        seen = spaces.Dict([(name, spaces.Box(-1, 1, (2,))), ("other", spaces.Box(0, 1, (1,), np.float64))])
        with built(algorithm, functools.partial(Recorder, seen, action), capture=False, **changes) as loop:
            loop.advance()
            return loop.agent.state_dict()

    expected = weights("plain")
    for name in NAMES + OWN_NAMES:
        torch.testing.assert_close(weights(name), expected, atol=0, rtol=0, msg=name)
    with pytest.raises(ValueError, match=r"'_agent_action'.* reserved"):
        weights("_agent_action")


def test_an_observation_called_memory_keeps_its_name_in_an_export(tmp_path):
    make = functools.partial(Recorder, spaces.Dict({"memory": spaces.Box(0, 1, (1,))}), spaces.Discrete(2))
    run = short("ppo", tmp_path, make, recurrent_size=3, **QUICK)
    assert export(run, tmp_path / "P.ONNX").startswith(
        "(memory: float32[rows, 1], memory_: float32[rows, 3])"
    )


def test_one_cell_of_a_grid_reaches_the_network():
    with built(
        "ppo", functools.partial(Recorder, spaces.Box(0, 1, (100, 100), np.uint8), spaces.Discrete(2))
    ) as loop:
        grid = torch.zeros(1, 100, 100, dtype=torch.uint8)
        grid[0, 37, 51] = 1
        assert (
            loop.agent._network_inputs(loop.agent.preprocessing([grid], [])[0])[
                "input_vector"
            ].count_nonzero()
            == 1
        )


def test_colours_are_kept_on_request():
    red_and_green = (
        torch.tensor([[196, 0, 0], [0, 100, 0]], dtype=torch.uint8).reshape(2, 1, 1, 3).expand(2, 50, 40, 3)
    )
    for grayscale in (True, False):
        with built("ppo", toys.Everything, grayscale=grayscale) as loop:
            assert torch.equal(*loop.agent.preprocessing.pictures[2](red_and_green, None)) == grayscale


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Text(4), "does not see the observation 'odd'"),
        (spaces.Box(1e9, np.inf, (9,), np.float64), "too large"),
    ],
)
def test_what_cannot_reach_the_network_whole_is_named(space, message):
    make = functools.partial(
        Recorder, spaces.Dict({"odd": space, "plain": spaces.Discrete(2)}), spaces.Discrete(2)
    )
    with pytest.warns(UserWarning, match=message), built("ppo", make, capture=False) as loop:
        loop.advance()


def test_a_counter_that_a_transform_adds_is_not_shown(tmp_path):
    plain = short("ppo", tmp_path / "plain", **QUICK)
    counted = short("ppo", tmp_path / "counted", wrappers=["rollick.envs:StepCounter"], **QUICK)
    assert results(counted.path) == results(plain.path)
