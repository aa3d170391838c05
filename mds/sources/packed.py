"""The sequences of another source, end to end in rows of one width."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mds.core import ragged
from mds.core.dtypes import BOOL, INT64, Array, Ints
from mds.core.rows import Rows, Steps, as_array, expand, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.core.spans import step_mask
from mds.sources.base import Source, Table, crop
from mds.sources.selection import excerpt
from mds.sources.streaming import lengths_by_reading

POSITIONS, SEGMENTS = "position_ids", "segment_ids"


class PackedRows(Source):
    """Row `i` holds the pieces from `offsets[i]` to `offsets[i + 1]`, of each field."""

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
        """Those of these rows, and how many each row has."""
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

    def is_scattered(self) -> bool:
        return True


def _packed(field: FieldSchema, width: int) -> FieldSchema:
    field.fill()  # Refuse a pad value that the dtype cannot hold before anything is read.
    mask = Column(field.mask.dtype if field.mask else BOOL, (width,))
    return replace(field, shape=(width, *field.shape), depth=0, mask=mask, time_axis=1)
