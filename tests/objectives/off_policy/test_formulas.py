"""Every off-policy loss against its reference, in value and in gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rollick.data
import rollick.modules
import rollick.objectives
from tests.objectives.off_policy.cases import (
    ALGORITHMS,
    DISCRETE,
    fixed_noise,
    make_batch,
    make_loss,
    randomize,
    terms_of,
)
from tests.objectives.off_policy.references import Reference

KINDS = ["plain", "trunk", "custom", "opaque", "batch_norm", "heads", "agents"]
SHARED = {"loss_function": ["l1", "l2", "smooth_l1"], "reduction": ["mean", "sum"]}
SOFT = {"alpha_init": [0.5], "delay_qvalue": [False, True]}
APART = {"separate_losses": [False, True]}
OPTIONS = {
    "dqn": {"double_dqn": [False, True]},
    "discrete_cql": {"delay_value": [False, True]},
    "c51": {"delay_value": [False, True]},
    "qmix": {"delay_value": [False, True]},
    "discrete_sac": {
        "num_qvalue_nets": [1, 3],
        "target_entropy_weight": [0.98, 0.5],
        "num_actions": [2, None],
        "action_space": ["one_hot", None],
        **SOFT,
        **APART,
    },
    "discrete_iql": {"temperature": [1.0, 30.0], "expectile": [0.5, 0.9], **APART},
    "td3bc": {"num_qvalue_nets": [1, 3], "alpha": [2.5, 0.5], **APART},
    "tqc": {"num_qvalue_nets": [1, 2], "top_quantiles_to_drop_per_net": [0, 1, 2], **SOFT, **APART},
    "crossq": {"num_qvalue_nets": [1, 3], "alpha_init": [0.5], **APART},
    "ddpg": {"delay_actor": [False, True], "delay_value": [False, True], **APART},
    "td3": {"num_qvalue_nets": [1, 3], "policy_noise": [0.2, 2.0], "delay_actor": [False, True], **APART},
    "sac": {"num_qvalue_nets": [1, 3], "delay_actor": [False, True], **SOFT, **APART},
    "sac_v1": {"delay_value": [False, True], **SOFT, **APART},
    "redq": {"num_qvalue_nets": [2, 4], **SOFT, **APART},
    "cql": {
        "temperature": [1.0, 0.5],
        "min_q_weight": [1.0, 5.0],
        "max_q_backup": [False, True],
        "deterministic_backup": [True, False],
        "delay_actor": [False, True],
        "num_random": [1, 3],
        "with_lagrange": [False, True],
        "lagrange_thresh": [2.0],
        **SOFT,
    },
    "iql": {"temperature": [1.0, 30.0], "expectile": [0.5, 0.9], **APART},
}


def assert_follows_the_paper(algorithm, kind, size, options, extras=()):
    loss = randomize(make_loss(rollick, algorithm, kind, **options).double())
    if hasattr(loss, "log_alpha"):
        loss.log_alpha.data = torch.tensor(options.get("alpha_init", 1.0), dtype=torch.float64).log()
    if hasattr(loss, "log_alpha_prime"):
        loss.log_alpha_prime.data.fill_(0.4)
    if (algorithm, kind) == ("crossq", "batch_norm"):
        loss.qvalue_network[0].module[1].momentum = 0.0
    batch = make_batch(algorithm, kind, size).apply(lambda x: x.double() if x.is_floating_point() else x)
    columns = {
        "priority_weight": torch.rand(size, dtype=torch.float64) + 0.1,
        "steps_to_next_obs": torch.randint(1, 4, size),
        ("collector", "mask"): torch.arange(batch.numel()).view(size) != 1,
    }
    batch.update({key: columns[key] for key in extras})
    expected = getattr(Reference(loss, batch, options), algorithm)()
    with fixed_noise():
        actual = terms_of(loss(batch.clone()))
    assert sorted(actual) == sorted(expected)
    parameters = list(loss.parameters())
    for name in expected:
        torch.testing.assert_close(actual[name], expected[name], rtol=1e-9, atol=1e-9, msg=name)
        ours, theirs = [
            torch.autograd.grad(terms[name], parameters, retain_graph=True, materialize_grads=True)
            for terms in (actual, expected)
        ]
        torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-8, msg=f"gradient of {name}")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(data=st.data())
@settings(max_examples=12)
def test_every_option_and_batch_shape(algorithm, data):
    choices = SHARED | OPTIONS[algorithm]
    if algorithm in ("c51", "tqc"):
        del choices["loss_function"]
    options = {name: data.draw(st.sampled_from(values), label=name) for name, values in choices.items()}
    kind = data.draw(st.sampled_from(["plain", "trunk", "custom"]))
    size = data.draw(st.sampled_from([(3,), (1,), (2, 3), ()]))
    extras = data.draw(
        st.sets(st.sampled_from(["priority_weight", "steps_to_next_obs", ("collector", "mask")]))
    )
    assert_follows_the_paper(algorithm, kind, size, options, extras)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_kind_of_network(algorithm, kind):
    options = {"num_qvalue_nets": 3} if algorithm == "redq" else {}
    kind = "trunk" if algorithm in DISCRETE and kind == "heads" else kind
    assert_follows_the_paper(algorithm, kind, (3,), options, ["priority_weight"])
