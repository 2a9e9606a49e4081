"""The examples that use only shared names run on TorchRL, with the import changed."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.example_runs import run_example
from tests.unavailable_libraries import require_library


@pytest.mark.parametrize(("name", "size"), [("auto_reset", 7), ("custom_env_and_transform", 40)])
def test_one_that_draws_nothing_gives_the_same(assert_parity, name, size):
    assert_parity(run_example, name, size)


def weights_moved(lib, name, size):
    """Run an example, and tell for each tensor that its optimisers hold whether that moved and stayed finite."""
    first = {}

    def remember(optimizer, *_):
        for weights in (weights for group in optimizer.param_groups for weights in group["params"]):
            first.setdefault(weights, weights.detach().clone())

    with register_optimizer_step_pre_hook(remember):
        run_example(lib, name, size)
    return [bool(now.isfinite().all()) and not torch.equal(now, then) for now, then in first.items()]


def test_ppo_learns(oracle):
    assert oracle(run_example, "ppo", 8192) > 100  # with no updates, 10 to 40


# On TorchRL these need too long to learn, so tests/test_examples.py has their scores.
@pytest.mark.parametrize(
    ("name", "size"),
    [("sac", 50), ("recurrent_slices", 400), ("multi_agent_ppo", 1000), ("dqn_prioritized", 200)],
)
def test_another_trains_all_its_weights(oracle, name, size):
    if name == "multi_agent_ppo":
        require_library("mpe2")
    moved = oracle(weights_moved, name, size)
    assert moved and all(moved)
