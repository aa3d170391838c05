"""Writing one commit: runs of blocks, then the manifest. It never seeks."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mds.base.progress import Meter
from mds.base.threads import CPU_THREADS, ordered_map
from mds.core.dtypes import Array, Bytes
from mds.core.schema import Key, Schema
from mds.sources.base import Source
from mds.storage.binary.records import (
    ALIGNMENT,
    BLOCK,
    HEADER_SIZE,
    PAGE_SIZE,
    PART,
    RUN,
    SPARE_MAGIC,
    TRAILER_SIZE,
    Header,
    Tables,
    Trailer,
)
from mds.storage.io.sinks import AlignedWriter, Sink
from mds.storage.io.syscalls import Buffer
from mds.storage.layout import codecs
from mds.storage.layout.checksums import checksum
from mds.storage.layout.codecs import Codec, Encoding
from mds.storage.layout.limits import SPARE_FROM_BYTES
from mds.storage.layout.narrowing import narrowed
from mds.storage.layout.schema_json import encode_layout, encode_schema, version_of
from mds.storage.layout.serialize import Run, in_multiples, serialize

# Small enough that a random row costs little to check or fetch; large enough to compress well.
BLOCK_BYTES = 64 << 10
# A read of any row takes a block of each array, so many arrays get smaller blocks.
_ALL_BLOCKS_BYTES, _LEAST_BLOCK_BYTES = 40 * BLOCK_BYTES, 4 << 10
# The size of a task for a thread. Small ones spread the compression of a small set evenly. A raw
# task must be small enough that its copy is still in the CPU's cache when it is hashed.
_TASK_BYTES, _RAW_TASK_BYTES = 512 << 10, 2 << 20
# Of a compressed part, small arrays may take this share uncompressed.
_RAW_SHARE = 0.01


class EncodedBlocks(NamedTuple):
    """Blocks end to end, and their entries for the block table."""

    data: Buffer
    entries: Array
    decoded_bytes: int


class Savepoint(NamedTuple):
    """A point in an unfinished commit: the file's end, and the sizes of the tables."""

    position: int
    rows: int
    layouts: int
    table_sizes: tuple[int, ...]


class Encoder:
    """Writes the commit after `previous`, or the first one.

    Args:
        may_share_schema: Whether this commit may point to the schema of `previous` and not store
            its own. That is safe once the file has a second copy of that schema.
    """

    def __init__(
        self,
        sink: Sink,
        encoding: Encoding,
        previous: Trailer | None = None,
        *,
        may_share_schema: bool = False,
    ) -> None:
        self.encoding, self._previous = encoding, previous
        self._may_share_schema = may_share_schema
        self._start = HEADER_SIZE if previous is None else previous.end
        self._out = AlignedWriter(sink, self._start)
        self._rows = 0 if previous is None else previous.rows
        self._layouts: dict[bytes, int] = {}
        self._parts, self._runs, self._blocks = bytearray(), bytearray(), bytearray()
        self._part_start, self._spared_bytes, self._has_compressed = self._start, 0, False

    @property
    def position(self) -> int:
        return self._out.position

    def _align(self) -> None:
        self._out.write(bytes(-self.position % ALIGNMENT))

    def savepoint(self) -> Savepoint:
        """Flush, and return the current point for `roll_back`."""
        self._out.flush()
        sizes = len(self._parts), len(self._runs), len(self._blocks)
        return Savepoint(self.position, self._rows, len(self._layouts), sizes)

    def roll_back(self, savepoint: Savepoint, sink: Sink) -> None:
        """Forget all that was added after `savepoint`. `sink` must be at its position."""
        self._out, self._rows = AlignedWriter(sink, savepoint.position), savepoint.rows
        while len(self._layouts) > savepoint.layouts:
            self._layouts.popitem()
        tables = self._parts, self._runs, self._blocks
        for table, size in zip(tables, savepoint.table_sizes, strict=True):
            del table[size:]

    @contextmanager
    def part(self, layout: Schema, rows: int) -> Iterator[None]:
        """Record the runs that are added inside the `with` block as one part."""
        before = len(self._runs)
        self._part_start, self._spared_bytes, self._has_compressed = self.position, 0, False
        yield
        number = self._layouts.setdefault(encode_layout(layout), len(self._layouts))
        self._parts += struct.pack("<QII", rows, number, (len(self._runs) - before) // RUN.itemsize)
        self._rows += rows

    def add_run(
        self, count: int, min_bytes: int, pieces: Iterable[EncodedBlocks], meter: Meter
    ) -> None:
        """Write an array of `count` entries, after reserving `min_bytes` of disk space."""
        self._align()
        self._out.sink.reserve(min_bytes)
        offset, blocks = self.position, 0
        for data, entries, decoded_bytes in pieces:
            self._out.write(data)
            self._blocks += entries.tobytes()
            blocks += len(entries)
            if self.encoding.codec != Codec.RAW and not self._has_compressed:
                self._has_compressed = bool(entries["codec"].any())
            meter.advance(decoded_bytes)
        self._runs += struct.pack("<QQQ", offset, count, blocks)

    def add_column(self, source: Source, key: Key, meter: Meter) -> None:
        for run in serialize(source, key):
            encoding = self._encoding_of(run)
            size = encoding.block_bytes or usual_block_bytes(source.schema.array_count)
            min_bytes = run.size if encoding.codec == Codec.RAW else 0
            self.add_run(run.count, min_bytes, _encoded(run, encoding.codec, size), meter)

    def _encoding_of(self, run: Run) -> Encoding:
        """Labels and offsets are read for every row, so they stay raw while that costs little."""
        room = (self.position - self._part_start) * _RAW_SHARE - self._spared_bytes
        # Only its compressed blocks tell a file's codec, so it must have one.
        if not self._has_compressed or run.size > room:
            return self.encoding
        self._spared_bytes += run.size
        return self.encoding._replace(codec=Codec.RAW)

    def add_source(self, source: Source, meter: Meter) -> None:
        """Write all rows of a source as one part."""
        if source.length:
            source = narrowed(source)
            with self.part(source.schema, source.length):
                for key in source.schema.columns:
                    self.add_column(source, key, meter)

    def finish(self, schema: Schema, *, has_itemless_parts: bool = False) -> Trailer:
        """Write the manifest, after a spare if the commit is large enough."""
        return self.finish_with(encode_schema(schema, has_itemless_parts))

    def finish_with(self, schema_json: bytes) -> Trailer:
        layouts = b"[" + b",".join(self._layouts) + b"]"
        tables = Tables(layouts, bytes(self._parts), bytes(self._runs), bytes(self._blocks))
        body, trailer = self._manifest(tables, schema_json)
        if tables.parts and self._needs_spare(trailer):
            body, trailer = self._manifest(self._write_spare(tables, schema_json), schema_json)
        self._out.write(body + trailer.encode())
        self._out.flush()
        return trailer

    def _needs_spare(self, trailer: Trailer) -> bool:
        """Later commits must be twice as large, so that a file of many spends little on spares."""
        if self._previous and self._previous.rows:
            return trailer.end - trailer.start >= 2 * SPARE_FROM_BYTES
        return trailer.end >= SPARE_FROM_BYTES

    def _write_spare(self, tables: Tables, schema_json: bytes) -> Tables:
        """Add a run that holds the manifest as it would be if the commit ended here."""
        self._align()
        offset = self.position
        body, trailer = self._manifest(tables.with_extension(offset, 0, b""), schema_json)
        spare = np.frombuffer(body + trailer.encode(SPARE_MAGIC) + bytes(PAGE_SIZE), np.uint8)
        self._out.write(spare.data)
        entries = _encode(Codec.RAW, spare, BLOCK_BYTES).entries
        return tables.with_extension(offset, len(spare), entries.tobytes())

    def _manifest(self, tables: Tables, schema_json: bytes) -> tuple[bytes, Trailer]:
        """The manifest to write at `position`: the tables with any schema, and the trailer."""
        body, previous = tables.encode(), self._previous
        tables_checksum, identity = checksum(body), (len(schema_json), checksum(schema_json))
        if previous and self._may_share_schema and previous.schema_identity == identity:
            schema_offset = previous.schema_offset
        else:
            schema_offset = self.position + len(body)
            body += schema_json
        return body, Trailer(
            self._start,
            self.position + len(body) + TRAILER_SIZE,
            0 if previous is None else previous.digest,
            self._rows,
            schema_offset,
            *identity,
            len(tables.layouts),
            len(tables.parts) // PART.itemsize,
            len(tables.runs) // RUN.itemsize,
            len(tables.blocks) // BLOCK.itemsize,
            tables_checksum,
        )


def begin_file(sink: Sink, encoding: Encoding, schema: Schema) -> Encoder:
    sink.write(Header.new(version_of(schema)).encode())
    return Encoder(sink, encoding)


def usual_block_bytes(arrays: int) -> int:
    return min(BLOCK_BYTES, max(_LEAST_BLOCK_BYTES, _ALL_BLOCKS_BYTES // max(1, arrays)))


def _encoded(run: Run, codec: Codec, target_bytes: int) -> Iterator[EncodedBlocks]:
    item_bytes = max(1, run.column.item_bytes)
    block_bytes = max(1, target_bytes // item_bytes) * item_bytes
    task_bytes = _RAW_TASK_BYTES if codec == Codec.RAW else _TASK_BYTES
    step = block_bytes * max(1, task_bytes // block_bytes)
    tasks = (
        data[start : start + step]
        for data in in_multiples(run.data, block_bytes)
        for start in range(0, len(data), step)
    )
    threads = 0 if run.size < _TASK_BYTES else 1 if codec == Codec.RAW else CPU_THREADS
    return ordered_map(
        lambda data: _encode(codec, run.stable_copy(data), block_bytes), tasks, threads
    )


def _encode(codec: Codec, data: Bytes, block_bytes: int) -> EncodedBlocks:
    entries, pieces = np.empty(-(-len(data) // block_bytes), BLOCK), []
    for number, start in enumerate(range(0, len(data), block_bytes)):
        block = data[start : start + block_bytes]
        used, stored = codec, codecs.encode(codec, block)
        if len(stored) >= len(block):
            used, stored = Codec.RAW, block.data
        entries[number] = checksum(stored), len(stored), len(block), used
        if codec != Codec.RAW:
            pieces.append(stored)
    return EncodedBlocks(data.data if codec == Codec.RAW else b"".join(pieces), entries, len(data))
