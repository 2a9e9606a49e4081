"""Transforms and adapters on real simulators, as programs that both libraries run."""

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from tests.unavailable_libraries import require_library

SEEN = ["observation"]
TRANSFORMS = {
    "counters": lambda e, d: [e.StepCounter(3), e.RewardSum(), e.InitTracker()],
    "primer": lambda e, d: [
        e.TensorDictPrimer({"memory": d.Unbounded(2)}, default_value=2.0, expand_specs=True)
    ],
    "norm": lambda e, d: [e.ObservationNorm(1.0, 2.0, SEEN, ["scaled"], standard_normal=True)],
    "inverse": lambda e, d: [
        e.ObservationNorm(0.5, 2.0, SEEN, in_keys_inv=["action"], out_keys_inv=["action"])
    ],
    "rewards": lambda e, d: [e.RewardScaling(1.0, 2.0), e.RewardClipping(-5.0, 5.0)],
    "clip": lambda e, d: [e.ClipTransform(SEEN, low=-0.5, high=0.5)],
    "cat": lambda e, d: [e.RenameTransform(SEEN, ["copy"], create_copy=True), e.CatTensors(del_keys=False)],
    "frames": lambda e, d: [e.CatFrames(3, -1, SEEN)],
    "padded frames": lambda e, d: [e.CatFrames(3, -1, SEEN, ["stack"], padding="constant")],
    "shapes": lambda e, d: [e.UnsqueezeTransform(-1, in_keys=SEEN), e.FlattenObservation(-2, -1, SEEN)],
    "exclude": lambda e, d: [e.RenameTransform(SEEN, ["copy"], create_copy=True), e.ExcludeTransform("copy")],
    "skip": lambda e, d: [e.FrameSkipTransform(2)],
    "sign": lambda e, d: [e.SignTransform([*SEEN, "reward"], in_keys_inv=["action"])],
    "select": lambda e, d: [
        e.RenameTransform(SEEN, ["copy"], create_copy=True),
        e.SelectTransform("observation"),
    ],
    "permute and squeeze": lambda e, d: [
        e.UnsqueezeTransform(-1, in_keys=SEEN, out_keys=["column"]),
        e.PermuteTransform((-1, -2), ["column"], ["row"]),
        e.SqueezeTransform(-2, in_keys=["row"], out_keys=["flat"]),
    ],
    "casts": lambda e, d: [e.DTypeCastTransform(torch.float32, torch.float64), e.DeviceCastTransform("cpu")],
    "finite": lambda e, d: [e.FiniteTensorDictCheck()],
    "reset keys": lambda e, d: [e.RewardSum(["reward"], ["total"], reset_keys=["_reset"])],
    "running": lambda e, d: [e.VecNorm(SEEN, ["standard"], decay=0.9)],
    "running, version 2": lambda e, d: [e.VecNormV2(SEEN, ["standard"], decay=1.0)],  # see docs/porting.md
}


def seeded_rollout(env, policy, steps=9):
    env.set_seed(4)
    shapes = {key: (tuple(spec.shape), spec.dtype) for key, spec in env.observation_spec.items(True, True)}
    return env.rollout(steps, policy, break_when_any_done=False), shapes


def pendulum(lib, name):
    transforms = lib.envs.Compose(*TRANSFORMS[name](lib.envs, lib.data))
    env = lib.envs.TransformedEnv(lib.envs.GymEnv("Pendulum-v1", max_episode_steps=4), transforms)
    return seeded_rollout(env, TensorDictModule(lambda seen: seen[..., :1].tanh(), SEEN, ["action"]))


def cartpole(lib, categorical, pixels):
    envs = lib.envs
    env = envs.GymEnv("CartPole-v1", categorical_action_encoding=categorical, from_pixels=pixels)
    if pixels:
        env = envs.TransformedEnv(env, envs.Compose(envs.ToTensorImage(), envs.GrayScale()))
    action = torch.tensor(1) if categorical else torch.tensor([0, 1])
    return seeded_rollout(env, lambda td: td.set("action", action), 3 if pixels else 25)


def cheetah(lib):
    env = lib.envs.TransformedEnv(lib.envs.DMControlEnv("cheetah", "run"), lib.envs.DoubleToFloat())
    steps, shapes = seeded_rollout(env, lambda td: td.set("action", torch.full((6,), 0.5)))
    return steps.apply(torch.zeros_like), shapes  # TorchRL seeds by building the task anew, so values differ


def game(lib):
    from mpe2 import simple_adversary_v3

    env = lib.envs.PettingZooWrapper(simple_adversary_v3.parallel_env(max_cycles=4), return_state=True)
    actions = {("agent", "action"): torch.tensor([1, 2]), ("adversary", "action"): torch.tensor([3])}
    return seeded_rollout(env, lambda td: td.update(actions))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(assert_parity, name):
    # TorchRL's running variance is a difference of float32 sums.
    assert_parity(pendulum, name, **({"atol": 1e-2} if "running" in name else {}))


@pytest.mark.parametrize(("categorical", "pixels"), [(True, False), (False, False), (True, True)])
def test_gymnasium(assert_parity, categorical, pixels):
    assert_parity(cartpole, categorical, pixels)


@pytest.mark.parametrize("program", [cheetah, game])
def test_other_simulators(assert_parity, program):
    if program is game:
        require_library("mpe2")
    assert_parity(program)


def walker_class():
    class Walker(gymnasium.Env):
        """Counts from 1 whatever the action. It loses a life every other step, and allows one action at a time."""

        observation_space, action_space = gymnasium.spaces.Box(0, 99, (1,)), gymnasium.spaces.Discrete(3)

        def __init__(self, length=5):
            self.length = length

        def lives(self):
            return 9 - self.count // 2

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.count = 1
            return np.float32([1]), {"tens": np.float32(10)}

        def step(self, action):
            self.count += 1
            return (
                np.float32([self.count]),
                1.0,
                self.count > self.length,
                False,
                {"tens": np.float32(10 * self.count)},
            )

    return Walker


def stand_still(td):
    return td.set("action", torch.zeros(td.batch_size, dtype=torch.int64))


def walk(lib, name):
    envs, walker = lib.envs, walker_class()

    def rows(*lengths):
        return envs.SerialEnv(len(lengths), [lambda n=n: envs.GymWrapper(walker(n), True) for n in lengths])

    def vector():
        makers = [lambda: walker(2), lambda: walker(3)]
        return envs.GymWrapper(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode="SameStep"), True)

    single = envs.GymWrapper(walker(), True)
    makers = {
        "lives": lambda: single.append_transform(envs.EndOfLifeTransform(eol_attribute="unwrapped.lives")),
        "noops": lambda: single.append_transform(envs.NoopResetEnv(2, random=False)),
        "info": lambda: single.set_info_dict_reader(envs.default_info_dict_reader(["tens"])),
        "reshaped": lambda: rows(7, 8, 9, 10).append_transform(
            envs.BatchSizeTransform(reshape_fn=lambda td: td.reshape(2, 2))
        ),
        "vector": vector,
    }
    if name == "all done":
        steps = rows(2, 4).rollout(9, stand_still, break_when_all_done=True)
        return (
            steps[0, :2].exclude("collector"),
            steps[1].exclude("collector"),
            steps["next"].exclude("reward"),
        )
    steps = makers[name]().rollout(7, stand_still, break_when_any_done=False)
    if name == "vector":  # TorchRL reads a vector env's info unasked
        steps = steps.exclude("tens", ("next", "tens"))
    return steps.select("observation", "lives", "end-of-life", "tens", "done", "next", strict=False)


@pytest.mark.parametrize("name", ["lives", "noops", "info", "reshaped", "vector", "all done"])
def test_a_gymnasium_env_that_counts(assert_parity, name):
    assert_parity(walk, name)


def masked(lib):
    data = lib.data

    class Turns(lib.envs.EnvBase):
        """Allows one action, the next on each step."""

        def __init__(self):
            super().__init__()
            self.observation_spec = data.Composite(action_mask=data.Binary(3, dtype=torch.bool))
            self.action_spec = data.Categorical(3)

        def _reset(self, tensordict):
            return TensorDict(action_mask=torch.arange(3) == 1)

        def _step(self, tensordict):
            mask = tensordict["action_mask"].roll(1)
            return TensorDict(action_mask=mask, reward=torch.ones(1), done=torch.tensor([False]))

        def _set_seed(self, seed):
            pass

    return Turns().append_transform(lib.envs.ActionMask()).rollout(5)


def pool(lib):
    """TorchRL cannot read this EnvPool's spaces, so its batch of Gymnasium's CartPoles stands in."""
    if lib.__name__ == "torchrl":
        env = lib.envs.SerialEnv(2, lambda: lib.envs.GymEnv("CartPole-v1"))
    else:
        env = lib.envs.MultiThreadedEnv(2, "CartPole-v1")
    steps = env.rollout(60, break_when_any_done=False)
    follows = (steps["observation"][:, 1:] == steps["next", "observation"][:, :-1]).all(-1)
    # The simulators draw differently, so only the form of the steps can be compared.
    return steps.apply(torch.zeros_like), torch.equal(follows, ~steps["next", "done"][:, :-1, 0])


def team(lib, scenario, continuous):
    env = lib.envs.VmasEnv(scenario, num_envs=2, continuous_actions=continuous, max_steps=3)
    env.set_seed(4)
    steps = env.rollout(
        5, lambda td: td.update(env.full_action_spec.zero().apply(torch.ones_like)), break_when_any_done=False
    )
    flags = [key for name in ("terminated", "truncated") for key in (name, ("next", name))]
    return steps.exclude(*flags), env.group_map, env.reward_keys  # in TorchRL, max_steps terminates


def sequences(lib):
    envs, count = lib.envs, torch.arange(12.0).view(2, 6, 1)
    after = {"reward": count, "done": count % 4 == 1, "terminated": count % 4 == 1}
    after["done"][:, -1] = True
    steps = TensorDict(observation=count.sin(), is_init=count < 0, next=after, batch_size=[2, 6])
    network = lib.modules.GRUModule(input_size=1, hidden_size=3, in_key="observation", out_key="features")
    for weight in network.parameters():
        weight.data = torch.linspace(-1, 1, weight.numel()).view_as(weight)
    with lib.modules.set_recurrent_mode(True):
        burnt = envs.BurnInTransform([network], 2)(
            steps.clone().set("recurrent_state", torch.ones(2, 6, 1, 3))
        )
    cropped = envs.RandomCropTensorDict(3)(steps)
    summed = envs.Reward2GoTransform(0.9, out_keys=["rest"]).inv(steps.clone())
    return burnt["recurrent_state"][:, 0], burnt["observation"], cropped["next", "reward"].diff(dim=1), summed


def pictures(lib):
    transforms = [
        lib.envs.Resize(4, 5),
        lib.envs.Resize(12, 13),
        lib.envs.CenterCrop(4, 5),
        lib.envs.CenterCrop(3),
    ]
    pixels = torch.rand(2, 3, 9, 10)
    return [transform(TensorDict(pixels=pixels, batch_size=[2])) for transform in transforms]


@pytest.mark.parametrize("program", [masked, pool, sequences])
def test_masks_envpool_and_stored_sequences(assert_parity, program):
    assert_parity(program)


@pytest.mark.parametrize(("scenario", "continuous"), [("balance", True), ("simple_tag", False)])
def test_vmas(assert_parity, scenario, continuous):
    assert_parity(team, scenario, continuous)


def test_pictures(assert_parity):
    assert_parity(pictures)
