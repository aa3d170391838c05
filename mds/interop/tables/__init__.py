"""Tables in and out: Arrow data, data frames, dicts, Parquet and JSON Lines."""

from mds.interop.tables.api import from_table, read_table
from mds.interop.tables.parquet import write_parquet

__all__ = ["from_table", "read_table", "write_parquet"]
