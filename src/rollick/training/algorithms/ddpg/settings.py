from dataclasses import dataclass

from rollick.training import OffPolicySettings, SoftTargetSettings, setting


@dataclass(frozen=True, kw_only=True)
class DDPGSettings(OffPolicySettings, SoftTargetSettings):
    """Deep deterministic policy gradient, for continuous actions."""

    exploration_noise: float = setting(
        0.1, "The deviation of the action noise, where 1 is half the actions' range.", at_least=0
    )
