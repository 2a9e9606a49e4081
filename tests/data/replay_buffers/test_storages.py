import errno
import os
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tensordict import TensorDict, tensorclass

from rollick.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
)
from tests.data.replay_buffers.steps import STORAGES, numbers_in, steps


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@tensorclass
class Picture:
    pixels: torch.Tensor


def agents(number):
    group = TensorDict({"x": number[..., None].expand(*number.shape, 3)}, [*number.shape, 3])
    return TensorDict({"agents": group, "none": torch.zeros(*number.shape, 0)}, number.shape)


KINDS = {
    "tensor": lambda number: number,
    "bfloat16": lambda number: number.bfloat16(),
    "groups": agents,
    "nested": lambda number: {"a": (number, [number * 2.0]), 3: {"b": agents(number)}},
    "named": lambda number: {"pair": Pair(number, -number)},
    "tensorclass": lambda number: Picture(number, batch_size=number.shape),
}


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
    elif isinstance(ours, Picture):
        assert_same(ours.to_tensordict(), expected.to_tensordict())
    elif isinstance(ours, (list, tuple)):
        assert_same(dict(enumerate(ours)), dict(enumerate(expected)))
    else:
        assert getattr(ours, "batch_size", None) == getattr(expected, "batch_size", None)
        assert set(ours.keys()) == set(expected.keys())
        for key, part in expected.items():
            assert_same(ours[key], part)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("storage", STORAGES)
def test_items_come_back_in_the_form_that_they_had(storage, kind, tmp_path):
    make, buffer = KINDS[kind], ReplayBuffer(storage=storage(5))
    buffer.extend(make(torch.arange(3)))
    buffer.add(make(torch.tensor(3)))
    buffer.extend([make(torch.tensor(4)), make(torch.tensor(5))])
    if kind in ("named", "tensorclass"):
        with pytest.raises(TypeError, match="without pickle"):
            buffer.dumps(tmp_path)
    else:
        buffer.dumps(tmp_path)
        buffer = ReplayBuffer(storage=storage(5))
        buffer.loads(tmp_path)
    assert_same(buffer[:], make(torch.tensor([5, 1, 2, 3, 4])))
    assert_same(buffer[-2], make(torch.tensor(3)))


@pytest.mark.parametrize("storage", STORAGES)
def test_stored_data_is_a_copy_without_a_graph(storage):
    weight, tags = torch.ones(2, 1, requires_grad=True), [{"seen": [1]}, {"seen": [2]}]
    buffer = ReplayBuffer(storage=storage(4))
    buffer.extend({"x": weight * 2, "tags": tags})
    tags[0]["seen"].append(9)
    for read in (buffer[0], buffer[:1], buffer.storage[0]):
        assert not read["x"].requires_grad
        read["x"].zero_()
    buffer[0]["tags"]["seen"].append(9)
    assert (buffer[:]["x"].tolist(), buffer[:]["tags"]) == ([[2], [2]], [{"seen": [1]}, {"seen": [2]}])


@pytest.mark.parametrize("storage", STORAGES)
def test_indexing_sees_only_filled_slots(storage):
    buffer = ReplayBuffer(storage=storage(9))
    buffer.extend(steps([10, 11, 12, 13]).set("text", list("abcd")))
    mask = torch.tensor([True, False, False, True])
    for index, expected in [(-1, 13), (slice(2, None), [12, 13]), ([3, -4], [13, 10]), (mask, [10, 13])]:
        assert numbers_in(buffer[index]) == expected
    assert (buffer["number"].tolist(), buffer[1]["text"], buffer[2:]["text"]) == (
        [10, 11, 12, 13],
        "b",
        ["c", "d"],
    )
    for index in (4, -5, [0, 4], 0.5):
        with pytest.raises(IndexError):
            buffer[index]
    buffer[[0, 2]] = steps([20, 22]).set("text", "z")
    buffer.storage.set(4, steps(24).set("text", "y"))
    buffer.storage.set(1, steps(21).set("text", "x"))
    assert numbers_in(buffer[:]) == [20, 21, 22, 13, 24]
    with pytest.raises(ValueError, match="selects 2 items"):
        buffer[:2] = steps([1]).set("text", "z")


def test_a_list_holds_anything():
    token, array, buffer = object(), np.ones(2), ReplayBuffer()
    buffer.extend([token, "text", {"n": 1}, array, torch.ones(1), torch.ones(2)])
    array[:] = 0
    assert buffer[:3] == [token, "text", {"n": 1}]
    assert (type(buffer[3]), buffer[[3, 3]].tolist()) == (np.ndarray, [[1, 1], [1, 1]])
    assert [len(part) for part in buffer[3:]] == [2, 1, 2]
    buffer.extend([TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(2))])
    assert (buffer[6:].batch_size, buffer[6:][1]["x"].shape) == ((2,), (2,))


def test_numbers_and_arrays_become_columns():
    buffer = ReplayBuffer(storage=LazyTensorStorage(1e1))
    buffer.add({"reward": 1.5, "observation": np.ones(2, np.float32)})
    assert_same(buffer[:], {"reward": torch.tensor([1.5]), "observation": torch.ones(1, 2)})


def test_trajectories_keep_the_name_of_their_time_dimension():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend(steps([[0, 1, 2], [3, 4, 5]]).refine_names(None, "time"))
    assert (buffer.sample(5).names, buffer.sample(5).batch_size) == ([None, "time"], (5, 3))


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.exclude(("next", "done")), r"key \('next', 'done'\) is missing"),
        (lambda data: data.set("extra", torch.ones(2)), "key 'extra' is new"),
        (lambda data: data.set(("next", "done"), torch.ones(2, 1)), "dtype torch.float32, not torch.bool"),
        (lambda data: data.set(("next", "pixels"), torch.ones(2, 1, 3).byte()), r"shape \[1, 3\] per item"),
        (lambda data: [data[0], data[1].exclude("number")], "key 'number' is missing"),
        (lambda data: {"a": torch.ones(2), "b": torch.ones(3)}, r"key 'b' has shape \[3\]"),
        (lambda data: data[0], "add"),
    ],
)
def test_a_write_that_differs_is_refused_whole(storage, change, message):
    buffer = ReplayBuffer(storage=storage(2))
    buffer.extend(steps([0, 1]))
    with pytest.raises(ValueError, match=message):
        buffer.extend(change(steps([2, 3])))
    assert (numbers_in(buffer[:]), buffer.write_count) == ([0, 1], 2)


def test_batched_envs_keep_their_rows():
    buffer = ReplayBuffer(storage=LazyTensorStorage(5, ndim=2))
    buffer.extend(steps([[0, 1], [10, 11]]))
    buffer.extend([steps([2, 3]), steps([12, 13])])
    assert numbers_in(buffer[:]) == [[3, 1, 2], [13, 11, 12]]
    assert (numbers_in(buffer[1]), numbers_in(buffer[0, 2]), buffer.storage.shape) == (
        [13, 11, 12],
        2,
        (3, 2),
    )
    with pytest.raises(RuntimeError, match=r"steps of \[2\] envs, and this write those of \[3\]"):
        buffer.extend(steps([[0], [1], [2]]))


def test_a_capacity_beyond_memory_says_what_it_needs():
    buffer = ReplayBuffer(storage=LazyTensorStorage(2**40))
    with pytest.raises(MemoryError, match=r"needs 4\.0 TiB .* LazyMemmapStorage"):
        buffer.add(torch.ones(()))
    assert len(buffer) == 0


def test_a_memmap_is_not_bound_by_memory(monkeypatch):
    monkeypatch.setattr("rollick.data.replay_buffers.storages.columns.memory_limit", lambda: 10)
    with pytest.raises(MemoryError):
        ReplayBuffer(storage=LazyTensorStorage(100)).extend(steps([1, 2]))
    buffer = ReplayBuffer(storage=LazyMemmapStorage(100))
    buffer.extend(steps([1, 2]))
    assert numbers_in(buffer[:]) == [1, 2]


def test_a_memmap_on_a_full_disk_raises_and_can_try_again(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match="No space left"):
        ReplayBuffer(storage=LazyMemmapStorage(2**55, scratch_dir=tmp_path)).add(steps(0))
    buffer = ReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        patch.setattr(os, "posix_fallocate", full, raising=False)
        buffer.add(steps(0))
    assert (list(tmp_path.iterdir()), buffer.add(steps(1))) == ([], 0)


def test_a_second_memmap_in_a_folder_never_meets_the_first(tmp_path):
    first = ReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path))
    first.extend(steps([1, 2, 3]))
    with pytest.raises(RuntimeError, match="existsok=True"):
        ReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path)).add(steps(7))
    second = ReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path, existsok=True))
    second.add(steps(7))
    first.dumps(tmp_path)
    first.loads(tmp_path)
    assert (numbers_in(first[:]), numbers_in(second[:])) == ([1, 2, 3], [7])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage, CompressedListStorage])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_batches_are_on_the_device_of_the_storage(storage, device):
    buffer = ReplayBuffer(storage=storage(4, device=device))
    with torch.inference_mode():
        buffer.extend(steps([0, 1, 2]))
    buffer.extend(steps([3, 4]))
    batch = buffer.sample(3)
    assert (batch.device.type, batch["next", "pixels"].device.type, len(batch["number"])) == (
        device,
        device,
        3,
    )


def test_compression_saves_memory_and_can_be_replaced(tmp_path):
    frames, buffer = torch.zeros(3, 84, 84, dtype=torch.uint8), ReplayBuffer(storage=CompressedListStorage(3))
    buffer.extend(frames)
    assert buffer.storage.bytes() < frames.nbytes / 50
    storage = CompressedListStorage(
        3,
        compression_fn=lambda frame: frame[0, :1],
        decompression_fn=lambda data, about: data.expand(about["shape"]).to(about["dtype"]),
    )
    storage.set(range(3), frames + 1)
    assert storage.bytes() == 3
    assert torch.equal(storage[:], frames + 1)
    buffer.dumps(tmp_path)
    with pytest.raises(ValueError, match="zstandard compression"):
        ReplayBuffer(storage=storage).loads(tmp_path)


@pytest.mark.parametrize(("size", "error"), [(0, ValueError), (2.5, TypeError), ("9", TypeError)])
def test_a_bad_size_is_refused(size, error):
    with pytest.raises(error, match="max_size is a whole number"):
        LazyTensorStorage(size)
