"""Numbers that a schedule may change, kept in buffers so that recorded and compiled code sees each change."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.compat.torch import buffer_table, is_tracing


class WithCoefficients(nn.Module):
    """A module that takes ``module.name = 0.1`` for any of its buffers, and writes the number into it."""

    _MIRRORED: tuple[str, ...] = ()
    """Attributes that are Python numbers, each with a copy in a buffer that is not saved."""

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Real) and not isinstance(value, bool):
            if name in buffer_table(self):
                self._set_coefficient(name, float(value))
                return
            if name in self._MIRRORED:
                self._write_buffer(f"_{name}_mirror", float(value), persistent=False)
        super().__setattr__(name, value)

    def _set_coefficient(self, name: str, number: float) -> None:
        """Take a new value for a buffer. A subclass adds its checks here."""
        self._write_buffer(name, number)

    def _write_buffer(self, name: str, number: float, persistent: bool = True) -> None:
        buffer = buffer_table(self).get(name)
        if buffer is None:
            self.register_buffer(name, torch.tensor(number, device=self._device()), persistent)
        else:
            buffer.detach().fill_(number)

    def _mirrored(self, name: str) -> float | Tensor:
        """Return one of `_MIRRORED`: the number, or its buffer where a recording would freeze the number."""
        number = getattr(self, name)
        return (
            buffer_table(self)[f"_{name}_mirror"]
            if is_tracing() and not isinstance(number, Tensor)
            else number
        )

    def _device(self) -> torch.device | None:
        return next((tensor.device for tensor in (*self.parameters(), *self.buffers())), None)
