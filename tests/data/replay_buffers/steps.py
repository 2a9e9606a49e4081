"""Steps that tell their own history, and the storages that can hold them."""

import torch
from tensordict import TensorDict

from rollick.data import CompressedListStorage, LazyMemmapStorage, LazyTensorStorage, ListStorage

STORAGES = [ListStorage, CompressedListStorage, LazyTensorStorage, LazyMemmapStorage]


def steps(numbers, done=False):
    """Return steps with the batch shape of ``numbers``, which every leaf repeats."""
    number = torch.as_tensor(numbers, dtype=torch.int64)
    done = torch.as_tensor(done).bool().expand(number.shape).unsqueeze(-1)
    following = {"pixels": (number % 251).byte()[..., None, None].expand(*number.shape, 2, 3), "done": done}
    return TensorDict({"number": number, "next": following}, number.shape).clone()


def numbers_in(batch):
    """Return the numbers of ``batch`` after checking that no step is a mixture of two."""
    assert (batch["next", "pixels"] == (batch["number"] % 251)[..., None, None]).all()
    return batch["number"].tolist()
