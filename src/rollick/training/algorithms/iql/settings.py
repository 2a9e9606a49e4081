from dataclasses import dataclass

from rollick.training import OfflineSettings, SoftTargetSettings, setting


@dataclass(frozen=True, kw_only=True)
class IQLSettings(OfflineSettings, SoftTargetSettings):
    """Implicit Q-learning, from a dataset of continuous or discrete actions."""

    expectile: float = setting(0.7, "The expectile of Q that the state value learns.", above=0, at_most=1)
    inverse_temperature: float = setting(3.0, "How sharply the actor favours high advantages.", at_least=0)
