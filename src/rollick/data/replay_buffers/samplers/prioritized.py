"""Prioritized experience replay (Schaul et al., 2015)."""

import functools
import math
import sys
from itertools import accumulate
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rollick._core.checks import whole_number
from rollick.data.replay_buffers.samplers.base import Draw, Sampler, fractions
from rollick.data.replay_buffers.storages.ring import State, Storage

_REDUCTIONS: dict[str, Any] = {
    "max": np.max,
    "min": np.min,
    "mean": np.mean,
    "median": lambda values, axis: np.quantile(values, 0.5, axis, method="lower"),  # as torch.median
}
_LARGEST_MASS = 1e290  # so that no sum of masses overflows


class PrioritizedSampler(Sampler):
    """Draws each item with a probability in proportion to ``(priority + eps) ** alpha``.

    A new item gets the highest priority seen so far, and at least 1. Each batch comes with a
    ``"priority_weight"`` for each item, ``(probability / least probability) ** -beta``, which is at most 1.
    This is the proportional variant in Schaul et al., 2016, "Prioritized Experience Replay".

    Args:
        max_capacity: The ``max_size`` of the buffer's storage, or more.
        alpha: How much priorities matter. With 0, all items are equally likely.
        beta: How fully ``"priority_weight"`` corrects for the unequal probabilities, from 0 (not at all) to
            1. Assign to ``sampler.beta`` to anneal it.
        eps: A small number added to each priority, so that every item can be drawn.
        dtype: The dtype of ``"priority_weight"``.
        reduction: How an item that is given several priorities, such as one for each agent, gets a single
            one: ``"max"``, ``"min"``, ``"mean"`` or ``"median"``.
    """

    kind = "prioritized"
    _shown: ClassVar[tuple[str, ...]] = ("alpha", "beta", "eps")

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        dtype: torch.dtype = torch.float32,
        reduction: str = "max",
    ) -> None:
        for name, value in {"alpha": alpha, "beta": beta, "eps": eps}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {value}.")
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}.")
        self.max_capacity = whole_number("max_capacity", max_capacity)
        self._alpha, self._eps, self.beta = float(alpha), float(eps), beta
        self.dtype, self.reduction = dtype, reduction
        self._era, self._seen = -1, 0
        self._highest = 1.0
        self._tree = _Tree(1)

    @property
    def alpha(self) -> float:
        """How much priorities matter. It is fixed, since it is applied when a priority is stored."""
        return self._alpha

    @property
    def eps(self) -> float:
        """What is added to each priority, so that every item can be drawn."""
        return self._eps

    @property
    def default_priority(self) -> float:
        """The priority of a new item."""
        return self._highest

    def check(self, storage: Storage) -> None:
        if self.max_capacity < storage.max_size < sys.maxsize:
            raise ValueError(
                f"The sampler has max_capacity={self.max_capacity}, and the storage has "
                f"max_size={storage.max_size}. Give both the same."
            )

    def follow(self, storage: Storage) -> None:
        if storage.era != self._era:
            self._era, self._seen, self._highest, self._tree = storage.era, 0, 1.0, _Tree(1)
        if self._seen == storage.written:
            return
        if len(storage) > self._tree.size:
            room = storage.capacity if storage.capacity < sys.maxsize else 2 * len(storage)
            self._tree = _Tree(room, self._tree.masses)
        for start in range(max(self._seen, storage.oldest), storage.written, 2**16):
            self.reset(np.arange(start, min(start + 2**16, storage.written)) % storage.capacity)
        self._seen = storage.written

    def draw(self, storage: Storage, batch_size: int, generator: torch.Generator) -> Draw:
        self.follow(storage)
        if self._tree.total <= 0:
            raise RuntimeError(
                "Every priority is 0, so no item can be drawn. Give the sampler an eps above 0."
            )
        slots = self._tree.find(fractions(batch_size, generator))
        return Draw(slots, {"priority_weight": self._weights(self._tree, slots)})

    def _weights(self, tree: "_Tree", slots: np.ndarray) -> Tensor:
        weights = (tree.least / tree.masses.take(slots)) ** float(self.beta)
        weights = torch.from_numpy(weights.astype(np.float32) if self.dtype is torch.float32 else weights)
        return weights if weights.dtype is self.dtype else weights.to(self.dtype)

    def checked(self, priority: Any, count: int) -> np.ndarray:
        """Return a valid priority for each of ``count`` items, given one for all or some for each."""
        if isinstance(priority, Tensor):
            priority = (priority.double() if priority.dtype == torch.bfloat16 else priority).numpy(force=True)
        values = np.asarray(priority, np.float64)
        if values.size == 1 or count == 0:
            values = np.full(count, values.flat[0] if values.size else 0.0)
        if count == 0:
            return values
        if values.size != count and count not in accumulate(values.shape, int.__mul__):
            raise ValueError(f"Priorities of shape {list(values.shape)} do not match {count} indices.")
        lowest, highest = values.item(values.argmin()), values.item(values.argmax())  # both find a NaN
        if not 0 <= lowest <= highest < math.inf:
            bad = highest if lowest >= 0 else lowest
            raise ValueError(
                f"A priority must be finite and not negative, and one is {bad}. Has the loss diverged?"
            )
        if highest > 1 and self._alpha * math.log(highest + self._eps) > math.log(_LARGEST_MASS):
            raise ValueError(f"The priority {highest} is too large to raise to alpha={self._alpha}.")
        if values.size == count:
            return values.reshape(count)
        return _REDUCTIONS[self.reduction](values.reshape(count, -1), 1)

    def update(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Give filled ``slots`` their `checked` priorities."""
        if len(slots):
            self._highest = max(self._highest, priorities.item(priorities.argmax()))
            self._tree.set(slots, (priorities + self._eps) ** self._alpha)

    def reset(self, slots: np.ndarray) -> None:
        """Give filled ``slots`` the priority of a new item."""
        self._tree.set(slots, np.full(len(slots), (self._highest + self._eps) ** self._alpha))

    def state(self, storage: Storage) -> State:
        self.follow(storage)
        settings = {"alpha": self._alpha, "beta": float(self.beta), "eps": self._eps}
        return settings | {
            "highest": self._highest,
            "masses": torch.from_numpy(self._tree.masses[: len(storage)]),
        }

    def check_state(self, state: State, size: int) -> None:
        masses = state["masses"].numpy()
        if not all(0 <= state[name] < math.inf for name in ("alpha", "beta", "eps", "highest")):
            raise ValueError("a setting of its sampler is negative or not finite")
        new_mass = (float(state["highest"]) + state["eps"]) ** state["alpha"]
        is_valid = masses.dtype == np.float64 and masses.shape == (size,) and new_mass <= _LARGEST_MASS
        if not is_valid or not ((masses >= 0) & (masses <= _LARGEST_MASS)).all():  # the kernels check nothing
            raise ValueError("its priorities do not fit its items")

    def restore(self, state: State, storage: Storage) -> None:
        self._alpha, self.beta, self._eps = state["alpha"], state["beta"], state["eps"]
        self._tree = _Tree(len(storage), state["masses"].numpy()[: len(storage)])
        self._era, self._seen, self._highest = storage.era, storage.written, state["highest"]


@functools.cache
def _kernels() -> ModuleType:
    from rollick._kernels import priority_tree

    return priority_tree


class _Tree:
    """Room for the masses of ``size`` slots, laid out as the kernels describe."""

    def __init__(self, size: int, masses: np.ndarray | None = None) -> None:
        fan = _kernels().FAN
        widths = [max(size + -size % fan, fan)]
        while widths[-1] > fan:
            parents = widths[-1] // fan
            widths.append(parents + -parents % fan)
        self.size = widths[0]
        self._starts = np.cumsum([0, *widths, 1])
        count = 2 * self._starts[-1] - self.size
        padded = np.zeros(count + fan)
        self._nodes = padded[-padded.ctypes.data % 64 // 8 :][:count]  # starts on a cache line
        if masses is not None:
            self.set(np.arange(len(masses)), masses)

    @property
    def masses(self) -> np.ndarray:
        return self._nodes[: self.size]

    @property
    def total(self) -> float:
        return self._nodes[self._starts[-2]]

    @property
    def least(self) -> float:
        return self._nodes[-1]

    def set(self, slots: np.ndarray, masses: np.ndarray) -> None:
        _kernels().set_masses(self._nodes, self._starts, np.ascontiguousarray(slots), masses)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        return _kernels().find_slots(self._nodes, self._starts, fractions)
