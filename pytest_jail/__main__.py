"""``python -m pytest_jail`` is ``pytest-jail``."""

import sys

from pytest_jail.cli import main

if __name__ == "__main__":
    sys.exit(main())
