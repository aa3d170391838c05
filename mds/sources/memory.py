"""Columns in memory, and reading any source into them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter
from mds.core import messagepack, ragged
from mds.core.dtypes import Array, Ints, is_string
from mds.core.field import check_codes, check_steps, column_of
from mds.core.masks import restricted
from mds.core.rows import Rows, Steps, offsets_of
from mds.core.schema import METADATA, Column, FieldSchema, Key, Schema
from mds.sources.base import Access, Source, Table, take_arrays
from mds.sources.checkouts import Checkouts


class Memory(Source):
    """Columns in their stored form."""

    access = Access.MEMORY
    table: Table

    def __init__(
        self, schema: Schema, length: int, table: Table, checkouts: Checkouts = ()
    ) -> None:
        self.schema, self.length, self.table, self.checkouts = schema, length, table, checkouts

    @property
    def arrays(self) -> Table:
        """The columns as users see them."""
        return (
            take_arrays(self, range(self.length), self.table)
            if self.schema.string_columns
            else self.table
        )

    def children(self) -> Sequence[Source]:
        return ()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return {key: ragged.take(self.table[key], rows) for key in keys}

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return ragged.level_lengths(ragged.unnest(self.table[key])[0], rows)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return ragged.pad(self.table[key], rows, fill)

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        stored: ragged.Ragged = ragged.to_stored(ragged.take_steps(self._held(key)[0], steps))
        return stored

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return read(self, rows), range(len(rows))

    def verify(self, meter: Meter) -> None:
        """Check the arrays again: the user holds them too, and may have changed them in place."""
        for key in self.schema.columns:
            with concerning(f"{key} was changed after the set was made"):
                self._check_column(key, *self._held(key))
        meter.advance(self.length)

    def _held(self, key: Key) -> tuple[Any, Column]:
        """A column as this source holds it, and the type that it must have."""
        return self.table[key], self.schema.columns[key]

    def _check_column(self, key: Key, values: Any, column: Column) -> None:
        found = column_of(values)
        if (len(values), found) != (self.length, column):
            raise SchemaError(
                f"it was {column} with N = {self.length}, but is {found} with N = {len(values)}",
                "make a new set of the new array",
            )
        if key.kind == "mask" and column.depth:
            check_steps(self._held(self.schema[key.field].values_key)[0], values)
        while isinstance(values, ragged.Ragged):
            ragged.check_offsets(values.offsets, len(values.values))
            values = values.values
        if key.kind == "values" and (field := self.schema[key.field]).classes is not None:
            check_codes(values, field.classes, field.pad_value)


class Decoded(Memory):
    """Columns with decoded strings. The user may change those, so each read encodes them anew."""

    def __init__(
        self, schema: Schema, length: int, arrays: Table, checkouts: Checkouts = ()
    ) -> None:
        table = {key: arrays[key] for key in arrays if key not in schema.string_columns}
        super().__init__(schema, length, table, checkouts)
        self._arrays = arrays

    @property
    def arrays(self) -> Table:
        return self._arrays

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return {key: ragged.to_stored(ragged.take(self._arrays[key], rows)) for key in keys}

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key in self.table:
            return super().lengths(rows, key)
        levels = ragged.stored_levels(ragged.take(self._arrays[key], rows))
        return ragged.level_lengths(levels, range(len(rows)))

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return ragged.take(self._arrays[key], rows)

    def take_steps(self, steps: Steps, key: Key) -> ragged.Ragged:
        if self.schema.column(key).depth:
            return super().take_steps(steps, key)
        spans = zip(self._arrays[key][steps.rows], steps.starts, steps.counts, strict=True)
        pieces = (np.frombuffer(item, np.uint8, count, start) for item, start, count in spans)
        return ragged.wrap(np.concatenate(list(pieces)), offsets_of(steps.counts))

    def _held(self, key: Key) -> tuple[Any, Column]:
        return self._arrays[key], self.schema.column(key)


class BlankRow(Memory):
    """One row of pad values or no steps, with zeros in every mask. The schema alone defines it."""

    def __init__(self, schema: Schema) -> None:
        table: Table = {METADATA: messagepack.no_items(1)} if schema.has_metadata else {}
        for field in schema.fields:
            table[field.values_key] = ragged.to_stored(blank_rows(field, 1))
            if field.mask:
                dtype, shape, depth = field.mask
                no_steps = ragged.wrap(np.zeros(0, dtype), np.zeros(2, np.int64))
                table[field.mask_key] = no_steps if depth else np.zeros((1, *shape), dtype)
        super().__init__(schema, 1, table)


def holding(schema: Schema, length: int, arrays: Table, checkouts: Checkouts = ()) -> Memory:
    """A source of these arrays, in which text and bytes are decoded, as users see them."""
    return (Decoded if schema.string_columns else Memory)(schema, length, arrays, checkouts)


def check_unaltered(source: Source) -> None:
    """Refuse to store arrays whose codes, offsets or shapes were made wrong in place."""
    for leaf in source.leaves():
        if leaf.table is not None:
            leaf.verify(Meter())


def no_rows(schema: Schema) -> Memory:
    table = {
        key: ragged.nest([np.zeros(1, np.int64)] * depth, np.empty((0, *shape), dtype))
        for key, (dtype, shape, depth) in schema.columns.items()
    }
    return Memory(schema, 0, table)


def blank_rows(field: FieldSchema, length: int) -> Any:
    """Decoded rows that are empty or all padding. The items are one value, broadcast."""
    can_pad = field.pad_bytes is not None or field.dtype.kind != "u"
    fill = field.fill() if can_pad else np.zeros((), field.dtype)
    items = np.broadcast_to(fill, (0 if field.depth else length, *field.shape))
    sizes = [length, *[0] * field.depth][: field.depth]
    return ragged.nest([np.zeros(size + 1, np.int64) for size in sizes], items)


def read(source: Source, rows: Rows) -> Memory:
    """Every column of these rows."""
    return Memory(
        source.schema, len(rows), source.take(rows, source.schema.columns), source.checkouts
    )


def read_batch(source: Source, rows: Rows, pad: bool) -> Memory:
    """As `read`, but decoded. `pad` pads each ragged field to its longest row, and masks it."""
    schema = source.schema
    if not (pad and schema.ragged_fields):
        return holding(
            schema, len(rows), take_arrays(source, rows, schema.columns), source.checkouts
        )
    padded = {key for field in schema.ragged_fields for key in (field.values_key, field.mask_key)}
    arrays = take_arrays(source, rows, [key for key in schema.columns if key not in padded])
    fields = []
    for field in schema.ragged_fields:
        arrays[field.values_key], arrays[field.mask_key] = both = read_padded(source, rows, field)
        fields.append(field.padded(*both))
    return holding(schema.with_fields(fields), len(rows), arrays, source.checkouts)


def read_padded(source: Source, rows: Rows, field: FieldSchema) -> tuple[Array, Array]:
    """A ragged field as one array, and its mask, which is zero in the padding."""
    key, every_row = field.values_key, range(len(rows))
    if is_string(field.dtype):
        values, valid = ragged.pad(source.take_decoded(rows, key), every_row, field.fill())
    else:
        values, valid = source.take_padded(rows, key, field.fill())
    if field.mask is None:
        return values, valid
    own, zero = source.take_decoded(rows, field.mask_key), np.zeros((), field.mask.dtype)
    if field.mask.depth:
        own, _ = ragged.pad(own, every_row, zero)
    return values, restricted(own, valid)
