"""What a loss takes from an action spec: the range of each head, and how a choice is encoded."""

from typing import Any

import torch
from torch import Tensor, nn

from rollick._core.keys import Key
from rollick.data.specs import Categorical, OneHot, TensorSpec
from rollick.modules.q_values import ACTION_SPACES
from rollick.objectives.loss import one_of


class ActionBounds(nn.Module):
    """Bounds from a spec, which may have several heads, or from a ``(low, high)`` pair, as buffers."""

    def __init__(
        self, loss: nn.Module, spec: TensorSpec | None = None, pair: tuple[Any, Any] | None = None
    ) -> None:
        super().__init__()
        ranges = {key: _range_of(leaf) for key, (leaf, _) in action_specs(spec).items()} or {"action": pair}
        # NumPy's bounds are float64, which not every device has, so they take the weights' precision.
        weight = next(loss.parameters(), torch.empty(0))
        device, dtype = weight.device, torch.promote_types(weight.dtype, torch.float32)
        self.heads: list[Key] = []
        for key, limits in ranges.items():
            if limits is not None:
                low, high = torch.broadcast_tensors(*[torch.as_tensor(x).to(device, dtype) for x in limits])
                if not low.is_meta and (low > high).any():
                    raise ValueError(f"The bounds of {key!r} must be (low, high), but are {limits}.")
                both = torch.stack([low, high])
                # A batched env's spec repeats its bounds for each row, and a minibatch has other rows.
                while both.ndim > 2 and (both == both[:, :1]).all():
                    both = both[:, 0]
                self.register_buffer(f"head{len(self.heads)}", both.clone(), persistent=False)
                self.heads.append(key)

    def of(self, key: Key, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return the low and high ends of one head."""
        if len(self.heads) != 1 and key not in self.heads:
            raise KeyError(f"The action spec has bounds for {self.heads}, but not for {key!r}.")
        low, high = getattr(self, f"head{self.heads.index(key) if key in self.heads else 0}").to(like)
        return low, high


def action_specs(spec: Any) -> dict[Key, tuple[TensorSpec, int]]:
    """Return each leaf of ``spec``, with the number of dimensions of the group that holds it."""
    if not hasattr(spec, "items"):
        return {} if spec is None else {"action": (spec, 0)}
    leaves = {
        key: leaf for key, leaf in spec.items(include_nested=True, leaves_only=True) if leaf is not None
    }
    return {
        key: (leaf, len((spec if isinstance(key, str) else spec[key[:-1]]).shape))
        for key, leaf in leaves.items()
    }


def encoding_of(action_space: str | TensorSpec, loss: nn.Module) -> str:
    """Return how discrete actions are encoded, given the name of that or their spec."""
    if isinstance(action_space, str):
        return one_of("action_space", action_space.replace("-", "_"), ACTION_SPACES)
    for leaf, _ in action_specs(action_space).values():
        if isinstance(leaf, (Categorical, OneHot)):
            return "one_hot" if isinstance(leaf, OneHot) else "categorical"
    raise ValueError(
        f"{type(loss).__name__} needs Categorical or OneHot actions, not {action_space}. "
        "For continuous ones, use SACLoss or TD3Loss."
    )


def _range_of(leaf: TensorSpec) -> tuple[Tensor, Tensor] | None:
    """Return a leaf spec's bounds, if it has any."""
    space = getattr(leaf, "space", None)
    return (space.low, space.high) if hasattr(space, "low") else None  # type: ignore[union-attr]
