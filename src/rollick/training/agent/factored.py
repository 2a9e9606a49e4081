"""The distribution of an action whose parts are chosen independently."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from rollick.modules import IndependentNormal, MaskedCategorical


class Factored(Distribution):
    """A categorical for each choice, and a Gaussian for any numbers. A sample has the indices, then the numbers.

    ``logits`` and ``allowed`` are ``[..., choices, options]``, and ``loc`` and ``scale`` ``[..., numbers]``.
    """

    arg_constraints: Any = {}

    def __init__(
        self, logits: Tensor, allowed: Tensor, loc: Tensor | None = None, scale: Tensor | None = None
    ) -> None:
        self._choices = MaskedCategorical(logits, mask=allowed)
        self._count = logits.shape[-2]
        self._numbers = None if loc is None or scale is None else IndependentNormal(loc, scale)
        size = self._count + (0 if loc is None else loc.shape[-1])
        super().__init__(logits.shape[:-2], torch.Size([size]), validate_args=False)

    @property
    def mode(self) -> Tensor:
        """The likeliest action."""
        return self._joined(self._choices.mode, None if self._numbers is None else self._numbers.mode)

    deterministic_sample = mode

    def sample(self, sample_shape: Any = ()) -> Tensor:
        indices = self._choices.sample(sample_shape)
        return self._joined(indices, None if self._numbers is None else self._numbers.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self._choices.log_prob(value[..., : self._count]).sum(-1)
        return (
            log_prob
            if self._numbers is None
            else log_prob + self._numbers.log_prob(value[..., self._count :])
        )

    def entropy(self) -> Tensor:
        entropy = self._choices.entropy().sum(-1)
        return entropy if self._numbers is None else entropy + self._numbers.entropy()

    @staticmethod
    def _joined(indices: Tensor, numbers: Tensor | None) -> Tensor:
        return indices.float() if numbers is None else torch.cat([indices.float(), numbers], -1)


class SplitByChoice(nn.Module):
    """Turns a network's flat outputs into a row of logits for each choice, padded to one length, and the rest."""

    _is_pure = True
    places: Tensor
    is_real: Tensor

    def __init__(self, options: Sequence[int]) -> None:
        super().__init__()
        counts, column = torch.tensor(options).unsqueeze(1), torch.arange(max(options))
        self.total = sum(options)
        self.register_buffer("is_real", column < counts, persistent=False)
        places = counts.cumsum(0) - counts + column * self.is_real
        self.register_buffer("places", places.flatten(), persistent=False)

    def forward(self, outputs: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        logits = self._in_rows(outputs)
        allowed = self.is_real.expand(logits.shape) if mask is None else self._in_rows(mask) & self.is_real
        return logits, allowed, outputs[..., self.total :]

    def _in_rows(self, flat: Tensor) -> Tensor:
        if len(self.places) == self.total:  # no row is padded
            return flat[..., : self.total].unflatten(-1, self.is_real.shape)
        return flat.index_select(-1, self.places).unflatten(-1, self.is_real.shape)
