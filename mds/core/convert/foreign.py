"""A column or a whole table of pandas, polars or Arrow, as the values of one field."""

import sys
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.convert.choices import Choices, Path, dotted, naming, require_distinct
from mds.core.convert.columns import naming_bad_row, row_adder, row_name
from mds.core.convert.flat import Columns, FlatColumn
from mds.core.convert.libraries import is_set, shared_array, table_columns
from mds.core.dtypes import (
    INT64,
    TEXT,
    UINT64,
    Array,
    DType,
    Ints,
    blanks,
    cast_exactly,
    dtype_name,
    widest,
)

_ONE_FIELD_EACH = "make a field of each column, with mds.from_table"


class FieldArrays(NamedTuple):
    """What a field is made of: `items` below the offsets of its ragged `levels`."""

    levels: list[Ints]
    items: Array
    mask: tuple[list[Ints], Array] | None = None
    """The levels and items of a mask that is false at the nulls, if there are any."""
    classes: tuple[str | int, ...] | None = None


def unpack(data: Any, *, keeps_classes: bool) -> FieldArrays:
    """With `keeps_classes`, categories of text become codes. Any others give their values."""
    if is_set(data):
        raise SchemaError("a set is not an array", "take one of its fields, as in ds.fields[name]")
    if (array := shared_array(data)) is not None:
        return FieldArrays([], array)
    table = table_columns(data)
    by_path = {(): data} if table is None else {(name,): each for name, each in table.items()}
    columns = [flat for path, column in by_path.items() for flat in _flatten(path, column)]
    if len(columns) == 1 and not columns[0].path:
        return _single(columns[0], len(data), keeps_classes)
    return _side_by_side(columns, len(data))


def _flatten(path: Path, column: Any) -> list[FlatColumn]:
    if not hasattr(column, "__len__") or hasattr(column, "fetchall"):
        raise SchemaError(f"a {type(column).__name__} is not an array", _ONE_FIELD_EACH)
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


def _single(flat: FlatColumn, rows: int, keeps_classes: bool) -> FieldArrays:
    elements, classes, dtype = flat.decoded(), flat.classes, flat.class_dtype
    if dtype is not None and not (keeps_classes and dtype == TEXT):
        # The code of a null is -1, which takes the blank at the end.
        names = np.concatenate([np.array(classes, dtype), blanks((1,), dtype)])
        elements, classes = names[elements], None
    elements = np.require(elements, requirements="W")  # Arrow's memory is read-only.
    return FieldArrays(
        flat.levels, elements.reshape(flat.items_shape(rows)), flat.mask(rows), classes
    )


def _side_by_side(columns: list[FlatColumn], rows: int) -> FieldArrays:
    """The columns of a table, or the members of a struct, along axis 1."""
    require_distinct(dotted(flat.path) for flat in columns)
    if len({flat.shape for flat in columns}) != 1 or any(flat.levels for flat in columns):
        raise SchemaError("its columns are not all of one fixed shape", _ONE_FIELD_EACH)
    fields = {dotted(flat.path): _single(flat, rows, keeps_classes=False) for flat in columns}
    values = _stacked({name: field.items for name, field in fields.items()})
    masks = {n: field.mask[1] for n, field in enumerate(fields.values()) if field.mask}
    if not masks:
        return FieldArrays([], values)
    present = np.ones(values.shape, np.bool_)
    for position, mask in masks.items():
        present[:, position].T[...] = mask.T  # Transposed, a mask of rows broadcasts.
    return FieldArrays([], values, ([], present))


def _stacked(arrays: dict[str, Array]) -> Array:
    *earlier, last = _candidates({array.dtype for array in arrays.values()})
    for dtype in earlier:
        with suppress(SchemaError):
            return _stacked_as(arrays, dtype)
    return _stacked_as(arrays, last)


def _candidates(dtypes: set[DType]) -> list[DType]:
    """The dtypes that may hold every column, best first."""
    kinds = {dtype.kind for dtype in dtypes}
    if kinds <= set("biufc") or kinds in ({"M"}, {"m"}):
        common = np.result_type(*dtypes)
        is_rounding = kinds <= set("biu") and common.kind == "f"
        return [INT64, UINT64, common] if is_rounding else [common]
    if (same := widest(dtypes)) is None:
        raise SchemaError(
            f"its columns are {' and '.join(sorted(map(dtype_name, dtypes)))}", _ONE_FIELD_EACH
        )
    return [same]


def _stacked_as(arrays: dict[str, Array], dtype: DType) -> Array:
    columns = []
    for name, array in arrays.items():
        with concerning(f"column {name!r}, beside the others", remedy=_ONE_FIELD_EACH):
            columns.append(cast_exactly(array, dtype))
    return np.stack(columns, axis=1)
