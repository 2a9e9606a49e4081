"""Counts and sums over an episode. They live in the steps, so editing one in a TensorDict takes effect."""

from collections.abc import Sequence
from itertools import cycle

import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.keys import Key, is_within, key_list, path_of, sibling
from rollick._core.layout import Frame, Layout
from rollick.data.specs import Bounded, Unbounded
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import carry, put, refuse_to_replace
from rollick.envs.transforms.base import Keys, Transform


class StepCounter(Transform):
    """Counts each episode's steps, and can truncate it at a given length.

    The count is an observation beside each outermost ``done`` flag. A truncation also ends any agents within.

    Args:
        max_steps: The length at which an episode is truncated. By default there is no limit.
        truncated_key: The name of the flag that is set at that length.
        step_count_key: The name of the count.
        update_done: Whether reaching ``max_steps`` ends the episode, by setting ``truncated`` and ``done``. If not,
            it sets only ``truncated_key``, which must then have another name.
    """

    _reads_frame = True

    def __init__(
        self,
        max_steps: int | None = None,
        truncated_key: str = "truncated",
        step_count_key: str = "step_count",
        update_done: bool = True,
    ) -> None:
        if max_steps is not None and max_steps < 1:
            raise ValueError(f"max_steps is at least 1, or None for no limit, not {max_steps}.")
        if truncated_key == "truncated" and not update_done:
            raise ValueError(
                "A truncated step is always done. With update_done=False, name another truncated_key."
            )
        super().__init__()
        self.max_steps = max_steps
        self.truncated_key = truncated_key
        self.step_count_key = step_count_key
        self.update_done = update_done
        self._counts: list[tuple[Key, list[Key]]] = []

    def extra_repr(self) -> str:
        return "" if self.max_steps is None else f"max_steps={self.max_steps}"

    def _transform_specs(self, specs: SpecSet) -> None:
        names = dict.fromkeys([self.truncated_key, *(("truncated", "done") if self.update_done else ())])
        self._counts = []
        for done in specs.done_keys(outermost=True):
            group = path_of(done)[:-1]
            count = Bounded(0, self.max_steps or 2**63 - 1, specs.done[done].shape, dtype=torch.int64)
            refuse_to_replace(self, specs, sibling(done, self.step_count_key), "step_count_key")
            carry(specs, sibling(done, self.step_count_key), count)
            within = [key for key in specs.done_keys() if path_of(key)[: len(group)] == group]
            flags = [sibling(key, name) for key in within for name in names] if self.max_steps else []
            for flag in flags:
                specs.done[flag] = specs.done.get(flag, specs.done[sibling(flag, "done")])
            self._counts.append((sibling(done, self.step_count_key), flags))

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        counts = {key: layout.zeros(layout.observations[key]) for key, _ in self._counts}
        return {**layout.cleared_flags, **fresh, **counts}

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        after = {**layout.cleared_flags, **after} if self.max_steps else after.copy()
        for key, flags in self._counts:
            after[key] = count = carried_value(self, frame, key) + 1
            if flags and arrays.any_true(is_over := count >= self.max_steps):
                for flag in flags:
                    after[flag] = arrays.where(is_over, ~layout.cleared_flags[flag], after[flag])
        return after


class RewardSum(Transform):
    """Adds each episode's sum of rewards so far, as an observation. It works only in an env.

    On a step that ends an episode, ``("next", "episode_reward")`` is that episode's return.

    Args:
        in_keys: The rewards to sum. The default is all of the env's.
        out_keys: Where each sum goes. The default is beside its reward, with the prefix ``episode_``.
        reset_keys: The reset mask that starts each sum again, such as ``"_reset"``: one for all, or one for each.
            It must belong to the sum's own group or to one around it. By default, a sum starts again whenever its
            group is reset.
    """

    _reads_frame = True
    reset_keys: Sequence[Key] = ()

    def __init__(self, in_keys: Keys = None, out_keys: Keys = None, reset_keys: Keys = None) -> None:
        super().__init__(in_keys, out_keys)
        self.reset_keys = key_list(reset_keys)
        self._given = (list(self.in_keys), [] if out_keys is None else list(self.out_keys))

    def _transform_specs(self, specs: SpecSet) -> None:
        self.in_keys = self._given[0] or specs.reward.keys(include_nested=True, leaves_only=True)
        self.out_keys = self._given[1] or [
            sibling(key, f"episode_{path_of(key)[-1]}") for key in self.in_keys
        ]
        if len(self.in_keys) != len(self.out_keys):
            raise ValueError(f"RewardSum has the rewards {self.in_keys}, so it needs as many out_keys.")
        self._sums = list(zip(self.in_keys, self.out_keys, strict=True))
        self._check_reset_keys(specs)
        for in_key, out_key in self._sums:
            holders = specs.holding(in_key, ("reward", "observation"))
            if not holders:
                known = specs.reward.keys(include_nested=True, leaves_only=True)
                raise KeyError(f"RewardSum reads {in_key!r}, but the rewards are {known}.")
            reward = holders[0][in_key]
            refuse_to_replace(self, specs, out_key, "out_keys")
            # A sum soon outgrows a dtype of one or two bytes.
            wide = torch.float32 if reward.dtype.is_floating_point else torch.int64
            carry(
                specs,
                out_key,
                Unbounded(reward.shape, dtype=wide if reward.dtype.itemsize < 4 else reward.dtype),
            )

    def _check_reset_keys(self, specs: SpecSet) -> None:
        if len(self.reset_keys) not in (0, 1, len(self.out_keys)):
            raise ValueError(
                f"RewardSum has the sums {self.out_keys}. Give one of reset_keys, or one for each."
            )
        masks = [sibling(done, "_reset") for done in specs.done_keys()]
        for key, mask in zip(self.out_keys, cycle(self.reset_keys), strict=False):
            usable = [mask for mask in masks if is_within(key, path_of(mask)[:-1])] or masks
            if mask not in usable:
                raise KeyError(f"The sum {key!r} cannot start again on {mask!r}. Choose among {usable}.")

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        sums = {key: layout.zeros(layout.observations[key]) for key in self.out_keys}
        for key, mask in zip(self.out_keys, cycle(self.reset_keys), strict=False):
            if request is not None and mask in request and key in request:
                sums[key] = arrays.where(request[mask], sums[key], request[key])
        return {**fresh, **sums}

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        after = after.copy()
        for in_key, out_key in self._sums:
            after[out_key] = carried_value(self, frame, out_key) + after[in_key]
        return after

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        raise RuntimeError("RewardSum needs whole episodes, so it works only in an env. Put it there.")


class InitTracker(Transform):
    """Adds a flag that is true on each episode's first step, which recurrent modules need. It works only in an env.

    Args:
        init_key: The flag's name. It goes beside each outermost ``done`` flag.
    """

    def __init__(self, init_key: str = "is_init") -> None:
        if not isinstance(init_key, str):
            raise ValueError(f"init_key is one name, which goes beside each done flag, not {init_key!r}.")
        super().__init__()
        self.init_key = init_key
        self._flags: dict[Key, Key] = {}

    def _transform_specs(self, specs: SpecSet) -> None:
        self._flags = {sibling(done, self.init_key): done for done in specs.done_keys(outermost=True)}
        for key, done in self._flags.items():
            if specs.observation.get(key) != specs.done[done]:  # else it is an earlier tracker's flag
                refuse_to_replace(self, specs, key, "init_key")
            put(specs, specs.observation, key, specs.done[done])

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        return {**fresh, **{key: ~layout.cleared_flags[done] for key, done in self._flags.items()}}

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        return {**after, **{key: layout.cleared_flags[done] for key, done in self._flags.items()}}

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        raise RuntimeError("InitTracker needs to see the resets, so it works only in an env. Put it there.")


def carried_value(transform: Transform, frame: Frame, key: Key) -> Array:
    """Return what ``transform`` left in a step's input."""
    try:
        return frame[key]
    except KeyError:
        raise KeyError(
            f"{type(transform).__name__} reads {key!r} from each step's input, which lacks it. "
            "Step with what reset, step_mdp or step_and_maybe_reset returned."
        ) from None
