"""`ds.packed`: ragged sequences laid end to end in dense rows of one width.

What is packed is a *piece*: a whole sequence, or a part of one that is longer than a row.
"""

import math
import sys
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Literal, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Progress
from mds.core import ragged
from mds.core.dtypes import BOOL, INT64, Array, Ints
from mds.core.rows import Rows, Steps, expand, members, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.core.spans import step_mask
from mds.ops import row_lengths
from mds.ops.columns import as_field, chosen_fields, row_values
from mds.ops.token_fields import with_targets
from mds.ops.views.grouped import Grouped
from mds.sampling.best_fit import best_fit_in_strips
from mds.sources.base import Source, Table, crop
from mds.sources.memory import Memory
from mds.sources.selection import Selection, excerpt
from mds.sources.side_by_side import beside, with_schema
from mds.sources.streaming import lengths_by_reading
from mds.storage.layout.narrowing import POSITIONS, SEGMENTS

Overlong: TypeAlias = Literal["error", "split", "truncate"]

# As tokens of two or four bytes, about one strip of `shuffle="blocks"`.
STRIP_STEPS = 1 << 19
# The last row of a strip is about half empty, which must be little beside the others.
_FEWEST_STRIP_ROWS = 64


def packed(
    source: Source,
    names: list[str],
    width: int,
    overlong: Overlong,
    keep: str | None,
    strip_steps: int | None,
    progress: Progress | None,
) -> Source:
    row_lengths.check_step_counts(length=width)
    fields = chosen_fields(source.schema, with_targets(source.schema, names))
    for field in fields:
        if field.depth != 1:
            raise SchemaError(
                f"fields: {field.name!r} is {field.column}", "name fields with one ragged level"
            )
        if field.name in (POSITIONS, SEGMENTS):
            raise SchemaError(
                f"fields: packing makes its own {field.name!r}", "leave it out, or rename it"
            )
    added = [field.name for field in fields if field.name not in names]
    remedy = f"{added} are packed with the tokens; to drop them, pack mds.open(ds, fields={names})"
    with concerning("fields", remedy) if added else nullcontext():
        lengths = row_lengths.common_lengths(source, fields, progress)
    pieces = _pieces(lengths, width, overlong)
    strip_size = max(strip_steps or sys.maxsize, _FEWEST_STRIP_ROWS * width)
    order, offsets, edges = best_fit_in_strips(pieces.counts, width, strip_size)
    schema = Schema(fields, False, source.schema.encoded_attrs)
    rows = PackedRows(with_schema(source, schema), width, pieces.at(order), offsets, edges)
    if keep is None:
        return rows
    with concerning("keep"):
        kept = Grouped(Selection(_column(source, keep, rows.schema), pieces.rows[order]), offsets)
    return beside([rows, kept])


def _column(source: Source, name: str, taken: Schema) -> Source:
    """A column as a set of one field, with one value for each row."""
    if name in taken:
        raise SchemaError(f"the packed rows have {name!r} already", "name a column such as an id")
    field = (column := row_values(source, name)).field
    if field.depth or field.time_axis or (field.mask and field.mask.shape):
        raise SchemaError(
            f"{name!r} has steps", "name a column with one value for each row, or list it in fields"
        )
    return as_field(column, name)


def packed_from(source: Source) -> Source | None:
    """The documents, if the source is all the rows of one packing."""
    found = [each for each in source.walk() if isinstance(each, PackedRows)]
    return found[0].children()[0] if [each.length for each in found] == [source.length] else None


def may_be_packed_otherwise(source: Source) -> bool:
    """Whether release 1.1, which packed a set as a whole, may have given other rows."""
    return any(map(_may_have_strips, source.walk()))


def _may_have_strips(source: Source) -> bool:
    if isinstance(source, Memory) and POSITIONS in source.schema and SEGMENTS in source.schema:
        return source.length * math.prod(source.schema[POSITIONS].shape) >= 2 * STRIP_STEPS
    return isinstance(source, PackedRows) and len(source.strip_edges) > 2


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
    """Row `i` holds the pieces from `offsets[i]` to `offsets[i + 1]`, of each field.

    The rows between two `strip_edges` hold adjacent sequences.
    """

    operation = "packed"
    reorders_rows = expands_rows = True

    def __init__(
        self,
        source: Source,
        width: int,
        pieces: Sequence[Ints],
        offsets: Ints,
        strip_edges: Ints | None = None,
    ) -> None:
        self.strip_edges = np.array([0, len(offsets) - 1]) if strip_edges is None else strip_edges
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
        found, counts = members(self._offsets, rows)
        return Steps(*self._pieces).at(found), counts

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
