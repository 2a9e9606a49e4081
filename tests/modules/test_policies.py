"""Actors, exploration and memory, in envs."""

import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictModuleBase, TensorDictSequential

from rollick import modules
from rollick._core.compat.tensordict import flatten
from rollick.collectors import Collector
from rollick.data import Bounded, Categorical, OneHot
from rollick.envs import (
    BatchSizeTransform,
    ExplorationType,
    InitTracker,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)
from rollick.modules import MLP
from rollick.modules._plans.plan import plan_of
from rollick.modules._plans.step import OpaqueStep
from rollick.objectives import PPOLoss
from tests.envs.toy_envs import Counter, NumpyCounter
from tests.recording import Recording

RANGE = Bounded(-1, 1, (2,))


def squashed(**options):
    network = torch.nn.Sequential(MLP(3, 4), modules.NormalParamExtractor())
    parameters = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(
        parameters, ["loc", "scale"], distribution_class=modules.TanhNormal, return_log_prob=True, **options
    )


def greedy(spec, eps=0.5):
    explorer = modules.EGreedyModule(
        spec, eps_init=eps, eps_end=0.0, annealing_num_steps=10, action_mask_key="mask"
    )
    return TensorDictSequential(modules.QValueActor(MLP(3, 3), spec=spec, action_mask_key="mask"), explorer)


POLICIES = {
    "squashed": squashed,
    "categorical": lambda: modules.ProbabilisticActor(
        TensorDictModule(MLP(3, 3), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    ),
    "greedy": lambda: greedy(OneHot(3)),
    "gaussian": lambda: TensorDictSequential(modules.Actor(MLP(3, 2)), modules.AdditiveGaussianModule(RANGE)),
    "correlated": lambda: TensorDictSequential(
        modules.Actor(MLP(3, 2)), modules.OrnsteinUhlenbeckProcessModule(RANGE)
    ),
}


def batch(rows=200):
    mask, first = torch.tensor([True, False, True]).expand(rows, 3), torch.ones(rows, 1, dtype=torch.bool)
    return TensorDict({"observation": torch.randn(rows, 3), "mask": mask, "is_init": first}, [rows])


@pytest.mark.parametrize("mode", [ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
@pytest.mark.parametrize("name", POLICIES)
def test_a_plan_does_what_calling_the_module_does(name, mode):
    policy, inputs = POLICIES[name](), batch()
    plan = plan_of(policy)
    assert not any(isinstance(step, OpaqueStep) for step in plan.steps)
    with torch.no_grad(), set_exploration_type(mode):
        torch.manual_seed(1)
        called = flatten(policy(inputs.clone()))
        torch.manual_seed(1)
        planned = plan(flatten(inputs), inputs.batch_size)
    torch.testing.assert_close({**flatten(inputs), **planned}, called, atol=1e-4, rtol=1e-4)


def test_a_hook_on_any_layer_still_runs():
    policy, calls = modules.Actor(MLP(1, 1)), []
    policy.module[0].register_forward_hook(lambda *_: calls.append(1))
    Counter().rollout(3, policy)
    assert len(calls) == 3


def test_epsilon_greedy_keeps_to_the_mask_and_anneals():
    policy, inputs = greedy(Categorical(3), eps=1.0), batch()
    best = policy[0](inputs.clone())["action"]
    with set_exploration_type(ExplorationType.RANDOM):
        explored = policy(inputs.clone())["action"]
        assert set(explored.tolist()) == {0, 2} and 0.35 < (explored != best).float().mean() < 0.65
        policy[1].step(10)
        assert torch.equal(policy(inputs.clone())["action"], best)


@pytest.mark.parametrize("name", ["gaussian", "correlated"])
def test_noise_stays_in_the_spec_and_is_off_when_deterministic(name):
    policy, inputs = POLICIES[name](), batch()
    plain = policy[0](inputs.clone())["action"]
    with set_exploration_type(ExplorationType.RANDOM):
        noisy = policy(inputs.clone())["action"]
    assert (noisy != plain).all() and (name == "gaussian" or RANGE.is_in(noisy))
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert torch.equal(policy(inputs.clone())["action"], plain)


def test_an_actor_that_cannot_cover_its_spec_warns():
    with pytest.warns(UserWarning):
        squashed(spec=Bounded(-2, 2, (2,)))


@pytest.mark.parametrize("kind", [modules.GRUModule, modules.LSTMModule])
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 4))
def test_memory_stays_in_its_episode_and_is_the_same_from_stored_steps(kind, lengths, steps):
    memory = kind(1, 4, in_key="observation", out_key="features")
    rows = SerialEnv(len(lengths), NumpyCounter, create_env_kwargs=[{"length": n} for n in lengths])
    env = TransformedEnv(rows, InitTracker()).append_transform(memory.make_tensordict_primer())
    policy = TensorDictSequential(memory, TensorDictModule(MLP(4, 1), ["features"], ["action"]))
    collector = Collector(env, policy, frames_per_batch=steps * len(lengths))
    batches = [collector.next() for _ in range(4)]
    whole, key = torch.cat(batches, 1), memory.in_keys[1]
    first = whole["is_init"].squeeze(-1)
    assert not whole[key][first].any()
    assert torch.equal(whole[key][:, 1:][~first[:, 1:]], whole["next", key][:, :-1][~first[:, 1:]])
    with torch.no_grad(), modules.set_recurrent_mode(True):
        for stored in batches:
            torch.testing.assert_close(memory(stored.exclude("features"))["features"], stored["features"])


@pytest.mark.parametrize("name", POLICIES)
def test_a_recorded_plan_reads_no_value_and_draws_the_same_numbers(name):
    plan, inputs, results = plan_of(POLICIES[name]()), flatten(batch()), []
    for context in Recording(), nullcontext():
        torch.manual_seed(1)
        with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM), context:
            results.append((plan(inputs, (200,)), torch.rand(1)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("kind", [modules.GRUModule, modules.LSTMModule])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_recorded_sequences_equal_plain_ones(kind, dropout):
    memory = kind(3, 4, num_layers=2, dropout=dropout, in_key="observation", out_key="features")
    inputs = {key: torch.randn(2, 7, 2, 4) for key in memory.in_keys[1:-1]}
    inputs |= {"observation": torch.randn(2, 7, 3), "is_init": torch.rand(2, 7, 1) < 0.2}
    results = []
    for context in Recording(), nullcontext():
        torch.manual_seed(1)
        with modules.set_recurrent_mode(True), context:
            written = plan_of(memory)(inputs, (2, 7))
            results.append(
                (written, torch.autograd.grad(written["features"].sum(), list(memory.parameters())))
            )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("frames", [10**7, 10**8])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (modules.EGreedyModule, "eps"),
        (modules.AdditiveGaussianModule, "sigma"),
        (modules.OrnsteinUhlenbeckProcessModule, "eps"),
    ],
)
def test_a_long_schedule_falls_at_its_rate_and_resumes_exactly(kind, name, frames):
    explorer, resumed = (kind(RANGE, annealing_num_steps=frames) for _ in range(2))
    for step in range(500):
        if step == 123:
            resumed.load_state_dict(explorer.state_dict())
        explorer.step()
        resumed.step()
    assert 1 - getattr(explorer, name).item() == pytest.approx(0.9 * 500 / frames, abs=2**-24)
    torch.testing.assert_close(resumed.state_dict(), explorer.state_dict(), rtol=0, atol=0)


def test_a_schedule_takes_a_number_and_a_state_with_no_rounding_error():
    explorer = modules.EGreedyModule(Categorical(3))
    eps, explorer.eps = explorer.eps, 0.25
    assert eps is explorer.eps and eps == 0.25
    explorer.load_state_dict({name: torch.tensor(0.5) for name in ("eps", "eps_init", "eps_end")})
    assert eps == 0.5
    del explorer.rounding_error
    unpickled = pickle.loads(pickle.dumps(explorer))
    unpickled.step()
    assert unpickled.eps == 0.5


@pytest.mark.parametrize("name", ["categorical", "greedy"])
def test_nan_scores_stop_a_collector(name):
    network = MLP(1, 2)
    torch.nn.init.constant_(network[0].bias[:1], torch.nan)
    if name == "greedy":
        policy = modules.QValueActor(network, spec=Categorical(2))
    else:
        logits = TensorDictModule(network, ["observation"], ["logits"])
        policy = modules.ProbabilisticActor(
            logits, ["logits"], distribution_class=torch.distributions.Categorical
        )
    with pytest.raises(RuntimeError, match="NaN"):
        Collector(Counter(), policy, frames_per_batch=2).next()


@pytest.mark.parametrize("kind", [torch.distributions.Normal, modules.IndependentNormal])
def test_clipped_actions_give_an_unbiased_policy_gradient(kind):
    layer = torch.nn.Linear(1, 2)
    layer.bias.data = torch.tensor([0.8, 0.0])
    network = torch.nn.Sequential(layer, modules.NormalParamExtractor())
    module, options = (
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        {"spec": Bounded(-1, 1, (1,))},
    )
    actor = modules.ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=kind, safe=True, return_log_prob=True, **options
    )
    inputs = TensorDict(
        observation=torch.zeros(40_000, 1), advantage=torch.ones(40_000, 1), batch_size=40_000
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        called = actor(inputs.copy())
        planned = inputs.copy().update(plan_of(actor)(flatten(inputs), inputs.batch_size))
    for steps in called, planned:
        terms = PPOLoss(actor)(steps)
        assert steps["action"].abs().max() == 1 and terms["kl_approx"] == 0
        assert torch.autograd.grad(terms["loss_objective"], layer.bias)[0].abs().max() < 0.02


def test_a_safe_actor_warns_if_it_cannot_score_what_it_clips():
    with pytest.warns(UserWarning, match="biases"):
        squashed(spec=Bounded(-0.5, 0.5, (2,)), safe=True)


def test_a_squashed_composite_may_name_the_group_of_its_heads():
    network = torch.nn.Sequential(MLP(3, 4), modules.NormalParamExtractor())
    module = TensorDictModule(
        network, ["observation"], [("params", "arm", "loc"), ("params", "arm", "scale")]
    )
    heads = {"distribution_map": {"arm": modules.TanhNormal}, "name_map": {"arm": ("action", "arm")}}
    actor = modules.ProbabilisticActor(
        module,
        ["params"],
        ["action"],
        distribution_class=partial(CompositeDistribution, **heads),
        return_log_prob=True,
    )
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        steps = actor(batch().set("advantage", torch.ones(200, 1)))
    assert PPOLoss(actor)(steps)["kl_approx"] == 0


@pytest.mark.parametrize("base", [object, torch.nn.Module, TensorDictModuleBase])
def test_a_policy_class_may_define_call(base):
    class Policy(base):
        def __call__(self, tensordict):
            return tensordict.set("action", 2 * tensordict["observation"])

    for steps in Counter().rollout(2, Policy()), Collector(Counter(), Policy(), frames_per_batch=2).next():
        assert torch.equal(steps["action"], 2 * steps["observation"])


def test_a_recurrent_policy_exports_with_its_state_as_arguments():
    lstm = modules.LSTMModule(
        3, 4, in_keys=["observation", "h", "c"], out_keys=["action", "h", "c"]
    ).make_python_based()
    policy = TensorDictSequential(
        BatchSizeTransform(reshape_fn=lambda steps: steps.unsqueeze(0)),
        lstm,
        BatchSizeTransform(reshape_fn=lambda steps: steps.squeeze(0)),
    ).select_out_keys("action", "h", "c")
    state = {"h": torch.randn(1, 4), "c": torch.randn(1, 4)}
    inputs = {"observation": torch.randn(3), **state, "is_init": torch.tensor(False)}
    exported = torch.export.export(policy, (), inputs, strict=False).module()
    expected, _ = lstm.lstm(inputs["observation"][None], tuple(state.values()))
    torch.testing.assert_close(exported(**inputs)[0], expected[0])


@pytest.mark.parametrize("whole_sequences", [False, True])
def test_is_init_may_lack_its_last_dimension(whole_sequences):
    gru = modules.GRUModule(3, 4, in_key="observation", out_key="features")
    flags = torch.tensor([[True, False, True], [False, False, True]])
    steps = TensorDict(
        observation=torch.randn(2, 3, 3), recurrent_state=torch.randn(2, 3, 1, 4), batch_size=[2, 3]
    )
    with modules.set_recurrent_mode(whole_sequences):
        found, expected = (
            gru(steps.copy().set("is_init", each))["features"] for each in (flags, flags[..., None])
        )
    assert torch.equal(found, expected)
