import sys

import pytest
import torch
from tensordict import TensorDict

from benchmarks.remote import RemoteError
from tests.parity.oracle import assert_same


def draws(lib, count):
    return TensorDict({"draws": torch.randn(count), "nested": {"name": "text"}}, [count])


def test_both_sides_start_from_the_same_random_state(assert_parity):
    assert assert_parity(draws, 3)["draws"].shape == (3,)


def test_the_oracle_is_torchrl_and_stays_in_its_own_process(oracle):
    assert oracle(lambda lib: lib.envs.utils.step_mdp.__module__).startswith("torchrl.")
    with pytest.raises(RemoteError, match="plain data"):
        oracle(lambda lib: lib.data.Unbounded(1))
    assert "torchrl" not in sys.modules


def test_an_error_arrives_with_its_traceback(oracle):
    with pytest.raises(RemoteError, match=r"(?s)in run_seeded.*ZeroDivisionError"):
        oracle(lambda lib: 1 / 0)


@pytest.mark.parametrize(
    "other",
    [{"a": torch.ones(2)}, {"a": torch.zeros(2, 1)}, {"a": torch.zeros(2).double()}, {"b": torch.zeros(2)}],
)
def test_values_shapes_dtypes_and_keys_all_count(other):
    with pytest.raises(AssertionError, match=r"result\['a'\]"):
        assert_same({"a": torch.zeros(2)}, other)
