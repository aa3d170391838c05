"""Making a set's fields again from the table that it was exported to.

The set's schema rides with the table, and outlives edits. So it applies only to those columns
whose type is still the one that the export gave them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mds.arrow import mapping
from mds.core import ragged
from mds.core.dtypes import BYTES, INT64, TEXT, Array, is_string
from mds.core.errors import SchemaError
from mds.core.schema import Column, FieldSchema, Schema
from mds.interop.tables.leaves import Leaf


def matching(schema: Schema, leaves: Mapping[str, Leaf]) -> Iterator[FieldSchema]:
    for field in schema.fields:
        leaf, mask = leaves.get(field.name), leaves.get(field.name + mapping.MASK_SUFFIX)
        if leaf and (
            _matches(leaf, field.column) if field.classes is None else _names(leaf, field)
        ):
            has_mask = mapping.masks_by_nulls(field) or (
                field.mask and mask and _matches(mask, field.mask)
            )
            yield field if has_mask else replace(field, mask=None)


def _matches(leaf: Leaf, column: Column) -> bool:
    dtype, shape, depth = column
    carriers = [{"U": TEXT, "S": BYTES}.get(dtype.kind, mapping.carrier(dtype))]
    if dtype.kind in "Mm":
        carriers = [mapping.time_carrier(dtype)]
        if carriers == [np.dtype("M8[s]")]:  # Parquet has no seconds.
            carriers.append(np.dtype("M8[ms]"))
    return leaf.classes is None and any(
        leaf.column == Column(each.base, shape + each.shape, depth) for each in carriers
    )


def _names(leaf: Leaf, field: FieldSchema) -> bool:
    """Whether the leaf holds class names. Parquet gives those that are integers as plain ones."""
    are_integers = any(isinstance(name, int) for name in mapping.class_names(field)[:1])
    is_plain = are_integers and leaf.dtype == INT64
    return leaf.column[1:] == field.column[1:] and (leaf.classes is not None or is_plain)


def restored(leaf: Leaf, field: FieldSchema) -> Leaf:
    """The leaf in the field's dtype, with its pad value under each null."""
    if field.classes is not None:
        leaf, own = (
            leaf.as_classes(),
            dict(zip(mapping.class_names(field), field.classes, strict=True)),
        )
        leaf = replace(leaf, classes=tuple(own.get(name, name) for name in leaf.classes or ()))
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


def mask(field: FieldSchema, rows: int, of_nulls: Any, leaf: Leaf | None) -> Any:
    """The field's mask, from its own column or its nulls. An edit may have added nulls."""
    if field.mask is None:
        return of_nulls
    of_rows = np.ones(rows, np.bool_) if of_nulls is None else of_nulls
    is_per_example = of_rows.shape == (rows,)
    if leaf is None:
        return of_rows.reshape(rows, *field.mask.shape) if is_per_example else of_nulls
    if not is_per_example:
        raise SchemaError("it has both a column for its mask and nulls in a list", "drop one")
    own = mapping.uncarried(leaf.items(rows), field.mask.dtype)
    if leaf.levels:
        return ragged.nest(leaf.levels, own)
    return np.where(of_rows.reshape(rows, *[1] * (own.ndim - 1)), own, np.zeros((), own.dtype))
