"""Specs, users' envs, batches, auto-reset and the collector, as programs that both libraries run."""

import itertools

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.envs.test_step_mdp import SWITCHES, a_step


def leaf_specs(lib):
    data = lib.data
    return [
        data.Bounded(-1, 2, (3,)),
        data.Bounded(0, 5, (2,), dtype=torch.int64),
        data.Unbounded(2),
        data.Unbounded(),
        data.Categorical(4),
        data.Categorical(4, (2,)),
        data.OneHot(3),
        data.Binary(3),
        data.MultiCategorical([2, 5]),
        data.MultiOneHot([2, 3]),
        data.UnboundedContinuous(2),
        data.UnboundedDiscrete(2),
        torch.stack([data.Bounded(-1, 2, (3,))] * 2),
    ]


def use_specs(lib):
    return [
        {
            "shape": tuple(spec.shape),
            "dtype": spec.dtype,
            "zero": spec.zero((2,)),
            "drawn": (tuple(spec.rand((2,)).shape), spec.rand().dtype),
            "expanded": tuple(spec.expand(4, *spec.shape)[1:3].shape),
            "holds_zero": bool(spec.is_in(spec.zero())),
            "equal": spec == spec.clone(),
        }
        for spec in leaf_specs(lib)
    ]


def project_and_encode(lib):
    data = lib.data
    composite = data.Composite(a=data.Bounded(-1, 1, (2, 1)), b={"c": data.Categorical(3, (2,))}, shape=(2,))
    return [
        data.Bounded(-1, 2, (3,)).project(torch.tensor([-4.0, 0.5, 9.0])),
        data.Categorical(4, (2,)).project(torch.tensor([-1, 7])),
        data.OneHot(3).encode(1),
        data.Categorical(3).encode(2),
        data.MultiOneHot([2, 3]).encode([1, 2]),
        data.MultiOneHot([2, 3]).to_categorical(torch.tensor([[True, False, False, True, False]])),
        data.MultiCategorical([2, 3]).to_one_hot(torch.tensor([1, 2])),
        data.Categorical(3, (2,)).to_one_hot_spec().zero(),
        torch.stack([composite, composite], 1).zero(),
        data.Unbounded(2).encode([1.0, 2.0]),
        composite.zero((3,)),
        composite[0].zero(),
        sorted(composite.keys(True, True), key=str),
    ]


def counter_class(lib):
    data = lib.data

    class Counter(lib.envs.EnvBase):
        def __init__(self, length=3, resets_itself=False, batch=()):
            super().__init__(batch_size=batch)
            self.length, self.resets_itself = torch.tensor(length).reshape(*batch, 1), resets_itself
            self.count = torch.zeros(*batch, 1)
            self.observation_spec = data.Composite(observation=data.Unbounded((*batch, 1)), shape=batch)
            self.action_spec = data.Bounded(-9, 9, (*batch, 1))
            self.reward_spec = data.Unbounded((*batch, 1))

        def _reset(self, tensordict):
            mask = None if tensordict is None else tensordict.get("_reset")
            self.count = torch.ones_like(self.count) if mask is None else torch.where(mask, 1.0, self.count)
            return TensorDict(observation=self.count, batch_size=self.batch_size)

        def _step(self, tensordict):
            self.count = self.count + 1
            ended = self.count > self.length
            if self.resets_itself:
                self.count = torch.where(ended, 1.0, self.count)
            values = {"observation": self.count, "reward": tensordict["action"] * 2, "terminated": ended}
            return TensorDict(values, self.batch_size).set("done", ended)

        def _set_seed(self, seed):
            pass

    return Counter


def make_env(lib, kind):
    counter = counter_class(lib)
    if kind == "serial":
        return lib.envs.SerialEnv(2, [lambda: counter(2), lambda: counter(3)])
    return counter((2, 3), batch=(2,)) if kind == "batched" else counter()


def policy():
    return TensorDictModule(lambda seen: (seen / 2, seen + 5), ["observation"], ["action", "extra"])


def roll_out(lib, kind, stop):
    return make_env(lib, kind).rollout(7, policy(), break_when_any_done=stop)


def step_by_hand(lib, kind):
    env = make_env(lib, kind)
    tensordict = env.reset()
    seen = [tensordict.clone(), env.fake_tensordict()]
    for _ in range(4):
        step, tensordict = env.step_and_maybe_reset(tensordict.set("action", tensordict["observation"] / 2))
        seen += [step.clone(), tensordict.exclude("action").clone()]
    keys = [env.action_key, env.reward_key, env.action_keys, env.reward_keys, env.done_keys, env.reset_keys]
    return seen, keys, tuple(env.action_spec.shape), tuple(env.reward_spec_unbatched.shape)


def step_in_parts(lib, kind):
    env = make_env(lib, kind)
    tensordict, seen = env.reset(), []
    for _ in range(4):
        following = env.step_mdp(env.step(tensordict.set("action", tensordict["observation"] / 2)))
        seen += [following.exclude("action").clone(), bool(env.any_done(following.clone()))]
        tensordict = env.maybe_reset(following)
        seen.append(tensordict.exclude("action").clone())
    specs = lib.envs.make_composite_from_td(tensordict.exclude("action"))
    cut = lib.envs.GymEnv("Pendulum-v1").rollout(2, set_truncated=True)["next"].select("done", "truncated")
    return seen, env.numel(), specs.one().select("observation"), specs.batch_size, cut


def reset_itself(lib, replace):
    env = counter_class(lib)(resets_itself=True, auto_reset=True, auto_reset_replace=replace)
    return env.rollout(7, policy(), break_when_any_done=False).exclude(("next", "placeholder"))


def collect(lib, kind, options):
    collector = lib.collectors.Collector(
        make_env(lib, kind), policy(), frames_per_batch=8, total_frames=16, **options
    )
    batches = [batch.clone() for batch in collector]
    first_id = batches[0]["collector", "traj_ids"].flatten()[0].clone()
    if "reset_at_each_iter" in options:  # TorchRL then skips the first ids
        for batch in batches:
            batch["collector", "traj_ids"] -= first_id
    return batches


def next_inputs(lib, group):
    keys = {f"{name}_keys": [(*group, name) if group else name] for name in ("reward", "done", "action")}
    settings = itertools.product([True, False], repeat=4)
    return [
        lib.envs.step_mdp(a_step(group), **dict(zip(SWITCHES, on, strict=True)), **keys) for on in settings
    ]


KINDS = ["single", "batched", "serial"]


@pytest.mark.parametrize("program", [use_specs, project_and_encode])
def test_specs(assert_parity, program):
    assert_parity(program)


@pytest.mark.parametrize("stop", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_rollouts(assert_parity, kind, stop):
    assert_parity(roll_out, kind, stop)


@pytest.mark.parametrize("kind", KINDS)
def test_single_steps(assert_parity, kind):
    assert_parity(step_by_hand, kind)
    assert_parity(step_in_parts, kind)


@pytest.mark.parametrize("replace", [True, False])
def test_auto_reset(assert_parity, replace):
    assert_parity(reset_itself, replace)


@pytest.mark.parametrize(
    "options", [{}, {"split_trajs": True}, {"reset_at_each_iter": True}, {"max_frames_per_traj": 2}], ids=str
)
@pytest.mark.parametrize("kind", ["single", "serial"])
def test_collector(assert_parity, kind, options):
    assert_parity(collect, kind, options)


@pytest.mark.parametrize("group", [(), ("agents",)])
def test_step_mdp(assert_parity, group):
    assert_parity(next_inputs, group)
