"""Behavioural cloning against plain loops, for each kind of actor."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

import rollick.modules
from rollick.modules import Actor, OneHotCategorical, ProbabilisticActor, TanhDelta
from rollick.objectives import BCLoss
from tests.objectives.off_policy.cases import Networks, make_batch


def choosing(layer, name, kind):
    return ProbabilisticActor(
        TensorDictModule(layer, ["observation"], [name]), [name], distribution_class=kind
    )


def surprise(output, action):
    return output.exp().sum().log() - output[action if action.ndim == 0 else action.argmax()]


CASES = {
    "mse": (Actor, None, "real", lambda output, action: ((output - action) ** 2).mean()),
    "l1": (Actor, "l1", "real", lambda output, action: (output - action).abs().mean()),
    "function": (
        Actor,
        lambda a, b: (a - b) ** 4,
        "real",
        lambda output, action: ((output - action) ** 4).mean(),
    ),
    "logits": (Actor, None, "index", surprise),
    "one-hot logits": (Actor, None, "one_hot", surprise),
    "categorical": (lambda layer: choosing(layer, "logits", Categorical), None, "index", surprise),
    "one-hot": (lambda layer: choosing(layer, "logits", OneHotCategorical), None, "one_hot", surprise),
    "point": (
        lambda layer: choosing(layer, "param", TanhDelta),
        None,
        "real",
        lambda output, action: ((output.tanh() - action) ** 2).mean(),
    ),
}


@pytest.mark.parametrize("size", [(5,), (2, 3)])
@pytest.mark.parametrize("name", CASES)
def test_cloning_equals_a_float64_loop_over_the_rows_that_are_not_padding(name, size):
    make_actor, loss_function, encoding, of_row = CASES[name]
    layer, index = nn.Linear(3, 2).double(), torch.randint(2, size)
    actions = {
        "real": torch.rand(*size, 2).double(),
        "index": index,
        "one_hot": nn.functional.one_hot(index, 2),
    }
    batch = TensorDict(observation=torch.randn(*size, 3).double(), action=actions[encoding], batch_size=size)
    place = torch.arange(batch.numel()).view(size)
    batch["pad"], batch["collector", "mask"] = place == 0, place != 1
    loss = BCLoss(make_actor(layer), loss_function=loss_function)
    loss.set_keys(pad_mask="pad")
    expected = torch.stack(
        [of_row(layer(row["observation"]), row["action"]) for row in batch.view(-1)[2:]]
    ).mean()
    results = [
        (x, torch.autograd.grad(x, list(layer.parameters()))) for x in (loss(batch)["loss_bc"], expected)
    ]
    assert_close(*results, rtol=1e-10, atol=1e-10)


def test_several_heads_are_one_action():
    nets, batch = Networks(rollick, "heads"), make_batch("sac", "heads")
    actor = nets.deterministic_actor()
    errors = actor(batch.exclude("action"))["action"] - batch["action"]
    assert_close(BCLoss(actor)(batch)["loss_bc"], torch.cat(list(errors.values())).square().mean())
    actor = nets.stochastic_actor()
    heads = actor.get_dist(batch.copy()).dists
    assert_close(
        BCLoss(actor)(batch)["loss_bc"], -sum(heads[key].log_prob(batch[key]) for key in heads).mean()
    )


def test_mistakes_are_named():
    actor, batch = (
        Actor(nn.Linear(3, 1)),
        TensorDict(observation=torch.ones(4, 3), action=torch.ones(4), batch_size=4),
    )
    with pytest.raises(ValueError, match="smooth_l1"):
        BCLoss(actor, loss_function="huber")
    for loss_function in None, nn.functional.l1_loss:
        with pytest.raises(RuntimeError, match="shape"):
            BCLoss(actor, loss_function=loss_function)(batch)
    with pytest.raises(KeyError, match="set_keys"):
        BCLoss(Actor(nn.Linear(3, 1), out_keys=["push"]))(batch)
