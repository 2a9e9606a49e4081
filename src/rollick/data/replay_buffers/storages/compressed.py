"""A list storage that compresses each tensor of each item."""

import builtins
from collections.abc import Callable, Sequence
from compression import zstd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.tensordict import Values
from rollick.data.replay_buffers import forms
from rollick.data.replay_buffers.forms import Form
from rollick.data.replay_buffers.storages.lists import ListStorage
from rollick.data.replay_buffers.storages.ring import State

Packed = tuple[bytes, tuple[int, ...], torch.dtype]


class CompressedListStorage(ListStorage):
    """A `ListStorage` that compresses each tensor, which saves memory and costs time.

    Args:
        max_size: The most items to keep. After that, each new item replaces the oldest.
        compression_fn: A function from a tensor to a uint8 tensor. The default is Zstandard.
        decompression_fn: Undoes ``compression_fn``, so give both or neither. It is called with the uint8
            tensor and a dict of the ``"shape"``, ``"dtype"`` and ``"device"`` that the result should have.
        compression_level: Zstandard's level. A higher one compresses more, and takes longer.
        device: Where the tensors of a batch are put.
        compilable: Accepted for TorchRL's sake, and changes nothing.
    """

    kind = "compressed"

    def __init__(
        self,
        max_size: int,
        *,
        compression_fn: Callable[[Tensor], Tensor] | None = None,
        decompression_fn: Callable[[Tensor, dict[str, Any]], Tensor] | None = None,
        compression_level: int = 3,
        device: torch.device | str = "cpu",
        compilable: bool = False,
    ) -> None:
        if (compression_fn is None) != (decompression_fn is None):
            raise ValueError("Give both compression_fn and decompression_fn, or neither.")
        super().__init__(max_size, device=device)
        self.compression_fn, self.decompression_fn = compression_fn, decompression_fn
        self.compression_level = compression_level

    @staticmethod
    def to_bytestream(data_to_bytestream: Tensor | np.ndarray) -> builtins.bytes:
        """Return the bytes of ``data_to_bytestream``, a tensor or an array, in row-major order."""
        if isinstance(data_to_bytestream, np.ndarray):
            return data_to_bytestream.tobytes()
        try:
            return data_to_bytestream.numpy().tobytes()
        except (RuntimeError, TypeError):  # a gradient, another device, or a dtype that NumPy lacks
            flat = data_to_bytestream.detach().cpu().contiguous().view(-1)
            return flat.view(torch.uint8).numpy().tobytes()

    @staticmethod
    def from_bytestream(data: builtins.bytes, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the tensor that `to_bytestream` was given, on the CPU.

        Args:
            data: What `to_bytestream` returned.
            shape: The shape that the tensor had.
            dtype: The dtype that it had.
        """
        if not data:
            return torch.empty(shape, dtype=dtype)
        flat = torch.frombuffer(bytearray(data), dtype=dtype)
        return flat.view(*shape) if shape else flat[0]  # torch parses separate sizes faster than a sequence

    def ring_state(self) -> State:
        return super().ring_state() | {"codec": self._codec}

    def restore(self, state: State, chunks: Any) -> None:
        if state.get("codec", self._codec) != self._codec:
            raise ValueError(
                f"The saved items have {state['codec']} compression, and this storage has {self._codec}. "
                "Give it the compression_fn and decompression_fn of the saved one."
            )
        super().restore(state, chunks)

    @property
    def _codec(self) -> str:
        return "zstandard" if self.compression_fn is None else "custom"

    def _own(self, leaf: Any) -> Any:
        return leaf.detach() if isinstance(leaf, Tensor) else forms.copied(leaf)  # packing makes the copy

    def _check_loaded(self, form: Form, leaves: Values) -> None:
        shapes = {}
        for key, leaf in leaves.items():
            if not isinstance(leaf, np.ndarray):
                data, shape, dtype = leaf
                leaf = torch.empty(shape, dtype=dtype, device="meta")
                size = len(data) if self.compression_fn else zstd.get_frame_info(data).decompressed_size
                if self.compression_fn is None and size != leaf.nbytes:
                    raise ValueError(f"{size} bytes do not make a tensor of shape {list(shape)}")
            shapes[key] = leaf
        forms.check(form, shapes, ())

    def _pack(self, leaf: Any) -> Packed | np.ndarray:
        if not isinstance(leaf, Tensor):
            return leaf
        if self.compression_fn is None:
            data = zstd.compress(self.to_bytestream(leaf), self.compression_level)
        else:
            compressed = self.compression_fn(leaf)
            if not isinstance(compressed, Tensor) or compressed.dtype != torch.uint8:
                raise TypeError("compression_fn must return a tensor of dtype torch.uint8.")
            data = self.to_bytestream(compressed)
        return data, tuple(leaf.shape), leaf.dtype

    def _unpack(self, leaf: Packed | np.ndarray) -> Any:
        if isinstance(leaf, np.ndarray):
            return leaf
        data, shape, dtype = leaf
        if self.decompression_fn is None:
            tensor = self.from_bytestream(zstd.decompress(data), shape, dtype)
        else:
            metadata = {"type": "tensor", "shape": torch.Size(shape), "dtype": dtype, "device": self.device}
            tensor = self.decompression_fn(self.from_bytestream(data, (len(data),), torch.uint8), metadata)
        return tensor.to(self.device)

    def bytes(self) -> int:
        """Return the size of the compressed tensors."""
        return sum(len(leaf[0]) for _, row in self._items for leaf in row.values() if isinstance(leaf, tuple))
