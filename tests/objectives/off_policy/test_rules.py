"""What holds for every off-policy loss: endings, placeholders, edges, shapes, and who trains what."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential
from torch import nn

import rollick.data
import rollick.modules
from rollick._core.batch import Batch
from rollick.data import Bounded, Categorical, Composite, OneHot
from rollick.modules import (
    MLP,
    GRUModule,
    LSTMModule,
    MaskedCategorical,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
)
from rollick.objectives import (
    CQLLoss,
    CrossQLoss,
    DDPGLoss,
    DiscreteSACLoss,
    DistributionalDQNLoss,
    DQNLoss,
    IQLLoss,
    REDQLoss,
    SACLoss,
    SoftUpdate,
    TD3Loss,
    ValueEstimators,
)
from rollick.objectives.functional import categorical_projection
from rollick.objectives.value import TD0Estimator
from tests.objectives.off_policy.cases import (
    ALGORITHMS,
    DISCRETE,
    Q_LEARNING,
    FixedNoise,
    Networks,
    fixed_noise,
    leaves,
    make_batch,
    make_loss,
    network_names,
    randomize,
    terms_of,
)

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def terms(loss, batch):
    with fixed_noise():
        return terms_of(loss(batch.clone()))


def tanh_actor(**options):
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, **options)


def q_network():
    return Networks(rollick).q_network()


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in ("c51", "qmix", "crossq")])
def test_truncation_bootstraps_and_termination_does_not(algorithm):
    is_soft = algorithm in ("sac", "discrete_sac", "tqc")
    options = {"alpha_init": 1e-9} if is_soft else {"min_alpha": None} if algorithm == "redq" else {}
    loss = make_loss(rollick, algorithm, **options).make_value_estimator(gamma=0.9)
    for name in {"qvalue", "value"} & set(network_names(loss)):
        for prefix, output in ("", 0.0), ("target_", 10.0):
            params = getattr(loss, f"{prefix}{name}_network_params").data.zero_()
            params["module", "0", "module", "2", "bias"].fill_(output)
    if algorithm == "redq":
        loss.log_alpha.data.fill_(-30)
    batch = make_batch(algorithm, size=(3,))
    batch["next", "reward"].fill_(1)
    loss(batch)
    error = batch["td_error"].flatten() if is_soft else batch["td_error"].flatten().sqrt()
    assert error.tolist() == pytest.approx([10, 10, 1])


# REDQ's temperature and CQL's penalty also draw actions at the next observation.
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in ("redq", "cql")])
def test_what_follows_a_termination_has_no_effect(algorithm):
    loss, batch = make_loss(rollick, algorithm), make_batch(algorithm)
    expected = terms(loss, batch)
    batch["next", "observation"][batch["next", "terminated"].squeeze(-1)] = math.nan
    torch.testing.assert_close(terms(loss, batch), expected)


@pytest.mark.parametrize(("step", "shares"), [(0, [0, 0, 1, 0]), (2, [0, 0.25, 0.75, 0])])
def test_a_distributional_target_moves_every_atom_unless_the_step_terminates(step, shares):
    """The next return is 1, the reward 0.5 and gamma 0.5, on atoms of -3, -1, 1 and 3."""
    loss, batch = make_loss(rollick, "c51", gamma=0.5), make_batch("c51")[step]
    (bias,) = [leaf for leaf in leaves(loss, "target_value") if leaf.shape == (8,)]
    bias.view(4, 2)[2] = 99.0
    batch["next", "reward"].fill_(0.5)
    log_probs = loss.value_network(batch.copy())["action_value"][:, batch["action"].argmax()]
    torch.testing.assert_close(
        loss.make_value_estimator()(batch)["loss"], -torch.tensor(shares).float() @ log_probs
    )


def test_returns_are_shared_between_atoms_that_lie_unevenly():
    support, returns = torch.tensor([0.0, 1.0, 5.0]), torch.tensor([-7.0, 2.0, 5.0])
    shares = categorical_projection(returns, torch.tensor([0.5, 0.4, 0.1]), support)
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.2])


@pytest.mark.parametrize("column", [False, True])
def test_discrete_sac_takes_indices_and_never_values_a_forbidden_action(column):
    logits, values = nn.Linear(3, 3), nn.Linear(3, 3)
    policy = TensorDictModule(logits, ["observation"], ["logits"])
    actor = ProbabilisticActor(policy, ["logits", "mask"], distribution_class=MaskedCategorical)
    loss = DiscreteSACLoss(actor, [TensorDictModule(values, ["observation"], ["action_value"])] * 2)
    batch = make_batch("dqn")
    batch["action"] = batch["action"].argmax(-1, keepdim=column)
    batch["mask"] = batch["next", "mask"] = torch.tensor([True, True, False]).expand(6, 3)
    expected = terms(loss, batch)
    for name in "qvalue", "target_qvalue":
        leaves(loss, name)[0].data[:, 2] = 1e6
    torch.testing.assert_close(found := terms(loss, batch), expected)
    sum(found.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in loss.parameters())
    assert loss.target_entropy == pytest.approx(0.98 * math.log(3))


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "qmix"])
def test_reported_values_are_one_for_each_step(algorithm):
    assert make_loss(rollick, algorithm)._q_values(Batch.of(make_batch(algorithm))).shape in (
        (6,),
        (2, 6),
        (10, 6),
    )


def test_a_terminated_step_has_no_entropy_bonus():
    loss = make_loss(rollick, "sac", alpha_init=5.0)
    loss.qvalue_network_params.data.zero_()
    batch = make_batch("sac")
    batch["next", "terminated"].fill_(True)
    loss(batch)
    assert torch.equal(batch["td_error"], batch["next", "reward"].abs().squeeze(-1))


@every_algorithm
def test_a_placeholder_is_replaced_by_the_steps_own_observation(algorithm):
    loss, batch = make_loss(rollick, algorithm, "batch_norm"), make_batch(algorithm)
    unseen, real = batch["next", "done"], batch.clone()
    real["next", "observation"] = torch.where(unseen, batch["observation"], batch["next", "observation"])
    batch["next", "observation"] = batch["next", "observation"].masked_fill(unseen, math.nan)
    batch["next", "placeholder"] = unseen
    torch.testing.assert_close(terms(copy.deepcopy(loss), real), terms(loss, batch))
    assert all(buffer.isfinite().all() for buffer in loss.buffers())


def test_skip_done_states_never_shows_the_actor_what_follows_a_termination():
    loss, batch = make_loss(rollick, "sac", "batch_norm", skip_done_states=True), make_batch("sac")
    batch["next", "observation"][batch["next", "terminated"].squeeze(-1)] = math.nan
    assert terms(loss, batch)["loss_qvalue"].isfinite()


@pytest.mark.parametrize("loss_class", [SACLoss, REDQLoss, CQLLoss, IQLLoss])
def test_saturated_actions_give_finite_values_and_gradients(loss_class):
    actor, batch = tanh_actor(), make_batch("sac")
    next(layer for layer in actor.modules() if isinstance(layer, nn.Linear)).bias.data[:2] = 20.0
    batch["action"] = batch["action"].sign()
    value = [Networks(rollick).v_network()] if loss_class is IQLLoss else []
    loss = loss_class(actor, q_network(), *value, **({"temperature": 1e4} if value else {}))
    total = sum(terms_of(loss(batch)).values())
    total.backward()
    assert total.isfinite()
    assert all(parameter.grad.isfinite().all() for parameter in loss.parameters())


@every_algorithm
def test_a_reward_without_its_last_dimension_raises(algorithm):
    batch = make_batch(algorithm)
    batch["next", "reward"] = batch["next", "reward"].squeeze(-1)
    with pytest.raises(RuntimeError, match="shape"):
        make_loss(rollick, algorithm)(batch)


@every_algorithm
def test_float64_rewards_suit_float32_networks(algorithm):
    loss, batch = make_loss(rollick, algorithm), make_batch(algorithm)
    expected = terms(loss, batch)
    batch["next", "reward"] = batch["next", "reward"].double()
    torch.testing.assert_close(terms(loss, batch), expected)


@every_algorithm
def test_the_batch_keeps_its_contents_and_gains_no_graph(algorithm):
    batch = make_batch(algorithm)
    before = batch.clone()
    make_loss(rollick, algorithm, "trunk")(batch)
    assert (batch.select(*before.keys(True, True)) == before).all()
    assert not batch.requires_grad


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in (*Q_LEARNING, "cql")])
def test_each_term_trains_only_its_own_parameters(algorithm, separate):
    loss = make_loss(rollick, algorithm, "trunk", separate_losses=separate)
    owners = {f"loss_{name}": leaves(loss, name) for name in network_names(loss)}
    owners["loss_alpha"] = [getattr(loss, "log_alpha", None)]
    actor = {id(leaf) for leaf in owners["loss_actor"]}
    for name, term in terms(loss, make_batch(algorithm)).items():
        loss.zero_grad()
        term.backward()
        expected = {id(leaf) for leaf in owners[name] if leaf.requires_grad}
        assert {id(p) for p in loss.parameters() if p.grad is not None} == expected
        assert not (separate and name != "loss_actor" and expected & actor)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "algorithm", ["ddpg", "td3", "td3bc", "sac", "discrete_sac", "tqc", "crossq", "redq", "iql"]
)
def test_separate_optimisers_in_any_order_equal_one_summed_step(algorithm, order):
    together = make_loss(rollick, algorithm, "trunk", separate_losses=True)
    apart, batch = copy.deepcopy(together), make_batch(algorithm)
    sum(terms(together, batch).values()).backward()
    torch.optim.SGD(together.parameters(), 0.1).step()
    for name, term in list(terms(apart, batch).items())[::order]:
        own = [apart.log_alpha] if name == "loss_alpha" else leaves(apart, name.removeprefix("loss_"))
        term.backward()
        torch.optim.SGD([leaf for leaf in own if leaf.requires_grad], 0.1).step()
    torch.testing.assert_close(apart.state_dict(), together.state_dict())


@pytest.mark.parametrize(
    ("algorithm", "methods"),
    [
        ("ddpg", {"loss_actor": "loss_actor", "loss_value": "loss_value"}),
        ("td3", {"loss_actor": "actor_loss", "loss_qvalue": "value_loss"}),
        ("sac", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_v2_loss"}),
        ("td3bc", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_loss"}),
        ("tqc", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_v2_loss"}),
        ("crossq", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_loss"}),
        ("discrete_sac", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_loss"}),
        ("discrete_cql", {"loss_qvalue": "value_loss", "loss_cql": "cql_loss"}),
        ("sac_v1", {"loss_qvalue": "qvalue_v1_loss", "loss_value": "value_loss"}),
        ("redq", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_loss"}),
        ("iql", {"loss_actor": "actor_loss", "loss_qvalue": "qvalue_loss", "loss_value": "value_loss"}),
        ("cql", {"loss_actor_bc": "actor_bc_loss", "loss_qvalue": "q_loss", "loss_cql": "cql_loss"}),
    ],
)
def test_each_method_gives_its_term(algorithm, methods):
    loss, batch = randomize(make_loss(rollick, algorithm, "trunk")), make_batch(algorithm)
    expected, parameters = terms(loss, batch), list(loss.parameters())
    for name, method in methods.items():
        with fixed_noise():
            term, _ = getattr(loss, method)(batch.clone())
        found, wanted = [
            (value, torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True))
            for value in (term, expected[name])
        ]
        torch.testing.assert_close(found, wanted)


def test_the_temperature_methods_take_what_the_other_methods_found():
    sac, batch = make_loss(rollick, "sac", alpha_init=0.5), make_batch("sac")
    found = sac.actor_loss(batch)[1]
    torch.testing.assert_close(sac.alpha_loss(found["log_prob"]).mean(), terms(sac, batch)["loss_alpha"])
    cql = make_loss(rollick, "cql", alpha_init=0.5, with_lagrange=True)
    expected = terms(cql, batch)
    with fixed_noise():
        cql.cql_loss(batch)
    torch.testing.assert_close(cql.alpha_loss(cql.actor_loss(batch)[1])[0], expected["loss_alpha"])
    torch.testing.assert_close(cql.alpha_prime_loss(batch)[0], expected["loss_alpha_prime"])


@pytest.mark.parametrize(
    "spec",
    [
        Bounded(-1, 1, (2,)),
        Bounded(-1, 1, (7, 2)),
        Composite(action=Bounded(-1, 1, (7, 5, 2)), shape=(7, 5)),
    ],
)
def test_the_automatic_target_entropy_ignores_batch_dimensions(spec):
    assert SACLoss(tanh_actor(), q_network(), action_spec=spec).target_entropy == -2


def test_the_target_entropy_needs_no_spec_once_it_has_seen_an_action():
    loss = SACLoss(tanh_actor(), q_network())
    loss(make_batch("sac"))
    assert loss.target_entropy == -2


def test_alpha_stays_within_its_limits_and_may_be_fixed_at_zero():
    loss = make_loss(rollick, "sac", min_alpha=0.5, max_alpha=2.0)
    loss.log_alpha.data.fill_(9)
    assert loss(make_batch("sac"))["alpha"].item() == pytest.approx(2)
    assert loss.log_alpha.item() == 9  # a forward pass changes no state
    loss = make_loss(rollick, "sac", alpha_init=0.0, fixed_alpha=True)
    assert sum(terms(loss, make_batch("sac")).values()).isfinite()
    assert "log_alpha" not in dict(loss.named_parameters())


def test_a_bare_normal_is_scored_over_the_whole_action():
    joint = make_loss(rollick, "iql")
    apart = copy.deepcopy(joint)
    actor = ProbabilisticActor(
        apart.actor_network[0], ["loc", "scale"], distribution_class=torch.distributions.Normal
    )
    apart.convert_to_functional(actor, "actor_network")
    batch = make_batch("iql")
    torch.testing.assert_close(terms(apart, batch), terms(joint, batch))


def test_cql_draws_uniform_actions_from_the_whole_range():
    seen = []
    critic = q_network()
    critic[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["action"]))
    CQLLoss(tanh_actor(), critic, action_spec=Bounded(-5, 5, (2,)), num_random=50).cql_loss(make_batch("cql"))
    assert 4.5 < max(action.abs().max() for action in seen) <= 5


def test_float64_bounds_leave_no_float64_in_a_float32_loss():
    loss = make_loss(rollick, "td3", action_spec=Bounded(-1, 1, (2,), dtype=torch.float64))
    assert {buffer.dtype for buffer in loss.buffers()} == {torch.float32}


def test_td3_takes_the_spec_of_a_batched_env():
    loss = make_loss(rollick, "td3", action_spec=Bounded(-1, 1, (7, 2)))
    assert loss(make_batch("td3"))["pred_value"].shape == (2, 6)


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("encode", ["one_hot", "index", "column"])
def test_dqn_keeps_masked_actions_out_of_the_target(encode, double):
    network = nn.Linear(1, 3)
    network.weight.data.zero_()
    network.bias.data = torch.tensor([1.0, 5.0, 100.0])
    spec = OneHot(3) if encode == "one_hot" else Categorical(3)
    loss = DQNLoss(QValueActor(network, spec=spec, action_mask_key="mask"), double_dqn=double)
    action = {"one_hot": [[1, 0, 0]] * 2, "index": [0, 0], "column": [[0], [0]]}[encode]
    ended = torch.tensor([[False], [True]])
    after = {
        "observation": torch.zeros(2, 1),
        "reward": torch.zeros(2, 1),
        "done": ended,
        "terminated": ended,
    }
    after["mask"] = torch.tensor([[True, True, False], [False, False, False]])
    batch = TensorDict(observation=torch.zeros(2, 1), action=torch.tensor(action), next=after, batch_size=2)
    batch["mask"] = torch.tensor([[True, False, True]] * 2)
    loss.make_value_estimator(gamma=1.0)(batch)
    assert batch["td_error"].tolist() == [[16.0], [1.0]]


def test_dqn_wraps_a_plain_network_and_refuses_the_wrong_encoding():
    assert DQNLoss(nn.Linear(3, 2), action_space=OneHot(2))(make_batch("dqn"))["loss"].requires_grad
    with pytest.raises(RuntimeError, match="action_space"):
        DQNLoss(nn.Linear(3, 2), action_space="categorical")(make_batch("dqn"))


def test_a_large_ensemble_equals_its_float64_form():
    critic = TensorDictModule(
        MLP(5, 1, num_cells=[256, 256]), ["observation", "action"], ["state_action_value"]
    )
    loss, batch = SACLoss(Networks(rollick).stochastic_actor(), critic), make_batch("sac", size=(2, 64))
    wide_batch = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    results = []
    for module, steps in (loss, batch), (copy.deepcopy(loss).double(), wide_batch):
        total = sum(terms(module, steps).values())
        results.append([total, *torch.autograd.grad(total, list(module.parameters()))])
    torch.testing.assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-5)


def recurrent_sac(memory_class):
    def memory(name):
        states = [f"{name}_{part}" for part in ("hc" if memory_class is LSTMModule else "h")]
        return memory_class(
            3, 4, in_keys=["observation", *states], out_keys=[name, *[("next", s) for s in states]]
        )

    head = TensorDictModule(
        nn.Sequential(nn.Linear(4, 4), NormalParamExtractor()), ["mind"], ["loc", "scale"]
    )
    actor = ProbabilisticActor(
        TensorDictSequential(memory("mind"), head), ["loc", "scale"], distribution_class=FixedNoise
    )
    value = TensorDictModule(MLP(6, 1, num_cells=[4]), ["view", "action"], ["state_action_value"])
    return SACLoss(actor, TensorDictSequential(memory("view"), value))


def two_episodes():
    """Return three steps that end by truncation, and two of the next episode."""
    batch, seen = make_batch("sac", size=(5,)), torch.randn(7, 3)
    batch["observation"], batch["next", "observation"] = seen[[0, 1, 2, 4, 5]], seen[[1, 2, 3, 5, 6]]
    batch["is_init"] = torch.tensor([1, 0, 0, 1, 0]).bool().unsqueeze(-1)
    batch["next", "done"] = torch.tensor([0, 0, 1, 0, 0]).bool().unsqueeze(-1)
    batch["next", "terminated"] = batch["next", "is_init"] = torch.zeros(5, 1).bool()
    return batch, seen


@pytest.mark.parametrize("memory_class", [GRUModule, LSTMModule])
def test_a_recurrent_target_remembers_its_own_episode_and_no_other(memory_class):
    loss, (batch, seen) = randomize(recurrent_sac(memory_class)), two_episodes()
    sum(terms_of(loss(batch)).values()).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in loss.parameters())

    def q_values(params, steps):
        values = []
        for member in params.data.unbind(0):
            with torch.nn.utils.stateless._reparametrize_module(
                loss.qvalue_network, dict(member.flatten_keys(".").items())
            ):
                values.append(loss.qvalue_network(steps.copy())["state_action_value"].squeeze(-1))
        return torch.stack(values)

    with rollick.modules.set_recurrent_mode(True), torch.no_grad():
        soft_values = []
        for episode in seen[:4], seen[4:]:
            steps = TensorDict(
                observation=episode, is_init=torch.zeros(len(episode), 1).bool(), batch_size=len(episode)
            )
            policy = loss.actor_network.get_dist(steps.copy())
            steps["action"] = policy.rsample()
            value = q_values(loss.target_qvalue_network_params, steps).amin(0) - policy.log_prob(
                steps["action"]
            )
            soft_values.append(value[1:])
        target = batch["next", "reward"].squeeze(-1) + 0.99 * torch.cat(soft_values)
        expected = (q_values(loss.qvalue_network_params, batch) - target).abs().amax(0)
    torch.testing.assert_close(batch["td_error"], expected)


@every_algorithm
@pytest.mark.parametrize("kind", ["trunk", "batch_norm"])
def test_saved_copied_and_converted_losses_give_the_same_terms(algorithm, kind):
    loss, batch = randomize(make_loss(rollick, algorithm, kind)), make_batch(algorithm)
    file, loaded = io.BytesIO(), make_loss(rollick, algorithm, kind)
    torch.save(loss.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = [loaded, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))]
    wide, expected = copy.deepcopy(loss).to(torch.float64), terms(loss, batch)
    for tensor in loss.state_dict().values():
        tensor.zero_()
    for other in copies:
        torch.testing.assert_close(terms(other, batch), expected)
    found = terms(wide, batch.apply(lambda x: x.double() if x.is_floating_point() else x))
    torch.testing.assert_close(
        found, {name: term.double() for name, term in expected.items()}, rtol=1e-4, atol=1e-4
    )


@every_algorithm
def test_nothing_is_read_back_from_the_device(algorithm):
    loss = make_loss(rollick, algorithm, "trunk").to("meta")
    batch = (
        make_batch(algorithm)
        .set("priority_weight", torch.ones(6))
        .set(("collector", "mask"), torch.ones(6).bool())
    )
    sum(terms_of(loss(batch.to("meta"))).values()).backward()
    if algorithm != "crossq":
        SoftUpdate(loss, tau=0.1).step()
    assert all(parameter.grad.is_meta for parameter in loss.parameters())


@pytest.mark.parametrize(
    ("algorithm", "kind", "backend"),
    [
        ("dqn", "plain", "eager"),
        ("ddpg", "trunk", "eager"),
        ("td3", "heads", "eager"),
        ("sac", "batch_norm", "eager"),
        ("redq", "tanh", "aot_eager"),
        ("sac", "recurrent", "eager"),
        ("cql", "trunk", "eager"),
        ("iql", "agents", "eager"),
    ],
)
def test_compiles_once_as_one_graph(algorithm, kind, backend):
    if kind == "recurrent":
        loss, batch = recurrent_sac(GRUModule), two_episodes()[0][2:4]
    elif kind == "tanh":
        loss = REDQLoss(tanh_actor(), q_network(), num_qvalue_nets=3)
        batch = make_batch(algorithm)
    else:
        loss, batch = make_loss(rollick, algorithm, kind), make_batch(algorithm, kind)
    torch.compiler.reset()
    results = []
    for function in torch.compile(loss, fullgraph=True, backend=backend), loss:
        for _ in range(2):
            torch.manual_seed(0)
            with torch._dynamo.config.patch(error_on_recompile=True):
                found = terms_of(function(steps := batch.clone()))
        gradients = torch.autograd.grad(sum(found.values()), list(loss.parameters()))
        results.append((found, gradients, steps["td_error"]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(("target_entropy", "limit"), [(-99.0, 0.5), (99.0, 2.0)])
def test_a_compiled_temperature_trains_and_stays_near_its_limit(target_entropy, limit):
    loss = REDQLoss(
        tanh_actor(),
        q_network(),
        num_qvalue_nets=2,
        min_alpha=0.5,
        max_alpha=2.0,
        target_entropy=target_entropy,
    )
    torch.compiler.reset()
    # This backend saves tensors for the backward pass as the default one does.
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager_decomp_partition")
    optimizer = torch.optim.SGD([loss.log_alpha], lr=0.0005)
    for _ in range(40):
        optimizer.zero_grad()
        sum(terms_of(compiled(make_batch("redq"))).values()).backward()
        optimizer.step()
    assert loss.log_alpha.exp().item() == pytest.approx(limit, rel=0.15)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: make_loss(rollick, "sac", reduction="max"), ValueError, "reduction"),
        (lambda: make_loss(rollick, "sac", loss_function="l3"), NotImplementedError, "smooth_l1"),
        (lambda: make_loss(rollick, "sac", gamma=0.9), TypeError, "gamma"),
        (lambda: make_loss(rollick, "sac", min_alpha=2.0, max_alpha=1.0), ValueError, "min_alpha"),
        (lambda: make_loss(rollick, "sac", num_qvalue_nets=0), ValueError, "at least one"),
        (lambda: make_loss(rollick, "sac").set_keys(prize="x"), ValueError, "prize"),
        (
            lambda: make_loss(rollick, "sac").make_value_estimator(ValueEstimators.GAE),
            NotImplementedError,
            "TD0",
        ),
        (lambda: make_loss(rollick, "dqn", double_dqn=True, delay_value=False), ValueError, "delay_value"),
        (lambda: make_loss(rollick, "td3", bounds=(-1, 1)), ValueError, "either"),
        (
            lambda: make_loss(rollick, "sac", use_prioritized_weights=True)(make_batch("sac")),
            KeyError,
            "priority_weight",
        ),
        (lambda: make_loss(rollick, "sac")(make_batch("sac").exclude("action")), KeyError, "action"),
        (lambda: make_loss(rollick, "tqc", loss_function="l2"), TypeError, "loss_function"),
        (
            lambda: make_loss(rollick, "tqc", top_quantiles_to_drop_per_net=3)(make_batch("tqc")),
            ValueError,
            "leaves none",
        ),
        (
            lambda: make_loss(rollick, "discrete_sac", num_actions=3)(make_batch("dqn")),
            RuntimeError,
            "num_actions",
        ),
        (
            lambda: DiscreteSACLoss(tanh_actor(), Networks(rollick).dqn_network())(make_batch("dqn")),
            TypeError,
            "SACLoss",
        ),
        (lambda: DistributionalDQNLoss(nn.Linear(3, 2), gamma=0.9), TypeError, "DistributionalQValueActor"),
        (lambda: CrossQLoss(recurrent_sac(GRUModule).actor_network, q_network()), ValueError, "recurrent"),
        (lambda: DQNLoss(nn.Linear(3, 2)), ValueError, "action_space"),
        (lambda: DQNLoss(nn.Linear(3, 2), action_space=Bounded(-1, 1, (2,))), ValueError, "SACLoss"),
        (
            lambda: SACLoss(tanh_actor(), TensorDictModule(MLP(out_features=1), ["action"], ["q"])),
            RuntimeError,
            "input size",
        ),
        (lambda: DDPGLoss(nn.Linear(3, 2), q_network()), TypeError, "TensorDictModule"),
        (lambda: TD3Loss(tanh_actor(), [q_network()] * 3, bounds=(-1, 1)), ValueError, "num_qvalue_nets"),
        (
            lambda: SACLoss(tanh_actor(), [q_network(), Networks(rollick).v_network()]),
            ValueError,
            "same layers",
        ),
        (lambda: SACLoss(tanh_actor(out_keys=["push"]), q_network())(make_batch("sac")), KeyError, "push"),
        (lambda: SACLoss(q_network(), q_network())(make_batch("sac")), TypeError, "ProbabilisticActor"),
    ],
)
def test_mistakes_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in DISCRETE])
def test_actions_taken_with_gradients_carry_none_back_to_the_actor(algorithm):
    loss, batch, encoder = make_loss(rollick, algorithm), make_batch(algorithm), nn.Linear(3, 3)
    batch["action"] = loss.actor_network(batch.exclude("action"))["action"]
    batch["observation"] = encoder(batch["observation"])
    term = loss(batch)["loss_value" if algorithm == "ddpg" else "loss_qvalue"]
    term.backward()
    assert all(weight.grad is None for weight in loss.actor_network.parameters())
    assert encoder.weight.grad.any()


@pytest.mark.parametrize("double", [False, True])
def test_a_truncated_step_whose_next_mask_is_empty_has_the_unmasked_target(double):
    loss = DQNLoss(QValueActor(nn.Linear(3, 2), spec=OneHot(2), action_mask_key="mask"), double_dqn=double)
    batch = make_batch("dqn")
    batch["mask"] = batch["next", "mask"] = torch.ones(6, 2, dtype=torch.bool)
    expected = terms(loss, batch)
    batch["next", "mask"] = ~batch["next", "done"].expand(6, 2)
    torch.testing.assert_close(terms(loss, batch), expected)


class TwoHeads(CompositeDistribution):
    def __init__(self, params):
        super().__init__(params, **HEADS)


HEADS = {
    "distribution_map": {"left": FixedNoise, "right": FixedNoise},
    "name_map": {"left": ("action", "left"), "right": ("action", "right")},
}


@pytest.mark.parametrize("loss_class", [SACLoss, REDQLoss, CQLLoss])
@pytest.mark.parametrize(
    "options",
    [
        {"distribution_class": partial(CompositeDistribution, **HEADS)},
        {"distribution_class": TwoHeads},
        {"distribution_class": CompositeDistribution, "distribution_kwargs": HEADS},
    ],
)
def test_heads_below_the_action_key_however_the_composite_is_given(loss_class, options):
    def head(name):
        network = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
        return TensorDictModule(
            network, ["observation"], [("params", name, "loc"), ("params", name, "scale")]
        )

    module, critic = TensorDictSequential(head("left"), head("right")), Networks(rollick, "heads").q_network()
    usual = {"distribution_class": CompositeDistribution, "distribution_kwargs": HEADS}
    results, batch = [], make_batch("sac", "heads")
    for settings in usual, {"out_keys": ["action"], **options}:
        torch.manual_seed(0)
        results.append(terms(loss_class(ProbabilisticActor(module, ["params"], **settings), critic), batch))
    torch.testing.assert_close(*results)


def test_an_estimator_class_may_be_given_its_own_network():
    loss, critic, batch = make_loss(rollick, "sac"), Networks(rollick).v_network(), make_batch("sac")
    expected = terms(loss.make_value_estimator(gamma=0.5), batch)
    loss.make_value_estimator(TD0Estimator, value_network=critic, gamma=0.5)
    assert loss.value_estimator.value_network is critic
    torch.testing.assert_close(terms(loss, batch), expected)


def test_n_step_targets_refuse_a_memory_that_was_not_stored():
    batch = two_episodes()[0].set("steps_to_next_obs", torch.tensor([2, 2, 1, 2, 1]))
    with pytest.raises(KeyError, match=r"MultiStep.*mind_h"):
        recurrent_sac(GRUModule)(batch)


@every_algorithm
def test_each_entry_of_an_unreduced_result_starts_with_its_batch_size(algorithm):
    result = make_loss(rollick, algorithm, "plain", reduction="none")(make_batch(algorithm))
    assert {term.shape[: result.ndim] for term in result.values()} == {result.batch_size}
