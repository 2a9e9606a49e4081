"""What every picture shares. Only this module imports matplotlib, which is an extra."""

import io
from pathlib import Path
from typing import Any

from rollick._core.errors import import_extra
from rollick._core.saving.files import PathLike, atomic_file
from rollick.training.settings.messages import printable

_FORMATS = (".png", ".svg", ".pdf", ".jpg")

_Figure: Any = import_extra("matplotlib.figure", "plots").Figure
ticker = import_extra("matplotlib.ticker", "plots")


class Figure(_Figure):
    """A matplotlib figure that a notebook shows even if pyplot has never been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def new_figure(width: float, height: float) -> Figure:
    """Return an empty figure of this many inches."""
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def add_panel(figure: Any, down: int, across: int, place: int) -> Any:
    """Add axes with a faint grid. ``place`` counts from 1."""
    panel = figure.add_subplot(down, across, place)
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    return panel


def as_text(name: str) -> str:
    """Return a user's words so that matplotlib draws them as they are, and not as a formula."""
    return printable(name).replace("$", r"\$")


def picture_path(out: PathLike) -> Path:
    """Return where to write a picture, if its kind is known."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"A plot's file name ends in one of {', '.join(_FORMATS)}, and {path.name!r} does not."
        )
    return path


def save(figure: Figure, path: Path) -> None:
    """Write a picture whole, or not at all."""
    with atomic_file(path) as partial:
        figure.savefig(partial)
