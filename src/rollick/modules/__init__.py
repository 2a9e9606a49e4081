"""Networks, distributions, actors and exploration."""

from rollick._core.compat.torchrl_names import with_torchrl_paths
from rollick.modules.actors import (
    Actor,
    ActorCriticOperator,
    ActorCriticWrapper,
    ActorValueOperator,
    ProbabilisticActor,
    SafeModule,
    SafeProbabilisticModule,
    TanhModule,
    ValueOperator,
)
from rollick.modules.batch_renorm import BatchRenorm1d
from rollick.modules.distributional import DistributionalQValueActor, DistributionalQValueModule
from rollick.modules.distributions import (
    Delta,
    IndependentNormal,
    MaskedCategorical,
    MaskedOneHotCategorical,
    NormalParamExtractor,
    OneHotCategorical,
    TanhDelta,
    TanhNormal,
    TruncatedNormal,
)
from rollick.modules.dueling import DuelingCnnDQNet, DuelingMlpDQNet
from rollick.modules.exploration import (
    AdditiveGaussianModule,
    EGreedyModule,
    OrnsteinUhlenbeckProcessModule,
    RandomPolicy,
)
from rollick.modules.mixers import QMixer, VDNMixer
from rollick.modules.multi_agent import MultiAgentConvNet, MultiAgentMLP
from rollick.modules.networks import MLP, ConvNet
from rollick.modules.noisy import NoisyLazyLinear, NoisyLinear, reset_noise
from rollick.modules.q_values import QValueActor, QValueModule
from rollick.modules.recurrent import (
    GRUModule,
    LSTMModule,
    get_primers_from_module,
    recurrent_mode,
    set_recurrent_mode,
)
from rollick.modules.sequences import SafeProbabilisticTensorDictSequential, SafeSequential

__all__ = [
    "MLP",
    "Actor",
    "ActorCriticOperator",
    "ActorCriticWrapper",
    "ActorValueOperator",
    "AdditiveGaussianModule",
    "BatchRenorm1d",
    "ConvNet",
    "Delta",
    "DistributionalQValueActor",
    "DistributionalQValueModule",
    "DuelingCnnDQNet",
    "DuelingMlpDQNet",
    "EGreedyModule",
    "GRUModule",
    "IndependentNormal",
    "LSTMModule",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "MultiAgentConvNet",
    "MultiAgentMLP",
    "NoisyLazyLinear",
    "NoisyLinear",
    "NormalParamExtractor",
    "OneHotCategorical",
    "OrnsteinUhlenbeckProcessModule",
    "ProbabilisticActor",
    "QMixer",
    "QValueActor",
    "QValueModule",
    "RandomPolicy",
    "SafeModule",
    "SafeProbabilisticModule",
    "SafeProbabilisticTensorDictSequential",
    "SafeSequential",
    "TanhDelta",
    "TanhModule",
    "TanhNormal",
    "TruncatedNormal",
    "VDNMixer",
    "ValueOperator",
    "get_primers_from_module",
    "recurrent_mode",
    "reset_noise",
    "set_recurrent_mode",
]

__getattr__ = with_torchrl_paths(__name__)
