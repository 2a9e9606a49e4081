"""Return estimators: modules over TensorDicts here, and functions of tensors in ``functional``."""

from rollick.objectives.value import functional
from rollick.objectives.value.estimators import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator
from rollick.objectives.value.vtrace import VTrace

__all__ = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace", "functional"]
