from dataclasses import dataclass

from rollick.training import OfflineSettings, SoftTargetSettings, setting


@dataclass(frozen=True, kw_only=True)
class CQLSettings(OfflineSettings, SoftTargetSettings):
    """Conservative Q-learning, from a dataset of continuous or discrete actions."""

    conservative_weight: float = setting(1.0, "The weight of the penalty on unseen actions.", at_least=0)
    sampled_actions: int = setting(
        10,
        "For continuous actions, how many the penalty draws from each of its three distributions.",
        at_least=1,
        at_most=10_000,
    )
