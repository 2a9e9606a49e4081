import errno
import io
import json
from pathlib import Path

import pytest
import torch

from rollick.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay_buffers.steps import STORAGES, numbers_in, steps

FIXTURES = Path(__file__).parents[2] / "fixtures"


def filled(numbers, storage=None, **options):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(5) if storage is None else storage, **options)
    buffer.extend(steps(numbers))
    return buffer


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_version_1_dump_of_columns_opens():
    sampler = PrioritizedSampler(6, alpha=1, beta=1, eps=0)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(6, ndim=2), sampler=sampler)
    buffer.loads(FIXTURES / "buffer-v1-tensor")
    assert numbers_in(buffer[:]) == [[4, 2, 3], [8, 6, 7]]
    assert buffer[1, 0]["text"] == "step 8"
    batch = buffer.sample(50)
    torch.testing.assert_close(batch["priority_weight"], 2 / batch["number"])
    assert (len(buffer.sample()), buffer.write_count) == (4, 4)


@pytest.mark.parametrize("storage", [ListStorage, CompressedListStorage])
def test_a_version_1_dump_of_a_list_opens(storage):
    buffer = TensorDictReplayBuffer(storage=storage(3), sampler=SamplerWithoutReplacement(shuffle=False))
    buffer.loads(FIXTURES / f"buffer-v1-{storage.kind}")
    assert [numbers_in(batch) for batch in buffer] == [[2], [3]]


@pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler,
        SamplerWithoutReplacement,
        lambda: SliceSampler(slice_len=2),
        lambda: PrioritizedSampler(5, 1, 1),
        lambda: PrioritizedSliceSampler(5, 1, 1, slice_len=2),
        lambda: SliceSamplerWithoutReplacement(slice_len=2),
    ],
)
def test_a_prefetching_buffer_resumes_exactly(sampler, tmp_path):
    def run(saves):
        def build():
            return TensorDictReplayBuffer(
                storage=LazyTensorStorage(5), sampler=sampler, batch_size=2, prefetch=2
            )

        torch.manual_seed(0)
        buffer, drawn = build(), []
        for turn in range(8):
            if turn % 3 != 2:
                buffer.extend(steps(range(3 * turn, 3 * turn + 3)))
            batch = buffer.sample()
            buffer.update_tensordict_priority(batch.set("td_error", batch["number"].float()))
            drawn.append(numbers_in(batch))
            if saves:
                buffer.dumps(tmp_path)
                buffer = build()
                buffer.loads(tmp_path)
        return drawn

    assert run(saves=True) == run(saves=False)


@pytest.mark.parametrize("storage", STORAGES)
def test_only_filled_rows_are_written_in_chunks(storage, tmp_path, monkeypatch):
    monkeypatch.setattr("rollick.data.replay_buffers.storages.columns._CHUNK_BYTES", 50)
    monkeypatch.setattr("rollick.data.replay_buffers.storages.lists._CHUNK_ITEMS", 3)
    buffer = filled(range(10), storage(100_000))
    buffer.dumps(tmp_path)
    assert size_of(tmp_path) <= buffer.dump_bytes() < 100_000
    assert len(list(tmp_path.glob("*/items-*.json"))) == 4
    other = filled([7], storage(10))
    other.loads(tmp_path)
    assert numbers_in(other[:]) == list(range(10))


def test_a_state_dict_is_a_snapshot_that_torch_loads_safely():
    buffer, file = filled([1, 2], sampler=PrioritizedSampler(5, 1, 1)), io.BytesIO()
    state = buffer.state_dict()
    buffer.update_priority(buffer.extend(steps(range(10, 15))), torch.arange(5.0))
    torch.save(state, file)
    buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert (numbers_in(buffer[:]), set(buffer.sample(20)["priority_weight"].tolist())) == ([1, 2], {1})


def test_a_dump_moves_between_storages_and_samplers(tmp_path):
    filled(range(7)).dumps(tmp_path)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(5), sampler=PrioritizedSampler(5, 1, 1))
    buffer.loads(tmp_path)
    assert (set(numbers_in(buffer.sample(99))), buffer.add(steps(7))) == ({2, 3, 4, 5, 6}, 2)


def test_a_transform_keeps_its_state(tmp_path):
    class Scale(torch.nn.Linear):
        def forward(self, batch):
            return batch["number"] * self.weight[0]

    saved, loaded = filled([1], transform=Scale(1, 1)), filled([2], transform=Scale(1, 1))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert loaded.sample(1) == saved.sample(1)


@pytest.mark.parametrize(
    ("storage", "message"),
    [
        (LazyTensorStorage(4), "max_size=5"),
        (LazyTensorStorage(6), "max_size=5"),
        (ListStorage(5), "list storage"),
    ],
)
def test_a_dump_that_does_not_fit_changes_nothing(storage, message, tmp_path):
    filled(range(7)).dumps(tmp_path)
    buffer = filled([9], storage)
    with pytest.raises(ValueError, match=message):
        buffer.loads(tmp_path)
    assert numbers_in(buffer[:]) == [9]


def test_a_damaged_or_newer_dump_is_refused_by_name_and_changes_nothing(tmp_path):
    filled(range(7)).dumps(tmp_path)
    buffer = filled([9])
    for path in tmp_path.glob("*/*"):
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            buffer.loads(tmp_path)
        path.write_bytes(whole)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(ValueError, match="newer"):
        buffer.loads(tmp_path)
    with pytest.raises(FileNotFoundError, match="no saved replay buffer"):
        buffer.loads(tmp_path / "elsewhere")
    assert numbers_in(buffer[:]) == [9]


def test_a_failed_dump_leaves_the_earlier_one(tmp_path, monkeypatch):
    def fill_the_disk(tensors):
        raise OSError(errno.ENOSPC, "No space left on device")

    filled([1, 2]).dumps(tmp_path)
    size = size_of(tmp_path)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(5))
    buffer.add(steps(3).set("handle", object()))
    with pytest.raises(TypeError, match=r"object at \['handle'\]"):
        buffer.dumps(tmp_path)
    monkeypatch.setattr("rollick._core.saving.states.save", fill_the_disk)
    with pytest.raises(OSError, match="No space left"):
        filled([3]).dumps(tmp_path)
    buffer.loads(tmp_path)
    assert (numbers_in(buffer[:]), size_of(tmp_path)) == ([1, 2], size)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, torch.bfloat16, torch.uint16])
def test_rare_dtypes_are_dumped(storage, dtype, tmp_path):
    rare = (torch.arange(6).view(3, 2) * (1 + 2j if dtype.is_complex else 1)).to(dtype)
    saved, loaded = (TensorDictReplayBuffer(storage=storage(5)) for _ in range(2))
    saved.extend(steps(range(3)).set("rare", rare))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    torch.testing.assert_close(loaded[:]["rare"], rare, rtol=0, atol=0)


@pytest.mark.parametrize("mass", [-1.0, float("nan"), float("inf")])
def test_saved_priorities_are_checked_before_a_kernel_sees_them(mass):
    buffer = filled(range(3), sampler=PrioritizedSampler(5, 1, 1))
    state = filled(range(4), sampler=PrioritizedSampler(5, 1, 1)).state_dict()
    state["sampler"]["masses"][1] = mass
    with pytest.raises(ValueError, match="priorities do not fit"):
        buffer.load_state_dict(state)
    assert len(buffer) == 3
