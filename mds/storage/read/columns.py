"""Choosing how each column of a file is read. All ways give what `merged` gives."""

from collections.abc import Callable, Collection
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from mds.base.cached import cached
from mds.core.dtypes import Ints
from mds.core.merge.convert import needs_recoding
from mds.core.rows import Rows
from mds.core.schema import METADATA, Key, Schema
from mds.sources.base import Access, Source, Table
from mds.sources.concat import Concat
from mds.storage.io.maps import PerMap
from mds.storage.read.mapped import direct_reader
from mds.storage.read.padded_parts import PaddedParts
from mds.storage.read.part_range import PartRange
from mds.storage.read.stored_array import Arrays

_Direct: TypeAlias = Callable[[Ints], Table]


class ColumnReaders:
    def __init__(self, arrays: Arrays, access: Access) -> None:
        self._arrays, self._access = arrays, access
        self._index = index = arrays.block_reader.index
        self._whole = PartRange(arrays, index.schema, 0, len(index.part_layouts) - 1)
        self.alike = {
            key
            for key in index.schema.columns
            if all(_stores_as_is(layout, index.schema, key) for layout in index.layouts)
        }
        self._direct = PerMap[dict[tuple[Key, ...], _Direct]]()

    @cached
    def merged(self) -> Source:
        """The parts end to end, each converted to the schema. It reads any column."""
        layouts = self._index.part_layouts
        cuts = [0, *(np.flatnonzero(np.diff(layouts)) + 1).tolist(), len(layouts)]
        ranges = [
            PartRange(self._arrays, self._index.layouts[layouts[first]], first, stop - 1)
            for first, stop in pairwise(cuts)
        ]
        return Concat(ranges, self._index.schema)

    def source_of(self, key: Key) -> Source:
        """A source for any rows of a column. One that all parts store alike needs no conversion."""
        return self._whole if key in self.alike else self.merged

    @cached
    def _padded(self) -> dict[Key, PaddedParts]:
        schema, readers = self._index.schema, {}
        for key in schema.columns.keys() - self.alike - {METADATA}:
            field, parts = schema[key.field], [each[key.field] for each in self._index.layouts]
            is_dense = not (field.depth or schema.columns[key].depth)
            if is_dense and PaddedParts.suits(key, field, parts):
                readers[key] = PaddedParts(self._arrays, key, field, parts)
        return readers

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        table: Table = {}
        if not isinstance(rows, range):
            table = self._from_map(rows, tuple(keys))
            if len(table) == len(keys):
                return table
            table |= {key: self._padded[key].take(rows) for key in keys if key in self._padded}
        by_source: dict[Source, list[Key]] = {}
        for key in keys:
            if key not in table:
                by_source.setdefault(self.source_of(key), []).append(key)
        for source, own in by_source.items():
            table |= source.take(rows, own)
        return table

    def _from_map(self, rows: Ints, keys: tuple[Key, ...]) -> Table:
        """Those of the columns that need no more than a copy out of the map."""
        if self._access != Access.MAP or (mapped := self._arrays.block_reader.map()) is None:
            return {}
        readers = self._direct.get(mapped) or self._direct.set(mapped, {})
        if (read := readers.get(keys)) is None:
            columns = {key: self._index.schema.columns[key] for key in keys if key in self.alike}
            dense = {key: c for key, c in columns.items() if c.item_bytes and not c.depth}
            if (read := direct_reader(self._arrays, dense) if dense else lambda rows: {}) is None:
                return {}
            readers[keys] = read
        return read(rows)


def _stores_as_is(layout: Schema, schema: Schema, key: Key) -> bool:
    if key not in layout.columns or layout.column(key) != schema.column(key):
        return False
    if key.kind != "mask":
        return key == METADATA or not needs_recoding(layout[key.field], schema[key.field])
    # A part's mask of [N, 1] has the schema's shape, yet needs padding if its values are shorter.
    # A ragged one is checked against the offsets of its values, so it is read as they are.
    part, whole = layout[key.field], schema[key.field]
    return part.column == whole.column if whole.depth else part.shape == whole.shape
