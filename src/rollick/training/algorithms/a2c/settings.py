from dataclasses import dataclass

from rollick.training import OnPolicySettings, inherited, setting


@dataclass(frozen=True, kw_only=True)
class A2CSettings(OnPolicySettings):
    """Advantage actor-critic: one gradient step for each short batch."""

    steps_per_batch: int = inherited(OnPolicySettings, "steps_per_batch", 8)
    entropy_coeff: float = setting(0.0, "The weight of the entropy bonus.", at_least=0)
    critic_coeff: float = setting(0.5, "The weight of the critic's squared error.", at_least=0)
