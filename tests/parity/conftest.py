"""TorchRL as an oracle. A program is a function of ``lib``, which stands for either library.

TorchRL runs in one process of its own, on the tensordict that it requires.
"""

import pytest

from benchmarks.remote import TORCHRL_DIRECTORY, Remote
from tests.parity.oracle import assert_same, run_seeded


@pytest.fixture(scope="session")
def oracle():
    """Return a function that gives TorchRL's result for ``program(lib, *args)``."""
    remote = Remote(source=TORCHRL_DIRECTORY)
    yield lambda program, *args: remote.call(run_seeded, "torchrl", program, args)
    remote.close()


@pytest.fixture
def assert_parity(oracle):
    """Return a function that asserts the same result from both libraries, and returns rollick's."""

    def compare(program, *args, **tolerances):
        theirs = oracle(program, *args)  # first, since our run may write to the arguments
        ours = run_seeded("rollick", program, args)
        assert_same(ours, theirs, **tolerances)
        return ours

    return compare
