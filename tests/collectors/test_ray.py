"""Runs the tests that start Ray, which are in on_ray.py, in a network namespace that has only loopback."""

import sys
from pathlib import Path

import pytest
import torch

from benchmarks import loopback
from rollick.collectors.distributed import on_cpu
from tests import simulated_device
from tests.unavailable_libraries import require_library


def place_on_the_cpu():
    policy = torch.nn.Linear(1, 1).to("sim")
    with pytest.warns(UserWarning, match="collect on the CPU, and not on sim"):
        options = on_cpu({"policy": policy, "device": None, "policy_device": "sim", "env_device": None})
    assert (options["device"], options["policy_device"]) == (None, "cpu")
    assert options["policy"].weight.is_cpu and policy.weight.device.type == "sim"


def test_a_worker_with_no_gpu_is_sent_nothing_that_needs_one():
    simulated_device.run(place_on_the_cpu)


def test_collection_on_ray():
    require_library("ray")
    if loopback.namespace_command() is None:
        pytest.skip(loopback.WHY_NOT)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("on_ray.py"),
    ]
    result = loopback.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
