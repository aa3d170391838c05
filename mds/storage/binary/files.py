"""`.mds` files as sources: one alone, or several under one index."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, FormatError, MdsError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter
from mds.core.schema import Schema
from mds.sources.base import Access, Source
from mds.storage.binary.blocks import FileBlockReader
from mds.storage.binary.file_index import checked_index
from mds.storage.binary.manifest import Manifest, ManifestReader
from mds.storage.binary.records import HEADER_SIZE, Header, Trailer
from mds.storage.io import maps
from mds.storage.io.locations import Location
from mds.storage.io.maps import Map
from mds.storage.io.readers import ByteFile, changed
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import damaged
from mds.storage.layout.index import check_attained
from mds.storage.layout.schema_json import version_of
from mds.storage.read.blocks import BlockError
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Opener
from mds.storage.read.stored import Stored

# A compressed set may have a small file in which no block shrank.
_FEW_RAW_BYTES = 1 << 20


class BinaryFile(Stored):
    format = "mds"

    def __init__(
        self,
        file: ByteFile,
        location: Location,
        context: ReadContext,
        commit: Trailer | None = None,
    ) -> None:
        """Open the newest commit, or the given one, whatever has been appended since."""
        self.trailer: Trailer
        self.file, self._location, self.context = file, location, context
        self.name, self.access = file.name, file.access
        self._manifest_reader = ManifestReader(file, context.limits)
        with concerning(self.name):
            header, self.trailer = self._manifest_reader.newest()
        if commit is not None:
            self.trailer = commit
        file.seal(self.trailer.end, self.trailer.encode())
        if commit is not None:
            file.check_unchanged()
        with concerning(self.name):
            self.schema = self._manifest_reader.schema(self.trailer)
        self.version, self.length = max(header.version, version_of(self.schema)), self.trailer.rows
        self.digest = self.trailer.hex_digest
        # A remote manifest waits for the first read, to keep opening cheap.
        if self.access != Access.NETWORK and self.manifest.codecs - {Codec.RAW}:
            self.access = Access.DISK

    @cached
    def manifest(self) -> Manifest:
        # The first caller takes the reader that has the file's end in memory. Threads cannot
        # share it, so any other makes its own.
        reader = vars(self).pop("_manifest_reader", None)
        try:
            with concerning(self.name):
                reader = reader or ManifestReader(self.file, self.context.limits)
                return Manifest(self.schema, reader.commits(self.trailer))
        except CorruptFileError:
            self.file.check_unchanged()
            raise

    def open_blocks(self) -> FileBlockReader:
        file_index = checked_index([self.manifest], self.schema, self.context.limits)
        check_attained(file_index.index)
        return FileBlockReader(self.file, file_index, self.context)

    @property
    def block_reader(self) -> FileBlockReader:
        assert isinstance(self.arrays.block_reader, FileBlockReader)
        return self.arrays.block_reader

    def opener(self) -> Opener:
        if self._location.is_stream():
            raise TypeError(
                f"a set that reads the stream {self.name} cannot be pickled; open a path"
            )
        return FileOpener(self._location, self.context, self.trailer)

    def stored_bytes(self) -> int:
        return self.trailer.end

    def combined(self, sources: Sequence[Source], schema: Schema) -> Source | None:
        files = [each for source in sources if isinstance(each := source.opened(), BinaryFile)]
        if len(files) < len(sources):
            return None
        # With one compressed file among them, the raw files are read through the cache too.
        raw_bytes = sum(each.stored_bytes() for each in files if each.access == Access.MAP)
        is_mixed = any(each.access != Access.MAP for each in files)
        if is_mixed and raw_bytes > max(self.context.limits.cache_bytes, _FEW_RAW_BYTES):
            return None
        check_attained((multi_file := MultiFile(files, schema)).index)
        return multi_file.mapped()

    def verify(self, meter: Meter) -> None:
        super().verify(meter)
        with concerning(self.name):
            self._verify_unused_bytes()

    def _verify_unused_bytes(self) -> None:
        """Check the slots, older schemas and padding, whose damage reveals a bad disk."""
        # Twice, in case the first read met an appender in the middle of writing a slot.
        if not any(all(Header.decode(self.file.read(0, HEADER_SIZE)).slots) for _ in range(2)):
            raise damaged(
                "one of the two commit slots fails its checksum, though the data is whole"
            )
        reader = ManifestReader(self.file, self.context.limits)
        for trailer in reader.chain(self.trailer):
            if trailer.has_own_schema:
                reader.schema_bytes(trailer)
        gaps = [(a, b - a) for a, b in self.block_reader.file_index.padding.T.tolist() if b > a]
        for (start, _), padding in zip(gaps, self.file.read_many(gaps), strict=True):
            if padding.any():
                raise damaged(
                    f"the padding at byte {start:,} is not zero, though the data is whole"
                )

    def close(self) -> None:
        super().close()
        self.file.close()


@picklable
@dataclass(frozen=True)
class FileOpener(Opener):
    location: Location
    context: ReadContext
    commit: Trailer

    def identity(self) -> str:
        return self.commit.hex_digest

    def open(self) -> BinaryFile:
        try:
            file = self.location.file()
            file.seal(self.commit.end, self.commit.encode())
            return BinaryFile(file, self.location, self.context, self.commit)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FormatError):
            raise changed(self.location.name) from None


class _FilesSideBySide(ByteFile):
    mapped: Map | None = None

    def __init__(self, files: Sequence[BinaryFile]) -> None:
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

    def __init__(self, files: Sequence[BinaryFile], schema: Schema) -> None:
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
