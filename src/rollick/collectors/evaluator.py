"""Measuring a policy's return, at once or while training goes on."""

from __future__ import annotations

import copy
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn

from rollick._core.checks import whole_number
from rollick._core.exploration import ExplorationType
from rollick._core.keys import Key
from rollick.collectors._statistics import frozen_statistics
from rollick.collectors.episodes import endings_of, joined
from rollick.collectors.single import Collector
from rollick.collectors.utils import split_trajectories
from rollick.collectors.weights import weights_of
from rollick.data.specs.base import Device
from rollick.envs import EnvBase

_STEPS_AT_A_TIME = 20
Metrics = dict[str, Any]


class Evaluator:
    """Measures a policy's return by playing whole episodes with a copy of it, at once or in the background.

    A result is a dict with ``reward`` (the mean return), ``reward_std``, ``episode_length``, ``num_episodes``,
    ``fps`` and ``step``. Each name has the prefix ``eval/`` by default.

    With a batched env, each row is told beforehand how many of the episodes to play. Taking whichever end first
    would favour short episodes.

    Args:
        env: An env, or a function that makes one. Evaluation changes no `VecNorm`, so one in this env must have its
            statistics already.
        policy: The policy to evaluate. Each evaluation copies its weights at the moment when it is asked for.
        policy_factory: A function that makes the policy, in place of ``policy``. Give each evaluation its weights.
        num_trajectories: The episodes in each evaluation.
        max_steps: The length at which an episode is truncated. By default, only the env ends episodes.
        frames_per_batch: How many steps to take, over all rows, before looking whether enough episodes have ended.
            The default is 20 for each row.
        collector_kwargs: More keywords for the `Collector` that plays the episodes, such as
            ``num_collectors``. Workers always collect together, whatever ``sync`` says.
        log_prefix: What the result's names start with, before a slash.
        reward_keys: The one key that holds the reward. If a step has several rewards there, such as one for each
            agent, their mean counts.
        device: Where the policy and the env run. By default they stay where they are.
        exploration_type: How the policy chooses its actions. The default is without exploration.
        metrics_fn: A function that returns a dict of more numbers for the result. It gets the episodes as
            `split_trajectories` pads them.
        dump_video: Whether to ``dump`` the env's `VideoRecorder` after each evaluation.
        on_result: A function that is called with each result, as a TensorDict, in the thread that evaluated.
        busy_policy: What `trigger_eval` does while an evaluation is pending: ``"skip"`` the new one, ``"queue"``
            it, or raise an ``"error"``.
        backend: Where the episodes are played: ``"thread"`` for this process, ``"process"`` for a worker process,
            or ``"ray"`` for a Ray actor.
    """

    def __init__(
        self,
        env: EnvBase | Callable[[], EnvBase],
        policy: Callable[..., Any] | None = None,
        *,
        policy_factory: Callable[[], Callable[..., Any]] | None = None,
        num_trajectories: int = 10,
        max_steps: int | None = None,
        frames_per_batch: int | None = None,
        collector_kwargs: Mapping[str, Any] | None = None,
        log_prefix: str = "eval",
        reward_keys: Key = ("next", "reward"),
        device: Device = None,
        exploration_type: ExplorationType = ExplorationType.DETERMINISTIC,
        metrics_fn: Callable[[TensorDictBase], Mapping[str, float]] | None = None,
        dump_video: bool = True,
        on_result: Callable[[TensorDictBase], object] | None = None,
        busy_policy: str = "skip",
        backend: str = "thread",
    ) -> None:
        if (policy is None) == (policy_factory is None):
            raise ValueError("Give an Evaluator either policy or policy_factory.")
        if busy_policy not in ("skip", "queue", "error"):
            raise ValueError(f"busy_policy is 'skip', 'queue' or 'error', not {busy_policy!r}.")
        if backend not in ("thread", "process", "ray"):
            raise ValueError(f"backend is 'thread', 'process' or 'ray', not {backend!r}.")
        self.num_trajectories = whole_number("num_trajectories", num_trajectories)
        self._policy, self._prefix, self._reward_key = policy, log_prefix, reward_keys
        self._metrics_fn, self._on_result = metrics_fn, on_result
        self._dumps_video, self._busy_policy = dump_video, busy_policy
        options = dict(collector_kwargs or {})
        if backend != "thread":
            options["sync"] = True  # so that a row of one batch goes on in the same row of the next
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "frames_per_batch=")
            self._collector = Collector(
                env,
                copy.deepcopy(policy) if isinstance(policy, nn.Module) else policy,
                policy_factory=policy_factory,
                frames_per_batch=frames_per_batch or 1,
                max_frames_per_traj=max_steps,
                device=device,
                exploration_type=exploration_type,
                backend="direct" if backend == "thread" else backend,
                **options,
            )
        if frames_per_batch is None:  # it has been rounded up to one step of each row
            self._collector.frames_per_batch *= _STEPS_AT_A_TIME
        self._thread = futures.ThreadPoolExecutor(1, "rollick evaluator")
        self._triggered: deque[futures.Future[Metrics]] = deque()
        self._next_step = 0
        self._is_closed = False

    def evaluate(self, weights: Any = None, step: int | None = None) -> Metrics:
        """Wait for any pending evaluation, play the episodes, and return the result.

        Args:
            weights: A module, a TensorDict or a state dict to evaluate. The default is the policy's present
                weights.
            step: The number that labels the result and its video. The default counts the evaluations that were
                given none, from 0.
        """
        futures.wait(self._triggered)
        return self._evaluate(*self._request(weights, step))

    def trigger_eval(self, weights: Any = None, step: int | None = None) -> bool:
        """Start an evaluation in the background. `poll` or `wait` gives its result.

        Args:
            weights: A module, a TensorDict or a state dict to evaluate. The default is the policy's present
                weights. They are copied before this returns, so training may go on.
            step: The number that labels the result and its video, as in `evaluate`.

        Returns:
            False if it was skipped because another is pending, and otherwise True.
        """
        if self.pending and self._busy_policy != "queue":
            if self._busy_policy == "error":
                raise RuntimeError("An evaluation is pending. Call wait() first, or use busy_policy='queue'.")
            return False
        self._triggered.append(self._thread.submit(self._evaluate, *self._request(weights, step)))
        return True

    @property
    def pending(self) -> bool:
        """Whether an evaluation is under way or queued."""
        return bool(self._triggered) and not self._triggered[-1].done()

    def poll(self, timeout: float | None = 0) -> Metrics | None:
        """Return the oldest result of `trigger_eval` that has not been taken, or None if there is none.

        It waits up to ``timeout`` seconds for a pending one. If that evaluation failed, its error is raised here.
        """
        if not self._triggered or not futures.wait([self._triggered[0]], timeout).done:
            return None
        return self._triggered.popleft().result()

    def wait(self, timeout: float | None = None) -> Metrics | None:
        """Return what `poll` does, but wait for as long as it takes, unless ``timeout`` limits the seconds."""
        return self.poll(timeout)

    @staticmethod
    def extract_weights(policy: nn.Module) -> TensorDictBase:
        """Return a copy of the parameters and buffers of ``policy``, on the CPU."""
        return TensorDict.from_module(policy).data.clone().cpu()

    def state_dict(self) -> dict[str, Any]:
        """Return the counter that gives ``step`` its default."""
        return {"next_step": self._next_step}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on counting evaluations from a saved ``state_dict``."""
        self._next_step = state_dict["next_step"]

    def shutdown(self, timeout: float | None = 5.0) -> None:
        """Give pending evaluations ``timeout`` seconds, drop the rest, and close the env."""
        futures.wait(self._triggered, timeout)
        self._is_closed = True
        self._thread.shutdown(cancel_futures=True)
        self._collector.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _request(self, weights: Any, step: int | None) -> tuple[dict[str, Any] | None, int]:
        """Return a copy of the weights, which training may go on to change, and the step."""
        self._refuse_if_closed()
        if step is None:
            step, self._next_step = self._next_step, self._next_step + 1
        if weights is None and not isinstance(self._policy, nn.Module):
            return None, step
        named = weights_of(self._policy if weights is None else weights)
        return {
            name: copy.deepcopy(v.detach() if torch.is_tensor(v) else v) for name, v in named.items()
        }, step

    def _evaluate(self, weights: dict[str, Any] | None, step: int) -> Metrics:
        if weights is not None:
            self._collector.update_policy_weights_(weights)
        start = time.perf_counter()
        with frozen_statistics(self._collector):
            episodes = self._play()
        seconds = time.perf_counter() - start
        rewards = episodes.get(self._reward_key).reshape(*episodes.batch_size, -1)
        returns = rewards.cpu().double().mean(-1).sum(-1)  # the padding is zero
        frames = int(episodes.get(("collector", "mask")).sum())
        found = {
            "reward": returns.mean().item(),
            "reward_std": returns.std().item() if len(returns) > 1 else 0.0,
            "num_episodes": len(returns),
            "episode_length": frames / len(returns),
            "fps": frames / seconds,
            **(self._metrics_fn(episodes) if self._metrics_fn else {}),
            "step": step,
        }
        metrics = {f"{self._prefix}/{name}": value for name, value in found.items()}
        if self._dumps_video:
            self._collector._dump_videos(step)
        if self._on_result is not None:
            self._on_result(TensorDict(metrics))
        return metrics

    def _play(self) -> TensorDictBase:
        """Return each row's share of the episodes, padded."""
        self._collector.reset()
        batches, endings, counts = [], [], torch.zeros((), dtype=torch.int64)
        while True:
            self._refuse_if_closed()
            batch = self._collector.next()
            batches.append(batch.reshape(-1, batch.shape[-1]))
            endings.append(endings_of(batches[-1]).cpu())
            counts = counts + endings[-1].sum(1)
            shares = (self.num_trajectories - torch.arange(len(counts)) - 1) // len(counts) + 1
            if (counts >= shares).all():
                break
        ended = torch.cat(endings, 1).long()
        return split_trajectories(joined(batches, 1)[ended.cumsum(1) - ended < shares[:, None]])

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise RuntimeError("This Evaluator has been shut down. Make a new one.")
