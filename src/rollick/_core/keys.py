"""Nested keys in one normal form: a string at the root, a flat tuple of strings below it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Key = str | tuple[str, ...]
Path = tuple[str, ...]


def path_of(key: Any) -> Path:
    """Return the names that lead to ``key``, which may hold tuples within tuples."""
    if isinstance(key, str):
        return (key,)
    if isinstance(key, tuple):
        return tuple([name for part in key for name in path_of(part)])
    raise TypeError(f"A key is a string or a tuple of strings, not {key!r}.")


def join(*parts: Any) -> Key:
    """Return the normal form of the key made of ``parts``: ``join("next", ("a", "b"))``."""
    path = path_of(parts)
    return path[0] if len(path) == 1 else path


def sibling(key: Key, name: str) -> Key:
    """Return the key called ``name`` in the same group as ``key``."""
    return join(path_of(key)[:-1], name)


def is_within(key: Key, group: Key) -> bool:
    """Tell whether ``key`` is ``group`` or lies below it. Every key is within ``()``."""
    prefix = path_of(group)
    return path_of(key)[: len(prefix)] == prefix


def key_list(keys: Key | Sequence[Key] | None) -> list[Key]:
    """Return one key, a list of keys or None as a list. A tuple is one nested key."""
    if keys is None:
        return []
    if isinstance(keys, (str, tuple)):
        return [join(keys)]
    return [join(key) for key in keys]


def nest(leaves: Mapping[Key, Any], group: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """Return flat ``leaves`` as a tree, in their order. ``group`` makes each node from a dict of its children."""

    def build(paths: dict[Path, Any]) -> Any:
        if () in paths:
            return paths[()]
        children: dict[str, dict[Path, Any]] = {}
        for path, leaf in paths.items():
            children.setdefault(path[0], {})[path[1:]] = leaf
        return group({name: build(below) for name, below in children.items()})

    return build({path_of(key): leaf for key, leaf in leaves.items()})


def nest_several(leaves: Mapping[Key, Any], group: Callable[[dict[str, Any]], Any] = dict) -> Any:
    """As `nest`, but an only leaf is returned as it is."""
    return next(iter(leaves.values())) if len(leaves) == 1 else nest(leaves, group)
