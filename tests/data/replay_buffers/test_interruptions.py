"""Buffers under forks, Ctrl-C and other processes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollick.data import LazyTensorStorage, PrioritizedSampler, TensorDictReplayBuffer
from tests.data.replay_buffers.steps import numbers_in, steps


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_draws_the_batches_that_its_parent_does():
    def slowly(batch):
        time.sleep(0.01)
        return batch

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=2, prefetch=2, transform=slowly)
    buffer.extend(steps(range(40)))
    buffer.sample()

    def use():
        buffer.extend(steps(range(40, 45)))
        return bytes(number for _ in range(5) for number in numbers_in(buffer.sample()))

    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os.write(writer, use())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        drawn = pipe.read()
    os.waitpid(child, 0)
    assert drawn == use()


def test_a_prefetched_transform_that_uses_its_buffer_is_refused():
    def lower(batch):
        buffer.update_priority(batch["index"], 0.5)
        return batch

    sampler = PrioritizedSampler(5, 1, 1)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(5), sampler=sampler, batch_size=2, prefetch=2, transform=lower
    )
    buffer.extend(steps(range(3)))
    with pytest.raises(RuntimeError, match="cannot use their own buffer"):
        buffer.sample()
    buffer.extend(steps(range(3)))


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.parametrize(
    "write", [lambda buffer: buffer.extend, lambda buffer: lambda new: buffer.__setitem__([3, 4, 0], new)]
)
def test_ctrl_c_between_two_columns_leaves_whole_items(write, presses):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(5))
    buffer.extend(steps(range(8)))
    left = [presses]

    class Interrupted(dict):
        def __getitem__(self, key):
            if key == ("next", "pixels") and left[0]:
                left[0] -= 1
                raise KeyboardInterrupt
            return super().__getitem__(key)

    buffer.storage._columns = Interrupted(buffer.storage._columns)
    with pytest.raises(KeyboardInterrupt):
        write(buffer)(steps([20, 21, 22]))
    assert numbers_in(buffer[:]) == [22, 6, 7, 20, 21]


def test_two_dumps_into_one_folder_take_turns(tmp_path):
    def dump(number):
        buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(5))
        buffer.extend(steps([number] * 5))
        for _ in range(5):
            buffer.dumps(tmp_path)

    with ThreadPoolExecutor(2) as pool:  # the lock is the system's, so it parts processes in the same way
        list(pool.map(dump, [1, 2]))
    loaded = TensorDictReplayBuffer(storage=LazyTensorStorage(5))
    loaded.loads(tmp_path)
    assert torch.tensor(numbers_in(loaded[:])).unique().tolist() in ([1], [2])
