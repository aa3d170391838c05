"""Moved to `mds.sources.merging`. Delete this file once nothing imports it."""

from mds.sources.merging import Concat

__all__ = ["Concat"]
