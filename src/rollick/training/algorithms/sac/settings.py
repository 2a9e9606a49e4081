from dataclasses import dataclass

from rollick.training import SoftActorSettings, SoftTargetSettings, setting


@dataclass(frozen=True, kw_only=True)
class SACSettings(SoftActorSettings, SoftTargetSettings):
    """Soft actor-critic, for continuous or discrete actions."""

    entropy_share: float = setting(
        0.3, "For discrete actions, the entropy to aim for, as a share of random play's.", above=0, at_most=1
    )

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        if not self.learn_alpha:
            idle["entropy_share"] = "the temperature is fixed"
        return idle
