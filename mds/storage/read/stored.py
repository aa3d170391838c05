"""A file or store as a source. The formats differ only in their `BlockReader`."""

from __future__ import annotations

from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from time import monotonic
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from mds.base.cached import cached
from mds.base.errors import LimitError, SchemaError, concerning, problem_of
from mds.base.progress import Meter
from mds.core import messagepack
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, in_steps
from mds.core.schema import METADATA, Key
from mds.sources.base import Source, Table
from mds.sources.checkouts import Checkouts
from mds.sources.memory import no_rows
from mds.sources.streaming import stream
from mds.storage.layout.errors import malformed
from mds.storage.layout.index import Index
from mds.storage.read import damage
from mds.storage.read.blocks import BlockError, BlockReader
from mds.storage.read.columns import ColumnReader
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.read.part_range import MalformedError
from mds.storage.read.stored_array import StoredArrays

_READ_ERRORS = (BlockError, MalformedError, SchemaError, MemoryError)
# How often to check that the file was not rewritten. A check at each read would slow small batches.
_CHECK_SECONDS = 0.9


class Stored(Source):
    """A set in a file or store. Any damage that a read meets is reported with field and rows."""

    name: str
    context: ReadContext
    format: str
    version: tuple[int, int]
    digest: str
    """Identifies the save that this source reads."""
    _next_check = 0.0

    @abstractmethod
    def open_blocks(self) -> BlockReader:
        """Build and check the index, and return the reader of its blocks."""

    @abstractmethod
    def opener(self) -> Opener: ...

    @abstractmethod
    def stored_bytes(self) -> int: ...

    def deferred(self) -> Deferred:
        """A stand-in that holds no descriptor and no index, until it is read."""
        return Deferred(self.opener(), self.name, self.schema, self.length, self.access)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.deferred().__reduce_ex__(protocol)

    def children(self) -> Sequence[Source]:
        return ()

    @cached
    def checkouts(self) -> Checkouts:
        return self.context.copied_from

    @cached
    def arrays(self) -> StoredArrays:
        with concerning(self.name):
            return StoredArrays(self.open_blocks())

    @property
    def index(self) -> Index:
        return self.arrays.block_reader.index

    def check_index(self) -> None:
        """Build the index now, so that a bad manifest is reported before the first read."""
        _ = self.arrays

    @cached
    def _column_reader(self) -> ColumnReader:
        return ColumnReader(self.arrays, self.access)

    @property
    def _checked_reader(self) -> ColumnReader:
        """Every read goes through here, so that a file that was rewritten in place is noticed."""
        if (now := monotonic()) >= self._next_check:
            self.arrays.block_reader.check_rewritten()
            self._next_check = now + _CHECK_SECONDS
        return self._column_reader

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        if not len(rows):
            return no_rows(self.schema).take(range(0), keys)
        try:
            return self._checked_reader.take(rows, keys)
        except _READ_ERRORS as error:
            self.fail(error)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if not len(rows):
            return np.empty((self.schema.columns[key].depth, 0), np.int64)
        try:
            return self._checked_reader.source_of(key).lengths(rows, key)
        except _READ_ERRORS as error:
            self.fail(error)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        if not len(rows) or key not in self.schema.string_columns:
            return super().take_decoded(rows, key)
        try:
            return self._checked_reader.source_of(key).take_decoded(rows, key)
        except _READ_ERRORS as error:
            self.fail(error)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        if not len(rows):
            return super().take_padded(rows, key, fill)
        try:
            return self._checked_reader.source_of(key).take_padded(rows, key, fill)
        except _READ_ERRORS as error:
            self.fail(error)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        try:
            return self._checked_reader.source_of(key).take_steps(steps, key)
        except _READ_ERRORS as error:
            self.fail(error)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        depth = self.schema.columns[key].depth
        is_whole = len(rows) and isinstance(rows, range) and len(rows) == self.length
        if not (depth and is_whole and (key == METADATA or key in self._checked_reader.uniform)):
            return super().sizes(rows, key)
        # The index has the totals. Each part stores one more offset than it has rows, and a part
        # without metadata reads as one byte (nil) for each row.
        present = self.arrays[key, 0].counts > 0
        absent = int(np.diff(self.index.part_row_starts)[~present].sum())
        return [self.length] + [
            sum(self.arrays[key, level].counts.tolist())
            - int(present.sum()) * (level < depth)
            + absent
            for level in range(1, depth + 1)
        ]

    def fail(self, error: Exception) -> NoReturn:
        """Raise the error that users see for one of `_READ_ERRORS`."""
        if isinstance(error, BlockError):
            raise damage.to_error(self.name, self.arrays, [error]) from None
        if isinstance(error, MalformedError):
            raise malformed(f"{self.name}: {error.key}", error.problem) from None
        if isinstance(error, SchemaError):  # A part does not convert to the schema.
            raise malformed(self.name, problem_of(error)) from None
        raise LimitError(
            f"{self.name}: out of memory ({error})", "read fewer rows at a time"
        ) from None

    def damaged_blocks(self, meter: Meter) -> list[BlockError]:
        errors, done, reported = [], 0, 0
        try:
            for count, found in self.arrays.block_reader.scan():
                errors += found
                done += count
                rows = self.length * done // len(self.index.blocks.stored)
                meter.advance(rows - reported)
                reported = rows
        except MemoryError as error:
            self.fail(error)
        return errors

    def lost_rows(self) -> dict[Key, list[range]]:
        """For each column, the rows that are in damaged blocks. It reads every block."""
        return damage.lost_rows(self.arrays, (e.block for e in self.damaged_blocks(Meter())))

    def verify(self, meter: Meter) -> None:
        if errors := self.damaged_blocks(meter):
            raise damage.to_error(self.name, self.arrays, errors)
        if not self.length:
            return
        # A faulty writer can store wrong offsets or metadata with valid checksums, so read them
        # too.
        for parts in self._checked_reader.merged.children():
            try:
                self._verify_ragged(parts)
            except _READ_ERRORS as error:
                self.fail(error)
        # Strings that some part stores in another type may still fail to convert.
        for key in self.schema.string_columns.keys() - self._checked_reader.uniform:
            deque(stream(self, key), maxlen=0)

    def _verify_ragged(self, parts: Source) -> None:
        for key, column in parts.schema.columns.items():
            if key == METADATA:
                for portion in stream(parts, key):
                    with concerning(self.name):
                        messagepack.decode_items(portion)
            elif key in parts.schema.string_columns or (key.kind == "mask" and column.depth):
                deque(stream(parts, key), maxlen=0)
            elif column.depth:
                for rows in in_steps(range(parts.length), 1 << 17):
                    parts.lengths(rows, key)

    def close(self) -> None:
        self.context.cache.clear()
