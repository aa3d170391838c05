"""An `.mds` file as a source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mds.core.dtypes import Bytes, Ints
from mds.core.errors import CorruptFileError, FormatError, concerning
from mds.core.pickling import picklable
from mds.core.progress import Meter
from mds.core.rows import offsets_of
from mds.core.sources.base import Access
from mds.storage.binary.manifest import FileIndex, ManifestReader, build_index
from mds.storage.binary.records import ALIGNMENT, HEADER_SIZE, Header, Trailer
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile, Map, changed
from mds.storage.layout.codecs import Codec, decode_frames
from mds.storage.layout.index import check_attained, require
from mds.storage.layout.schema_json import damaged, version_of
from mds.storage.read.blocks import BlockReader, checksum
from mds.storage.read.deferred import Opener
from mds.storage.read.session import Session
from mds.storage.read.stored import Stored

# Longer requests would leave other connections idle.
_REQUEST_BYTES = 4 << 20
# What is read at once is still in the cache when it is hashed.
_READ_BYTES = 2 << 20


class FileBlockReader(BlockReader):
    def __init__(self, file: ByteFile, file_index: FileIndex, session: Session) -> None:
        super().__init__(file_index.index, session, file.access)
        self._file, self.file_index = file, file_index
        self._offsets = file_index.block_offsets

    def fetch(self, blocks: Ints) -> Sequence[Bytes]:
        starts = self._offsets[blocks]
        stops = starts + self.index.blocks.stored[blocks]
        apart = starts[1:] - stops[:-1] >= ALIGNMENT
        if self.access == Access.NETWORK:
            apart |= np.diff((starts - starts[0]) // _REQUEST_BYTES) > 0
        groups = list(pairwise([0, *(np.flatnonzero(apart) + 1).tolist(), len(blocks)]))
        low, high = starts.tolist(), stops.tolist()
        pieces = self._file.read_many([(low[a], high[b - 1] - low[a]) for a, b in groups])
        return [
            piece[low[block] - low[a] : high[block] - low[a]]
            for (a, b), piece in zip(groups, pieces, strict=True)
            for block in range(a, b)
        ]

    def load_joined(self, blocks: Ints, out: Bytes) -> None:
        table = self.index.blocks
        used = set() if self.access == Access.NETWORK else set(table.codecs[blocks].tolist())
        if used == {Codec.RAW}:
            self.read_stored(blocks, out)
            return
        if used == {Codec.ZSTD}:
            edges = offsets_of(table.stored[blocks])
            self.read_stored(blocks, stored := np.empty(edges[-1], np.uint8))
            if decode_frames(stored, edges[:-1].tolist(), table.decoded[blocks].tolist(), out):
                return
        super().load_joined(blocks, out)

    def read_stored(self, blocks: Ints, out: Bytes) -> None:
        """Read blocks, undecoded, straight into `out`, and check them while they are in cache."""
        starts, sizes = self._offsets[blocks], self.index.blocks.stored[blocks]
        edges = offsets_of(sizes)
        cuts = (np.diff(starts - edges[:-1]) != 0) | (np.diff(edges[:-1] // _READ_BYTES) != 0)
        data, positions, found = out.data, edges.tolist(), list[int]()
        for first, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(blocks)]):
            self._file.read_into(starts.item(first), data[positions[first] : positions[stop]])
            found += [checksum(data[a:b]) for a, b in pairwise(positions[first : stop + 1])]
        self.compare(blocks, found)

    def map(self) -> Map | None:
        return self._file.map()

    def map_offsets(self, blocks: Ints) -> Ints | None:
        return None if self.index.blocks.codecs[blocks].any() else self._offsets[blocks]

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def describe(self, block: int) -> str:
        return f"the block at byte {self._offsets[block]:,}"


class BinaryFile(Stored):
    format = "mds"

    def __init__(
        self,
        file: ByteFile,
        location: Location,
        session: Session,
        commit: Trailer | None = None,
    ) -> None:
        """Open the newest commit, or the given one, whatever has been appended since."""
        self.trailer: Trailer
        self._file, self._location, self.session = file, location, session
        self.name, self.access = file.name, file.access
        self._manifest_reader = ManifestReader(file, session.limits)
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
        self.digest = f"{self.trailer.digest:016x}"
        # A remote index waits for the first read, to keep opening cheap.
        if self.access != Access.NETWORK and self.index.blocks.codecs.any():
            self.access = Access.DISK

    def open_blocks(self) -> FileBlockReader:
        limits = self.session.limits
        # The first caller takes the reader that has the file's end in memory. Threads cannot
        # share it, so any other makes its own.
        reader = vars(self).pop("_manifest_reader", None) or ManifestReader(self._file, limits)
        try:
            commits = reader.commits(self.trailer)
        except CorruptFileError:
            self._file.check_unchanged()
            raise
        file_index = build_index(commits, self.schema, limits)
        require(
            np.cumsum(file_index.commit_rows) == [commit.trailer.rows for commit in commits],
            "parts do not add up to the rows of their commit",
        )
        check_attained(file_index.index)
        return FileBlockReader(self._file, file_index, self.session)

    @property
    def block_reader(self) -> FileBlockReader:
        assert isinstance(self.arrays.block_reader, FileBlockReader)
        return self.arrays.block_reader

    def opener(self) -> Opener:
        if self._location.is_stream():
            raise TypeError(
                f"a set that reads the stream {self.name} cannot be pickled; open a path"
            )
        return FileOpener(self._location, self.session, self.trailer)

    def stored_bytes(self) -> int:
        return self.trailer.end

    def verify(self, meter: Meter) -> None:
        super().verify(meter)
        with concerning(self.name):
            self._verify_unused_bytes()

    def _verify_unused_bytes(self) -> None:
        """Check the slots, older schemas and padding, whose damage reveals a bad disk."""
        # Twice, in case the first read met an appender in the middle of writing a slot.
        if not any(all(Header.decode(self._file.read(0, HEADER_SIZE)).slots) for _ in range(2)):
            raise damaged(
                "one of the two commit slots fails its checksum, though the data is whole"
            )
        reader = ManifestReader(self._file, self.session.limits)
        for trailer in reader.chain(self.trailer):
            if trailer.schema_offset >= trailer.start:
                reader.schema_bytes(trailer)
        gaps = [(a, b - a) for a, b in self.block_reader.file_index.padding.T.tolist() if b > a]
        for (start, _), padding in zip(gaps, self._file.read_many(gaps), strict=True):
            if padding.any():
                raise damaged(
                    f"the padding at byte {start:,} is not zero, though the data is whole"
                )

    def close(self) -> None:
        super().close()
        self._file.close()


@picklable
@dataclass(frozen=True)
class FileOpener(Opener):
    location: Location
    session: Session
    commit: Trailer

    def open(self) -> BinaryFile:
        try:
            file = self.location.file()
            file.seal(self.commit.end, self.commit.encode())
            return BinaryFile(file, self.location, self.session, self.commit)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FormatError):
            raise changed(self.location.name) from None
