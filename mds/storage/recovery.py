"""Finding the examples that are still intact in a damaged file, store or shard set."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mds.core.errors import CorruptFileError, FormatError, UnsupportedVersionError, concerning
from mds.core.joined import Joined, join
from mds.core.progress import Meter
from mds.core.source import Chosen, Memory, Source, no_rows
from mds.core.text import counted, format_rows
from mds.storage import damage
from mds.storage.binary.salvage import Salvage, salvage
from mds.storage.cache import Session
from mds.storage.files import ByteFile, StreamFile
from mds.storage.places import Place
from mds.storage.shards import manifest as shards_manifest
from mds.storage.shards.manifest import read_manifest, shard_name
from mds.storage.shards.reading import shards_of
from mds.storage.stored import Stored
from mds.storage.zarr.reader import ZarrStore, find_root, find_spare

# A flipped bit can make a manifest look foreign, or newer, as well as damaged.
_UNREADABLE = (CorruptFileError, FormatError, UnsupportedVersionError, FileNotFoundError)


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
    if not isinstance(source, Place):
        return _intact(_salvage_file(StreamFile(source), session))
    found = _salvage_shards(source, session) or _salvage_store(source, session)
    return _intact(found or _salvage_file(source.file(), session))


def _salvage_file(file: ByteFile, session: Session) -> Salvage:
    with concerning(file.name):
        return salvage(file, session)


def _salvage_store(place: Place, session: Session) -> Salvage | None:
    root, store = find_root(place), None
    try:
        store = root and ZarrStore(place, root, session)
    except _UNREADABLE:
        if not find_spare(place):
            raise
    with suppress(NotADirectoryError):
        store = store or ((spare := find_spare(place)) and ZarrStore(place, spare, session))
    return Salvage(store.schema, [(0, store)], store.length, False) if store else None


def _salvage_shards(folder: Place, session: Session) -> Salvage | None:
    names = shards_manifest.NAME, shards_manifest.SPARE
    if not (present := [name for name in names if folder.child(name).exists()]):
        return None
    try:
        manifest = read_manifest(folder, session.limits, present[0])
    except _UNREADABLE:
        if len(present) == 1:
            raise
        manifest = read_manifest(folder, session.limits, present[1])
    stretches: list[tuple[int, Stored]] = []
    first = 0
    for shard in manifest.shards:
        with suppress(CorruptFileError, FormatError, FileNotFoundError):
            file = folder.child(manifest.subfolder).child(shard_name(shard.number)).file()
            found = _salvage_file(file, session)
            is_listed = found.digest in (None, shard.digest)
            if is_listed and (found.rows, found.schema) == (
                shard.rows,
                manifest.schemas[shard.schema],
            ):
                stretches += [(first + start, source) for start, source in found.stretches]
        first += shard.rows
    return Salvage(join(shards_of(folder, manifest, session)).schema, stretches, first, False)


def _intact(found: Salvage) -> tuple[Source, Recovery]:
    schema = found.schema
    pieces: list[Source] = []
    kept: list[range] = []
    for first, source in found.stretches:
        blocks = (error.block for error in source.damaged_blocks(Meter()))
        lost = damage.united(chain.from_iterable(damage.lost_rows(source.arrays, blocks).values()))
        for good in _others(lost, source.length):
            pieces.append(Chosen(source, good))
            kept.append(range(first + good.start, first + good.stop))
    intact = (
        Joined(pieces, schema) if pieces else Memory(schema, 0, no_rows(schema, schema.columns))
    )
    return intact, Recovery(intact.length, tuple(_others(kept, found.rows)), found.tail_unknown)


def _others(stretches: list[range], length: int) -> Iterator[range]:
    """The rows below `length` that these ordered stretches leave out."""
    start = 0
    for stretch in [*stretches, range(length, length)]:
        if start < stretch.start:
            yield range(start, stretch.start)
        start = stretch.stop
