from dataclasses import dataclass

from rollick.training import SoftActorSettings, inherited, setting
from rollick.training.algorithms import TD3Settings


@dataclass(frozen=True, kw_only=True)
class CrossQSettings(SoftActorSettings):
    """CrossQ: SAC with batch normalisation in place of target networks, for continuous actions."""

    learning_rate: float = inherited(SoftActorSettings, "learning_rate", 1e-3)
    policy_delay: int = inherited(TD3Settings, "policy_delay", 3)
    critic_width: int = setting(
        2, "How many times as wide as hidden_sizes the critics are.", at_least=1, at_most=64
    )
