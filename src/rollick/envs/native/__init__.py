"""Gymnasium's classic control envs, compiled. Each takes ``num_envs``, and discrete actions as indices."""

import math
from typing import Any

import numpy as np

from rollick.data.specs import Bounded, Categorical
from rollick.data.specs.base import Device
from rollick.envs.compiled import CompiledEnv
from rollick.envs.native import _dynamics as dynamics

__all__ = ["Acrobot", "CartPole", "MountainCar", "MountainCarContinuous", "Pendulum"]


def _within(*limits: float) -> Bounded:
    return Bounded(-np.array(limits), np.array(limits))


class _Classic(CompiledEnv):
    _definition: dict[str, Any]

    def __init__(self, num_envs: int | None = None, *, device: Device = None) -> None:
        super().__init__(num_envs=num_envs, device=device, **self._definition)


class CartPole(_Classic):
    """Gymnasium's ``CartPole-v1``, compiled: keep a pole upright by pushing its cart left (0) or right (1).

    Barto, Sutton and Anderson (1983), "Neuronlike Adaptive Elements That Can Solve Difficult Learning Control
    Problems".

    Args:
        num_envs: The batch's size, or None for one env with no batch dimension.
        device: Where the env's tensors go. The simulation runs on the CPU.
    """

    _definition = {
        "reset": dynamics.reset_cart_pole,
        "step": dynamics.step_cart_pole,
        "state_size": 4,
        "observation_spec": _within(2 * dynamics.TRACK_END, math.inf, 2 * dynamics.FALLEN_ANGLE, math.inf),
        "action_spec": Categorical(2),
        "max_steps": 500,
    }


class Pendulum(_Classic):
    """Gymnasium's ``Pendulum-v1``, compiled: swing a pendulum up and hold it there, with a torque from -2 to 2.

    Args:
        num_envs: The batch's size, or None for one env with no batch dimension.
        device: Where the env's tensors go. The simulation runs on the CPU.
    """

    _definition = {
        "reset": dynamics.reset_pendulum,
        "step": dynamics.step_pendulum,
        "observe": dynamics.observe_pendulum,
        "state_size": 2,
        "observation_spec": _within(1, 1, 8),
        "action_spec": _within(2),
        "max_steps": 200,
    }


class Acrobot(_Classic):
    """Gymnasium's ``Acrobot-v1``, compiled: swing a chain of two links up, by choosing among three torques.

    Args:
        num_envs: The batch's size, or None for one env with no batch dimension.
        device: Where the env's tensors go. The simulation runs on the CPU.
    """

    _definition = {
        "reset": dynamics.reset_acrobot,
        "step": dynamics.step_acrobot,
        "observe": dynamics.observe_acrobot,
        "state_size": 4,
        "observation_spec": _within(1, 1, 1, 1, *dynamics.ACROBOT_SPEEDS),
        "action_spec": Categorical(3),
        "max_steps": 500,
    }


class MountainCar(_Classic):
    """Gymnasium's ``MountainCar-v0``, compiled: rock a car up a hill by pushing left (0), not at all (1) or right (2).

    Moore (1990), "Efficient Memory-based Learning for Robot Control".

    Args:
        num_envs: The batch's size, or None for one env with no batch dimension.
        device: Where the env's tensors go. The simulation runs on the CPU.
    """

    _definition = {
        "reset": dynamics.reset_mountain_car,
        "step": dynamics.step_mountain_car,
        "state_size": 2,
        "observation_spec": Bounded([-1.2, -0.07], [0.6, 0.07]),
        "action_spec": Categorical(3),
        "max_steps": 200,
    }


class MountainCarContinuous(_Classic):
    """Gymnasium's ``MountainCarContinuous-v0``, compiled: rock a car up a hill, with a force from -1 to 1.

    Args:
        num_envs: The batch's size, or None for one env with no batch dimension.
        device: Where the env's tensors go. The simulation runs on the CPU.
    """

    _definition = {
        **MountainCar._definition,
        "step": dynamics.step_mountain_car_continuous,
        "action_spec": _within(1),
        "max_steps": 999,
    }
