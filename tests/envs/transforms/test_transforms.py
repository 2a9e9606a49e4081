"""What holds for every built-in transform, on both kinds of array, and then each one's own arithmetic."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, assert_close

from rollick import envs
from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector
from rollick.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    LazyTensorStorage,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
    Unbounded,
)
from rollick.envs import SerialEnv, SpecError, TransformedEnv, check_env_specs
from tests.envs.toy_envs import Agents, Counter, NumpyCounter, SelfResetting, Slider

OBSERVATION = ["observation"]


class Camera(envs.EnvBase):
    """Shows a picture, a float64 vector and a mask, all from its own generator."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(
            pixels=Bounded(0, 255, (6, 8, 3), dtype=torch.uint8),
            observation=Bounded(1, 3, (2,), dtype=torch.float64),
            action_mask=Binary(3, dtype=torch.bool),
        )
        self.action_spec = Composite(action=Categorical(3), force=Bounded(-2, 2, (1,), dtype=torch.float64))
        self.random = np.random.default_rng(0)

    def lives(self):
        return self.random.bit_generator.state["state"]["state"] % 3

    def seen(self):
        return TensorDict(
            pixels=self.random.choice(np.array([0, 99, 255], np.uint8), (6, 8, 3)),
            observation=self.random.uniform(1, 3, 2),
            action_mask=np.arange(3) != self.random.integers(3),
        )

    def _reset(self, tensordict):
        return self.seen()

    def _step(self, tensordict):
        assert tensordict["force"].dtype == torch.float64 and tensordict["force"].shape == (1,)
        ended = torch.tensor([self.random.random() < 0.25])
        return self.seen().update({"reward": tensordict["force"].float(), "done": ended})

    def _set_seed(self, seed):
        self.random = np.random.default_rng(seed)


class NumpyCamera(Camera):
    _uses_numpy = True


PICTURE = (envs.ToTensorImage, (), {})
CASES = {
    "StepCounter": [(envs.StepCounter, (3,), {})],
    "RewardSum": [(envs.RewardSum, (), {})],
    "InitTracker": [(envs.InitTracker, (), {})],
    "TensorDictPrimer": [(envs.TensorDictPrimer, ({"memory": Unbounded(5)},), {"default_value": 2})],
    "DoubleToFloat": [(envs.DoubleToFloat, (), {})],
    "ObservationNorm": [(envs.ObservationNorm, (1.0, -2.0, OBSERVATION), {"in_keys_inv": ["force"]})],
    "VecNorm": [(envs.VecNorm, (), {})],
    "RewardScaling": [(envs.RewardScaling, (1.0, 2.0), {})],
    "RewardClipping": [(envs.RewardClipping, (-0.5, 0.5), {})],
    "ClipTransform": [(envs.ClipTransform, (OBSERVATION, ["clipped"], ["force"]), {"high": 1.5})],
    "CatTensors": [(envs.CatTensors, (["observation", "action_mask"],), {})],
    "CatFrames": [(envs.CatFrames, (3, -1, OBSERVATION), {"padding": "constant"})],
    "FlattenObservation": [(envs.FlattenObservation, (-3, -2), {})],
    "UnsqueezeTransform": [
        (envs.UnsqueezeTransform, (-1,), {"in_keys": OBSERVATION, "in_keys_inv": ["force"]})
    ],
    "RenameTransform": [
        (envs.StepCounter, (3,), {}),
        (envs.RenameTransform, (["observation", "step_count"], [("a", "b"), "age"], ["force"], ["push"]), {}),
    ],
    "ExcludeTransform": [(envs.ExcludeTransform, ("pixels",), {})],
    "ToTensorImage": [PICTURE],
    "GrayScale": [PICTURE, (envs.GrayScale, (), {})],
    "Resize": [PICTURE, (envs.Resize, (4, 5), {})],
    "FrameSkipTransform": [(envs.StepCounter, (5,), {}), (envs.FrameSkipTransform, (2,), {})],
    "NoopResetEnv": [(envs.StepCounter, (), {}), (envs.NoopResetEnv, (4,), {})],
    "ActionMask": [(envs.ActionMask, (), {})],
    "BatchSizeTransform": [(envs.BatchSizeTransform, (), {"reshape_fn": lambda steps: steps.unsqueeze(-1)})],
    "CenterCrop": [PICTURE, (envs.CenterCrop, (3, 4), {})],
    "DTypeCastTransform": [
        (envs.StepCounter, (3,), {}),
        (envs.DTypeCastTransform, (torch.int64, torch.int32), {}),
    ],
    "DeviceCastTransform": [
        (envs.DeviceCastTransform, ("cpu",), {"in_keys": ["pixels"], "in_keys_inv": ["force"]})
    ],
    "EndOfLifeTransform": [(envs.EndOfLifeTransform, (), {"eol_attribute": "lives"})],
    "FiniteTensorDictCheck": [(envs.FiniteTensorDictCheck, (), {})],
    "PermuteTransform": [(envs.PermuteTransform, ((-1, -3, -2), ["pixels"]), {})],
    "SelectTransform": [(envs.StepCounter, (3,), {}), (envs.SelectTransform, ("observation",), {})],
    "SignTransform": [(envs.SignTransform, (["reward"],), {"in_keys_inv": ["force"]})],
    "SqueezeTransform": [(envs.SqueezeTransform, (-1,), {"in_keys_inv": ["force"]})],
    "VecNormV2": [(envs.VecNormV2, (OBSERVATION,), {"reduce_batch_dims": True})],
}
ON_SEQUENCES = {"BurnInTransform", "RandomCropTensorDict", "Reward2GoTransform"}  # see test_sequences.py
ONE_ROW_ONLY = ("FrameSkipTransform", "NoopResetEnv")


def passing_through(kind):
    class Subclass(kind):
        def _step(self, tensordict, next_tensordict):
            return super()._step(tensordict, next_tensordict)

        def _reset(self, tensordict, tensordict_reset):
            return super()._reset(tensordict, tensordict_reset)

    return Subclass


def under(name, base, change=lambda kind: kind):
    parts = [change(kind)(*args, **kwargs) for kind, args, kwargs in CASES[name]]
    return TransformedEnv(base, envs.Compose(*parts))


def run(env, steps=14, seed=1):
    env.set_seed(seed)
    return env.rollout(steps, break_when_any_done=False)


def test_every_transform_has_a_case():
    others = {
        "AutoResetEnv",
        "AutoResetTransform",
        "Compose",
        "ObservationTransform",
        "Transform",
        "TransformedEnv",
    }
    assert set(envs.transforms.__all__) - others - ON_SEQUENCES == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_specs_hold_and_both_kinds_of_array_and_a_subclass_agree(name):
    for base in (Camera, NumpyCamera):
        check_env_specs(under(name, base()), steps=12, seed=0)
    expected = run(under(name, NumpyCamera()))
    assert expected["next", "done"].sum() >= 2
    for env in (under(name, Camera()), under(name, NumpyCamera(), passing_through)):
        steps = run(env)
        assert {key: value.dtype for key, value in steps.items(True, True)} == {
            key: value.dtype for key, value in expected.items(True, True)
        }
        assert_close(steps, expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("base", [Camera, NumpyCamera])
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in (*ONE_ROW_ONLY, "VecNorm", "VecNormV2")]
)
def test_outside_a_batch_equals_inside(name, base):
    outside = under(name, SerialEnv(3, base))
    check_env_specs(outside, steps=8, seed=0)
    assert_close(run(outside), run(SerialEnv(3, lambda: under(name, base()))), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_saved_env_goes_on_bit_for_bit(name, tmp_path):
    first, second = (Collector(under(name, NumpyCamera()), frames_per_batch=5) for _ in range(2))
    first.set_seed(3)
    first.next()
    save_state(tmp_path / "state", first.state_dict())
    second.load_state_dict(load_state(tmp_path / "state"))
    for _ in range(2):
        assert (first.next() == second.next()).all()


@pytest.mark.parametrize("name", ONE_ROW_ONLY)
def test_what_needs_one_row_refuses_a_batch(name):
    with pytest.raises(ValueError, match="Put it inside each"):
        under(name, SerialEnv(2, Camera))


@pytest.mark.parametrize("counter", [Counter, NumpyCounter])
def test_arithmetic(counter):
    def seen(*transforms, key=("next", "observation")):
        return run(TransformedEnv(counter(3), envs.Compose(*transforms)), 4)[key].flatten().tolist()

    assert seen(envs.ObservationNorm(1.0, 2.0, OBSERVATION)) == [5, 7, 9, 5]
    assert seen(envs.ObservationNorm(1.0, 2.0, OBSERVATION, standard_normal=True)) == [0.5, 1, 1.5, 0.5]
    assert seen(envs.ClipTransform(OBSERVATION, low=2.5, high=3.5)) == [2.5, 3, 3.5, 2.5]
    assert seen(envs.RewardScaling(1, 2), envs.RewardClipping(0, 2.5), key=("next", "reward")) == [2.5] * 4
    assert seen(envs.InitTracker(), key="is_init") == [True, False, False, True]
    assert seen(envs.FrameSkipTransform(2)) == [3, 4, 3, 4]
    assert seen(envs.FrameSkipTransform(2), key=("next", "reward")) == [2, 1, 2, 1]
    assert seen(envs.NoopResetEnv(1, random=False), key="observation") == [2, 3, 2, 3]
    assert seen(lambda step: step.set("observation", -step["observation"]), key="observation") == [
        -1,
        -2,
        -3,
        -1,
    ]


def test_a_users_transform_applies_to_resets_too():
    class Doubled(envs.Transform):
        def _apply_transform(self, value):
            return 2 * value

    steps = run(TransformedEnv(NumpyCounter(2), Doubled(OBSERVATION)), 3)
    assert steps["observation"].flatten().tolist() == [2, 4, 2]


def test_an_inverse_reaches_the_env_and_leaves_the_stored_action():
    env = TransformedEnv(Camera(), envs.ObservationNorm(0.0, 0.5, in_keys_inv=["force"]))
    assert env.full_action_spec["force"].high.item() == 1
    steps = run(env)
    torch.testing.assert_close(steps["next", "reward"], 2 * steps["force"].float())


@given(
    st.lists(st.integers(1, 5), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from(["same", "constant"]),
)
def test_stacks_are_the_same_live_and_from_stored_steps(lengths, count, padding):
    def batch():
        return SerialEnv(len(lengths), NumpyCounter, create_env_kwargs=[{"length": n} for n in lengths])

    live = run(TransformedEnv(batch(), envs.CatFrames(count, -1, OBSERVATION, padding=padding)))
    stacking = envs.CatFrames(count, -1, ["observation", ("next", "observation")], padding=padding)
    assert (stacking(run(batch())) == live).all()


def test_a_stack_stays_in_its_episode():
    values, done = torch.tensor([1.0, 2, 3, 11, 12])[:, None], torch.tensor([0, 0, 1, 0, 0]).bool()[:, None]
    steps = TensorDict({"observation": values, ("next", "done"): done}, [5])
    stacked = envs.CatFrames(3, -1, OBSERVATION, padding="constant")(steps)["observation"]
    assert stacked[2:].tolist() == [[1, 2, 3], [0, 0, 11], [0, 11, 12]]


def test_a_later_transform_does_not_reach_into_a_stack():
    transforms = envs.Compose(envs.CatFrames(2, -1, OBSERVATION), envs.ObservationNorm(0, 10, OBSERVATION))
    assert run(TransformedEnv(Counter(), transforms), 3)["observation"].tolist() == [
        [10, 10],
        [10, 20],
        [20, 30],
    ]


@pytest.mark.parametrize("counter", [Counter, NumpyCounter])
def test_a_primed_value_is_carried_within_an_episode_and_starts_again(counter):
    batch = SerialEnv(2, counter, create_env_kwargs=[{"length": 2}, {"length": 3}])
    env = TransformedEnv(
        batch, envs.TensorDictPrimer(memory=Unbounded(1), default_value=lambda: torch.ones(1))
    )

    def policy(step):
        return env.rand_action(step).set(("next", "memory"), 2 * step["memory"])

    steps = env.rollout(5, policy, break_when_any_done=False)
    assert steps["memory"].squeeze(-1).tolist() == [[1, 2, 1, 2, 1], [1, 2, 4, 1, 2]]


def test_a_primer_for_an_action_leaves_it_an_action():
    env = TransformedEnv(Counter(), envs.TensorDictPrimer(action=Bounded(-1, 1, (1,))))
    assert env.action_keys == ["action"] and "action" not in env.state_spec
    steps = run(env)
    assert torch.equal(steps["next", "action"], steps["action"])


def test_masked_actions_are_never_drawn():
    env = TransformedEnv(SerialEnv(3, NumpyCamera), envs.ActionMask())
    steps = run(env, 40)
    assert steps["action_mask"].gather(-1, steps["action"][..., None]).all()
    mask = env.reset()["action_mask"]
    assert all(mask.gather(-1, env.full_action_spec.rand()["action"][:, None]).all() for _ in range(20))


def test_a_whole_group_can_be_renamed():
    env = TransformedEnv(Agents(), envs.RenameTransform(["agents"], ["team"], ["agents"], ["team"]))
    check_env_specs(env, steps=6)
    steps = run(env, 4)
    assert steps["team"].batch_size == (4, 2)
    assert steps["team", "observation"].squeeze(-1).T.tolist() == [[1, 2, 1, 2], [1, 2, 3, 1]]


def test_gradients_pass_through():
    gain = torch.ones(1, requires_grad=True)
    transforms = envs.Compose(envs.CatFrames(2, -1, ["position"], ["stack"]), envs.RewardScaling(0, 3))
    steps = TransformedEnv(Slider(), transforms).rollout(
        1, lambda step: step.set("action", gain * step["stack"][:1])
    )
    steps["next", "reward"].sum().backward()
    assert gain.grad.item() == -12


@pytest.mark.parametrize(
    ("transform", "error", "words"),
    [
        (envs.RenameTransform(OBSERVATION, ["reward"]), SpecError, "'reward' is in both.*RenameTransform"),
        (envs.RenameTransform(OBSERVATION, ["pixels"]), SpecError, "would replace it"),
        (envs.RenameTransform(["done"], ["over"]), SpecError, "create_copy=True"),
        (envs.RenameTransform(["absent"], ["other"]), KeyError, "not among"),
        (envs.ExcludeTransform("done"), SpecError, "needs 'done'"),
        (envs.CatTensors(), SpecError, "cannot join"),
        (envs.GrayScale(), SpecError, "ToTensorImage first"),
        (envs.CatFrames(2, -2, OBSERVATION), ValueError, "UnsqueezeTransform first"),
        (envs.ActionMask("force"), ValueError, "needs a choice"),
        (envs.DoubleToFloat(in_keys_inv=["absent"]), KeyError, "takes only"),
        (envs.SelectTransform("absent"), KeyError, "not among"),
        (envs.SelectTransform("pixels", keep_dones=False), SpecError, "needs 'done'"),
        (envs.SqueezeTransform(-1, in_keys=OBSERVATION), SpecError, "length 1"),
        (envs.PermuteTransform((-1, -2), OBSERVATION), SpecError, "does not fit"),
        (envs.CenterCrop(4), SpecError, "ToTensorImage first"),
        (envs.BatchSizeTransform(batch_size=[2]), ValueError, "not batch-locked"),
        (envs.BatchSizeTransform(reshape_fn=lambda steps: steps.expand(2)), ValueError, "each row"),
        (envs.RewardSum(reset_keys=[("agents", "_reset")]), KeyError, "cannot start again"),
        (envs.EndOfLifeTransform(lives_key="pixels"), SpecError, "of its own"),
        (envs.Reward2GoTransform(), ValueError, "replay buffer"),
        (envs.RandomCropTensorDict(2), ValueError, "replay buffer"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_transform_that_does_not_fit_leaves_the_env_as_it_was(transform, error, words):
    env = TransformedEnv(Camera(), envs.InitTracker())
    before = run(copy.deepcopy(env))
    with pytest.raises(error, match=words):
        env.append_transform(transform)
    assert (run(env) == before).all()


def test_a_state_that_steps_read_back_is_not_changed_in_place():
    with pytest.raises(SpecError, match="in_keys_inv"):
        TransformedEnv(Slider(), envs.ObservationNorm(0, 10, ["position"]))
    env = TransformedEnv(Slider(), envs.ObservationNorm(0, 10, ["position"], in_keys_inv=["position"]))
    steps = env.rollout(3, lambda step: step.set("action", torch.ones(1)))
    assert steps["next", "position"].flatten().tolist() == [20, 30, 40]


def test_only_slices_of_a_buffer_are_stacked():
    stacking = envs.CatFrames(2, -1, OBSERVATION)
    uniform, sliced = (
        TensorDictReplayBuffer(storage=LazyTensorStorage(10), transform=stacking, sampler=sampler)
        for sampler in (RandomSampler(), SliceSampler(slice_len=3))
    )
    for buffer in (uniform, sliced):
        for part in Counter(99).rollout(14).split(7):  # which wraps the ring
            buffer.extend(part)
    assert (sliced.sample(90)["observation"].reshape(30, 3, 2)[:, 1:].diff() == 1).all()
    with pytest.raises(ValueError, match="SliceSampler"):
        uniform.sample(30)


def test_an_episode_starts_after_its_random_steps():
    env = TransformedEnv(Counter(3), envs.Compose(envs.InitTracker(), envs.NoopResetEnv(1, random=False)))
    assert run(env, 4)["is_init"].flatten().tolist() == [True, False, True, False]


def test_a_mask_in_use_stays():
    env = TransformedEnv(
        Camera(), envs.Compose(envs.ActionMask(), envs.CatTensors(["observation", "action_mask"]))
    )
    assert "action_mask" in run(env)
    with pytest.raises(SpecError, match="needs 'action_mask'"):
        env.append_transform(envs.ExcludeTransform("action_mask"))


def test_scalars_are_joined_in_a_batch_too():
    primers = envs.TensorDictPrimer(
        {"scalar": Unbounded(())}, default_value=torch.tensor(7.0), expand_specs=True
    )
    joining = envs.CatTensors(["observation", "scalar"], unsqueeze_if_oor=True)
    env = TransformedEnv(SerialEnv(2, Counter), envs.Compose(primers, joining))
    assert env.reset()["observation_vector"].tolist() == [[1, 7]] * 2


@pytest.mark.parametrize("batch", [SerialEnv, envs.ParallelEnv])
def test_a_lost_life_is_flagged_in_its_own_row(batch):
    class Player(Counter):
        def lives(self):
            return 5 - self.count // self.length

    rows = batch(
        2,
        [
            lambda: TransformedEnv(Player(3), envs.InitTracker()),
            lambda: TransformedEnv(Player(4), envs.InitTracker()),
        ],
    )
    with TransformedEnv(rows, envs.EndOfLifeTransform(eol_attribute="lives")) as env:
        steps = run(env, 5)
    assert steps["lives"].tolist() == [[5, 5, 4, 5, 5], [5, 5, 5, 4, 5]]
    assert steps["next", "end-of-life"][..., 0].int().tolist() == [[0, 1, 1, 0, 1], [0, 0, 1, 1, 0]]


@pytest.mark.parametrize("counter", [Counter, NumpyCounter])
def test_a_rearranged_batch_keeps_each_rows_episodes(counter):
    def rows():
        return SerialEnv(6, counter, create_env_kwargs=[{"length": n} for n in range(1, 7)])

    def act(step):
        return step.set("action", step["observation"] / 9)

    shaping = envs.BatchSizeTransform(reshape_fn=lambda steps: steps.reshape(2, 3).permute(1, 0))
    env = TransformedEnv(rows(), envs.Compose(envs.StepCounter(), shaping, envs.RewardSum()))
    assert env.batch_size == (3, 2) and shaping.parent.batch_size == (6,)
    flat = TransformedEnv(rows(), envs.Compose(envs.StepCounter(), envs.RewardSum()))
    shaped, plain = (each.rollout(7, act, break_when_any_done=False) for each in (env, flat))
    assert (shaped == plain.reshape(2, 3, 7).permute(1, 0, 2)).all()
    del env.transform[1]
    assert env.reset().batch_size == (6,)


def test_a_stateless_env_gets_a_batch_size():
    def spread(given, single, env):
        return TensorDict(
            position=single["position"] * torch.arange(1.0, 4)[:, None], batch_size=env.batch_size
        )

    for options, first in (({}, [1, 1, 1]), ({"reset_func": spread, "env_kwarg": True}, [1, 2, 3])):
        sizing = envs.BatchSizeTransform(batch_size=[3], **options)
        env = TransformedEnv(Slider(), envs.Compose(sizing, envs.StepCounter(2)))
        check_env_specs(env)
        assert env.batch_locked and run(env, 3)["position"][:, ::2, 0].T.tolist() == [first] * 2


def test_only_a_placeholder_may_be_a_nan():
    checked = TransformedEnv(SelfResetting(2, auto_reset=True), envs.FiniteTensorDictCheck())
    steps = run(checked, 3)
    assert envs.FiniteTensorDictCheck()(steps)["next", "observation"].isnan().sum() == 1
    for key in ("reward", "observation"):
        with pytest.raises(ValueError, match=f"'{key}'.* holds a NaN"):
            envs.FiniteTensorDictCheck()(steps.clone().set(("next", key), steps["next", key] / 0))


def test_a_sum_starts_again_only_on_its_reset_key():
    for reset_keys, kept in ((None, 0), (["_reset"], 1)):
        env = TransformedEnv(Agents(root_done=True), envs.RewardSum(reset_keys=reset_keys))
        step = envs.step_mdp(
            env.rand_step(env.reset()), reward_keys=env.reward_keys, action_keys=env.action_keys
        )
        step = env.reset(step.set(("agents", "_reset"), torch.tensor([[True], [False]])))
        assert step["agents", "episode_reward"].flatten().tolist() == [kept, 1]


def test_a_cast_to_a_dtype_that_numpy_lacks():
    env = TransformedEnv(NumpyCounter(), envs.DTypeCastTransform(torch.float32, torch.bfloat16))
    check_env_specs(env)
    assert run(env)["next", "observation"].dtype is torch.bfloat16


def test_a_spec_hook_for_one_value_is_applied_to_each_key():
    class Halves(envs.Transform):
        def _apply_transform(self, value):
            return value[..., :1]

        @envs.transforms._apply_to_composite
        def transform_observation_spec(self, spec):
            return spec[..., :1]

    env = TransformedEnv(Camera(), Halves(["observation", "pixels"], ["first", "pixels"]))
    check_env_specs(env)
    assert [env.observation_spec[key].shape[-1] for key in ("observation", "first", "pixels")] == [2, 1, 1]


def test_an_observation_transform_takes_the_usual_keys_that_there_are_and_can_move_on():
    class Doubled(envs.ObservationTransform):
        def _apply_transform(self, value):
            return 2 * value

    first = TransformedEnv(Counter(), envs.Compose(envs.InitTracker(), Doubled()))
    second = TransformedEnv(Counter(), first.transform.pop())
    assert [run(env, 1)["next", "observation"].item() for env in (first, second)] == [2, 4]
    with pytest.raises(KeyError, match="not among"):
        run(TransformedEnv(Slider(), Doubled()))
