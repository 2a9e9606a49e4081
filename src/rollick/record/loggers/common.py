"""What every logger offers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

Folder = str | os.PathLike[str]


class Logger(ABC):
    """The base class of the loggers, each of which writes the record of one run.

    A subclass defines ``_create_experiment``, which returns the client that does the writing, and `log_scalar`,
    `log_video` and `log_hparams`. A logger is also a context manager, which closes it.

    Args:
        exp_name: The name of the record.
        log_dir: The folder for its files, or None if it needs none.
    """

    id: str | None = None
    """What the service calls this run, if it names runs."""

    def __init__(self, exp_name: str, log_dir: Folder | None) -> None:
        self.exp_name = exp_name
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self._next_steps: dict[str, int] = {}
        self.experiment = self._create_experiment()
        """The client that does the writing."""

    @abstractmethod
    def _create_experiment(self) -> Any:
        """Open the record, and return its client."""

    @abstractmethod
    def log_scalar(self, name: str, value: float, step: int | None = None) -> None:
        """Log one number.

        Args:
            name: The name of the curve, such as ``"train/loss"``.
            value: A number, or a tensor or array of one element.
            step: Its place on the x axis. The default is one more than this name's last.
        """

    @abstractmethod
    def log_video(self, name: str, video: Tensor, step: int | None = None, **kwargs: Any) -> None:
        """Log a video.

        Args:
            name: The name to log it under.
            video: The pictures, of shape ``[..., time, colours, height, width]``, as bytes or as floats from 0 to
                1.
            step: Its place on the x axis. The default is one more than this name's last.
            **kwargs: The logger's own options. Each of rollick's takes ``fps``, the pictures a second.
        """

    @abstractmethod
    def log_hparams(self, cfg: Mapping[str, Any]) -> None:
        """Log the run's settings, which ``cfg`` holds by name."""

    def log_histogram(self, name: str, data: Any, **kwargs: Any) -> None:
        """Log how some numbers are distributed. Only the TensorBoard and W&B loggers can.

        Args:
            name: The name to log it under.
            data: The numbers, as a tensor or an array.
            **kwargs: The logger's own options, such as ``step`` and ``bins``.
        """
        raise NotImplementedError(f"{type(self).__name__} has no histograms. Use TensorBoard or W&B.")

    def log_metrics(
        self, metrics: Mapping[str, Any] | TensorDictBase, step: int | None = None, *, keys_sep: str = "/"
    ) -> dict[str, Any]:
        """Log several numbers at one step.

        Args:
            metrics: The values by name, as a dict or a TensorDict, which may be nested. Each number of a vector is
                logged as a point of its own, and None is skipped.
            step: Its place on the x axis. The default is one more than this name's last.
            keys_sep: What joins the parts of a nested key into one name.

        Returns:
            The metrics as a flat dict of Python numbers and lists.
        """
        plain = plain_metrics(metrics, keys_sep)
        for name, value in plain.items():
            for number in points_of(value):
                self.log_scalar(name, number, step=step)
        return plain

    def state_dict(self) -> dict[str, Any]:
        """Return the run's id and step counts, with which ``get_logger(..., state_dict=)`` continues this record."""
        return {"id": self.id, "next_steps": dict(self._next_steps)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on counting steps from a ``state_dict`` that was saved by a logger of the same record."""
        if state_dict["id"] != self.id:
            raise ValueError(
                f"The state is of the run {state_dict['id']!r}, and this logger writes to {self.id!r}. "
                "To continue that run, give the state to get_logger(..., state_dict=)."
            )
        self._next_steps = dict(state_dict["next_steps"])

    def flush(self, timeout: float | None = None) -> None:  # noqa: B027
        """Write out whatever the client has buffered. ``timeout`` is accepted for TorchRL's sake, and ignored."""

    def close(self, timeout: float | None = None) -> None:  # noqa: B027
        """Finish the record. Doing so again does nothing. ``timeout`` is accepted for TorchRL's sake, and ignored."""

    def shutdown(self, timeout: float | None = None) -> None:
        """Call `close`, with the same ``timeout``."""
        self.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(exp_name={self.exp_name!r}, log_dir={self.log_dir!r})"

    def _step_of(self, name: str, step: int | None) -> int:
        step = self._next_steps.get(name, 0) if step is None else int(step)
        self._next_steps[name] = step + 1
        return step


def flattened(tree: Mapping[Any, Any] | TensorDictBase, separator: str) -> dict[str, Any]:
    """Return the leaves of nested mappings, under their joined keys."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        name = separator.join(key) if isinstance(key, tuple) else str(key)
        if isinstance(value, (Mapping, TensorDictBase)):
            leaves |= {
                f"{name}{separator}{inner}": leaf for inner, leaf in flattened(value, separator).items()
            }
        else:
            leaves[name] = value
    return leaves


def plain_metrics(metrics: Mapping[str, Any] | TensorDictBase, separator: str) -> dict[str, Any]:
    """Return flat metrics in which each array has become a number, or a list if it holds several."""

    def plain(value: Any) -> Any:
        if not isinstance(value, (Tensor, np.ndarray, np.generic)):
            return value
        numbers = value.reshape(-1).tolist()
        return numbers[0] if len(numbers) == 1 else numbers

    return {name: plain(value) for name, value in flattened(metrics, separator).items()}


def points_of(value: Any) -> list[Any]:
    """Return the numbers in one of `plain_metrics`."""
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def number_of(name: str, value: Any) -> float:
    """Return a number or an array of one element as a float."""
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{name!r} must be one number to be logged, and it is {value!r}.") from error
