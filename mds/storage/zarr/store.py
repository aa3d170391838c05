"""A Zarr store as a source.

Chunks are read as files and checked against the manifest. zarr-python would read a lost chunk as
zeros, and cannot tell that two were swapped.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from mds.base.errors import FormatError, MdsError, concerning
from mds.base.pickling import picklable
from mds.base.progress import Meter
from mds.core.dtypes import Bytes, Ints
from mds.core.rows import ceil_divide, offsets_of
from mds.core.schema import Key
from mds.sources.base import Access, Source
from mds.storage.io.cache.cache import Span, read_through
from mds.storage.io.locations import Location
from mds.storage.io.readers import source_changed
from mds.storage.layout.checksums import checksum_of_pieces, hex_checksum
from mds.storage.layout.codecs import MAX_EXPANSION, Codec
from mds.storage.layout.errors import damaged, needs_upgrade, require
from mds.storage.layout.index import MAX_COUNT, BlockTable, Index, arrays_of, check_index
from mds.storage.layout.limits import check_limit
from mds.storage.layout.schema_json import decode_schema
from mds.storage.read.blocks import BlockError, BlockReader
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.read.stored import Stored
from mds.storage.zarr import text
from mds.storage.zarr.manifest import (
    CHUNK,
    CODECS,
    CRC_SIZE,
    ROOT,
    SPARE,
    ArrayEntry,
    Chunking,
    Root,
    array_path,
)


class FoundRoot(NamedTuple):
    folder: Location
    """The folder that holds the group."""
    path: str
    """The path in `folder` from which `data` was read."""
    data: bytes


def find_root(location: Location) -> FoundRoot | None:
    for folder in location.folders_to_try():
        (data,) = folder.read_children([ROOT])
        if data is not None:
            return FoundRoot(folder, ROOT, data)
    return None


def find_spare(folder: Location) -> FoundRoot | None:
    """The spare is in the first array's folder. Without the root, try every folder."""
    paths = [f"{name}/{SPARE}" for name in sorted(folder.entries()) if name != ROOT]
    for path, data in zip(paths, folder.read_children(paths), strict=True):
        if data is not None:
            return FoundRoot(folder, path, data)
    return None


class _OneSave:
    """One save of a store. Its chunks may be replaced, which only reading the root again shows."""

    def __init__(self, found: FoundRoot, name: str) -> None:
        self._folder, self._path, data = found
        self.root, self._name = Root.decode(data), name
        self.folder = self._folder.child(self.root.staged) if self.root.staged else self._folder

    def check_unchanged(self) -> None:
        (data,) = self._folder.read_children([self._path])
        try:
            unchanged = data is not None and Root.decode(data) == self.root
        except MdsError:
            unchanged = False
        if not unchanged:
            raise source_changed(self._name)


class ZarrStore(Stored):
    format = "zarr"

    def __init__(self, location: Location, found: FoundRoot, context: ReadContext) -> None:
        self._location, self.context = location, context
        self.name, self.access = location.name, location.access
        data = found.data
        with concerning(self.name):
            check_limit(context.limits, "manifest_bytes", len(data), "the size of the manifest")
            self._save = _OneSave(found, self.name)
            self._manifest = self._save.root.checked_manifest()
            self.schema = decode_schema(msgspec.json.encode(self._manifest.schema), context.limits)
            self.length = self._manifest.examples
            check_limit(context.limits, "examples", self.length, "the number of examples")
        self.version, self.digest = self._save.root.version, str(self._save.root.checksum)
        self._root_bytes = len(data)
        self.check_index()

    def open_blocks(self) -> ChunkReader:
        manifest, arrays = self._manifest, arrays_of(self.schema)
        if manifest.compression not in CODECS:
            raise needs_upgrade(f"the compression {manifest.compression!r}")
        require(len(manifest.arrays) >= len(arrays), "it lists too few arrays")
        entries = manifest.arrays[: len(arrays)]
        chunkings, tables, sizes = [], [np.empty(0, CHUNK)], [np.empty(0, np.int64)]
        for (array, column), entry in zip(arrays.items(), entries, strict=True):
            column = text.text_column(self.schema, array) or column
            chunkings.append(Chunking(array_path(self.schema, array), column, entry.chunk_rows))
            sizes.append(self._block_sizes(entry, chunkings[-1], array.key))
            tables.append(np.frombuffer(entry.chunks, CHUNK))
        table = np.concatenate(tables)
        index = Index(
            self.schema,
            [self.schema],
            part_layouts=np.zeros(1, np.int64),
            part_row_starts=offsets_of([self.length]),
            part_run_starts=offsets_of([len(entries)]),
            run_counts=np.array([entry.count for entry in entries], np.int64),
            run_block_starts=offsets_of([len(each) for each in tables[1:]]),
            blocks=BlockTable(
                np.ascontiguousarray(table["checksum"]),
                table["size"].astype(np.int64),
                np.concatenate(sizes),
                np.full(len(table), CODECS[manifest.compression], np.uint8),
            ),
        )
        check_index(index, self.context.limits)
        return ChunkReader(index, self.context, self._save, chunkings)

    def _block_sizes(self, entry: ArrayEntry, chunking: Chunking, key: Key) -> Ints:
        """Check an entry, and say how many of the array's bytes each chunk holds."""
        is_text, text_bytes = chunking.column.dtype.kind == "T", entry.text_bytes or []
        if is_text:
            full = text.framed_bytes(chunking.strings, max(text_bytes, default=0))
            chunks = len(text_bytes)
        else:
            full, size = chunking.chunk_bytes, entry.count * chunking.column.item_bytes
            chunks = ceil_divide(size, max(1, full))
        check_limit(self.context.limits, "block_bytes", full, f"a chunk of {key}")
        require(
            entry.path == chunking.path
            and entry.chunk_rows > 0
            and max(entry.count, self.length) < MAX_COUNT
            and len(entry.chunks) == chunks * CHUNK.itemsize,
            f"the entry for {key} does not fit the schema",
        )
        if is_text:
            sizes = np.array(text_bytes, np.int64)
            full = text.framed_bytes(chunking.strings, sizes)
        else:
            sizes = np.minimum(full, size - full * np.arange(chunks))
        stored = np.frombuffer(entry.chunks, CHUNK)["size"]
        require(stored >= full // MAX_EXPANSION + CRC_SIZE, "a chunk is too small")
        return sizes

    def check_documents(self) -> None:
        """Check each array's zarr.json. `mds` does not use it, but other Zarr readers do."""
        listed = list(zip(arrays_of(self.schema), self._manifest.arrays, strict=False))
        paths = [f"{entry.path}/{ROOT}" for _, entry in listed]
        documents = self._save.folder.read_children(paths)
        for (array, entry), path, document in zip(listed, paths, documents, strict=True):
            if document is None or hex_checksum(document) != entry.metadata_checksum:
                self._save.check_unchanged()
                problem = "is missing" if document is None else "was edited or damaged"
                raise damaged(f"{self.name}: damage in {array.key}: {path} {problem}")

    def verify(self, meter: Meter) -> None:
        self.check_documents()
        super().verify(meter)
        for entry in self._manifest.arrays[:1]:
            spare = self._save.folder.read_optional(path := f"{entry.path}/{SPARE}")
            if spare is not None and not self._save.root.matches_spare(spare):
                self._save.check_unchanged()
                problem = f"{path}, the copy of {ROOT}, is damaged, though the data is whole"
                raise damaged(f"{self.name}: {problem}")

    def opener(self) -> Opener:
        return StoreOpener(self._location, self.context, self.digest)

    def stored_bytes(self) -> int:
        return self._root_bytes + int(self.index.blocks.stored.sum())

    def chunk_bytes(self) -> list[int]:
        """The decoded size of each array's first chunk."""
        firsts = np.unique(self.index.run_block_starts)[:-1]
        return list(self.index.blocks.decoded[firsts].tolist())


def is_store(source: Source) -> bool:
    """It opens nothing."""
    is_deferred = isinstance(source, Deferred) and isinstance(source.opener(), StoreOpener)
    return is_deferred or isinstance(source, ZarrStore)


@picklable
@dataclass(frozen=True)
class StoreOpener(Opener):
    location: Location
    context: ReadContext
    digest: str

    def identity(self) -> str:
        return self.digest

    def located(self) -> Location:
        return self.location

    def open(self) -> ZarrStore:
        with suppress(FormatError):
            found = find_root(self.location)
            store = found and ZarrStore(self.location, found, self.context)
            if store and store.digest == self.digest:
                return store
        raise source_changed(self.location.name)


class ChunkReader(BlockReader):
    def __init__(
        self, index: Index, context: ReadContext, save: _OneSave, chunkings: list[Chunking]
    ) -> None:
        super().__init__(index, context.cache, save.folder.access)
        self._save, self._chunkings = save, chunkings

    def _locate(self, block: int) -> tuple[Chunking, str]:
        starts = self.index.run_block_starts
        run = int(starts.searchsorted(block, "right")) - 1
        return self._chunkings[run], self._chunkings[run].chunk_path(block - int(starts[run]))

    def fetch(self, blocks: Ints) -> Sequence[Bytes]:
        if not (cache := (folder := self._save.folder).cache):
            return self._read_chunks(blocks)
        table = self.index.blocks
        named = {f"{folder.name} {b} {table.checksums[b]}": b for b in blocks.tolist()}

        def download(spans: list[Span]) -> list[bytes]:
            missing = np.unique([named[span.identity] for span in spans])
            self.check(missing, chunks := self._read_chunks(missing))
            by_block = dict(zip(missing.tolist(), chunks, strict=True))
            return [by_block[named[name]][start:][:size].tobytes() for name, start, size in spans]

        whole = [Span(identity, 0, table.stored.item(block)) for identity, block in named.items()]
        return [np.frombuffer(chunk, np.uint8) for chunk in read_through(cache, whole, download)]

    def _read_chunks(self, blocks: Ints) -> list[Bytes]:
        numbers = blocks.tolist()
        chunks = self._save.folder.read_children([self._locate(each)[1] for each in numbers])
        for block, chunk in zip(numbers, chunks, strict=True):
            if not chunk:
                raise BlockError(block, "is missing" if chunk is None else "is empty")
        return [np.frombuffer(chunk, np.uint8) for chunk in chunks if chunk]

    def decode(self, block: int, stored: Bytes, out: Bytes) -> None:
        # Zarr pads the last chunk to full size. The CRC is skipped, as our own checksum covers it.
        chunking, _ = self._locate(block)
        strings = chunking.strings
        full = text.framed_bytes(strings, len(out)) if strings else chunking.chunk_bytes
        whole = out if len(out) == full else np.empty(full, np.uint8)
        super().decode(block, stored[:-CRC_SIZE], whole)
        if strings:
            if not text.unframe(whole, strings, out):
                raise BlockError(block, "does not hold its text")
        elif whole is not out:
            out[:] = whole[: len(out)]

    def load(self, blocks: Ints, outs: Sequence[Bytes]) -> None:
        if self.access == Access.NETWORK or self.index.blocks.codecs[blocks[0]] != Codec.RAW:
            super().load(blocks, outs)
            return
        for number, out in enumerate(outs):
            if not self._read_in_place(int(blocks[number]), out):
                super().load(blocks[number : number + 1], [out])

    def _read_in_place(self, block: int, out: Bytes) -> bool:
        """Read a full raw chunk straight into `out`. If not, the general path finds the reason."""
        chunking, path = self._locate(block)
        if chunking.strings:
            return False
        try:
            with open(os.path.join(self._save.folder.name, path), "rb", buffering=0) as file:
                if file.readinto(out.data) != chunking.chunk_bytes:
                    return False
                crc = file.read(CRC_SIZE + 1)
        except OSError:
            return False
        expected: int = self.index.blocks.checksums.item(block)
        return len(crc) == CRC_SIZE and checksum_of_pieces((out.data, crc)) == expected

    def check_unchanged(self) -> None:
        self._save.check_unchanged()

    def describe(self, block: int) -> str:
        return f"the chunk {self._locate(block)[1]}"
