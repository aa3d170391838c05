"""Moved to `mds.ops.views.windows`. Delete this file once nothing imports it."""

from mds.ops.views.windows import Windows

__all__ = ["Windows"]
