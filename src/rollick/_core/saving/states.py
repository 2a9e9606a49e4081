"""Nested state on disk without pickle: its structure as JSON, and its arrays as safetensors.

None, booleans, whole numbers, finite floats, strings and lists are themselves in the JSON. Anything else is
an object whose first key names its type, such as ``{"tuple": [1, 2]}`` or ``{"tensor": "3"}``.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from tensordict import TensorDictBase
from torch import Tensor

from rollick._core.compat.tensordict import assemble, flatten, group_shapes
from rollick._core.saving.files import PathLike, damaged

_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError)
"""What Python, NumPy and torch raise when a file's entries make no sense. Too deep a tree is a RuntimeError."""
_MOST_CHARACTERS = 2**28
"""The limit for one array of strings. Each takes the room of the longest, so a small file could fill memory."""


def save_state(stem: PathLike, state: Any) -> None:
    """Write ``state`` to ``<stem>.json`` and ``<stem>.safetensors``. Call it inside `files.saving`."""
    encoder = _Encoder()
    text = json.dumps(encoder.encode(state, ()), allow_nan=False)
    tensors, memories = {}, set()
    for name, tensor in encoder.tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in memories else tensor  # safetensors refuses shared memory
        memories.add(memory)
    Path(f"{stem}.json").write_text(text)
    # safetensors' own writer would ignore the umask, and hide why a write failed.
    Path(f"{stem}.safetensors").write_bytes(save(tensors))


def load_state(stem: PathLike) -> Any:
    """Return what `save_state` wrote, with its tensors on the CPU."""
    tree_file, tensor_file = Path(f"{stem}.json"), Path(f"{stem}.safetensors")
    for file in (tree_file, tensor_file):
        if not file.is_file():  # a pipe would block for ever
            raise damaged(file, "the file is missing")
    try:
        tensors = load_file(tensor_file)
    except (SafetensorError, *_UNREADABLE) as error:
        raise damaged(tensor_file, f"{error!s:.200}") from error
    try:
        return _decode(json.loads(tree_file.read_bytes()), tensors)
    except _UNREADABLE as error:
        raise damaged(tree_file, f"{error!r:.200}") from error


def state_bytes(state: Any) -> int:
    """Return a little more than `save_state` would write, and raise where it would refuse."""
    encoder = _Encoder()
    text = json.dumps(encoder.encode(state, ()))
    return len(text) + 8192 + sum(tensor.nbytes + 128 for tensor in encoder.tensors.values())


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def encode(self, value: Any, where: tuple[Any, ...]) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind in (list, tuple, torch.Size):
            parts = [self.encode(part, (*where, place)) for place, part in enumerate(value)]
            return parts if kind is list else {"tuple" if kind is tuple else "size": parts}
        if isinstance(value, dict):
            pairs = [[self.encode(key, where), self.encode(value[key], (*where, key))] for key in value]
            return {"dict": dict(pairs) if all(type(key) is str for key in value) else pairs}
        if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested:
            if value.is_complex():  # safetensors knows only one of these dtypes
                return {"complex": self._keep(torch.view_as_real(value.detach().resolve_conj()))}
            return {"tensor": self._keep(value)}
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufOU":
            return self._encode_numpy(value, where)
        if kind is bytes:
            return {"bytes": self._keep(torch.from_numpy(np.frombuffer(value, np.uint8).copy()))}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, TensorDictBase):
            return {
                "tensordict": self.encode(flatten(value), where),
                "batch_size": list(value.batch_size),
                "groups": self.encode(group_shapes(value), where),
                "names": list(value.names) if any(value.names) else None,
            }
        place = "".join(f"[{key!r}]" for key in where) or "the top"
        raise TypeError(
            f"Cannot save the {kind.__name__} at {place} without pickle. Turn it into tensors, arrays, "
            "numbers, strings, lists or dicts, or leave that key out."
        )

    def _encode_numpy(self, value: np.ndarray | np.generic, where: tuple[Any, ...]) -> Any:
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            objects = self.encode(array.reshape(-1).tolist(), where)
            encoded = {"objects": objects, "shape": list(array.shape), "kind": array.dtype.kind}
        else:
            native = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
            encoded = {"array": self._keep(torch.from_numpy(native))}
        return {"scalar": encoded} if isinstance(value, np.generic) else encoded

    def _keep(self, tensor: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = tensor
        return name


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    """Undo `_Encoder.encode`. Each tensor is handed out once, so a small file cannot ask for endless copies."""
    if isinstance(node, list):
        return [_decode(part, tensors) for part in node]
    if not isinstance(node, dict):
        return node
    match node:
        case {"dict": dict(entries)}:
            return {key: _decode(part, tensors) for key, part in entries.items()}
        case {"dict": pairs}:
            return dict(_decode(pairs, tensors))
        case {"tensor": name}:
            return tensors.pop(name).clone()  # or it would keep the file mapped
        case {"complex": name}:
            return torch.view_as_complex(tensors.pop(name).clone())
        case {"array": name}:
            return tensors.pop(name).numpy().copy()
        case {"bytes": name}:
            return tensors.pop(name).numpy().tobytes()
        case {"tuple": parts}:
            return tuple(_decode(parts, tensors))
        case {"size": parts}:
            return torch.Size(parts)
        case {"float": text}:
            return float(text)
        case {"scalar": array}:
            return _decode(array, tensors)[()]
        case {"dtype": name} if isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        case {"objects": parts, "shape": shape, "kind": kind}:
            objects = np.fromiter(_decode(parts, tensors), object, len(parts)).reshape(shape)
            return _strings(objects) if kind == "U" else objects
        case {"tensordict": values, "batch_size": batch_size, "groups": groups, "names": names}:
            return assemble(_decode(values, tensors), batch_size, None, _decode(groups, tensors), names)
    raise ValueError(f"unknown entry {list(node)}")


def _strings(objects: np.ndarray) -> np.ndarray:
    longest = max(map(str.__len__, objects.flat), default=0)
    if longest * objects.size > _MOST_CHARACTERS:
        raise ValueError(f"an array of {objects.size:,} strings of up to {longest:,} characters is too large")
    return objects.astype(str)
