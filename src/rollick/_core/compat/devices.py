"""Devices that have no float64, such as Apple's MPS, where float32 stands in for it."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


def has_float64(device: torch.device) -> bool:
    """Tell whether a tensor on ``device`` can be float64."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def to_device(tensor: Tensor, device: torch.device, copy: bool = False) -> Tensor:
    """Return ``tensor`` on ``device``: as float32, if it is float64 and the device has none."""
    if tensor.dtype is torch.float64 and not has_float64(device):
        tensor = tensor.float()
    return tensor.to(device, copy=copy)


class Float64Buffers(nn.Module):
    """A module whose float64 buffers become float32 when it moves to a device that has no float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # torch calls this, and not `to`, on the children of a module that moves.
        if not has_float64(fn(torch.empty(0, device="cpu")).device):
            for name, buffer in list(self.named_buffers(recurse=False)):
                if buffer.dtype is torch.float64:
                    setattr(self, name, buffer.float())
        return super()._apply(fn, recurse)
