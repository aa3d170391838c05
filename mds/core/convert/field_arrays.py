"""One or several flat columns as the arrays of a single field."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.core.convert.choices import NullListsError, dotted, require_distinct
from mds.core.convert.flat import FlatColumn
from mds.core.convert.libraries import holds_nulls
from mds.core.dtypes import (
    TEXT,
    Array,
    Classes,
    DType,
    Ints,
    cast_exactly,
    dtype_name,
    holding_all,
)

ONE_FIELD_EACH = "make a field of each column, with mds.from_table"


class FieldArrays(NamedTuple):
    """What a field is made of: `items` below the offsets of its ragged `levels`."""

    levels: list[Ints]
    items: Array
    mask: tuple[list[Ints], Array] | None = None
    """The levels and items of a mask that is false at the nulls, if there are any."""
    classes: Classes | None = None

    def plain_array(self, origin: object) -> Array:
        """The items, for a use that allows neither a mask nor ragged rows."""
        if self.mask is not None:
            raise holds_nulls(origin)
        if self.levels:
            raise SchemaError(f"the {type(origin).__name__} holds lists", "flatten it")
        return self.items


def field_arrays(
    columns: list[FlatColumn], rows: int, keeps_classes: bool, classes: Classes | None = None
) -> FieldArrays:
    """Categories become codes of the given `classes`, by name. Without those, categories of text
    keep their own codes if `keeps_classes`, and any others give their values.
    """
    if len(columns) > 1 or not columns or columns[0].path:
        return _side_by_side(columns, rows)
    (flat,) = columns
    if flat.levels and flat.own_nulls(0) is not None and flat.own_nulls(1) is not None:
        raise NullListsError.found()
    # Integer categories under classes of text can only be meant as codes.
    if classes and flat.classes and type(flat.classes[0]) in set(map(type, classes)):
        codes = _codes(flat, classes).reshape(flat.items_shape(rows))
        return FieldArrays(flat.levels, codes, flat.mask(rows), classes)
    return _single(flat, rows, keeps_classes)


def _codes(flat: FlatColumn, classes: Classes) -> Ints:
    """For each element of a categorical column, the position of its name among `classes`."""
    positions, names = {name: code for code, name in enumerate(classes)}, flat.classes or ()
    for name in (names[code] for code in np.unique(flat.elements) if code >= 0):
        if name not in positions:
            raise SchemaError(
                f"the category {name!r:.60} is not among the classes {classes!r:.200}",
                "add it to them, or pass mds.Field(column) to use the column's own",
            )
    # The code of a null is -1, which takes the -1 at the end.
    codes: Ints = np.array([*(positions.get(name, -1) for name in names), -1])[flat.elements]
    return codes


def _single(flat: FlatColumn, rows: int, keeps_classes: bool) -> FieldArrays:
    if not (keeps_classes and flat.class_dtype == TEXT):
        flat = flat.without_classes()
    elements = np.require(flat.decoded(), requirements="W")  # Arrow's memory is read-only.
    return FieldArrays(
        flat.levels, elements.reshape(flat.items_shape(rows)), flat.mask(rows), flat.classes
    )


def _side_by_side(columns: list[FlatColumn], rows: int) -> FieldArrays:
    """The columns of a table, or the members of a struct, along axis 1."""
    require_distinct(dotted(flat.path) for flat in columns)
    if len({flat.shape for flat in columns}) != 1 or any(flat.levels for flat in columns):
        raise SchemaError("its columns are not all of one fixed shape", ONE_FIELD_EACH)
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
    dtypes = {array.dtype for array in arrays.values()}
    if not (candidates := holding_all(dtypes)):
        raise SchemaError(
            f"its columns are {' and '.join(sorted(map(dtype_name, dtypes)))}", ONE_FIELD_EACH
        )
    for dtype in candidates[:-1]:
        with suppress(SchemaError):
            return _stacked_as(arrays, dtype)
    return _stacked_as(arrays, candidates[-1])


def _stacked_as(arrays: dict[str, Array], dtype: DType) -> Array:
    columns = []
    for name, array in arrays.items():
        with concerning(f"column {name!r}, beside the others", remedy=ONE_FIELD_EACH):
            columns.append(cast_exactly(array, dtype))
    return np.stack(columns, axis=1)
