"""Finding the examples that are still intact in a damaged file or store."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mds.core.errors import SchemaError, concerning
from mds.core.joined import Joined
from mds.core.progress import Meter
from mds.core.schema import Schema
from mds.core.source import Chosen, Memory, Source, no_rows
from mds.core.text import counted, format_rows
from mds.storage import damage
from mds.storage.binary.salvage import salvage
from mds.storage.cache import Session
from mds.storage.files import StreamFile
from mds.storage.places import Place
from mds.storage.shards.manifest import NAME as SHARDS_MANIFEST
from mds.storage.stored import Stored
from mds.storage.zarr.reader import ZarrStore, find_root


@dataclass(frozen=True)
class Recovery:
    """What `recover` saved and lost.

    Attributes:
        saved: The number of examples written.
        lost: The rows that are gone, numbered as they were in the source.
        tail_unknown: Whether more rows may have followed, of which no record is left.
    """

    saved: int
    lost: tuple[range, ...]
    tail_unknown: bool = False

    def __str__(self) -> str:
        count = sum(map(len, self.lost))
        losses = [f"{count:,} ({format_rows(list(self.lost), len(self.lost))})"] if count else []
        if self.tail_unknown:
            losses.append(f"any from row {self.saved + count} on")
        return f"saved {counted(self.saved, 'example')}, lost {' and '.join(losses) or 'none'}"


def find_intact(source: Any, session: Session) -> tuple[Source, Recovery]:
    """The intact examples at a place or in a file object."""
    if isinstance(source, Place) and (root := find_root(source)):
        store = ZarrStore(source, root, session)
        return _intact(store.schema, [(0, store)], store.length, tail_unknown=False)
    if isinstance(source, Place) and source.child(SHARDS_MANIFEST).exists():
        raise SchemaError(
            f"{source.name} is a shard set; recover its damaged shards one by one elsewhere, "
            "then reshard those together with the sound ones"
        )
    file = source.file() if isinstance(source, Place) else StreamFile(source)
    with concerning(file.name):
        return _intact(*salvage(file, session))


def _intact(
    schema: Schema, stretches: list[tuple[int, Stored]], rows: int, tail_unknown: bool
) -> tuple[Source, Recovery]:
    """`stretches` are the sources that can still be read, each with its first row's number."""
    pieces: list[Source] = []
    kept: list[range] = []
    for first, source in stretches:
        blocks = (error.block for error in source.damaged_blocks(Meter()))
        lost = damage.united(chain.from_iterable(damage.lost_rows(source.arrays, blocks).values()))
        for good in _others(lost, source.length):
            pieces.append(Chosen(source, good))
            kept.append(range(first + good.start, first + good.stop))
    intact = (
        Joined(pieces, schema) if pieces else Memory(schema, 0, no_rows(schema, schema.columns))
    )
    return intact, Recovery(intact.length, tuple(_others(kept, rows)), tail_unknown)


def _others(stretches: list[range], length: int) -> Iterator[range]:
    """The rows below `length` that these ordered stretches leave out."""
    start = 0
    for stretch in [*stretches, range(length, length)]:
        if start < stretch.start:
            yield range(start, stretch.start)
        start = stretch.stop
