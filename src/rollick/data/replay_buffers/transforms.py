"""A buffer's transforms: any callable on the way out, and its ``inv``, if it has one, on the way in."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn


class Transforms:
    """Callables in the order in which they apply to a batch. An inverted one swaps its two directions."""

    def __init__(self) -> None:
        self.chain: list[tuple[Any, bool]] = []

    def insert(self, index: int, transform: Callable[[Any], Any], invert: bool) -> None:
        """Add a transform before the one at ``index``."""
        if not -len(self.chain) <= index <= len(self.chain):
            raise ValueError(f"There are {len(self.chain)} transforms, so {index} is no place to insert one.")
        if not callable(transform):
            raise TypeError(f"A buffer's transform must be callable, and {transform!r} is not.")
        if isinstance(transform, nn.Module):
            transform.eval()  # as in an env
        self.chain.insert(index, (transform, invert))

    def names(self) -> str:
        """Return the transforms' names, in order."""
        return " -> ".join(getattr(part, "__name__", type(part).__name__) for part, _ in self.chain)

    def on_read(self, batch: Any) -> Any:
        """Transform a batch that the caller owns."""
        for transform, inverted in self.chain:
            batch = _apply(transform, batch, inverse=inverted)
        return batch

    def on_write(self, data: Any) -> Any:
        """Transform what is about to be stored, leaving the keys of the caller's TensorDict as they are."""
        for transform, inverted in reversed(self.chain):
            if inverted or hasattr(transform, "inv"):
                data = _apply(
                    transform, data.copy() if isinstance(data, TensorDictBase) else data, not inverted
                )
        return data

    def state(self) -> dict[str, Any]:
        """Return the states of the transforms that have one, by place and class."""
        states = {name: transform.state_dict() for name, transform in self._with_state().items()}
        return {name: state for name, state in states.items() if len(state)}

    def restore(self, states: dict[str, Any]) -> None:
        """Give each transform the state that one of its class had in its place."""
        for name, transform in self._with_state().items():
            if name in states:
                transform.load_state_dict(states[name])

    def _with_state(self) -> dict[str, Any]:
        return {
            f"{place} {type(transform).__name__}": transform
            for place, (transform, _) in enumerate(self.chain)
            if hasattr(transform, "load_state_dict")
        }


def _apply(transform: Any, data: Any, inverse: bool) -> Any:
    function = getattr(transform, "inv", None) if inverse else transform
    if function is None:
        return data
    if isinstance(data, Tensor) and hasattr(transform, "in_keys"):  # it works on keys: this one is "data"
        return function(TensorDict({"data": data}))["data"]
    result = function(data)
    if result is None:
        raise TypeError(f"The transform {transform!r} returned None. It must return the batch.")
    return result
