"""The temporary files of a shuffle: rows and their sort keys, grouped by bucket.

A spill is one record for each bucket, then the offsets of the records, so that any range of
buckets is one read. A record is the sizes of its arrays, the arrays, and a checksum. Ragged columns
are stored with lengths, not offsets, so that joining records is joining bytes.
"""

import struct
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64

from mds.base.errors import CorruptFileError
from mds.core import ragged
from mds.core.dtypes import INT64, Array, Bytes, Ints, as_bytes, from_bytes
from mds.core.rows import offsets_of
from mds.core.schema import Schema
from mds.sources.memory import Memory
from mds.storage.io.locations import Location
from mds.storage.io.syscalls import Buffer

_CHECKSUM_BYTES = 8
# Smaller buffers are joined before they are written, to save system calls.
_LARGE_BYTES = 64 << 10


class KeyedRows(NamedTuple):
    keys: Array
    rows: Memory


def write_spill(location: Location, buckets: Iterable[KeyedRows], least_bytes: int) -> Ints:
    """Write a record for each bucket. Return where each record starts, and where the last ends."""
    sizes = []
    with location.replacing(sync=False) as sink:
        sink.reserve(least_bytes)
        small = bytearray()
        for number, bucket in enumerate(buckets):
            buffers = _encode(bucket, number)
            sizes.append(sum(map(len, buffers)))
            for buffer in buffers:
                if max(len(buffer), len(small)) >= _LARGE_BYTES:
                    sink.write(small)
                    small = bytearray()
                if len(buffer) >= _LARGE_BYTES:
                    sink.write(buffer)
                else:
                    small.extend(buffer)
        offsets = offsets_of(sizes)
        sink.write(small + offsets.tobytes())
    return offsets


def _encode(bucket: KeyedRows, number: int) -> list[Buffer]:
    arrays = [bucket.keys]
    for key in bucket.rows.schema.columns:
        levels, items = ragged.unnest(bucket.rows.table[key])
        arrays += [*map(np.diff, levels), items]
    buffers: list[Buffer] = [struct.pack(f"<{len(arrays)}q", *(array.nbytes for array in arrays))]
    buffers += [as_bytes(array).data for array in arrays]
    return [*buffers, _checksum(buffers, number)]


def _checksum(buffers: Iterable[Buffer], bucket: int) -> bytes:
    """Seeded by the bucket, so that damaged offsets cannot pass one record off as another."""
    state = xxh3_64(seed=bucket)
    for buffer in buffers:
        state.update(buffer)
    return state.digest()


def read_records(location: Location, offsets_at: int, buckets: range) -> list[Bytes]:
    """The record of each of these buckets, once its checksum is found to be right."""
    with closing(location.file()) as file:
        span = offsets_at + buckets.start * INT64.itemsize, (len(buckets) + 1) * INT64.itemsize
        offsets = file.read_many([span])[0].view(INT64).tolist()
        if not all(a < b for a, b in pairwise([-1, *offsets, offsets_at + 1])):
            raise _damaged(location)
        (data,) = file.read_many([(offsets[0], offsets[-1] - offsets[0])])
    records = [data[a - offsets[0] : b - offsets[0]] for a, b in pairwise(offsets)]
    for bucket, record in zip(buckets, records, strict=True):
        if _checksum([record[:-_CHECKSUM_BYTES].data], bucket) != record[-_CHECKSUM_BYTES:].data:
            raise _damaged(location)
    return records


def _damaged(location: Location) -> CorruptFileError:
    return CorruptFileError(f"{location.name}: this temporary file is damaged", "run the job again")


def join_records(records: Sequence[Bytes], schema: Schema) -> KeyedRows:
    """The rows of these records, end to end."""
    count = 1 + sum(1 + column.depth for column in schema.columns.values())
    header = count * INT64.itemsize
    sizes = np.concatenate([record[:header] for record in records]).view(INT64).reshape(-1, count)
    stops = header + sizes.cumsum(axis=1)
    arrays = (
        np.concatenate([record[a:b] for record, a, b in zip(records, low, high, strict=True)])
        for low, high in zip((stops - sizes).T.tolist(), stops.T.tolist(), strict=True)
    )
    keys, table = next(arrays).view(np.uint64), {}
    for key, (dtype, shape, depth) in schema.columns.items():
        levels = [offsets_of(next(arrays).view(INT64)) for _ in range(depth)]
        items = levels[-1][-1] if levels else len(keys)
        table[key] = ragged.nest(levels, from_bytes(next(arrays), dtype, (items, *shape)))
    return KeyedRows(keys, Memory(schema, len(keys), table))
