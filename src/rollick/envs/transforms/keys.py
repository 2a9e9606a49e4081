"""Transforms that rename keys, or leave them out."""

from rollick._core.errors import SpecError
from rollick._core.keys import Key, is_within, join, key_list, path_of
from rollick._core.layout import Frame
from rollick.data.specs import Composite
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import INPUTS, put
from rollick.envs.transforms.base import Keys, Transform

_OUTPUTS = ("observation", "reward", "done")


class _Names(dict[Key, Key]):
    """The new name of each leaf, worked out when it is first asked for, from those of leaves and groups."""

    def __init__(self, old: list[Key], new: list[Key]) -> None:
        super().__init__()
        self.pairs = list(zip(old, new, strict=True))

    def __missing__(self, key: Key) -> Key:
        renamed = (
            join(new, path_of(key)[len(path_of(old)) :]) for old, new in self.pairs if is_within(key, old)
        )
        self[key] = name = next(renamed, key)
        return name

    def applied(self, frame: Frame, keep: bool) -> Frame:
        moved = {self[key]: value for key, value in frame.items() if self[key] != key}
        return {**{key: value for key, value in frame.items() if keep or self[key] == key}, **moved}


class RenameTransform(Transform):
    """Gives the env's outputs or inputs other names. A key may name a whole group.

    Args:
        in_keys: The outputs to rename.
        out_keys: Their new names.
        in_keys_inv: The inputs to rename, under the env's own names, such as ``"action"``.
        out_keys_inv: The names that the policy uses for them.
        create_copy: Whether values also stay under their old names, in both directions.
    """

    def __init__(
        self,
        in_keys: Keys,
        out_keys: Keys,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
        create_copy: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.create_copy = create_copy
        self._outward = _Names(self.in_keys, self.out_keys)
        self._inward = _Names(self.out_keys_inv, self.in_keys_inv)

    def _transform_specs(self, specs: SpecSet) -> None:
        below = specs.copy()
        for keys, names in ((self.in_keys, _OUTPUTS), (self.in_keys_inv, INPUTS)):
            for key in keys:
                if not below.holding(key, names):
                    known = [
                        leaf
                        for name in names
                        for leaf in getattr(below, name).keys(include_nested=True, leaves_only=True)
                    ]
                    raise KeyError(f"RenameTransform renames {key!r}, which is not among {known}.")
        inner, outer = list(self.in_keys_inv), list(self.out_keys_inv)
        for name in _OUTPUTS:
            self._rename(specs, name, self._outward, self.create_copy)
        if not self.create_copy:
            for key in below.done.keys(include_nested=True, leaves_only=True):
                if path_of(self._outward[key])[-1] != path_of(key)[-1]:
                    raise SpecError(f"Resets need the flag {key!r} under that name. Pass create_copy=True.")
            # What the layers below wrote for themselves goes back to them under the name that they know.
            read_back = [
                key
                for key in below.state.keys(include_nested=True, leaves_only=True)
                if key in below.observation
            ]
            inner += read_back + [join(path_of(key)[:-1], "_reset") for key in below.done_keys()]
            outer += [self._outward[key] for key in inner[len(outer) :]]
        inputs = _Names(inner, outer)
        for name in INPUTS:
            self._rename(specs, name, inputs, keep=False)
        self._inward = _Names(outer, inner)
        specs.action_masks = {inputs[key]: self._outward[mask] for key, mask in specs.action_masks.items()}

    def _rename(self, specs: SpecSet, name: str, names: _Names, keep: bool) -> None:
        before: Composite = getattr(specs, name)
        moved = [key for key in before.keys(include_nested=True, leaves_only=True) if names[key] != key]
        after = before.copy() if keep else before.exclude(*moved)
        for key, group in before.items(True):
            if isinstance(group, Composite) and names[key] != key and names[key] not in after:
                put(specs, after, names[key], Composite(shape=group.shape, device=group.device))
        for key in moved:
            if names[key] in after:
                raise SpecError(
                    f"key {names[key]!r} is in {name}_spec already, and RenameTransform would replace it "
                    f"with {key!r}. Choose another name."
                )
            put(specs, after, names[key], before[key])
        setattr(specs, name, after)

    def _inverts(self) -> bool:
        return any(outer != inner for outer, inner in self._inward.pairs)

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        return self._outward.applied(frame, self.create_copy)

    def _inv_frame(self, frame: Frame) -> Frame:
        inverse = self._inward.applied(frame, keep=False)
        return {**frame, **inverse} if self.create_copy else inverse


class ExcludeTransform(Transform):
    """Removes keys from the env's outputs. It refuses to remove one that the env needs from step to step.

    Args:
        *excluded_keys: The keys to remove. A key may name a whole group.
        inverse: Whether to remove them from the env's inputs instead.
    """

    def __init__(self, *excluded_keys: Key, inverse: bool = False) -> None:
        super().__init__()
        self.excluded_keys = key_list(list(excluded_keys))
        self.inverse = inverse
        self._stays: dict[Key, bool] = {}

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.excluded_keys))

    def _transform_specs(self, specs: SpecSet) -> None:
        needed = [
            key for key in specs.state.keys(include_nested=True, leaves_only=True) if key in specs.observation
        ]
        needed += specs.action_masks.values()
        needed += [
            key
            for key in specs.done.keys(include_nested=True, leaves_only=True)
            if path_of(key)[-1] in ("done", "terminated")
        ]
        for key in specs.action.keys(include_nested=True, leaves_only=True) if self.inverse else needed:
            if not self._keeps(key):
                raise SpecError(
                    f"The env needs {key!r} from step to step. Exclude it from the rollout instead."
                )
        for name in () if self.inverse else _OUTPUTS:
            setattr(specs, name, getattr(specs, name).exclude(*self.excluded_keys))

    def _inverts(self) -> bool:
        return self.inverse

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        return frame if self.inverse else self._without(frame)

    def _inv_frame(self, frame: Frame) -> Frame:
        return self._without(frame) if self.inverse else frame

    def _without(self, frame: Frame) -> Frame:
        return {key: value for key, value in frame.items() if self._keeps(key)}

    def _keeps(self, key: Key) -> bool:
        if key not in self._stays:
            self._stays[key] = not any(is_within(key, excluded) for excluded in self.excluded_keys)
        return self._stays[key]


class SelectTransform(Transform):
    """Keeps only some of the env's outputs, along with whatever the env needs from step to step.

    Args:
        *selected_keys: The keys to keep. A key may name a whole group.
        keep_rewards: Whether to keep the rewards too.
        keep_dones: Whether to keep the done flags too. An env needs them, so only stored steps can do without.
    """

    def __init__(self, *selected_keys: Key, keep_rewards: bool = True, keep_dones: bool = True) -> None:
        super().__init__()
        self.selected_keys = key_list(list(selected_keys))
        self.keep_rewards, self.keep_dones = keep_rewards, keep_dones
        # Until an env says otherwise, the data is a sample, whose weights a loss would silently do without.
        flags = [join(group, name) for group in ((), "next") for name in ("done", "terminated", "truncated")]
        self._keep(
            ["reward", ("next", "reward")], flags, ["index", "priority_weight", ("next", "placeholder")]
        )

    def extra_repr(self) -> str:
        return ", ".join(map(repr, self.selected_keys))

    def _keep(self, rewards: list[Key], flags: list[Key], needed: list[Key]) -> None:
        self._kept = [
            *self.selected_keys,
            *needed,
            *(rewards if self.keep_rewards else ()),
            *(flags if self.keep_dones else ()),
        ]
        self._stays: dict[Key, bool] = {}

    def _transform_specs(self, specs: SpecSet) -> None:
        def leaves(spec: Composite) -> list[Key]:
            return spec.keys(include_nested=True, leaves_only=True)

        for key in self.selected_keys:
            if not specs.holding(key):
                known = [leaf for name in _OUTPUTS for leaf in leaves(getattr(specs, name))]
                raise KeyError(f"SelectTransform keeps {key!r}, which is not among {known}.")
        needed = [*leaves(specs.state), *specs.action_masks.values(), *leaves(specs.placeholders())]
        self._keep(leaves(specs.reward), leaves(specs.done), needed)
        for key in leaves(specs.done):
            if path_of(key)[-1] in ("done", "terminated") and not self._keeps(key):
                raise SpecError(f"The env needs {key!r} from step to step. Leave keep_dones true.")
        for name in _OUTPUTS:
            spec = getattr(specs, name)
            setattr(specs, name, spec.select(*filter(self._keeps, leaves(spec))))

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        return {key: value for key, value in frame.items() if self._keeps(key)}

    def _keeps(self, key: Key) -> bool:
        if key not in self._stays:
            self._stays[key] = any(is_within(key, kept) for kept in self._kept)
        return self._stays[key]
