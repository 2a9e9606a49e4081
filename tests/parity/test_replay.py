import json

import pytest
import torch
from tensordict import TensorDict

import rollick
from rollick import data
from tests.parity.oracle import assert_same


def episode(*shape, done=()):
    number = torch.arange(torch.Size(shape).numel()).view(shape)
    ended = torch.isin(number, torch.tensor(done, dtype=torch.int64)).unsqueeze(-1)
    flags = {"done": ended, "terminated": ended.clone(), "truncated": torch.zeros_like(ended)}
    following = {"observation": number + 1, "reward": number.unsqueeze(-1) / 4, **flags}
    return TensorDict({"observation": number, "next": following}, shape)


def ring(lib, kind, storage):
    generator = torch.Generator().manual_seed(3)
    buffer = getattr(lib.data, kind)(storage=getattr(lib.data, storage)(7), batch_size=5, generator=generator)
    written = [buffer.extend(episode(4)), buffer.add(episode(1)[0]), buffer.extend(episode(5, done=[2]))]
    read = [buffer[2].clone(), buffer[1:4].clone()]
    return written, len(buffer), buffer.write_count, read, buffer.sample(return_info=True)


@pytest.mark.parametrize("storage", ["ListStorage", "LazyTensorStorage", "LazyMemmapStorage"])
@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
def test_writing_indexing_and_seeded_sampling(assert_parity, kind, storage):
    assert_parity(ring, kind, storage)


def batched(lib):
    buffer = lib.data.TensorDictReplayBuffer(storage=lib.data.LazyTensorStorage(13, ndim=2))
    written = [buffer.extend(episode(2, 4)), buffer.extend(episode(2, 5))]
    batch, info = buffer.sample(6, return_info=True)
    located = torch.equal(buffer[:]["observation"][info["index"][::-1]], batch["observation"])
    return written, len(buffer), buffer[:].exclude("index"), batch["index"].shape, located


def test_batched_envs(assert_parity):
    assert_parity(batched)


def passes(lib, drop_last):
    sampler = lib.data.SamplerWithoutReplacement(drop_last, False)
    buffer = lib.data.ReplayBuffer(storage=lib.data.LazyTensorStorage(20), sampler=sampler, batch_size=4)
    buffer.extend(torch.arange(10))
    drawn = [list(buffer), [buffer.sample() for _ in range(4)], list(buffer), buffer.sample()]
    buffer.extend(torch.arange(10, 12))
    return drawn, list(buffer)


@pytest.mark.parametrize("drop_last", [False, True])
def test_passes_without_replacement(assert_parity, drop_last):
    assert_parity(passes, drop_last)


def slices(lib, options):
    buffer = lib.data.TensorDictReplayBuffer(
        storage=lib.data.LazyTensorStorage(9), sampler=lib.data.SliceSampler(**options)
    )
    buffer.extend(episode(6, done=[1, 4]).set("episode", torch.tensor([0, 0, 1, 1, 1, 2])))
    return buffer.sample(6, return_info=True)  # only one window is long enough


@pytest.mark.parametrize(
    "options",
    [{"num_slices": 2}, {"slice_len": 3, "traj_key": "episode"}, {"slice_len": 3, "truncated_key": None}],
)
def test_slices(assert_parity, options):
    assert_parity(slices, options)


def weights(lib):
    storage = lib.data.LazyTensorStorage(9)
    buffer = lib.data.TensorDictPrioritizedReplayBuffer(alpha=0.5, beta=0.7, storage=storage)
    buffer.extend(episode(4).set("td_error", torch.tensor([1.0, 4, 9, 16])))
    buffer.update_tensordict_priority(buffer[:2].set("td_error", torch.tensor([[0.5, 2], [3, 1]])))
    batch = buffer.sample(200)
    return batch[[batch["index"].tolist().index(slot) for slot in range(4)]]


def test_importance_weights(assert_parity):
    assert_parity(weights)


def slice_passes(lib, drop_last):
    sampler = lib.data.SliceSamplerWithoutReplacement(slice_len=2, shuffle=False, drop_last=drop_last)
    buffer = lib.data.TensorDictReplayBuffer(
        storage=lib.data.LazyTensorStorage(9), sampler=sampler, batch_size=4
    )
    buffer.extend(episode(6, done=[1, 3, 5]).set("episode", torch.arange(6) // 2))
    return list(buffer), list(buffer)


@pytest.mark.parametrize("drop_last", [False, True])
def test_passes_of_slices(assert_parity, drop_last):
    assert_parity(slice_passes, drop_last)


def weighted_slices(lib):
    sampler = lib.data.PrioritizedSliceSampler(7, 0.5, 0.7, slice_len=3)
    buffer = lib.data.TensorDictReplayBuffer(storage=lib.data.LazyTensorStorage(7), sampler=sampler)
    buffer.extend(episode(7, done=[3, 6]).set("episode", torch.arange(7) // 4))
    buffer.update_priority(torch.arange(7), torch.arange(7.0) + 1)
    slices = buffer.sample(600).reshape(200, 3)
    starts = slices["observation"][:, 0].tolist()
    return slices[[starts.index(start) for start in sorted(set(starts))]]


def test_prioritized_slices(assert_parity):
    assert_parity(weighted_slices)


def filled_storage(lib):
    storage = lib.data.TensorStorage(episode(5))
    buffer = lib.data.ReplayBuffer(storage=storage, writer=lib.data.RoundRobinWriter())
    written = len(buffer), buffer.extend(episode(2, done=[0]))
    return written, buffer[:].exclude("index"), type(buffer.writer).__name__


def indexing_writer(lib):
    writer = lib.data.TensorDictRoundRobinWriter()
    buffer = lib.data.ReplayBuffer(storage=lib.data.LazyTensorStorage(5), writer=writer)
    return buffer.extend(episode(3)), buffer.extend(episode(3)), buffer[:]


def test_a_filled_storage_and_the_writers(assert_parity):
    assert_parity(filled_storage)
    assert_parity(indexing_writer)


def multi_step(lib, n_steps):
    result = lib.data.MultiStep(0.9, n_steps)(episode(2, 7, done=[3, 7, 13]))
    return result.exclude(("next", "done"), ("next", "terminated"))  # TorchRL leaves them one-step


@pytest.mark.parametrize("n_steps", [1, 2, 4])
def test_multi_step(assert_parity, n_steps):
    assert_parity(multi_step, n_steps)


WRITES = {
    "partly filled": lambda: [episode(4)],
    "wrapped": lambda: [episode(4), episode(5, done=[1])],
    "just full": lambda: [episode(6)],
    "batched": lambda: [episode(2, 2), episode(2, 2, done=[1])],
    "trajectories": lambda: [episode(2, 3)],
    "odd keys": lambda: [
        episode(2).update({"text": ["a", "b"], "a/b c.d": torch.ones(2), "_x": {"y": torch.ones(2)}})
    ],
    "tensor": lambda: [torch.arange(8.0).view(4, 2)],
    "tree": lambda: [{"a": torch.ones(4, 2), "b": (torch.arange(4), {"c": torch.zeros(4)})}],
}


def filled(lib, storage, case, folder=None):
    kind = lib.data.ReplayBuffer if case in ("tensor", "tree") else lib.data.TensorDictReplayBuffer
    buffer = kind(storage=getattr(lib.data, storage)(6, ndim=2 if case == "batched" else 1))
    for write in WRITES[case]():
        buffer.extend(write)
    return buffer.dumps(folder) if folder else buffer


@pytest.mark.parametrize(
    ("storage", "case"),
    [("LazyTensorStorage", case) for case in WRITES]
    + [("LazyMemmapStorage", case) for case in WRITES if case != "odd keys"],  # it keeps only one string
)
def test_a_torchrl_dump_opens_with_its_cursor(oracle, tmp_path, storage, case):
    oracle(filled, storage, case, tmp_path)
    expected, loaded = filled(rollick, storage, case), filled(rollick, storage, case)
    loaded.empty()
    loaded.loads(tmp_path)
    assert_same(loaded[:], expected[:])
    assert torch.equal(loaded.extend(WRITES[case]()[0]), expected.extend(WRITES[case]()[0]))


def test_a_torchrl_dump_that_does_not_fit_is_refused(oracle, tmp_path):
    oracle(filled, "LazyTensorStorage", "batched", tmp_path)
    with pytest.raises(ValueError, match="ndim of the dumped one"):
        data.ReplayBuffer(storage=data.LazyTensorStorage(6)).loads(tmp_path)
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(6, ndim=2))
    (tmp_path / "storage" / "observation.memmap").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"observation\.memmap is damaged"):
        buffer.loads(tmp_path)
    (tmp_path / "writer" / "metadata.json").write_text(json.dumps({}))
    with pytest.raises(ValueError, match="not that of TorchRL"):
        buffer.loads(tmp_path)
    assert len(buffer) == 0
