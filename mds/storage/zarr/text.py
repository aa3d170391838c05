"""Storing text as Zarr's `string` type, so that other Zarr readers see text and not bytes.

A chunk holds the number of strings, then the length and the bytes of each. Its decoded block is
only the strings' bytes, as in an `.mds` file.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from mds.base.errors import LimitError
from mds.core.dtypes import Bytes
from mds.core.ragged import unnest
from mds.core.rows import in_steps
from mds.core.schema import Column, Key, Schema
from mds.sources.base import ROWS_AT_ONCE, Source
from mds.storage.layout.index import ArrayId
from mds.storage.layout.limits import Limits

_NUMBER_BYTES = 4
# All chunks of an array have equally many rows, so a chunk of long rows is larger than the target
# size. It may be at most this many times larger.
_MAX_CHUNK_FACTOR = 256


def text_column(schema: Schema, array: ArrayId) -> Column | None:
    """The type of an item, if this array holds the bytes of text."""
    column = schema.column(array.key)
    is_text = column.dtype.kind == "T" and array.level == column.stored.depth
    return column._replace(depth=0) if is_text else None


def measure(source: Source, key: Key, chunk_bytes: int) -> tuple[int, int]:
    """The number of items of a text column, and how many of them to put in a chunk."""
    column, rows = source.schema.column(key), range(source.length)
    items, size, longest = source.length * (not column.depth), 0, 1
    for some in in_steps(rows, ROWS_AT_ONCE):
        counts = source.lengths(some, key)
        items += int(counts[column.depth - 1].sum()) if column.depth else 0
        size, longest = size + int(counts[-1].sum()), max(longest, int(counts[-1].max()))
    size += items * math.prod(column.shape) * _NUMBER_BYTES
    fitting = min(chunk_bytes * items // max(1, size), _MAX_CHUNK_FACTOR * chunk_bytes // longest)
    return items, max(1, min(items, fitting))


def framed_bytes(strings: int, text_bytes: Any) -> Any:
    """The size of a chunk before compression."""
    return _NUMBER_BYTES * (1 + strings) + text_bytes


def chunks(portions: Iterable[Any], strings: int, key: Key) -> Iterator[Bytes]:
    """The uncompressed chunks of these rows, each of exactly `strings` strings."""
    from numcodecs import VLenBytes

    each = (
        bytes(data.data[a:b])
        for levels, data in map(unnest, portions)
        for a, b in pairwise(levels[-1].tolist())
    )
    while some := list(islice(each, strings)):
        if framed_bytes(strings, sum(map(len, some))) > Limits.block_bytes:
            raise LimitError(f"an item of {key} is too long for a Zarr chunk", "save it as .mds")
        some += [b""] * (strings - len(some))
        yield np.frombuffer(VLenBytes().encode(np.fromiter(some, object)), np.uint8)


def unframe(chunk: Bytes, strings: int, out: Bytes) -> bool:
    """Fill `out` with the bytes of a chunk's strings. False if their number or size is wrong."""
    from numcodecs import VLenBytes

    if int.from_bytes(chunk[:_NUMBER_BYTES].data, "little") != strings:
        return False
    try:
        out.data[:] = b"".join(VLenBytes().decode(chunk))
    except (ValueError, SystemError):
        return False
    return True
