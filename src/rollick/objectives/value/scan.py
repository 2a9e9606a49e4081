"""The estimators' arithmetic: numba kernels where they can run, and the torch code that defines them."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from rollick._core.compat.torch import may_use_numpy

Rate = float | Tensor
"""A discount or a λ: one number, or one for each step."""

_KERNEL_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
# torch.where is not vectorised on the CPU. Below this size that costs less than a kernel's call.
_KERNEL_PAYS_FROM = 2048


def one_step_returns(gamma: Rate, next_value: Tensor, reward: Tensor, terminated: Tensor) -> Tensor:
    """Return ``reward + gamma * next_value``, with no bootstrap past a true ending."""
    rates = [gamma] if isinstance(gamma, Tensor) else []
    if (
        may_use_numpy()
        and reward.numel() >= _KERNEL_PAYS_FROM
        and reward.dtype == next_value.dtype
        and not any(rate.ndim for rate in rates)
        and fits_kernel(reward, [next_value, reward, terminated, *rates])
    ):
        from rollick._kernels import returns

        out = _empty_like(reward)
        returns.one_step_returns(  # type: ignore[call-arg]
            *[_flat(data, out) for data in (gamma, next_value, reward, terminated)], out.ravel()
        )
        return torch.from_numpy(out)
    # Select rather than multiply: a terminal next_value may be NaN.
    ahead = torch.where(terminated, 0.0, next_value)
    if isinstance(gamma, Tensor):  # it may be on the host, which CUDA allows only of the last factor
        return torch.addcmul(reward, ahead, gamma)
    return reward.add(ahead, alpha=gamma)


def scan_returns(
    gamma: Rate,
    lmbda: Rate,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time_dim: int,
) -> Tensor:
    """Return GAE's advantages, or λ-returns if ``value`` is None.

    The caller has given every tensor but a scalar rate the reward's shape, and the numbers its dtype.
    """
    inputs = (gamma, lmbda, value, next_value, reward, done, terminated)
    if fits_kernel(reward, [item for item in inputs if isinstance(item, Tensor)]):
        return _scan_in_numba(*inputs, time_dim)
    return _scan_in_torch(*inputs, time_dim)


def fits_kernel(like: Tensor, constants: Iterable[Tensor]) -> bool:
    """Tell whether a kernel can give a result ``like`` that tensor, from tensors that need no gradient."""
    if not may_use_numpy() or like.dtype not in _KERNEL_DTYPES or not like.numel():
        return False
    tracked = torch.is_grad_enabled()
    return all(tensor.is_cpu and not (tracked and tensor.requires_grad) for tensor in constants)


def _scan_in_torch(
    gamma: Rate,
    lmbda: Rate,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time_dim: int,
) -> Tensor:
    steps = reward.shape[time_dim]
    is_last = torch.arange(steps, device=reward.device) == steps - 1
    cut = done | terminated | is_last.view(steps, *[1] * (reward.ndim - time_dim - 1))
    decay = gamma * lmbda * (~cut).to(reward.dtype)
    ahead = torch.where(terminated, 0.0, next_value)
    own = reward + (gamma - decay) * ahead if value is None else reward + gamma * ahead - value
    total = _sum_backwards(own.movedim(time_dim, 0), decay.movedim(time_dim, 0), cut.movedim(time_dim, 0))
    return total.movedim(0, time_dim).contiguous()


def _sum_backwards(own: Tensor, decay: Tensor, cut: Tensor) -> Tensor:
    """Solve ``x[t] = own[t] + decay[t] * x[t + 1]`` along dimension 0, where nothing crosses a ``cut``.

    Merging neighbouring steps halves the problem, so the work is linear and the graph's depth logarithmic.
    """
    steps = len(own)
    if steps <= 1:
        return own
    if steps % 2:
        own, decay, cut = [torch.cat([part, part[-1:]]) for part in (own, decay, cut)]

    def one_step(parity: int, later: Tensor) -> Tensor:
        return own[parity::2] + decay[parity::2] * torch.where(cut[parity::2], 0.0, later)

    even = _sum_backwards(one_step(0, own[1::2]), decay[::2] * decay[1::2], cut[::2] | cut[1::2])
    odd = one_step(1, even.roll(-1, 0))  # the last step is always cut, so what rolls round is not used
    return torch.stack([even, odd], 1).flatten(0, 1)[:steps]


def _scan_in_numba(
    gamma: Rate,
    lmbda: Rate,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    time_dim: int,
) -> Tensor:
    from rollick._kernels import returns

    out = _empty_like(reward)
    next_values, dones = _flat(next_value, out), _flat(done, out)
    returns.scan_returns(
        _flat(gamma, out),
        _flat(lmbda, out),
        next_values if value is None else _flat(value, out),
        next_values,
        _flat(reward, out),
        dones,
        dones if terminated is done else _flat(terminated, out),
        out.shape[time_dim],
        math.prod(out.shape[time_dim + 1 :]),
        value is not None,
        out.ravel(),
    )
    return torch.from_numpy(out)


def _empty_like(reward: Tensor) -> np.ndarray:
    return np.empty(reward.shape, _KERNEL_DTYPES[reward.dtype])


def _flat(data: Rate, out: np.ndarray) -> np.ndarray:
    """Return a tensor as a flat array, or a number as an array of one, in the dtype of ``out``."""
    if not isinstance(data, Tensor):
        return np.array([data], out.dtype)
    return (data.detach() if data.requires_grad else data).numpy().ravel()
