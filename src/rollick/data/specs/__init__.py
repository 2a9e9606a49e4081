"""Specs: the shape, dtype and domain of each value that an env takes or gives."""

from rollick.data.specs.base import TensorSpec
from rollick.data.specs.composite import Composite
from rollick.data.specs.discrete import (
    Binary,
    Categorical,
    CategoricalBox,
    MultiCategorical,
    MultiOneHot,
    OneHot,
)
from rollick.data.specs.non_tensor import NonTensor
from rollick.data.specs.numeric import (
    Bounded,
    ContinuousBox,
    Unbounded,
    UnboundedContinuous,
    UnboundedDiscrete,
)

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "CategoricalBox",
    "Composite",
    "ContinuousBox",
    "MultiCategorical",
    "MultiOneHot",
    "NonTensor",
    "OneHot",
    "TensorSpec",
    "Unbounded",
    "UnboundedContinuous",
    "UnboundedDiscrete",
]
