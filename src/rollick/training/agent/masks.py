"""Which of the agent's options are allowed, from the observations that are called ``action_mask``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rollick._core.keys import Key, Path, path_of
from rollick.envs.libs._masks import MASK
from rollick.training.agent.actions import Actions, Choices
from rollick.training.agent.specs import EnvSpecs
from rollick.training.settings.revisions import Revision


class ActionMask:
    """Joins the env's masks into one flag for each option, choice after choice.

    An env gives either one mask with all the flags in a row, or a group with a mask for each part of the action.
    A part that has no mask is free.
    """

    def __init__(self, specs: EnvSpecs, actions: Actions, rules: Revision) -> None:
        self._dims = [len(spec.shape) for spec in specs.observations.values()]
        self._pieces: list[tuple[int | None, int]] = []  # an observation's position, or None, and its flags
        self.covers_combinations = False
        """Whether there is a flag for each combination of the choices, which must then be chosen as one."""
        masks = {
            key: (position, spec.shape.numel())
            for position, (key, spec) in enumerate(specs.observations.items())
            if MASK in path_of(key)
        }
        whole = [key for key in masks if path_of(key)[-1] == MASK]
        if actions.entry_options and whole:
            self._read_whole(whole[-1], *masks[whole[-1]], actions, rules)
        elif actions.entry_options and masks and not rules.joins_action_parts:
            self._read_parts(masks, specs, actions)

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def __call__(self, observations: Sequence[Tensor], actions: Actions) -> Tensor:
        """Return ``[..., sum(actions.options)]`` flags."""
        some = observations[0]
        batch = some.shape[: some.ndim - self._dims[0]]
        pieces = [
            some.new_ones((*batch, size), dtype=torch.bool)
            if position is None
            else observations[position].bool().reshape(*batch, size)
            for position, size in self._pieces
        ]
        mask = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        if actions.options == actions.entry_options or self.covers_combinations:
            return mask
        joint, *others = mask.split(actions.entry_options, -1)
        for other in others:
            joint = (joint.unsqueeze(-1) & other.unsqueeze(-2)).flatten(-2)
        return joint

    def _read_whole(self, key: Key, position: int, size: int, actions: Actions, rules: Revision) -> None:
        options = actions.entry_options
        fits_combinations = size == math.prod(options) and not actions.numbers
        if size != sum(options) and not fits_combinations:
            raise _misfit([key], size, options)
        self.covers_combinations = fits_combinations and (size != sum(options) or rules.joins_action_parts)
        self._pieces = [(position, size)]

    def _read_parts(self, masks: dict[Key, tuple[int, int]], specs: EnvSpecs, actions: Actions) -> None:
        unused = dict(masks)
        for action_key, part in zip(specs.actions, actions.parts, strict=True):
            if not isinstance(part, Choices):
                continue
            name = _after("action", action_key)
            own = [key for key in masks if _after(MASK, key)[: len(name)] == name]
            pieces: list[tuple[int | None, int]] = [unused.pop(key) for key in own]
            flags = sum(size for _, size in pieces)
            if own and flags != sum(part.options):
                raise _misfit(own, flags, part.options)
            self._pieces += pieces or [(None, sum(part.options))]
        if unused:
            raise ValueError(
                f"The masks {list(unused)} belong to no discrete part of the action, which has "
                f"{list(specs.actions)}. Give each mask its part's name."
            )


def _after(group: str, key: Key) -> Path:
    path = path_of(key)
    return path[path.index(group) + 1 :] if group in path else path


def _misfit(keys: list[Key], flags: int, options: list[int]) -> ValueError:
    choices = f"{options[0]} options" if len(options) == 1 else f"choices of {options} options"
    return ValueError(
        f"The action mask {', '.join(map(repr, keys))} has {flags} entries, but the action has {choices}. "
        f"Give a flag for each option, {sum(options)} in a row."
    )
