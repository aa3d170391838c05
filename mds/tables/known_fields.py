"""Making a set's fields again from the table that it was exported to.

The set's schema rides with the table, and outlives edits. So it applies only to those columns
whose type is still the one that the export gave them.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mds.arrow import mapping
from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.choices import dotted, require_distinct
from mds.core.convert.leaves import Leaf
from mds.core.dtypes import INT64, TEXT, Array, is_string, of_any_width
from mds.core.schema import Column, FieldSchema, Schema


class Typed(NamedTuple):
    """A column, with the field that it was exported from and its mask's column, if it has those."""

    leaf: Leaf
    known: FieldSchema | None = None
    mask: Leaf | None = None


def typed(found: list[Leaf], schema: Schema) -> dict[str, Typed]:
    """By name, without the columns that are masks."""
    if len(columns := {dotted(leaf.path): Typed(leaf) for leaf in found}) < len(found):
        require_distinct(dotted(leaf.path) for leaf in found)
    for field in (field for field in schema.fields if field.name in columns):
        leaf, mask = columns[field.name].leaf, None
        if _matches(leaf, field.column) if field.classes is None else _names(leaf, field):
            if field.mask and not mapping.masks_by_nulls(field):
                beside = columns.get(name := field.name + mapping.MASK_SUFFIX)
                if beside and _matches(beside.leaf, field.mask):
                    mask = columns.pop(name).leaf
                else:
                    field = replace(field, mask=None)
            with concerning(f"column {field.name!r}"):
                columns[field.name] = Typed(_restored(leaf, field), field, mask)
    return columns


def _matches(leaf: Leaf, column: Column) -> bool:
    dtype, shape, depth = column
    carriers = [mapping.carrier(of_any_width(dtype))]
    if dtype.kind in "Mm":
        carriers = [mapping.time_carrier(dtype)]
        if carriers == [np.dtype("M8[s]")]:  # Parquet has no seconds.
            carriers.append(np.dtype("M8[ms]"))
    return leaf.classes is None and any(
        leaf.column == Column(each.base, shape + each.shape, depth) for each in carriers
    )


def _names(leaf: Leaf, field: FieldSchema) -> bool:
    """Whether the leaf holds class names. Parquet gives those that are integers as plain ones."""
    if leaf.column[1:] != field.column[1:]:
        return False
    is_named = leaf.classes is not None
    return is_named or (leaf.dtype == INT64 and mapping.has_integer_names(field))


def _restored(leaf: Leaf, field: FieldSchema) -> Leaf:
    """The leaf in the field's dtype, with its pad value under each null."""
    if field.classes is not None:
        leaf = replace(leaf.as_classes(), dtype=field.dtype)
        return _without_gaps(leaf) if _has_gaps(leaf, field) and _can_name_none(field) else leaf
    if is_string(field.dtype) and not field.pad_bytes:
        return leaf
    elements = _in_dtype(leaf, field)
    if field.dtype.kind == "c":
        pairs = leaf.present[-1]
        whole = None if pairs is None else pairs[::2] & pairs[1::2]
        leaf = replace(leaf, axes=leaf.axes[:-1], present=(*leaf.present[:-2], whole))
    if (present := leaf.present[-1]) is not None:
        elements = elements.copy()
        elements[~present] = field.fill()
    if field.dtype.kind in "Mm" and _has_gaps(leaf, field):
        if (gaps := leaf.own_nulls(len(leaf.axes))) is not None:
            elements[gaps] = "NaT"
        leaf = _without_gaps(leaf)
    dtype = TEXT if elements.dtype == TEXT else elements.dtype
    return replace(leaf, dtype=dtype, elements=ragged.to_stored(elements))


def _in_dtype(leaf: Leaf, field: FieldSchema) -> Array:
    elements, dtype = leaf.decoded(), field.dtype
    if dtype.kind in "US":  # An edit may have made a value too long for the fixed width.
        fixed = np.array(values := elements.tolist(), dtype)
        return fixed if fixed.tolist() == values else elements
    return mapping.uncarried(elements.reshape(-1, 2) if dtype.kind == "c" else elements, dtype)


def _has_gaps(leaf: Leaf, field: FieldSchema) -> bool:
    """Whether a null element is "no class" or NaT. A whole row that is null may be masked."""
    return bool(leaf.axes) or not mapping.masks_by_nulls(field)


def _without_gaps(leaf: Leaf) -> Leaf:
    return replace(leaf, present=(*leaf.present[:-1], None))


def _can_name_none(field: FieldSchema) -> bool:
    return field.dtype.kind == "i" or mapping.code_of_no_class(field) >= 0


def code_under_a_null(field: FieldSchema) -> int:
    return mapping.code_of_no_class(field) if _can_name_none(field) else 0


def mask(column: Typed, rows: int) -> Any:
    """A field's mask, from its own column and its nulls. An edit may have added nulls to both."""
    leaf, field, own = column
    of_nulls = leaf.mask(rows)
    if field is None or field.mask is None:
        return of_nulls
    of_rows = np.ones(rows, np.bool_) if of_nulls is None else of_nulls
    is_per_example = of_rows.shape == (rows,)
    if own is None:
        return of_rows.reshape(rows, *field.mask.shape) if is_per_example else of_nulls
    is_given = own.mask(rows)
    is_given = np.ones(rows, np.bool_) if is_given is None else is_given
    if not is_per_example or is_given.shape != (rows,):
        raise SchemaError("it has a column for its mask, and nulls in a list", "drop one")
    # A row with no mask is valid, as it is when a set without one is merged in.
    weights = mapping.uncarried(own.items(rows), field.mask.dtype).copy()
    if not own.levels:
        weights[~is_given], weights[~of_rows] = 1, 0
        return weights
    lengths = np.diff(leaf.levels[0])
    if (np.diff(own.levels[0]) != lengths * is_given).any():
        raise SchemaError("its mask has another length", "edit both alike, or drop the mask")
    steps = np.ones(lengths.sum(), weights.dtype)
    steps[np.repeat(is_given, lengths)] = weights
    return ragged.wrap(steps, leaf.levels[0])
