"""Turning stored blocks into checked, decoded bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import count, pairwise

import numpy as np

from mds.base.threads import CPU_THREADS, PORTION_BYTES, ordered_map, run_all
from mds.core.dtypes import Bytes, Ints
from mds.core.rows import in_budgets, offsets_of
from mds.sources.base import Access
from mds.storage.io.maps import MemoryMap
from mds.storage.layout import codecs
from mds.storage.layout.checksums import checksum
from mds.storage.layout.codecs import Codec
from mds.storage.layout.index import Index
from mds.storage.read.context import BlockCache

# How much a task fetches from the network, in one round of parallel requests.
_NETWORK_BYTES = 16 << 20
_reader_numbers = count()


class BlockError(Exception):
    """A damaged block. `Stored` turns this into a `CorruptFileError` with the field and rows."""

    def __init__(self, block: int, problem: str = "fails its checksum") -> None:
        self.block, self.problem = int(block), problem


class BlockReader(ABC):
    """Reads the blocks of one file or store, by their numbers in its index."""

    def __init__(self, index: Index, cache: BlockCache, access: Access) -> None:
        self.index, self.access, self.cache = index, access, cache
        self._number = next(_reader_numbers)
        self.fits_cache = cache.could_hold(index.blocks.decoded)

    @abstractmethod
    def fetch(self, blocks: Ints) -> Sequence[Bytes]:
        """The stored bytes of these blocks, unchecked. The numbers must be in rising order."""

    @abstractmethod
    def check_unchanged(self) -> None:
        """Raise `SourceChangedError` if the set was replaced, which can look like damage."""

    @abstractmethod
    def describe(self, block: int) -> str:
        """Where a block is stored, for messages."""

    def check_rewritten(self) -> None:  # noqa: B027 (only a map needs it)
        """Raise `SourceChangedError` if another tool has written over the file in place."""

    def map(self) -> MemoryMap | None:
        return None

    def map_offsets(self, blocks: Ints) -> Ints | None:
        """Where in the map these blocks lie, if the format has a map."""
        return None

    def check(self, blocks: Ints, stored: Sequence[Bytes | memoryview]) -> None:
        self.compare_checksums(blocks, list(map(checksum, stored)))  # type: ignore[arg-type]

    def compare_checksums(self, blocks: Ints, checksums: list[int]) -> None:
        wrong = np.array(checksums, np.uint64) != self.index.blocks.checksums[blocks]
        if wrong.any():
            raise BlockError(blocks[wrong.argmax()])

    def decode(self, block: int, stored: Bytes, out: Bytes) -> None:
        if not codecs.decode(self.index.blocks.codecs.item(block), stored, out):
            raise BlockError(block, "does not decode to its size")

    def decode_small(self, blocks: Ints, stored: Sequence[memoryview]) -> Bytes:
        """Check and decode many small blocks at once. The result has them end to end."""
        self.check(blocks, stored)
        table = self.index.blocks
        sizes, used = table.decoded[blocks], table.codecs[blocks]
        joined, starts = np.frombuffer(b"".join(stored), np.uint8), offsets_of(table.stored[blocks])
        out = np.empty(sizes.sum(), np.uint8)
        if not (
            (used == Codec.ZSTD).all() and codecs.decode_frames(joined, starts[:-1], sizes, out)
        ):
            sources, targets = pairwise(starts.tolist()), pairwise(offsets_of(sizes).tolist())
            for block, (a, b), (c, d) in zip(blocks.tolist(), sources, targets, strict=True):
                self.decode(block, joined[a:b], out[c:d])
        return out

    def load(self, blocks: Ints, outs: Sequence[Bytes]) -> None:
        """Fetch, check and decode each block into its buffer in `outs`."""
        stored = self.fetch(blocks)
        self.check(blocks, stored)
        for block, data, out in zip(blocks.tolist(), stored, outs, strict=True):
            self.decode(block, data, out)

    def load_joined(self, blocks: Ints, out: Bytes) -> None:
        """Fill `out` with the blocks, end to end."""
        edges = offsets_of(self.index.blocks.decoded[blocks]).tolist()
        self.load(blocks, [out[start:stop] for start, stop in pairwise(edges)])

    def split_into_tasks(self, blocks: Ints, budget: int = PORTION_BYTES // 2) -> list[slice]:
        """Slices of `blocks`, each large enough to be worth running on a thread."""
        sizes = self.index.blocks.decoded[blocks]
        tasks = in_budgets(sizes, _NETWORK_BYTES if self.access == Access.NETWORK else budget)
        return [slice(task.start, task.stop) for task in tasks]

    def load_in_parallel(self, blocks: Ints, out: Bytes) -> None:
        """As `load_joined`, on threads."""
        is_raw = not self.index.blocks.codecs[blocks].any()
        if len(out) <= (PORTION_BYTES if is_raw else PORTION_BYTES // 4):
            self.load_joined(blocks, out)
            return
        edges = offsets_of(self.index.blocks.decoded[blocks])
        # Raw blocks need no buffer but `out`, so their tasks can be large. Then two threads rarely
        # fault on the same new page of `out`.
        share = len(out) // CPU_THREADS
        budget = min(share // 2, 32 * PORTION_BYTES) if is_raw else min(share // 5, PORTION_BYTES)
        run_all(
            lambda task: self.load_joined(blocks[task], out[edges[task.start] : edges[task.stop]]),
            self.split_into_tasks(blocks, budget),
        )

    def load_cached(self, blocks: Ints) -> list[Bytes]:
        """Decoded blocks, through the cache. The caller must not change them."""
        keys = [(self._number, block) for block in blocks.tolist()]
        found = self.cache.get_many(keys)
        positions = [position for position, data in enumerate(found) if data is None]
        if positions:
            missing = blocks[positions]
            outs = [
                np.empty(size, np.uint8) for size in self.index.blocks.decoded[missing].tolist()
            ]
            run_all(
                lambda task: self.load(missing[task], outs[task]), self.split_into_tasks(missing)
            )
            for position, out in zip(positions, outs, strict=True):
                found[position] = out
                self.cache.put(keys[position], out)
        return found  # type: ignore[return-value]

    def scan(self) -> Iterator[tuple[int, list[BlockError]]]:
        """Read every block. For each group of them, yield its size and its errors."""
        everything = np.arange(len(self.index.blocks.stored))

        def errors_in(task: slice) -> tuple[int, list[BlockError]]:
            blocks = everything[task]
            return len(blocks), self._errors(blocks)

        return ordered_map(errors_in, self.split_into_tasks(everything), CPU_THREADS)

    def _errors(self, blocks: Ints) -> list[BlockError]:
        """Find the damaged blocks by bisection."""
        try:
            self.load_joined(blocks, np.empty(self.index.blocks.decoded[blocks].sum(), np.uint8))
        except BlockError as error:
            if len(blocks) == 1:
                return [error]
            return [each for half in np.array_split(blocks, 2) for each in self._errors(half)]
        return []
