"""Windows of consecutive steps."""

from contextlib import suppress
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rollick._core.checks import whole_number
from rollick._core.keys import Key, join, sibling
from rollick.data.replay_buffers.samplers.base import Draw, Sampler, fractions
from rollick.data.replay_buffers.samplers.episodes import EpisodeIndex
from rollick.data.replay_buffers.storages.ring import Storage

_USUAL_TRAJ_KEYS: list[Key] = [("collector", "traj_ids"), "episode"]
_STEPS_AT_ONCE = 2**16


class SliceSampler(Sampler):
    """Draws slices, each of consecutive steps from one episode, and lays them end to end in a flat batch.

    It chooses an episode uniformly, and then a start within it. An episode ends where ``traj_key`` changes,
    where ``end_key`` is true, and before a step whose ``"is_init"`` is true. If only ``traj_key`` is given,
    it alone decides. If the steps hold ``"is_init"``, it is set on each slice's first step, so that a
    recurrent network in recurrent mode starts from the state stored there.

    Args:
        num_slices: How many slices a batch has. Give either this or ``slice_len``. The batch size counts
            steps, and must be a multiple of the one that is given.
        slice_len: How many steps a slice has.
        end_key: The flag of an episode's last step. The default is ``("next", "done")``, if that is stored.
        traj_key: The id of each step's episode. The default is ``("collector", "traj_ids")``, or else
            ``"episode"``, if either is stored.
        cache_values: Accepted for TorchRL's sake. Episodes are always indexed as they are written.
        truncated_key: The flag to set on each slice's last step, together with the ``"done"`` beside it. None
            leaves the flags as they were stored. A plain `ReplayBuffer` with no transforms gives these flags
            only in the info of ``sample(return_info=True)``.
        strict_length: Skip episodes that are shorter than a slice. With False they are taken whole, and the
            batch is shorter.
        compile: Accepted for TorchRL's sake, and changes nothing.
        use_gpu: Accepted for TorchRL's sake, and changes nothing.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rollick.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
        >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=SliceSampler(slice_len=4))
        >>> steps = TensorDict(count=torch.arange(30), episode=torch.arange(30) // 10, batch_size=30)
        >>> indices = buffer.extend(steps)
        >>> buffer.sample(8).reshape(2, 4)["count"].diff()  # two slices, each of consecutive steps
        tensor([[1, 1, 1],
                [1, 1, 1]])
    """

    kind = "slices"
    _shown: ClassVar[tuple[str, ...]] = ("num_slices", "slice_len", "traj_key", "end_key", "strict_length")

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        end_key: Key | None = None,
        traj_key: Key | None = None,
        cache_values: bool = False,
        truncated_key: Key | None = ("next", "truncated"),
        strict_length: bool = True,
        compile: bool | dict = False,
        use_gpu: bool | torch.device = False,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise TypeError(
                "Give SliceSampler either num_slices or slice_len. The batch size sets the other."
            )
        self.num_slices = None if num_slices is None else whole_number("num_slices", num_slices)
        self.slice_len = None if slice_len is None else whole_number("slice_len", slice_len)
        self.end_key, self.traj_key, self.truncated_key = (
            None if key is None else join(key) for key in (end_key, traj_key, truncated_key)
        )
        self.strict_length = strict_length
        self._episodes: EpisodeIndex | None = None
        self._version = (-1, -1)

    def follow(self, storage: Storage) -> None:
        if len(storage):
            with suppress(KeyError):  # the write itself is sound, so the error waits for the next sample
                self._indexed(storage)

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        count, length = self._divide(batch_size)
        least = length if self.strict_length else 1
        firsts, stored = self._indexed(storage).choose(count, least, storage.oldest, generator)
        return self._windows(storage, firsts, stored, length, generator)

    def _windows(
        self,
        storage: Storage,
        firsts: np.ndarray,
        stored: np.ndarray,
        length: int,
        generator: torch.Generator,
    ) -> Draw:
        """Draw a slice from each of the episodes that have these first positions and lengths."""
        lengths = np.minimum(stored, length)
        offsets = (fractions(len(firsts), generator) * (stored - lengths + 1)).astype(np.int64)
        return self._slices(storage, firsts + offsets * storage.lanes, lengths)

    def _slices(self, storage: Storage, starts: np.ndarray, lengths: np.ndarray) -> Draw:
        steps = np.arange(lengths.item(lengths.argmax()))
        slots = (starts[:, None] + steps * storage.lanes)[steps < lengths[:, None]] % storage.capacity
        flags = _end_flags(storage, self.truncated_key, slots, lengths) if self.truncated_key else {}
        for key, is_init in storage.read_leaves(["is_init"], slots).items():
            is_init[lengths.cumsum() - lengths] = True
            flags[key] = torch.from_numpy(is_init)
        return Draw(slots, flags)

    def _divide(self, batch_size: int) -> tuple[int, int]:
        name, given = ("num_slices", self.num_slices) if self.num_slices else ("slice_len", self.slice_len)
        assert given is not None
        if batch_size % given:
            raise RuntimeError(f"The batch size, {batch_size}, must be divisible by {name}={given}.")
        return (given, batch_size // given) if self.num_slices else (batch_size // given, given)

    def _indexed(self, storage: Storage) -> EpisodeIndex:
        lanes, episodes = storage.lanes, self._episodes
        # Whether a step begins an episode depends on the step before, so that must still be stored.
        if (
            episodes is None
            or self._version != (storage.era, storage.edits)
            or episodes.stop <= storage.oldest
        ):
            self._begins(storage, storage.oldest, storage.oldest + lanes)  # checks the keys
            episodes = self._episodes = EpisodeIndex(storage.oldest, lanes)
            self._version = (storage.era, storage.edits)
        while episodes.stop < storage.written:
            stop = min(episodes.stop + max(_STEPS_AT_ONCE // lanes, 1) * lanes, storage.written)
            episodes.extend(self._begins(storage, episodes.stop - lanes, stop), storage.oldest)
        return episodes

    def _begins(self, storage: Storage, start: int, stop: int) -> np.ndarray:
        """Tell for each step after the one at ``start``, and each env, whether an episode begins there."""
        traj_keys = [self.traj_key] if self.traj_key else _USUAL_TRAJ_KEYS
        end_keys = [self.end_key] if self.end_key else [] if self.traj_key else [("next", "done")]
        keys = [*traj_keys, *end_keys, "is_init"] if end_keys else traj_keys
        found = storage.read_leaves(keys, np.arange(start, stop) % storage.capacity)
        missing = [key for key in (self.traj_key, self.end_key) if key and key not in found]
        if missing or not found:
            names = " or ".join(map(repr, missing or [*traj_keys, *end_keys]))
            raise KeyError(
                f"SliceSampler cannot tell where episodes end: the stored items have no {names}. "
                "Give it a traj_key or an end_key that they have."
            )
        if storage.item_dims:
            raise KeyError(
                "SliceSampler needs single steps, and the stored items have batch dimensions of their own. "
                "Store [envs, steps] batches with LazyTensorStorage(ndim=2)."
            )
        shape = ((stop - start) // storage.lanes, storage.lanes, -1)
        begins = np.zeros((shape[0] - 1, storage.lanes), bool)
        for ids in [found[key].reshape(shape) for key in traj_keys if key in found][:1]:
            begins |= (ids[1:] != ids[:-1]).any(-1)
        for ends in [found[key].reshape(shape) for key in end_keys if key in found]:
            begins |= ends[:-1].any(-1)
        if "is_init" in found:  # one rollout may follow another that stopped in mid-episode
            begins |= found["is_init"].reshape(shape)[1:].any(-1)
        return begins


def _end_flags(
    storage: Storage, truncated_key: Key, slots: np.ndarray, lengths: np.ndarray
) -> dict[Key, Tensor]:
    """Return the stored done flags, with a truncation on the last step of each slice."""
    keys = [truncated_key, sibling(truncated_key, "done"), sibling(truncated_key, "terminated")]
    found = {key: flag.astype(bool, copy=False) for key, flag in storage.read_leaves(keys, slots).items()}
    unset = np.zeros(next(iter(found.values())).shape if found else (len(slots), 1), bool)
    truncated, done = found.get(keys[0], unset.copy()), found.get(keys[1], unset)
    terminated = found[keys[2]] if keys[2] in found else done & ~truncated
    truncated[lengths.cumsum() - 1] = True
    flags = (truncated, done | truncated | terminated, terminated)
    return {key: torch.from_numpy(flag) for key, flag in zip(keys, flags, strict=True)}
