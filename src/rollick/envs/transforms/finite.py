"""A check for NaNs and infinities."""

import numpy as np
import torch

from rollick._core import arrays
from rollick._core.keys import join, path_of
from rollick._core.layout import Frame
from rollick.envs.transforms.base import Transform


class FiniteTensorDictCheck(Transform):
    """Raises `ValueError` if any value is a NaN or an infinity, except the placeholders of an env that resets itself.

    It needs no arguments, and checks every key whatever ``in_keys`` says.
    """

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        for key, value in frame.items():
            if key == "next" or not (arrays.dtype_of(value) or torch.bool).is_floating_point:
                continue
            is_finite = value.isfinite() if isinstance(value, torch.Tensor) else np.isfinite(value)
            if arrays.all_true(is_finite):
                continue
            path = path_of(key)
            for depth in () if path[-1] == "reward" else range(len(path)):
                if (unseen := frame.get(join(path[:depth], "placeholder"))) is not None:
                    is_finite = arrays.where(unseen, arrays.full_like(is_finite, True), is_finite)
            if not arrays.all_true(is_finite):
                raise ValueError(f"key {key!r} holds a NaN or an infinity: {value}.")
        return frame
