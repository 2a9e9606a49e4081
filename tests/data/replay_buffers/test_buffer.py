import copy
import gc
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensordict import lazy_stack

from rollick.data import (
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.data.replay_buffers.steps import STORAGES, numbers_in, steps


class Shift:
    """Adds on the way out, and takes away on the way in."""

    def __init__(self, key, by):
        self.in_keys, self.by = [key], by

    def __call__(self, batch):
        return batch.set(self.in_keys[0], batch[self.in_keys[0]] + self.by)

    def inv(self, data):
        return data.set(self.in_keys[0], data[self.in_keys[0]] - self.by)


def test_transforms_apply_in_order_on_the_way_out_and_backwards_on_the_way_in():
    buffer, data = (
        TensorDictReplayBuffer(storage=LazyTensorStorage(4), transform=Shift("number", 10)),
        steps([1]),
    )
    buffer.append_transform(lambda batch: batch.set("number", batch["number"] * 2))
    buffer.append_transform(lambda batch: batch.set("number", batch["number"] * 100), invert=True)
    buffer.extend(data)
    buffer.extend([steps(1)])
    assert (data["number"].item(), buffer.storage[:]["number"].tolist()) == (1, [90, 90])
    assert (buffer.sample(1)["number"].item(), buffer[0]["number"].item()) == (200, 200)


def test_a_transform_of_keys_knows_a_bare_tensor_as_data():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4), transform=Shift("data", 10))
    buffer.add(torch.tensor(1))
    assert (buffer.storage[0].item(), buffer[0].item()) == (-9, 1)
    with pytest.raises(TypeError, match="returned None"):
        buffer.append_transform(lambda batch: None).sample(1)


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_a_transform_sees_where_slices_end(kind):
    sampler = SliceSampler(slice_len=2)
    buffer = kind(
        storage=LazyTensorStorage(9), sampler=sampler, transform=lambda batch: batch["next", "done"]
    )
    buffer.extend(steps(range(9)))
    assert buffer.sample(4).squeeze(-1).tolist() == [False, True, False, True]
    assert not buffer.storage[:]["next", "done"].any()


def test_collate_gets_a_list_from_a_list_and_a_batch_from_columns():
    for storage, expected in [(ListStorage, list), (LazyTensorStorage, torch.Tensor)]:
        buffer = ReplayBuffer(storage=storage(4), collate_fn=lambda items: (type(items), len(items)))
        buffer.extend(torch.arange(3))
        assert (buffer.sample(2), buffer[1].item()) == ((expected, 2), 1)


def test_trajectories_of_any_length_can_be_joined_by_collate():
    buffer = TensorDictReplayBuffer(storage=ListStorage(4), collate_fn=torch.cat)
    buffer.extend([steps([0, 1, 2]), steps([3, 4])])
    assert numbers_in(buffer[:]) == [0, 1, 2, 3, 4]


def test_a_lazy_stack_loses_no_key():
    data = lazy_stack([steps(0), steps(1).set("extra", torch.ones(()))])
    with pytest.raises(RuntimeError, match="'extra' is new"):
        TensorDictReplayBuffer(storage=LazyTensorStorage(4)).extend(data)
    buffer = TensorDictReplayBuffer(storage=ListStorage(4))
    buffer.extend(data)
    assert (buffer[1]["extra"], buffer[:]["index"].tolist()) == (1, [0, 1])


def test_a_sampled_batch_can_be_written_again():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    buffer.add(steps(5))
    buffer.extend(buffer.sample(2))
    assert buffer["index"].tolist() == [0, 1, 2]


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="empty buffer"):
        ReplayBuffer().sample(1)
    with pytest.raises(RuntimeError, match="batch size is unknown"):
        next(iter(ReplayBuffer()))
    with pytest.raises(ValueError, match="batch_size is a whole number of at least 1"):
        ReplayBuffer().sample(0)
    with pytest.raises(ValueError, match="prefetch needs"):
        ReplayBuffer(prefetch=2)
    with pytest.raises(TypeError, match="storage must be"):
        ReplayBuffer(storage=1000)
    with pytest.raises(TypeError, match="writer"):
        TensorDictReplayBuffer(writer=object())
    with pytest.raises(TypeError, match="stores TensorDicts"):
        TensorDictReplayBuffer().extend(torch.ones(2))


def test_the_global_seed_or_a_given_generator_decides_the_batches():
    def batch(seed, **options):
        torch.manual_seed(seed)
        buffer = ReplayBuffer(storage=lambda: LazyTensorStorage(99), **options)
        buffer.extend(torch.arange(99))
        return buffer.sample(9).tolist()

    assert batch(1) == batch(1) != batch(2)
    assert batch(1, generator=torch.Generator()) == batch(2, generator=torch.Generator())


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda buffer: pickle.loads(pickle.dumps(buffer))])
@pytest.mark.parametrize("storage", STORAGES)
def test_a_copy_goes_its_own_way_from_the_same_point(storage, duplicate, prefetch):
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=storage(9), batch_size=4, prefetch=prefetch
    )
    buffer.extend(steps(range(5)))
    buffer.sample()
    twin = duplicate(buffer)
    assert all((twin.sample() == buffer.sample()).all() for _ in range(4))
    twin.extend(steps(range(10, 19)))
    assert numbers_in(buffer[:]) == [0, 1, 2, 3, 4]


def test_prefetch_works_in_the_background_and_leaves_no_thread():
    buffer = ReplayBuffer(
        batch_size=1, prefetch=2, transform=lambda batch: (1 / batch[0], threading.current_thread())
    )
    buffer.add(0)
    with pytest.raises(ZeroDivisionError):
        buffer.sample()
    buffer.empty()
    buffer.add(2)
    value, thread = buffer.sample()
    assert (value, thread is threading.current_thread()) == (0.5, False)
    buffer.empty()
    del buffer
    gc.collect()
    thread.join(10)
    assert not thread.is_alive()


@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize("kind", ["slices", "prioritized"])
def test_one_thread_writes_while_another_learns(kind, prefetch):
    options = {"storage": LazyTensorStorage(23), "batch_size": 12, "prefetch": prefetch}
    if kind == "slices":
        buffer = TensorDictReplayBuffer(sampler=SliceSampler(slice_len=3), **options)
    else:
        buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, **options)
    writes = steps(range(1500)).split(5)
    buffer.extend(writes[0])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            writer = pool.submit(lambda: [buffer.extend(write) for write in writes[1:]])
            for _ in range(200):
                batch = buffer.sample()
                assert (torch.tensor(numbers_in(batch)) % 23 == batch["index"].view(-1)).all()
                assert kind != "slices" or (batch["number"].view(4, 3).diff() == 1).all()
                buffer.update_tensordict_priority(batch.set("td_error", torch.rand(12)))
            writer.result()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(numbers_in(buffer[:])) == list(range(1477, 1500))


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
def test_extend_and_sample_work_inside_compile_without_recompiling(kind):
    def run(wrap):
        buffer = kind(
            storage=LazyTensorStorage(7, compilable=True), batch_size=3, generator=torch.Generator()
        )

        @wrap
        def step(data):
            buffer.extend(data.set("number", data["number"] + 251))
            return buffer.sample()["number"] * 2

        results = [step(steps([0, 1, 2]))]
        with torch.compiler.set_stance("fail_on_recompile"):
            return torch.stack(results + [step(steps([n, n + 1, n + 2])) for n in range(3, 15, 3)])

    torch.compiler.reset()
    assert torch.equal(run(torch.compile(backend="aot_eager")), run(lambda step: step))


@pytest.mark.cuda
def test_batches_can_be_pinned():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(4), pin_memory=True)
    buffer.extend(steps([0, 1]))
    assert buffer.sample(2)["number"].is_pinned()


def test_a_buffer_prints_its_parts_and_what_it_holds():
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(1024),
        sampler=SliceSampler(slice_len=2),
        batch_size=4,
        transform=torch.clone,
    )
    assert "LazyTensorStorage(len=0, max_size=1024, ndim=1, device=cpu),\n" in repr(buffer)
    buffer.extend(steps(range(3)))
    assert repr(buffer).splitlines() == [
        "TensorDictReplayBuffer(",
        "    storage=LazyTensorStorage(len=3, max_size=1024, ndim=1, device=cpu, size=15.0 KiB, fields={",
        "        'number': int64[],",
        "        ('next', 'pixels'): uint8[2, 3],",
        "        ('next', 'done'): bool[1],",
        "    }),",
        "    sampler=SliceSampler(slice_len=2, strict_length=True),",
        "    batch_size=4,",
        "    transforms=clone,",
        ")",
    ]


def test_a_transform_or_a_sampler_can_be_put_in_later(tmp_path):
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(9), transform=lambda batch: 2 * batch, batch_size=3, prefetch=2
    )
    buffer.insert_transform(0, lambda batch: batch + 1).extend(torch.arange(3))
    buffer.sample()
    buffer.set_sampler(SamplerWithoutReplacement(shuffle=False))
    buffer.save(tmp_path)
    buffer.empty()
    buffer.load(tmp_path)
    assert buffer.sample().tolist() == [2, 4, 6]
    with pytest.raises(ValueError, match="no place to insert"):
        buffer.insert_transform(3, abs)
