"""Several `.mds` files under one index, so that a read costs what it would in one file."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from mds.base.cached import cached
from mds.base.errors import MdsError
from mds.core.schema import Schema
from mds.sources.base import Access, Source
from mds.storage.binary.blocks import FileBlockReader
from mds.storage.binary.file_index import checked_index
from mds.storage.binary.manifest import Manifest
from mds.storage.io import maps
from mds.storage.io.maps import Map
from mds.storage.io.readers import ByteFile
from mds.storage.layout.index import check_attained
from mds.storage.read.blocks import BlockError
from mds.storage.read.stored import Stored

# A compressed set may have a small file in which no block shrank.
_FEW_RAW_BYTES = 1 << 20


class Combinable(Stored):
    """What a `MultiFile` needs of each file."""

    file: ByteFile
    manifest: cached[Manifest]

    def combined(self, sources: Sequence[Source], schema: Schema) -> Source | None:
        files = [each for source in sources if isinstance(each := source.opened(), Combinable)]
        if len(files) < len(sources):
            return None
        # With one compressed file among them, the raw files are read through the cache too.
        raw_bytes = sum(each.stored_bytes() for each in files if each.access == Access.MAP)
        is_mixed = any(each.access != Access.MAP for each in files)
        if is_mixed and raw_bytes > max(self.context.limits.cache_bytes, _FEW_RAW_BYTES):
            return None
        check_attained((multi_file := MultiFile(files, schema)).index)
        return multi_file.mapped()


class _FilesSideBySide(ByteFile):
    mapped: Map | None = None

    def __init__(self, files: Sequence[Combinable]) -> None:
        self.files = [each.file for each in files]
        self.starts = maps.starts_side_by_side([each.stored_bytes() for each in files])
        self.name, self.access = files[0].name, max(each.access for each in self.files)

    def size(self) -> int:
        return self.starts[-1]

    def read_some(self, offset: int, out: memoryview) -> int:
        if self.mapped:
            out[:] = self.mapped.buffer.data[offset : offset + len(out)]
            return len(out)
        # No read spans two files, as a manifest and a header lie between their blocks.
        number = bisect_right(self.starts, offset) - 1
        self.files[number].read_into(offset - self.starts[number], out)
        return len(out)

    def map(self) -> Map | None:
        return self.mapped

    def count_overwrites(self) -> int:
        return sum(each.count_overwrites() for each in self.files)


class MultiFile(Stored):
    """The files' parts end to end. `schema` must be one that every file fits."""

    def __init__(self, files: Sequence[Combinable], schema: Schema) -> None:
        self._files, self._bytes = files, _FilesSideBySide(files)
        self.name, self.context, self.schema = files[0].name, files[0].context, schema
        self.length = sum(each.length for each in files)
        self.access = max(each.access for each in files)
        # Sets that were opened apart have limits of their own, of which an index checks only
        # `block_bytes`. So use the largest, and check the files with a smaller one alone.
        limits = max((each.context.limits for each in files), key=lambda own: own.block_bytes)
        for each in files:
            if each.context.limits.block_bytes < limits.block_bytes:
                each.check_index()
        try:
            found = checked_index([each.manifest for each in files], schema, limits)
        except MdsError:
            for each in files:
                each.check_index()  # This names the file.
            raise
        index = found.index
        self.file_parts = found.file_parts
        self._first_blocks = index.run_block_starts[index.part_run_starts[found.file_parts]]
        shifts = np.repeat(self._bytes.starts[:-1], np.diff(self._first_blocks))
        found = replace(found, block_offsets=found.block_offsets + shifts)
        self.block_reader = FileBlockReader(self._bytes, found, self.context)

    def mapped(self) -> MultiFile | None:
        """This source, with all its files in one map, if the system allows it."""
        own = self._bytes
        own.mapped = maps.side_by_side(own.starts, [each.map_at for each in own.files])
        return self if own.mapped else None

    def open_blocks(self) -> FileBlockReader:
        return self.block_reader

    def opener(self) -> NoReturn:
        raise TypeError("a MultiFile is made anew from its files")

    def stored_bytes(self) -> int:
        return sum(each.stored_bytes() for each in self._files)

    def fail(self, error: Exception) -> NoReturn:
        if isinstance(error, BlockError):
            number = int(self._first_blocks.searchsorted(error.block, "right")) - 1
            own = BlockError(error.block - self._first_blocks[number], error.problem)
            self._files[number].fail(own)
        super().fail(error)
