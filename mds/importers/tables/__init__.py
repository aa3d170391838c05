"""Tables: Arrow data, data frames and dicts; and files of Parquet, Arrow, JSON and CSV."""

from mds.importers.tables.api import from_table, read_table

__all__ = ["from_table", "read_table"]
