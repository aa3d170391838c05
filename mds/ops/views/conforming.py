"""`ds.conform`: a set under another's class codes and dtypes."""

from dataclasses import replace

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.changes import Cast, Recode
from mds.core.dtypes import BOOL, FLOAT64, INT64, DType, holds, widest
from mds.core.field import pad_bytes, to_pad
from mds.core.merge.rows import becomes_text
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.sources.base import Source
from mds.sources.memory import no_rows
from mds.sources.merging import with_blank_row
from mds.sources.rewritten import Change, Rewritten
from mds.sources.selection import Selection
from mds.sources.side_by_side import SideBySide, origins_in
from mds.sources.streaming import portions, stream

# What a table makes of a column that has only nulls.
_UNTYPED = Column(FLOAT64, ())


def conformed(source: Source, like: Schema, progress: Progress | None) -> Source:
    """Read once each field whose values may not fit, so that they fail now and not in training."""
    if source.schema.fields and not any(name in like for name in source.schema):
        raise SchemaError(
            f"like has none of the fields {list(source.schema)!r:.400}", "rename them first"
        )
    source = with_nulls_typed(source, like)
    fields, changes, to_check = [], dict[Key, Change](), []
    for old in source.schema.fields:
        with concerning(f"field {old.name!r}"):
            fields.append(new := _conformed(old, like[old.name]) if old.name in like else old)
        if old.classes is not None and new != replace(old, mask=new.mask):
            changes[old.values_key] = Recode(old.classes, new)
        elif old.dtype != new.dtype:
            changes[old.values_key] = Cast(new.dtype)
        if old.values_key in changes and not _always_fits(old, new):
            to_check.append(old.values_key)
        if new.mask and new.mask != old.mask:
            changes[old.mask_key] = Cast(new.mask.dtype)
            to_check.append(old.mask_key)
    result = Rewritten(source, replace(source.schema, fields=tuple(fields)), changes)
    meter = Meter(progress, source.length * len(to_check))
    for key in to_check:
        with concerning("to conform", _way_out(source.schema[key.field], like[key.field])):
            for rows in meter.counting(portions(source, [key])):
                result.take(rows, [key])
    return result


def with_nulls_typed(source: Source, like: Schema, promote: bool = False) -> Source:
    """A table cannot tell the type of a column that has only nulls, so it takes that of `like`.

    With `promote`, floats are left to the merge, which widens them.
    """
    for theirs in (field for field in like.fields if field.name in source.schema):
        dtype = widest([theirs.dtype, FLOAT64]) if promote else theirs.dtype
        merges = dtype is not None and theirs.column._replace(dtype=dtype) == _UNTYPED
        if not merges and _has_only_nulls(source, source.schema[theirs.name]):
            field = replace(theirs, role=source.schema[theirs.name].role)
            row = with_blank_row(no_rows(Schema((field,))))
            blank = Selection(row, np.zeros(source.length, np.int64))
            schema = source.schema.with_fields(blank.schema.fields)
            source = SideBySide(schema, source.length, origins_in(source) | origins_in(blank))
    return source


def _has_only_nulls(source: Source, field: FieldSchema) -> bool:
    """As a table gives them. Another type would lose values under the mask, or its weights."""
    if (field.column, field.mask) != (_UNTYPED, Column(BOOL, ())):
        return False
    keys = field.mask_key, field.values_key
    return not any(portion.any() for key in keys for portion in stream(source, key))


def as_delivery_to(source: Source, corpus: Schema, promote: bool) -> Source:
    """For `append`: a table's column may happen to have only nulls, or only whole numbers."""
    source = with_nulls_typed(source, corpus, promote)
    whole = {field.name for field in source.schema.fields if _is_plain(field, INT64)}
    floats = (field for field in corpus.fields if field.name in whole and _is_plain(field, FLOAT64))
    return conformed(source, like, None) if (like := Schema(tuple(floats))).fields else source


def _is_plain(field: FieldSchema, dtype: DType) -> bool:
    """Whether each row is one number of this dtype."""
    return field.column == Column(dtype, ()) and field.classes is None


def _conformed(field: FieldSchema, like: FieldSchema) -> FieldSchema:
    if (field.classes is None) != (like.classes is None):
        raise SchemaError(
            f"only {'like' if field.classes is None else 'this set'} has classes for it",
            "give both classes, with mds.Field or the classes= of mds.from_table",
        )
    pad = field.pad_value
    if field.classes is not None and (pad is None or pad >= 0 or like.dtype.kind == "u"):
        pad = like.pad_value  # Our pad value might be one of its class codes, or not fit its dtype.
    pad = None if pad is None else pad_bytes(to_pad(pad, like.dtype), like.dtype)
    mask = field.mask
    if mask and like.mask and like.mask.dtype != BOOL:  # Bools would lose weights.
        mask = mask._replace(dtype=like.mask.dtype)
    return replace(field, dtype=like.dtype, classes=like.classes, pad_bytes=pad, mask=mask)


def _always_fits(old: FieldSchema, new: FieldSchema) -> bool:
    widens = holds(new.dtype, old.dtype) and not becomes_text(old, new)
    loses_negatives = new.classes is not None and new.dtype.kind == "u"
    return widens and old.codes.keys() <= new.codes.keys() and not loses_negatives


def _way_out(field: FieldSchema, like: FieldSchema) -> str:
    if widest([field.dtype, like.dtype]) is None:  # They do not merge, even if promoted.
        return "leave such rows out with filter, or change the field in either set with replace"
    return "leave such rows out with filter, or conform both sets to mds.open([a, b], promote=True)"
