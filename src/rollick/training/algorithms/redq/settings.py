from dataclasses import dataclass

from rollick.training import SoftActorSettings, SoftTargetSettings, inherited, setting
from rollick.training.algorithms import TD3Settings


@dataclass(frozen=True, kw_only=True)
class REDQSettings(SoftActorSettings, SoftTargetSettings):
    """Randomised ensembled double Q-learning: SAC with more critics and updates, for continuous actions."""

    critics: int = inherited(SoftActorSettings, "critics", 10)
    updates_per_frame: float = inherited(SoftActorSettings, "updates_per_frame", 5.0)
    policy_delay: int = inherited(TD3Settings, "policy_delay", 5)
    target_critics: int = setting(2, "How many critics are drawn at random for each target.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_critics > self.critics:
            raise ValueError(
                f"target_critics is {self.target_critics}, more than the {self.critics} critics."
            )
