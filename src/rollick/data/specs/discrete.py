"""Specs of choices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._core.checks import whole_number
from rollick._core.compat.torch import require
from rollick.data.specs.base import Device, Reshape, Shape, TensorSpec, size_of


@dataclass(frozen=True)
class Choices:
    """The domain of one discrete choice: the whole numbers from 0 to ``n - 1``.

    Attributes:
        n: The number of options.
    """

    n: int


CategoricalBox = Choices


class Maskable(TensorSpec):
    """A choice whose options a mask can rule out. A mask's last dimension runs over the options."""

    mask: Tensor | None = None

    def update_mask(self, mask: Tensor | None) -> None:
        """Allow only the options where ``mask`` is true, or all of them if it is None.

        The mask is boolean, and its last dimension runs over the options. `rand`, `is_in` and `project` obey
        it.
        """
        if mask is not None:
            if mask.dtype != torch.bool:
                raise ValueError(f"A mask has the dtype torch.bool, not {mask.dtype}.")
            needed = self._mask_shape()
            try:
                mask = mask.expand(torch.broadcast_shapes(mask.shape, needed)).clone()
            except RuntimeError:
                raise RuntimeError(f"A mask of shape {tuple(mask.shape)} does not fit {needed}.") from None
        self.mask = mask

    def _mask_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _draw(self, size: torch.Size, generator: torch.Generator | None) -> Tensor:
        return self._draw_allowed(size, generator, self.mask)

    def _draw_allowed(
        self, size: torch.Size, generator: torch.Generator | None, mask: Tensor | None
    ) -> Tensor:
        raise NotImplementedError

    def _holds(self, val: Tensor) -> bool:
        return bool((self._project(val) == val).all())

    def _change_tensors(self, reshape: Reshape) -> None:
        if self.mask is not None:
            self.mask = reshape(self.mask).to(self.device, copy=True)


class Categorical(Maskable):
    """A choice among ``n`` options, given as an index from 0 to ``n - 1``.

    Args:
        n: The number of options.
        shape: The shape of a tensor of such indices. The default is a scalar.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the indices. ``torch.bool`` suits a flag, with ``n=2``.
        mask: True for each allowed option, as in `update_mask`. By default all are allowed.
    """

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__(shape, device, dtype)
        self.space = _choices(n)
        self.update_mask(mask)

    @property
    def n(self) -> int:
        """The number of options."""
        return self.space.n

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Return the indices ``val`` as one-hot vectors. With ``safe``, first check that they are in the spec."""
        if safe:
            self.assert_is_in(val)
        return OneHot(self.n)._encode(val)

    def to_one_hot_spec(self) -> OneHot:
        """Return the spec of the same choices as one-hot vectors."""
        return OneHot(self.n, (*self.shape, self.n), self.device, mask=self.mask)

    def _mask_shape(self) -> tuple[int, ...]:
        return (*self.shape, self.n)

    def _draw_allowed(
        self, size: torch.Size, generator: torch.Generator | None, mask: Tensor | None
    ) -> Tensor:
        return _draw_indices(self.n, size, generator, mask).to(self.dtype)

    def _project(self, val: Tensor) -> Tensor:
        return _nearest_index(val, self.n, self.mask)

    def _domain(self) -> dict[str, Any]:
        return {"n": self.n, "mask": self.mask}

    def _change_tensors(self, reshape: Reshape) -> None:
        super()._change_tensors(lambda mask: torch.stack([reshape(part) for part in mask.unbind(-1)], -1))


class Binary(Categorical):
    """Several flags, each 0 or 1.

    It is a `Categorical` with two options for each flag, so its attribute ``n`` is always 2.

    Args:
        n: The number of flags. Give this, or ``shape``, or both.
        shape: The shape of the flags, which ends in ``n``. The default is ``(n,)``.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the flags, such as ``torch.bool``.
    """

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise TypeError("Binary needs n or a shape.")
        super().__init__(2, shape if n is None else _ending_in(n, shape, "Binary"), device, dtype)

    def _domain(self) -> dict[str, Any]:
        return {"mask": self.mask}


class OneHot(Maskable):
    """A choice among ``n`` options, given as a vector that is true only at the chosen index.

    Args:
        n: The number of options.
        shape: The shape of the vectors, which ends in ``n``. The default is ``(n,)``.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the vectors.
        mask: True for each allowed option, as in `update_mask`. By default all are allowed.
    """

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.bool,
        *,
        mask: Tensor | None = None,
    ) -> None:
        self.space = _choices(n)
        super().__init__(_ending_in(n, shape, "OneHot"), device, dtype)
        self.update_mask(mask)

    @property
    def n(self) -> int:
        """The number of options."""
        return self.space.n

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return super().to_numpy(val, safe).argmax(-1)

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Return the one-hot vectors ``val`` as indices. With ``safe``, first check that they are in the spec."""
        if safe:
            self.assert_is_in(val)
        return val.long().argmax(-1)

    def to_categorical_spec(self) -> Categorical:
        """Return the spec of the same choices as indices."""
        return Categorical(self.n, self.shape[:-1], self.device, mask=self.mask)

    def _mask_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def _draw_allowed(
        self, size: torch.Size, generator: torch.Generator | None, mask: Tensor | None
    ) -> Tensor:
        return self._one_hot(_draw_indices(self.n, size[:-1], generator, mask))

    def _project(self, val: Tensor) -> Tensor:
        scores = val.float()
        if self.mask is not None:
            scores = torch.where(self.mask.to(val.device), scores, -torch.inf)
        return self._one_hot(scores.argmax(-1))

    def _encode(self, val: Tensor) -> Tensor:
        if ((val < 0) | (val >= self.n)).any():
            raise ValueError(f"OneHot({self.n}) encodes indices from 0 to {self.n - 1}, not {val.tolist()}.")
        return self._one_hot(val)

    def _one_hot(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self.n, device=index.device)).to(self.dtype)

    def _domain(self) -> dict[str, Any]:
        return {"n": self.n, "mask": self.mask}

    def _change_tensors(self, reshape: Reshape) -> None:
        if self.shape[-1:] != (self.n,):
            raise ValueError(f"The last dimension of OneHot({self.n}) holds its options, and cannot change.")
        super()._change_tensors(reshape)


class MultiCategorical(Maskable):
    """Several choices, given as one index for each, like Gymnasium's ``MultiDiscrete``.

    Args:
        nvec: The number of options of each choice.
        shape: The shape of the indices, which ends in the number of choices. The default is the shape of
            ``nvec``.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the indices.
        mask: True for each allowed option. Its last dimension has the options of the first choice, then those
            of the second, and so on.
    """

    def __init__(
        self,
        nvec: Sequence[int] | np.ndarray | Tensor | int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
        mask: Tensor | None = None,
    ) -> None:
        counts = torch.atleast_1d(
            nvec if isinstance(nvec, Tensor) else torch.from_numpy(np.array(nvec))
        ).long()
        _choices(int(counts.min()))
        size = counts.shape if shape is None else _ending_in(counts.shape[-1], shape, "MultiCategorical")
        super().__init__(size, device, dtype)
        self.nvec = counts.expand(size).to(self.device).clone()
        self.update_mask(mask)

    @property
    def space(self) -> list[Choices]:
        """The options of each choice along the last dimension."""
        return [Choices(n) for n in self.nvec.reshape(-1, self.shape[-1]).amax(0).tolist()]

    def to_one_hot(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Return the indices ``val`` as one-hot vectors, laid end to end.

        With ``safe``, first check that they are in the spec.
        """
        if safe:
            self.assert_is_in(val)
        return self.to_one_hot_spec()._encode(val)

    def to_one_hot_spec(self) -> MultiOneHot:
        """Return the spec of the same choices as one-hot vectors, joined."""
        nvec = [choices.n for choices in self.space]
        if (self.nvec.cpu() != torch.tensor(nvec)).any():
            raise ValueError(
                f"MultiOneHot has the same options in each row, and the rows of {self!r} differ."
            )
        return MultiOneHot(nvec, self._mask_shape(), self.device, mask=self.mask)

    def _mask_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-1], sum(choices.n for choices in self.space))

    def _draw_allowed(
        self, size: torch.Size, generator: torch.Generator | None, mask: Tensor | None
    ) -> Tensor:
        if mask is None:
            share = torch.rand(size, dtype=torch.float64, generator=generator, device="cpu")
            return (share * self.nvec.cpu()).to(torch.int64).to(self.dtype)
        parts = [_draw_indices(part.shape[-1], size[:-1], generator, part) for part in self._split(mask)]
        return torch.stack(parts, -1).to(self.dtype)

    def _project(self, val: Tensor) -> Tensor:
        if self.mask is None:
            return _nearest_index(val, int(self.nvec.max()), None).minimum(self.nvec.to(val.device) - 1)
        pairs = zip(val.unbind(-1), self._split(self.mask), strict=True)
        return torch.stack([_nearest_index(index, mask.shape[-1], mask) for index, mask in pairs], -1)

    def _split(self, mask: Tensor) -> Sequence[Tensor]:
        return mask.split([choices.n for choices in self.space], -1)

    def _domain(self) -> dict[str, Any]:
        return {"nvec": self.nvec, "mask": self.mask}

    def _change_tensors(self, reshape: Reshape) -> None:
        before = self.nvec.shape
        self.nvec = reshape(self.nvec).to(self.device).clone()
        if self.mask is not None:
            options = [
                reshape(option.unsqueeze(-1).expand(before))[..., 0] for option in self.mask.unbind(-1)
            ]
            self.update_mask(torch.stack(options, -1).to(self.device))


class MultiOneHot(Maskable):
    """Several choices, given as one-hot vectors that are laid end to end.

    Args:
        nvec: The number of options of each choice.
        shape: The shape of the joined vectors, which ends in ``sum(nvec)``. The default has that one
            dimension.
        device: Where the spec's values are made. By default, torch's default device.
        dtype: The dtype of the vectors.
        mask: True for each allowed option, laid out like the vectors.
    """

    def __init__(
        self,
        nvec: Sequence[int],
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.bool,
        *,
        mask: Tensor | None = None,
    ) -> None:
        self.space = [_choices(n) for n in nvec]
        self.nvec = [choices.n for choices in self.space]
        if not self.nvec:
            raise ValueError("MultiOneHot needs at least one choice in nvec.")
        super().__init__(_ending_in(sum(self.nvec), shape, "MultiOneHot"), device, dtype)
        self.update_mask(mask)

    def to_categorical(self, val: Tensor, safe: bool | None = None) -> Tensor:
        """Return the index of each choice in ``val``. With ``safe``, first check that it is in the spec."""
        if safe:
            self.assert_is_in(val)
        return torch.stack([part.argmax(-1) for part in val.float().split(self.nvec, -1)], -1)

    def to_categorical_spec(self) -> MultiCategorical:
        """Return the spec of the same choices as indices."""
        return MultiCategorical(self.nvec, (*self.shape[:-1], len(self.nvec)), self.device, mask=self.mask)

    def to_numpy(self, val: Tensor, safe: bool | None = None) -> Any:
        return self.to_categorical(val, safe).cpu().numpy()

    def _mask_shape(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def _draw_allowed(
        self, size: torch.Size, generator: torch.Generator | None, mask: Tensor | None
    ) -> Tensor:
        masks = [None] * len(self.nvec) if mask is None else mask.split(self.nvec, -1)
        pairs = zip(self.nvec, masks, strict=True)
        return self._one_hot([_draw_indices(n, size[:-1], generator, allowed) for n, allowed in pairs])

    def _project(self, val: Tensor) -> Tensor:
        scores = val if self.mask is None else torch.where(self.mask.to(val.device), val.float(), -torch.inf)
        return self._one_hot(self.to_categorical(scores).unbind(-1))

    def _encode(self, val: Tensor) -> Tensor:
        if val.shape[-1:] != (len(self.nvec),) or ((val < 0) | (val >= val.new_tensor(self.nvec))).any():
            raise ValueError(f"MultiOneHot encodes one index below each of {self.nvec}, not {val.tolist()}.")
        return self._one_hot(val.unbind(-1))

    def _one_hot(self, indices: Sequence[Tensor]) -> Tensor:
        pairs = zip(indices, self.nvec, strict=True)
        parts = [index.unsqueeze(-1) == torch.arange(n, device=index.device) for index, n in pairs]
        return torch.cat(parts, -1).to(self.dtype)

    def _domain(self) -> dict[str, Any]:
        return {"nvec": self.nvec, "mask": self.mask}

    def _change_tensors(self, reshape: Reshape) -> None:
        if self.shape[-1:] != (sum(self.nvec),):
            raise ValueError(
                f"The last dimension of MultiOneHot({self.nvec}) holds its options, and cannot change."
            )
        super()._change_tensors(reshape)


def _choices(n: int) -> Choices:
    return Choices(whole_number("The number of options", n))


def _ending_in(length: int, shape: Shape | None, name: str) -> torch.Size:
    size = size_of(shape) or size_of(length)
    if size[-1] != length:
        raise ValueError(f"The shape of this {name} must end in {length}, and {tuple(size)} does not.")
    return size


def _draw_indices(
    n: int, size: Sequence[int], generator: torch.Generator | None, mask: Tensor | None
) -> Tensor:
    if mask is None:
        return torch.randint(n, tuple(size), generator=generator, device="cpu")
    mask = mask.cpu()
    require(
        mask.any(-1).all(), "A mask rules out every option of a choice. Leave at least one true.", ValueError
    )
    noise = torch.rand(torch.broadcast_shapes((*size, n), mask.shape), generator=generator, device="cpu")
    return torch.where(mask, noise, -1.0).argmax(-1)


def _nearest_index(val: Tensor, n: int, mask: Tensor | None) -> Tensor:
    index = (val.round().clamp(0, n) if val.is_floating_point() else val).long().clamp(0, n - 1)
    if mask is None:
        return index
    distance = (index.unsqueeze(-1) - torch.arange(n, device=val.device)).abs()
    return torch.where(mask.to(val.device), distance, n).argmin(-1)
