"""`ds.update`: a set with another's values in the rows whose keys match."""

from dataclasses import replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Progress
from mds.core import ragged
from mds.core.dtypes import Ints, cast_exactly, family, kind, widest
from mds.core.field import Field
from mds.core.masks import valid_items
from mds.core.merge.attrs import UnitedAttrs
from mds.core.merge.window_mark import series_columns, with_series
from mds.core.ranges import Ranges
from mds.core.schema import FieldSchema, Schema
from mds.ops import finding
from mds.ops.building import with_fields
from mds.ops.views.conforming import conformed, with_nulls_typed
from mds.ops.views.joining import keys_for_each, match, named
from mds.sources.base import Source
from mds.sources.checkouts import with_values_from
from mds.sources.merging import merged
from mds.sources.selection import Spliced
from mds.sources.side_by_side import SideBySide, origins_in, with_schema


def updated(ours: Source, other: Source, on: Any, progress: Progress | None) -> Source:
    own_key, other_key = keys_for_each(ours, other, on)
    names = [
        name for name in other.schema if not (isinstance(other_key, str) and name == other_key)
    ]
    for name in names:
        if name not in ours.schema:
            raise SchemaError(
                f"other has a field {name!r}, but this set has only {list(ours.schema)!r:.400}",
                "rename or remove it; to add a field, use join",
            )
    if not names:
        raise SchemaError("other has no field besides the key", "give it the fields to update")
    with concerning("other", "make them agree, or remove other's with replace(attrs=None)"):
        UnitedAttrs().united_with(
            {ours.schema.encoded_attrs: "this set", other.schema.encoded_attrs: "other"}
        )
    rows, other_rows = _matching_rows(ours, own_key, other, other_key, progress)
    if not len(rows):
        return ours
    old = with_schema(ours, Schema(ours.schema.only(names).fields))
    both = merged([old, _alike(other, old.schema)], names=["this set", "other"])
    new = Spliced(both, _with_rows_replaced(ours.length, rows, ours.length + other_rows))
    series = (each for each in series_columns(ours.schema) if each not in names)
    schema = with_series(ours.schema.with_fields(new.schema.fields), series)
    checkouts = with_values_from(ours.checkouts, other.checkouts)
    return SideBySide(schema, ours.length, origins_in(ours) | origins_in(new), checkouts)


def _matching_rows(
    ours: Source, own_key: Any, other: Source, other_key: Any, progress: Progress | None
) -> tuple[Ints, Ints]:
    """Our rows whose key the other has, and its row for each."""
    _, other_keys, found = match(ours, other, (own_key, other_key), progress)
    rows, matched = np.flatnonzero(found >= 0), np.full(other.length, -1)
    matched[found[rows]] = rows
    if (matched < 0).any():
        with concerning(named(own_key)):
            remedy = "leave such rows out of other; to add them, use mds.append or mds.merge"
            raise finding.missing_keys(other_keys, matched, remedy)
    return rows, found[rows]


def _with_rows_replaced(length: int, rows: Ints, others: Ints) -> Ranges:
    """All rows below `length`, with `others` in the place of these, which are in rising order."""
    starts, counts = np.ones((2, 2 * len(rows) + 1), np.int64)
    starts[::2], starts[1::2] = np.append(0, rows + 1), others
    counts[::2] = np.append(rows, length) - starts[::2]
    return Ranges.joined(starts, counts)


def _alike(other: Source, like: Schema) -> Source:
    """The other's fields in our roles and types, as a table of corrections knows neither."""
    other = with_nulls_typed(other, like)
    for ours in like.fields:
        if ours.classes is not None and other.schema[ours.name].classes is None:
            with concerning(f"field {ours.name!r} of other"):
                other = with_fields(other, {ours.name: _with_classes(other, ours)})
    theirs = [other.schema[ours.name] for ours in like.fields]
    casts = [
        replace(each, dtype=ours.dtype, pad_bytes=None)
        for ours, each in zip(like.fields, theirs, strict=True)
        if _needs_cast(each, ours)
    ]
    other = conformed(other, Schema(tuple(casts)), None) if casts else other
    fields = (_with_options(other.schema[ours.name], ours) for ours in like.fields)
    return SideBySide(Schema(tuple(fields)), other.length, origins_in(other))


def _needs_cast(theirs: FieldSchema, ours: FieldSchema) -> bool:
    """A merge widens text by itself, and refuses values of another family."""
    is_text = kind(ours.dtype) in "USTO" and widest([theirs.dtype, ours.dtype]) is not None
    return theirs.dtype != ours.dtype and not is_text and family(theirs.dtype) == family(ours.dtype)


def _with_options(theirs: FieldSchema, ours: FieldSchema) -> FieldSchema:
    """A pad value that is a code would mean another class among their classes."""
    takes_pad = theirs.pad_bytes is None and theirs.dtype == ours.dtype
    takes_pad = takes_pad and (ours.classes == theirs.classes or int(ours.effective_pad) < 0)
    pad = ours.pad_bytes if takes_pad else theirs.pad_bytes
    return replace(theirs, role=ours.role, pad_bytes=pad)


def _with_classes(other: Source, ours: FieldSchema) -> Field:
    """Text gives the names of classes, which may be new. Integers are our codes."""
    theirs, classes, everything = other.schema[ours.name], ours.classes or (), range(other.length)
    values = other.take_decoded(everything, theirs.values_key)
    mask = theirs.mask and other.take_decoded(everything, theirs.mask_key)
    levels, items = ragged.unnest(values)
    if kind(theirs.dtype) in "UT":
        valid = valid_items(theirs, values, mask)
        is_valid = np.broadcast_to(True if valid is None else valid, items.shape)
        names = items[is_valid].tolist()
        codes = {name: code for code, name in enumerate(dict.fromkeys([*classes, *names]))}
        classes, items = tuple(codes), np.full(items.shape, 0 if ours.dtype.kind == "u" else -1)
        items[is_valid] = [codes[name] for name in names]
    elif any(isinstance(name, int) for name in classes):
        raise SchemaError(
            "its integers may be codes, or the names of classes",
            "give it classes, with mds.Field or the classes= of mds.from_table",
        )
    options = {"classes": classes, "pad_value": ours.pad_value, "time_axis": theirs.time_axis}
    return Field(ragged.nest(levels, cast_exactly(items, ours.dtype)), mask=mask, **options)
