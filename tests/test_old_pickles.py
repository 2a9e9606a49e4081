"""Whole objects that releases 0.1 and 0.2 saved with ``torch.save``, with their next results. Never regenerate them."""

import lzma
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close

from tests.objectives.every_loss import NAMES

PLAIN = ["dqn", "ddpg", "td3", "sac", "sac_v1", "redq", "cql", "iql", "ppo", "unclipped", "a2c", "reinforce"]


def load_fixture(name):
    with lzma.open(Path(__file__).parent / "fixtures" / name) as file:
        return torch.load(file, weights_only=False)


@pytest.fixture(scope="module")
def saved():
    return load_fixture("pickles-v1.pt.xz")


@pytest.fixture(scope="module")
def saved_v2():
    return load_fixture("pickles-v2.pt.xz")


def update(loss, optimizer, updater, batch):
    """Take two steps, and return the terms of the second."""
    torch.manual_seed(0)
    for _ in range(2):
        optimizer.zero_grad()
        terms = {name: term for name, term in loss(batch.clone()).items() if name.startswith("loss")}
        sum(terms.values()).backward()
        optimizer.step()
        if updater is not None:
            updater.step()
    return {name: term.item() for name, term in terms.items()}


# That release's recurrent SAC drew its noise in another order, so its next terms differ by chance.
@pytest.mark.parametrize(
    "name", [*PLAIN, "recurrent dqn", "recurrent ppo", "fixed alpha", "limited alpha", "shared trunk"]
)
def test_a_loss_with_its_optimiser_and_updater_goes_on_as_it_would_have(name, saved):
    parts, expected = saved[name]
    assert update(*parts) == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_a_buffer_goes_on_with_its_pass(saved):
    buffer, expected = saved["buffer"]
    assert [buffer.sample().tolist() for _ in expected] == expected


@pytest.mark.parametrize("name", NAMES)
def test_v2_loss_optimizer_and_updater_continue_training(name, saved_v2):
    parts, expected = saved_v2["losses"][name]
    assert update(*parts) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    "name", ["tensor", "list", "compressed", "prioritized", "without_replacement", "slices"]
)
def test_v2_buffer_returns_the_same_samples(name, saved_v2):
    buffer, expected = saved_v2["buffers"][name]
    assert [buffer.sample()["observation"].tolist() for _ in expected] == expected


@pytest.mark.parametrize(
    "name", ["deterministic", "tanh_normal", "tanh_loc", "truncated", "tanh_delta", "greedy"]
)
def test_v2_actor_returns_the_same_actions(name, saved_v2):
    actor, observations, expected = saved_v2["actors"][name]
    assert_close(actor(TensorDict(observation=observations, batch_size=[3]))["action"], expected)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_v2_loaded_policy_returns_the_same_actions(name, saved_v2):
    policy, observations, expected = saved_v2["policies"][name]
    assert_close(policy(observations), expected)
