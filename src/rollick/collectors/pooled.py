"""Collection by a pool of workers, together or each at its own pace."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rollick._core import arrays
from rollick._core.batch import Batch
from rollick._core.checks import whole_number
from rollick._core.compat.devices import to_device
from rollick._core.errors import SpecError
from rollick._core.exploration import ExplorationType
from rollick._core.layout import Frame
from rollick._core.seeds import checked_seed, derive_seed
from rollick._core.workers.pool import Pool, Reply
from rollick.collectors._host import TRAINING, CollectorHost, host_array
from rollick.collectors._statistics import learning_normalizers
from rollick.collectors.base import BaseCollector
from rollick.collectors.weights import load_weights, no_weights_error, saved_weights, weights_of
from rollick.data.specs.base import Device
from rollick.envs import EnvBase
from rollick.envs.batched.creator import Registrations

EnvSource = EnvBase | Callable[..., EnvBase]
PolicyFactory = Callable[[], Callable[..., Any]]


class PooledCollector(BaseCollector):
    """The base class of the collectors with workers. Each worker runs a `Collector`, with a copy of the policy.

    Make a `MultiSyncCollector`, a `MultiAsyncCollector` or a `RayCollector`, which take these arguments. An error
    in a worker is raised here, and shuts the collector down.

    Args:
        create_env_fn: A function that makes an env, or a list with one for each worker. Given an env itself, each
            worker gets a copy, and the copies share the statistics of any `VecNorm` in it.
        policy: A TensorDict module or function, a plain module from observation to action, or None for random
            actions.
        policy_factory: A function with which each worker makes its own policy, or a list with one for each.
        frames_per_batch: The steps in a batch, counted over all the envs that contribute to it. It is rounded up,
            with a warning, so that each env takes the same number.
        total_frames: The number of steps after which iteration ends. With -1 it never does.
        num_workers: How many workers there are, if ``create_env_fn`` is not a list. The default is one.
        device: The default for the next three. It may be a list with a device for each worker.
        storing_device: Where batches go. With no device they are on the CPU.
        policy_device: Where the workers' policies run, or a list with a device for each.
        env_device: Where the workers' envs go, or a list with a device for each.
        create_env_kwargs: Keywords for ``create_env_fn``, or a list with a dict for each worker.
        max_frames_per_traj: The length at which episodes are truncated, by a `StepCounter` that is added.
        init_random_frames: Batches have random actions until this many steps have been collected.
        reset_at_each_iter: Whether every batch starts new episodes.
        postproc: A function that takes each batch, and returns the one to use. It runs in this process.
        split_trajs: Whether to pad each batch to one trajectory a row, with `split_trajectories`.
        exploration_type: How the policy chooses its actions. The default is to sample them.
        set_truncated: Whether to mark each batch's last step as truncated and done, although its episodes go on.
        replay_buffer: A buffer of this process to extend with each batch, in which case iteration yields None.
        extend_buffer: Accepted for TorchRL's sake. It must be true.
        trajs_per_batch: If given, each batch is this many whole episodes, as in `Collector`.
        traj_format: How those are laid out: ``"padded"`` to a row each, which is the default, or ``"cat"``.
        auto_register_policy_transforms: Whether to give each env the transforms that a recurrent policy needs.
        cat_results: How the workers' parts of a batch are joined, when they collect together. ``"stack"``, the
            default, adds a first dimension for the workers. ``0`` joins them along their first dimension, and
            ``-1`` along time.
        update_at_each_batch: Whether to send the policy's weights to the workers before every batch, even after you
            have called `update_policy_weights_`.
        timeout: The most seconds that a worker may take to build its env, or to collect a batch. After that it
            counts as stuck. By default there is no limit.
        max_restarts: How many dead or stuck workers to replace, before that is an error.
        use_buffers: Accepted for TorchRL's sake, and ignored.
        trust_policy: Accepted for TorchRL's sake, and ignored.
        compile_policy: Accepted for TorchRL's sake, and ignored. Workers record and replay the policy by
            themselves.
        cudagraph_policy: Accepted for TorchRL's sake, and ignored.
        no_cuda_sync: Accepted for TorchRL's sake, and ignored.
        num_threads: Accepted for TorchRL's sake, and ignored.
        num_sub_threads: Accepted for TorchRL's sake, and ignored. Each worker has one torch thread.
    """

    _is_synchronous = True

    def __init__(
        self,
        create_env_fn: EnvSource | Sequence[EnvSource],
        policy: Callable[..., Any] | None = None,
        *,
        policy_factory: PolicyFactory | Sequence[PolicyFactory] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        num_workers: int | None = None,
        device: Device | Sequence[Device] = None,
        storing_device: Device = None,
        policy_device: Device | Sequence[Device] = None,
        env_device: Device | Sequence[Device] = None,
        create_env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        set_truncated: bool = False,
        replay_buffer: Any = None,
        extend_buffer: bool = True,
        trajs_per_batch: int | None = None,
        traj_format: str | None = None,
        auto_register_policy_transforms: bool | None = None,
        cat_results: str | int | None = None,
        update_at_each_batch: bool = False,
        timeout: float | None = None,
        max_restarts: int = 0,
        use_buffers: bool | None = None,
        trust_policy: bool | None = None,
        compile_policy: bool | Mapping[str, Any] | None = None,
        cudagraph_policy: bool | Mapping[str, Any] | None = None,
        no_cuda_sync: bool = False,
        num_threads: int | None = None,
        num_sub_threads: int = 1,
    ) -> None:
        listed = len(create_env_fn) if isinstance(create_env_fn, Sequence) else 1
        self.num_workers = whole_number(
            "The number of workers", listed if num_workers is None else num_workers, 1
        )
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
            workers=self.num_workers,
        )
        if cat_results not in (None, "stack", 0, -1) or not (self._is_synchronous or cat_results is None):
            raise ValueError(
                f"cat_results is 'stack', 0 or -1, for workers that collect together, not {cat_results!r}."
            )
        if isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, policy.parameters())):
            raise ValueError(
                "The policy has layers that have not yet inferred their size, so each worker would draw weights of "
                "its own. Call it once first, as in policy(env.reset()), or give the sizes."
            )
        self.policy, self.cat_results, self.update_at_each_batch = policy, cat_results, update_at_each_batch
        place: Any = device if storing_device is None else storing_device
        self.storing_device = (
            None if place is None or isinstance(place, (list, tuple)) else torch.device(place)
        )
        each: dict[str, Any] = {
            "create_env_fn": create_env_fn,
            "create_env_kwargs": create_env_kwargs,
            "device": device,
        }
        each |= {"policy_device": policy_device, "env_device": env_device, "policy_factory": policy_factory}
        options = [
            {name: _own(name, value, worker, self.num_workers) for name, value in each.items()}
            | {"policy": policy, "max_frames_per_traj": max_frames_per_traj, "set_truncated": set_truncated}
            | {"reset_at_each_iter": reset_at_each_iter, "exploration_type": exploration_type}
            | {"auto_register_policy_transforms": auto_register_policy_transforms}
            for worker in range(self.num_workers)
        ]
        self._workers = range(self.num_workers)
        self._weights: Frame = {}  # the latest update
        self._shared_weights: Any = None
        self._weights_lock = threading.Lock()  # after start(), one thread updates them and another sends them
        self._has_factory = policy_factory is not None
        self._follows_policy = isinstance(policy, nn.Module)  # until it is told when to update
        self._outdated: set[int] = set()
        self._unused_ids = [0] * self.num_workers
        self._asked: dict[int, bool] = {}  # the workers that are collecting, and whether at random
        self._ready: deque[Batch] = deque()
        self._normalizers = learning_normalizers(create_env_fn)
        self._pool = self._make_pool([f"worker {worker}" for worker in self._workers], timeout, max_restarts)
        with self._closing_on_error():
            host = partial(CollectorHost, self.num_workers, Registrations(), bool(self._normalizers))
            sizes = self._pool.start(
                [partial(host, worker, self._placed(worker, options[worker])) for worker in self._workers]
            )
            if len(set(sizes)) > 1:
                raise ValueError(
                    f"The workers' envs have the batch sizes {list(map(tuple, sizes))}. Give all the same."
                )
            self._round_batch_to(sizes[0].numel() * (self.num_workers if self._is_synchronous else 1))

    def update_policy_weights_(self, policy_or_weights: Any = None) -> None:
        """Send weights and buffers to every worker, which takes them between two batches.

        Until you first call this, the policy's own are sent before every batch. After that they are sent only when
        you call it, unless ``update_at_each_batch`` is set.

        Args:
            policy_or_weights: A module, a TensorDict or a state dict. The default is the collector's ``policy``.
        """
        self._refuse_if_closed()
        self._follows_policy = False
        if policy_or_weights is not None or isinstance(self.policy, nn.Module):
            self._publish(self.policy if policy_or_weights is None else policy_or_weights)
        elif self._has_factory:
            raise ValueError(
                "The workers made their own policies. Give update_policy_weights_ the weights to use."
            )
        elif self.policy is not None and not hasattr(self.policy, "_drawn_specs"):
            warnings.warn(
                "This collector's policy is no nn.Module, so the workers keep the copy that they started with. "
                "To update its weights, make it a module, such as a TensorDictModule.",
                stacklevel=2,
            )

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        seed = checked_seed(seed)
        self._idle_workers(keep_batches=False)
        with self._closing_on_error():
            following = self._pool.set_seed(seed, static_seed)
        # Not the seed itself, which the first worker's stream starts from.
        torch.manual_seed(derive_seed(seed, "learner"))
        return following

    def reset(self) -> None:
        """Start new episodes with the next batch."""
        for worker in self._idle_workers(keep_batches=False):
            self._ask(worker, "reset")

    def state_dict(self) -> dict[str, Any]:
        workers = [self._ask(worker, "save") for worker in self._idle_workers(keep_batches=True)]
        return {
            **super().state_dict(),
            "policy_state_dict": saved_weights(self.policy),
            "update": {
                "weights": self._weights,
                "outdated": sorted(self._outdated | self._pool.replaced),
                "follows": self._follows_policy,
            },
            "workers": workers,
            "statistics": [normalizer.get_extra_state() for normalizer in self._normalizers],
            "unused_traj_ids": list(self._unused_ids),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if len(state_dict["workers"]) != self.num_workers:
            raise ValueError(
                f"The state is of {len(state_dict['workers'])} workers, and this has {self.num_workers}."
            )
        super().load_state_dict(state_dict)
        messages = set()
        for worker in self._idle_workers(keep_batches=False):
            messages.update(self._ask(worker, "load", state_dict["workers"][worker]))
        for normalizer, state in zip(self._normalizers, state_dict.get("statistics", []), strict=True):
            normalizer.set_extra_state(state)
        self._unused_ids = list(state_dict["unused_traj_ids"])
        if state_dict["policy_state_dict"] is not None:
            load_weights(self.policy, state_dict["policy_state_dict"])
        update = state_dict["update"]
        self._weights, self._shared_weights = update["weights"], self._pool.share(update["weights"])
        self._outdated, self._follows_policy = set(update["outdated"]), update["follows"]
        if not self._is_synchronous:
            self.reset()
            messages = {
                "Asynchronous collection depends on timing, so it goes on with new episodes, and not exactly."
            }
        for message in messages:
            warnings.warn(message, stacklevel=2)

    def _dump_videos(self, step: int) -> None:
        for worker in self._idle_workers(keep_batches=True):
            self._ask(worker, "dump_videos", step)

    def _close(self, close_env: bool) -> None:
        self.closed = True
        self._ready.clear()
        self._pool.close()

    def _make_pool(self, names: list[str], timeout: float | None, max_restarts: int) -> Pool:
        raise NotImplementedError

    def _placed(self, worker: int, options: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords of a worker's `Collector`, with devices that the worker has."""
        return options

    def _collect(self, at_random: bool) -> Batch:
        if self._follows_policy or (self.update_at_each_batch and isinstance(self.policy, nn.Module)):
            self._publish(self.policy)
        with self._closing_on_error():
            return self._collect_together(at_random) if self._is_synchronous else self._collect_first_ready()

    def _collect_together(self, at_random: bool) -> Batch:
        for worker in self._workers:
            self._request(worker, at_random)
        replies = dict(self._answer() for _ in self._workers)
        return self._joined([replies[worker] for worker in self._workers], self.cat_results)

    def _collect_first_ready(self) -> Batch:
        self._keep_busy()
        if not self._ready:
            self._ready.append(self._joined([self._answer()[1]], 0))
            self._keep_busy()
        return self._ready.popleft()

    def _keep_busy(self) -> None:
        """Give each idle worker a batch to collect. One each bounds how stale a batch can be."""
        for worker in self._workers:
            ahead = len(self._asked) + len(self._ready)
            frames = self._frames + ahead * self.frames_per_batch
            if (
                worker not in self._asked
                and ahead <= self.num_workers
                and not 0 <= self.total_frames <= frames
            ):
                self._request(worker, frames < self.init_random_frames)

    def _request(self, worker: int, at_random: bool) -> None:
        frames = self.frames_per_batch // (self.num_workers if self._is_synchronous else 1)
        with self._weights_lock:
            weights = self._shared_weights if worker in self._outdated | self._pool.replaced else None
            self._outdated.discard(worker)
        self._pool.send(
            worker,
            "collect",
            frames,
            at_random,
            self._unused_ids[worker],
            self._kept,
            self._capture,
            [normalizer._shared_state() for normalizer in self._normalizers],
            arrays=weights,
        )
        self._pool.replaced.discard(worker)
        self._asked[worker] = at_random

    def _answer(self) -> tuple[int, Reply]:
        """Return the next whole batch. A lost worker's replacement collects it again from its start."""
        while True:
            worker, reply = self._pool.receive(self._asked)  # in the order asked, so that none is starved
            if reply is None:
                self._request(worker, self._asked[worker])
                continue
            del self._asked[worker]
            self._unused_ids[worker] = reply[0][2]
            return worker, reply

    def _joined(self, replies: list[Reply], how: str | int | None) -> Batch:
        (size, groups, *_), first = replies[0]
        for worker, ((*_, reports), columns) in enumerate(replies):
            for normalizer, report in zip(self._normalizers, reports, strict=True):
                normalizer._add_report(report)  # here, in the workers' order, so that timing changes nothing
            for key in first.keys() | columns.keys():
                if key not in first or key not in columns or first[key].shape != columns[key].shape:
                    raise SpecError(
                        f"key {key!r} differs between workers 0 and {worker}. Give all the same specs."
                    )
        stacks, dim = how in (None, "stack"), len(size) - 1 if how == -1 else 0
        size = (len(replies), *size) if stacks else (*size[:dim], len(replies) * size[dim], *size[dim + 1 :])
        values = {}
        for key in first:
            parts = [columns[key] for _, columns in replies]
            column = arrays.concatenate([part[None] for part in parts] if stacks else parts, dim)
            if column.dtype != object:
                column = to_device(torch.as_tensor(column), self.storing_device or torch.device("cpu"))
            values[key] = column
        return Batch(values, size, groups, len(size) - 1)

    def _publish(self, source: Any) -> None:
        weights = weights_of(source)
        policy = self.policy if isinstance(self.policy, nn.Module) else None
        if policy is None and not self._has_factory:
            raise no_weights_error(self.policy)
        if (
            policy is not None
            and source is not policy
            and (wrong := weights.keys() ^ policy.state_dict().keys())
        ):
            raise KeyError(f"The weights and the policy differ in the keys {sorted(wrong)}.")
        copies: Frame = {name: host_array(value) for name, value in weights.items()}
        copies = {
            name: v.copy() if isinstance(v, np.ndarray) else copy.deepcopy(v) for name, v in copies.items()
        }
        modes = [] if policy is None else [module.training for module in policy.modules()]
        with self._weights_lock:
            self._weights = {**copies, TRAINING: modes}
            self._shared_weights, self._outdated = self._pool.share(self._weights), set(self._workers)

    def _idle_workers(self, keep_batches: bool) -> range:
        """Wait for the batches that are under way, and return every worker."""
        self._require_idle()
        with self._closing_on_error():
            while self._asked:
                self._ready.append(self._joined([self._answer()[1]], 0))
        if not keep_batches:
            self._ready.clear()
        return self._workers

    def _ask(self, worker: int, method: str, *args: Any) -> Any:
        with self._closing_on_error():
            return self._pool.call(worker, method, *args)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close(close_env=True)
            raise


def _own(name: str, value: Any, worker: int, count: int) -> Any:
    """Return a worker's entry of a list, or the one value that serves all."""
    if not isinstance(value, (list, tuple)):
        return value
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries for {count} workers. Give one, or one for each.")
    return value[worker]
