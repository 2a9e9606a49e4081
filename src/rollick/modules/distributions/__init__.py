"""Action distributions. Torch's own work wherever these do."""

from tensordict.nn import NormalParamExtractor
from tensordict.nn.distributions import Delta

from rollick.modules.distributions.continuous import IndependentNormal, TanhDelta, TanhNormal
from rollick.modules.distributions.discrete import (
    MaskedCategorical,
    MaskedOneHotCategorical,
    OneHotCategorical,
)
from rollick.modules.distributions.truncated import TruncatedNormal

__all__ = [
    "Delta",
    "IndependentNormal",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "NormalParamExtractor",
    "OneHotCategorical",
    "TanhDelta",
    "TanhNormal",
    "TruncatedNormal",
]
