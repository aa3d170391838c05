"""A column or a whole table of pandas, polars or Arrow, as the values of one field."""

import sys
from functools import partial
from typing import Any

import numpy as np

from mds.base.errors import SchemaError
from mds.core.convert.choices import Choices, Path, naming
from mds.core.convert.columns import naming_bad_row, row_adder, row_name
from mds.core.convert.field_arrays import ONE_FIELD_EACH, FieldArrays, field_arrays
from mds.core.convert.flat import Columns, FlatColumn
from mds.core.convert.libraries import columns_by_path, is_set, shared_array
from mds.core.dtypes import Classes


def unpack(data: Any, *, keeps_classes: bool, classes: Classes | None = None) -> FieldArrays:
    """`data` by the rules of `from_table`, unless NumPy can take it as it is."""
    if is_set(data):
        raise SchemaError("a set is not an array", "take one of its fields, as in ds.fields[name]")
    if (array := shared_array(data)) is not None:
        return FieldArrays([], array)
    columns = [flat for each in columns_by_path(data).items() for flat in _flatten(*each)]
    return field_arrays(columns, len(data), keeps_classes, classes)


def _flatten(path: Path, column: Any) -> list[FlatColumn]:
    if not hasattr(column, "__len__") or hasattr(column, "fetchall"):
        raise SchemaError(f"a {type(column).__name__} is not an array", ONE_FIELD_EACH)
    add = row_adder(path, _readable(column), Choices())

    def convert(rows: range) -> list[FlatColumn]:
        add(columns := Columns([], {}), slice(rows.stop))
        for flat in columns.flat:
            with naming(flat.path):
                flat.mask(len(rows))  # Here, a null that no mask can mark is traced to its row.
        return columns.flat

    return naming_bad_row(convert, len(column), partial(row_name, 0))


def _readable(column: Any) -> Any:
    """The column in a form that `row_adder` takes, even without pyarrow."""
    if (pandas := sys.modules.get("pandas")) and hasattr(column, "isna"):
        column = pandas.Series(column)
        if isinstance(column.dtype, pandas.SparseDtype):
            if column.hasnans and column.dtype.subtype.kind in "biu":  # Its nulls would be numbers.
                return pandas.Series(list(column), dtype=object)
            return column.sparse.to_dense()
        if isinstance(column.dtype, np.dtype) or _has_pyarrow():
            return column
        return column.astype(object) if column.hasnans else np.asarray(column)
    if not hasattr(column, "to_list") or _has_pyarrow():
        return column
    return column.to_list() if (array := shared_array(column)) is None else array


def _has_pyarrow() -> bool:
    try:
        import pyarrow  # noqa: F401
    except ModuleNotFoundError:
        return False
    return True
