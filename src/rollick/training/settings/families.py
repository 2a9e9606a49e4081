"""The settings of each way to train: on fresh batches, from a replay buffer, and from a dataset."""

from dataclasses import dataclass

from rollick.training.settings.common import Settings
from rollick.training.settings.fields import inherited, setting

MOST_FRAMES_IN_A_BATCH = 2**26


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(Settings):
    """Collection, for the algorithms that act in the env."""

    steps_per_batch: int = setting(1, "Steps that each env takes between rounds of learning.", at_least=1)
    asynchronous: bool = setting(False, "Let workers collect while the learner learns (off-policy only).")
    max_restarts: int = setting(
        0, "How often a lost worker is replaced before the run fails.", at_least=0, may_change=True
    )
    timeout: float = setting(
        0.0,
        "Seconds after which a silent worker counts as stuck; 0 waits for ever.",
        at_least=0,
        may_change=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.asynchronous and self.collector == "local":
            raise ValueError("asynchronous needs workers. Add --collector processes or --collector ray.")
        if self.frames_per_batch > MOST_FRAMES_IN_A_BATCH:
            raise ValueError(
                f"num_envs times steps_per_batch is {self.frames_per_batch:,} frames in one batch, and the "
                f"limit is {MOST_FRAMES_IN_A_BATCH:,}. Lower one of them."
            )

    @property
    def frames_per_batch(self) -> int:
        """The frames that all envs together give between two rounds of learning."""
        return self.num_envs * self.steps_per_batch

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        if self.collector == "local" and not self.processes:
            idle |= dict.fromkeys(("max_restarts", "timeout"), "it needs --processes or another --collector")
        if self.total_frames <= self.frames_per_batch:
            idle["schedule"] = "the run is a single batch"
        return idle


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(OnlineSettings):
    """The settings of an algorithm that trains in an `OnPolicyLoop`. Extend it to add your algorithm's own."""

    num_envs: int = inherited(Settings, "num_envs", 8)
    steps_per_batch: int = inherited(OnlineSettings, "steps_per_batch", 256)
    hidden_sizes: tuple[int, ...] = inherited(Settings, "hidden_sizes", (64, 64))
    activation: str = inherited(Settings, "activation", "tanh")
    adam_epsilon: float = inherited(Settings, "adam_epsilon", 1e-5)
    max_grad_norm: float = inherited(Settings, "max_grad_norm", 0.5)
    batch_size: int = setting(0, "Frames in each gradient step; 0 takes the whole batch.", at_least=0)
    epochs: int = setting(1, "Passes over each batch.", at_least=1, at_most=10_000)
    gae_lambda: float = setting(
        0.95, "GAE's lambda: 0 trusts the critic, 1 the rewards.", at_least=0, at_most=1
    )
    normalize_rewards: bool = setting(False, "Divide rewards by the running deviation of the return.")
    initial_std: float = setting(
        1.0, "The deviation of continuous actions at the start, where 1 is half their range.", above=0
    )
    recurrent_size: int = setting(
        0, "The size of a GRU before the actor and critic; 0 for none.", at_least=0, at_most=16_384
    )
    share_weights: bool = setting(
        True, "In a team, all agents use one network, which is told which agent it is."
    )
    central_critic: bool = setting(True, "In a team, the critic sees what all the agents see.")

    def __post_init__(self) -> None:
        if self.asynchronous:
            raise ValueError(
                f"{self.algorithm} is on-policy, and asynchronous workers would give it data from "
                "stale weights. Drop asynchronous, or use an off-policy algorithm such as dqn or sac."
            )
        super().__post_init__()

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        if self.batch_size > self.frames_per_batch:
            idle["batch_size"] = f"a whole batch has only {self.frames_per_batch:,} frames"
        if self.steps_per_batch == 1:
            idle["gae_lambda"] = "steps_per_batch is 1"
        if self.normalize_rewards and not self.reward_clip:
            idle["reward_scale"] = "normalize_rewards undoes it"
        return idle


@dataclass(frozen=True, kw_only=True)
class OffPolicySettings(OnlineSettings):
    """The settings of an algorithm that trains in an `OffPolicyLoop`. Extend it to add your algorithm's own."""

    buffer_size: int = setting(1_000_000, "Frames that the replay buffer holds.", at_least=1, at_most=10**10)
    buffer_storage: str = setting(
        "memory",
        "Where the replay buffer lies: in memory, mapped from a temporary file, or on the networks' device.",
        choices=("memory", "memmap", "device"),
        may_change=True,
    )
    warmup_frames: int = setting(1000, "Frames of random actions before learning starts.", at_least=0)
    updates_per_frame: float = setting(1.0, "Gradient steps for each frame collected.", above=0)
    n_steps: int = setting(
        1, "Steps whose rewards are summed in a target, before the critic values the rest.", at_least=1
    )
    prioritized: bool = setting(False, "Replay frames in proportion to their TD error.")
    priority_alpha: float = setting(0.6, "The exponent of the priorities.", at_least=0)
    priority_beta: float = setting(0.4, "The exponent of the importance weights.", at_least=0, at_most=1)
    anneal_beta: bool = setting(False, "Let priority_beta rise along a line to 1 at the end of the run.")
    her: bool = setting(
        False, "Hindsight replay: also learn from each step as if a later state had been the goal."
    )
    her_goals: int = setting(
        4, "With hindsight replay, how many copies of each step get another goal.", at_least=1, at_most=256
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.her and self.frame_skip > 1:
            raise ValueError(
                "her works out the reward of one step at a time, and frame_skip sums several. Drop one of them."
            )
        if self.n_steps > self.steps_per_batch:
            raise ValueError(
                f"n_steps is {self.n_steps}, but rewards are summed within a batch, and steps_per_batch "
                f"is only {self.steps_per_batch}. Raise steps_per_batch, best to several times n_steps."
            )

    def without_effect(self) -> dict[str, str]:
        idle = super().without_effect()
        del idle["save_buffer"]
        if not self.prioritized:
            idle |= dict.fromkeys(
                ("priority_alpha", "priority_beta", "anneal_beta"), "it needs --prioritized"
            )
        if not self.her:
            idle["her_goals"] = "it needs --her"
        if self.buffer_storage == "device" and self.device == "cpu":
            idle["buffer_storage"] = "the device is the CPU"
        return idle


@dataclass(frozen=True, kw_only=True)
class SoftActorSettings(OffPolicySettings):
    """The settings of SAC and its relatives, which have several critics and an entropy bonus."""

    critics: int = setting(2, "Critics in the ensemble.", at_least=1, at_most=1024)
    initial_alpha: float = setting(1.0, "The entropy temperature at the start.", above=0)
    learn_alpha: bool = setting(
        True, "Tune the temperature towards an entropy of -1 for each number in an action."
    )


@dataclass(frozen=True, kw_only=True)
class SoftTargetSettings(Settings):
    """Adds ``tau``, for target networks that follow the live ones slowly. Extend it beside another settings class."""

    tau: float = setting(
        0.005,
        "The share of the way to the live weights that target networks move in each update.",
        above=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class OfflineSettings(Settings):
    """The settings of an algorithm that trains in an `OfflineLoop`, which uses the env only to evaluate."""

    total_frames: int = setting(
        100_000, "Updates to train for, since an offline run collects no frames.", at_least=1
    )
    normalize_observations: bool = inherited(Settings, "normalize_observations", True)
    dataset: str = setting("", "The id of a local Minari dataset, recorded in this env.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dataset:
            raise ValueError(
                f"{self.algorithm} learns from recorded data. Name a Minari dataset with --dataset."
            )
        if self.collector != "local":
            raise ValueError(f"{self.algorithm} collects nothing, so it has no use for --collector.")

    def without_effect(self) -> dict[str, str]:
        unused = dict.fromkeys(("num_envs", "processes", "workers"), f"{self.algorithm} collects nothing")
        return super().without_effect() | unused
