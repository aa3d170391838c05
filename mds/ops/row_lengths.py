"""The length of each row: what `bucket_by` names, and the steps of a field."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mds.base.errors import LimitError, SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.dtypes import INT64, Array, Ints, cast_exactly, is_string
from mds.core.ragged import Ragged
from mds.core.rows import as_index, in_steps
from mds.core.schema import FieldSchema
from mds.ops.columns import row_values
from mds.sources.base import ROWS_AT_ONCE, Source
from mds.sources.streaming import stream

# Longer than any row, and small enough that arithmetic on steps stays within 64 bits.
_MOST_STEPS = 1 << 40


def lengths(source: Source, criterion: Any, meter: Meter | None = None) -> Ints:
    """Each row's length: its steps, up to a mask's last valid one; its bytes; or as given."""
    if not source.length:
        return np.empty(0, np.int64)
    meter = meter or Meter()
    with concerning("bucket_by"):
        if isinstance(criterion, str) and criterion in source.schema:
            return _field_lengths(source, source.schema[criterion], meter)
        if isinstance(criterion, Ragged):
            criterion = criterion.lengths
        column = row_values(source, criterion, meter)
        if column.field.depth or column.field.shape:
            raise SchemaError(f"give one length for each example, found {column.field.column}")
        given, valid = column.read(range(source.length))
        if valid is not None:
            raise SchemaError(
                f"row {valid.argmin()} has no value", "give a length for every example"
            )
        if given.dtype.kind == "f" and np.isfinite(given).all():
            return np.unique(given, return_inverse=True)[1]  # Only the order of lengths matters.
        return cast_exactly(given, INT64)


def steps(source: Source, field: FieldSchema, meter: Meter | None = None) -> Ints:
    """Each row's steps in a field with a time axis: all, or up to its mask's last valid one."""
    if field.masks_steps:
        return lengths(source, field.name, meter)
    return np.full(source.length, field.steps)


def common_lengths(
    source: Source, fields: Sequence[FieldSchema], progress: Progress | None
) -> Ints:
    """The steps of each row, on which these ragged fields must agree."""
    meter = Meter(progress, source.length * len(fields))
    first = lengths(source, fields[0].name, meter)
    for field in fields[1:]:
        if (differ := (own := lengths(source, field.name, meter)) != first).any():
            row = differ.argmax()
            raise SchemaError(
                f"fields: row {row} has {first[row]} steps in {fields[0].name!r}, but "
                f"{own[row]} in {field.name!r}",
                "name only fields with the same steps",
            )
    return first


def check_step_counts(**arguments: int) -> None:
    for name, count in arguments.items():
        if count > _MOST_STEPS:
            raise LimitError(
                f"{name}={count:,} is past the limit of {_MOST_STEPS:,} steps", "give fewer"
            )


def ends(valid: Array) -> Ints:
    """For each row of `[N, T]` booleans, the number of steps up to its last true one."""
    found: Ints = (valid * np.arange(1, valid.shape[1] + 1)).max(axis=1, initial=0)
    return found


def _field_lengths(source: Source, field: FieldSchema, meter: Meter) -> Ints:
    if field.depth or (is_string(field.dtype) and not field.shape):
        found = np.empty(source.length, np.int64)
        # Without progress, read all at once: in portions, a shuffled view rereads each block.
        step = ROWS_AT_ONCE if meter.progress else source.length
        for rows in meter.counting(in_steps(range(source.length), step)):
            found[as_index(rows)] = source.lengths(rows, field.values_key)[0]
        return found
    if field.time_axis is None or field.mask is None:
        raise SchemaError(
            f"the rows of field {field.name!r}, {field.column}, all have one length",
            "name a ragged field or one with a time_axis and a mask, or give an array of lengths",
        )
    others = tuple(axis for axis in field.axes if axis != field.time_axis)
    parts = []
    for mask in meter.counting(stream(source, field.mask_key)):
        valid = field.aligned_mask(mask, len(mask)).any(axis=others)
        parts.append(ends(np.broadcast_to(valid, (len(mask), field.steps))))
    return np.concatenate(parts)
