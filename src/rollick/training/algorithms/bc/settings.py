from dataclasses import dataclass

from rollick.training import OfflineSettings, inherited


@dataclass(frozen=True, kw_only=True)
class BCSettings(OfflineSettings):
    """Behavioural cloning: imitates a dataset's actions, of any kind."""

    total_frames: int = inherited(OfflineSettings, "total_frames", 20_000)
    learning_rate: float = inherited(OfflineSettings, "learning_rate", 1e-3)
    schedule: str = inherited(OfflineSettings, "schedule", "linear")

    def without_effect(self) -> dict[str, str]:
        return super().without_effect() | dict.fromkeys(
            ("gamma", "reward_scale", "reward_clip"), "bc reads no rewards"
        )
