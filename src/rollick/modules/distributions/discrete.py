"""Distributions over a finite set of actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.nn.functional import hardtanh

from rollick._core.compat.torch import finish_categorical, require

_IMPOSSIBLE = -1e4
"""A log-probability whose exponential is 0 in every dtype, and which no gradient makes overflow."""


class Categorical(distributions.Categorical):
    """Torch's `Categorical` without its set-up cost, drawing the same samples. Plans use it in its place."""

    def __init__(self, probs: Tensor | None = None, logits: Tensor | None = None) -> None:
        self.logits = _logits_from(logits, probs).log_softmax(-1)
        finish_categorical(self)

    @property
    def probs(self) -> Tensor:
        """Each action's probability."""
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        """The likeliest action."""
        return self._choose(self.logits)

    deterministic_sample = mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return random actions. ``sample_shape`` adds leading dimensions."""
        # The winner of a race between exponential clocks, which is also how torch.multinomial draws.
        clocks = self.logits.new_empty((*sample_shape, *self.logits.shape)).exponential_()
        return self._choose(self.logits - clocks.log_())

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of ``value``."""
        index, logits = value.long().unsqueeze(-1), self.logits
        if value.shape != self.batch_shape:
            index, logits = torch.broadcast_tensors(index, logits)
            index = index[..., :1]
        return logits.gather(-1, index).squeeze(-1)

    def entropy(self) -> Tensor:
        """Return the entropy, to which impossible actions add nothing."""
        finite = hardtanh(self.logits, _IMPOSSIBLE, 1.0)
        return -(finite * finite.exp()).sum(-1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Categorical":
        """Return the distribution repeated to fill ``batch_shape``. The one-hot and masked ones raise instead."""
        if type(self) is not Categorical:
            raise NotImplementedError(f"{type(self).__name__} cannot be expanded. Expand its logits instead.")
        return Categorical(logits=self.logits.expand(*batch_shape, -1))

    def _choose(self, scores: Tensor) -> Tensor:
        """Return the action of the highest score. Among NaNs that would always be the first."""
        require(self.logits.detach().sum() <= 0, "The logits are NaN. Check the weights and observations.")
        return self._action_at(scores.argmax(-1))

    def _action_at(self, index: Tensor) -> Tensor:
        return index


class OneHotCategorical(Categorical):
    """A categorical distribution whose samples are one-hot vectors of integers, for a `OneHot` action spec.

    Args:
        logits: The actions' unnormalised log-probabilities, ``[*batch, actions]``. Give these or ``probs``.
        probs: The actions' probabilities, in the same shape.
    """

    support = constraints.one_hot

    def __init__(self, logits: Tensor | None = None, probs: Tensor | None = None) -> None:
        super().__init__(probs, logits)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return one-hot floats that pass their gradient straight through to the probabilities.

        ``sample_shape`` adds leading dimensions.
        """
        probs = self.probs
        return self.sample(sample_shape) + (probs - probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of the one-hot ``value``."""
        if value.shape[-1:] != (self.logits.shape[-1],):
            raise ValueError(
                f"A one-hot action ends in a dimension of {self.logits.shape[-1]}, and shape {tuple(value.shape)} "
                "does not. For indices, use torch.distributions.Categorical."
            )
        return super().log_prob(value.max(-1).indices)

    def _action_at(self, index: Tensor) -> Tensor:
        return one_hot(index, self.logits.shape[-1])


class MaskedCategorical(Categorical):
    """A categorical distribution over the actions that are allowed. Its samples are indices.

    A row may allow no action, as after an episode's last step. Its log-probabilities are then those without a
    mask, and sampling from it raises an error.

    Args:
        logits: The actions' unnormalised log-probabilities, ``[*batch, actions]``. Give these or ``probs``.
        probs: The actions' probabilities, in the same shape.
        mask: True for each allowed action, ``[*batch, actions]``. Give this or ``indices``.
        indices: The indices of the allowed actions, along the last dimension.
        neg_inf: The logit that a forbidden action gets.
        padding_value: An entry of ``indices`` that stands for no action, so that rows can allow different
            numbers of actions.
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
    ) -> None:
        logits = _logits_from(logits, probs)
        if indices is not None and mask is None:
            listed = indices.unsqueeze(-1) == torch.arange(logits.shape[-1], device=indices.device)
            if padding_value is not None:
                listed = listed & (indices != padding_value).unsqueeze(-1)
            mask = listed.any(-2)
        elif mask is None or indices is not None:
            raise ValueError("MaskedCategorical needs one of mask and indices, with the other left as None.")
        if mask.shape[-1:] != logits.shape[-1:]:
            raise ValueError(
                f"The mask's shape {tuple(mask.shape)} does not fit logits of {tuple(logits.shape)}."
            )
        self.mask = mask.bool()
        self._has_choice = self.mask.any(-1, keepdim=True)
        super().__init__(logits=torch.where(self._has_choice & ~self.mask, neg_inf, logits))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return random actions among those allowed. ``sample_shape`` adds leading dimensions."""
        require(self._has_choice.all(), "An action mask allows no action. Leave one entry of each row True.")
        return super().sample(sample_shape)


class MaskedOneHotCategorical(MaskedCategorical, OneHotCategorical):
    """A `MaskedCategorical` whose samples are one-hot vectors of integers.

    Args:
        logits: The actions' unnormalised log-probabilities, ``[*batch, actions]``. Give these or ``probs``.
        probs: The actions' probabilities, in the same shape.
        mask: True for each allowed action, ``[*batch, actions]``. Give this or ``indices``.
        indices: The indices of the allowed actions, along the last dimension.
        neg_inf: The logit that a forbidden action gets.
        padding_value: An entry of ``indices`` that stands for no action, so that rows can allow different
            numbers of actions.
    """

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        mask: Tensor | None = None,
        indices: Tensor | None = None,
        neg_inf: float = -math.inf,
        padding_value: int | None = None,
    ) -> None:
        super().__init__(
            logits, probs, mask=mask, indices=indices, neg_inf=neg_inf, padding_value=padding_value
        )


def one_hot(index: Tensor, size: int) -> Tensor:
    """Return one-hot integers, without the range checks that make torch's wait for the device."""
    return (index.unsqueeze(-1) == torch.arange(size, device=index.device)).long()


def _logits_from(logits: Tensor | None, probs: Tensor | None) -> Tensor:
    if logits is not None and probs is None:
        return logits
    if probs is None or logits is not None:
        raise ValueError(
            "A categorical distribution needs one of logits and probs, with the other left as None."
        )
    # The clamp keeps the gradient finite at a probability of 0.
    return torch.where(probs > 0, probs.clamp_min(torch.finfo(probs.dtype).tiny).log(), -math.inf)
