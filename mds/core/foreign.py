"""Columns and tables of pandas, polars and Arrow, which NumPy alone would convert with loss."""

import importlib
from typing import Any, NamedTuple


class Unpacked(NamedTuple):
    values: Any
    present: Any = None
    """A mask that is false at the nulls, if there are any."""
    classes: tuple[str | int, ...] | None = None


def is_foreign(kind: type) -> bool:
    is_pandas = any(base.__module__.partition(".")[0] == "pandas" for base in kind.__mro__)
    is_arrow = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__arrow_c_array__")
    return is_arrow or (is_pandas and hasattr(kind, "__array__"))


def unpack(data: Any, *, keeps_classes: bool) -> Unpacked:
    """By the conversion behind `from_table`, which is in a higher layer and so found by name."""
    module = importlib.import_module("mds.tables.as_field")
    unpacked: Unpacked = module.unpack(data, keeps_classes)
    return unpacked


def from_table(table: Any) -> Any:
    """`mds.from_table`, found by name for the same reason."""
    return importlib.import_module("mds.importers.tables").from_table(table)
