"""The one private protocol between the layers of an env."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollick._core.arrays import Array
from rollick._core.layout import Frame, Layout, nest_next, unnest_next


@dataclass(frozen=True, slots=True)
class Stepper:
    """Two functions over frames. Simulators, transforms and batches each give one, and wrap one another.

    Neither function changes the frame that it is given, or an array that it has returned before.
    """

    layout: Layout

    reset: Callable[..., Frame]
    """``reset(request, **kwargs)`` returns first observations and state, with every done flag false.

    ``request`` is None, or a frame. If that has ``_reset`` masks (see `Layout.rows_to_reset`), only the marked
    rows start again. The other rows of the result may hold any valid values: the top layer restores them.
    """

    step: Callable[[Frame], Frame]
    """``step(frame)`` returns what belongs under ``"next"``, with ``done = terminated | truncated``."""

    actions_only: bool = False
    """Whether ``step`` reads nothing but the actions, so that a batch need hand its rows nothing else."""


class EpisodesLost(RuntimeError):
    """Raised by a step that ``rows`` of the batch could not take, since their worker has been replaced.

    Reset those rows and step again. The other rows have stepped, and then give the results that they kept.
    """

    def __init__(self, rows: Array) -> None:
        super().__init__(
            "A worker was replaced, and its episodes are lost. Use max_restarts only on the outermost batch."
        )
        self.rows = rows


def converted(stepper: Stepper, layout: Layout) -> Stepper:
    """Return ``stepper`` for frames of ``layout``'s kind of array and device."""
    inner = stepper.layout
    if inner.uses_numpy == layout.uses_numpy and (inner.uses_numpy or inner.device == layout.device):
        return stepper

    def convert(frame: Frame, target: Layout) -> Frame:
        return nest_next({key: target.copy_in(value) for key, value in unnest_next(frame).items()})

    def reset(request: Frame | None, **kwargs: Any) -> Frame:
        return convert(stepper.reset(request and convert(request, inner), **kwargs), layout)

    return Stepper(
        layout,
        reset,
        lambda frame: convert(stepper.step(convert(frame, inner)), layout),
        stepper.actions_only,
    )


def overrides(instance: object, base: type, *names: str) -> bool:
    """Tell whether any of the named methods of ``instance`` is not the one that ``base`` defines."""
    return any(
        name in vars(instance) or getattr(type(instance), name) is not getattr(base, name) for name in names
    )
