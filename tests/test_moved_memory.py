"""Sending a tensor to another process moves it to shared memory and frees its allocation. No fast path reads that."""

import copy
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rollick
from rollick.objectives import FlatAdam
from tests.training.short_runs import short


def overwrite_freed_memory():
    """Return NaN tensors that take over recently freed allocations."""
    return [torch.full((size,), torch.nan) for size in (1, 2, 3, 8, 24, 32, 64) for _ in range(50)]


MOVES = {
    "share_memory": lambda network: network.share_memory(),
    "pickle": ForkingPickler.dumps,
    "assign_data": lambda network: setattr(network[0].weight, "data", network[0].weight.data.clone()),
}


@pytest.mark.parametrize("move", MOVES)
def test_on_arrays_reads_moved_weights(move):
    network, observation = nn.Sequential(nn.Linear(3, 8), nn.Tanh()), np.ones(3, np.float32)
    act = rollick.capture(network).on_arrays(observation)
    act(observation)
    MOVES[move](network)
    with torch.no_grad():
        network[0].weight.add_(0.1)
        assert_close(act(observation)[0], network(torch.from_numpy(observation)).numpy())


def test_loaded_policy_acts_the_same_after_it_is_sent_to_a_process(tmp_path):
    policy = rollick.load(short("sac", tmp_path, total_frames=96))
    observation = np.float32([1, 0, 0.5])
    expected = policy(observation)
    ForkingPickler.dumps(policy)  # as Pool.map does
    _allocations = overwrite_freed_memory()
    np.testing.assert_array_equal(policy(observation), expected)


def test_training_is_unchanged_if_its_weights_move(tmp_path, monkeypatch):
    parameters, allocations, add_param_group = [], [], FlatAdam.add_param_group

    def record_parameters(optimizer, group):
        add_param_group(optimizer, group)
        parameters.extend(group["params"])

    def move_parameters(status):
        if status.frames >= 320:
            for parameter in parameters:
                parameter.share_memory_()
            allocations.append(overwrite_freed_memory())

    expected = short("ppo", tmp_path / "expected")
    monkeypatch.setattr(FlatAdam, "add_param_group", record_parameters)
    actual = short("ppo", tmp_path / "actual", on_progress=move_parameters)
    assert parameters and allocations
    assert (actual.path / "policy.safetensors").read_bytes() == (
        expected.path / "policy.safetensors"
    ).read_bytes()


def test_flat_adam_steps_after_it_is_sent_to_a_process():
    networks = [nn.Linear(3, 8)]
    networks.append(copy.deepcopy(networks[0]))
    optimizers = [FlatAdam(networks[0].parameters()), torch.optim.Adam(networks[1].parameters())]
    for _ in range(3):
        inputs = torch.randn(5, 3)
        for network, optimizer in zip(networks, optimizers, strict=True):
            optimizer.zero_grad()
            network(inputs).square().sum().backward()
            optimizer.step()
        ForkingPickler.dumps(optimizers[0])
    assert_close(networks[0].state_dict(), networks[1].state_dict())
