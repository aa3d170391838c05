"""`python -m mds` is the `mds` command."""

import sys

from mds.cli import main

# Worker processes import this module again.
if __name__ == "__main__":
    sys.exit(main())
