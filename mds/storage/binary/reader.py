"""An `.mds` file as a source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from mds.core.dtypes import Bytes, Ints
from mds.core.errors import CorruptFileError, FormatError, concerning
from mds.core.progress import Meter
from mds.core.rows import offsets_of
from mds.core.source import Access
from mds.storage.binary.manifest import Manifest, ManifestReader, build_manifest
from mds.storage.binary.records import ALIGNMENT, HEADER_SIZE, Header, Trailer, damaged
from mds.storage.blocks import BlockStore, checksum
from mds.storage.cache import Session
from mds.storage.codecs import Codec, decode_frames
from mds.storage.files import ByteFile, LocalFile, Map, StreamFile, changed
from mds.storage.index import check_attained, require
from mds.storage.places import Place
from mds.storage.stored import Stored

# Longer requests would leave other connections idle.
_REQUEST_BYTES = 4 << 20
# What is read at once is still in the cache when it is hashed.
_READ_BYTES = 2 << 20


class FileBlocks(BlockStore):
    def __init__(self, file: ByteFile, manifest: Manifest, session: Session) -> None:
        super().__init__(manifest.index, session, file.access)
        self._file, self.manifest = file, manifest
        self._offsets = manifest.block_offsets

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
        data, places, found = out.data, edges.tolist(), list[int]()
        for first, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(blocks)]):
            self._file.read_into(starts.item(first), data[places[first] : places[stop]])
            found += [checksum(data[a:b]) for a, b in pairwise(places[first : stop + 1])]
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
        self, file: ByteFile, place: Place | None, session: Session, commit: Trailer | None = None
    ) -> None:
        """Open the newest commit, or the given one, whatever has been appended since."""
        self.trailer: Trailer
        self._file, self._place, self.session = file, place, session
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
        self.version, self.length = header.version, self.trailer.rows
        self.digest = f"{self.trailer.digest:016x}"
        # A remote index waits for the first read, to keep opening cheap.
        if self.access != Access.NETWORK:
            is_raw = not self.index.blocks.codecs.any()
            self.access = Access.MAP if is_raw and isinstance(file, LocalFile) else Access.DISK

    def open_store(self) -> FileBlocks:
        limits = self.session.limits
        # Another thread may be here too, and a reader's window serves only one.
        reader = vars(self).pop("_manifest_reader", None) or ManifestReader(self._file, limits)
        try:
            commits = reader.commits(self.trailer)
        except CorruptFileError:
            self._file.check_unchanged()
            raise
        manifest = build_manifest(commits, self.schema, limits)
        require(
            np.cumsum(manifest.commit_rows) == [commit.trailer.rows for commit in commits],
            "parts do not add up to the rows of their commit",
        )
        check_attained(manifest.index)
        return FileBlocks(self._file, manifest, self.session)

    @property
    def store(self) -> FileBlocks:
        assert isinstance(self.arrays.store, FileBlocks)
        return self.arrays.store

    def opener(self) -> Callable[[], Stored]:
        if self._place is None or isinstance(self._file, StreamFile):
            raise TypeError(
                f"a set that reads the stream {self.name} cannot be pickled; open a path"
            )
        return partial(_reopen, self._place, self.session, self.trailer)

    def stored_bytes(self) -> int:
        return self.trailer.end

    def verify(self, meter: Meter) -> None:
        super().verify(meter)
        with concerning(self.name):
            self._verify_unused_bytes()

    def _verify_unused_bytes(self) -> None:
        """Damage here changes no result, but tells of a disk that is not to be trusted."""
        # Twice, in case the first read met an appender in the middle of writing a slot.
        if not any(all(Header.decode(self._file.read(0, HEADER_SIZE)).slots) for _ in range(2)):
            raise damaged(
                "one of the two commit slots fails its checksum, though the data is whole"
            )
        reader = ManifestReader(self._file, self.session.limits)
        for trailer in reader.chain(self.trailer):
            if trailer.schema_offset >= trailer.start:
                reader.schema_bytes(trailer)
        gaps = [(a, b - a) for a, b in self.store.manifest.padding.T.tolist() if b > a]
        for (start, _), padding in zip(gaps, self._file.read_many(gaps), strict=True):
            if padding.any():
                raise damaged(
                    f"the padding at byte {start:,} is not zero, though the data is whole"
                )

    def close(self) -> None:
        super().close()
        self._file.close()


def _reopen(place: Place, session: Session, commit: Trailer) -> BinaryFile:
    try:
        file = place.file()
        file.seal(commit.end, commit.encode())
        return BinaryFile(file, place, session, commit)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, FormatError):
        raise changed(place.name) from None
