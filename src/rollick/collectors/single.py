"""Collection in this process."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rollick._core.batch import Batch
from rollick._core.checks import whole_number
from rollick._core.compat.tensordict import Values
from rollick._core.compat.torch import set_grad_mode
from rollick._core.exploration import ExplorationType, set_exploration_type
from rollick._core.keys import Key
from rollick._core.layout import Frame, Layout
from rollick.collectors._acting import BoundPolicy
from rollick.collectors.base import BACKENDS, BaseCollector
from rollick.collectors.episodes import TRAJECTORY_IDS
from rollick.collectors.weights import load_weights, on_device, saved_weights
from rollick.data import ReplayBuffer
from rollick.data.specs.base import Device
from rollick.envs import EnvBase, InitTracker, ParallelEnv, StepCounter, TransformedEnv
from rollick.envs._engine.acting import PLAIN_STEPS
from rollick.envs._engine.loop import take_steps, truncate
from rollick.envs._engine.snapshots import copied, loaded_frame
from rollick.envs.batched.rows import made_by


class Collector(BaseCollector):
    """Runs a policy in an env, without gradients, and yields batches of shape ``[*env.batch_size, time]``.

    Episodes go on from one batch to the next, and ``("collector", "traj_ids")`` holds the number of each step's
    episode.

    Args:
        create_env_fn: An env, or a function that makes one.
        policy: A TensorDict module or function, a plain module from observation to action, or None for random
            actions.
        policy_factory: A function that makes the policy that runs. If ``policy`` is given too, the new one starts
            with its weights.
        backend: ``"direct"`` collects in this process. With ``"process"`` this call returns a `MultiCollector`
            instead, and with ``"ray"`` a `RayCollector`.
        num_collectors: How many workers that collector has. Given alone, it implies ``backend="process"``.
        sync: Whether all its workers contribute to each batch. By default they do not, as in `MultiAsyncCollector`.
        frames_per_batch: The steps in a batch, counted over all rows of the env. It is rounded up, with a warning,
            so that each row takes the same number.
        total_frames: The number of steps after which iteration ends. With -1 it never does.
        device: The default for the next three.
        storing_device: Where batches go. With no device, they are on the env's.
        policy_device: Where the policy runs. If its weights are elsewhere, a copy runs, and you refresh that with
            `update_policy_weights_`.
        env_device: The device that the env is moved to.
        create_env_kwargs: Keywords for ``create_env_fn``, if it is a function.
        max_frames_per_traj: The length at which episodes are truncated, by a `StepCounter` that is added.
        init_random_frames: Batches have random actions until this many steps have been collected. The policy's
            other outputs, such as log-probabilities, are zeros in them.
        reset_at_each_iter: Whether every batch starts new episodes.
        postproc: A function that takes each batch and returns the one to use, such as `MultiStep`. It runs before
            ``split_trajs`` and ``replay_buffer``.
        split_trajs: Whether to pad each batch to one trajectory a row, with `split_trajectories`.
        exploration_type: How the policy chooses its actions. The default is to sample them.
        set_truncated: Whether to mark each batch's last step as truncated and done, although its episodes go on.
        replay_buffer: A buffer to extend with each batch, in which case iteration yields None.
        extend_buffer: Accepted for TorchRL's sake. It must be true.
        trajs_per_batch: If given, each batch is this many whole episodes, and other steps are held back until their
            episode ends. A ``replay_buffer`` gets each episode as soon as it has ended.
        traj_format: How those episodes are laid out. ``"padded"``, the default, gives each a row, and ``"cat"``
            puts one after another.
        auto_register_policy_transforms: Whether to give the env the `InitTracker` and the primers that the policy's
            recurrent modules need.
        use_buffers: Accepted for TorchRL's sake, and ignored.
        trust_policy: Accepted for TorchRL's sake, and ignored.
        compile_policy: Accepted for TorchRL's sake, and ignored. A collector records and replays its policy by
            itself.
        cudagraph_policy: Accepted for TorchRL's sake, and ignored.
        no_cuda_sync: Accepted for TorchRL's sake, and ignored.
        return_same_td: Accepted for TorchRL's sake, and ignored. Each batch is a new TensorDict.

    Example:
        >>> import torch
        >>> from rollick.collectors import Collector
        >>> from rollick.envs import GymEnv, SerialEnv
        >>> env = SerialEnv(2, lambda: GymEnv("Pendulum-v1"))
        >>> policy = torch.nn.Linear(3, 1)
        >>> with Collector(env, policy, frames_per_batch=20, total_frames=40) as collector:
        ...     for batch in collector:
        ...         print(batch["next", "reward"].shape)
        torch.Size([2, 10, 1])
        torch.Size([2, 10, 1])
    """

    def __new__(
        cls, *args: Any, backend: str | None = None, num_collectors: int | None = None, **kwargs: Any
    ) -> Any:
        backend = backend or ("direct" if num_collectors is None else "process")
        if backend == "direct":
            return super().__new__(cls)
        if backend not in BACKENDS:
            raise ValueError(f"backend is 'direct', 'process' or 'ray', not {backend!r}.")
        if cls is not Collector:
            raise TypeError(
                f"Workers run a plain Collector, so {cls.__name__} cannot have backend={backend!r}."
            )
        if kwargs.get("sync") is None:
            kwargs["sync"] = False
        return BACKENDS[backend](*args, num_workers=num_collectors, **kwargs)

    def __init__(
        self,
        create_env_fn: EnvBase | Callable[..., EnvBase],
        policy: Callable[..., Any] | None = None,
        *,
        policy_factory: Callable[[], Callable[..., Any]] | None = None,
        backend: str | None = None,
        num_collectors: int | None = None,
        sync: bool | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Device = None,
        storing_device: Device = None,
        policy_device: Device = None,
        env_device: Device = None,
        create_env_kwargs: Mapping[str, Any] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        set_truncated: bool = False,
        replay_buffer: ReplayBuffer | None = None,
        extend_buffer: bool = True,
        trajs_per_batch: int | None = None,
        traj_format: str | None = None,
        auto_register_policy_transforms: bool | None = None,
        use_buffers: bool | None = None,
        trust_policy: bool | None = None,
        compile_policy: bool | Mapping[str, Any] | None = None,
        cudagraph_policy: bool | Mapping[str, Any] | None = None,
        no_cuda_sync: bool = False,
        return_same_td: bool = False,
    ) -> None:
        super().__init__(
            frames_per_batch=frames_per_batch,
            total_frames=total_frames,
            init_random_frames=init_random_frames,
            postproc=postproc,
            split_trajs=split_trajs,
            replay_buffer=replay_buffer,
            extend_buffer=extend_buffer,
            trajs_per_batch=trajs_per_batch,
            traj_format=traj_format,
            cuts_episodes=reset_at_each_iter or set_truncated,
        )
        if num_collectors not in (None, 1) or sync is not None:
            raise ValueError("num_collectors and sync are for workers. Add backend='process'.")
        if policy is not None and not callable(policy):
            raise TypeError(f"A policy is a module, a function of a TensorDict or None, not {policy!r}.")
        self.storing_device, self.policy_device, self.env_device = (
            None if place is None else torch.empty(0, device=place).device
            for place in (
                device if own is None else own for own in (storing_device, policy_device, env_device)
            )
        )
        self.exploration_type = ExplorationType(exploration_type)
        self.reset_at_each_iter = reset_at_each_iter
        self.set_truncated = set_truncated
        running = policy if policy_factory is None else policy_factory()
        if running is not policy and isinstance(policy, nn.Module):
            load_weights(running, policy)
        self._source_policy = running if policy is None else policy
        self.policy = on_device(running, self.policy_device)

        self.env = _env_of(create_env_fn, create_env_kwargs)
        if self.env_device not in (None, self.env.device):
            self.env.to(self.env_device)
        if auto_register_policy_transforms and isinstance(self.policy, nn.Module):
            self.env = _with_memory_for(self.policy, self.env)
        if max_frames_per_traj is not None and max_frames_per_traj > 0:
            limit = whole_number("max_frames_per_traj", max_frames_per_traj, 1)
            self.env = TransformedEnv(self.env, StepCounter(limit))
        self._round_batch_to(self.env.batch_size.numel())

        self._frame: Frame | None = None  # the next step's input; None before a reset
        self._ids = np.zeros(0, np.int64)
        self._unused_id = 0
        self._bound: BoundPolicy | None = None

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # help() and editors then show these keywords

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.reset()
        return self.env.set_seed(seed, static_seed)

    def reset(self) -> None:
        """Start new episodes with the next batch."""
        self._require_idle()
        self._frame = None

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Load weights and buffers into the running policy.

        There is no need to call this if the collector runs your own policy. It runs another only if you gave it a
        ``policy_factory``, or a ``policy_device`` that the weights are not on.

        Args:
            policy_or_weights: A module, a TensorDict or a state dict. The default is the ``policy`` that you gave.
        """
        self._raise_from_background()
        source = self._source_policy if policy_or_weights is None else policy_or_weights
        if source is not self.policy:
            with self.pause():
                load_weights(self.policy, source)

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "policy_state_dict": saved_weights(self.policy),
            "env_state_dict": self.env._state_dict(),
            "frame": copied(self._frame),
            "traj_ids": self._ids.copy(),
            "unused_traj_id": self._unused_id,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["policy_state_dict"] is not None:
            load_weights(self.policy, state_dict["policy_state_dict"])
        is_exact = self.env._load_state_dict(state_dict["env_state_dict"])
        self._ids, self._unused_id = state_dict["traj_ids"].copy(), state_dict["unused_traj_id"]
        frame = state_dict["frame"] if is_exact else None
        self._frame = frame and loaded_frame(frame, self.env._stepper().layout)
        if not is_exact:
            warnings.warn(
                "The env's state could not be restored exactly, so its open episodes end here, as if truncated, "
                "and new ones start. An env of your own resumes exactly if it has state_dict and load_state_dict.",
                stacklevel=2,
            )

    def _dump_videos(self, step: int) -> None:
        if isinstance(self.env, TransformedEnv):
            self.env.transform.dump(step=step)

    def _close(self, close_env: bool) -> None:
        if not self.closed and close_env:
            parts = [part for part in self.env.modules() if isinstance(part, EnvBase) and not part.is_closed]
            self.env.close()
            for part in parts:
                part._engine.may_reopen = not isinstance(part, ParallelEnv)
        self.closed, self._bound = True, None

    @property
    def _batch_device(self) -> torch.device | None:
        return self.storing_device or self.env.device

    def __getstate__(self) -> dict[str, Any]:
        # Both refer to this env and policy, not to their copies.
        return {**vars(self), "_bound": None, "_background": None}

    def _collect(self, at_random: bool) -> Batch:
        frame, self._frame = self._frame, None  # after an error, the next batch starts afresh
        device, had_gradients = self._batch_device, torch.is_grad_enabled()
        set_grad_mode(False)
        try:
            with set_exploration_type(self.exploration_type, thread_local=True):
                if frame is None or self.reset_at_each_iter:
                    frame = self.env._open(None).looped.reset()
                    self._ids = self._new_ids(self.env.batch_size.numel())
                bound = self._bound if self._is_sealed and self._bound else self._bind()
                episodes, layout = bound.binding.looped, bound.binding.looped.layout
                count = self.frames_per_batch // len(self._ids)
                act = bound.acting(frame, at_random, count, self._plain_steps(), self._is_sealed)
                steps = take_steps(episodes, frame, act, count, device, keep=bound.stored)
                self._frame = episodes.latest = episodes.restart(steps.following)
        finally:
            set_grad_mode(had_gradients)
        columns, size = steps.columns, (*layout.batch_size, count)
        if steps.lost_before is not None:
            lost = steps.lost_before.repeat(len(self._ids) // len(steps.lost_before))
            self._ids[lost] = self._new_ids(int(lost.sum()))
        if self._kept is None or TRAJECTORY_IDS in self._kept:
            numbers = (
                self._numbered(columns, bound.done_keys, count)
                if steps.has_endings
                else self._ids.repeat(count)
            )
            ids = torch.from_numpy(numbers.reshape(size))
            columns[TRAJECTORY_IDS] = ids if device is None else ids.to(device)
        if self.set_truncated:
            _truncate_last_step(columns, layout)
        for key in bound.unasked:
            del columns[key]
        return Batch(columns, size, layout.tensordict_groups, len(layout.batch_size))

    def _bind(self) -> BoundPolicy:
        binding, bound = self.env._open(None), self._bound
        if (
            bound is None
            or bound.binding is not binding
            or bound.policy is not self.policy
            or bound.kept is not self._kept
            or bound.device is not self.policy_device
        ):
            bound = self._bound = BoundPolicy(self.env, binding, self.policy, self.policy_device, self._kept)
        return bound

    def _plain_steps(self) -> float:
        """Return the steps left before the policy is replayed. Saved state alone decides, so a resume is exact."""
        if self._capture is None:
            return PLAIN_STEPS - self._frames // len(self._ids)
        return 0 if self._capture else math.inf

    def _new_ids(self, count: int) -> np.ndarray:
        self._unused_id += count
        return np.arange(self._unused_id - count, self._unused_id)

    def _numbered(self, columns: Values, done_keys: list[Key], count: int) -> np.ndarray:
        """Return each step's episode id. Episodes are numbered as they start, row by row within a step."""
        flags = [columns[key].numpy(force=True) for key in done_keys]
        ended = np.concatenate([flag.reshape(len(self._ids), count, -1) for flag in flags], -1).any(-1).T
        ids = np.zeros((count + 1, len(self._ids)), np.int64)
        ids[0] = self._ids
        ids[1:][ended] = self._new_ids(int(ended.sum()))
        np.maximum.accumulate(ids, out=ids)  # a row's ids only grow
        self._ids = ids[-1]
        return ids[:-1].T.copy()


def _env_of(create_env_fn: EnvBase | Callable[..., EnvBase], kwargs: Mapping[str, Any] | None) -> EnvBase:
    if isinstance(create_env_fn, EnvBase):
        if kwargs:
            raise ValueError(
                "create_env_kwargs are for a function that makes an env, but the env is made already."
            )
        return create_env_fn
    if not callable(create_env_fn):
        raise TypeError(f"create_env_fn is an env or a function that makes one, not {create_env_fn!r}.")
    return made_by(create_env_fn, kwargs or {})


def _with_memory_for(policy: nn.Module, env: EnvBase) -> EnvBase:
    """Return ``env`` with any transform that the policy's recurrent modules need and that it lacks."""
    for module in policy.modules():
        if not hasattr(type(module), "make_tensordict_primer"):
            continue
        if "is_init" not in env.observation_spec:
            env = TransformedEnv(env, InitTracker())
        primer = module.make_tensordict_primer()  # type: ignore[operator]
        if any(key not in env.observation_spec for key in primer.primers.keys(True, True)):
            env = TransformedEnv(env, primer)
    return env


def _truncate_last_step(columns: Values, layout: Layout) -> None:
    for group in layout.done_groups:
        if group.truncated not in layout.flags:
            raise RuntimeError(
                f"set_truncated needs {group.truncated!r} in done_spec. Add a StepCounter(max_steps)."
            )
    truncate(columns, layout, -1)
