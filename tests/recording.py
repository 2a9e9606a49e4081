"""A stand-in for a recorder, which refuses whatever a recording could not replay."""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

SIZED_BY_DATA = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero"}


def refuse(*_, **__):
    raise AssertionError("A value was read into Python.")


class Recording(TorchDispatchMode):
    """Notes the name of each operation that is not a view in ``operations``."""

    def __enter__(self):
        self.operations, self.patches = [], ExitStack()
        for name in ("numpy", "tolist", "__array__"):
            self.patches.enter_context(mock.patch.object(torch.Tensor, name, refuse))
        return super().__enter__()

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if name in SIZED_BY_DATA:
            refuse()
        if not operation.is_view:
            self.operations.append(name)
        return operation(*args, **(kwargs or {}))
