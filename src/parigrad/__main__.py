"""`python -m parigrad`."""

import sys

from parigrad.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
