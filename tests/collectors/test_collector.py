import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule
from torch import nn

from rollick._core.saving.states import load_state, save_state
from rollick.collectors import Collector, split_trajectories
from rollick.data import LazyTensorStorage, TensorDictReplayBuffer
from rollick.envs import ExplorationType, RewardSum, SerialEnv, exploration_type, set_exploration_type
from rollick.modules import NormalParamExtractor, ProbabilisticActor, TanhNormal
from tests.envs._engine.test_rollouts import counted, numbers
from tests.envs.toy_envs import Agents, BatchedCounter, Counter, NumpyCounter, Wanderer


def actor():
    network = nn.Sequential(nn.Linear(2, 4), NormalParamExtractor())
    module = TensorDictModule(network, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(module, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)


def wanderers(**options):
    env = SerialEnv(2, Wanderer).append_transform(RewardSum())
    return Collector(env, actor(), frames_per_batch=10, **options)


def take(collector, count):
    return torch.cat([collector.next() for _ in range(count)], -1)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 7))
def test_episodes_and_their_ids_go_on_across_batches(lengths, steps):
    frames = steps * len(lengths)
    batches = list(Collector(BatchedCounter(lengths), frames_per_batch=frames, total_frames=3 * frames))
    assert [batch.batch_size for batch in batches] == [(len(lengths), steps)] * 3
    whole = torch.cat(batches, -1)
    assert numbers(whole, "observation") == [counted(length, 3 * steps) for length in lengths]
    ids = whole["collector", "traj_ids"]
    assert torch.equal(ids.diff() != 0, whole["next", "done"][:, :-1, 0])
    assert len(ids.unique()) == (whole["observation"] == 1).sum()


@given(st.integers(0, 2**31), st.sampled_from([0, 20]))
def test_a_seed_decides_every_batch(seed, warm_up):
    def run():
        torch.manual_seed(0)
        collector = wanderers(init_random_frames=warm_up)
        collector.set_seed(seed)
        return take(collector, 3)

    first = run()
    assert (first == run()).all()
    assert not any(value.requires_grad for value in first.values(True, True))
    assert (first["scale"][:, : warm_up // 2] == 0).all()
    assert (first["scale"][:, warm_up // 2 :] > 0).all()


def test_a_saved_collector_goes_on_bit_for_bit(tmp_path):
    collector = wanderers()
    collector.set_seed(3)
    take(collector, 2)
    save_state(tmp_path / "state", {"collector": collector.state_dict(), "torch": torch.get_rng_state()})
    expected = take(collector, 2)
    state, resumed = load_state(tmp_path / "state"), wanderers()
    resumed.load_state_dict(state["collector"])
    torch.set_rng_state(state["torch"])
    assert (take(resumed, 2) == expected).all()


def test_an_env_that_cannot_be_restored_says_so_and_starts_again():
    def make():
        env = Counter(9)
        env.simulator = object()
        return Collector(env, frames_per_batch=2)

    collector, resumed = make(), make()
    collector.next()
    with pytest.warns(UserWarning, match="could not be restored exactly"):
        resumed.load_state_dict(collector.state_dict())
    batch = resumed.next()
    assert numbers(batch, "observation") == [1, 2]
    assert batch["collector", "traj_ids"].tolist() == [1, 1]


def test_limits_on_episodes():
    limited = Collector(NumpyCounter(9), frames_per_batch=5, max_frames_per_traj=2).next()
    assert numbers(limited, "observation") == counted(2, 5)
    assert numbers(limited, "next", "truncated") == [0, 1, 0, 1, 0]
    restarted = take(Collector(NumpyCounter(9), frames_per_batch=2, reset_at_each_iter=True), 2)
    assert numbers(restarted, "observation") == [1, 2, 1, 2]
    assert restarted["collector", "traj_ids"].tolist() == [0, 0, 1, 1]
    marked = take(Collector(NumpyCounter(9), frames_per_batch=2, set_truncated=True), 2)
    assert numbers(marked, "next", "done") == [0, 1, 0, 1]


def test_exploration_is_set_for_the_policy_alone():
    seen = []

    def policy(td):
        seen.append(exploration_type())
        with set_exploration_type(ExplorationType.MODE):
            seen.append(exploration_type())
        return td.set("action", torch.zeros(1))

    with set_exploration_type(ExplorationType.DETERMINISTIC):
        for _ in Collector(Counter, policy, frames_per_batch=1, total_frames=1):
            seen.append(exploration_type())
    assert seen == [ExplorationType.RANDOM, ExplorationType.MODE, ExplorationType.DETERMINISTIC]


def test_new_weights_take_effect():
    layer = nn.Linear(1, 1)
    collector = Collector(
        Counter(9), TensorDictModule(layer, ["observation"], ["action"]), frames_per_batch=1
    )
    collector.update_policy_weights_({"module.weight": torch.zeros(1, 1), "module.bias": torch.ones(1)})
    assert collector.next()["action"].item() == 1
    nn.init.constant_(layer.bias, 2)
    assert collector.next()["action"].item() == 2


def test_batches_go_through_postproc_into_a_buffer():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(20))
    options = {"postproc": lambda batch: batch.select("observation"), "replay_buffer": buffer}
    assert list(Collector(Counter(3), frames_per_batch=2, total_frames=4, **options)) == [None, None]
    assert numbers(buffer[:], "observation") == counted(3, 4)


def test_split_trajectories_pads_and_masks():
    batch = Collector(BatchedCounter((2, 3)), frames_per_batch=8, split_trajs=True).next()
    assert numbers(batch, "observation") == [[1, 2, 0], [1, 2, 0], [1, 2, 3], [1, 0, 0]]
    assert torch.equal(batch["collector", "mask"], batch["observation"][..., 0] > 0)
    agents = split_trajectories(Agents(root_done=True).rollout(4, break_when_any_done=False))
    assert agents["agents"].batch_size == (2, 3, 2)


def test_counts_that_do_not_divide_are_rounded_up_with_a_warning():
    with pytest.warns(UserWarning, match="frames_per_batch=5 .* 6 frames"):
        assert Collector(BatchedCounter(), frames_per_batch=5).next().numel() == 6
    with pytest.warns(UserWarning, match="total_frames=5 .* 6 will be"):
        assert len(list(Collector(Counter, frames_per_batch=2, total_frames=5))) == 3


def test_bad_input():
    with pytest.raises(ValueError, match="frames_per_batch is a whole number"):
        Collector(Counter, frames_per_batch=0)
    with pytest.raises(TypeError, match="unexpected keyword"):
        Collector(Counter, frames_per_batch=1, colour="red")
    with Collector(Counter, frames_per_batch=1) as collector:
        pass
    assert collector.env.is_closed
    with pytest.raises(RuntimeError, match="shut down"):
        collector.next()


@pytest.mark.parametrize("ids", [[], [("collector", "traj_ids")]])
def test_a_flat_batch_holds_just_the_kept_keys(ids):
    keys = ["observation", "action", ("next", "episode_reward"), *ids]

    def seeded():
        torch.manual_seed(0)
        collector = wanderers(init_random_frames=10)
        collector.set_seed(1)
        return collector

    whole, collector = take(seeded(), 3), seeded()
    collector._keep_only([*keys, "absent"])
    for start in (0, 5, 10):
        batch = collector._next_batch()
        assert batch.size == (2, 5)
        assert set(batch.values) == set(keys)
        assert all(torch.equal(batch[key], whole[key][:, start : start + 5]) for key in keys)


@pytest.mark.parametrize("limit", [None, 4])
def test_an_env_can_be_used_after_its_collector_is_shut_down(limit):
    env = SerialEnv(2, Wanderer).append_transform(RewardSum())
    with Collector(env, frames_per_batch=2, max_frames_per_traj=limit) as collector:
        collector.next()
    assert env.is_closed
    assert env.rollout(3, break_when_any_done=False).batch_size == (2, 3)
    env.close()
    with pytest.raises(RuntimeError, match="is closed"):
        env.reset()
