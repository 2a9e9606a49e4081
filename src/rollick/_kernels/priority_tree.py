"""A float64 tree of sums and minima over the masses of a buffer's slots.

``nodes`` holds the levels end to end, from the slots (at ``starts[0]``) to the root (at ``starts[-2]``), and
then the minima of all levels but the first, in the same order. An empty slot has mass 0, which minima skip.
A parent is always recomputed from its children, so rounding errors never build up.
"""

import numpy as np

from rollick._kernels.jit import kernel

FAN = 8  # the children of a node fill one cache line, and the tree adds only 2/7 to the masses


@kernel
def set_masses(nodes: np.ndarray, starts: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    """Give ``slots`` their ``masses``. The last of several for one slot wins."""
    for place in range(len(slots)):
        nodes[slots[place]] = masses[place]
    to_minima = starts[-1] - starts[1]
    changed, count = slots.copy(), len(slots)
    for level in range(1, len(starts) - 1):
        count = _to_parents(changed, count, (starts[level] - starts[level - 1]) // FAN)
        to_child_minima = to_minima if level > 1 else 0
        for place in range(count):
            first = starts[level - 1] + changed[place] * FAN
            total, least = 0.0, np.inf
            for child in range(FAN):
                total += nodes[np.uint64(first + child)]
                minimum = nodes[np.uint64(first + child + to_child_minima)]
                least = min(least, minimum if minimum > 0 else np.inf)
            nodes[starts[level] + changed[place]] = total
            nodes[starts[level] + changed[place] + to_minima] = least


@kernel
def _to_parents(changed: np.ndarray, count: int, parents: int) -> int:
    """Replace the first ``count`` nodes in ``changed`` by their parents, and return how many those are."""
    if count >= parents:
        for parent in range(parents):
            changed[parent] = parent
        return parents
    kept = 0
    for place in range(count):
        parent = changed[place] // FAN
        if kept == 0 or parent != changed[kept - 1]:
            changed[kept] = parent
            kept += 1
    return kept


@kernel
def find_slots(nodes: np.ndarray, starts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the slot at each fraction of the total mass, which must be positive."""
    targets = fractions * nodes[starts[-2]]
    found = np.zeros(len(targets), np.int64)
    first_masses, sums = np.empty(len(targets)), np.zeros(FAN)
    for level in range(len(starts) - 3, -1, -1):
        # Reading each node's first child in a loop of its own lets the cache misses of all draws overlap.
        for draw in range(len(targets)):
            first_masses[draw] = nodes[np.uint64(starts[level] + found[draw] * FAN)]
        for draw in range(len(targets)):
            first, target = starts[level] + found[draw] * FAN, targets[draw]
            sums[1] = running = first_masses[draw]
            chosen = int(running <= target)
            for child in range(1, FAN - 1):
                running += nodes[np.uint64(first + child)]
                sums[child + 1] = running
                chosen += running <= target
            while nodes[np.uint64(first + chosen)] == 0:  # rounding has carried the target past the last mass
                chosen -= 1
            found[draw] = found[draw] * FAN + chosen
            targets[draw] = target - sums[chosen]
    return found
