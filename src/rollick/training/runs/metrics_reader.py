"""Reading ``metrics.csv``, also while a run writes it, or after a spreadsheet has saved it."""

import csv
import io
import re
from pathlib import Path

from rollick.training.runs.metrics import Row
from rollick.training.runs.text import decoded
from rollick.training.settings.values import whole_number_of

_NUMBER = re.compile(r"[-+]?(?:[\d.,]*\d[\d.,]*(?:e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def read_metrics(path: Path) -> list[Row]:
    """Return the rows, without their empty cells. A column that holds no number at all is a note, and is left out."""
    text = decoded(path.read_bytes(), errors="replace")  # only notes can hold anything but ASCII
    text = text.replace("\N{MINUS SIGN}", "-")
    header = text.partition("\n")[0]
    delimiter = max(",;\t", key=header.count)
    try:
        names, *lines = [
            [cell.strip() for cell in line] for line in csv.reader(io.StringIO(text), delimiter=delimiter)
        ]
    except (csv.Error, ValueError):
        names, lines = [], []
    if "frames" not in names:  # the header's case has been changed
        names = [name.upper() if name.upper() == "ESS" else name.lower() for name in names]
    if "frames" not in names:
        raise ValueError(f"{path} must start with comma-separated column names, one of them 'frames'.")
    if lines and not text.endswith("\n") and len(lines[-1]) < len(names):  # a live run is writing it
        lines.pop()
    numbers = [
        (at, cell)
        for line in lines
        for at, cell in enumerate(line)
        if len(cell) < 64 and _NUMBER.fullmatch(cell)
    ]
    columns = {
        at: names[at] for at in sorted({names.index("frames"), *(at for at, _ in numbers)}) if at < len(names)
    }
    has_decimal_commas = delimiter != "," and not any("." in cell for _, cell in numbers)
    rows = []
    for number, cells in enumerate(lines, start=2):
        if not any(cells):
            continue
        try:
            if len(cells) > len(names) or len(cells) <= max(columns):
                raise ValueError(cells)
            given = {name: cells[at] for at, name in columns.items() if cells[at]}
            row = {
                name: float(cell.replace(",", ".") if has_decimal_commas else cell)
                for name, cell in given.items()
            }
            rows.append(row | {"frames": whole_number_of(given["frames"])})
        except (ValueError, KeyError, ArithmeticError):
            raise ValueError(
                f"Line {number} of {path} must hold a plain number or nothing in each of {len(names)} columns, "
                f"with frames given, not {delimiter.join(cells)[:200]!r}."
            ) from None
    return rows
