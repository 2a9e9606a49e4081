"""What the modules in ``rows/`` are written with.

A contender is a name and a function of no arguments. Each name gets a process of its own, except that
forms of one peer, such as "torchrl:loop" and "torchrl:vec", share one; a target for "torchrl" is then held
against the fastest form. Every process imports the module of rows, so import a peer inside its function.
"""

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from types import MappingProxyType

from benchmarks.remote import Library

ROLLICK = Library("rollick")
TORCHRL = Library("torchrl")

DEVICE = os.environ.get("BENCH_DEVICE", "cpu")
"""Where rows should put their networks and data."""

LEVEL = 0.95
"""The target for "level with the peer" and "no slower beyond noise"."""

COMPILED_PEERS = ("sbx", "rejax", "rltools")
"""The contenders that run in an environment of their own, and on the CPU only."""


class Skip(Exception):
    """Raised by a contender that cannot run on this machine, with the reason."""


class Miss(Exception):
    """Raised by a contender that ran but fell short, as in the return that it reached."""


def targets_on(device, targets):
    """Return the targets whose peers can run on ``device``."""
    return {peer: ratio for peer, ratio in targets.items() if device == "cpu" or peer not in COMPILED_PEERS}


def family(contender):
    """Return the peer that a contender is a form of."""
    return contender.partition(":")[0]


def both(function, *args, **kwargs):
    """Return rollick and TorchRL as contenders that each run ``function(lib, *args, **kwargs)``."""
    return {lib.__name__: partial(function, lib, *args, **kwargs) for lib in (ROLLICK, TORCHRL)}


@dataclass
class _Contest:
    name: str
    contenders: dict[str, Callable]
    targets: dict[str, float] = field(default_factory=dict)
    """The least ratio of a peer's cost to ours: 4 is four times as fast, 0.5 is within twice its cost."""
    _: KW_ONLY
    suite: str = "main"
    """``make bench`` runs "main". The others are "compiled" and "long"."""
    timeout: float = 120
    """Seconds after which one set-up, round or measurement counts as hung."""
    pinned: bool = False
    """Start a new process on one core for each contender. A `Row` then records its start-up too."""


@dataclass(kw_only=True)
class Row(_Contest):
    """A timed row. Each contender returns the callable to time, or yields it and then cleans up."""

    check: Callable
    """Is given the result of each contender's first call, and raises or returns False if that is wrong."""
    unit: str = "call"
    per_call: int = 1
    """How many of ``unit`` one call does."""
    seconds: float = 1.0
    """How long to time each contender for, unless the ratio is clear sooner or stays close to its target."""
    multiprocess: bool = False
    """Work goes on in other threads or processes: use the wall clock, and freeze those whose turn it is not."""


@dataclass(kw_only=True)
class Measure(_Contest):
    """A row whose contenders take their own measurement, and return a number or ``(number, remark)``."""

    unit: str
    at_most: float | None = None
    at_least: float | None = None
    """This bound and ``at_most`` are on rollick's number."""
    repeats: int = 1
    """The turns to take. While a target is undecided, a row that repeats takes up to twice as many."""


@dataclass
class GeometricMean:
    """A summary: the geometric mean of our ratio to ``peer``, over the area's rows that match a pattern."""

    name: str
    patterns: list[str]
    peer: str
    at_least: float
    suite: str = "main"

    unit = "×"
    targets = MappingProxyType({})
