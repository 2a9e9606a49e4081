"""Words for what a user mistyped."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


def suggestion(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """Return a sentence that offers the nearest of ``known``, else ``otherwise``, else all of them."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    typed = name.lower()[:200]
    # Initials, such as lr, resemble nothing letter by letter.
    nearest = [
        full for full in by_lower_case if len(_initials(full)) > 1 and _initials(full) == typed.strip("-")
    ]
    nearest = nearest or difflib.get_close_matches(
        typed, by_lower_case, n=1, cutoff=0.65 if "--" in typed else 0.6
    )
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    return otherwise or f"Choose from: {', '.join(by_lower_case.values())}."


@contextlib.contextmanager
def noting(note: str) -> Iterator[None]:
    """Add ``note`` to any error in the block, to say which setting's code has raised it."""
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


def printable(text: str) -> str:
    """Return ``text`` with its control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _initials(name: str) -> str:
    return "".join(word[:1] for word in name.replace("_", "-").split("-"))
