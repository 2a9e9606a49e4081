"""The items and cursor of a buffer that TorchRL 0.15 dumped from tensor or memmap storage.

Such a dump is JSON beside raw arrays, each with a row for every step of the ring. Its pickles are never read.
"""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rollick._core.compat.tensordict import Values, non_tensor
from rollick._core.saving.files import damaged
from rollick.data.replay_buffers import forms
from rollick.data.replay_buffers.storages.columns import Items, schema_of
from rollick.data.replay_buffers.storages.ring import State

_SINGLE_TENSOR = "_-single-tensor-_"


def is_torchrl_dump(folder: Path) -> bool:
    """Tell whether TorchRL wrote ``folder``."""
    return (folder / "buffer_metadata.json").is_file()


def read_torchrl_dump(folder: Path, ndim: int) -> tuple[State, Iterator[Values]]:
    """Return the dump as a state and chunks like our own. It does not record its ``ndim``."""
    storage = folder / "storage"
    if not (storage / "storage_metadata.json").is_file():
        raise ValueError(f"{folder} is a TorchRL dump, but not one of a filled tensor or memmap storage.")
    try:
        about, writer = _json(storage / "storage_metadata.json"), _json(folder / "writer" / "metadata.json")
        size, cursor = int(about["len"]), int(writer["cursor"])
        data = _tree(storage, about["metadata"]) if about["is_pytree"] else _tensordict(storage)
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, f"its metadata is not that of TorchRL 0.15 ({error!r})") from error
    if isinstance(data, TensorDict):
        data = data.exclude("index")  # TorchRL stores what we work out when sampling
    form, leaves = forms.split(data, ndim)
    steps, *lane_shape = shape = forms.leading_shape(leaves, ndim)
    lanes, capacity = math.prod(lane_shape), math.prod(shape)
    if not (0 <= cursor < steps and size in (capacity, cursor * lanes)):
        raise ValueError(
            f"{folder} holds {size} items with its cursor at {cursor}, which does not fit a storage of shape "
            f"{list(shape)}. Give this storage the ndim of the dumped one."
        )
    written = size + (cursor * lanes if size == capacity else 0)
    ring = {"kind": "tensor", "ndim": ndim, "lane_shape": tuple(lane_shape), "capacity": capacity}
    ring |= {"written": written, "form": form, "schema": schema_of(Items(form, leaves, shape))}
    filled = {key: leaf.reshape(capacity, *leaf.shape[ndim:])[:size] for key, leaf in leaves.items()}
    return {"storage": ring}, iter([filled])  # mapped, so one chunk takes no memory


def _json(path: Path) -> Any:
    if not os.path.isfile(path):  # a pipe would block for ever
        raise damaged(path, "the file is missing")
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise damaged(path, str(error)) from error


def _array(folder: Path, name: str, about: dict[str, Any]) -> Tensor:
    path, dtype = folder / f"{name}.memmap", vars(torch)[about["dtype"].removeprefix("torch.")]
    nbytes = math.prod(about["shape"]) * dtype.itemsize
    if not nbytes:
        return torch.empty(about["shape"], dtype=dtype)
    if not path.resolve().is_relative_to(folder.resolve()) or not os.path.isfile(path):
        raise damaged(path, "the file is missing from its folder")
    if path.stat().st_size != nbytes:
        raise damaged(path, f"it has {path.stat().st_size} bytes, where its shape and dtype need {nbytes}")
    with warnings.catch_warnings(action="ignore"):  # that the file is read-only: nothing writes to it
        return torch.from_numpy(np.memmap(path, np.uint8, "r")).view(dtype).view(about["shape"])


def _tensordict(folder: Path) -> TensorDict:
    about = _json(folder / "meta.json")
    entries = {}
    for name, entry in about.items():
        if not isinstance(entry, dict) or not entry.keys() & {"dtype", "type"}:
            continue
        stem = re.sub(r"[^\w.-]", lambda unsafe: quote(unsafe[0], safe=""), name, flags=re.ASCII)
        if (
            "dtype" not in entry and (folder / stem).resolve().parent != folder.resolve()
        ):  # or it could go in circles
            raise damaged(folder / "meta.json", f"its group {name!r} is no folder beside it")
        if "dtype" in entry:
            entries[name] = _array(folder, stem, entry)
        elif "NonTensor" in entry["type"]:
            entries[name] = non_tensor(_objects(folder / stem, about["shape"]))
        else:
            entries[name] = _tensordict(folder / stem)
    return TensorDict(entries, about["shape"])


def _objects(folder: Path, shape: list[int]) -> np.ndarray:
    objects = _json(folder / "meta.json").get("data")
    if not isinstance(objects, list):
        raise ValueError(
            f"{folder} holds Python objects that only pickle can read. Dump it without that key."
        )
    for _ in shape[1:]:
        objects = [part for row in objects for part in row]
    return np.fromiter(objects, object).reshape(shape)


def _tree(folder: Path, metadata: dict[str, Any]) -> Any:
    """Return nested dicts, and tuples where names count from 0: the dump does not tell them from lists."""
    if _SINGLE_TENSOR in metadata:
        return _array(folder, _SINGLE_TENSOR, metadata[_SINGLE_TENSOR])
    tree: dict[str, Any] = {}
    for name, about in metadata.items():
        *groups, last = name.split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[last] = _array(folder, name.replace(".", "/"), about)
    return _with_tuples(tree)


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    parts = {name: _with_tuples(part) for name, part in node.items()}
    return tuple(parts.values()) if list(parts) == [str(place) for place in range(len(parts))] else parts
