"""Stacks of the latest observations, live or from stored steps."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.batch import Batch, sequence_ends, step_numbers, time_dim_of
from rollick._core.checks import whole_number
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame, Layout
from rollick.data.specs import Bounded, TensorSpec
from rollick.envs._engine.snapshots import copied
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import filler, image_of, map_outputs
from rollick.envs.transforms.base import Keys, Transform


class CatFrames(Transform):
    """Stacks the latest ``N`` observations of an episode, oldest first, so that a policy can see motion.

    It also works on stored steps that follow each other, such as a `SliceSampler`'s. Time is then the dimension
    named ``"time"``, or else the last. To stack a key under ``"next"`` as well, name it in ``in_keys``.

    Args:
        N: How many observations a stack has.
        dim: The existing dimension to join them along, counted from the end, such as -3 for a picture's colours.
        in_keys: What to stack. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        padding: What fills the stack at an episode's start: ``"same"`` repeats the first observation, and
            ``"constant"`` uses ``padding_value``.
        padding_value: The constant for that padding.
        done_key: For stored steps, the flag under ``"next"`` that ends an episode. The default is ``"done"``.
    """

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Keys = None,
        out_keys: Keys = None,
        padding: str = "same",
        padding_value: float = 0,
        *,
        done_key: Key | None = None,
    ) -> None:
        if dim >= 0 or padding not in ("same", "constant"):
            raise ValueError(
                "CatFrames takes a dim counted from the end, such as -1, and the padding "
                f"'same' or 'constant', not {dim} and {padding!r}."
            )
        super().__init__(in_keys or ["pixels"], out_keys)
        self.N = whole_number("N", N)
        self.dim, self.padding, self.padding_value = dim, padding, padding_value
        self.done_key = join(done_key or "done")
        # Kept here, since a later transform may change the stacks in the steps.
        self._stacks: Frame = {}

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.batch_dims:
            raise ValueError("CatFrames needs stored steps in a row. Sample them with a SliceSampler.")
        time = time_dim_of(tensordict)
        age = self._age(tensordict, time)
        stacks = {}
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            path = path_of(key)
            if path[0] == "next" and path[1:] in tensordict:
                earlier = self._history(tensordict[path[1:]], age, time)[1:]
                stacks[out_key] = torch.cat([*earlier, tensordict[key]], self.dim)
            else:
                stacks[out_key] = torch.cat(self._history(tensordict[key], age, time), self.dim)
        return tensordict.update(stacks)

    def _age(self, steps: TensorDictBase, time: int) -> Tensor:
        """Return how many steps of its episode stand before each step."""
        done = steps.get(join("next", self.done_key))
        if done is None:
            raise KeyError(f"CatFrames needs {join('next', self.done_key)!r} to tell where episodes end.")
        batch = Batch.of(steps)
        begins, place = sequence_ends(batch, self.done_key).roll(1, time), step_numbers(batch, done.device)
        age = place - (place * begins).cummax(time).values
        if (index := steps.get("index")) is not None:  # from a replay buffer, whose ring wraps to 0
            slot = index.reshape(*steps.batch_size, -1)[..., 0]
            if ((age > 0) & (slot != slot.roll(1, time) + 1) & (slot != 0)).any():
                raise ValueError(
                    "CatFrames would stack steps that do not follow each other. Sample with a SliceSampler."
                )
        return age

    def _history(self, values: Tensor, age: Tensor, time: int) -> list[Tensor]:
        history = [values]
        for back in range(1, self.N):
            padding = history[0] if self.padding == "same" else torch.full_like(values, self.padding_value)
            history.insert(0, arrays.where(age >= back, values.roll(back, time), padding))
        return history

    def _transform_specs(self, specs: SpecSet) -> None:
        def stacked(spec: TensorSpec) -> TensorSpec:
            if spec.ndim + self.dim < len(specs.batch_size):
                raise ValueError(
                    f"CatFrames cannot join values of shape {tuple(spec.shape)} along {self.dim}. "
                    "Put an UnsqueezeTransform first."
                )
            if self.padding == "constant":
                filler(self, self.padding_value, spec.dtype)
            if isinstance(spec, Bounded) and self.padding == "constant":
                low, high = spec.low.clamp(max=self.padding_value), spec.high.clamp(min=self.padding_value)
                spec = Bounded(low, high, spec.shape, spec.device, spec.dtype)
            return image_of(spec, lambda value: torch.cat([value] * self.N, self.dim))

        map_outputs(self, specs, stacked)

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        result = fresh.copy()
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if key not in fresh:
                raise KeyError(f"CatFrames reads {key!r}, but a reset gives only {list(fresh)}.")
            value, mask = fresh[key], layout.reset_mask(request, key)
            padding = value if self.padding == "same" else arrays.full_like(value, self.padding_value)
            stack = arrays.concatenate([*[padding] * (self.N - 1), value], self.dim)
            if mask is not None and key in self._stacks:
                stack = arrays.where(mask, stack, self._stacks[key])
            result[out_key] = self._stacks[key] = stack
        return result

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        result = after.copy()
        for key, out_key in zip(self.in_keys, self.out_keys, strict=True):
            if key not in self._stacks:
                raise RuntimeError("CatFrames has not seen this episode start. Call reset before step.")
            result[out_key] = self._stacks[key] = self._pushed(self._stacks[key], after[key])
        return result

    def _pushed(self, stack: Array, value: Array) -> Array:
        newer = (..., slice(value.shape[self.dim], None), *[slice(None)] * (-self.dim - 1))
        return arrays.concatenate([arrays.like(stack, value)[newer], value], self.dim)

    def _save_state(self) -> Any:
        return copied(self._stacks)

    def _load_state(self, state: Any) -> bool:
        self._stacks = copied(state)
        return True
