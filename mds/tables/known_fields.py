"""Making a set's fields again from the table that it was exported to.

The set's schema is in the table's metadata, where edits do not update it. So it applies only to the
columns whose type is still the one that the export gave them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.choices import dotted, require_distinct
from mds.core.convert.flat import FlatColumn, encoded
from mds.core.dtypes import INT64, TEXT, Array, is_string, of_any_width
from mds.core.schema import Column, FieldSchema, Schema
from mds.tables.batches import mask_of_nulls, stored_items, type_of


class TableColumn(NamedTuple):
    """A column, with the field that it was exported from and its mask's column, if it has those."""

    flat: FlatColumn
    known: FieldSchema | None = None
    mask: FlatColumn | None = None


def matched(found: list[FlatColumn], schema: Schema) -> dict[str, TableColumn]:
    """Each column by name, with its field in `schema`. A mask's column goes with its field."""
    if len(columns := {dotted(flat.path): TableColumn(flat) for flat in found}) < len(found):
        require_distinct(dotted(flat.path) for flat in found)
    for field in (field for field in schema.fields if field.name in columns):
        flat, mask = columns[field.name].flat, None
        if _matches(flat, field.column) if field.classes is None else _holds_classes(flat, field):
            if field.mask and not mapping.masks_by_nulls(field):
                beside = columns.get(name := field.name + mapping.MASK_SUFFIX)
                if beside and _matches(beside.flat, field.mask):
                    mask = columns.pop(name).flat
                else:
                    field = replace(field, mask=None)
            with concerning(f"column {field.name!r}"):
                columns[field.name] = TableColumn(_restored(flat, field), field, mask)
    return columns


def _matches(flat: FlatColumn, column: Column) -> bool:
    dtype, shape, depth = column
    carriers = [mapping.carrier(of_any_width(dtype))]
    if dtype.kind in "Mm":
        carriers = [mapping.time_carrier(dtype)]
        if carriers == [np.dtype("M8[s]")]:  # Parquet has no seconds.
            carriers.append(np.dtype("M8[ms]"))
    return flat.classes is None and any(
        type_of(flat) == Column(each.base, shape + each.shape, depth) for each in carriers
    )


def _holds_classes(flat: FlatColumn, field: FieldSchema) -> bool:
    """Whether the column holds class names. Parquet gives those that are integers as plain ones."""
    if type_of(flat)[1:] != field.column[1:]:
        return False
    is_named = flat.classes is not None
    return is_named or (flat.dtype == INT64 and mapping.has_integer_names(field))


def _restored(flat: FlatColumn, field: FieldSchema) -> FlatColumn:
    """The column in the field's dtype, with its pad value under each null."""
    if field.classes is not None:
        flat = replace(flat.as_classes(), dtype=field.dtype)
        return _without_gaps(flat) if _has_gaps(flat, field) and _has_code_for_none(field) else flat
    if is_string(field.dtype) and not field.pad_bytes:
        return flat
    elements = _in_dtype(flat, field)
    if field.dtype.kind == "c":
        pairs = flat.present[-1]
        whole = None if pairs is None else pairs[::2] & pairs[1::2]
        flat = replace(flat, axes=flat.axes[:-1], present=(*flat.present[:-2], whole))
    if (present := flat.present[-1]) is not None:
        elements = elements.copy()
        elements[~present] = field.fill()
    if field.dtype.kind in "Mm" and _has_gaps(flat, field):
        if (gaps := flat.own_nulls(len(flat.axes))) is not None:
            elements[gaps] = "NaT"
        flat = _without_gaps(flat)
    dtype = TEXT if elements.dtype == TEXT else elements.dtype
    return replace(flat, dtype=dtype, elements=encoded(elements))


def _in_dtype(flat: FlatColumn, field: FieldSchema) -> Array:
    elements, dtype = flat.decoded(), field.dtype
    if dtype.kind in "US":  # An edit may have made a value too long for the fixed width.
        fixed = np.array(values := elements.tolist(), dtype)
        return fixed if fixed.tolist() == values else elements
    return mapping.uncarried(elements.reshape(-1, 2) if dtype.kind == "c" else elements, dtype)


def _has_gaps(flat: FlatColumn, field: FieldSchema) -> bool:
    """Whether a null means "no class" or NaT, rather than a masked row."""
    return bool(flat.axes) or not mapping.masks_by_nulls(field)


def _without_gaps(flat: FlatColumn) -> FlatColumn:
    return replace(flat, present=(*flat.present[:-1], None))


def _has_code_for_none(field: FieldSchema) -> bool:
    return field.dtype.kind == "i" or mapping.code_of_no_class(field) >= 0


def code_under_a_null(field: FieldSchema) -> int:
    return mapping.code_of_no_class(field) if _has_code_for_none(field) else 0


def mask(column: TableColumn, rows: int) -> Any:
    """A field's mask, from its own column and its nulls. An edit may have added nulls to both."""
    flat, field, own = column
    of_nulls = mask_of_nulls(flat, rows)
    if field is None or field.mask is None:
        return of_nulls
    of_rows = np.ones(rows, np.bool_) if of_nulls is None else of_nulls
    is_per_example = of_rows.shape == (rows,)
    if own is None:
        return of_rows.reshape(rows, *field.mask.shape) if is_per_example else of_nulls
    is_given = mask_of_nulls(own, rows)
    is_given = np.ones(rows, np.bool_) if is_given is None else is_given
    if not is_per_example or is_given.shape != (rows,):
        raise SchemaError("it has a column for its mask, and nulls in a list", "drop one")
    # A row with no mask is valid, as it is when a set without one is merged in.
    weights = mapping.uncarried(stored_items(own, rows), field.mask.dtype).copy()
    if not own.levels:
        weights[~is_given], weights[~of_rows] = 1, 0
        return weights
    lengths = np.diff(flat.levels[0])
    if (np.diff(own.levels[0]) != lengths * is_given).any():
        raise SchemaError("its mask has another length", "edit both alike, or drop the mask")
    steps = np.ones(lengths.sum(), weights.dtype)
    steps[np.repeat(is_given, lengths)] = weights
    return ragged.wrap(steps, flat.levels[0])
