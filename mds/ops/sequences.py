"""Moved to `mds.ops.views.windows`. Delete this file once nothing imports it."""

from mds.ops.views.windows import windows

__all__ = ["windows"]
