"""A buffer with ``shared=True``, used from other processes."""

import copy
import gc
import multiprocessing
import os
import pickle
import signal
import sys
from multiprocessing.connection import Client
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from rollick.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from tests.data.replay_buffers.steps import numbers_in, steps


def make(shared=True):
    storage, sampler = LazyTensorStorage(99), SamplerWithoutReplacement()
    return TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=4, shared=shared)


def sent(buffer):
    """Return the buffer as it arrives through a queue, or as an argument of a spawned process."""
    return pickle.loads(ForkingPickler.dumps(buffer))


def write(buffer, first):
    for number in range(first, first + 10, 2):
        buffer.extend(steps([number, number + 1]))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_processes_write_to_the_one_buffer():
    buffer = make()
    writers = [multiprocessing.get_context("fork").Process(target=write, args=(buffer, n)) for n in (0, 10)]
    for writer in writers:
        writer.start()
    write(buffer, 20)
    for writer in writers:
        writer.join(60)
    assert sorted(numbers_in(buffer[:])) == list(range(30))


def test_a_buffer_that_was_sent_is_the_same_one_while_that_lives():
    buffer = make()
    remote = sent(sent(buffer))
    write(remote, 0)
    remote[0] = steps(10)
    assert (len(buffer), len(remote), remote.write_count, remote[0]["number"]) == (10, 10, 10, 10)
    assert sorted(numbers_in(torch.cat([buffer.sample(), *remote]))) == list(range(1, 11))
    with pytest.raises(IndexError, match="out of range"):
        remote[50]
    del buffer
    gc.collect()
    with pytest.raises(RuntimeError, match="has gone"):
        len(remote)


def test_other_copies_are_buffers_of_their_own():
    shared, private = make(), make(shared=False)
    for twin in (copy.deepcopy(shared), pickle.loads(pickle.dumps(shared)), sent(private)):
        write(twin, 0)
    assert len(shared) == len(private) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux who calls")
def test_only_this_users_processes_with_the_key_get_in(monkeypatch):
    buffer = make()
    address = sent(buffer)._address
    assert address.startswith(b"\0")  # no file
    with pytest.raises(multiprocessing.AuthenticationError):
        Client(address, authkey=b"another program's")
    with Client(address):  # a caller that says nothing
        assert len(sent(buffer)) == 0
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(RuntimeError, match="has gone"):
        len(sent(buffer))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_hears_that_the_holder_was_killed():
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def ask(buffer):
        signal.alarm(20)
        theirs.recv()
        with pytest.raises(RuntimeError, match="has gone"):
            len(buffer)
        theirs.send("told")

    def hold():
        context.Process(target=ask, args=(make(),)).start()
        os.kill(os.getpid(), signal.SIGKILL)

    holder = context.Process(target=hold)
    holder.start()
    holder.join()
    ours.send("ask now")
    assert ours.poll(20) and ours.recv() == "told"
