"""A source as the bytes of its stored arrays, in order and in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np

from mds.core.dtypes import INT64, Bytes, as_bytes
from mds.core.ragged import unnest
from mds.core.schema import Column, Key
from mds.core.source import Memory, Source, stream
from mds.core.threads import CHUNK_BYTES
from mds.storage.index import ArrayId


@dataclass(frozen=True)
class Run:
    """One array. Use up `data` before asking for the next run."""

    array: ArrayId
    column: Column
    count: int
    data: Iterator[Bytes]
    whole: Bytes | None = None
    """All of `data` at once, where that takes no copy."""

    @property
    def size(self) -> int:
        return self.count * self.column.item_bytes


def runs_of(source: Source, key: Key) -> Iterator[Run]:
    """A column's items, then its offsets at each level."""
    import tempfile

    dtype, shape, depth = source.schema.columns[key]
    sizes = source.sizes(range(source.length), key)
    if isinstance(source, Memory):
        levels, items = unnest(source.table[key])
        if all(array.flags.c_contiguous for array in (items, *levels)):
            for level, array in [(depth, items), *enumerate(levels)]:
                whole, column = as_bytes(array), Column(array.dtype, array.shape[1:])
                data = (whole[at : at + CHUNK_BYTES] for at in range(0, len(whole), CHUNK_BYTES))
                yield Run(ArrayId(key, level), column, len(array), data, whole)
            return
    with ExitStack() as stack:
        # The offsets of a large set do not fit in memory, and reading it twice would be slow.
        spools = [
            stack.enter_context(tempfile.SpooledTemporaryFile(CHUNK_BYTES)) for _ in range(depth)
        ]
        yield Run(ArrayId(key, depth), Column(dtype, shape), sizes[-1], _items(source, key, spools))
        for level, spool in enumerate(spools):
            yield Run(ArrayId(key, level), Column(INT64, ()), sizes[level] + 1, _read_back(spool))


def _items(source: Source, key: Key, spools: Sequence[IO[bytes]]) -> Iterator[Bytes]:
    ends = [0] * len(spools)
    for spool in spools:
        spool.write(bytes(INT64.itemsize))
    for chunk in stream(source, key):
        levels, items = unnest(chunk)
        for level, offsets in enumerate(levels):
            spools[level].write((offsets[1:] + ends[level]).data)
            ends[level] += int(offsets[-1])
        # One ragged row may be far larger than a chunk, and strided.
        step = max(1, CHUNK_BYTES * len(items) // max(1, items.nbytes))
        for start in range(0, len(items) if items.nbytes else 0, step):
            yield as_bytes(items[start : start + step])


def _read_back(spool: IO[bytes]) -> Iterator[Bytes]:
    spool.seek(0)
    while data := spool.read(CHUNK_BYTES):
        yield np.frombuffer(data, np.uint8)


def in_multiples(pieces: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    """The same bytes, with every piece but the last a multiple of `size`."""
    held: list[Bytes] = []
    missing = size
    for piece in pieces:
        if held:
            head, piece = piece[:missing], piece[missing:]
            held.append(head)
            missing -= len(head)
            if missing:
                continue
            yield np.concatenate(held)
        whole = len(piece) - len(piece) % size
        if whole:
            yield piece[:whole]
        held = [piece[whole:]] if whole < len(piece) else []
        missing = size - (len(piece) - whole)
    if held:
        yield np.concatenate(held) if len(held) > 1 else held[0]
