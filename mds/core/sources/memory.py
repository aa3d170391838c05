"""Columns in memory, and reading any source into them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.errors import SchemaError, concerning
from mds.core.field import check_codes
from mds.core.progress import Meter
from mds.core.rows import Rows
from mds.core.schema import Column, Key, Schema
from mds.core.sources.base import Access, Source, Table


class Memory(Source):
    access = Access.MEMORY
    table: Table

    def __init__(self, schema: Schema, length: int, table: Table) -> None:
        self.schema, self.length, self.table = schema, length, table

    def children(self) -> Sequence[Source]:
        return ()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return {key: ragged.take(self.table[key], rows) for key in keys}

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return ragged.level_lengths(ragged.unnest(self.table[key])[0], rows)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return ragged.pad(self.table[key], rows, fill)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return read(self, rows), range(len(rows))

    def verify(self, meter: Meter) -> None:
        """The user shares these arrays, and may have changed them since they were checked."""
        for key, column in self.schema.columns.items():
            with concerning(f"{key} was changed after the set was made"):
                self._check_column(key, column)
        meter.advance(self.length)

    def _check_column(self, key: Key, column: Column) -> None:
        values = self.table[key]
        levels, items = ragged.unnest(values)
        found = Column(items.dtype, items.shape[1:], len(levels))
        if (len(values), found) != (self.length, column):
            raise SchemaError(
                f"it was {column} with N = {self.length}, but is {found} with N = {len(values)}",
                "make a new set of the new array",
            )
        while isinstance(values, ragged.Ragged):
            ragged.check_offsets(values.offsets, len(values.values))
            values = values.values
        if key.kind == "values" and (field := self.schema[key.field]).classes is not None:
            check_codes(items, field.classes, field.pad_value)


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


def read(source: Source, rows: Rows) -> Memory:
    """Every column of these rows."""
    return Memory(source.schema, len(rows), source.take(rows, source.schema.columns))


def read_batch(source: Source, rows: Rows, pad: bool) -> Memory:
    """As `read`; with `pad`, each ragged field is padded to its longest row and given a mask."""
    schema = source.schema
    if not (pad and schema.ragged_fields):
        return read(source, rows)
    padded = {field.values_key: field for field in schema.ragged_fields}
    table = source.take(rows, [key for key in schema.columns if key not in padded])
    fields = {field.name: field for field in schema.fields}
    for key, field in padded.items():
        table[key], table[field.mask_key] = source.take_padded(rows, key, field.fill())
        fields[field.name] = field.padded(table[key], table[field.mask_key])
    return Memory(replace(schema, fields=tuple(fields.values())), len(rows), table)
