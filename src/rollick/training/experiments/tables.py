"""Tables for a terminal, Markdown and CSV. In each, a user's names stay text."""

import csv
import io
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

from rollick.training.progress import number
from rollick.training.results.statistics import Estimate
from rollick.training.settings.messages import printable


class Table(NamedTuple):
    """Rows of cells under a header. The first ``names`` columns hold words, and the others figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    names: int = 1

    def text(self) -> str:
        """Return aligned columns."""
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(at: int, cell: str) -> str:
            space = " " * (widths[at] - cell_len(cell))
            return cell + space if at < self.names else space + cell

        aligned = ["  ".join(padded(at, cell) for at, cell in enumerate(line)).rstrip() for line in lines]
        return "\n".join([printable(self.title), *aligned] if self.title else aligned)

    def markdown(self) -> str:
        """Return a table in GitHub's Markdown."""
        rule = ["---" if at < self.names else "---:" for at in range(len(self.header))]
        header, *rows = [[as_markdown(cell) for cell in row] for row in (self.header, *self.rows)]
        lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
        return "\n".join([f"### {as_markdown(self.title)}\n", *lines] if self.title else lines)


def as_markdown(text: str) -> str:
    """Return text that no Markdown reader takes for a link, a tag, a formula or a cell's end."""
    special = r"[\\`*\[\]<>|&#$~@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda match: f"&#{ord(match[0])};", printable(text))


def as_csv(rows: Sequence[Sequence[str | float | None]]) -> str:
    """Return CSV, with a quote before any text that a spreadsheet would take for a formula."""

    def cell(value: str | float | None) -> str | float:
        if isinstance(value, str):
            return re.sub(r"^(?=\s*[-=+@])", "'", printable(value))
        return value if value is not None and math.isfinite(value) else ""

    # Quoted, a name stays one cell even where the spreadsheet splits at semicolons.
    csv.writer(text := io.StringIO(), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [cell(value) for value in row] for row in rows
    )
    return text.getvalue()


def with_interval(estimate: Estimate) -> str:
    """Return an estimate as ``412.0 (380.5 to 441.2)``."""
    if math.isnan(estimate.low):
        return number(estimate.value)
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"
