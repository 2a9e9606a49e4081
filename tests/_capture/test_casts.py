"""Conversions between dtypes equal torch's, wherever an operator performs one."""

import math

import pytest
import torch
from torch.testing import assert_close

from rollick import capture

DTYPES = [
    torch.float32,
    torch.float64,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
]


def make_values(dtype):
    """Return values that are nonzero although their low byte is zero, with some that are zero."""
    if dtype.is_floating_point:
        return torch.tensor([0.5, -0.5, 256, math.nan, math.inf, 1e-30, 0.0, -0.0, 2.0**40], dtype=dtype)
    return torch.tensor([256, -256, 2**16, 2**32, -128, 1, 0, -1, 2]).to(dtype)


def make_flags(values):
    return torch.zeros(values.shape, dtype=torch.bool)


TO_BOOL = {
    "bool": lambda x: x.bool(),
    "product": lambda x: x * x.bool(),
    "copy_": lambda x: make_flags(x).copy_(x),
    "setitem": lambda x: make_flags(x).index_put_((torch.arange(len(x)),), x.bool()),
    "fill_": lambda x: make_flags(x).fill_(x[0]),
    "masked_fill": lambda x: make_flags(x).masked_fill(x == x, x[0].bool()),
    "_foreach_copy_": lambda x: torch._foreach_copy_([make_flags(x)], [x])[0],
    "logical_and": lambda x: torch.logical_and(x, x.flip(0)),
    "logical_not": lambda x: torch.logical_not(x),
    "any": lambda x: x[:, None].expand(-1, 2).any(1).bool(),
    "amax": lambda x: x.bool().view(3, 3).amax(1),
    "amin": lambda x: x.bool().view(3, 3).amin(1),
    "argmax": lambda x: x.bool().view(3, 3).max(1).indices,
    "sum": lambda x: x.bool().sum(),
    "add": lambda x: x.bool() + x.bool().flip(0),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversions_to_bool_match_eager(dtype):
    values = make_values(dtype)

    def apply_all(x):
        return {name: function(x) for name, function in TO_BOOL.items()}

    assert_close(capture(apply_all, strict=True)(values), apply_all(values), equal_nan=True)


def test_fractions_and_nan_convert_to_true():
    values = torch.tensor([0.5, -0.5, 256, math.nan])
    assert capture(lambda x: x.bool(), strict=True)(values).tolist() == [True] * 4


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_conversions_between_all_dtypes_match_eager(source):
    values = (
        torch.tensor([0, 0.5, 1, 1.5, 2.5, 100, 127]) if source.is_floating_point else make_values(source)
    )

    def convert(x):
        return [x.to(target) for target in DTYPES]

    assert_close(capture(convert, strict=True)(values.to(source)), convert(values.to(source)))
