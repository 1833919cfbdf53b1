"""`python -m skiptile` is the `skiptile` command."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
