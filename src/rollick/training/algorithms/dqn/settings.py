from dataclasses import dataclass

from rollick.training import OffPolicySettings, inherited, setting


@dataclass(frozen=True, kw_only=True)
class DQNSettings(OffPolicySettings):
    """Deep Q-learning, for discrete actions."""

    steps_per_batch: int = inherited(OffPolicySettings, "steps_per_batch", 16)
    updates_per_frame: float = inherited(OffPolicySettings, "updates_per_frame", 0.25)
    batch_size: int = inherited(OffPolicySettings, "batch_size", 128)
    max_grad_norm: float = inherited(OffPolicySettings, "max_grad_norm", 10.0)
    loss_function: str = setting(
        "smooth_l1",
        "The loss on the TD error. smooth_l1 (Huber's) is steadier, but only l2 gives rare large rewards full weight.",
        choices=("smooth_l1", "l2"),
    )
    double_dqn: bool = setting(
        True, "Double Q-learning: the live network chooses the next action, and the target network values it."
    )
    target_interval: int = setting(250, "Gradient steps between copies to the target network.", at_least=1)
    final_epsilon: float = setting(
        0.05, "The share of random actions once exploration_frames have passed.", at_least=0, at_most=1
    )
    exploration_frames: int = setting(
        20_000, "Frames over which the share of random actions falls from 1 to final_epsilon.", at_least=1
    )
    dueling: bool = setting(
        False, "Learn the state's value and each action's advantage in separate networks."
    )
    distributional: bool = setting(False, "Learn each action's distribution of returns, as C51 does.")
    atoms: int = setting(
        51, "With distributional, how many returns each distribution has.", at_least=2, at_most=4096
    )
    min_return: float = setting(
        0.0, "With distributional, the lowest discounted return, in the env's own rewards."
    )
    max_return: float = setting(
        0.0, "With distributional, the highest discounted return, in the env's own rewards."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distributional and self.min_return >= self.max_return:
            raise ValueError(
                "distributional needs the range of the discounted returns, and cannot tell apart any beyond it. Give a "
                "--min-return below the --max-return. A reward of 1 on every step sums to 1 / (1 - gamma)."
            )

    def without_effect(self) -> dict[str, str]:
        if self.distributional:
            idle = dict.fromkeys(
                ("loss_function", "double_dqn"), "distributional has a loss and a target of its own"
            )
        else:
            idle = dict.fromkeys(("atoms", "min_return", "max_return"), "it needs --distributional")
        return super().without_effect() | idle
