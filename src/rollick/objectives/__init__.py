"""Losses, target updates and return estimators."""

from rollick._core.compat.torchrl_names import with_torchrl_paths
from rollick.objectives._pickles import alias_moved_modules
from rollick.objectives.adam import FlatAdam
from rollick.objectives.bc import BCLoss
from rollick.objectives.loss import LossModule
from rollick.objectives.off_policy.cql import CQLLoss
from rollick.objectives.off_policy.crossq import CrossQLoss
from rollick.objectives.off_policy.ddpg import DDPGLoss
from rollick.objectives.off_policy.discrete_cql import DiscreteCQLLoss
from rollick.objectives.off_policy.discrete_sac import DiscreteSACLoss
from rollick.objectives.off_policy.distributional_dqn import DistributionalDQNLoss
from rollick.objectives.off_policy.dqn import DQNLoss
from rollick.objectives.off_policy.iql import DiscreteIQLLoss, IQLLoss
from rollick.objectives.off_policy.qmix import QMixerLoss
from rollick.objectives.off_policy.redq import REDQLoss
from rollick.objectives.off_policy.sac import SACLoss
from rollick.objectives.off_policy.td3 import TD3BCLoss, TD3Loss
from rollick.objectives.off_policy.tqc import TQCLoss
from rollick.objectives.on_policy.a2c import A2CLoss, ReinforceLoss
from rollick.objectives.on_policy.kl_penalty import KLPENPPOLoss
from rollick.objectives.on_policy.ppo import ClipPPOLoss, PPOLoss
from rollick.objectives.utils import (
    HardUpdate,
    SoftUpdate,
    TargetNetUpdater,
    ValueEstimators,
    group_optimizers,
)

__all__ = [
    "A2CLoss",
    "BCLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "DistributionalDQNLoss",
    "FlatAdam",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "QMixerLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TargetNetUpdater",
    "ValueEstimators",
    "group_optimizers",
]

__getattr__ = with_torchrl_paths(__name__)
alias_moved_modules()
