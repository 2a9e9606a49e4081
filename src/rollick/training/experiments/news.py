"""What a job tells whoever started it. This imports no torch, so a cluster's `Mailbox` starts at once."""

from typing import NamedTuple


class Progress(NamedTuple):
    """How far a run has come."""

    frames: int
    total_frames: int
    recent_return: float | None


class Warned(NamedTuple):
    """A warning that a run has given."""

    message: str


class Outcome(NamedTuple):
    """How a job ended. ``error`` is empty if its run has finished."""

    error: str = ""
    traceback: str = ""


News = Progress | Warned | Outcome


class Mailbox:
    """The Ray actor through which tasks send their news, and learn that they should stop."""

    def __init__(self) -> None:
        self.letters: list[tuple[str, News]] = []
        self.is_stopping = False

    def post(self, job: str, news: News) -> bool:
        """Keep a job's news, and tell it whether to stop."""
        self.letters.append((job, news))
        return self.is_stopping

    def collect(self, stop: bool) -> list[tuple[str, News]]:
        """Return the news since the last call."""
        letters, self.letters, self.is_stopping = self.letters, [], stop
        return letters
