"""Random streams. Each is hashed from a seed, since ``seed + i`` makes neighbouring runs share streams."""

import operator
import zlib
from typing import Any

import numpy as np
import torch


def checked_seed(seed: Any) -> int:
    """Return ``seed`` as a Python int, which is all that some simulators take."""
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(f"A seed is a whole number, not {seed!r}.") from None
    if not 0 <= number < 2**64:
        raise ValueError(f"A seed lies between 0 and 2**64 - 1, and {number} does not.")
    return number


def derive_seed(seed: int, *stream: str | int) -> int:
    """Return the seed of a named stream, such as ``derive_seed(seed, "worker", 3)``.

    It has 31 bits, which every simulator accepts.
    """
    words = [zlib.crc32(part.encode()) if isinstance(part, str) else part for part in stream]
    return int(np.random.SeedSequence(checked_seed(seed), spawn_key=words).generate_state(1)[0] >> 1)


def seed_chain(seed: int, count: int) -> list[int]:
    """Return ``seed`` and its ``count`` successors: one seed for each row of a batch, and the next unused.

    Each is hashed from the one before, as ``seed = env.set_seed(seed)`` does for a list of envs.
    """
    seed = checked_seed(seed)
    seeds = {seed: None}
    while len(seeds) <= count:
        seed = derive_seed(seed, "next")
        while seed in seeds:  # a chain of 31-bit hashes loops after some 50,000 links
            seed = derive_seed(seed, "row", len(seeds))
        seeds[seed] = None
    return list(seeds)


def fresh_seed() -> int:
    """Return a seed for a stream that was given none, so that ``torch.manual_seed`` governs it."""
    return int(torch.randint(2**31, (), device="cpu"))
