"""Moved to `mds.sources.merging`. Delete this file once nothing imports it."""

from mds.sources.merging import with_blank_row

__all__ = ["with_blank_row"]
