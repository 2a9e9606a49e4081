"""Columns in a memory-mapped file, for more items than memory holds."""

import mmap
import tempfile
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from rollick._core.keys import Key
from rollick._core.saving.disk import require_free_space, reserve
from rollick._core.saving.files import PathLike
from rollick.data.replay_buffers.storages.columns import LazyTensorStorage

FILE_NAME = "rollick-storage.bin"


class LazyMemmapStorage(LazyTensorStorage):
    """A `LazyTensorStorage` that keeps its tensors in a memory-mapped file, so it can hold more than memory does.

    The whole file is reserved at the first write. It is scratch space, which cannot be opened again. To save
    the items, use the buffer's ``dumps``.

    Args:
        max_size: The most items to keep. After that, each new item replaces the oldest.
        scratch_dir: The folder for the file. By default it is a temporary file, which disappears with the
            storage.
        device: ``"cpu"`` or ``"auto"``, which mean the same here. Any other device is refused.
        ndim: How many leading dimensions of a write count items. With 2, a write has the shape
            ``[envs, steps]``, each env's steps stay in order, and ``max_size`` counts the steps of all envs
            together.
        existsok: Replace the file that another storage has left in ``scratch_dir``, rather than raise an
            error. The other storage's items are not taken over.
        compilable: Accepted for TorchRL's sake, and changes nothing.
    """

    def __init__(
        self,
        max_size: int,
        *,
        scratch_dir: PathLike | None = None,
        device: torch.device | str = "cpu",
        ndim: int = 1,
        existsok: bool = False,
        compilable: bool = False,
    ) -> None:
        if device != "auto" and torch.device(device).type != "cpu":
            raise ValueError(
                f"A memory-mapped file is on the CPU, not on {device}. Use LazyTensorStorage(device=...), or "
                "move batches with transform=lambda batch: batch.to(device)."
            )
        super().__init__(max_size, ndim=ndim)
        self.scratch_dir = None if scratch_dir is None else Path(scratch_dir).absolute()
        self.existsok = existsok
        self._has_file = False

    def _reserve(self, sizes: dict[Key, int], device: torch.device) -> dict[Key, Tensor]:
        *starts, total = accumulate((size + -size % 64 for size in sizes.values()), initial=0)
        memory = self._map(max(total, 1), is_named=self.scratch_dir is not None)
        self._has_file = True
        places = zip(sizes.items(), starts, strict=True)
        return {key: torch.from_numpy(memory[start : start + size]) for (key, size), start in places}

    def _map(self, nbytes: int, is_named: bool) -> np.ndarray:
        """Return the bytes of a new file. One with no name disappears with them."""
        folder = self.scratch_dir or Path(tempfile.gettempdir())
        require_free_space(folder, nbytes)
        folder.mkdir(parents=True, exist_ok=True)
        with (
            self._new_file(folder)
            if is_named
            else tempfile.TemporaryFile(prefix="rollick-", dir=folder) as file
        ):
            try:
                reserve(file, nbytes)
                return np.frombuffer(mmap.mmap(file.fileno(), nbytes), np.uint8)
            except OSError:
                if is_named:
                    (folder / FILE_NAME).unlink()
                raise

    def _new_file(self, folder: Path) -> IO[bytes]:
        path = folder / FILE_NAME
        if self.existsok or self._has_file:
            path.unlink(missing_ok=True)  # whoever maps the old file keeps it
        try:
            return open(path, "x+b")
        except FileExistsError:
            raise RuntimeError(
                f"Another storage has used {self.scratch_dir}: {FILE_NAME} already exists there. Choose "
                "another scratch_dir, or pass existsok=True to replace it."
            ) from None
