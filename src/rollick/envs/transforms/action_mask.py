"""Random actions that keep to the env's own rules."""

import torch

from rollick._core import arrays
from rollick._core.keys import Key, join
from rollick._core.layout import Frame, Layout
from rollick.data.specs.discrete import Maskable
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms.base import Transform


class ActionMask(Transform):
    """Makes random actions, and the action's spec, obey a mask of legal actions that the env gives.

    It does not change a policy's actions, so a policy must read the mask itself.

    Args:
        action_key: The action to mask. Its spec must be a choice, such as `Categorical` or `OneHot`.
        mask_key: The observation that holds the mask, which is true for each legal option.
    """

    def __init__(self, action_key: Key = "action", mask_key: Key = "action_mask") -> None:
        super().__init__()
        self.action_key, self.mask_key = join(action_key), join(mask_key)

    def _transform_specs(self, specs: SpecSet) -> None:
        spec = specs.action.get(self.action_key)
        if not isinstance(spec, Maskable):
            raise ValueError(
                f"ActionMask needs a choice, such as Categorical or OneHot, at {self.action_key!r}, "
                f"and the actions are {specs.action!r}."
            )
        if self.mask_key not in specs.observation:
            known = specs.observation.keys(include_nested=True, leaves_only=True)
            raise KeyError(f"ActionMask reads {self.mask_key!r}, but the observations are {known}.")
        specs.action[self.action_key] = self._spec = spec.clone()
        specs.action_masks[self.action_key] = self.mask_key

    def _reset_frame(self, request: Frame | None, fresh: Frame, layout: Layout) -> Frame:
        self._show(layout.restore(request, fresh, request or {}))
        return fresh

    def _step_frame(self, frame: Frame, after: Frame, layout: Layout) -> Frame:
        self._show(after)
        return after

    def _show(self, frame: Frame) -> None:
        self._spec.update_mask(arrays.to_tensor(frame[self.mask_key]).to(torch.bool))
