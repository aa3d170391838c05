"""`ds.conform`: a set under another's class codes and dtypes."""

from dataclasses import replace

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.changes import Cast, Recode
from mds.core.dtypes import BOOL, widest
from mds.core.field import pad_bytes, to_pad
from mds.core.merge.rows import becomes_text
from mds.core.schema import FieldSchema, Key, Schema
from mds.sources.base import Source
from mds.sources.rewritten import Change, Rewritten
from mds.sources.streaming import portions


def conformed(source: Source, like: Schema, progress: Progress | None) -> Source:
    """Read once each field whose values may not fit, so that they fail now and not in training."""
    if source.schema.fields and not any(name in like for name in source.schema):
        raise SchemaError(
            f"like has none of the fields {list(source.schema)!r:.400}", "rename them first"
        )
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
    common = widest([old.dtype, new.dtype])
    widens = common is not None and common == new.dtype and not becomes_text(old, new)
    loses_negatives = new.classes is not None and new.dtype.kind == "u"
    return widens and old.codes.keys() <= new.codes.keys() and not loses_negatives


def _way_out(field: FieldSchema, like: FieldSchema) -> str:
    if widest([field.dtype, like.dtype]) is None:  # They do not merge, even if promoted.
        return "leave such rows out with filter, or change the field in either set with replace"
    return "leave such rows out with filter, or conform both sets to mds.open([a, b], promote=True)"
