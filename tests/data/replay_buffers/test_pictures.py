import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollick._core.batch import Batch
from rollick._core.compat.tensordict import assemble
from rollick.data import LazyTensorStorage, MultiStep, TensorDictPrioritizedReplayBuffer
from rollick.data.replay_buffers.storages.memory import CapacityError
from rollick.data.replay_buffers.storages.pictures import MemmapPictureStorage, PictureStorage

NEXT = ("next", "pixels")


def buffer_on(storage):
    generator = torch.Generator().manual_seed(0)
    return TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=storage, generator=generator)


def game(rows, time, seed=0, kind="stacks", ending=0.2, side=3):
    """Yield batches of stacks of four: as in Atari, of few pictures that keep coming back, or sharing nothing."""
    random = np.random.default_rng(seed)

    def pictures(count):
        high = 2 if kind == "few" else 256
        return random.integers(0, high, (rows, count, *[1 if kind == "few" else side] * 2), np.uint8)

    stack = pictures(1).repeat(4, 1)
    while True:
        steps = []
        for _ in range(time):
            after = pictures(4) if kind == "noise" else np.concatenate([stack[:, 1:], pictures(1)], 1)
            done = random.random((rows, 1)) < ending
            steps.append((stack, after, done, random.random((rows, 1), np.float32)))
            stack = np.where(
                done[..., None, None] | (kind == "noise"), pictures(1 + 3 * (kind == "noise")), after
            )
        columns = [torch.from_numpy(np.stack(column, 1)) for column in zip(*steps, strict=True)]
        yield Batch(
            dict(zip(["pixels", NEXT, ("next", "done"), ("next", "reward")], columns, strict=True)),
            (rows, time),
        )


def assert_same(buffer, plain):
    assert (buffer[:] == plain[:]).all()
    ours, theirs = buffer._sample_batch(5), plain._sample_batch(5)
    torch.testing.assert_close(ours.values, theirs.values, rtol=0, atol=0)
    for each in (buffer, plain):
        each.update_priority(ours["index"], ours["next", "reward"])


@settings(max_examples=15)
@given(
    storage=st.sampled_from([PictureStorage, MemmapPictureStorage]),
    kind=st.sampled_from(["stacks", "few", "noise"]),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5)),
    capacity=st.integers(1, 30),
    n_steps=st.sampled_from([1, 3]),
    events=st.lists(
        st.sampled_from([0, 0, 0, 1, 1, 1, "dump", "plain dump", "set", "empty"]), min_size=8, max_size=16
    ),
)
def test_it_gives_back_what_plain_columns_do(storage, kind, shape, capacity, n_steps, events):
    buffer, plain = buffer_on(storage(capacity, ["pixels"])), buffer_on(LazyTensorStorage(capacity))
    workers, multi_step = [game(*shape, seed, kind) for seed in range(3)], MultiStep(0.9, n_steps)
    for event in events:
        if event in ("dump", "plain dump"):
            state = (buffer if event == "dump" else plain).state_dict()
            buffer = buffer_on(storage(capacity, ["pixels"]))
            buffer.load_state_dict(state)
        batch = multi_step._on_batch(next(workers[event if event in (0, 1) else 2]))
        for each in (buffer, plain):
            if event == "set" and len(each):
                each[0] = assemble(batch.values, batch.size)[0, 0]
            elif event == "empty":
                each.empty()
            each._extend_batch(batch)
        assert_same(buffer, plain)


def test_pictures_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr("rollick.data.replay_buffers.storages.pictures.hash", lambda _: 7, raising=False)
    buffer, plain = buffer_on(PictureStorage(20, ["pixels"])), buffer_on(LazyTensorStorage(20))
    for batch, _ in zip(game(2, 3), range(10), strict=False):
        buffer._extend_batch(batch)
        plain._extend_batch(batch)
        assert_same(buffer, plain)


def test_a_step_takes_one_picture_in_memory_and_on_disk_through_laps_and_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("rollick.data.replay_buffers.storages.columns._CHUNK_BYTES", 2**21)
    batches, buffer = game(4, 4, ending=0.005, side=16), buffer_on(PictureStorage(3000, ["pixels"]))
    for _ in range(2):
        for _ in range(300):
            buffer._extend_batch(next(batches))
        assert buffer.storage._pools["pixels"].nbytes < 1.04 * 3000 * 256
        buffer.dumps(tmp_path)
        assert sum(file.stat().st_size for file in tmp_path.rglob("items*")) < 3000 * (1.04 * 256 + 40)
        saved, buffer = buffer, buffer_on(MemmapPictureStorage(3000, ["pixels"]))
        buffer.loads(tmp_path)
        assert_same(buffer, saved)


def test_refusals_change_nothing(monkeypatch):
    buffer, batch = buffer_on(PictureStorage(4, ["pixels"])), next(game(1, 4))
    buffer._extend_batch(batch)
    for wrong in (batch["pixels"].float(), batch["pixels"][..., :2], batch["pixels"][:, :, :2]):
        with pytest.raises(ValueError, match="'pixels'"):
            buffer._extend_batch(batch.plus({"pixels": wrong}))
    with pytest.raises(ValueError, match="its stacks are"):
        buffer_on(PictureStorage(4, ["camera"])).load_state_dict(buffer.state_dict())
    monkeypatch.setattr("rollick.data.replay_buffers.storages.columns.memory_limit", lambda: 300)
    with pytest.raises(CapacityError):
        buffer._extend_batch(next(game(4, 4, kind="noise")))
    assert torch.equal(buffer[:][NEXT], batch[NEXT][0])
