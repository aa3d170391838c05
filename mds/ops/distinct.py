"""Telling which rows are equal, without holding their values."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any, cast

import numpy as np
import xxhash

from mds.base.progress import Meter
from mds.core import ragged
from mds.core.dtypes import (
    Array,
    Ints,
    as_bytes,
    blanks,
    canonical_bytes,
    is_string,
    kind,
    without_bfloat16,
)
from mds.core.masks import valid_items
from mds.core.rows import Steps
from mds.core.schema import METADATA, Key, Schema
from mds.ops.columns import RowValues
from mds.sources.base import Source, Table
from mds.sources.streaming import portions

_DIGEST = np.dtype("V16")


def first_rows(column: RowValues, meter: Meter | None = None) -> Ints:
    """For each row, the first row with its value. A row with no value equals no other."""
    field, rows, meter = column.field, range(column.source.length), meter or Meter()
    if column.is_single and not is_string(field.dtype):
        values = without_bfloat16(column.all_stored(meter).reshape(-1))
    else:
        is_mask_read = field.mask and not column.is_single
        keys = [field.values_key, field.mask_key] if is_mask_read else [field.values_key]
        values = _digests(column.source, keys, meter, by_value=True)
    firsts, present = np.arange(len(rows)), np.flatnonzero(column.has_value(rows))
    firsts[present] = present[_firsts(values[present])]
    return firsts


def first_examples(source: Source, meter: Meter) -> Ints:
    """For each row, the first row that equals it in all but its metadata, unless that is all."""
    keys = [key for key in source.schema.columns if key != METADATA]
    return first_alike(source, keys or source.schema.columns, meter)


def first_alike(source: Source, keys: Collection[Key], meter: Meter | None = None) -> Ints:
    """For each row, the first row that equals it in these columns."""
    return _firsts(_digests(source, keys, meter or Meter(), by_value=False))


def row_digests(source: Source, key: Key) -> Array:
    """Equal where the column's stored values are, in any set."""
    return _digests(source, [key], Meter(), by_value=False)


def _firsts(values: Array) -> Ints:
    if values.dtype == _DIGEST:  # Try the first 64 bits: numbers sort much faster than bytes.
        firsts = _firsts(values.view(np.uint64)[::2])
        if (values[firsts] == values).all():
            return firsts
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _digests(source: Source, keys: Collection[Key], meter: Meter, by_value: bool) -> Array:
    """128 bits for each row, of all but what a mask hides. `by_value` makes -0.0 equal to 0.0."""
    digests = np.empty(source.length, _DIGEST)
    for rows in meter.counting(portions(source, keys)):
        parts, table = [np.empty((len(rows), 0), np.uint8)], source.take(rows, keys)
        for key in keys:  # Not `table`, whose order may differ from portion to portion.
            levels, items = ragged.unnest(_visible(source.schema, key, table))
            if by_value and kind(items.dtype) in "fc":
                with np.errstate(invalid="ignore"):
                    items = items + np.zeros((), items.dtype)
            edges = np.arange(len(rows) + 1)
            for level, offsets in enumerate(levels):
                parts += [_of_spans(np.diff(offsets), edges)] if level else []
                edges = offsets[edges]
            if levels and 0 in items.shape[1:]:  # Items of no bytes differ only in their number.
                parts.append(as_bytes(np.diff(edges)).reshape(len(rows), -1))
            parts.append(
                _of_spans(items, edges) if levels else canonical_bytes(items).reshape(len(rows), -1)
            )
        whole = np.concatenate(parts, axis=1)
        if whole.shape[1] != _DIGEST.itemsize:
            whole = _of_spans(whole, np.arange(len(rows) + 1))
        digests[rows[0] : rows[-1] + 1] = whole.view(_DIGEST).reshape(-1)
    return digests


def _visible(schema: Schema, key: Key, table: Table) -> Any:
    """A column in its stored form, with blanks where its mask is zero."""
    mask = table.get(Key("mask", key.field)) if key.kind == "values" else None
    if mask is None or ragged.unnest(mask)[1].all():
        return table[key]
    field = schema[key.field]
    values = ragged.from_stored(table[key], *field.column)
    if field.depth and not isinstance(mask, ragged.Ragged):  # This hides the length too.
        rows, lengths = np.arange(len(mask)), values.lengths * (mask.reshape(-1) != 0)
        return ragged.to_stored(ragged.take_steps(values, Steps(rows, rows * 0, lengths)))
    levels, items = ragged.unnest(values)
    valid = cast(Array, valid_items(field, values, mask))
    return ragged.to_stored(ragged.nest(levels, np.where(valid, items, blanks((), items.dtype))))


def _of_spans(items: Array, edges: Ints) -> Array:
    """`[N, 16]` bytes: the digest of the items between each two edges."""
    data, item_bytes = canonical_bytes(items).data, items[:1].nbytes
    spans = pairwise((edges * item_bytes).tolist())
    digests = b"".join([xxhash.xxh3_128_digest(data[start:stop]) for start, stop in spans])
    return np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST.itemsize)
