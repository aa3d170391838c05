"""A column or a whole table of another library, as the values of one field."""

import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning, problem_of, reword
from mds.core import ragged
from mds.core.dtypes import (
    TEXT,
    Array,
    DType,
    by_numpy,
    cast_exactly,
    dtype_name,
    is_string,
    widest,
)
from mds.core.field import Field
from mds.core.foreign import Unpacked
from mds.dataset.sets import DataSet
from mds.importers.tables.api import from_table

_NUMPY_NAMES = {"boolean": "bool", "double": "float64", "float": "float32"}
_APART = "make a field of each column, with mds.from_table"


def unpack(data: Any, keeps_classes: bool) -> Unpacked:
    """NumPy's result is kept wherever it is exact: it shares memory, and release 1.0 gave it."""
    if isinstance(data, DataSet):
        raise SchemaError("a set is not an array", "take one of its fields, as in ds.fields[name]")
    table = _columns_of(data)
    columns = {"values": data} if table is None else table
    converted = _by_numpy(data)
    if converted is not None and all(_is_plain(each, converted) for each in columns.values()):
        return Unpacked(converted)
    try:
        fields = dict(from_table({name: _readable(each) for name, each in columns.items()}).fields)
    except SchemaError as error:
        if table is None:  # The user gave no table, and no such name.
            reword(error, re.sub(r"^the table: (.*?)column 'values': ", r"\1", problem_of(error)))
        raise
    if table is None and list(fields) == ["values"]:
        exact = _single(fields["values"], keeps_classes)
    else:
        exact = _side_by_side(fields)
    if converted is not None and exact.present is None and _holds(converted, exact.values):
        return Unpacked(converted)
    return exact


def _columns_of(data: Any) -> dict[str, Any] | None:
    """A table's columns by name, or by position if names repeat. None if `data` is one column."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.MultiIndex):
        data = data.to_frame(index=False, allow_duplicates=True)
    if pandas and isinstance(data, pandas.DataFrame):
        pairs = list(data.items())
    elif hasattr(type(data), "column_names"):  # A Series has its labels as attributes.
        pairs = list(zip(data.column_names, data.columns, strict=True))
    elif hasattr(type(data), "get_columns"):
        pairs = [(column.name, column) for column in data.get_columns()]
    else:
        return None
    is_unique = len({str(name) for name, _ in pairs}) == len(pairs)
    return {str(name if is_unique else n): column for n, (name, column) in enumerate(pairs)}


def _by_numpy(data: Any) -> Array | None:
    with suppress(Exception):  # Each library refuses in a way of its own.
        if hasattr(data, "__array__") and (array := by_numpy(data)).dtype.kind not in "OV":
            return array
    return None


def _is_plain(column: Any, converted: Array) -> bool:
    """Whether the column has no nulls and the very type of the array, so that nothing changed."""
    if isinstance(kind := getattr(column, "dtype", None), np.dtype):
        return bool(kind == converted.dtype)
    name = str(getattr(column, "type", None) if kind is None else kind).lower()
    if _NUMPY_NAMES.get(name, name) != converted.dtype.name:
        return False
    nulls = column.isna().sum() if hasattr(column, "isna") else column.null_count
    return not (nulls() if callable(nulls) else nulls)


def _readable(column: Any) -> Any:
    """The column in a form that `from_table` takes, even without pyarrow."""
    if (pandas := sys.modules.get("pandas")) and hasattr(column, "isna"):
        column = pandas.Series(column)
        if isinstance(column.dtype, pandas.SparseDtype):
            return column.sparse.to_dense()
        is_readable = isinstance(column.dtype, np.dtype) or find_spec("pyarrow")
        return column if is_readable else column.astype(object)
    if not hasattr(column, "__len__") or hasattr(column, "fetchall"):
        raise SchemaError(f"a {type(column).__name__} is not an array", _APART)
    return column if find_spec("pyarrow") or not hasattr(column, "to_list") else column.to_list()


def _single(field: Field, keeps_classes: bool) -> Unpacked:
    """A dictionary of integers gives its values, as it did in release 1.0."""
    if field.classes is None:
        return Unpacked(field.values, field.mask)
    is_text = any(isinstance(name, str) for name in field.classes)
    if is_text and keeps_classes:
        return Unpacked(field.values, field.mask, field.classes)
    names = np.array([*field.classes, ""], TEXT) if is_text else by_numpy([*field.classes, 0])
    levels, codes = ragged.unnest(field.values)
    return Unpacked(ragged.nest(levels, names.take(codes)), field.mask)


def _side_by_side(fields: dict[str, Field]) -> Unpacked:
    columns = {name: _single(field, keeps_classes=False) for name, field in fields.items()}
    arrays = {name: column.values for name, column in columns.items()}
    shapes = {array.shape[1:] for array in arrays.values()}
    if len(shapes) != 1 or None in shapes.pop():
        raise SchemaError("its columns are not all of one fixed shape", _APART)
    values = _stacked(arrays)
    masks = [column.present for column in columns.values()]
    if all(mask is None for mask in masks):
        return Unpacked(values)
    present = np.ones(values.shape, np.bool_)
    for position, mask in enumerate(masks):
        if mask is not None:
            present[:, position].T[...] = mask.T  # Transposed, a mask of rows broadcasts.
    return Unpacked(values, present)


def _stacked(arrays: dict[str, Array]) -> Array:
    *earlier, last = _common_dtypes({array.dtype for array in arrays.values()})
    for dtype in earlier:
        with suppress(SchemaError):
            return _stacked_as(arrays, dtype)
    return _stacked_as(arrays, last)


def _common_dtypes(dtypes: set[DType]) -> list[DType]:
    """Those that may hold every column, best first."""
    kinds = {dtype.kind for dtype in dtypes}
    if kinds <= set("biufc") or kinds in ({"M"}, {"m"}):
        common = np.result_type(*dtypes)
        is_rounding = kinds <= set("biu") and common.kind == "f"
        return [np.dtype(np.int64), np.dtype(np.uint64), common] if is_rounding else [common]
    if (same := widest(dtypes)) is None:
        raise SchemaError(
            f"its columns are {' and '.join(sorted(map(dtype_name, dtypes)))}", _APART
        )
    return [same]


def _stacked_as(arrays: dict[str, Array], dtype: DType) -> Array:
    columns = []
    for name, array in arrays.items():
        with concerning(f"column {name!r}, beside the others", remedy=_APART):
            columns.append(cast_exactly(array, dtype))
    return np.stack(columns, axis=1)


def _holds(converted: Array, exact: Any) -> bool:
    items, flat = ragged.unnest(exact)[1].reshape(-1), converted.reshape(-1)
    if is_string(items.dtype):
        return bool(items.tolist() == flat.tolist())
    with suppress(SchemaError):
        return np.array_equal(
            cast_exactly(items, flat.dtype), flat, equal_nan=flat.dtype.kind in "fcMm"
        )
    return False
