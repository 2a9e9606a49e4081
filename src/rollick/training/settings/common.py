"""The settings that every algorithm has."""

import math
from dataclasses import MISSING, dataclass
from typing import Any

from rollick.training.settings.fields import setting
from rollick.training.settings.references import CodeName
from rollick.training.settings.revisions import LATEST_REVISION, REVISIONS, Revision

MOST_ENVS = 2**20
MOST_WORKERS = 4096


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that every algorithm has. Each algorithm's settings class extends this frozen dataclass."""

    _is_constant = True  # so a module that holds its settings can still be replayed

    algorithm: str = setting(MISSING, "The name of the algorithm.")
    env: CodeName = setting(MISSING, "The name of the env.")
    env_kwargs: dict[str, Any] = setting({}, "Keywords for the env or its factory, as NAME=VALUE.")
    wrappers: tuple[dict[str, Any], ...] = setting(
        (), "Gymnasium wrappers or rollick transforms, as module:Name, each followed by any NAME=VALUE."
    )
    preset: str = setting("", "Another env whose preset applies; by default, the env's own does.")
    seed: int = setting(0, "The seed of every random stream.", at_least=0, at_most=2**63 - 1)
    total_frames: int = setting(100_000, "Env steps to train for, summed over all envs.", at_least=1)
    revision: int = setting(
        LATEST_REVISION,
        "The version of the rules by which an agent is built for an env. A saved run keeps its own.",
        at_least=1,
        at_most=LATEST_REVISION,
    )

    # The networks and the optimiser.
    gamma: float = setting(0.99, "The discount of future rewards, for each step.", at_least=0, at_most=1)
    learning_rate: float = setting(3e-4, "Adam's step size at the start.", above=0)
    schedule: str = setting(
        "constant",
        "Whether the learning rate stays constant, or how it falls to 0 over the run.",
        choices=("constant", "linear", "cosine"),
    )
    adam_epsilon: float = setting(1e-8, "What Adam adds to its denominator.", above=0)
    max_grad_norm: float = setting(0.0, "The norm that gradients are clipped to; 0 clips none.", at_least=0)
    batch_size: int = setting(256, "Frames in each gradient step.", at_least=1, at_most=2**24)
    hidden_sizes: tuple[int, ...] = setting(
        (256, 256), "The width of each hidden layer.", at_least=1, at_most=65_536
    )
    activation: str = setting("relu", "The hidden layers' activation.", choices=("relu", "tanh", "elu"))
    encoder: CodeName = setting("", "Your own network from observations to features, as py:module:factory.")
    init_from: str = setting("", "The folder of a run whose networks and normaliser this one starts from.")

    # What the agent sees, and what it learns from.
    frame_skip: int = setting(
        0, "How often each action is repeated; 0 means 4 in Atari and 1 elsewhere.", at_least=0, at_most=1000
    )
    frame_stack: int = setting(
        4, "How many of the latest pictures the policy sees at once.", at_least=1, at_most=256
    )
    grayscale: bool = setting(True, "Turn colour pictures grey.")
    normalize_observations: bool = setting(False, "Standardise observations by their running statistics.")
    reward_scale: float = setting(1.0, "What rewards are multiplied by for learning.", above=0)
    reward_clip: float = setting(
        0.0, "The size that scaled rewards are clipped to; 0 clips none.", at_least=0
    )

    # Where the work is done.
    num_envs: int = setting(1, "Envs that are stepped together as one batch.", at_least=1, at_most=MOST_ENVS)
    processes: int = setting(
        0,
        "Processes that step the batch of envs; 0 steps it in this one.",
        at_least=0,
        at_most=MOST_WORKERS,
        may_change=True,
    )
    collector: str = setting(
        "local", "Where the policy acts while collecting.", choices=("local", "processes", "ray")
    )
    workers: int = setting(
        2,
        "Collector workers, for --collector processes or ray. The envs are divided among them.",
        at_least=1,
        at_most=MOST_WORKERS,
    )
    ray_address: str = setting(
        "", "The Ray cluster to join; by default RAY_ADDRESS, or a new local one.", may_change=True
    )
    device: str = setting("cpu", "The torch device of the networks.", may_change=True)
    capture: bool = setting(
        True, "Record the update and the policy once, and replay them as native code.", may_change=True
    )
    cuda_graph: bool = setting(False, "On CUDA, replay the update as a CUDA graph.", may_change=True)
    compile: bool = setting(
        False, "Run the loss under torch.compile, and do not capture the update.", may_change=True
    )
    threads: int = setting(
        0,
        "Torch threads; 0 means one, or up to 8 for a large policy.",
        at_least=0,
        at_most=1024,
        may_change=True,
    )

    # Watching and saving.
    log_every: int = setting(1000, "Frames between the rows of metrics.csv.", at_least=1, may_change=True)
    info_keys: tuple[str, ...] = setting(
        (), "Keys of the env's info, whose values at each episode's end are averaged.", may_change=True
    )
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.", may_change=True)
    track: str = setting(
        "none",
        "The tracker that also gets the settings, the metrics and a video.",
        choices=("none", "wandb", "mlflow"),
        may_change=True,
    )
    checkpoint_every: int = setting(
        0,
        "Frames between checkpoints; 0 saves by the clock, at most every 10 seconds.",
        at_least=0,
        may_change=True,
    )
    save_buffer: bool = setting(
        True, "Keep the replay buffer in checkpoints, which exact resume needs.", may_change=True
    )
    eval_every: int = setting(
        0, "Frames between evaluations; 0 evaluates at the end only.", at_least=0, may_change=True
    )
    eval_episodes: int = setting(
        100, "Episodes in each evaluation.", at_least=1, at_most=10**7, may_change=True
    )
    eval_max_steps: int = setting(
        10_000,
        "Steps after which evaluation cuts an episode, if the env has no time limit.",
        at_least=1,
        may_change=True,
    )
    stop_at_return: float = setting(
        math.inf, "Finish once an evaluation reaches this mean return.", at_most=math.inf, may_change=True
    )

    def __post_init__(self) -> None:
        """Refuse settings that contradict each other. Types and ranges are checked as they are read."""
        if self.processes > self.num_envs:
            raise ValueError(
                f"processes is {self.processes}, but num_envs is only {self.num_envs}. "
                "Each process needs an env: lower processes or raise num_envs."
            )
        if self.ray_address and self.collector != "ray":
            raise ValueError("ray_address is set, but only collector 'ray' uses it. Add --collector ray.")
        if self.stop_at_return < math.inf and not self.eval_every:
            raise ValueError("stop_at_return needs evaluations along the way. Add --eval-every FRAMES.")

    @property
    def rules(self) -> Revision:
        """What `revision` stands for."""
        return REVISIONS[self.revision]

    @property
    def _runs_users_modules(self) -> bool:
        """Whether a user's code can reach the networks, and so edit them between two batches."""
        return ":" in self.algorithm or bool(self.encoder)

    def without_effect(self) -> dict[str, str]:
        """Return the name of each setting that has no effect given the others, with the reason.

        `train` warns a user who has changed one of them. A subclass adds its own to those of its base.
        """
        idle = {"save_buffer": f"{self.algorithm} has no replay buffer"}
        if self.collector == "local":
            idle["workers"] = "only --collector processes or ray has workers"
        if not self.hidden_sizes:
            idle["activation"] = "there are no hidden layers"
        if not self.device.startswith("cuda") or not self.capture or self.compile:
            idle["cuda_graph"] = "it needs --device cuda, with neither --no-capture nor --compile"
        for name in ("eval_every", "checkpoint_every"):
            if getattr(self, name) > self.total_frames:
                idle[name] = f"the run has only {self.total_frames:,} frames"
        return idle
