import pytest
import torch
from tensordict import TensorDict

from rollick._core.batch import Batch
from rollick.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RandomSampler,
    SliceSampler,
    TensorDictReplayBuffer,
)


def steps(*size, dtype=torch.float32):
    after = {"reward": torch.rand(*size, 1).to(dtype), "done": torch.zeros(*size, 1, dtype=torch.bool)}
    agents = TensorDict(seen=torch.rand(*size, 2, 3), batch_size=(*size, 2))
    return TensorDict(action=torch.randint(9, size), agents=agents, next=after, batch_size=size)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "sampler", [RandomSampler, lambda: PrioritizedSampler(7, 0.5, 0.5), lambda: SliceSampler(slice_len=1)]
)
def test_the_flat_way_stores_and_draws_what_the_public_one_does(storage, dtype, sampler):
    flat, public = (
        TensorDictReplayBuffer(
            storage=storage(7), sampler=sampler, generator=torch.Generator().manual_seed(0)
        )
        for _ in range(2)
    )
    for size in [(1, 1), (2, 2), (1,), (1, 1), (1, 1), (3, 1), (3, 4), (5,)]:
        written = steps(*size, dtype=dtype)
        flat._extend_batch(Batch.of(written))
        public.extend(written.reshape(-1))
        got, expected = flat._sample_batch(6), Batch.of(public.sample(6))
        assert (got.size, got.groups) == (expected.size, expected.groups)
        torch.testing.assert_close(got.values, expected.values, rtol=0, atol=0)


def test_a_flat_write_that_differs_is_refused():
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(7))
    buffer._extend_batch(Batch.of(steps(1, 1)))
    for wrong in (
        {"action": torch.zeros(1, 1)},
        {"action": torch.zeros(1, 1, 1).long()},
        {"new": torch.ones(1, 1)},
    ):
        with pytest.raises(ValueError, match="differs from the first item"):
            buffer._extend_batch(Batch.of(steps(1, 1)).plus(wrong))
    assert len(buffer) == 1
