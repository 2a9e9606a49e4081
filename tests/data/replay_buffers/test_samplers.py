from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollick.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedReplayBuffer,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.data.replay_buffers.steps import numbers_in, steps


def assert_drawn_in_proportion(drawn, masses):
    """Pearson's test, at about five standard deviations."""
    masses = torch.as_tensor(masses, dtype=torch.float64)
    counts, expected = torch.bincount(drawn, minlength=len(masses)), masses / masses.sum() * len(drawn)
    assert not counts[masses == 0].any()
    freedom = int((masses > 0).sum()) - 1
    assert ((counts - expected) ** 2 / expected)[masses > 0].sum() < freedom + 5 * (2 * freedom) ** 0.5 + 5


def prioritized(size=10, ndim=1, **options):
    options = {"alpha": 1.0, "beta": 1.0, "eps": 0.0} | options
    return TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(size, ndim=ndim), **options)


def priorities_of(buffer):
    """Return each number's priority over the least, which the weights reveal."""
    batch = buffer.sample(2000)
    numbers, weights = (batch[key].reshape(2000, -1)[:, 0].tolist() for key in ("number", "priority_weight"))
    return {number: round(1 / weight, 3) for number, weight in zip(numbers, weights, strict=True)}


def sliced(data, size=100, ndim=1, **options):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(size, ndim=ndim), sampler=SliceSampler(**options)
    )
    buffer.extend(data)
    return buffer


def windows_of(buffer, length):
    return set(map(tuple, buffer.sample(600 * length)["number"].view(-1, length).tolist()))


def test_random_sampling_is_uniform_over_the_filled_slots():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    buffer.extend(torch.arange(70))
    assert_drawn_in_proportion(buffer.sample(50_000), [1] * 70 + [0] * 30)


def test_passes_start_with_any_item():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=SamplerWithoutReplacement(), batch_size=6)
    buffer.extend(torch.arange(6))
    assert_drawn_in_proportion(torch.stack([buffer.sample()[0] for _ in range(1000)]), [1] * 6)


@pytest.mark.parametrize("size", [1, 8, 9, 64, 65, 600])
def test_prioritized_sampling_follows_the_priorities(size):
    buffer = PrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, eps=0.0, storage=LazyTensorStorage(size + size // 3)
    )
    index = buffer.extend(torch.arange(size))
    buffer.update_priority(index, 1e30)  # float32 sums would never recover from this
    priorities = (torch.rand(size) * 9 + 1) * (index % 5 != 3)
    for part in torch.randperm(size).split(7):
        buffer.update_priority(part, priorities[part])
    drawn, info = buffer.sample(100_000, return_info=True)
    assert_drawn_in_proportion(drawn, priorities**0.6)
    least = priorities[priorities > 0].min()
    torch.testing.assert_close(info["priority_weight"], (priorities[drawn] / least) ** (-0.6 * 0.4))


def test_a_new_item_is_drawn_as_often_as_the_highest_priority():
    buffer = prioritized(alpha=0.5)
    buffer.update_priority(buffer.add(steps(0)), 16)
    buffer.add(steps(1))
    assert_drawn_in_proportion(buffer.sample(10_000)["number"], [1, 1])


def test_priorities_grow_with_an_unbounded_list():
    buffer = PrioritizedReplayBuffer(alpha=1, beta=1, eps=0, storage=ListStorage())
    for number in range(40):
        buffer.update_priority(buffer.add(torch.tensor(number)), number)
    assert_drawn_in_proportion(buffer.sample(5000), range(40))


def test_a_write_brings_its_priorities():
    buffer = prioritized(ndim=2)
    buffer.extend(steps([[1, 2], [3, 4]]).set("td_error", torch.tensor([[1.0, 2], [3, 4]])))
    buffer.add(steps([5, 6]).set("td_error", torch.tensor([5.0, 6])))
    buffer.extend(steps([[7], [8]]).set("td_error", torch.ones(2, 1)), update_priority=False)
    assert priorities_of(buffer) == {1: 1, 2: 2, 3: 3, 4: 4, 5: 5, 6: 6, 7: 6, 8: 6}
    with pytest.raises(ValueError, match="one is nan"):
        buffer.add(steps([9, 9]).set("td_error", torch.tensor([1, torch.nan])))
    assert len(buffer) == 8


@pytest.mark.parametrize(("reduction", "expected"), [("max", 9), ("min", 2), ("mean", 4.5), ("median", 3)])
def test_the_priorities_of_a_trajectory_are_reduced(reduction, expected):
    buffer = prioritized(reduction=reduction)
    buffer.extend(steps([[0] * 4, [1] * 4]))
    errors = torch.tensor([[1.0] * 4, [2, 9, 3, 4]], requires_grad=True)
    buffer.update_tensordict_priority(buffer[:].set("td_error", errors.unsqueeze(-1)))
    assert priorities_of(buffer) == {0: 1, 1: expected}


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_reshaped_batch_updates_its_priorities(ndim):
    buffer = prioritized(ndim=ndim)
    buffer.extend(steps([1, 2, 3, 4] if ndim == 1 else [[1, 2], [3, 4]]))
    batch = buffer.sample(64).reshape(4, 16)
    buffer.update_tensordict_priority(batch.set("td_error", batch["number"].float()))
    assert priorities_of(buffer) == {1: 1, 2: 2, 3: 3, 4: 4}
    buffer.sampler.beta = 0
    assert buffer.sample(9)["priority_weight"].tolist() == [1] * 9


def test_bad_priority_updates_change_nothing():
    buffer = prioritized(alpha=2.0)
    buffer.extend(steps([0, 1, 2]))
    for index, priority, error, message in [
        ([0, 3], [5, 5], IndexError, "Index 3 is out of range"),
        ([0, -1], [5, 5], IndexError, "Index -1 is out of range"),
        ([0.5], [5], IndexError, "whole numbers"),
        ([0, 1], [5, 5, 5], ValueError, r"shape \[3\] do not match 2"),
        ([0, 1], [5, -2], ValueError, "one is -2"),
        ([0, 1], [5, 1e200], ValueError, "too large"),
    ]:
        with pytest.raises(error, match=message):
            buffer.update_priority(index, priority)
    with pytest.raises(KeyError, match="no 'td_error'"):
        buffer.update_tensordict_priority(buffer.sample(2))
    assert (priorities_of(buffer), buffer.sampler.default_priority) == ({0: 1, 1: 1, 2: 1}, 1)
    buffer.update_priority([0, 1, 2], 0)
    with pytest.raises(RuntimeError, match="Every priority is 0"):
        buffer.sample(1)


def test_bad_sampler_settings_are_refused():
    with pytest.raises(ValueError, match="alpha must be"):
        PrioritizedSampler(4, -1, 1)
    with pytest.raises(ValueError, match="reduction must be"):
        PrioritizedSampler(4, 1, 1, reduction="sum")
    with pytest.raises(ValueError, match="max_capacity=4"):
        ReplayBuffer(storage=ListStorage(5), sampler=PrioritizedSampler(4, 1, 1))
    with pytest.raises(TypeError, match="either num_slices or slice_len"):
        SliceSampler(num_slices=2, slice_len=2)
    with pytest.warns(UserWarning, match="has no priorities"):
        ReplayBuffer().update_priority(0, 1.0)


@given(
    size=st.integers(4, 12),
    drop_last=st.booleans(),
    prefetch=st.sampled_from([None, 1, 5]),
    early=st.booleans(),
)
def test_a_pass_yields_each_item_once(size, drop_last, prefetch, early):
    sampler = SamplerWithoutReplacement(drop_last)
    buffer = ReplayBuffer(storage=LazyTensorStorage(12), sampler=sampler, batch_size=3, prefetch=prefetch)
    buffer.extend(torch.arange(size - 1))
    if early:
        buffer.sample()
    buffer.add(torch.tensor(size - 1))
    for _ in range(2):
        counts = Counter(torch.cat(list(buffer)).tolist())
        assert (len(counts), set(counts.values())) == (size - size % 3 * drop_last, {1})


def test_an_unshuffled_pass_is_in_order():
    buffer = ReplayBuffer(sampler=SamplerWithoutReplacement(shuffle=False), batch_size=2)
    buffer.extend(list("abc"))
    assert list(buffer) == [["a", "b"], ["c"]]
    buffer.sampler.drop_last = True
    with pytest.raises(ValueError, match="greater than the 3 stored"):
        buffer.sample(4)


def test_the_write_cursor_is_a_boundary():
    buffer = sliced(steps(range(13)), size=10, slice_len=3)
    assert windows_of(buffer, 3) == {(start, start + 1, start + 2) for start in range(3, 11)}


def test_slices_choose_an_episode_and_then_a_start():
    number = torch.arange(9)
    buffer = sliced(steps(number, (number == 1) | (number == 2)), num_slices=10_000)
    assert_drawn_in_proportion(buffer.sample(20_000)["number"][::2], [5, 0, 0, 1, 1, 1, 1, 1, 0])
    assert_drawn_in_proportion(buffer.sample(50_000)["number"][::5], [0, 0, 0, 1, 1, 0, 0, 0, 0])


@given(
    st.lists(
        st.lists(st.booleans(), min_size=2, max_size=30).map(lambda ends: ends[: len(ends) // 2 * 2]),
        min_size=1,
        max_size=6,
    )
)
def test_every_window_of_every_length_can_be_drawn(writes):
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(16, ndim=2), sampler=SliceSampler(num_slices=600)
    )
    ends = torch.zeros(2, 0, dtype=torch.bool)
    for write in writes:
        done, start = torch.tensor(write).view(2, -1), ends.shape[1]
        ends = torch.cat([ends, done], 1)
        buffer.extend(steps(torch.arange(start, ends.shape[1]) + torch.tensor([[0], [1000]]), done))
        for length in (1, 2, 3):
            starts = range(max(ends.shape[1] - 8, 0), ends.shape[1] - length + 1)
            real = [
                1000 * env + at
                for env in (0, 1)
                for at in starts
                if not ends[env, at : at + length - 1].any()
            ]
            if real:
                assert windows_of(buffer, length) == {tuple(range(at, at + length)) for at in real}


@pytest.mark.parametrize(
    ("keys", "starts"),
    [
        ({}, {0, 2, 4}),
        ({"traj_key": ("collector", "traj_ids")}, {0, 1, 2, 4}),
        ({"traj_key": "label", "end_key": ("next", "done")}, {0, 2, 3}),
    ],
)
def test_episodes_end_where_an_id_changes_or_a_flag_is_set(keys, starts):
    data = steps(range(6), [0, 1, 0, 0, 0, 0]).set(
        ("collector", "traj_ids"), torch.tensor([7, 7, 7, 7, 2, 2])
    )
    buffer = sliced(data.set("label", list("aaaaab")), slice_len=2, **keys)
    assert {window[0] for window in windows_of(buffer, 2)} == starts


def test_short_episodes_are_refused_or_taken_whole():
    data = steps(range(5), [0, 1, 0, 0, 0])
    with pytest.raises(RuntimeError, match="slice of length 4: the longest has 3"):
        sliced(data, slice_len=4).sample(4)
    batch = sliced(data, slice_len=4, strict_length=False).sample(200)
    ends = batch["next", "done"].squeeze(-1).nonzero().squeeze(-1) + 1
    assert {tuple(part.tolist()) for part in batch["number"].tensor_split(ends)} == {(0, 1), (2, 3, 4), ()}
    assert torch.equal(batch["next", "terminated"].squeeze(-1), batch["number"] == 1)


def test_replacing_a_step_moves_the_episode_ends():
    buffer = sliced(steps(range(4)), slice_len=2, truncated_key=None)
    assert not buffer.sample(20)["next", "done"].any()
    buffer[1] = steps(1, done=True)
    assert windows_of(buffer, 2) == {(0, 1), (2, 3)}


def test_slices_name_what_they_lack():
    with pytest.raises(KeyError, match="have no 'trial'"):
        sliced(steps(range(4)), slice_len=2, traj_key="trial").sample(2)
    with pytest.raises(KeyError, match="ndim=2"):
        sliced(steps([[0, 1], [2, 3]]), slice_len=2).sample(2)
    with pytest.raises(RuntimeError, match="divisible by slice_len=2"):
        sliced(steps(range(4)), slice_len=2).sample(3)


def test_two_buffers_follow_one_storage():
    writer = sliced(steps(range(3)), size=4, slice_len=3)
    reader = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=writer.storage)
    assert set(numbers_in(reader.sample(100))) == {0, 1, 2}
    reader.extend(steps([3, 4]))
    assert windows_of(writer, 3) == {(1, 2, 3), (2, 3, 4)}


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_pass_costs_only_what_is_drawn_while_the_buffer_fills(shuffle):
    def make():
        return ReplayBuffer(
            storage=LazyTensorStorage(20_000), sampler=SamplerWithoutReplacement(shuffle=shuffle)
        )

    buffer, resumed = make(), make()
    buffer.extend(torch.arange(10_000))
    buffer.sample(100)
    buffer.extend(torch.arange(10_000, 10_100))
    first = [buffer.sample(100) for _ in range(2)]
    state = buffer.state_dict()
    assert len(state["sampler"]["order"]) == 200
    resumed.load_state_dict(state)
    rest = torch.cat([buffer.sample(100) for _ in range(99)])
    assert torch.equal(rest, torch.cat([resumed.sample(100) for _ in range(99)]))
    assert torch.equal(torch.cat([*first, rest]).sort().values, torch.arange(10_100))
    assert not shuffle or 4000 < torch.cat(first).float().mean() < 6000


def three_episodes(sampler, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, **options)
    buffer.extend(steps(range(9), [0, 1, 0, 0, 1, 0, 0, 0, 0]))
    return buffer


@pytest.mark.parametrize(("strict", "masses"), [(True, [0, 0, 3, 0, 0, 6, 7, 0, 0]), (False, range(1, 10))])
def test_a_slice_is_drawn_by_the_priority_of_its_first_step(strict, masses, monkeypatch):
    monkeypatch.setattr("rollick.data.replay_buffers.samplers.prioritized_slices._STEPS_AT_ONCE", 2)
    buffer = three_episodes(PrioritizedSliceSampler(9, 1, 1, 0, num_slices=5000, strict_length=strict))
    buffer.sample(5000)  # slices of another length
    buffer.update_priority(torch.arange(9), torch.arange(9) + 1)
    batch = buffer.sample(15_000)
    lasts = batch["next", "done"][:, 0]
    firsts = batch["number"][lasts.roll(1)]
    assert_drawn_in_proportion(firsts, masses)
    assert torch.equal(batch["number"][lasts], torch.tensor([1, 1, 4, 4, 4, 7, 8, 8, 8])[firsts])


@pytest.mark.parametrize("prefetch", [None, 2])
def test_a_pass_of_slices_takes_each_episode_once(prefetch):
    sampler = SliceSamplerWithoutReplacement(slice_len=4, strict_length=False, shuffle=False)
    buffer = three_episodes(sampler, batch_size=4, prefetch=prefetch)
    assert numbers_in(buffer.sample()) == [0, 1]
    assert numbers_in(buffer.sample(12)) == list(range(2, 9))  # the batches read ahead go back
    dropping = three_episodes(SliceSamplerWithoutReplacement(num_slices=2, drop_last=True), batch_size=4)
    assert [len(batch) for batch in dropping] == [4]
    with pytest.raises(ValueError, match="only 1 episodes"):
        dropping.sample(8)
