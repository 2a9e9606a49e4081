"""The KL divergence between two distributions of one action head."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal, OneHotCategorical

from rollick.modules.distributions.continuous import TanhNormal
from rollick.objectives.functional import categorical_kl, normal_kl


def kl_divergence(old: Distribution, new: Distribution, samples: int) -> Tensor:
    """Return ``KL(old || new)``: in closed form, or else estimated from ``samples`` draws.

    The two are of one class, with the same bounds. The result may still have an action's dimensions.
    """
    if isinstance(old, TanhNormal) and isinstance(new, TanhNormal):
        old, new = old.root_dist, new.root_dist  # squashing both alike changes no divergence
    if isinstance(old, Independent) and isinstance(new, Independent):
        return kl_divergence(old.base_dist, new.base_dist, samples)
    if isinstance(old, Normal) and isinstance(new, Normal):
        return normal_kl(old.loc, old.scale, new.loc, new.scale)
    if isinstance(old, (Categorical, OneHotCategorical)) and isinstance(
        new, (Categorical, OneHotCategorical)
    ):
        return categorical_kl(old.logits, new.logits)
    with suppress(NotImplementedError):
        return torch.distributions.kl_divergence(old, new)
    actions = old.sample((samples,))
    return (old.log_prob(actions) - new.log_prob(actions)).mean(0)
