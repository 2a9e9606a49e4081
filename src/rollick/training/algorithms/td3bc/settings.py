from dataclasses import dataclass

from rollick.training import OfflineSettings, SoftTargetSettings, inherited, setting
from rollick.training.algorithms import TD3Settings


@dataclass(frozen=True, kw_only=True)
class TD3BCSettings(OfflineSettings, SoftTargetSettings):
    """TD3 that also imitates, from a dataset of continuous actions."""

    value_weight: float = setting(
        2.5, "The weight of the critic's value in the actor's loss, beside imitation.", above=0
    )
    policy_delay: int = inherited(TD3Settings, "policy_delay", 2)
    target_noise: float = inherited(TD3Settings, "target_noise", 0.2)
    target_noise_clip: float = inherited(TD3Settings, "target_noise_clip", 0.5)

    def without_effect(self) -> dict[str, str]:
        return super().without_effect() | TD3Settings.idle_noise(self.target_noise, self.target_noise_clip)
