"""An adapter's ``available_envs``."""

from collections.abc import Callable
from typing import Any


class Catalog:
    """A class attribute that asks the simulator for its tasks when it is read. Without the extra, it is empty."""

    def __init__(self, tasks: Callable[[], list[Any]]) -> None:
        self._tasks = tasks

    def __get__(self, instance: object, owner: type) -> list[Any]:
        try:
            return self._tasks()
        except ModuleNotFoundError:
            return []
