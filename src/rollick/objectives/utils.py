"""Distances, target updates and the names of the value estimators."""

from rollick.objectives.functional import distance_loss
from rollick.objectives.optimizers import group_optimizers
from rollick.objectives.targets import HardUpdate, SoftUpdate, TargetNetUpdater
from rollick.objectives.value.estimators import ValueEstimators

__all__ = [
    "HardUpdate",
    "SoftUpdate",
    "TargetNetUpdater",
    "ValueEstimators",
    "distance_loss",
    "group_optimizers",
]
