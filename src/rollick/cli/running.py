"""``rollick run``: Python, with a ``torchrl`` that stands for rollick first on its path."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ALIAS = Path(__file__).with_name("alias")


def run_as_torchrl(words: Sequence[str]) -> None:
    """Become ``python WORDS``. Every process that it starts inherits ``PYTHONPATH``, and so the alias."""
    is_option = words[0].startswith("-")
    if not is_option and not Path(words[0]).exists():
        raise ValueError(f"There is no script {words[0]!r}.")
    folder = Path.cwd() if is_option else Path(words[0]).resolve().parent
    for own in (folder / "torchrl" / "__init__.py", folder / "torchrl.py"):
        if own.exists():
            raise ValueError(f"Python would import {own} before rollick. Put the script in another folder.")
    paths = [str(ALIAS), *filter(None, [os.environ.get("PYTHONPATH")])]
    command, environment = [sys.executable, *words], os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if sys.platform == "win32":  # where exec would leave the terminal before the script ends
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)
