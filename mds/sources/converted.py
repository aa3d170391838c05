"""Moved to `mds.sources.merging`. Delete this file once nothing imports it."""

from mds.sources.merging import Converted

__all__ = ["Converted"]
