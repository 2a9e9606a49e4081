import random

import numpy as np
import pytest
import torch

from rollick._core.saving.generators import generator_states, own_generators, restore_generators
from rollick._core.saving.states import load_state, save_state
from tests import simulated_device


def draws(device="cpu"):
    return [random.gauss(), np.random.randn(), torch.rand(()).item(), torch.rand((), device=device).item()]


def save_restore_and_borrow(folder, device):
    draws(device)
    save_state(f"{folder}/state", generator_states())
    expected = draws(device)
    restore_generators(load_state(f"{folder}/state"))
    with own_generators(1):
        inside = draws(device)
    assert draws(device) == expected
    with own_generators(1):
        assert draws(device) == inside


def test_every_generator_is_saved_and_a_block_with_its_own_changes_none(tmp_path):
    save_restore_and_borrow(tmp_path, "cpu")


def test_so_is_an_accelerators(tmp_path):
    simulated_device.run(save_restore_and_borrow, str(tmp_path), "sim")


@pytest.mark.cuda
def test_so_is_cudas(tmp_path):
    save_restore_and_borrow(tmp_path, "cuda")


@pytest.mark.parametrize("starts_in_the_block", [False, True])
def test_a_seed_that_waits_for_cuda_to_start_is_kept(starts_in_the_block, monkeypatch):
    if torch.cuda.is_initialized():
        pytest.skip("CUDA has started")
    device_generator = torch.Generator()
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda.random, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "default_generators", (device_generator,))

    def start():  # as torch.cuda._lazy_init does
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        for set_seed, _ in filter(None, torch.cuda._lazy_seed_tracker.get_calls()):
            set_seed()

    torch.manual_seed(7)
    with own_generators(0):
        if starts_in_the_block:
            start()
            assert device_generator.initial_seed() != 7
    if not starts_in_the_block:
        start()
    assert device_generator.initial_seed() == 7
