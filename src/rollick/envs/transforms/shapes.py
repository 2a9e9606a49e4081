"""Transforms that rearrange values."""

import functools
import warnings
from collections.abc import Sequence

import torch

from rollick._core import arrays
from rollick._core.arrays import Array
from rollick._core.compat.torch import may_use_numpy
from rollick._core.errors import SpecError
from rollick._core.keys import Key, join, path_of
from rollick._core.layout import Frame
from rollick.data.specs import TensorSpec, Unbounded
from rollick.envs._engine.spec_set import SpecSet
from rollick.envs.transforms._specs import leaf_of, map_inputs, map_outputs, put
from rollick.envs.transforms.base import Keys, Transform


class CatTensors(Transform):
    """Concatenates several observations into one.

    Parts of different dtypes are promoted as torch does. On the CPU, it warns if that rounds a whole number.

    Args:
        in_keys: The observations to join. The default is all of them.
        out_key: Where the result goes.
        dim: The dimension to join along, counted from the end.
        del_keys: Whether to remove the parts. One that the env reads at each step, such as ``step_count``, stays.
        unsqueeze_if_oor: Whether a part that has too few dimensions for ``dim`` gets one there, of length 1.
        sort: Whether to join the parts in the order of their names, rather than in the order given.
    """

    def __init__(
        self,
        in_keys: Keys = None,
        out_key: Key = "observation_vector",
        dim: int = -1,
        *,
        del_keys: bool = True,
        unsqueeze_if_oor: bool = False,
        sort: bool = True,
    ) -> None:
        # A tuple lists the parts, as in TorchRL, unless there turns out to be one nested key of that name.
        self._nested_key = join(in_keys) if isinstance(in_keys, tuple) else None
        super().__init__(list(in_keys) if isinstance(in_keys, tuple) else in_keys)
        self.dim, self.del_keys, self.unsqueeze_if_oor, self.sort = dim, del_keys, unsqueeze_if_oor, sort
        self._takes_all, self._batch_dims = in_keys is None, 0
        self.out_keys = [join(out_key)]
        self._use(self.in_keys, kept=[])

    def _use(self, keys: list[Key], kept: list[Key]) -> None:
        self.in_keys = sorted(keys, key=path_of) if self.sort else keys
        self._deleted = [key for key in keys if self.del_keys and key not in kept]

    def _transform_specs(self, specs: SpecSet) -> None:
        observations, self._batch_dims = specs.observation, len(specs.batch_size)
        if self._nested_key is not None and self._nested_key in observations:
            self.in_keys = [self._nested_key]
        self._nested_key = None
        self._use(
            observations.keys(include_nested=True, leaves_only=True) if self._takes_all else self.in_keys,
            [*specs.state.keys(include_nested=True, leaves_only=True), *specs.action_masks.values()],
        )
        missing = [key for key in self.in_keys if key not in observations]
        if missing:
            known = observations.keys(include_nested=True, leaves_only=True)
            raise KeyError(f"CatTensors reads {missing}, but the observations are {known}.")
        example = self._joined({key: leaf_of(self, observations, key).zero() for key in self.in_keys})
        put(specs, observations, self.out_keys[0], Unbounded(example.shape, example.device, example.dtype))
        specs.observation = observations.exclude(*(key for key in self._deleted if key != self.out_keys[0]))

    def _call_frame(self, frame: Frame, strict: bool = True) -> Frame:
        if self._nested_key is not None and self._nested_key in frame:
            self._use([self._nested_key], kept=[])
        missing = [key for key in self.in_keys if key not in frame]
        if missing or not self.in_keys:
            raise KeyError(f"CatTensors needs in_keys among {list(frame)}, and has {self.in_keys}.")
        kept = {key: value for key, value in frame.items() if key not in self._deleted}
        return {**kept, self.out_keys[0]: self._joined(frame)}

    def _joined(self, frame: Frame) -> Array:
        parts = [frame[key] for key in self.in_keys]
        dtype = functools.reduce(torch.promote_types, map(arrays.dtype_of, parts))
        parts = [_promoted(key, part, dtype) for key, part in zip(self.in_keys, parts, strict=True)]
        if self.unsqueeze_if_oor:
            batch_dims = frame["done"].ndim - 1 if "done" in frame else self._batch_dims
            needed = self.dim + 1 if self.dim >= 0 else batch_dims - self.dim
            parts = [_unsqueezed(part, self.dim) if part.ndim < needed else part for part in parts]
        try:
            return arrays.concatenate(parts, self.dim)
        except (ValueError, RuntimeError, IndexError) as error:
            shapes = {key: tuple(frame[key].shape) for key in self.in_keys}
            raise SpecError(
                f"CatTensors cannot join {shapes} along dimension {self.dim}. Flatten or unsqueeze them first."
            ) from error


class FlattenObservation(Transform):
    """Flattens several neighbouring dimensions of a value into one.

    Args:
        first_dim: The first dimension to flatten, counted from the end.
        last_dim: The last dimension to flatten, counted from the end.
        in_keys: The outputs to flatten. The default is ``"pixels"``.
        out_keys: Where each result goes. By default it replaces the value that was read.
        allow_positive_dim: Whether a dimension may also be counted from the start. 0 is then the first one after
            the env's batch dimensions.
    """

    def __init__(
        self,
        first_dim: int,
        last_dim: int,
        in_keys: Keys = None,
        out_keys: Keys = None,
        allow_positive_dim: bool = False,
    ) -> None:
        super().__init__(in_keys or ["pixels"], out_keys)
        self.first_dim, self.last_dim = (
            _checked_dim(dim, allow_positive_dim) for dim in (first_dim, last_dim)
        )
        self._batch_dims = 0

    def _transform_specs(self, specs: SpecSet) -> None:
        self._batch_dims = len(specs.batch_size)
        map_outputs(self, specs, lambda spec: spec.flatten(*self._dims(spec.ndim)))

    def _map(self, value: Array) -> Array:
        first, last = self._dims(value.ndim)
        return value.reshape(*value.shape[:first], -1, *value.shape[last + 1 :])

    def _dims(self, ndim: int) -> tuple[int, int]:
        first, last = (
            dim + (ndim if dim < 0 else self._batch_dims) for dim in (self.first_dim, self.last_dim)
        )
        if not self._batch_dims <= first <= last < ndim:
            raise ValueError(
                f"FlattenObservation({self.first_dim}, {self.last_dim}) does not fit values with "
                f"{ndim - self._batch_dims} dimensions after the batch's."
            )
        return first, last


class UnsqueezeTransform(Transform):
    """Adds a dimension of length 1 to the env's outputs, or to its inputs as the policy sees them.

    Args:
        dim: The place of that dimension, counted from the end.
        allow_positive_dim: Whether a dimension may also be counted from the start. 0 is then the first one after
            the env's batch dimensions.
        in_keys: The outputs that get the dimension. By default there are none.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the policy gives with the dimension. It is removed for the env.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def __init__(
        self,
        dim: int,
        *,
        allow_positive_dim: bool = False,
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dim = self._whole_dim = _checked_dim(dim, allow_positive_dim)

    def _transform_specs(self, specs: SpecSet) -> None:
        self._whole_dim = self.dim if self.dim < 0 else self.dim + len(specs.batch_size)
        map_outputs(self, specs, lambda spec: spec.unsqueeze(self._whole_dim))
        map_inputs(self, specs, lambda spec: spec.unsqueeze(self._whole_dim))

    def _map(self, value: Array) -> Array:
        return _unsqueezed(value, self._whole_dim)

    def _map_inverse(self, value: Array) -> Array:
        return value.squeeze(self._whole_dim)


class SqueezeTransform(UnsqueezeTransform):
    """Removes a dimension of length 1 from the env's outputs, or from its inputs as the policy sees them.

    Args:
        dim: The place of that dimension, counted from the end.
        allow_positive_dim: Whether a dimension may also be counted from the start. 0 is then the first one after
            the env's batch dimensions.
        in_keys: The outputs that lose the dimension. By default there are none.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the policy gives without the dimension. It is put back for the env.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def _transform_specs(self, specs: SpecSet) -> None:
        def squeezed(spec: TensorSpec) -> TensorSpec:
            self._require_unit(spec.shape, len(specs.batch_size))
            return spec.squeeze(self._whole_dim)

        self._whole_dim = self.dim if self.dim < 0 else self.dim + len(specs.batch_size)
        map_outputs(self, specs, squeezed)
        map_inputs(self, specs, squeezed)

    def _map(self, value: Array) -> Array:
        self._require_unit(value.shape, 0)
        return value.squeeze(self._whole_dim)

    def _map_inverse(self, value: Array) -> Array:
        return _unsqueezed(value, self._whole_dim)

    def _require_unit(self, shape: Sequence[int], batch_dims: int) -> None:
        dim = self._whole_dim + len(shape) if self._whole_dim < 0 else self._whole_dim
        if not batch_dims <= dim < len(shape) or shape[dim] != 1:
            raise SpecError(
                f"SqueezeTransform({self.dim}) needs a dimension of length 1 there, after the batch's, and the "
                f"shape is {tuple(shape)}. Check its dim and its keys."
            )


class PermuteTransform(Transform):
    """Reorders the last dimensions of the env's outputs, or of its inputs as the policy sees them.

    Args:
        dims: The new order, counted from the end. For example, ``(-1, -3, -2)`` puts a picture's colours first.
        in_keys: The outputs to reorder. By default there are none.
        out_keys: Where each result goes. By default it replaces the value that was read.
        in_keys_inv: The env's inputs that the policy gives in the new order. It is undone for the env.
        out_keys_inv: The names that the policy uses for those inputs. The default is ``in_keys_inv``.
    """

    def __init__(
        self,
        dims: Sequence[int],
        in_keys: Keys = None,
        out_keys: Keys = None,
        in_keys_inv: Keys = None,
        out_keys_inv: Keys = None,
    ) -> None:
        if sorted(dims) != list(range(-len(dims), 0)):
            raise ValueError(
                f"dims lists each of the last dimensions once, such as (-1, -3, -2), not {dims}."
            )
        super().__init__(in_keys, out_keys, in_keys_inv, out_keys_inv)
        self.dims = tuple(dims)
        self._inverse_dims = tuple(self.dims.index(dim) - len(dims) for dim in range(-len(dims), 0))

    def _transform_specs(self, specs: SpecSet) -> None:
        def permuted(spec: TensorSpec) -> TensorSpec:
            if spec.ndim - len(specs.batch_size) < len(self.dims):
                raise SpecError(
                    f"PermuteTransform({self.dims}) does not fit the shape {tuple(spec.shape)}, where the batch "
                    f"size is {tuple(specs.batch_size)}. Check its dims and its keys."
                )
            return spec._reshaped(self._map)

        map_outputs(self, specs, permuted)
        map_inputs(self, specs, permuted)

    def _map(self, value: Array) -> Array:
        return _permuted(value, self.dims)

    def _map_inverse(self, value: Array) -> Array:
        return _permuted(value, self._inverse_dims)


def _permuted(value: Array, dims: tuple[int, ...]) -> Array:
    order = (*range(value.ndim - len(dims)), *dims)
    return value.permute(order) if isinstance(value, torch.Tensor) else value.transpose(order)


def _promoted(key: Key, part: Array, dtype: torch.dtype) -> Array:
    """Cast a part for joining. A float holds only some whole numbers: float32 those up to 2**24."""
    own = arrays.dtype_of(part)
    may_round = dtype.is_floating_point and not own.is_floating_point and own.itemsize >= dtype.itemsize
    # Looking would wait for a device, and cannot be recorded.
    can_look = not isinstance(part, torch.Tensor) or (part.is_cpu and may_use_numpy())
    if may_round and can_look and arrays.cast_exactly(part, dtype) is None:
        warnings.warn(
            f"CatTensors rounds the whole numbers of {key!r} to {dtype}, which makes some of them equal. "
            "Shift them nearer to 0 with ObservationNorm first, or leave the key out.",
            stacklevel=1,
        )
    return arrays.cast(part, dtype)


def _unsqueezed(value: Array, dim: int) -> Array:
    place = dim % (value.ndim + 1)
    return value.reshape(*value.shape[:place], 1, *value.shape[place:])


def _checked_dim(dim: int, allow_positive: bool) -> int:
    if dim >= 0 and not allow_positive:
        raise ValueError(
            f"Count the dimension {dim} from the end, so that it holds for any batch, or pass "
            "allow_positive_dim=True to count from after the env's batch dimensions."
        )
    return dim
