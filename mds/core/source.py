"""The one interface that carries all data, and its simplest implementations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

from mds.core import ragged
from mds.core.dtypes import INT64, Array, Ints
from mds.core.errors import SchemaError
from mds.core.field import check_codes
from mds.core.progress import Meter
from mds.core.rows import Rows, in_budgets, in_steps, pick
from mds.core.schema import Column, Key, Schema
from mds.core.threads import CHUNK_BYTES

Table: TypeAlias = dict[Key, Any]
"""Columns of equal length: each an array or a `Ragged`."""

_ROWS_AT_ONCE = 1 << 17


class Access(IntEnum):
    """Where a source's rows come from, nearest first."""

    MEMORY = 0
    MAP = 1
    """A local file whose rows need no decoding."""
    DISK = 2
    NETWORK = 3


class Source(ABC):
    """Rows under a schema. A source never changes, and serves several threads at once."""

    schema: Schema
    length: int
    access: Access
    name: str | None = None
    """The path or URL, if the source is one file or store."""

    @abstractmethod
    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        """These columns of these rows: new arrays, except for a range of a source in memory."""

    @abstractmethod
    def extents(self, rows: Rows, key: Key) -> Ints:
        """`[depth, N]`: each row's entries at each level of a ragged column. Reads no values."""

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        """A ragged column, padded, and its mask. An override saves the copy in between."""
        return ragged.pad(self.take(rows, [key])[key], range(len(rows)), fill)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        """The number of rows, then their total entries at each ragged level."""
        totals = np.zeros(self.schema.columns[key].depth, np.int64)
        for some in in_steps(rows, _ROWS_AT_ONCE) if len(totals) else ():
            totals += self.extents(some, key).sum(axis=1)
        return [len(rows), *totals.tolist()]

    def children(self) -> Sequence[Source]:
        """The sources that this one reads from."""
        return ()

    def verify(self, meter: Meter) -> None:
        """Check every stored byte, advancing the meter by rows."""
        meter.advance(self.length)

    def close(self) -> None:  # noqa: B027 (most sources hold nothing)
        """Let go of open files and cached blocks."""


class Memory(Source):
    access = Access.MEMORY

    def __init__(self, schema: Schema, length: int, table: Table) -> None:
        self.schema, self.length, self.table = schema, length, table

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return {key: ragged.take(self.table[key], rows) for key in keys}

    def extents(self, rows: Rows, key: Key) -> Ints:
        return ragged.extents(ragged.unnest(self.table[key])[0], rows)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return ragged.pad(self.table[key], rows, fill)

    def verify(self, meter: Meter) -> None:
        """The user shares these arrays, and may have changed them since they were checked."""
        for key, column in self.schema.columns.items():
            try:
                self._check_column(key, column)
            except SchemaError as error:
                raise SchemaError(f"{key} was changed after the set was made: {error}") from None
        meter.advance(self.length)

    def _check_column(self, key: Key, column: Column) -> None:
        values = self.table[key]
        levels, items = ragged.unnest(values)
        found = Column(items.dtype, items.shape[1:], len(levels))
        if (len(values), found) != (self.length, column):
            raise SchemaError(
                f"it was {column} with N = {self.length}, but is {found} with N = {len(values)}; "
                "make a new set of the new array"
            )
        while isinstance(values, ragged.Ragged):
            ragged.check_offsets(values.offsets, len(values.values))
            values = values.values
        if key.kind == "values" and (field := self.schema[key.field]).classes is not None:
            check_codes(items, field.classes, field.pad_value)


class Chosen(Source):
    """Some rows of another source, in any order. Nothing is read until it is asked for."""

    source: Source
    rows: Rows

    def __init__(self, source: Source, rows: Rows) -> None:
        if isinstance(source, Chosen):
            rows = pick(source.rows, rows)
            source = source.source
        self.source, self.rows = source, rows
        self.schema, self.length, self.access = source.schema, len(rows), source.access

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self.source.take(pick(self.rows, rows), keys)

    def extents(self, rows: Rows, key: Key) -> Ints:
        return self.source.extents(pick(self.rows, rows), key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self.source.take_padded(pick(self.rows, rows), key, fill)

    def children(self) -> Sequence[Source]:
        return [self.source]

    def verify(self, meter: Meter) -> None:
        self.source.verify(meter)

    def close(self) -> None:
        self.source.close()


def check_unaltered(source: Source) -> None:
    """Refuse to store arrays whose codes, offsets or shapes were made wrong in place."""
    for child in source.children():
        check_unaltered(child)
    if isinstance(source, Memory):
        source.verify(Meter())


def no_rows(schema: Schema, keys: Collection[Key]) -> Table:
    table = {}
    for key in keys:
        dtype, shape, depth = schema.columns[key]
        table[key] = ragged.nest([np.zeros(1, np.int64)] * depth, np.empty((0, *shape), dtype))
    return table


def read(source: Source, rows: Rows) -> Memory:
    """Every column of these rows."""
    return Memory(source.schema, len(rows), source.take(rows, source.schema.columns))


def read_padded(source: Source, rows: Rows) -> Memory:
    """As `read`, with each ragged field padded to its longest row."""
    schema = source.schema
    padded = {field.values_key: field for field in schema.fields if field.depth}
    if not padded:
        return read(source, rows)
    table = source.take(rows, [key for key in schema.columns if key not in padded])
    fields = {field.name: field for field in schema.fields}
    for key, field in padded.items():
        table[key], table[field.mask_key] = source.take_padded(rows, key, field.fill())
        fields[field.name] = field.padded(table[key], table[field.mask_key])
    return Memory(replace(schema, fields=tuple(fields.values())), len(rows), table)


def bytes_of(column: Column, sizes: list[int]) -> int:
    """The memory that a column takes, given its `Source.sizes`."""
    return sum(size + 1 for size in sizes[:-1]) * INT64.itemsize + sizes[-1] * column.item_bytes


def column_bytes(source: Source, key: Key) -> int:
    if isinstance(source, Memory):
        return int(source.table[key].nbytes)
    return bytes_of(source.schema.columns[key], source.sizes(range(source.length), key))


def total_bytes(source: Source) -> int:
    return sum(column_bytes(source, key) for key in source.schema.columns)


def chunks(
    source: Source, keys: Collection[Key], rows: Rows | None = None, budget: int = CHUNK_BYTES
) -> Iterator[Rows]:
    """Cut rows (by default all) into stretches that hold about `budget` bytes of these columns."""
    rows = range(source.length) if rows is None else rows
    columns = {key: source.schema.columns[key] for key in keys}
    dense = max(1, sum(column.item_bytes for column in columns.values() if not column.depth))
    variable = {key: column for key, column in columns.items() if column.depth}
    if not variable:
        yield from in_steps(rows, max(1, budget // dense))
        return
    for some in in_steps(rows, _ROWS_AT_ONCE):
        sizes = np.full(len(some), dense)
        for key, column in variable.items():
            counts = source.extents(some, key)
            sizes += (1 + counts[:-1].sum(axis=0)) * INT64.itemsize + counts[-1] * column.item_bytes
        yield from (pick(some, part) for part in in_budgets(sizes, budget))


def stream(source: Source, key: Key) -> Iterator[Any]:
    """One whole column, a few megabytes at a time."""
    return (source.take(rows, [key])[key] for rows in chunks(source, [key]))
