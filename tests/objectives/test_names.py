"""An observation's name changes no result, or is refused."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rollick._core.compat.tensordict import flatten
from rollick.objectives.value import GAE, TD0Estimator, TD1Estimator
from tests.objectives.every_loss import PLAIN, batch_of, loss_of, networks

WRITTEN = """
    loc scale action_value chosen_action_value state_value state_action_value advantage value_target td_error
    priority_weight steps_to_next_obs action_log_prob _log_prob pred_q1 cql_q1_loss placeholder mask gamma entropy
"""


def assert_same_or_refused(run, algorithm):
    """``run(key, batch)`` gives results for an observation called ``key``."""
    steps = batch_of(algorithm)
    expected = run("observation", steps.clone())
    for key in [name for name in WRITTEN.split() if name not in steps]:
        batch = steps.clone().rename_key_("observation", key)
        batch["next"].rename_key_("observation", key)
        try:
            results = run(key, batch)
        except ValueError as error:
            assert repr(key) in str(error)
        else:
            assert_close(results, expected, msg=key)
            assert_close(
                [batch[key], batch["next", key]], [steps["observation"], steps["next", "observation"]]
            )


@pytest.mark.parametrize("name", PLAIN)
def test_losses(name):
    def run(key, batch):
        torch.manual_seed(0)
        return flatten(loss_of(name, networks(name, key))(batch))

    assert_same_or_refused(run, name)


@pytest.mark.parametrize("kind", [GAE, TD0Estimator, TD1Estimator])
def test_estimators(kind):
    layer, options = nn.Linear(3, 1), {"lmbda": 0.5} if kind is GAE else {}

    def run(key, batch):
        critic = TensorDictModule(layer, [key], ["state_value"])
        return kind(gamma=0.9, value_network=critic, **options)(batch)["advantage"]

    assert_same_or_refused(run, "sac")


@pytest.mark.parametrize("name", PLAIN)
def test_an_observation_called_action_is_refused(name):
    batch = batch_of(name)
    batch["next", "action"] = batch["action"] = batch["observation"]
    with pytest.raises(ValueError, match="observation called 'action'"):
        loss_of(name, networks(name, "action"))(batch)
