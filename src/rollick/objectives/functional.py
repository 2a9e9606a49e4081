"""Formulas that the losses use, as pure functions of tensors. Those of returns are in ``value.functional``.

``[*batch]`` is any shape, the same throughout a call, and ``[critics, *batch]`` has an ensemble's members first.
Shapes that would broadcast raise. A loss is returned for each row, unreduced.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from rollick._core.batch import same_shape

Coefficient = float | Tensor
"""One number, which a schedule may keep in a tensor."""

_DISTANCES = {"l1": F.l1_loss, "l2": F.mse_loss, "smooth_l1": F.smooth_l1_loss}


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str) -> Tensor:
    """Return the distance between each pair of entries, unreduced.

    Args:
        v1: The predictions.
        v2: The targets, of exactly the same shape.
        loss_function: ``"l1"`` for the absolute difference, ``"l2"`` for its square, or ``"smooth_l1"`` for
            Huber's loss.
    """
    same_shape(prediction=v1, target=v2)
    if loss_function not in _DISTANCES:
        raise NotImplementedError(f"loss_function must be 'l1', 'l2' or 'smooth_l1', not {loss_function!r}.")
    if v1.dtype != v2.dtype:
        v2 = v2.to(v1.dtype)  # such as float64 rewards for a float32 network
    return _DISTANCES[loss_function](v1, v2, reduction="none")


def bellman_loss(q_values: Tensor, target: Tensor, loss_function: str) -> Tensor:
    """Return each critic's distance from the one ``target``. ``q_values`` is ``[critics, *batch]``."""
    same_shape(value=q_values[0], target=target)
    return distance_loss(q_values, target.expand_as(q_values), loss_function)


def chosen_value(action_values: Tensor, action: Tensor, is_index: bool) -> Tensor:
    """Return ``Q(s, a)`` from the values of all actions, ``[*batch, actions]`` (Mnih et al., 2015).

    ``action`` is an index, ``[*batch]`` or ``[*batch, 1]``, or else has ones at the chosen places.
    """
    batch = action_values.shape[:-1]
    if is_index and action.shape in (batch, (*batch, 1)):
        return action_values.gather(-1, action.reshape(*batch, 1).long()).squeeze(-1)
    if not is_index and action.shape == action_values.shape:
        # Select rather than multiply: a masked action's value may be infinite.
        return torch.where(action.bool(), action_values, 0.0).sum(-1)
    raise RuntimeError(
        f"{'Categorical' if is_index else 'One-hot'} actions of shape {list(action.shape)} do not fit action "
        f"values of shape {list(action_values.shape)}. Check action_space."
    )


def cross_entropy(logits: Tensor, action: Tensor) -> Tensor:
    """Return ``-log softmax(logits)[action]``, for an index, a one-hot vector or a vector of probabilities."""
    log_probs = logits.log_softmax(-1)
    if action.shape == logits.shape:
        return -(action * torch.where(action == 0, 0.0, log_probs)).sum(-1)
    return -chosen_value(log_probs, action, is_index=True)


def smoothed_action(
    action: Tensor, noise: Tensor, noise_clip: Coefficient, low: Tensor, high: Tensor
) -> Tensor:
    """Return ``clip(a + clip(noise, -c, c), low, high)``: target smoothing (Fujimoto et al., 2018)."""
    return (action + noise.clamp(-noise_clip, noise_clip)).clamp(low, high)  # type: ignore[arg-type]


def soft_value(q_values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Return ``min_i Q_i(s, a) - alpha * log pi(a | s)`` (Haarnoja et al., 2018).

    ``q_values`` is ``[critics, *batch]``, for an action drawn from the policy with ``log_prob``.
    """
    lowest = q_values.amin(0)
    same_shape(value=lowest, log_prob=log_prob)
    return torch.addcmul(lowest, log_prob, alpha, value=-1)


def expected_soft_value(action_values: Tensor, log_probs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of `soft_value` over all actions, and that of ``log pi`` (Christodoulou, 2019).

    ``action_values`` is ``[critics, *batch, actions]``, and ``log_probs`` is ``[*batch, actions]``.
    """
    probs = log_probs.exp()
    # A forbidden action has a log-probability of minus infinity, and adds nothing.
    log_probs = torch.where(probs == 0, 0.0, log_probs)
    values = torch.where(probs == 0, 0.0, soft_value(action_values, log_probs, alpha))
    return (probs * values).sum(-1), (probs * log_probs).sum(-1)


def truncated_quantiles(quantiles: Tensor, dropped_per_critic: int) -> Tensor:
    """Return all the critics' quantiles in rising order, without the highest (Kuznetsov et al., 2020).

    ``quantiles`` is ``[critics, *batch, count]``, and the result is ``[*batch, kept]``.
    """
    critics, count = quantiles.shape[0], quantiles.shape[-1]
    if dropped_per_critic >= count:
        raise ValueError(
            f"Dropping {dropped_per_critic} of a critic's {count} quantiles leaves none. "
            "Give the critic more outputs, or lower top_quantiles_to_drop_per_net."
        )
    pooled = quantiles.movedim(0, -2).flatten(-2)
    return pooled.sort(-1).values[..., : critics * (count - dropped_per_critic)]


def quantile_huber_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of ``|tau - 1(u < 0)| * huber(u)``, for u = target - quantile (Dabney et al., 2018).

    ``quantiles`` is ``[critics, *batch, count]``, for the levels ``tau = (i + 0.5) / count``. ``targets`` is
    ``[*batch, samples]``, and the result is ``[critics, *batch]``.
    """
    same_shape(value=quantiles[0, ..., 0], target=targets[..., 0])
    count = quantiles.shape[-1]
    tau = ((torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count).unsqueeze(-1)
    quantiles, targets = torch.broadcast_tensors(
        quantiles.unsqueeze(-1), targets.to(quantiles.dtype).unsqueeze(-2)
    )
    weights = torch.where(targets < quantiles, 1 - tau, tau)
    return (weights * F.smooth_l1_loss(quantiles, targets, reduction="none")).mean((-2, -1))


def categorical_projection(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Share each return's probability between the two atoms on either side of it (Bellemare et al., 2017).

    ``returns``, ``probs`` and the result are ``[*batch, atoms]``. ``support`` is ``[atoms]``, and rises.
    """
    same_shape(returns=returns, probs=probs)
    returns = returns.clamp(support[0], support[-1])
    below = torch.searchsorted(support[1:-1], returns.contiguous())
    low, high = support[below], support[below + 1]
    upper_part = probs * (returns - low) / (high - low)
    if not probs.is_cpu:  # there, scatter_add sums in an order that differs from run to run
        offsets = torch.arange(len(support), device=probs.device) - below.unsqueeze(-1)
        lower_part, upper_part = (probs - upper_part).unsqueeze(-1), upper_part.unsqueeze(-1)
        return ((offsets == 0) * lower_part + (offsets == 1) * upper_part).sum(-2)
    return (
        torch.zeros_like(probs)
        .scatter_add(-1, below, probs - upper_part)
        .scatter_add(-1, below + 1, upper_part)
    )


def temperature_loss(weight: Tensor, log_prob: Tensor, target_entropy: Coefficient) -> Tensor:
    """Return ``-weight * (log pi(a | s) + target_entropy)`` (Haarnoja et al., 2018).

    ``weight`` is alpha or its logarithm. The gradient raises it while the entropy is below its target.
    """
    return -weight * (log_prob.detach() + target_entropy)


def conservative_gap(
    drawn_values: Tensor, log_density: Tensor, data_values: Tensor, temperature: Coefficient
) -> Tensor:
    """Return ``log sum_a exp Q(s, a) - Q(s, a_data)``, by importance sampling (Kumar et al., 2020).

    ``drawn_values`` is ``[critics, draws, *batch]``, for actions drawn with ``log_density``, which is
    ``[draws, *batch]``. ``data_values`` and the result are ``[critics, *batch]``.
    """
    same_shape(value=drawn_values[0], log_prob=log_density)
    return temperature * torch.logsumexp((drawn_values - log_density) / temperature, 1) - data_values


def expectile_loss(difference: Tensor, expectile: Coefficient = 0.8) -> Tensor:
    """Return ``|expectile - 1(u < 0)| * u²`` for each ``difference`` u (Kostrikov et al., 2022).

    An ``expectile`` above 0.5 weights positive differences more than negative ones.
    """
    squared = difference.square()
    return torch.where(difference > 0, expectile * squared, (1 - expectile) * squared)


def advantage_weighted_loss(log_prob: Tensor, advantage: Tensor, temperature: Coefficient) -> Tensor:
    """Return ``-min(exp(temperature * A), 100) * log pi(a | s)`` (Kostrikov et al., 2022)."""
    same_shape(advantage=advantage, log_prob=log_prob)
    return -(advantage.detach() * temperature).clamp_max(math.log(100)).exp() * log_prob


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """Return ``-A * log pi(a | s)``, whose gradient makes better actions likelier (Williams, 1992)."""
    same_shape(advantage=advantage, log_prob=log_prob)
    return -advantage.detach() * log_prob


def clipped_objective(log_ratio: Tensor, advantage: Tensor, log_low: Tensor, log_high: Tensor) -> Tensor:
    """Return ``min(r * A, clip(r, low, high) * A)``, given the logarithms (Schulman et al., 2017)."""
    same_shape(advantage=advantage, log_ratio=log_ratio)
    # Clipping before the exponential keeps the gradient finite where a clipped ratio would overflow.
    clipped = torch.where(advantage >= 0, log_ratio.clamp_max(log_high), log_ratio.clamp_min(log_low))
    return advantage * clipped.exp()


def normal_kl(old_loc: Tensor, old_scale: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Return ``KL(old || new)`` for each entry of two normal distributions."""
    same_shape(stored_loc=old_loc, loc=loc)
    ratio = old_scale / scale
    return (ratio.square() + ((old_loc - loc) / scale).square() - 1) / 2 - ratio.log()


def categorical_kl(old_log_probs: Tensor, log_probs: Tensor) -> Tensor:
    """Return ``KL(old || new)``, from log-probabilities of ``[*batch, actions]``. Some may be minus infinity."""
    same_shape(stored_logits=old_log_probs, logits=log_probs)
    old_probs = old_log_probs.exp()
    return (old_probs * torch.where(old_probs == 0, 0.0, old_log_probs - log_probs)).sum(-1)


def clipped_value_loss(value: Tensor, old: Tensor, target: Tensor, limit: Tensor, distance: str) -> Tensor:
    """Return the worse of two errors: of ``value``, and of ``value`` kept within ``limit`` of ``old``."""
    same_shape(value=value, stored_value=old)
    clipped = old + (value - old).clamp(-limit, limit)
    return torch.maximum(distance_loss(value, target, distance), distance_loss(clipped, target, distance))


def effective_sample_share(log_weight: Tensor) -> Tensor:
    """Return ``(sum w)² / sum w²`` along dimension 0, as a share of its length."""
    shares = log_weight.softmax(0)
    return 1 / (shares.square().sum(0) * len(torch.atleast_1d(log_weight)))


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """Return ``1 - Var(target - value) / Var(target)``, along dimension 0."""
    spread = target.var(0, correction=0) + torch.finfo(value.dtype).eps
    return 1 - (target - value).var(0, correction=0) / spread


def standardized(
    tensor: Tensor, least_std: float, dims: Sequence[int] | None = None, mask: Tensor | None = None
) -> Tensor:
    """Return ``tensor`` with mean 0 and deviation 1 over ``dims``, counting only entries within ``mask``.

    A lone number has no deviation, and is kept as it is.
    """
    dims = list(range(tensor.ndim) if dims is None else dims)
    if all(tensor.shape[dim] == 1 for dim in dims):
        return tensor
    if mask is None:
        std, mean = torch.std_mean(tensor, dims, keepdim=True)
        return (tensor - mean) / std.clamp_min(least_std)
    count = mask.expand_as(tensor).sum(dims, keepdim=True)
    tensor = torch.where(mask, tensor, 0.0)
    centred = torch.where(mask, tensor - tensor.sum(dims, keepdim=True) / count.clamp_min(1), 0.0)
    variance = centred.square().sum(dims, keepdim=True) / (count - 1).clamp_min(1)
    return torch.where(count > 1, centred / variance.clamp_min(least_std**2).sqrt(), tensor)
