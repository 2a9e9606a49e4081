"""Run one program on rollick and on TorchRL, and compare what the two return."""

import random
from collections.abc import Mapping

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.utils import is_non_tensor

from benchmarks.remote import Library


def run_seeded(library, program, args):
    """Return ``program(lib, *args)``, from the same random state whichever the library."""
    lib = Library(library)
    if library == "torchrl":
        # Import before seeding, in case an import draws a number.
        for package in ("data", "envs", "modules", "objectives", "collectors"):
            getattr(lib, package)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return program(lib, *args)


def leaves(value, path="result"):
    """Return every tensor and plain value in ``value`` by its path, and each TensorDict's batch size."""
    if is_non_tensor(value):
        return {path: value.tolist()}
    found = {}
    if isinstance(value, TensorDictBase):
        found[f"{path}.batch_size"] = tuple(value.batch_size)
    if isinstance(value, (TensorDictBase, Mapping)):
        children = value.items()
    elif isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        children = enumerate(value)
    else:
        return {path: value}
    for key, child in children:
        found.update(leaves(child, f"{path}[{key!r}]"))
    return found


def assert_same(ours, theirs, *, atol=1e-6, rtol=1e-5):
    """Assert equal keys, shapes, dtypes and values, and list every difference."""
    ours, theirs = leaves(ours), leaves(theirs)
    differences = [f"{path}: only in rollick" for path in ours if path not in theirs]
    differences += [f"{path}: only in TorchRL" for path in theirs if path not in ours]
    for path in [path for path in ours if path in theirs]:
        mine, other = ours[path], theirs[path]
        if any(isinstance(side, (torch.Tensor, np.ndarray, float)) for side in (mine, other)):
            try:
                torch.testing.assert_close(mine, other, atol=atol, rtol=rtol, equal_nan=True)
            except (AssertionError, TypeError) as error:
                differences.append(f"{path}: {' '.join(str(error).split())}")
        elif mine != other:
            differences.append(f"{path}: {mine!r} in rollick, {other!r} in TorchRL")
    assert not differences, "rollick and TorchRL differ:\n" + "\n".join(differences)
