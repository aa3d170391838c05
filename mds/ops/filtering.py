"""Moved to `mds.ops.selecting`. Delete this file once nothing imports it."""

from mds.ops.selecting import kept_rows

__all__ = ["kept_rows"]
