from dataclasses import dataclass

from rollick.training import SoftActorSettings, SoftTargetSettings, setting


@dataclass(frozen=True, kw_only=True)
class TQCSettings(SoftActorSettings, SoftTargetSettings):
    """Truncated quantile critics: SAC with a finer check on overestimation, for continuous actions."""

    quantiles: int = setting(25, "Quantiles of the return that each critic gives.", at_least=1, at_most=1024)
    dropped_quantiles: int = setting(
        2, "How many of the highest quantiles the target drops, for each critic.", at_least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_quantiles >= self.quantiles:
            raise ValueError(
                f"dropped_quantiles is {self.dropped_quantiles}, which leaves none of the {self.quantiles} quantiles."
            )
