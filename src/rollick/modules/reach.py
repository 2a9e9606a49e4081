"""Whether an actor's distribution suits the spec of its action."""

import warnings
from typing import Any

import torch
from tensordict.nn.distributions import Delta
from torch.distributions import Distribution, Normal

from rollick._core.keys import Key
from rollick.data.specs import Bounded, Unbounded
from rollick.modules._plans.sampling import builds
from rollick.modules.distributions.continuous import IndependentNormal, Squashed, TanhDelta
from rollick.modules.distributions.truncated import TruncatedNormal


def compare_reach(key: Key, spec: Any, kind: Any, keywords: Any, safe: bool) -> None:
    """Warn if a distribution cannot cover its spec, or would be clipped in a way that cannot be scored."""
    if (
        not isinstance(spec, (Bounded, Unbounded))
        or spec.domain != "continuous"
        or spec.device.type == "meta"
    ):
        return
    if builds(kind, (Squashed, TruncatedNormal)):
        keywords = {**getattr(kind, "keywords", {}), **keywords}
        reach = keywords.get("low", -1.0), keywords.get("high", 1.0)
        mend = "Pass distribution_kwargs={'low': spec.space.low, 'high': spec.space.high}."
    else:
        support = getattr(kind, "support", None)
        reach = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
        mend = "Rescale its samples, or use TanhNormal with the spec's bounds."
    low, high = (torch.as_tensor(end).to(spec.space.low) for end in reach)
    slack = 1e-5 * (high - low).nan_to_num(posinf=0.0)
    if (spec.space.low < low - slack).any() or (spec.space.high > high + slack).any():
        warnings.warn(
            f"The distribution of {key!r} reaches from {reach[0]} to {reach[1]}, which does not cover its "
            f"spec, {spec!r}. {mend}",
            stacklevel=4,
        )
    is_clipped = safe and ((spec.space.low > low + slack).any() or (spec.space.high < high - slack).any())
    if (
        is_clipped
        and builds(kind, Distribution)
        and not builds(kind, (Normal, IndependentNormal, Delta, TanhDelta))
    ):
        warnings.warn(
            f"safe=True clips the distribution of {key!r} to {spec!r}, and a clipped action is scored as if "
            f"it had been drawn there, which biases policy gradients. {mend}",
            stacklevel=4,
        )
