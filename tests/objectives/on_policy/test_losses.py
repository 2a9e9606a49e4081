import copy
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.distributions import Categorical, Normal
from torch.testing import assert_close

from rollick._core.exploration import ExplorationType, set_exploration_type
from rollick.modules import LSTMModule, MaskedCategorical, ProbabilisticActor, TanhNormal, TruncatedNormal
from rollick.objectives import (
    A2CLoss,
    ClipPPOLoss,
    HardUpdate,
    KLPENPPOLoss,
    PPOLoss,
    ReinforceLoss,
    ValueEstimators,
)

LOSSES = [ReinforceLoss, A2CLoss, PPOLoss, ClipPPOLoss, KLPENPPOLoss]
every_loss = pytest.mark.parametrize("kind", LOSSES)


class Agent(nn.Module):
    """A categorical actor and a critic on one trunk, under the keys of ``group``."""

    def __init__(self, group=(), trunk=None):
        super().__init__()
        self.trunk, self.policy, self.worth = nn.Linear(3, 4), nn.Linear(4, 3), nn.Linear(4, 1)
        features, logits = (*group, "features"), (*group, "logits")
        shared = trunk or TensorDictModule(self.trunk, [(*group, "observation")], [features])
        self.critic = TensorDictSequential(
            shared, TensorDictModule(self.worth, [features], [(*group, "state_value")])
        )
        self.actor = ProbabilisticActor(
            TensorDictSequential(shared, TensorDictModule(self.policy, [features], [logits])),
            in_keys={"logits": logits},
            out_keys=[(*group, "action")],
            distribution_class=Categorical,
            return_log_prob=True,
        )


def steps(*size, dtype=torch.float32):
    numbers = {
        key: torch.randn(*size, 1, dtype=dtype) for key in ("advantage", "value_target", "state_value")
    }
    numbers["logits"] = torch.randn(*size, 3, dtype=dtype)
    numbers["action_log_prob"] = 0.4 * torch.randn(size, dtype=dtype) - 1.1
    return TensorDict(
        {"observation": torch.randn(*size, 3, dtype=dtype), "action": torch.randint(3, size), **numbers}, size
    )


def terms(outputs):
    return {key: term for key, term in outputs.items() if key.startswith("loss")}


def gradient(term, module, **options):
    return torch.autograd.grad(
        term.sum(), list(module.parameters()), retain_graph=True, materialize_grads=True, **options
    )


def row_by_row(kind, agent, data, options):
    """Return each term for each row, from the papers' formulas."""
    advantages = data["advantage"].flatten().tolist()
    if options.get("normalize_advantage") and len(advantages) > 1:
        mean = sum(advantages) / len(advantages)
        deviation = math.sqrt(sum((a - mean) ** 2 for a in advantages) / (len(advantages) - 1))
        advantages = [(a - mean) / deviation for a in advantages]
    distance = {
        "l1": abs,
        "l2": lambda error: error**2,
        "smooth_l1": lambda error: error**2 / 2 if abs(error) < 1 else abs(error) - 0.5,
    }[options["loss_critic_type"]]
    rows = []
    for row, advantage in zip(data.reshape(-1), advantages, strict=True):
        features = agent.trunk(row["observation"])
        probs = agent.policy(features).softmax(-1)
        ratio = probs[row["action"]] / row["action_log_prob"].exp()
        gain = ratio * advantage if issubclass(kind, PPOLoss) else probs[row["action"]].log() * advantage
        if kind is ClipPPOLoss:
            gain = min(gain, ratio.clamp(0.75, 1.25) * advantage)
        if kind is KLPENPPOLoss:
            gain = gain - sum(
                p * (p / q).log() for p, q in zip(row["logits"].softmax(-1), probs, strict=True)
            )
        value = agent.worth(features.detach() if options["separate_losses"] else features)[0]
        old, target, limit = row["state_value"][0], row["value_target"][0], options["clip_value"]
        error = distance(value - target)
        if limit is not None:
            error = max(error, distance(old + (value - old).clamp(-limit, limit) - target))
        if kind is ReinforceLoss:
            rows.append({"loss_actor": -gain, "loss_value": error})
        else:
            entropy = -(probs * probs.log()).sum()
            rows.append(
                {"loss_objective": -gain, "loss_critic": 0.5 * error, "loss_entropy": -0.125 * entropy}
            )
    return {key: torch.stack([row[key] for row in rows]).view(data.shape) for key in rows[0]}


@every_loss
@settings(max_examples=20)
@given(
    size=st.sampled_from([(), (1,), (7,), (7,), (2, 3), (3, 1, 2)]),
    options=st.fixed_dictionaries(
        {
            "loss_critic_type": st.sampled_from(["l1", "l2", "smooth_l1"]),
            "reduction": st.sampled_from(["mean", "mean", "sum", "none"]),
            "clip_value": st.sampled_from([None, 0.5]),
            "separate_losses": st.booleans(),
        }
    ),
    normalize=st.booleans(),
    seed=st.integers(0, 999),
)
def test_losses_equal_float64_loops_in_value_and_gradient(kind, size, options, normalize, seed):
    torch.manual_seed(seed)
    if kind is not ReinforceLoss:
        options = options | {"entropy_coeff": 0.125, "critic_coeff": 0.5}
    if issubclass(kind, PPOLoss):
        options["normalize_advantage"] = normalize
    if kind is ClipPPOLoss:
        options["clip_epsilon"] = 0.25
    agent, data = (
        Agent().double(),
        steps(*size, dtype=torch.float64) if size else steps(1, dtype=torch.float64)[0],
    )
    before = data.clone()
    found = terms(kind(agent.actor, agent.critic, **options)(data))
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[options["reduction"]]
    expected = {key: reduce(rows) for key, rows in row_by_row(kind, agent, data, options).items()}
    assert_close(found, expected, atol=1e-12, rtol=1e-12)
    for key in expected:
        assert_close(gradient(found[key], agent), gradient(expected[key], agent), atol=1e-12, rtol=1e-12)
    assert (data == before).all()


@every_loss
@pytest.mark.parametrize("estimator", ValueEstimators)
def test_a_missing_advantage_is_estimated_with_the_right_bootstrap(kind, estimator):
    agent = Agent()
    nn.init.zeros_(agent.worth.weight)
    nn.init.constant_(agent.worth.bias, 10.0)
    data = steps(3).select("observation", "action", "action_log_prob", "logits")
    data["action_log_prob"].fill_(-9.0)  # so that V-trace weighs each step by 1
    ended = torch.ones(3, 1, dtype=torch.bool)
    unseen, terminated = torch.tensor([[[False], [False], [True]], [[False], [True], [False]]])
    data["next"] = {"observation": torch.ones(3, 3).masked_fill(unseen | terminated, math.nan), "done": ended}
    data["next"].update({"reward": torch.ones(3, 1), "terminated": terminated, "placeholder": unseen})
    loss = kind(agent.actor, agent.critic, loss_critic_type="l1", reduction="none")
    found = terms(loss.make_value_estimator(estimator, gamma=0.9)(data))
    assert_close(found.get("loss_critic", found.get("loss_value")), torch.tensor([0.0, 9.0, 0.0]))
    assert all(slope.isfinite().all() for slope in gradient(sum(found.values()), agent))
    assert "advantage" not in data


@every_loss
def test_each_term_has_its_own_graph_and_trains_only_its_own_network(kind):
    actor, critic = Agent().actor, Agent().critic
    loss = kind(actor, critic, **({} if kind is ReinforceLoss else {"entropy_bonus": False}))
    assert set(loss.parameters()) == {*actor.parameters(), *critic.parameters()}
    actor_term, critic_term = terms(loss(steps(6))).values()
    actor_term.backward()
    assert all(weight.grad is None for weight in critic.parameters())
    actor.zero_grad()
    critic_term += 1
    critic_term.backward()
    assert all(weight.grad is None for weight in actor.parameters())
    assert all(weight.grad is not None for weight in critic.parameters())


@every_loss
def test_a_shared_trunk_runs_once_and_a_copy_has_its_own_weights(kind):
    agent, data, calls = Agent(), steps(4), []
    agent.trunk.register_forward_hook(lambda *_: calls.append(1))
    loss = kind(agent.actor, agent.critic).eval()
    expected = terms(loss(data))
    assert calls == [1]
    twin = copy.deepcopy(loss)
    nn.init.zeros_(agent.trunk.weight)
    assert_close(terms(twin(data)), expected)


@every_loss
@pytest.mark.parametrize("separate", [False, True])
def test_a_critic_may_be_a_head_on_the_actors_fresh_features(kind, separate):
    agent, data = Agent(), steps(4).set("features", torch.zeros(4, 4))
    critics = agent.critic, agent.critic[1]
    whole, head = [sum(terms(kind(agent.actor, c, separate_losses=separate)(data)).values()) for c in critics]
    assert_close(gradient(head, agent), gradient(whole, agent))


def test_a_delayed_actor_is_the_centre_of_the_clip():
    agent, data = Agent(), steps(8)
    loss = ClipPPOLoss(agent.actor, agent.critic, delay_actor=True)
    updater = HardUpdate(loss, value_network_update_interval=1)
    nn.init.normal_(agent.policy.weight, std=5.0)
    assert loss(data)["clip_fraction"] > 0
    updater.step()
    updater.step()
    assert loss(data)["clip_fraction"] == 0


@every_loss
def test_padding_changes_no_term(kind):
    agent, data = Agent(), steps(3, 4)
    real = data["collector", "mask"] = torch.rand(3, 4) < 0.6
    loss = kind(
        agent.actor, agent.critic, **({"normalize_advantage": True} if issubclass(kind, PPOLoss) else {})
    )
    twin = copy.deepcopy(loss)
    assert_close(terms(loss(data)), terms(twin(data[real].exclude("collector"))))
    assert_close(loss.state_dict(), twin.state_dict())


@every_loss
def test_agents_are_scored_apart(kind):
    team, alone = Agent(("agents",)), Agent()
    alone.load_state_dict(team.state_dict())
    data = steps(5, 2)
    apart = {"normalize_advantage": True, "normalize_advantage_exclude_dims": (-2,)}
    options = {"reduction": "none", **(apart if issubclass(kind, PPOLoss) else {})}
    loss = kind(team.actor, team.critic, **options)
    loss.set_keys(
        advantage=("agents", "advantage"),
        value=("agents", "state_value"),
        value_target=("agents", "value_target"),
    )
    options.pop("normalize_advantage_exclude_dims", None)
    each = [terms(kind(alone.actor, alone.critic, **options)(own)) for own in data.unbind(1)]
    expected = {key: torch.stack([own[key] for own in each], 1) for key in each[0]}
    assert_close(terms(loss(TensorDict({"agents": data}, [5]))), expected)


@every_loss
def test_several_heads_are_one_joint_action(kind):
    logits, normal = nn.Linear(3, 4), nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    names = {"name_map": {name: ("action", name) for name in ("gear", "push")}}
    actor = ProbabilisticTensorDictSequential(
        TensorDictModule(logits, ["observation"], [("params", "gear", "logits")]),
        TensorDictModule(normal, ["observation"], [("params", "push", "loc"), ("params", "push", "scale")]),
        ProbabilisticTensorDictModule(
            ["params"],
            distribution_class=CompositeDistribution,
            distribution_kwargs={"distribution_map": {"gear": Categorical, "push": Normal}, **names},
            return_log_prob=True,
        ),
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        data = actor(steps(5).select("observation", "advantage"))
    gear, push = Categorical(logits=logits(data["observation"])), Normal(*normal(data["observation"]))
    joint = gear.log_prob(data["action", "gear"]) + push.log_prob(data["action", "push"]).sum(-1)
    weight = torch.ones(5) if issubclass(kind, PPOLoss) else joint
    found = list(terms(kind(actor, reduction="none")(data)).values())
    assert_close(found[0], -weight * data["advantage"][:, 0])
    if kind is not ReinforceLoss:
        loss = kind(actor, reduction="none", entropy_coeff={("action", "gear"): 2.0, ("action", "push"): 3.0})
        assert_close(loss(data)["loss_entropy"], -2 * gear.entropy() - 3 * push.entropy().sum(-1))


def test_a_recurrent_actor_scores_its_own_sequences_as_it_did_live():
    memory = LSTMModule(input_size=3, hidden_size=4, in_key="observation", out_key="features")
    agent, data = Agent(trunk=memory), steps(2, 6).exclude("action", "action_log_prob")
    data["is_init"] = torch.rand(2, 6, 1) < 0.3
    state, taken = {key: torch.randn(2, 1, 4) for key in ("recurrent_state_h", "recurrent_state_c")}, []
    with torch.no_grad():
        for step in data.unbind(1):
            taken.append(
                agent.actor(step.update({key: h * ~step["is_init"][..., None] for key, h in state.items()}))
            )
            state = dict(taken[-1]["next"].items())
    outputs = ClipPPOLoss(agent.actor, agent.critic)(torch.stack(taken, 1))
    assert_close([outputs["max_ratio"], outputs["mean_ratio"]], [torch.tensor(1.0)] * 2)
    assert all(slope.any() for slope in gradient(outputs["loss_critic"], memory))


@every_loss
def test_forbidden_actions_keep_everything_finite(kind):
    policy = TensorDictModule(nn.Linear(3, 3), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        policy, ["logits", "mask"], distribution_class=MaskedCategorical, return_log_prob=True
    )
    data = steps(6).set("mask", torch.tensor([True, False, True]).expand(6, 3))
    with torch.no_grad():
        actor(data)
    slopes = gradient(sum(terms(kind(actor)(data)).values()), actor)
    assert all(slope.isfinite().all() and slope[0].any() and not slope[1].any() for slope in slopes)


@pytest.mark.parametrize(
    ("dtarg", "factor", "limit"), [(1e-3, 2, 2.0**20), (99.0, 0.5, 2.0**-20), (None, 1, 1)]
)
def test_the_penalty_adapts_after_each_call_and_can_always_come_back(dtarg, factor, limit):
    agent, data = Agent(), steps(4)
    loss = KLPENPPOLoss(agent.actor).eval()
    kl = loss(data)["kl"].mean().item()
    assert loss.beta == 1
    loss.dtarg = dtarg or kl
    first, second = [loss.train()(data)["loss_objective"] for _ in range(2)]
    assert (second - first).item() == pytest.approx((factor - 1) * kl, abs=1e-5)
    (first + second).backward()
    for _ in range(22):
        loss(data)
    assert loss.beta == limit
    loss.reset()
    assert loss.beta == 1


@pytest.mark.parametrize("kind", [TanhNormal, TruncatedNormal])
def test_the_penalty_is_the_divergence_from_the_stored_parameters(kind):
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    policy = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(policy, ["loc", "scale"], distribution_class=kind, return_log_prob=True)
    with torch.no_grad():
        data = actor(steps(2))
        network[0].bias += 0.5
    old, new = kind(data["loc"], data["scale"]), actor.get_dist(data.copy())
    actions = old.sample((20_000,)).clone()
    loss = KLPENPPOLoss(actor, samples_mc_kl=20_000)
    assert_close(
        loss(data)["kl"][:, 0], (old.log_prob(actions) - new.log_prob(actions)).mean(0), atol=0.02, rtol=0
    )
    with pytest.raises(KeyError, match="loc"):
        loss(data.exclude("loc"))


def test_the_ratio_is_one_on_fresh_saturated_actions():
    network = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    network[0].bias.data[:2] = torch.tensor([20.0, -20.0])
    policy = TensorDictModule(network, ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(policy, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        data = actor(steps(16))
    outputs = ClipPPOLoss(actor)(data)
    assert outputs["max_ratio"] == outputs["mean_ratio"] == 1
    assert all(slope.isfinite().all() for slope in gradient(sum(terms(outputs).values()), actor))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_clipped_ratio_may_overflow_and_a_nan_is_never_hidden(reduction):
    agent, data = (
        Agent(),
        steps(1).update({"advantage": torch.ones(1, 1), "action_log_prob": torch.tensor([-1e3])}),
    )
    loss = ClipPPOLoss(agent.actor, agent.critic, reduction=reduction)
    term = loss(data)["loss_objective"]
    assert_close(term, torch.tensor(-1.2))
    assert not any(slope.any() for slope in gradient(term, agent))
    for key in "advantage", "action_log_prob":
        assert loss(data.clone().set(key, data[key] * math.nan))["loss_objective"].isnan()


def test_schedules_and_scales_take_effect():
    agent, data = Agent(), steps(9)
    loss = ClipPPOLoss(agent.actor, agent.critic)
    loss.clip_epsilon.fill_(0.05)
    loss.critic_coeff.fill_(0.3)
    expected = terms(ClipPPOLoss(agent.actor, agent.critic, clip_epsilon=0.05, critic_coeff=0.3)(data))
    assert_close(terms(loss(data)), expected)
    assert_close(loss.loss_critic(data)[0].mean(), expected["loss_critic"])
    loss.advantage_norm = SimpleNamespace(scale=lambda: 4.0)
    assert_close(4 * loss(data)["loss_objective"], expected["loss_objective"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ReinforceLoss, {"separate_losses": True}),
        (A2CLoss, {"clip_value": 0.1}),
        (PPOLoss, {"delay_actor": True}),
        (ClipPPOLoss, {"normalize_advantage": True}),
        (KLPENPPOLoss, {}),
    ],
)
def test_compiled_losses_equal_eager_ones(kind, options):
    agent, data = Agent(), steps(3)
    if kind is A2CLoss:
        after = {"observation": torch.randn(3, 3), "reward": torch.ones(3, 1), "done": torch.rand(3, 1) < 0.5}
        data = data.exclude("advantage").set("next", after)
    loss = kind(agent.actor, agent.critic, **options)
    twin = kind(agent.actor, agent.critic, **options)
    results = [call(data) for call in (torch.compile(loss, fullgraph=True, backend="aot_eager"), twin)]
    assert_close(loss.state_dict(), twin.state_dict())
    assert_close(*[outputs.to_dict() for outputs in results])
    assert_close(*[gradient(sum(terms(outputs).values()), agent) for outputs in results])


@every_loss
def test_other_devices_need_no_value_on_the_host(kind):
    agent = Agent()
    assert all(
        term.is_meta for term in kind(agent.actor, agent.critic).to("meta")(steps(4).to("meta")).values()
    )


@every_loss
@pytest.mark.parametrize("key", ["advantage", "value_target", "action"])
def test_shapes_that_would_broadcast_raise(kind, key):
    agent, data = Agent(), steps(4)
    data[key] = data[key].unsqueeze(-1) if key == "action" else data[key].squeeze(-1)
    with pytest.raises(RuntimeError, match="shape"):
        kind(agent.actor, agent.critic)(data)


def test_bad_batches_are_named():
    agent, data = Agent(), steps(4)
    loss = ClipPPOLoss(agent.actor, agent.critic)
    for key in "action_log_prob", "value_target", "action":
        with pytest.raises(KeyError, match=f"needs '{key}'"):
            loss(data.exclude(key))
    data["action_log_prob"].requires_grad_()
    with pytest.raises(RuntimeError, match="requires grad"):
        loss(data)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"clip_epsilon": -0.1}, ValueError),
        ({"clip_epsilon": (0.1, 0.2), "clip_value": True}, ValueError),
        ({"critic_coeff": math.nan}, ValueError),
        ({"loss_critic_type": "l3"}, ValueError),
        ({"samples_mc_entropy": 0}, ValueError),
        ({"entropy_coeff": {"brake": 0.1}}, KeyError),
        ({"advantage_norm": True}, TypeError),
        ({"entropy_weight": 0.1}, TypeError),
        ({"entropy_coef": 0.1, "entropy_coeff": 0.2}, TypeError),
    ],
)
def test_bad_settings_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        ClipPPOLoss(Agent().actor, **options)


@every_loss
def test_older_keywords_mean_the_same(kind):
    agent, data = Agent(), steps(4)
    weights = {} if kind is ReinforceLoss else {"entropy_coef": 0.3, "critic_coef": 0.2}
    present = kind(agent.actor, agent.critic, **{f"{name}f": weight for name, weight in weights.items()})
    assert_close(terms(kind(actor=agent.actor, critic=agent.critic, **weights)(data)), terms(present(data)))
