"""The off-policy losses and target updates against TorchRL's, with the same weights and noise."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from tests.objectives.off_policy.cases import (
    ALGORITHMS,
    Networks,
    fixed_noise,
    leaves,
    make_batch,
    make_loss,
    network_names,
    randomize,
    terms_of,
)

CASES = [
    ("dqn", {}),
    ("dqn", {"double_dqn": True, "loss_function": "l1"}),
    ("ddpg", {}),
    ("ddpg", {"delay_actor": True, "separate_losses": True}),
    ("td3", {}),
    ("td3", {"num_qvalue_nets": 3, "policy_noise": 1.0, "separate_losses": True}),
    ("sac", {"alpha_init": 0.5}),
    ("sac", {"alpha_init": 0.5, "max_alpha": 0.3, "target_entropy": -1.0, "separate_losses": True}),
    ("sac_v1", {"alpha_init": 0.5, "num_qvalue_nets": 1}),
    ("redq", {"alpha_init": 0.5, "num_qvalue_nets": 4}),
    ("cql", {"alpha_init": 0.5}),
    ("cql", {"deterministic_backup": False, "temperature": 0.5, "min_q_weight": 3.0}),
    ("cql", {"max_q_backup": True, "with_lagrange": True, "lagrange_thresh": 2.0}),
    ("iql", {}),
    ("discrete_iql", {}),
    ("discrete_iql", {"temperature": 3.0, "expectile": 0.8, "num_qvalue_nets": 3}),
    ("discrete_sac", {"alpha_init": 0.5}),
    ("discrete_sac", {"alpha_init": 0.5, "target_entropy_weight": 0.3, "separate_losses": True}),
    ("discrete_cql", {"loss_function": "l1"}),
    ("c51", {"gamma": 0.9}),
    ("c51", {"gamma": 0.5, "delay_value": False}),
    ("qmix", {}),
    ("qmix", {"loss_function": "smooth_l1", "delay_value": False}),
    ("td3bc", {}),
    ("td3bc", {"alpha": 0.5, "num_qvalue_nets": 3, "separate_losses": True}),
    ("tqc", {"alpha_init": 0.5}),
    ("tqc", {"num_qvalue_nets": 3, "top_quantiles_to_drop_per_net": 1, "separate_losses": True}),
    ("crossq", {"alpha_init": 0.5}),
    ("iql", {"temperature": 3.0, "expectile": 0.8, "separate_losses": True}),
]


def outputs(lib, algorithm, options, weighted=False, estimator="TD0"):
    # In these two, TorchRL's target runs one copy of a shared trunk for both the actor and the critic.
    kind = "plain" if algorithm in ("ddpg", "sac_v1") else "trunk"
    loss = make_loss(lib, algorithm, kind, **options)
    loss = randomize(loss)
    if options.get("with_lagrange"):
        loss.log_alpha_prime.data.fill_(0.4)
    if algorithm != "c51":
        loss.make_value_estimator(lib.objectives.ValueEstimators[estimator], gamma=0.9)
    torch.manual_seed(2)
    batch = make_batch(algorithm, kind, (6,) if estimator == "TD0" else (2, 4))
    if weighted:
        batch["priority_weight"] = torch.rand(6) + 0.1
    with fixed_noise():
        output = loss(batch)
    result = {key: value.detach() for key, value in output.items()} | {"priority": batch["td_error"].detach()}
    # TorchRL's REDQ and first SAC let a term train networks that are not its own.
    if algorithm not in ("redq", "sac_v1"):
        sum(term.sum() for term in terms_of(output).values()).backward()
        for name in network_names(loss):
            result[f"{name} gradients"] = [leaf.grad for leaf in leaves(loss, name) if leaf.requires_grad]
    return result


@pytest.mark.parametrize(("algorithm", "options"), CASES)
def test_outputs_priorities_and_gradients(assert_parity, algorithm, options):
    assert_parity(outputs, algorithm, options, atol=1e-5, rtol=1e-4)


# TorchRL's QMixerLoss has no reduction, and its TD3BCLoss does not weigh each row's imitation.
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "algorithm", [name for name in ALGORITHMS if name not in ("sac_v1", "qmix", "td3bc")]
)
def test_reductions_with_importance_weights(assert_parity, algorithm, reduction):
    assert_parity(outputs, algorithm, {"reduction": reduction}, True, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "estimator"), [("dqn", "TDLambda"), ("ddpg", "TD1"), ("sac", "TDLambda")]
)
def test_estimators_over_time(assert_parity, algorithm, estimator):
    assert_parity(outputs, algorithm, {}, False, estimator, atol=1e-5, rtol=1e-4)


def crossq_with_renormalisation(lib):
    def network(inputs, outputs):
        norm = {"num_features": 5, "warmup_steps": 3, "momentum": 0.3}
        return lib.modules.MLP(inputs, outputs, 1, 5, norm_class=lib.modules.BatchRenorm1d, norm_kwargs=norm)

    nets = Networks(lib)
    nets.mlp = network
    loss = randomize(
        lib.objectives.CrossQLoss(nets.stochastic_actor(), nets.q_network(), target_entropy=-1.0),
        targets=False,
    )
    torch.manual_seed(2)
    history = []
    for _ in range(3):
        output = loss(make_batch("crossq"))
        sum(terms_of(output).values()).backward()
        tensors = leaves(loss, "actor") + leaves(loss, "qvalue")
        # TorchRL stops counting batches after the warm-up, which changes no output.
        tensors = [x if x.is_floating_point() else x.clamp_max(3) for x in tensors]
        history.append((output.detach(), [(x.grad if x.requires_grad else x).clone() for x in tensors]))
    return history


def a_team_under_its_usual_keys(lib):
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    values = TensorDictModule(lib.modules.MLP(3, 2), [("agents", "observation")], keys[1:2])
    greedy = lib.modules.QValueModule("categorical", keys[1], out_keys=keys)
    mixer = TensorDictModule(lib.modules.VDNMixer(4, "cpu"), keys[2:], ["chosen_action_value"])
    loss = lib.objectives.QMixerLoss(TensorDictSequential(values, greedy), mixer, action_space="categorical")
    batch = make_batch("dqn", "agents")
    batch.update({keys[0]: batch[keys[0]].argmax(-1), ("next", "reward"): torch.randn(6, 1)})
    return loss(batch).detach(), batch["td_error"]


@pytest.mark.parametrize("program", [crossq_with_renormalisation, a_team_under_its_usual_keys])
def test_networks_of_their_own(assert_parity, program):
    assert_parity(program, atol=1e-4, rtol=1e-4)


def targets_after_each_step(lib, updater, options):
    loss = randomize(make_loss(lib, "td3"))
    update = getattr(lib.objectives, updater)(loss, **options)
    history = [[leaf.clone() for leaf in leaves(loss, "target_qvalue")]]
    randomize(loss)
    for _ in range(4):
        update.step()
        history.append(
            [leaf.clone() for leaf in leaves(loss, "target_actor") + leaves(loss, "target_qvalue")]
        )
    return history


@pytest.mark.parametrize(
    ("updater", "options"),
    [
        ("SoftUpdate", {"tau": 0.1}),
        ("SoftUpdate", {"eps": 0.7}),
        ("HardUpdate", {"value_network_update_interval": 3}),
    ],
)
def test_target_updates(assert_parity, updater, options):
    assert_parity(targets_after_each_step, updater, options)
