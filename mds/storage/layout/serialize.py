"""Turning a source into the bytes of its runs, in stored order and in bounded memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.threads import PORTION_BYTES
from mds.core.dtypes import INT64, Bytes, as_bytes
from mds.core.field import check_codes
from mds.core.ragged import unnest
from mds.core.schema import Column, Key, Schema
from mds.sources.base import Source
from mds.sources.streaming import stream
from mds.storage.layout.index import ArrayId


@dataclass(frozen=True)
class Run:
    """One array, as a stream of bytes. Consume `data` before asking for the next run."""

    array: ArrayId
    column: Column
    count: int
    data: Iterator[Bytes]
    stable_copy: Callable[[Bytes], Bytes] = lambda piece: piece
    """Copies a piece of `data` if another thread could change it between hashing and writing."""
    portions: Iterable[Any] = ()
    """For items, the rows that `data` is made from. Consume either these or `data`."""

    @property
    def size(self) -> int:
        return self.count * self.column.item_bytes


def serialize(source: Source, key: Key) -> Iterator[Run]:
    """The runs of a column: its items, then its offsets at each level."""
    dtype, shape, depth = source.schema.columns[key]
    sizes = source.sizes(range(source.length), key)
    with ExitStack() as stack:
        offsets, items = _in_place(source, key) or ([], None)
        portions = stream(source, key)
        if items is None:
            # Keep the offsets in temporary files while the items stream. They may not fit in
            # memory, and reading the source twice would be slow.
            spool = partial(tempfile.SpooledTemporaryFile, PORTION_BYTES)
            spools = [stack.enter_context(spool()) for _ in range(depth)]
            portions = _spooling_offsets(portions, spools)
            offsets, items = list(map(_read_back, spools)), _items(portions)
        column = Column(dtype, shape)
        items = _checking_size(items, sizes[-1] * column.item_bytes, key)
        run = Run(ArrayId(key, depth), column, sizes[-1], items, portions=portions)
        # Arrays in memory are the user's, and another thread may be changing them.
        is_shared = any(leaf.table is not None for leaf in source.leaves())
        yield (
            replace(run, stable_copy=partial(_checked_copy, source.schema, key))
            if is_shared
            else run
        )
        for level, pieces in enumerate(offsets):
            pieces = _checking_size(pieces, (sizes[level] + 1) * INT64.itemsize, key)
            pieces = _checking_offsets(pieces, sizes[level + 1], key)
            yield Run(ArrayId(key, level), Column(INT64, ()), sizes[level] + 1, pieces)


def _checked_copy(schema: Schema, key: Key, piece: Bytes) -> Bytes:
    copy = piece.copy()
    if key.kind == "values" and (field := schema[key.field]).classes is not None:
        with concerning(f"{key} was changed after the set was made"):
            check_codes(copy.view(field.dtype), field.classes, field.pad_value)
    return copy


def _in_place(source: Source, key: Key) -> tuple[list[Iterator[Bytes]], Iterator[Bytes]] | None:
    """The offsets and items of a column, if they lie in memory just as they will be stored."""
    if source.table is None or key not in source.table:
        return None
    levels, items = unnest(source.table[key])
    if not all(array.flags.c_contiguous for array in (items, *levels)):
        return None
    return [_in_pieces(as_bytes(each)) for each in levels], iter([as_bytes(items)])


def _in_pieces(data: Bytes) -> Iterator[Bytes]:
    return (data[at : at + PORTION_BYTES] for at in range(0, len(data), PORTION_BYTES))


def _checking_size(pieces: Iterator[Bytes], size: int, key: Key) -> Iterator[Bytes]:
    for piece in pieces:
        size -= len(piece)
        yield piece
    if size:
        raise _changed_during_save(key)


def _checking_offsets(pieces: Iterator[Bytes], end: int, key: Key) -> Iterator[Bytes]:
    """Copy the pieces of an array of offsets, and check that it rises from 0 to `end`."""
    last = None
    for piece in pieces:
        offsets = piece.view(INT64).copy()
        starts_well = offsets[0] == 0 if last is None else offsets[0] >= last
        if not starts_well or (offsets[1:] < offsets[:-1]).any():
            raise _changed_during_save(key)
        last = offsets[-1]
        yield as_bytes(offsets)
    if last != end:
        raise _changed_during_save(key)


def _changed_during_save(key: Key) -> SchemaError:
    return SchemaError(f"the offsets of {key} changed while it was being saved", "save a copy")


def _spooling_offsets(portions: Iterator[Any], spools: Sequence[IO[bytes]]) -> Iterator[Any]:
    """Pass the portions on, and write the offsets of each level to its temporary file."""
    ends = [0] * len(spools)
    for spool in spools:
        spool.write(bytes(INT64.itemsize))
    for portion in portions:
        for level, offsets in enumerate(unnest(portion)[0]):
            spools[level].write((offsets[1:] + ends[level]).data)
            ends[level] += int(offsets[-1])
        yield portion


def _items(portions: Iterator[Any]) -> Iterator[Bytes]:
    for _, items in map(unnest, portions):
        # One ragged row may be far larger than a portion, and strided.
        step = max(1, PORTION_BYTES * len(items) // max(1, items.nbytes))
        for start in range(0, len(items) if items.nbytes else 0, step):
            yield as_bytes(items[start : start + step])


def _read_back(spool: IO[bytes]) -> Iterator[Bytes]:
    spool.seek(0)
    while data := spool.read(PORTION_BYTES):
        yield np.frombuffer(data, np.uint8)


def in_multiples(pieces: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    """Cut the bytes anew, so that every piece but the last is a multiple of `size`."""
    held: list[Bytes] = []
    missing = size
    for piece in filter(len, pieces):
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
