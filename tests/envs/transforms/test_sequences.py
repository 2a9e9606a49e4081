"""The transforms that need many stored steps at once."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from rollick import envs
from rollick.data import LazyTensorStorage, ReplayBuffer, TensorDictPrioritizedReplayBuffer
from rollick.envs import SelectTransform
from rollick.modules import GRUModule, LSTMModule
from tests.envs.toy_envs import Counter


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.booleans()), min_size=2, max_size=12),
    st.booleans(),
)
def test_rewards_to_go_stop_where_the_episode_does(rows, time_first):
    reward, done, is_init = (torch.tensor(column) for column in zip(*rows, (1, True, False), strict=True))
    expected = reward.tolist()
    for at in reversed(range(len(rows))):
        expected[at] += 0 if done[at] or is_init[at + 1] else 0.5 * expected[at + 1]
    values = {
        ("next", "reward"): reward[:, None],
        ("next", "done"): done[:, None],
        "is_init": is_init[:, None],
    }
    steps = TensorDict(values, [len(done)]).expand(2, len(done)).clone().refine_names(None, "time")
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(99), transform=envs.Reward2GoTransform(0.5, out_keys=["rest"])
    )
    buffer.extend(steps.permute(1, 0) if time_first else steps)
    rest = buffer[:]["rest"][..., 0]
    assert (rest.T if time_first else rest).tolist() == [expected] * 2 and "rest" not in steps


def test_rewards_to_go_need_an_ending():
    with pytest.raises(RuntimeError, match="No episode ends"):
        envs.Reward2GoTransform().inv(Counter(9).rollout(3))


@pytest.mark.parametrize("kind", [GRUModule, LSTMModule])
def test_a_burnt_in_state_is_the_one_that_acting_would_have(kind):
    network = kind(input_size=1, hidden_size=3, in_key="observation", out_key="features")
    batch = envs.SerialEnv(3, Counter, create_env_kwargs=[{"length": n} for n in (2, 3, 9)])
    env = envs.TransformedEnv(batch, envs.Compose(envs.InitTracker(), network.make_tensordict_primer()))
    with torch.no_grad():
        live = env.rollout(6, lambda step: env.rand_action(network(step)), break_when_any_done=False)
    keys, stale = network.in_keys[1:-1], live.clone()
    for key in keys:
        stale[key] = torch.where(live["is_init"][..., None], 0, torch.randn_like(live[key]))
    before, rest = stale.clone(), envs.BurnInTransform([network], 3)(stale)
    assert rest.shape == (3, 3) and (stale == before).all()
    for key in keys:
        torch.testing.assert_close(rest[key][:, 0], live[key][:, 3])
        assert not rest[key].requires_grad
    with pytest.raises(ValueError, match=r"\[batch, time\]"):
        envs.BurnInTransform([network], 3)(live.reshape(-1))


@pytest.mark.parametrize("sample_dim", [-1, 0])
def test_every_real_window_is_cropped_and_no_other(sample_dim):
    step = torch.arange(5).expand(200, 5)
    steps = TensorDict(step=step, mask=step < torch.tensor([4, 5]).repeat(100)[:, None], batch_size=[200, 5])
    crop = envs.RandomCropTensorDict(3, sample_dim, "mask")
    windows = crop(steps)["step"] if sample_dim else crop(steps.permute(1, 0))["step"].T
    assert windows[::2].unique(dim=0).tolist() == [[0, 1, 2], [1, 2, 3]]
    assert windows[1::2].unique(dim=0).tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4]]
    with pytest.raises(RuntimeError, match="has 4 steps"):
        envs.RandomCropTensorDict(5, mask_key="mask")(steps)


def test_a_saved_buffer_goes_on_to_the_same_crops(tmp_path):
    first, second = (
        ReplayBuffer(storage=LazyTensorStorage(1), transform=envs.RandomCropTensorDict(2)) for _ in range(2)
    )
    first.add(TensorDict(step=torch.arange(50), batch_size=[50]))
    first.sample(3)
    first.dumps(tmp_path)
    second.loads(tmp_path)
    assert (first.sample(9) == second.sample(9)).all()


def test_selecting_from_a_sample_keeps_its_weights_and_what_a_target_needs():
    ends = torch.zeros(3, 1, dtype=torch.bool)
    after = {"reward": torch.ones(3, 1), "done": ends, "terminated": ends, "other": ends}
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=LazyTensorStorage(3), transform=SelectTransform("wanted")
    )
    buffer.extend(TensorDict({"wanted": ends, "other": ends, "next": after}, [3]))
    kept = {"wanted", "index", "priority_weight", *(("next", key) for key in after if key != "other")}
    assert set(buffer.sample(2).keys(True, True)) == kept
