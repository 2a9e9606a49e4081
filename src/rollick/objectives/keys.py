"""The names of the entries that losses and estimators read and write."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from rollick._core.batch import Batch
from rollick._core.keys import Key, join, key_list


def renamed[Keys](
    keys: Keys, names: Mapping[str, Key | list[Key] | None], owner: object, error: type[Exception]
) -> Keys:
    """Return the dataclass ``keys`` with other ``names``. None restores a default."""
    defaults, changes = vars(type(keys)()), {}
    for name, key in names.items():
        if name not in defaults:
            raise error(f"{type(owner).__name__} has no key called {name!r}. It has {list(defaults)}.")
        changes[name] = (
            defaults[name] if key is None else key_list(key) if isinstance(key, list) else join(key)
        )
    return dataclasses.replace(keys, **changes)  # type: ignore[type-var]


def refuse_observations(batch: Batch, keys: Iterable[Key], owner: Any) -> None:
    """Raise if one of ``keys``, which mean something else to ``owner``, is the name of an observation.

    An observation is told by its twin under ``"next"``.
    """
    for key in keys:
        if key in batch and join("next", key) in batch:
            raise ValueError(
                f"The batch has an observation called {key!r}, and {type(owner).__name__} uses that name for "
                "something else. Rename the observation with RenameTransform, or the other with set_keys."
            )
