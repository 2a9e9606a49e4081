"""What every collector does with a batch once it has one."""

from __future__ import annotations

import contextlib
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch
from tensordict import TensorDictBase

from rollick._core.batch import Batch
from rollick._core.checks import whole_number
from rollick._core.compat.tensordict import assemble
from rollick._core.keys import Key, join
from rollick.collectors.background import Background
from rollick.collectors.episodes import WholeEpisodes, joined
from rollick.collectors.utils import split_trajectories
from rollick.data import ReplayBuffer

BACKENDS: dict[str, Callable[..., BaseCollector]] = {}
"""What ``Collector(backend=...)`` makes. Their workers hold a `Collector`, so they enter themselves here."""


class BaseCollector(ABC):
    """The base class of the collectors: an iterable of batches, which it counts and post-processes.

    Make a `Collector`, or one of the collectors with workers. Each is also a context manager, which shuts it down.

    Args:
        frames_per_batch: The steps in a batch, counted over all envs.
        total_frames: The number of steps after which iteration ends. With -1 or None it never does.
        init_random_frames: Batches have random actions until this many steps have been collected.
        postproc: A function that takes each batch, and returns the one to use.
        split_trajs: Whether to pad each batch to one trajectory a row, with `split_trajectories`.
        replay_buffer: A buffer to extend with each batch, in which case iteration yields None.
        extend_buffer: Accepted for TorchRL's sake. It must be true.
        trajs_per_batch: If given, each batch is this many whole episodes.
        traj_format: How those are laid out: ``"padded"`` to a row each, or ``"cat"`` for one after another.
        cuts_episodes: Whether the subclass ends episodes with each batch, which rules out ``trajs_per_batch``.
        workers: How many workers the episodes come from.
    """

    storing_device: torch.device | None
    _is_sealed = False
    """Set by a caller that owns the env and the policy, and changes only weights. Edits are then not looked for."""
    _capture: bool | None = None
    """Whether to replay the policy from the first step or never. By default that starts after `PLAIN_STEPS`."""
    _background: Background | None = None

    def __init__(
        self,
        *,
        frames_per_batch: int,
        total_frames: int | None,
        init_random_frames: int | None,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None,
        split_trajs: bool | None,
        replay_buffer: ReplayBuffer | None,
        extend_buffer: bool,
        trajs_per_batch: int | None,
        traj_format: str | None,
        cuts_episodes: bool,
        workers: int = 1,
    ) -> None:
        if not extend_buffer:
            raise ValueError(
                "A collector extends its replay_buffer a batch at a time. Leave out extend_buffer."
            )
        if traj_format not in (None, "padded", "cat") or (traj_format and trajs_per_batch is None):
            raise ValueError(
                f"traj_format is 'padded' or 'cat', with trajs_per_batch, and not {traj_format!r}."
            )
        if trajs_per_batch is not None and (cuts_episodes or split_trajs):
            raise ValueError(
                "trajs_per_batch gives whole episodes. Leave out reset_at_each_iter, set_truncated and split_trajs."
            )
        self.trajs_per_batch = (
            None if trajs_per_batch is None else whole_number("trajs_per_batch", trajs_per_batch)
        )
        self.traj_format = traj_format or "padded"
        self._episodes = WholeEpisodes(workers)
        self.frames_per_batch = whole_number("frames_per_batch", frames_per_batch, 1)
        is_endless = total_frames is None or total_frames in (-1, float("inf"))
        self.total_frames = (
            -1 if is_endless else whole_number("total_frames", total_frames, 1, ", or -1 for no end")
        )
        self.init_random_frames = whole_number("init_random_frames", max(init_random_frames or 0, 0), 0)
        self.postproc = postproc
        self.split_trajs = bool(split_trajs)
        self.replay_buffer = replay_buffer
        self.closed = False
        self._frames = 0
        self._batches = 0
        self._kept: frozenset[Key] | None = None

    def __iter__(self) -> Iterator[Any]:
        """Yield batches up to ``total_frames``. With a ``replay_buffer`` they go there, and this yields None."""
        while self._has_more():
            batch = self._deliver()
            if batch is not None or self.replay_buffer is not None:
                yield batch

    def __len__(self) -> int:
        if self.total_frames < 0:
            raise TypeError("This collector has no end, so it has no length. Give it total_frames.")
        if self.trajs_per_batch is not None and self.replay_buffer is None:
            raise TypeError("With trajs_per_batch, the number of batches is not known beforehand.")
        return -(-self.total_frames // self.frames_per_batch)

    def __bool__(self) -> bool:
        return True

    def next(self) -> Any:
        """Return the next batch. That is None after the last one, and whenever batches go to a ``replay_buffer``."""
        return next(BaseCollector.__iter__(self), None)  # a subclass's own __iter__ may call this

    def iterator(self) -> Iterator[Any]:
        """Return an iterator over the batches, as ``iter(collector)`` does."""
        return iter(self)

    def start(self) -> None:
        """Fill the ``replay_buffer`` from a background thread, until ``total_frames`` or `shutdown`.

        While the thread runs, you may call `update_policy_weights_` at any time. To seed, reset, save or load the
        collector, `pause` it first. An error in the thread is printed at once, and raised by your next call on the
        collector.
        """
        self._require_idle()
        if self.replay_buffer is None:
            raise RuntimeError("start() collects into a replay buffer. Give the collector replay_buffer=.")
        self._background = Background(lambda: self._has_more() and self._deliver() is None)
        self._background.start()

    def is_running(self) -> bool:
        """Return whether the thread that `start` began is still collecting."""
        self._raise_from_background()
        return self._background is not None and self._background.is_running

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Return a context in which background collection is stopped between two batches.

        Entering it waits for the batch that is under way, and leaving it starts collection again.
        """
        was_started = self._background is not None
        self._stop_background()
        self._raise_from_background()
        self._background = None
        try:
            yield
        finally:
            if was_started and not self.closed:
                self.start()

    def shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        """Stop collecting, and close the envs. Doing so again does nothing.

        Args:
            timeout: The most seconds to wait for a batch that is being collected in the background. By default
                there is no limit.
            close_env: Whether to close an env that runs in this process. Unless it has worker processes of its own,
                it opens again if you go on to use it. A collector's workers always close their envs.
        """
        self._stop_background(timeout)
        self._close(close_env)
        self._raise_from_background()

    def async_shutdown(self, timeout: float | None = None, close_env: bool = True) -> None:
        """Call `shutdown`, with the same ``timeout`` and ``close_env``."""
        self.shutdown(timeout, close_env)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the envs' state, the open episodes, the policy's weights and the counters, as plain data.

        It includes the global random generators of any workers, but not those of this process.
        """
        self._require_idle()
        waiting = {} if self.trajs_per_batch is None else {"episodes": self._episodes.state_dict()}
        return {"frames": self._frames, "iter": self._batches, **waiting}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved ``state_dict``. If an env cannot be restored exactly, warn and start new episodes."""
        self._require_idle()
        self._frames, self._batches = state_dict["frames"], state_dict["iter"]
        self._episodes.load_state_dict(state_dict.get("episodes", {"ended": [], "open": {}}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        counts = f"frames_per_batch={self.frames_per_batch}, total_frames={self.total_frames}"
        return f"{type(self).__name__}({counts}, frames so far: {self._frames})"

    @abstractmethod
    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the envs and torch, so that the next batch starts new episodes.

        Args:
            seed: The first env's seed. Each further env gets one that is hashed from the one before.
            static_seed: Whether every env gets ``seed`` itself.

        Returns:
            A seed for the next env, which none of these has used. With ``static_seed`` it is ``seed``.
        """

    @abstractmethod
    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Give the running policy the weights of ``policy_or_weights``: a module, a TensorDict or a state dict."""

    @abstractmethod
    def _close(self, close_env: bool) -> None:
        """Close the envs. Doing so again does nothing."""

    @abstractmethod
    def _dump_videos(self, step: int) -> None:
        """Have the envs' transforms log what they have recorded."""

    @abstractmethod
    def _collect(self, at_random: bool) -> Batch:
        """Return the next batch, from random actions or from the policy."""

    @property
    def _batch_device(self) -> torch.device | None:
        return self.storing_device

    def _keep_only(self, keys: Iterable[Key]) -> None:
        """Store only these leaves from now on. Any that the steps lack are skipped."""
        self._kept = frozenset(map(join, keys))

    def _next_batch(self) -> Batch:
        """Return the next steps flat, before any post-processing. Time is the last dimension."""
        self._require_idle()
        batch = self._collect(at_random=self._frames < self.init_random_frames)
        self._frames += math.prod(batch.size)
        self._batches += 1
        return batch

    def _round_batch_to(self, envs: int) -> None:
        """Make ``frames_per_batch`` a whole number of steps of ``envs`` envs."""
        asked, self.frames_per_batch = self.frames_per_batch, -(-self.frames_per_batch // envs) * envs
        if asked != self.frames_per_batch:
            warnings.warn(
                f"frames_per_batch={asked} does not divide among {envs} envs, "
                f"so each batch has {self.frames_per_batch} frames.",
                stacklevel=3,
            )
        if self.total_frames > 0 and self.total_frames % self.frames_per_batch:
            warnings.warn(
                f"total_frames={self.total_frames} is no multiple of {self.frames_per_batch} frames a batch, "
                f"so {self.total_frames + -self.total_frames % self.frames_per_batch} will be collected.",
                stacklevel=3,
            )

    def _has_more(self) -> bool:
        return self.total_frames < 0 or self._frames < self.total_frames or self._has_enough_episodes()

    def _has_enough_episodes(self) -> bool:
        return self.trajs_per_batch is not None and len(self._episodes.ended) >= self.trajs_per_batch

    def _deliver(self) -> TensorDictBase | None:
        """Return the next batch, or None if it went to the buffer or too few episodes have ended."""
        batch = self._processed_batch() if self.trajs_per_batch is None else self._whole_episodes()
        if self.replay_buffer is None or batch is None:
            return batch
        self.replay_buffer.extend(batch)
        return None

    def _whole_episodes(self) -> TensorDictBase | None:
        if not self._has_enough_episodes():
            self._episodes.add(self._processed_batch())
        if self.replay_buffer is not None:  # which needs no fixed count, and must hold no padding
            episodes = self._episodes.take(len(self._episodes.ended))
            return joined(episodes) if episodes else None
        if not self._has_enough_episodes():
            return None
        steps = joined(self._episodes.take(self.trajs_per_batch or 0))
        if self.traj_format == "cat":
            return steps
        return split_trajectories(steps, prefix="collector")

    def _processed_batch(self) -> TensorDictBase:
        steps = self._next_batch()
        names: list[str | None] = [*[None] * (len(steps.size) - 1), "time"]
        batch: TensorDictBase = assemble(steps.values, steps.size, self._batch_device, steps.groups, names)
        if self.postproc is not None:  # first, while the last dimension is still unbroken time
            batch = self.postproc(batch)
        return split_trajectories(batch, prefix="collector") if self.split_trajs else batch

    def _stop_background(self, timeout: float | None = None) -> None:
        if self._background is not None:
            self._background.stop(timeout)

    def _raise_from_background(self) -> None:
        if self._background is not None and (error := self._background.error) is not None:
            self._background.error = None
            raise error

    def _require_idle(self) -> None:
        self._refuse_if_closed()
        if self._background is not None and self._background.is_elsewhere:
            raise RuntimeError(
                "This collector has been started. Make this call within: with collector.pause():"
            )

    def _refuse_if_closed(self) -> None:
        self._raise_from_background()
        if self.closed:
            raise RuntimeError(f"This {type(self).__name__} has been shut down. Make a new one.")
