"""Writing a source's arrays into a new folder."""

import math
from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from mds.base.progress import Meter
from mds.base.threads import CPU_THREADS, NETWORK_THREADS, ordered_map
from mds.core.dtypes import BYTE, INT64, Bytes, DType
from mds.sources.base import Access, Source
from mds.sources.streaming import column_bytes
from mds.storage.io.locations import Location
from mds.storage.io.syscalls import Buffer
from mds.storage.layout import codecs
from mds.storage.layout.checksums import checksum_of_pieces, hex_checksum
from mds.storage.layout.codecs import Codec
from mds.storage.layout.limits import SPARE_FROM_BYTES
from mds.storage.layout.schema_json import encode_schema, version_of
from mds.storage.layout.serialize import Run, in_multiples, serialize
from mds.storage.read.format import WriteOptions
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
    StoreManifest,
    array_path,
)

# Each chunk is a file or an object, so they are larger than the blocks of an .mds file.
CHUNK_BYTES = 1 << 20
# A read of any row takes a chunk of each array, so the arrays share about this many chunks' bytes.
_CHUNKS_IN_ALL, _SMALLEST_SHARE = 2, 1 / 8


def write_arrays(
    source: Source, options: WriteOptions, folder: Location, check: Callable[[], None]
) -> Root:
    """Write all but the root, and return the root. `check` is called before each write."""
    compression, _, sync, meter, _ = options
    schema, codec = source.schema, CODECS[compression]

    def put(path: str, pieces: Sequence[Buffer]) -> None:
        check()
        folder.child(path).put(pieces, sync)

    threads = NETWORK_THREADS if sync or folder.access == Access.NETWORK else CPU_THREADS
    roots = sum(math.sqrt(column_bytes(source, key)) for key in schema.columns)
    entries = [
        _write_array(run, _chunk_bytes(run, roots), source, put, codec, threads, meter)
        for key in schema.columns
        for run in serialize(source, key)
    ]
    document = msgspec.json.decode(encode_schema(schema))
    root = Root.of(StoreManifest(source.length, document, compression, entries), version_of(schema))
    encoded = root.encode()
    sizes = (np.frombuffer(entry.chunks, CHUNK)["size"].sum(dtype=int) for entry in entries)
    if entries and len(encoded) + sum(sizes) >= SPARE_FROM_BYTES:
        put(f"{entries[0].path}/{SPARE}", [encoded])
    return root


def _chunk_bytes(run: Run, roots: float) -> int:
    """Shares by the square root of size make the fewest files. `roots` is the sum of those."""
    share = _CHUNKS_IN_ALL * math.sqrt(run.size) / max(1, roots)
    return int(CHUNK_BYTES * min(1, max(share, _SMALLEST_SHARE)))


def _write_array(
    run: Run,
    chunk_bytes: int,
    source: Source,
    put: Callable[[str, Sequence[Buffer]], None],
    codec: Codec,
    threads: int,
    meter: Meter,
) -> ArrayEntry:
    schema, key, path = source.schema, run.array.key, array_path(source.schema, run.array)
    if as_text := text.text_column(schema, run.array):
        count, rows = text.measure(source, key, chunk_bytes)
        chunking = Chunking(path, as_text, rows)
        chunks = text.chunks(run.portions, max(1, chunking.strings), key)
    else:
        count = run.count
        rows = max(1, min(count, chunk_bytes // max(1, run.column.item_bytes)))
        chunking = Chunking(path, run.column, rows)
        chunks = _chunks(run, chunking.chunk_bytes)
    is_by_example = not (schema.column(key) if as_text else schema.columns[key]).depth
    document = _array_document(chunking, count, is_by_example, codec)
    put(f"{chunking.path}/{ROOT}", [document])

    def write(numbered: tuple[int, Bytes]) -> tuple[bytes, int]:
        number, data = numbered
        pieces = _encode(
            run.stable_copy(data), len(data) if as_text else chunking.chunk_bytes, codec
        )
        put(chunking.chunk_path(number), pieces)
        record = np.array((checksum_of_pieces(pieces), sum(map(len, pieces))), CHUNK)
        return record.tobytes(), len(data)

    records, sizes = bytearray(), []
    for record, size in ordered_map(write, enumerate(chunks), threads):
        records += record
        sizes.append(size - text.framed_bytes(chunking.strings, 0) if as_text else size)
        meter.advance(sizes[-1])
    text_bytes = sizes if as_text else None
    return ArrayEntry(path, run.count, rows, hex_checksum(document), bytes(records), text_bytes)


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
    """Types that other readers lack are stored as integers. The manifest has the real type."""
    return INT64 if dtype.kind in "mM" else np.dtype(np.uint16) if dtype.kind == "V" else dtype


def _dimension_names(chunking: Chunking, is_by_example: bool) -> list[str]:
    """xarray needs one length for each name, so arrays share only the examples' axis, `N`."""
    names = [f"{chunking.path}.{axis}" for axis in range(1 + len(chunking.column.shape))]
    return ["N", *names[1:]] if is_by_example else names


def _data_type(dtype: DType) -> tuple[object, object]:
    """Zarr's name for the type, and the codec that turns it into bytes."""
    if dtype.kind == "T":
        return "string", _named("vlen-utf8")
    return (
        _named("fixed_length_utf32", length_bytes=dtype.itemsize)
        if dtype.kind == "U"
        else dtype.name,
        {"name": "bytes"} if dtype.byteorder == "|" else _named("bytes", endian="little"),
    )


def _array_document(chunking: Chunking, count: int, is_by_example: bool, codec: Codec) -> bytes:
    """An array's zarr.json. zarr-python is not used, as its threads cannot start at shutdown."""
    dtype, shape = _portable(chunking.column.dtype), chunking.column.shape
    sizes, chunk = [count, *shape], [chunking.rows, *(n or 1 for n in shape)]
    if dtype.kind == "S":  # Zarr has no specified type for it. The same chunks are plain bytes.
        sizes[-1], chunk[-1] = sizes[-1] * dtype.itemsize, chunk[-1] * dtype.itemsize
        dtype, is_by_example = BYTE, is_by_example and bool(shape)
    data_type, to_bytes = _data_type(dtype)
    document = {
        "shape": sizes,
        "data_type": data_type,
        "chunk_grid": _named("regular", chunk_shape=chunk),
        "chunk_key_encoding": _named("default", separator="."),
        "fill_value": _FILL_VALUES[dtype.kind],
        "codecs": [to_bytes, *_COMPRESSORS[codec], {"name": "crc32c"}],
        "attributes": {},
        "dimension_names": _dimension_names(chunking, is_by_example),
        "zarr_format": 3,
        "node_type": "array",
        "storage_transformers": [],
    }
    return msgspec.json.format(msgspec.json.encode(document), indent=2)


def _named(name: str, **configuration: object) -> dict[str, object]:
    return {"name": name, "configuration": configuration}


_FILL_VALUES = {"b": False, "i": 0, "u": 0, "f": 0.0, "c": [0.0, 0.0], "U": "", "T": ""}
_BLOSC = {"typesize": 1, "cname": "lz4", "clevel": codecs.BLOSC_LEVEL, "shuffle": "noshuffle"}
_COMPRESSORS = {
    Codec.RAW: [],
    Codec.ZSTD: [_named("zstd", level=codecs.ZSTD_LEVEL, checksum=False)],
    Codec.BLOSC_LZ4: [_named("blosc", **_BLOSC, blocksize=0)],
}
