"""Where the episodes in a ring begin and end, kept up at a cost in proportion to what is written."""

import numpy as np
import torch

from rollick.data.replay_buffers.samplers.base import fractions


class _Queue:
    """The first and last positions of finished episodes, in the order in which they ended."""

    def __init__(self) -> None:
        self._bounds = np.empty((2, 16), np.int64)
        self._head = self._tail = 0

    @property
    def bounds(self) -> np.ndarray:
        return self._bounds[:, self._head : self._tail]

    def drop_before(self, position: int) -> None:
        self._head += int(self.bounds[1].searchsorted(position))

    def push(self, bounds: np.ndarray) -> None:
        count = bounds.shape[1]
        if self._tail + count > self._bounds.shape[1]:
            kept = self.bounds
            self._bounds = np.empty((2, 2 * (kept.shape[1] + count)), np.int64)
            self._head, self._tail = 0, kept.shape[1]
            self._bounds[:, : self._tail] = kept
        self._bounds[:, self._tail : self._tail + count] = bounds
        self._tail += count


class EpisodeIndex:
    """The episodes of ``lanes`` envs, from position ``start`` on. An env's steps lie ``lanes`` apart."""

    def __init__(self, start: int, lanes: int) -> None:
        self.lanes = lanes
        self.stop = start + lanes
        self._latest_firsts = np.arange(start, self.stop)  # of each env's latest episode
        self._queues = {1: _Queue()}  # by the least length of their episodes

    def extend(self, begins: np.ndarray, oldest: int) -> None:
        """Add steps, of which ``begins[step, env]`` says whether it starts an episode."""
        envs, steps = np.nonzero(begins.T)
        if len(envs):
            firsts = self.stop + steps * self.lanes + envs
            same_env = envs[1:] == envs[:-1]
            earlier = self._latest_firsts[envs]
            earlier[1:][same_env] = firsts[:-1][same_env]
            np.maximum.at(self._latest_firsts, envs, firsts)
            finished = np.stack([earlier, firsts - self.lanes])[:, firsts.argsort()]
            for length, queue in self._queues.items():
                queue.drop_before(oldest + (length - 1) * self.lanes)
                queue.push(self._at_least(length, finished))
        self.stop += begins.size

    def choose(
        self, count: int, length: int, oldest: int, generator: torch.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw among the episodes with ``length`` steps stored: their first stored positions, and lengths."""
        finished, latest = self._long_enough(length, oldest)
        chosen = (fractions(count, generator) * (finished.shape[1] + latest.shape[1])).astype(np.int64)
        is_latest = chosen >= finished.shape[1]
        bounds = np.empty((2, count), np.int64)
        bounds[:, ~is_latest] = finished[:, chosen[~is_latest]]
        bounds[:, is_latest] = latest[:, chosen[is_latest] - finished.shape[1]]
        return self._stored(bounds, oldest)

    def every(self, length: int, oldest: int) -> np.ndarray:
        """Return all that `choose` draws among, oldest first, as an array of two rows."""
        episodes = np.stack(self._stored(np.concatenate(self._long_enough(length, oldest), 1), oldest))
        return episodes[:, episodes[0].argsort()]

    def _long_enough(self, length: int, oldest: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of the finished episodes with ``length`` steps stored, and of the open ones."""
        finished, latest = self._finished(length, oldest), self._at_least(length, self._latest(oldest))
        if not finished.size and not latest.size:
            firsts, lasts = np.concatenate([self._finished(1, oldest), self._latest(oldest)], 1)
            longest = (lasts - np.maximum(firsts, oldest)).max() // self.lanes + 1
            raise RuntimeError(
                f"No stored episode is long enough for a slice of length {length}: the longest has {longest} "
                "steps. Use shorter slices, or strict_length=False."
            )
        return finished, latest

    def _stored(self, bounds: np.ndarray, oldest: int) -> tuple[np.ndarray, np.ndarray]:
        firsts = np.maximum(bounds[0], oldest + bounds[0] % self.lanes)
        return firsts, (bounds[1] - firsts) // self.lanes + 1

    def _finished(self, length: int, oldest: int) -> np.ndarray:
        if length not in self._queues:
            if len(self._queues) > 4:
                self._queues = {1: self._queues[1]}
            self._queues[length] = _Queue()
            self._queues[length].push(self._at_least(length, self._queues[1].bounds))
        # Overwriting shortens the episodes that ended first, so those now too short are the queue's head.
        self._queues[length].drop_before(oldest + (length - 1) * self.lanes)
        return self._queues[length].bounds

    def _latest(self, oldest: int) -> np.ndarray:
        envs = np.arange(self.lanes)
        return np.array([np.maximum(self._latest_firsts, oldest + envs), self.stop - self.lanes + envs])

    def _at_least(self, length: int, bounds: np.ndarray) -> np.ndarray:
        return bounds[:, bounds[1] - bounds[0] >= (length - 1) * self.lanes]
