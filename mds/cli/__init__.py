"""The `mds` command."""

from mds.cli.app import main

__all__ = ["main"]
