"""Writing one commit: runs of blocks, then the manifest. It never seeks."""

from __future__ import annotations

import struct
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Array, Bytes
from mds.core.progress import Meter
from mds.core.schema import Key, Schema
from mds.core.source import Source
from mds.core.threads import CHUNK_BYTES, CPU_THREADS, ordered_map
from mds.storage import codecs
from mds.storage.binary.records import (
    ALIGNMENT,
    BLOCK,
    HEADER_SIZE,
    PART,
    RUN,
    TRAILER_SIZE,
    Trailer,
)
from mds.storage.blocks import checksum
from mds.storage.codecs import Codec
from mds.storage.documents import encode_layout, encode_schema
from mds.storage.runs import Run, in_multiples, runs_of
from mds.storage.sinks import Sink
from mds.storage.system import Buffer

# Small enough that a random row costs little to check or fetch; large enough to compress well.
BLOCK_BYTES = 64 << 10
# Writes end at multiples of this. Linux then caches the file in huge pages, which map far faster.
_PAGE_BYTES = 2 << 20
_TASK_BYTES = 512 << 10


class Encoded(NamedTuple):
    """Blocks end to end, and their entries for the block table."""

    data: Buffer
    entries: Array
    decoded_bytes: int


class Encoder:
    def __init__(self, sink: Sink, codec: Codec, previous: Trailer | None = None) -> None:
        self.codec, self._sink, self._previous = codec, sink, previous
        self._start = HEADER_SIZE if previous is None else previous.end
        self.position = self._start
        self._rows = 0 if previous is None else previous.rows
        self._layouts: dict[bytes, int] = {}
        self._parts, self._runs, self._blocks = bytearray(), bytearray(), bytearray()
        self._page, self._held = np.empty(_PAGE_BYTES, np.uint8).data, 0

    def _write(self, data: Buffer) -> None:
        view = memoryview(data)
        while view:
            room = -self.position % _PAGE_BYTES or _PAGE_BYTES
            if self._held or len(view) < room:
                size = min(room, len(view))
                self._page[self._held : self._held + size] = view[:size]
                self._held += size
                if size == room:
                    self._flush()
            else:
                size = len(view) - (len(view) - room) % _PAGE_BYTES
                self._sink.write(view[:size])
            self.position, view = self.position + size, view[size:]

    def _flush(self) -> None:
        held, self._held = self._held, 0
        if held:
            self._sink.write(self._page[:held])

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """On an error, forget what the block added. The caller rewinds the sink to `position`."""
        position, rows, layouts = self.position, self._rows, len(self._layouts)
        sizes = len(self._parts), len(self._runs), len(self._blocks)
        try:
            yield
            self._flush()
        except BaseException:
            self.position, self._rows, self._held = position, rows, 0
            self._layouts = dict(list(self._layouts.items())[:layouts])
            for table, size in zip((self._parts, self._runs, self._blocks), sizes, strict=True):
                del table[size:]
            raise

    @contextmanager
    def part(self, layout: Schema, rows: int) -> Iterator[None]:
        """Make a part of the runs that the block adds."""
        before = len(self._runs)
        yield
        number = self._layouts.setdefault(encode_layout(layout), len(self._layouts))
        self._parts += struct.pack("<QII", rows, number, (len(self._runs) - before) // RUN.itemsize)
        self._rows += rows

    def add_run(
        self, count: int, least_bytes: int, pieces: Iterable[Encoded], meter: Meter
    ) -> None:
        self._write(bytes(-self.position % ALIGNMENT))
        self._sink.reserve(least_bytes)
        offset, blocks = self.position, 0
        for data, entries, decoded_bytes in pieces:
            self._write(data)
            self._blocks += entries.tobytes()
            blocks += len(entries)
            meter.advance(decoded_bytes)
        self._runs += struct.pack("<QQQ", offset, count, blocks)

    def add_column(self, source: Source, key: Key, meter: Meter) -> None:
        for run in runs_of(source, key):
            least_bytes = run.size if self.codec == Codec.RAW else 0
            self.add_run(run.count, least_bytes, _encoded(run, self.codec), meter)

    def add_source(self, source: Source, meter: Meter) -> None:
        """All rows as one part."""
        if source.length:
            with self.part(source.schema, source.length):
                for key in source.schema.columns:
                    self.add_column(source, key, meter)

    def finish(self, schema: Schema) -> Trailer:
        layouts = b"[" + b",".join(self._layouts) + b"]"
        tables = b"".join([layouts, self._parts, self._runs, self._blocks])
        self._write(tables)
        document, previous = encode_schema(schema), self._previous
        identity = len(document), checksum(document)
        if previous is not None and (previous.schema_size, previous.schema_checksum) == identity:
            schema_offset = previous.schema_offset
        else:
            schema_offset = self.position
            self._write(document)
        trailer = Trailer(
            self._start,
            self.position + TRAILER_SIZE,
            0 if previous is None else previous.digest,
            self._rows,
            schema_offset,
            *identity,
            len(layouts),
            len(self._parts) // PART.itemsize,
            len(self._runs) // RUN.itemsize,
            len(self._blocks) // BLOCK.itemsize,
            checksum(tables),
        )
        self._write(trailer.encode())
        self._flush()
        return trailer


def _encoded(run: Run, codec: Codec) -> Iterator[Encoded]:
    item_bytes = max(1, run.column.item_bytes)
    block_bytes = max(1, BLOCK_BYTES // item_bytes) * item_bytes
    if codec == Codec.RAW and run.whole is not None and run.size > CHUNK_BYTES:
        return _hashed_meanwhile(run.whole, block_bytes)
    # Shorter tasks share a small set's compression among the threads more evenly.
    step = block_bytes * max(1, (CHUNK_BYTES if codec == Codec.RAW else _TASK_BYTES) // block_bytes)
    tasks = (
        data[start : start + step]
        for data in in_multiples(run.data, block_bytes)
        for start in range(0, len(data), step)
    )
    threads = 0 if run.size < _TASK_BYTES else 1 if codec == Codec.RAW else CPU_THREADS
    return ordered_map(lambda data: _encode(codec, data, block_bytes), tasks, threads)


def _hashed_meanwhile(data: Bytes, block_bytes: int) -> Iterator[Encoded]:
    """Hand over raw bytes at once, and their entries last: neither thread waits for the other."""
    step = block_bytes * max(1, CHUNK_BYTES // block_bytes)

    def entries() -> Array:
        tables = []
        for start in range(0, len(data), step):
            tables.append(_encode(Codec.RAW, data[start : start + step], block_bytes).entries)
            time.sleep(0)  # Hashing a small block keeps the GIL, which the writer needs.
        return np.concatenate(tables)

    thread = ThreadPoolExecutor(1, "mds")
    hashed = thread.submit(entries)
    thread.shutdown(wait=False)  # A generator must not join a thread: see `ordered_map`.
    for start in range(0, len(data), 8 * CHUNK_BYTES):
        piece = data[start : start + 8 * CHUNK_BYTES]
        yield Encoded(piece.data, np.empty(0, BLOCK), len(piece))
    yield Encoded(b"", hashed.result(), 0)


def _encode(codec: Codec, data: Bytes, block_bytes: int) -> Encoded:
    entries, pieces = np.empty(-(-len(data) // block_bytes), BLOCK), []
    for number, start in enumerate(range(0, len(data), block_bytes)):
        block = data[start : start + block_bytes]
        used, stored = codec, codecs.encode(codec, block)
        if len(stored) >= len(block):
            used, stored = Codec.RAW, block.data
        entries[number] = checksum(stored), len(stored), len(block), used
        if codec != Codec.RAW:
            pieces.append(stored)
    return Encoded(data.data if codec == Codec.RAW else b"".join(pieces), entries, len(data))
