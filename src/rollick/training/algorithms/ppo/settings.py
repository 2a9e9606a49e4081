from dataclasses import dataclass

from rollick.training import inherited, setting
from rollick.training.algorithms import A2CSettings


@dataclass(frozen=True, kw_only=True)
class PPOSettings(A2CSettings):
    """Proximal policy optimisation: a sound first choice for any action space."""

    steps_per_batch: int = inherited(A2CSettings, "steps_per_batch", 256)
    batch_size: int = inherited(A2CSettings, "batch_size", 256)
    epochs: int = inherited(A2CSettings, "epochs", 10)
    clip_epsilon: float = setting(0.2, "How far the probability ratio may stray from 1.", above=0, at_most=1)
    schedule_clip: bool = setting(False, "Let clip_epsilon fall along with the learning rate.")
    normalize_advantage: bool = setting(True, "Standardise the advantages of each minibatch.")

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        if self.schedule == "constant":
            idle["schedule_clip"] = "the schedule is constant"
        if self.epochs == 1 and not 0 < self.batch_size < self.frames_per_batch:
            reason = "with one gradient step for each batch, the ratio is always 1"
            idle |= {"clip_epsilon": reason, "schedule_clip": reason}
        return idle
