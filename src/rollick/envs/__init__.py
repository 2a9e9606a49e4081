"""Environments, batches of them, and transforms."""

from rollick._core.compat.torchrl_names import with_torchrl_paths
from rollick._core.errors import SpecError
from rollick.envs import native, transforms
from rollick.envs.base import EnvBase
from rollick.envs.batched.creator import EnvCreator
from rollick.envs.batched.parallel import ParallelEnv
from rollick.envs.batched.serial import SerialEnv
from rollick.envs.compiled import CompiledEnv
from rollick.envs.libs._groups import MarlGroupMapType, check_marl_grouping
from rollick.envs.libs._infos import BaseInfoDictReader, default_info_dict_reader
from rollick.envs.libs._to_gymnasium import to_gymnasium
from rollick.envs.libs.dm_control import DMControlEnv
from rollick.envs.libs.envpool import MultiThreadedEnv
from rollick.envs.libs.gym import GymEnv, GymWrapper, gym_backend, set_gym_backend
from rollick.envs.libs.pettingzoo import PettingZooEnv, PettingZooWrapper
from rollick.envs.libs.vmas import VmasEnv, VmasWrapper
from rollick.envs.transforms import *  # noqa: F403
from rollick.envs.utils import (
    ExplorationType,
    check_env_specs,
    exploration_type,
    make_composite_from_td,
    set_exploration_type,
    step_mdp,
)

__all__ = [
    "BaseInfoDictReader",
    "CompiledEnv",
    "DMControlEnv",
    "EnvBase",
    "EnvCreator",
    "ExplorationType",
    "GymEnv",
    "GymWrapper",
    "MarlGroupMapType",
    "MultiThreadedEnv",
    "ParallelEnv",
    "PettingZooEnv",
    "PettingZooWrapper",
    "SerialEnv",
    "SpecError",
    "VmasEnv",
    "VmasWrapper",
    "check_env_specs",
    "check_marl_grouping",
    "default_info_dict_reader",
    "exploration_type",
    "gym_backend",
    "make_composite_from_td",
    "native",
    "set_exploration_type",
    "set_gym_backend",
    "step_mdp",
    "to_gymnasium",
]
__all__ += transforms.__all__

__getattr__ = with_torchrl_paths(__name__)
