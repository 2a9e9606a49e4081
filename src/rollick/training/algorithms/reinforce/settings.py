from dataclasses import dataclass

from rollick.training import OnPolicySettings, inherited


@dataclass(frozen=True, kw_only=True)
class ReinforceSettings(OnPolicySettings):
    """REINFORCE: the plain policy gradient, with a learned baseline."""

    gae_lambda: float = inherited(OnPolicySettings, "gae_lambda", 1.0)
