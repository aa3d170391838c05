"""Reading the header and the chain of commits, each checked against its checksum."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from mds.base.errors import CorruptFileError
from mds.base.magic import HEAD_BYTES
from mds.core.schema import Schema
from mds.sources.base import Access
from mds.storage.binary.records import (
    BLOCK,
    END_MAGIC,
    HEADER_SIZE,
    PAGE_SIZE,
    TRAILER_SIZE,
    UNPINNED,
    Header,
    Tables,
    Trailer,
)
from mds.storage.io.readers import ByteFile
from mds.storage.layout.checksums import checksum
from mds.storage.layout.errors import damaged, malformed, require
from mds.storage.layout.index import MAX_COUNT
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.layout.schema_json import decode_schema

# It holds the manifest of a 100 MB file. Every rank fetches it, for each file that it reads from.
_TAIL_BYTES = 32 << 10


class Commit(NamedTuple):
    trailer: Trailer
    tables: Tables


class Manifest(NamedTuple):
    schema: Schema
    commits: Sequence[Commit]

    @property
    def codecs(self) -> set[int]:
        """The codecs in use. The last byte of each block entry gives them without an index."""
        step = BLOCK.itemsize
        return set(b"".join(commit.tables.blocks[step - 1 :: step] for commit in self.commits))


class ManifestReader:
    """Reads a file's manifests from its end backwards.

    Each read also fetches the bytes before it, up to `look_behind` in all, since they are needed
    next.
    """

    def __init__(self, file: ByteFile, limits: Limits, look_behind: int | None = None) -> None:
        self._file, self._limits = file, limits
        usual = 256 << 10 if file.access == Access.NETWORK else 4096
        usual = TRAILER_SIZE if file.is_cached else usual  # The cache will have the rest.
        self._look_behind = usual if look_behind is None else look_behind
        self._window, self._window_start = b"", 0

    def _read(self, start: int, stop: int) -> bytes:
        if not self._window_start <= start <= stop <= self._window_start + len(self._window):
            self._window_start = max(0, min(start, stop - self._look_behind))
            self._window = self._file.read(self._window_start, stop - self._window_start)
            if self._window_start + len(self._window) < stop:
                raise self._file.cut_short(stop)
        return self._window[start - self._window_start : stop - self._window_start]

    def newest(self) -> tuple[Header, Trailer]:
        """The header, and the trailer of the last commit."""
        file = self._file
        # Take the size before the header. An appender pins the slots before the file grows, so if
        # they are unpinned, that size is still the end of the last commit.
        size = None if file.access == Access.NETWORK else file.size()
        header = Header.decode(file.read(0, max(HEADER_SIZE, HEAD_BYTES)), file.name)
        slot = header.newest
        if slot.end >= MAX_COUNT:
            raise malformed("the header", f"a slot ends the file at byte {slot.end}")
        if slot != UNPINNED:
            if size is not None and file.size() < slot.end:
                raise file.cut_short(slot.end)
            trailer = self.trailer(slot.end)
            require(trailer.rows == slot.rows, "the header and the trailer count different rows")
        elif size is None:
            self._window = file.tail(min(self._look_behind, _TAIL_BYTES))
            end = Trailer.decode(self._window[-TRAILER_SIZE:]).end
            self._window_start = end - len(self._window)
            require(0 <= self._window_start < MAX_COUNT, "a trailer is not where it says it is")
            trailer = self.trailer(end)
        else:
            trailer = self.trailer(size)
        return header, trailer

    def trailer(self, end: int, magic: bytes = END_MAGIC) -> Trailer:
        """The checked trailer that ends at this offset."""
        trailer = Trailer.decode(self._read(max(0, end - TRAILER_SIZE), end), magic)
        if trailer.end != end:
            raise damaged(
                f"the trailer for byte {trailer.end:,} is at {end:,}, so bytes were moved"
            )
        check_limit(self._limits, "examples", trailer.rows, "the number of examples")
        schema_end = trailer.schema_offset + trailer.schema_size
        in_order = (
            HEADER_SIZE <= trailer.start <= trailer.tables_start
            and trailer.schema_offset >= HEADER_SIZE
            and (
                schema_end == end - TRAILER_SIZE
                if trailer.has_own_schema
                else schema_end < trailer.start
            )
            and trailer.rows < MAX_COUNT
        )
        if not in_order:
            raise malformed("a trailer", "its offsets and sizes do not lie inside its commit")
        return trailer

    def schema_bytes(self, trailer: Trailer) -> bytes:
        check_limit(self._limits, "manifest_bytes", trailer.schema_size, "the size of the schema")
        data = self._read(trailer.schema_offset, trailer.schema_offset + trailer.schema_size)
        if checksum(data) != trailer.schema_checksum:
            self._file.forget([(trailer.schema_offset, trailer.schema_size)])
            self._file.check_unchanged()
            raise damaged("the schema fails its checksum")
        return data

    def schema(self, trailer: Trailer) -> Schema:
        return decode_schema(self.schema_bytes(trailer), self._limits)

    def chain(self, trailer: Trailer) -> Iterator[Trailer]:
        """Trailers from this one back to the first. Each step goes backwards, so it cannot loop."""
        while True:
            yield trailer
            if trailer.start == HEADER_SIZE:
                return
            expected, trailer = trailer.previous_digest, self.trailer(trailer.start)
            if trailer.digest != expected:
                raise damaged("a commit is not the one that the next was appended to")

    def has_second_schema_copy(self, trailer: Trailer) -> bool:
        """Whether this commit's schema has an earlier copy, at least a page away."""
        schema_and_trailer = trailer.schema_size + TRAILER_SIZE
        with suppress(CorruptFileError):
            for earlier in self.chain(self.trailer(trailer.schema_offset + schema_and_trailer)):
                if earlier.schema_identity != trailer.schema_identity:
                    break
                if earlier.schema_offset + schema_and_trailer + PAGE_SIZE <= trailer.schema_offset:
                    return True
        return False

    def commit(self, trailer: Trailer) -> Commit:
        start, stop = trailer.tables_start, trailer.tables_end
        check_limit(self._limits, "manifest_bytes", stop - start, "the size of the manifest")
        return Commit(trailer, Tables.decode(self._read(start, stop), trailer))

    def commits(self, newest: Trailer) -> list[Commit]:
        """The whole chain, oldest first."""
        commits, size = [], newest.schema_size
        for trailer in self.chain(newest):
            size += sum(trailer.table_sizes) + TRAILER_SIZE
            check_limit(self._limits, "manifest_bytes", size, "the size of the manifest")
            commits.append(self.commit(trailer))
        return commits[::-1]


def codecs_in(file: ByteFile) -> set[int]:
    """The codecs of a file's blocks. This fetches its manifests and none of its rows."""
    reader = ManifestReader(file, Limits(), look_behind=TRAILER_SIZE)
    return Manifest(Schema(), reader.commits(reader.newest()[1])).codecs
