"""The ``rollick`` command: argument parsing and terminal output, over `rollick.training`."""

from rollick.cli.commands import main

__all__ = ["main"]
