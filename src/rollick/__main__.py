"""``python -m rollick`` is the ``rollick`` command."""

import sys

from rollick.cli import main

if __name__ == "__main__":
    sys.exit(main())
