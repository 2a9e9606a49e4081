"""Return estimators as functions of tensors shaped ``[*batch, time, channels]``.

``terminated`` removes the bootstrap and ``done`` cuts the recursion; a missing ``terminated`` is ``done``.
Flags and per-step rates have the reward's shape, or one channel for all. Any other shape raises.
"""

import torch
from torch import Tensor

from rollick.objectives.value.scan import Rate, one_step_returns, scan_returns

__all__ = [
    "generalized_advantage_estimate",
    "reward2go",
    "td0_advantage_estimate",
    "td0_return_estimate",
    "td1_advantage_estimate",
    "td1_return_estimate",
    "td_lambda_advantage_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_advantage_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]


def td0_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """Return the one-step return, ``reward + gamma * next_state_value``.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of any shape.
        terminated: True where an episode has no future, so that the next value counts as 0.
        done: Used in place of ``terminated`` if that is not given.
    """
    ended = done if terminated is None else terminated
    if ended is None:
        raise TypeError("td0_return_estimate needs terminated (or done), to know where not to bootstrap.")
    _require_shape("next_state_value", next_state_value, reward)
    if isinstance(gamma, Tensor):
        gamma = _rate("gamma", gamma, reward, torch.promote_types(reward.dtype, next_state_value.dtype))
    return one_step_returns(gamma, next_state_value, reward, _flag("terminated", ended, reward))


def td1_return_estimate(
    gamma: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """Return the discounted sum of the rewards to come, plus the next value where an episode is cut short.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        rolling_gamma: Accepted for TorchRL's sake. Each step is discounted by its own gamma, and False is
            refused.
        time_dim: Which dimension is time.
    """
    return td_lambda_return_estimate(
        gamma, 1.0, next_state_value, reward, done, terminated, rolling_gamma, time_dim=time_dim
    )


def td_lambda_return_estimate(
    gamma: Rate,
    lmbda: Rate,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """Return the λ-return: ``G[t] = reward[t] + gamma * ((1 - λ) * next_state_value[t] + λ * G[t + 1])``.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        lmbda: λ, from 0 for the one-step return to 1 for the whole return: one number, or one for each step.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        rolling_gamma: Accepted for TorchRL's sake. Each step is discounted by its own gamma, and False is
            refused.
        time_dim: Which dimension is time.
    """
    if rolling_gamma is not None and not rolling_gamma:
        raise NotImplementedError(
            "rolling_gamma=False is not supported: each step is discounted by its own gamma. Leave it out."
        )
    return _estimate(gamma, lmbda, None, next_state_value, reward, done, terminated, time_dim)


def td0_advantage_estimate(
    gamma: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
) -> Tensor:
    """Return the TD error, which is the one-step return minus ``state_value``.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        state_value: The value of each step's observation, in the reward's shape.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of any shape.
        done: Used in place of ``terminated`` if that is not given.
        terminated: True where an episode has no future, so that the next value counts as 0.
    """
    _require_shape("state_value", state_value, reward)
    return td0_return_estimate(gamma, next_state_value, reward, terminated, done=done) - state_value


def td1_advantage_estimate(
    gamma: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """Return the whole discounted return minus ``state_value``.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        state_value: The value of each step's observation, in the reward's shape.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        rolling_gamma: Accepted for TorchRL's sake. Each step is discounted by its own gamma, and False is
            refused.
        time_dim: Which dimension is time.
    """
    return td_lambda_advantage_estimate(
        gamma, 1.0, state_value, next_state_value, reward, done, terminated, rolling_gamma, time_dim
    )


def td_lambda_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """Return the λ-return minus ``state_value``.

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        lmbda: λ, from 0 for the one-step return to 1 for the whole return: one number, or one for each step.
        state_value: The value of each step's observation, in the reward's shape.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        rolling_gamma: Accepted for TorchRL's sake. Each step is discounted by its own gamma, and False is
            refused.
        time_dim: Which dimension is time.
    """
    _require_shape("state_value", state_value, reward)
    returns = td_lambda_return_estimate(
        gamma, lmbda, next_state_value, reward, done, terminated, rolling_gamma, time_dim=time_dim
    )
    return returns - state_value


def generalized_advantage_estimate(
    gamma: Rate,
    lmbda: Rate,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """Return the advantage ``A[t] = td_error[t] + gamma * λ * A[t + 1]``, and the value target ``A + V``.

    From Schulman et al., 2016, "High-Dimensional Continuous Control Using Generalized Advantage Estimation".

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        lmbda: λ, from 0 for the one-step return to 1 for the whole return: one number, or one for each step.
        state_value: The value of each step's observation, in the reward's shape.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        time_dim: Which dimension is time.
    """
    advantage = _estimate(gamma, lmbda, state_value, next_state_value, reward, done, terminated, time_dim)
    return advantage, advantage + state_value


def vtrace_advantage_estimate(
    gamma: Rate,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: Rate = 1.0,
    c_thresh: Rate = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """Return V-trace's advantage ``rho * (reward + gamma * v[t + 1] - V[t])`` and its value target ``v``.

    ``v[t] - V[t] = rho * td_error[t] + gamma * c * (v[t + 1] - V[t +
    1])``, where ``rho`` and ``c`` are the ratio ``pi / mu`` of the present policy to the one that acted, each
    up to its limit. From Espeholt et al., 2018, "IMPALA: Scalable Distributed Deep-RL with Importance
    Weighted Actor-Learner Architectures".

    Args:
        gamma: The discount: one number, or a tensor with one for each step.
        log_pi: Each action's log-probability under the present policy, ``[*batch, time, 1]``.
        log_mu: Its log-probability under the policy that took it, in the same shape.
        state_value: The value of each step's observation, in the reward's shape.
        next_state_value: The value of each step's next observation, in the reward's shape.
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        terminated: True where an episode has no future, so that the next value counts as 0. The default is
            ``done``.
        rho_thresh: The upper limit on the probability ratio that weights a step's own TD error.
        c_thresh: The upper limit on the ratio that weights the errors of the steps after it.
        time_dim: Which dimension is time.
    """
    ratio = (_per_step("log_pi", log_pi, reward) - _per_step("log_mu", log_mu, reward)).exp()
    rho, c = ratio.clamp_max(rho_thresh), ratio.clamp_max(c_thresh)
    td_error = td0_advantage_estimate(gamma, state_value, next_state_value, reward, done, terminated)
    zeros = torch.zeros_like(td_error)
    correction = _estimate(gamma, c, zeros, zeros, rho * td_error, done, terminated, time_dim)
    # Where the sum stops, v[t + 1] is the next state's own value, with no correction.
    after_last = zeros.narrow(time_dim, 0, 1)
    later = torch.cat([correction.narrow(time_dim, 1, reward.shape[time_dim] - 1), after_last], time_dim)
    stops = _flag("done", done, reward) | _flag(
        "terminated", done if terminated is None else terminated, reward
    )
    return rho * td0_return_estimate(gamma, later, td_error, stops), state_value + correction


def reward2go(reward: Tensor, done: Tensor, gamma: Rate, *, time_dim: int = -2) -> Tensor:
    """Return the discounted sum of the rewards from each step to the end of its episode, or of the data.

    Args:
        reward: The rewards, of the shape ``[*batch, time, 1]``, or with more channels than one.
        done: True on each episode's last step, where the sum over time stops.
        gamma: The discount: one number, or a tensor with one for each step.
        time_dim: Which dimension is time.
    """
    return _estimate(gamma, 1.0, None, torch.zeros_like(reward), reward, done, None, time_dim)


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_advantage_estimate = td1_advantage_estimate
vec_td_lambda_advantage_estimate = td_lambda_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate


def _estimate(
    gamma: Rate,
    lmbda: Rate,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None,
    time_dim: int,
) -> Tensor:
    """Check the shapes, which the kernel does not, and scan in the widest dtype of the values and rewards."""
    _require_shape("next_state_value", next_value, reward)
    ndim = reward.ndim
    if not -ndim <= time_dim < ndim:
        raise IndexError(
            f"time_dim is {time_dim}, but the reward has shape {list(reward.shape)}. "
            "Give it the shape [*batch, time, channels], or say which dimension is time."
        )
    dtype = reward.dtype if reward.is_floating_point() else torch.get_default_dtype()
    if next_value.dtype != dtype:
        dtype = torch.promote_types(dtype, next_value.dtype)
    if value is not None:
        _require_shape("state_value", value, reward)
        dtype = dtype if value.dtype == dtype else torch.promote_types(dtype, value.dtype)
        value = _cast(value, dtype)
    done = _flag("done", done, reward)
    return scan_returns(
        _rate("gamma", gamma, reward, dtype) if isinstance(gamma, Tensor) else gamma,
        _rate("lmbda", lmbda, reward, dtype) if isinstance(lmbda, Tensor) else lmbda,
        value,
        _cast(next_value, dtype),
        _cast(reward, dtype),
        done,
        done if terminated is None else _flag("terminated", terminated, reward),
        time_dim % ndim,
    )


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # the test is much quicker than the call


def _require_shape(name: str, tensor: Tensor, reward: Tensor) -> None:
    if tensor.shape != reward.shape:
        raise RuntimeError(
            f"{name} has shape {list(tensor.shape)} and the reward {list(reward.shape)}, but they must share "
            "one shape, [*batch, time, channels]. Unsqueeze or expand the one that differs."
        )


def _per_step(name: str, tensor: Tensor, reward: Tensor) -> Tensor:
    if tensor.shape == reward.shape:
        return tensor
    if reward.ndim < 2 or tensor.shape != (*reward.shape[:-1], 1):
        _require_shape(name, tensor, reward)
    return tensor.expand_as(reward)


def _flag(name: str, flag: Tensor, reward: Tensor) -> Tensor:
    return _per_step(name, _cast(flag, torch.bool), reward)


def _rate(name: str, rate: Tensor, reward: Tensor, dtype: torch.dtype) -> Tensor:
    rate = _cast(rate, dtype) if dtype.is_floating_point else rate
    if rate.numel() != 1:
        return _per_step(name, rate, reward)
    return rate.reshape(()) if rate.ndim else rate
