"""Reading the blocks of an `.mds` file."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mds.core.dtypes import Bytes, Ints
from mds.core.rows import offsets_of
from mds.sources.base import Access
from mds.storage.binary.file_index import FileIndex
from mds.storage.binary.records import ALIGNMENT
from mds.storage.io.maps import MemoryMap
from mds.storage.io.readers import ByteFile
from mds.storage.layout.checksums import checksum
from mds.storage.layout.codecs import Codec, decode_frames
from mds.storage.read.blocks import BlockError, BlockReader
from mds.storage.read.context import ReadContext

# The most that one request fetches. Larger ones would leave the other connections idle.
_REQUEST_BYTES = 4 << 20
# The most that one read takes, so that it is still in the CPU's cache when it is hashed.
_READ_BYTES = 2 << 20


class FileBlockReader(BlockReader):
    def __init__(self, file: ByteFile, file_index: FileIndex, context: ReadContext) -> None:
        super().__init__(file_index.index, context.cache, file.access)
        self._file, self.file_index = file, file_index
        self._offsets, self._overwrites = file_index.block_offsets, 0

    def fetch(self, blocks: Ints) -> Sequence[Bytes]:
        """Adjacent blocks are fetched together."""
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

    def compare_checksums(self, blocks: Ints, checksums: list[int]) -> None:
        try:
            super().compare_checksums(blocks, checksums)
        except BlockError:
            sizes = self.index.blocks.stored[blocks].tolist()
            self._file.forget(list(zip(self._offsets[blocks].tolist(), sizes, strict=True)))
            raise

    def load_joined(self, blocks: Ints, out: Bytes) -> None:
        table = self.index.blocks
        used = set() if self.access == Access.NETWORK else set(table.codecs[blocks].tolist())
        if used == {Codec.RAW}:
            self.read_stored(blocks, out)
            return
        if used == {Codec.ZSTD}:
            edges = offsets_of(table.stored[blocks])
            self.read_stored(blocks, stored := np.empty(edges[-1], np.uint8))
            if decode_frames(stored, edges[:-1], table.decoded[blocks], out):
                return
        super().load_joined(blocks, out)

    def read_stored(self, blocks: Ints, out: Bytes) -> None:
        """Read blocks straight into `out` and check them, without decoding."""
        starts, sizes = self._offsets[blocks], self.index.blocks.stored[blocks]
        edges = offsets_of(sizes)
        cuts = (np.diff(starts - edges[:-1]) != 0) | (np.diff(edges[:-1] // _READ_BYTES) != 0)
        data, positions, found = out.data, edges.tolist(), list[int]()
        for first, stop in pairwise([0, *(np.flatnonzero(cuts) + 1).tolist(), len(blocks)]):
            self._file.read_into(starts.item(first), data[positions[first] : positions[stop]])
            found += [checksum(data[a:b]) for a, b in pairwise(positions[first : stop + 1])]
        self.compare_checksums(blocks, found)

    def map(self) -> MemoryMap | None:
        return self._file.map()

    def map_offsets(self, blocks: Ints) -> Ints | None:
        return self._offsets[blocks]

    def check_unchanged(self) -> None:
        self._file.check_unchanged()

    def check_rewritten(self) -> None:
        count = self._file.count_overwrites()
        if count != self._overwrites and (mapped := self.map()):
            mapped.attached.clear()  # Each block is checked again at its next read.
        self._overwrites = count

    def describe(self, block: int) -> str:
        return f"the block at byte {self._offsets[block]:,}"
