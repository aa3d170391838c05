"""Tables: Arrow data, data frames, dicts, Parquet and JSON Lines."""

from mds.importers.tables.api import from_table, read_table

__all__ = ["from_table", "read_table"]
