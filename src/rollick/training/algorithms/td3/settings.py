from dataclasses import dataclass

from rollick.training import setting
from rollick.training.algorithms import DDPGSettings


@dataclass(frozen=True, kw_only=True)
class TD3Settings(DDPGSettings):
    """Twin delayed DDPG, for continuous actions."""

    policy_delay: int = setting(2, "Critic updates for each update of the actor.", at_least=1)
    target_noise: float = setting(0.2, "The deviation of the noise on target actions.", at_least=0)
    target_noise_clip: float = setting(0.5, "The largest noise on target actions.", at_least=0)

    def without_effect(self) -> dict[str, str]:
        return super().without_effect() | self.idle_noise(self.target_noise, self.target_noise_clip)

    @staticmethod
    def idle_noise(deviation: float, clip: float) -> dict[str, str]:
        """Return the setting of the target's noise that has no effect because the other is 0, with that reason.

        Args:
            deviation: The value of ``target_noise``.
            clip: The value of ``target_noise_clip``.
        """
        if not deviation:
            return {"target_noise_clip": "target_noise is 0"}
        return {} if clip else {"target_noise": "target_noise_clip is 0"}
