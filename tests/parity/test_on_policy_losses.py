import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical

SHARED = [
    {},
    {"reduction": "none", "loss_critic_type": "l1"},
    {"reduction": "sum", "loss_critic_type": "l2", "clip_value": 0.1},
    {"separate_losses": True},
]
WITH_ENTROPY = [
    *SHARED,
    {"entropy_coeff": 0.3, "critic_coeff": 0.5},
    {"entropy_bonus": False, "critic_coeff": None},
]
PPO = [
    *WITH_ENTROPY,
    {"normalize_advantage": True, "critic_coeff": 0.0},
    {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-1,), "log_explained_variance": False},
    {"max_importance_ratio": 1.1},
    {"delay_actor": True},
    {"delay_actor": True, "max_importance_ratio": 1.1},
]
FIXED_BETA = {"increment": 1, "decrement": 1}
OPTIONS = {
    "ReinforceLoss": [*SHARED, {"delay_value": True}],
    "A2CLoss": WITH_ENTROPY,
    "PPOLoss": PPO,
    "ClipPPOLoss": [*PPO, {"clip_epsilon": (0.1, 0.3)}, {"clip_epsilon": 0.1, "clip_value": True}],
    "KLPENPPOLoss": [
        *[FIXED_BETA | options for options in [*SHARED, *PPO[-5:], {"beta": 0.3}]],
        {},
        {"dtarg": 99.0},
    ],
}


def layer(inputs, outputs, in_key, out_key):
    return TensorDictModule(nn.Linear(inputs, outputs), [in_key], [out_key])


def networks(lib, head):
    trunk = layer(3, 4, "observation", "features")
    critic = TensorDictSequential(trunk, layer(4, 1, "features", "state_value"))
    if head == "TanhNormal":
        critic = critic[1]  # it reads the features that the actor writes
    if head == "two":
        stages = [layer(4, 3, "features", ("params", name, "logits")) for name in "ab"]
        names = {
            "distribution_map": dict.fromkeys("ab", Categorical),
            "name_map": {n: ("action", n) for n in "ab"},
        }
        options = {
            "in_keys": ["params"],
            "distribution_class": CompositeDistribution,
            "distribution_kwargs": names,
        }
    elif head == "categorical":
        stages = [layer(4, 3, "features", "logits")]
        options = {"in_keys": ["logits"], "distribution_class": Categorical}
    else:
        stages = [
            layer(4, 4, "features", "both"),
            TensorDictModule(NormalParamExtractor(), ["both"], ["loc", "scale"]),
        ]
        options = {"in_keys": ["loc", "scale"], "distribution_class": getattr(lib.modules, head)}
    return lib.modules.ProbabilisticActor(
        TensorDictSequential(trunk, *stages), return_log_prob=True, **options
    ), critic


def steps(head, size, estimated):
    done = torch.rand(*size, 1) < 0.3
    after = {"observation": torch.randn(*size, 3), "reward": torch.randn(*size, 1), "done": done}
    after["terminated"] = done & (torch.rand(*size, 1) < 0.5)
    data = TensorDict({"observation": torch.randn(*size, 3), "next": after}, size)
    for name in [("action", "a"), ("action", "b")] if head == "two" else [("action",)]:
        data[name] = torch.randint(3, size) if head in ("two", "categorical") else torch.rand(*size, 2) - 0.5
        data[(*name[:-1], f"{name[-1]}_log_prob")] = 0.4 * torch.randn(size) - 1.3
    if estimated:
        data.update({key: torch.randn(*size, 1) for key in ("advantage", "value_target", "state_value")})
    return data


def terms_and_gradients(lib, name, options, head, size, estimated):
    torch.manual_seed(0)
    actor, critic = networks(lib, head)
    weights = list(nn.ModuleList([actor, critic]).parameters())
    data = steps(head, size, estimated)
    noise = [0.1 * torch.randn_like(weight) for weight in weights]
    if name == "KLPENPPOLoss":
        data.update(
            {
                "logits": torch.randn(*size, 3),
                "loc": torch.randn(*size, 2),
                "scale": torch.rand(*size, 2) + 0.5,
            }
        )
    loss = getattr(lib.objectives, name)(actor, critic, **options)
    for weight, change in zip(weights, noise, strict=True):
        weight.data += change  # away from any target copy
    torch.manual_seed(1)
    outputs = loss(data)
    if name == "KLPENPPOLoss" and "increment" not in options:
        # TorchRL's gradient uses the beta that the call has just changed.
        return dict(outputs.detach().items()), loss.beta
    gradients = {
        key: torch.autograd.grad(term.sum(), weights, retain_graph=True, materialize_grads=True)
        for key, term in outputs.items()
        if key.startswith("loss")
    }
    return dict(outputs.detach().items(True, True)), gradients


def every_option(lib, name):
    cases = [("categorical", (12,), True), ("IndependentNormal", (3, 5), False)]
    return {
        f"{options} {case}": terms_and_gradients(lib, name, options, *case)
        for options in OPTIONS[name]
        for case in cases
    }


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option(assert_parity, name):
    assert_parity(every_option, name, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("samples", [1, 3])
def test_sampled_entropy(assert_parity, samples):
    options = {"samples_mc_entropy": samples}
    assert_parity(terms_and_gradients, "ClipPPOLoss", options, "TanhNormal", (8,), True, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("weights", [0.1, {("action", "a_entropy"): 0.1, ("action", "b_entropy"): 0.3}])
def test_two_action_heads(assert_parity, weights):
    assert_parity(
        terms_and_gradients, "ClipPPOLoss", {"entropy_coeff": weights}, "two", (8,), True, atol=2e-5
    )


def vtrace(lib):
    actor, critic = networks(lib, "categorical")
    data = steps("categorical", (3, 7), False)
    after = data["next"]
    after["observation"] = torch.where(after["done"], after["observation"], data["observation"].roll(-1, 1))
    # TorchRL scores the action that the actor would choose now, in place of the stored one.
    data["action"] = actor.get_dist(data.copy()).mode
    shared = {"gamma": 0.9, "actor_network": actor, "value_network": critic}
    return [
        lib.objectives.value.VTrace(**shared, **options)(data.clone()).select("advantage", "value_target")
        for options in ({}, {"rho_thresh": 2.0, "c_thresh": 0.5, "average_adv": True})
    ]


def cloning(lib):
    results = {}
    for head, function, reduction in itertools.product(
        [None, "TanhNormal"], [None, "l1", "smooth_l1"], ["mean", "sum", "none"]
    ):
        actor = networks(lib, head)[0] if head else lib.modules.Actor(nn.Linear(3, 2))
        data = steps(head, (2, 3), False)
        term = lib.objectives.BCLoss(actor, loss_function=function, reduction=reduction)(data)["loss_bc"]
        results[f"{head} {function} {reduction}"] = (
            term.detach(),
            torch.autograd.grad(term.sum(), list(actor.parameters())),
        )
    loss = lib.objectives.BCLoss(lib.modules.Actor(nn.Linear(3, 3)))
    loss.set_keys(pad_mask="pad")
    return results, loss(steps("categorical", (6,), False).set("pad", torch.arange(6) > 3)).detach()


@pytest.mark.parametrize("program", [vtrace, cloning])
def test_vtrace_and_cloning(assert_parity, program):
    assert_parity(program, atol=2e-5, rtol=1e-4)
