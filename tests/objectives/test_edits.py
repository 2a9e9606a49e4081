"""After any edit, a loss gives what one built afresh would, or raises."""

import copy
import random

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from rollick._core.batch import Batch
from rollick.modules import MLP, TanhNormal
from rollick.objectives import SoftUpdate
from rollick.objectives.value import GAE
from tests.objectives.every_loss import NAMES, ON_POLICY, batch_of, loss_and_batch, loss_of, networks

SOFT = {"alpha": ("alpha_init", 0.25), "target_entropy": ("target_entropy", -0.5)}
BONUS = {"entropy_coeff": 0.003, "critic_coeff": 0.25, "clip_value": 0.125}
COEFFICIENTS = {
    "td3": {"policy_noise": 0.5, "noise_clip": 0.25},
    "td3bc": {"policy_noise": 0.5, "alpha": 0.5},
    "discrete_sac": SOFT,
    "discrete_iql": {"temperature": 3.0},
    "tqc": SOFT,
    "crossq": SOFT,
    "klpen": {**BONUS, "beta": 3.0},
    "sac": SOFT,
    "sac_v1": SOFT,
    "redq": SOFT,
    "cql": {**SOFT, "temperature": 0.5, "min_q_weight": 3.0, "target_action_gap": ("lagrange_thresh", 2.0)},
    "iql": {"temperature": 3.0, "expectile": 0.75},
    "ppo": {**BONUS, "clip_epsilon": 0.05, "max_importance_ratio": 1.0},
    "unclipped": BONUS,
    "a2c": BONUS,
    "reinforce": {"clip_value": 0.125},
}
"""By attribute: a new value, or the constructor's name for it and the value."""


def coefficients(name):
    for attribute, setting in COEFFICIENTS.get(name.split()[-1], {}).items():
        yield attribute, *(setting if isinstance(setting, tuple) else (attribute, setting))


def results(loss, batch):
    torch.manual_seed(0)
    terms = loss.terms(Batch.of(batch))
    weights = dict(loss.named_parameters())
    total = sum(term for key, term in terms.items() if key[:4] == "loss")
    return terms, dict(zip(weights, torch.autograd.grad(total, list(weights.values())), strict=True))


def find(network, kind):
    return next(module for module in network.modules() if isinstance(module, kind))


def new_layer(network):
    layers = find(network, MLP)
    layers[2] = nn.Linear(5, layers[2].out_features)


def new_activation(network):
    find(network, MLP)[1] = nn.ELU()


def dropout(network):
    find(network, MLP)[1] = nn.Dropout(0.5)


def new_hook(network):
    find(network, nn.Linear).register_forward_hook(lambda _, inputs, output: 2 * output)


def hook_on_the_stack(network):
    find(network, MLP).register_forward_hook(lambda _, inputs, output: output + 1)


def new_weight(network):
    layer = find(network, nn.Linear)
    layer.weight = nn.Parameter(torch.randn_like(layer.weight))


def new_memory(network):
    for module in network.modules():
        if hasattr(module, "gru"):
            module.gru = nn.GRU(3, 3, batch_first=True)


def new_bounds(network):
    for module in network.modules():
        if getattr(module, "distribution_class", None) is TanhNormal:
            module.distribution_kwargs = {"low": -4.0, "high": 4.0}


EDITS = [new_layer, new_activation, dropout, new_hook, hook_on_the_stack, new_weight, new_memory, new_bounds]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(2))
def test_an_edited_loss_equals_one_built_afresh(name, seed):
    choice, modules, options = random.Random(f"{name}{seed}"), networks(name), {}
    loss, batch = loss_of(name, modules), batch_of(name)
    ensemble = getattr(loss, "qvalue_network", None)
    for edit in choice.sample(EDITS, 3):
        results(loss, batch)
        network = choice.choice(modules[:1] if name.endswith("qmix") else modules)
        edit(modules[0] if network is ensemble and edit in (new_layer, new_memory) else network)
        for attribute, keyword, value in coefficients(name):
            if choice.random() < 0.4:
                setattr(loss, attribute, value)
                options[keyword] = value
        gamma = choice.random()
        loss.train(choice.random() < 0.5 and name != "klpen")
        fresh = loss_of(name, modules, **options).train(loss.training)
        if name != "bc":
            loss.value_estimator.gamma = gamma
            fresh.make_value_estimator(gamma=gamma)
        # Only the copies are taken over, so that the coefficients come from the constructor.
        copies = {key: value for key, value in loss.state_dict().items() if "_weights." in key}
        fresh.load_state_dict(copies, strict=False)
        assert_close(results(loss, batch), results(fresh, batch))


@pytest.mark.parametrize("name", ["dqn", "ddpg", "c51", *COEFFICIENTS])
def test_a_recording_sees_each_new_coefficient(name):
    options = {keyword: 2 * value / 3 for _, keyword, value in coefficients(name)}
    loss, steps = loss_and_batch(name, **options)
    with torch.no_grad():
        recorded = make_fx(lambda: loss.terms(Batch.of(steps)))()
        for attribute, _, value in coefficients(name):
            setattr(loss, attribute, value)
        loss.value_estimator.gamma = 0.5
        torch.manual_seed(0)
        replayed = recorded()
    assert_close(replayed, results(loss, steps)[0])


def test_a_target_follows_a_new_layer_and_a_copy_has_it():
    (network,), batch = networks("dqn"), batch_of("dqn")
    loss = loss_of("dqn", [network])
    updater = SoftUpdate(loss, tau=1.0)
    new_layer(network)
    twin = copy.deepcopy(loss)
    assert_close(results(twin, batch), results(loss, batch))
    new_layer(network)
    updater.step()
    assert_close(results(loss, batch), results(loss_of("dqn", [network]), batch))


@pytest.mark.parametrize("name", ON_POLICY)
def test_a_whole_network_may_be_replaced(name):
    (loss, batch), others = loss_and_batch(name), networks(name)
    loss.actor_network, loss.critic_network = others
    assert_close(results(loss, batch), results(loss_of(name, others), batch))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("sac", new_layer, "an ensemble"),
        ("ddpg", lambda network: find(network, MLP).append(nn.Linear(1, 1)), "a target"),
        ("ddpg", lambda network: setattr(network, "module", MLP(5, 1, num_cells=[7])), "old size"),
    ],
)
def test_an_edit_that_copies_cannot_follow_is_refused_every_time(name, edit, message):
    modules = networks(name)
    loss = loss_of(name, modules)
    edit(modules[1])
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            loss(batch_of(name))


def test_a_compiled_loss_follows_a_new_layer():
    network, batch = MLP(3, 2, num_cells=[5]), batch_of("dqn")
    loss = loss_of(
        "dqn", [TensorDictModule(network, ["observation"], ["action_value"])], action_space="one_hot"
    )
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="eager")
    before = compiled(batch)["loss"]
    network[2] = nn.Linear(5, 2)
    assert before != compiled(batch)["loss"] == loss(batch)["loss"]


def test_a_critic_that_was_left_out_comes_back_with_its_coefficient():
    loss, batch = loss_and_batch("ppo", critic_coeff=0.0)
    assert "loss_critic" not in loss(batch)
    loss.critic_coeff = 0.5
    assert loss(batch)["loss_critic"] > 0


def test_bad_coefficients_are_named_and_change_nothing():
    ppo, gae = (
        loss_and_batch("ppo", clip_epsilon=(0.1, 0.2))[0],
        GAE(gamma=0.5, lmbda=0.5, value_network=None),
    )
    for owner, name, value in (ppo, "critic_coeff", -1), (gae, "lmbda", 1.5), (ppo, "clip_epsilon", 0.1):
        with pytest.raises((ValueError, AttributeError), match=name):
            setattr(owner, name, value)
    assert (ppo.critic_coeff, gae.lmbda) == (1, 0.5)


@pytest.mark.parametrize("name", ["gamma", "lmbda"])
def test_an_assignment_that_no_loss_reads_warns(name):
    loss, _ = loss_and_batch("sac")
    with pytest.warns(UserWarning, match=f"SACLoss.{name} has no effect"):
        setattr(loss, name, 1)
