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
from mds.storage.io.maps import MemoryMap
from mds.storage.io.readers import ByteFile, source_changed
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import damaged
from mds.storage.layout.index import check_schema_is_stored
from mds.storage.layout.schema_json import version_of
from mds.storage.read.blocks import BlockError
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Opener
from mds.storage.read.stored import Stored

# Raw files up to this size may always be combined with compressed ones. A compressed set can have a
# small file in which no block shrank.
_SMALL_RAW_BYTES = 1 << 20


class BinaryFile(Stored):
    """One `.mds` file, as of one commit."""

    format = "mds"

    def __init__(
        self,
        file: ByteFile,
        location: Location,
        context: ReadContext,
        commit: Trailer | None = None,
    ) -> None:
        """Open the file at its newest commit, or at `commit` even if more were appended since."""
        self.trailer: Trailer
        self.file, self._location, self.context = file, location, context
        self.name, self.access = file.name, file.access
        self._manifest_reader = ManifestReader(file, context.limits)
        with concerning(self.name):
            header, self.trailer = self._manifest_reader.newest()
        if commit is not None:
            self.trailer = commit
        file.expect_tail(self.trailer.end, self.trailer.encode())
        if commit is not None:
            file.check_unchanged()
        with concerning(self.name):
            self.schema = self._manifest_reader.schema(self.trailer)
        self.version, self.length = max(header.version, version_of(self.schema)), self.trailer.rows
        self.digest = self.trailer.hex_digest
        # A remote manifest is not read until the first row is, to keep opening cheap.
        if self.access != Access.NETWORK and self.manifest.codecs - {Codec.RAW}:
            self.access = Access.DISK

    @cached
    def manifest(self) -> Manifest:
        # Reuse the reader from `__init__`, which has the file's end in memory. Threads cannot share
        # it, so only the first caller gets it.
        reader = vars(self).pop("_manifest_reader", None)
        try:
            with concerning(self.name):
                reader = reader or ManifestReader(self.file, self.context.limits)
                return Manifest(self.schema, reader.commits(self.trailer))
        except CorruptFileError:
            self.file.forget([(0, self.trailer.end)])
            self.file.check_unchanged()
            raise

    def open_blocks(self) -> FileBlockReader:
        file_index = checked_index([self.manifest], self.schema, self.context.limits)
        check_schema_is_stored(file_index.index)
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

    def combined(self, sources: Sequence[Source], schema: Schema, mapped: bool) -> Source | None:
        """A `MultiFile` of these sources, or None if that is impossible or slower."""
        files = [each for source in sources if isinstance(each := source.opened(), BinaryFile)]
        if len(files) < len(sources):
            return None
        # If any file is compressed, a `MultiFile` reads the raw files through the cache too.
        raw_bytes = sum(each.stored_bytes() for each in files if each.access == Access.MAP)
        is_mixed = any(each.access != Access.MAP for each in files)
        if is_mixed and raw_bytes > max(self.context.limits.cache_bytes, _SMALL_RAW_BYTES):
            return None
        check_schema_is_stored((multi_file := MultiFile(files, schema)).index)
        return multi_file.mapped() if mapped else multi_file

    def verify(self, meter: Meter) -> None:
        super().verify(meter)
        with concerning(self.name):
            self._verify_other_bytes()

    def _verify_other_bytes(self) -> None:
        """Check the slots, older schemas and padding. Damage there reveals a failing disk."""
        # Try twice, in case an appender was writing a slot during the first read.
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

    def located(self) -> Location:
        return self.location

    def open(self) -> BinaryFile:
        try:
            file = self.location.file()
            file.expect_tail(self.commit.end, self.commit.encode())
            return BinaryFile(file, self.location, self.context, self.commit)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FormatError):
            raise source_changed(self.location.name) from None


class _JoinedFiles(ByteFile):
    """Several files as one, each at the offset that it has in their common map."""

    mapped: MemoryMap | None = None

    def __init__(self, files: Sequence[BinaryFile]) -> None:
        self.files = [each.file for each in files]
        self.starts = maps.offsets_in_one_map([each.stored_bytes() for each in files])
        self.name, self.access = files[0].name, max(each.access for each in self.files)

    def size(self) -> int:
        return self.starts[-1]

    def read_some(self, offset: int, out: memoryview) -> int:
        if self.mapped:
            out[:] = self.mapped.buffer.data[offset : offset + len(out)]
            return len(out)
        file, own_offset = self._file_at(offset)
        file.read_into(own_offset, out)
        return len(out)

    def forget(self, spans: Sequence[tuple[int, int]]) -> None:
        for offset, size in spans:
            file, own_offset = self._file_at(offset)
            file.forget([(own_offset, size)])

    def _file_at(self, offset: int) -> tuple[ByteFile, int]:
        """No read spans two files, because a manifest and a header lie between their blocks."""
        number = bisect_right(self.starts, offset) - 1
        return self.files[number], offset - self.starts[number]

    def map(self) -> MemoryMap | None:
        return self.mapped

    def count_overwrites(self) -> int:
        return sum(each.count_overwrites() for each in self.files)


class MultiFile(Stored):
    """Several `.mds` files under one index, so that a read costs what it would in one file.

    The parts of all files lie end to end. Every file must fit `schema`.
    """

    def __init__(self, files: Sequence[BinaryFile], schema: Schema) -> None:
        self._files, self._bytes = files, _JoinedFiles(files)
        self.name, self.context, self.schema = files[0].name, files[0].context, schema
        self.length = sum(each.length for each in files)
        self.access = max(each.access for each in files)
        # Files from different `open` calls may have different limits, of which an index checks only
        # `block_bytes`. Use the largest, and check each file with a smaller one on its own.
        limits = max((each.context.limits for each in files), key=lambda own: own.block_bytes)
        for each in files:
            if each.context.limits.block_bytes < limits.block_bytes:
                each.check_index()
        try:
            found = checked_index([each.manifest for each in files], schema, limits)
        except MdsError:
            for each in files:
                each.check_index()  # Find the bad file, so that the error names it.
            raise
        index = found.index
        self.file_parts = found.file_parts
        self._first_blocks = index.run_block_starts[index.part_run_starts[found.file_parts]]
        shifts = np.repeat(self._bytes.starts[:-1], np.diff(self._first_blocks))
        found = replace(found, block_offsets=found.block_offsets + shifts)
        self.block_reader = FileBlockReader(self._bytes, found, self.context)

    def mapped(self) -> MultiFile | None:
        """This source with all its files in one map, or None if the system refuses."""
        own = self._bytes
        own.mapped = maps.map_together(own.starts, [each.map_at for each in own.files])
        return self if own.mapped else None

    def open_blocks(self) -> FileBlockReader:
        return self.block_reader

    def opener(self) -> NoReturn:
        raise TypeError("a MultiFile cannot be pickled; pickle its files")

    def stored_bytes(self) -> int:
        return sum(each.stored_bytes() for each in self._files)

    def fail(self, error: Exception) -> NoReturn:
        """Let the file that holds a damaged block report it, with its own name and rows."""
        if isinstance(error, BlockError):
            number = int(self._first_blocks.searchsorted(error.block, "right")) - 1
            own = BlockError(error.block - self._first_blocks[number], error.problem)
            self._files[number].fail(own)
        super().fail(error)
