from math import nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from rollick.objectives.value import functional as F
from tests.objectives.value.references import advantages, bootstrap, lambda_returns


def column(*numbers):
    return tensor(numbers).unsqueeze(-1)


def every_estimate(gamma, lmbda, value, next_value, reward, done, terminated, time_dim=-2):
    steps = next_value, reward, done, terminated
    return [
        *F.generalized_advantage_estimate(gamma, lmbda, value, *steps, time_dim=time_dim),
        F.td_lambda_return_estimate(gamma, lmbda, *steps, time_dim=time_dim),
        F.td1_return_estimate(gamma, *steps, time_dim=time_dim),
        F.td0_return_estimate(gamma, next_value, reward, terminated),
        F.reward2go(reward, done, gamma, time_dim=time_dim),
    ]


def every_reference(gamma, lmbda, value, next_value, reward, done, terminated, time_dim):
    rates = [torch.as_tensor(rate, dtype=torch.float64).expand_as(reward) for rate in (gamma, lmbda)]
    numbers = [part.double().movedim(time_dim, 0) for part in (*rates, value, next_value, reward)]
    gamma, lmbda, value, next_value, reward = numbers
    flags = [flag.movedim(time_dim, 0) for flag in (done, terminated)]
    advantage = advantages(gamma, lmbda, value, next_value, reward, *flags)
    ones = torch.ones_like(lmbda)
    expected = [
        advantage,
        advantage + value,
        lambda_returns(gamma, lmbda, next_value, reward, *flags),
        lambda_returns(gamma, ones, next_value, reward, *flags),
        reward + gamma * bootstrap(next_value, flags[1]),
        lambda_returns(gamma, ones, 0 * next_value, reward, *flags),
    ]
    return [part.movedim(0, time_dim) for part in expected]


def random_steps(shape, dtype=torch.float32):
    done = torch.rand(shape) < 0.25
    return [*(torch.randn(shape, dtype=dtype) for _ in range(3)), done, done & (torch.rand(shape) < 0.5)]


@settings(max_examples=60)
@given(
    batch=st.lists(st.integers(1, 3), max_size=3),
    steps=st.integers(1, 11),
    time_index=st.integers(0, 3),
    per_step=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    gradients=st.booleans(),
    seed=st.integers(0, 999),
)
def test_estimators_equal_float64_loops(batch, steps, time_index, per_step, dtype, gradients, seed):
    torch.manual_seed(seed)
    time_dim = min(time_index, len(batch))
    shape = (*batch[:time_dim], steps, *batch[time_dim:])
    rates = [torch.rand(shape, dtype=dtype) if varies else 0.9 for varies in per_step]
    inputs = [*rates, *random_steps(shape, dtype)]
    leaves = [part.requires_grad_() for part in inputs[:5] if gradients and torch.is_tensor(part)]
    tolerance = dict.fromkeys(["atol", "rtol"], 1e-5 if dtype == torch.float32 else 1e-12)

    results = every_estimate(*inputs, time_dim - len(shape) * (seed % 2))
    for result, expected in zip(results, every_reference(*inputs, time_dim), strict=True):
        assert_close(result, expected.to(dtype), **tolerance)
        if gradients:
            weights = torch.randn(shape, dtype=dtype)
            slopes = [
                torch.autograd.grad((y * weights).sum(), leaves, retain_graph=True, materialize_grads=True)
                for y in (result, expected)
            ]
            assert_close(*slopes, **tolerance)


def test_each_step_has_its_own_gamma():
    ones = torch.ones(3, 1)
    returns = F.td_lambda_return_estimate(column(0.5, 0.9, 0.1), 0.5, 10 * ones, ones, ones < 0)
    assert_close(returns, column(5.1, 6.4, 2.0))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("rows", [1, 1000])
def test_truncation_bootstraps_and_termination_does_not(gradients, rows):
    reward = torch.ones(rows, 3, 1, requires_grad=gradients)
    next_value = column(10.0, nan, nan).expand_as(reward)
    terminated = column(False, True, True).expand_as(reward)
    *targets, _ = every_estimate(0.9, 0.5, 0 * reward, next_value, reward, reward > 0, terminated)
    for target in targets:
        assert_close(target, column(10.0, 1.0, 1.0).expand_as(reward))


@pytest.mark.parametrize("gradients", [False, True])
def test_nothing_crosses_from_a_later_episode(gradients):
    reward = column(1.0, 1.0, 1.0, nan, nan).requires_grad_(gradients)
    done = column(False, False, True, False, False)
    assert_close(F.reward2go(reward, done, 0.5)[:3], column(1.75, 1.5, 1.0))


def test_one_flag_and_one_rate_serve_every_channel():
    value, next_value, reward, *flags = random_steps((2, 6, 3))
    narrow = [part[..., :1] for part in (torch.rand(2, 6, 1), *flags)]
    wide = [part.expand(2, 6, 3).clone() for part in narrow]
    results = [
        every_estimate(gamma, 0.5, value, next_value, reward, *ends) for gamma, *ends in (narrow, wide)
    ]
    assert_close(*results)


def test_dtypes_are_promoted_and_empty_batches_pass():
    done = column(0, 1)
    assert_close(F.reward2go(column(1, 2), done, 0.5), column(2.0, 2.0))
    assert (
        F.td1_return_estimate(0.5, column(1.0, 1.0), column(1.0, 2.0).double(), done).dtype == torch.float64
    )
    assert F.reward2go(column(1.0, 2.0).bfloat16(), done, 0.5).tolist() == [[2.0], [2.0]]
    for shape in (0, 4, 1), (4, 0, 1):
        assert all(result.shape == shape for result in every_estimate(0.9, 0.9, *random_steps(shape)))


@pytest.mark.parametrize("wrong", range(7))
@pytest.mark.parametrize("shape", [(4,), (3, 1), (4, 4)])
def test_shapes_that_differ_raise(wrong, shape):
    inputs = [torch.rand(4, 1), torch.rand(4, 1), *random_steps((4, 1))]
    inputs[wrong] = inputs[wrong].new_zeros(shape)
    with pytest.raises(RuntimeError, match="must share one shape"):
        F.generalized_advantage_estimate(*inputs)


def test_bad_arguments_are_named():
    ones = torch.ones(3)
    with pytest.raises(IndexError, match="which dimension is time"):
        F.reward2go(ones, ones < 0, 0.9)
    with pytest.raises(NotImplementedError, match="rolling_gamma"):
        F.td1_return_estimate(ones, ones, ones, ones < 0, rolling_gamma=False, time_dim=0)
    with pytest.raises(TypeError, match="terminated"):
        F.td0_return_estimate(0.9, ones, ones)


def test_compiled_estimates_equal_eager_ones():
    inputs = [torch.rand(2, 3, 1), 0.9, *random_steps((2, 3, 1))]
    compiled = torch.compile(every_estimate, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*inputs), every_estimate(*inputs))


def test_other_devices_need_no_value_on_the_host():
    inputs = [part.to("meta") for part in random_steps((2, 9, 1))]
    assert all(result.is_meta for result in every_estimate(0.9, 0.9, *inputs))


def test_memory_kept_for_gradients_is_linear_in_time():
    def kept(steps):
        sizes = []
        reward = torch.ones(steps, 1, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            F.reward2go(reward, reward < 0, 0.9)
        return sum(sizes) / steps

    assert kept(2**14) < 1.1 * kept(2**7)
