"""Writing a source's arrays into a new folder."""

import warnings
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
import xxhash

from mds.core.dtypes import INT64, Bytes, DType
from mds.core.progress import Meter
from mds.core.schema import Schema
from mds.core.source import Access, Source
from mds.core.threads import CPU_THREADS, NETWORK_THREADS, ordered_map
from mds.storage import codecs
from mds.storage.codecs import Codec
from mds.storage.documents import encode_schema
from mds.storage.places import Place
from mds.storage.runs import Run, in_multiples, runs_of
from mds.storage.zarr.manifest import (
    CHUNK,
    CODECS,
    CRC_SIZE,
    ROOT,
    ArrayEntry,
    Chunking,
    Manifest,
    Root,
    array_path,
    hex_checksum,
)

# Each chunk is a file or an object, so they are larger than the blocks of an .mds file.
CHUNK_BYTES = 1 << 20


def write_arrays(
    source: Source, folder: Place, compression: str | None, sync: bool, meter: Meter
) -> Root:
    """Write everything but the root document, which is returned."""
    schema, codec = source.schema, CODECS[compression]
    entries = [
        _write_array(run, schema, folder, codec, sync, meter)
        for key in schema.columns
        for run in runs_of(source, key)
    ]
    document = msgspec.json.decode(encode_schema(schema))
    return Root.of(Manifest(source.length, document, compression, entries))


def _write_array(
    run: Run, schema: Schema, folder: Place, codec: Codec, sync: bool, meter: Meter
) -> ArrayEntry:
    rows = max(1, min(run.count, CHUNK_BYTES // max(1, run.column.item_bytes)))
    chunking = Chunking(array_path(schema, run.array), run.column, rows)
    document = _array_document(run, schema, chunking, codec)
    folder.child(f"{chunking.path}/{ROOT}").put([document], sync)

    def write(numbered: tuple[int, Bytes]) -> tuple[bytes, int]:
        number, data = numbered
        pieces = _encode(data, chunking.chunk_bytes, codec)
        folder.child(chunking.chunk_path(number)).put(pieces, sync)
        digest = xxhash.xxh3_64()
        for piece in pieces:
            digest.update(piece)
        return np.array((digest.intdigest(), sum(map(len, pieces))), CHUNK).tobytes(), len(data)

    records = bytearray()
    waits = sync or folder.access == Access.NETWORK
    chunks = enumerate(_chunks(run, chunking.chunk_bytes))
    for record, size in ordered_map(write, chunks, NETWORK_THREADS if waits else CPU_THREADS):
        records += record
        meter.advance(size)
    return ArrayEntry(chunking.path, run.count, rows, hex_checksum(document), bytes(records))


def _chunks(run: Run, size: int) -> Iterator[Bytes]:
    for piece in in_multiples(run.data, size):
        yield from (piece[start : start + size] for start in range(0, len(piece), size))


def _encode(data: Bytes, size: int, codec: Codec) -> list[memoryview]:
    from numcodecs import CRC32C

    if len(data) < size:
        data = np.concatenate([data, np.zeros(size - len(data), np.uint8)])
    stored = codecs.encode(codec, data)
    crc: int = CRC32C.checksum(np.frombuffer(stored, np.uint8))
    return [stored, memoryview(crc.to_bytes(CRC_SIZE, "little"))]


def _portable(dtype: DType) -> DType:
    """Types that other readers lack are stored as their bits; the manifest has the real one."""
    return INT64 if dtype.kind in "mM" else np.dtype(np.uint16) if dtype.kind == "V" else dtype


def _dimension_names(run: Run, schema: Schema, path: str) -> list[str]:
    """xarray wants one length for each name, so only the examples' axis is shared."""
    names = [f"{path}.{axis}" for axis in range(1 + len(run.column.shape))]
    return names if schema.columns[run.array.key].depth else ["N", *names[1:]]


def _array_document(run: Run, schema: Schema, chunking: Chunking, codec: Codec) -> bytes:
    import zarr
    from zarr.codecs import BloscCodec, Crc32cCodec, ZstdCodec

    compressors: list[Any] = [Crc32cCodec()]
    if codec == Codec.ZSTD:
        compressors.insert(0, ZstdCodec(level=codecs.ZSTD_LEVEL))
    elif codec == Codec.BLOSC_LZ4:
        blosc = BloscCodec(cname="lz4", clevel=codecs.BLOSC_LEVEL, shuffle="noshuffle", typesize=1)
        compressors.insert(0, blosc)
    documents: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not have a Zarr V3 specification")  # Text.
        zarr.create_array(
            documents,
            zarr_format=3,
            shape=(run.count, *run.column.shape),
            chunks=(chunking.rows, *(max(1, size) for size in run.column.shape)),
            dtype=_portable(run.column.dtype),
            compressors=compressors,
            chunk_key_encoding={"name": "default", "separator": "."},
            dimension_names=_dimension_names(run, schema, chunking.path),
        )
    return bytes(documents[ROOT].to_bytes())
