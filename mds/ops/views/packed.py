"""`ds.packed`: ragged sequences laid end to end in dense rows of one width.

What is packed is a *piece*: a whole sequence, or a part of one that is longer than a row.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from mds.base.errors import SchemaError
from mds.base.progress import Progress
from mds.core import ragged
from mds.core.dtypes import BOOL, INT64, Array, Ints
from mds.core.rows import Rows, Steps, as_array, expand, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.core.spans import step_mask
from mds.ops import row_lengths
from mds.ops.columns import chosen_fields
from mds.sampling.best_fit import best_fit
from mds.sources.base import Source, Table, crop
from mds.sources.selection import excerpt
from mds.sources.side_by_side import with_schema
from mds.sources.streaming import lengths_by_reading

Overlong: TypeAlias = Literal["error", "split", "truncate"]

POSITIONS, SEGMENTS = "position_ids", "segment_ids"


def packed(
    source: Source, names: list[str], width: int, overlong: Overlong, progress: Progress | None
) -> Source:
    row_lengths.check_step_counts(length=width)
    fields = chosen_fields(source.schema, names)
    for field in fields:
        if field.depth != 1:
            raise SchemaError(
                f"fields: {field.name!r} is {field.column}", "name fields with one ragged level"
            )
        if field.name in (POSITIONS, SEGMENTS):
            raise SchemaError(
                f"fields: packing makes its own {field.name!r}", "leave it out, or rename it"
            )
    pieces = _pieces(row_lengths.common_lengths(source, fields, progress), width, overlong)
    order, offsets = best_fit(pieces.counts, width)
    schema = Schema(fields, False, source.schema.encoded_attrs)
    return PackedRows(with_schema(source, schema), width, pieces.at(order), offsets)


def _pieces(lengths: Ints, width: int, overlong: Overlong) -> Steps:
    if overlong == "error" and (is_long := lengths > width).any():
        raise SchemaError(
            f"row {is_long.argmax()} has {lengths[is_long][0]:,} steps, more than length={width:,} "
            f"({is_long.sum():,} of {len(lengths):,} rows do)",
            'pass overlong="split" or overlong="truncate", or a greater length',
        )
    each = -(-lengths // width) if overlong == "split" else np.minimum(lengths, 1)
    rows, starts = np.arange(len(lengths)).repeat(each), expand(np.zeros_like(each), each) * width
    return Steps(rows, starts, np.minimum(lengths[rows] - starts, width))


class PackedRows(Source):
    """Row `i` holds the pieces from `offsets[i]` to `offsets[i + 1]`, of each field."""

    operation = "packed"
    reorders_rows = True

    def __init__(self, source: Source, width: int, pieces: Sequence[Ints], offsets: Ints) -> None:
        self._source, self._width, self._offsets = source, width, offsets
        self._pieces = tuple(pieces)
        fields = [_packed(field, width) for field in source.schema.fields]
        fields += [
            FieldSchema(n, "feature", INT64, (width,), time_axis=1) for n in (POSITIONS, SEGMENTS)
        ]
        fields.sort(key=lambda field: field.role)
        self.schema = Schema(tuple(fields), False, source.schema.encoded_attrs)
        self.length, self.access = len(offsets) - 1, source.access

    def children(self) -> Sequence[Source]:
        return [self._source]

    def _pieces_in(self, rows: Rows) -> tuple[Steps, Ints]:
        """The pieces in these rows, and how many each row has."""
        first = self._offsets[as_array(rows)]
        counts = self._offsets[as_array(rows) + 1] - first
        return Steps(*self._pieces).at(expand(first, counts)), counts

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        pieces, counts = self._pieces_in(rows)
        is_used = step_mask(np.diff(offsets_of(pieces.counts)[offsets_of(counts)]), self._width)
        table = {}
        for key in keys:
            dtype, shape, _ = self.schema.column(key)
            fill = np.zeros((), dtype) if key.kind == "mask" else self.schema[key.field].fill()
            out = np.full((len(rows), *shape), fill, dtype)
            out[is_used] = self._steps(pieces, counts, key)
            table[key] = ragged.to_stored(out)
        return table

    def _steps(self, pieces: Steps, counts: Ints, key: Key) -> Array:
        """What the pieces hold of a column, end to end."""
        if key.field == POSITIONS:
            return expand(np.zeros_like(pieces.counts), pieces.counts)
        if key.field == SEGMENTS:
            return expand(np.ones_like(counts), counts).repeat(pieces.counts)
        if key not in self._source.schema.columns:
            return np.array(True)
        levels, own = ragged.unnest(crop(self._source, pieces, key))
        return own if levels else own.repeat(pieces.counts)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return lengths_by_reading(self, rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        pieces, counts = self._pieces_in(rows)
        used, positions = np.unique(pieces.rows, return_inverse=True)
        source, pieces = excerpt(self._source, used), pieces._replace(rows=positions)
        return PackedRows(source, self._width, pieces, offsets_of(counts)), range(len(rows))


def _packed(field: FieldSchema, width: int) -> FieldSchema:
    """The field as a dense and masked one of `width` steps."""
    field.fill()  # Refuse a pad value that the dtype cannot hold before anything is read.
    mask = Column(field.mask.dtype if field.mask else BOOL, (width,))
    return replace(field, shape=(width, *field.shape), depth=0, mask=mask, time_axis=1)
