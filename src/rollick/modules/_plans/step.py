"""The steps of a plan: each reads some flat values, and returns what it writes."""

from collections.abc import Callable, Sequence
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rollick._core.compat.tensordict import GroupShapes, Values, assemble, flatten
from rollick._core.keys import Key, key_list, path_of

DISCARDED = "_"
"""The output key under which nothing is written."""


class Step:
    """``function(*inputs)`` returns the one output, or a tuple with one for each of ``out_keys``.

    An absent input is passed as None, and an output of None is not written.
    """

    def __init__(
        self, module: Any, function: Callable[..., Any], in_keys: Sequence[Key], out_keys: Sequence[Key]
    ) -> None:
        self.module = module
        self.function = function
        self.in_keys = key_list(list(in_keys))
        self.out_keys = key_list(list(out_keys))
        self._has_one_output = len(self.out_keys) == 1 and self.out_keys[0] != DISCARDED

    def __call__(self, values: Values, batch_size: Sequence[int], groups: GroupShapes) -> Values:
        """Return what this step writes."""
        result = self.apply(self.function, values, batch_size, groups)
        if self._has_one_output and isinstance(result, Tensor):
            return {self.out_keys[0]: result}
        return self._outputs(result, batch_size)

    def apply(
        self, function: Callable[..., Any], values: Values, batch_size: Sequence[int], groups: GroupShapes
    ) -> Any:
        """Call ``function`` on this step's inputs."""
        inputs = []
        for key in self.in_keys:
            value = values.get(key)
            inputs.append(
                value if isinstance(value, Tensor) else _non_tensor(key, values, batch_size, groups)
            )
        try:
            return function(*inputs)
        except (TypeError, AttributeError, ValueError) as error:
            missing = [key for key, value in zip(self.in_keys, inputs, strict=True) if value is None]
            if missing and "None" in str(error):
                raise KeyError(
                    f"{type(self.module).__name__} reads {missing}, but the data has only {list(values)}. "
                    "Check the module's in_keys."
                ) from error
            raise

    def _outputs(self, result: Any, batch_size: Sequence[int]) -> Values:
        if not isinstance(result, tuple):
            if isinstance(result, (dict, TensorDictBase)) and all(key in result for key in self.out_keys):
                result = tuple([result[key] for key in self.out_keys])
            else:
                result = () if result is None else (result,)
        if len(result) != len(self.out_keys):
            raise RuntimeError(
                f"{type(self.module).__name__} returned {len(result)} values for its out_keys {self.out_keys}."
            )
        outputs: Values = {}
        for key, value in zip(self.out_keys, result):  # noqa: B905
            if value is None or key == DISCARDED:
                continue
            if isinstance(value, Tensor):
                outputs[key] = value
            else:
                outputs.update(flatten(TensorDict({}, batch_size).set(key, TensorDict.from_any(value))))
        return outputs


class OpaqueStep(Step):
    """A callable from TensorDict to TensorDict, which may read and write keys that it does not declare."""

    def __init__(self, module: Callable[[TensorDictBase], TensorDictBase | None]) -> None:
        declared = [key_list(list(getattr(module, name, None) or ())) for name in ("in_keys", "out_keys")]
        super().__init__(module, module, *declared)

    def __call__(self, values: Values, batch_size: Sequence[int], groups: GroupShapes) -> Values:
        tensordict = assemble(values, batch_size, groups=groups)
        result = self.module(tensordict)
        if result is not None and not isinstance(result, TensorDictBase):
            raise TypeError(
                f"{self.module!r} returned a {type(result).__name__}, where a TensorDict was expected. "
                "Wrap it: TensorDictModule(module, in_keys=['observation'], out_keys=['action'])."
            )
        return self.changes(tensordict if result is None else result, values)

    def changes(self, after: TensorDictBase, before: Values) -> Values:
        """Return the leaves that the module wrote."""
        leaves = flatten(after).items()
        return {key: value for key, value in leaves if key in self.out_keys or value is not before.get(key)}


def _non_tensor(key: Key, values: Values, batch_size: Sequence[int], groups: GroupShapes) -> Any:
    """Return the Python objects or the group that ``key`` names, or None if it names nothing."""
    if key in values:
        return values[key].tolist()
    group = path_of(key)
    leaves = {leaf: value for leaf, value in values.items() if leaf[: len(group)] == group}
    return assemble(leaves, batch_size, groups=groups).get(key) if leaves else None
