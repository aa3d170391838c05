"""A file or store as a source. The formats differ only in their `BlockStore`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from mds.core import plain
from mds.core.dtypes import Array, Ints
from mds.core.errors import LimitError, concerning
from mds.core.joined import Joined
from mds.core.lazy import lazy
from mds.core.progress import Meter
from mds.core.rows import Rows, in_steps
from mds.core.schema import METADATA, Key, Schema
from mds.core.source import Access, Source, Table, no_rows, stream
from mds.storage import damage
from mds.storage.blocks import BlockError, BlockStore
from mds.storage.cache import Session
from mds.storage.columns import Arrays, OffsetsError, Steps, Stretch
from mds.storage.documents import malformed
from mds.storage.index import Index
from mds.storage.mapped import direct_reader

_READ_ERRORS = (BlockError, OffsetsError, MemoryError)


class Stored(Source):
    name: str
    session: Session
    format: str
    version: tuple[int, int]
    digest: str
    """Identifies the save that this source reads."""

    @abstractmethod
    def open_store(self) -> BlockStore: ...

    @abstractmethod
    def opener(self) -> Callable[[], Stored]:
        """A picklable call that opens this same save, or raises `SourceChangedError`."""

    @abstractmethod
    def stored_bytes(self) -> int: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self.opener(), self.name, self.schema, self.length, self.access)

    @lazy
    def arrays(self) -> Arrays:
        with concerning(self.name):
            return Arrays(self.open_store())

    @property
    def index(self) -> Index:
        return self.arrays.store.index

    @lazy
    def _alike(self) -> frozenset[Key]:
        """The columns that every part stores as the schema has them."""
        return frozenset(
            key
            for key, column in self.schema.columns.items()
            if all(_stores_as_is(layout, self.schema, key) for layout in self.index.layouts)
        )

    @lazy
    def _whole(self) -> Stretch:
        return Stretch(self.arrays, self.schema, 0, len(self.index.part_layouts) - 1)

    @lazy
    def _merged(self) -> Joined:
        """The plain path, which reads any column: stretches of one layout, end to end."""
        layouts = self.index.part_layouts
        cuts = [0, *(np.flatnonzero(np.diff(layouts)) + 1).tolist(), len(layouts)]
        stretches = [
            Stretch(self.arrays, self.index.layouts[layouts[first]], first, stop - 1)
            for first, stop in pairwise(cuts)
        ]
        return Joined(stretches, self.schema)

    @lazy
    def _steps(self) -> dict[Key, Steps]:
        readers = {}
        for key in self.schema.columns.keys() - self._alike - {METADATA}:
            field, parts = self.schema[key.field], [each[key.field] for each in self.index.layouts]
            if Steps.suits(key, field, parts):
                readers[key] = Steps(self.arrays, key, field, parts)
        return readers

    def _reader(self, key: Key) -> Source:
        return self._whole if key in self._alike else self._merged

    def _direct(self, rows: Ints, keys: Collection[Key]) -> Table:
        """Those of the columns that need no more than a copy out of the map."""
        if self.access != Access.MAP or (mapped := self.arrays.store.map()) is None:
            return {}
        if (read := mapped.views.get(wanted := tuple(keys))) is None:
            columns = {key: self.schema.columns[key] for key in keys if key in self._alike}
            dense = {
                key: each for key, each in columns.items() if each.item_bytes and not each.depth
            }
            if (read := direct_reader(self.arrays, dense) if dense else lambda rows: {}) is None:
                return {}
            mapped.views[wanted] = read
        table: Table = read(rows)
        return table

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        if not len(rows):
            return no_rows(self.schema, keys)
        try:
            table = {} if isinstance(rows, range) else self._direct(rows, keys)
            if len(table) == len(keys):
                return table
            if alike := [key for key in keys if key in self._alike and key not in table]:
                table.update(self._whole.take(rows, alike))
            if not isinstance(rows, range):
                table.update(
                    {key: self._steps[key].take(rows) for key in keys if key in self._steps}
                )
            if rest := [key for key in keys if key not in table]:
                table.update(self._merged.take(rows, rest))
            return table
        except _READ_ERRORS as error:
            self.fail(error)

    def extents(self, rows: Rows, key: Key) -> Ints:
        if not len(rows):
            return np.empty((self.schema.columns[key].depth, 0), np.int64)
        try:
            return self._reader(key).extents(rows, key)
        except _READ_ERRORS as error:
            self.fail(error)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        if not len(rows):
            return super().take_padded(rows, key, fill)
        try:
            return self._reader(key).take_padded(rows, key, fill)
        except _READ_ERRORS as error:
            self.fail(error)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        depth = self.schema.columns[key].depth
        if not (depth and len(rows) and isinstance(rows, range) and len(rows) == self.length):
            return super().sizes(rows, key)
        # The index knows. A part has one offset more than rows, and absent metadata a byte a row.
        present = self.arrays[key, 0].counts > 0
        absent = int(np.diff(self.index.part_row_starts)[~present].sum())
        return [self.length] + [
            sum(self.arrays[key, level].counts.tolist())
            - int(present.sum()) * (level < depth)
            + absent
            for level in range(1, depth + 1)
        ]

    def fail(self, error: Exception) -> NoReturn:
        if isinstance(error, BlockError):
            raise damage.report(self.name, self.arrays, [error]) from None
        if isinstance(error, OffsetsError):
            problem = "its offsets do not rise from 0 to the length of its values"
            raise malformed(f"{self.name}: {error.key}", problem) from None
        raise LimitError(
            f"{self.name}: out of memory ({error}); read fewer rows at a time"
        ) from None

    def damaged_blocks(self, meter: Meter) -> list[BlockError]:
        errors, done, reported = [], 0, 0
        try:
            for count, found in self.arrays.store.scan():
                errors += found
                done += count
                rows = self.length * done // len(self.index.blocks.stored)
                meter.advance(rows - reported)
                reported = rows
        except MemoryError as error:
            self.fail(error)
        return errors

    def verify(self, meter: Meter) -> None:
        if errors := self.damaged_blocks(meter):
            raise damage.report(self.name, self.arrays, errors)
        # A faulty writer's checksums are right, so read what has rules of its own.
        for stretch in self._merged.sources if self.length else ():
            try:
                self._verify_ragged(stretch)
            except _READ_ERRORS as error:
                self.fail(error)

    def _verify_ragged(self, stretch: Source) -> None:
        for key, column in stretch.schema.columns.items():
            if key == METADATA:
                for chunk in stream(stretch, key):
                    with concerning(self.name):
                        plain.decode_items(chunk)
            elif column.depth:
                for rows in in_steps(range(stretch.length), 1 << 17):
                    stretch.extents(rows, key)

    def close(self) -> None:
        self.session.clear()


def _stores_as_is(layout: Schema, schema: Schema, key: Key) -> bool:
    # A mask of [N, 1] is padded or not by the length of its values, not by its own shape.
    same_length = key.kind != "mask" or layout[key.field].shape == schema[key.field].shape
    return same_length and layout.columns.get(key) == schema.columns[key]


class Deferred(Source):
    """A stored source whose schema and length are known, so that it opens only when it is read."""

    verify_also: Callable[[], None] | None = None
    """Checks bytes that belong with this file, but lie outside it."""

    def __init__(
        self, opener: Callable[[], Stored], name: str, schema: Schema, length: int, access: Access
    ) -> None:
        self._opener = opener
        self.name, self.schema, self.length, self.access = name, schema, length, access

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self._opener, self.name, self.schema, self.length, self.access)

    @lazy
    def opened(self) -> Stored:
        return self._opener()

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self.opened.take(rows, keys)

    def extents(self, rows: Rows, key: Key) -> Ints:
        return self.opened.extents(rows, key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self.opened.take_padded(rows, key, fill)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        return self.opened.sizes(rows, key)

    def verify(self, meter: Meter) -> None:
        self.opened.verify(meter)
        if self.verify_also:
            self.verify_also()

    def close(self) -> None:
        if "opened" in vars(self):
            self.opened.close()
