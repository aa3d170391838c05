"""Verifying every version of a shard set, and salvaging the newest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, problem_of
from mds.base.progress import Meter
from mds.core.ranges import Ranges
from mds.core.schema import METADATA, Key, Schema
from mds.sources.base import Source
from mds.sources.memory import Memory, no_rows
from mds.sources.merging import Concat
from mds.sources.selection import Selection
from mds.storage.binary import salvage as binary
from mds.storage.io.locations import Location
from mds.storage.layout.errors import UNREADABLE_MANIFEST
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, require_readable_as
from mds.storage.read.format import Salvage
from mds.storage.read.stored import Stored
from mds.storage.rowmaps.placements import placements_of
from mds.storage.rowmaps.rowmap import ListedFile, RowMap
from mds.storage.rowmaps.snapshot import FileStore, Snapshot
from mds.storage.shards.history import History, as_version, read_manifest
from mds.storage.shards.manifest import MANIFEST, SPARE, ShardManifest, VersionManifest
from mds.storage.shards.opening import snapshot_of


def lost_manifest(folder: Location) -> CorruptFileError:
    return CorruptFileError(
        f"{folder.name}: its {MANIFEST} is missing",
        "restore it from a copy, or save the set elsewhere with `mds recover`",
    )


# Verifying


class DamagedManifest(Memory):
    """Stands among the files to verify, so that the others are verified all the same."""

    def __init__(self, name: str, error: MdsError) -> None:
        super().__init__(Schema(), 0, {})
        self.name, self._error = name, error

    def verify(self, meter: Meter) -> None:
        raise self._error


def all_files(history: History) -> Iterator[Source]:
    """Each file that any version lists, once, and each manifest that is damaged."""
    own, own_name = history.own_manifest, history.folder.child(MANIFEST).name
    newest, seen = history.numbers[-1], set[ListedFile]()
    if isinstance(own, CorruptFileError):
        remedy = f"copy {history.location_of(newest).name} over it"
        problem = f"{problem_of(own)}, though it is only a copy"
        yield DamagedManifest(own_name, CorruptFileError(problem, remedy))
    for number in reversed(history.numbers):
        try:
            read = history.numbered_manifest if history.is_kept else history.manifest
            manifest = read(number)
        except CorruptFileError as error:
            name = history.location_of(number).name
            if not (isinstance(own, VersionManifest) and own.head.number == number):
                yield DamagedManifest(name, error)
                continue
            problem = f"{problem_of(error)}, though its copy is whole"
            yield DamagedManifest(name, CorruptFileError(problem, f"copy {own_name} over it"))
            manifest = own
        if not seen.issuperset(listed := manifest.rowmap.files):
            files = snapshot_of(history.folder, manifest, history.context, newest).files()
            yield from (file for file, each in zip(files, listed, strict=True) if each not in seen)
            seen.update(listed)
    if not seen:
        yield no_rows(Schema())  # Its versions are all empty, which is no mistake.


# Salvaging


def salvage(folder: Location, context: ReadContext) -> Salvage | None:
    manifest, is_newest = _newest_readable(History(folder, context))
    if manifest is None:
        return None
    store = snapshot_of(folder, manifest, context).store
    return _intact_rows(manifest.rowmap, store, context)._replace(tail_unknown=not is_newest)


def _newest_readable(history: History) -> tuple[VersionManifest | None, bool]:
    try:
        newest = history.newest()
    except UNREADABLE_MANIFEST:
        if newest := _from_spare(history):
            return newest, True
        for number in history.numbers[-2::-1]:
            with suppress(*UNREADABLE_MANIFEST):
                return history.manifest(number), False
        raise
    return newest or _from_spare(history), True


def _from_spare(history: History) -> VersionManifest | None:
    folder, context = history.folder, history.context
    spare = read_manifest(folder.child(SPARE), context)
    return as_version(folder, spare, context) if isinstance(spare, ShardManifest) else None


def _intact_rows(rowmap: RowMap, store: FileStore, context: ReadContext) -> Salvage:
    """The rows of which every column is intact. Damage elsewhere in a file costs nothing."""
    salvaged = {file: _SalvagedFile.of(file, store, context) for file in rowmap.files}
    lost = []
    for placement in placements_of(rowmap):
        keys = [own for key, own in placement.keys.items() if key in rowmap.schema.columns]
        moves, numbers = placement.by_file()
        for number, own_moves in moves.grouped(numbers) if placement.files else ():
            ranges = salvaged[placement.files[number]].lost_in(keys)
            edges = np.stack([ranges.starts, ranges.starts + ranges.counts], axis=1).ravel()
            pieces, sides = own_moves.cut(np.array([0, *edges, placement.files[number].rows]))
            lost.append(Ranges(pieces.positions[sides % 2 == 1], pieces.counts[sides % 2 == 1]))
    source = Snapshot(rowmap, _SalvagedStore(store, salvaged), store.folder.name, "")
    intact = Ranges.covering(lost).gaps(rowmap.length).as_list()
    pieces_left: list[tuple[int, Source]] = [(r.start, Selection(source, r)) for r in intact]
    return Salvage(rowmap.schema, pieces_left, rowmap.length)


@dataclass(frozen=True)
class _SalvagedFile:
    file: ListedFile
    readable: list[tuple[int, Stored]]
    """The commits whose manifests are whole, each with the number of its first row."""
    lost: Mapping[Key, list[range]]
    """Their rows that are in damaged blocks."""

    @classmethod
    def of(cls, file: ListedFile, store: FileStore, context: ReadContext) -> "_SalvagedFile":
        readable, lost = list[tuple[int, Stored]](), defaultdict[Key, list[range]](list)
        deferred = store.deferred(file, Schema())
        with suppress(CorruptFileError, FormatError, FileNotFoundError, IsADirectoryError):
            found = binary.salvage(deferred.opener().located().file(), context)
            if found.rows == file.rows and found.digest in (None, file.digest):
                readable = [(n, each) for n, each in found.readable if isinstance(each, Stored)]
        for first, source in readable:
            for key, ranges in source.lost_rows().items():
                lost[key] += [range(first + each.start, first + each.stop) for each in ranges]
        return cls(file, readable, lost)

    @property
    def unreadable(self) -> Ranges:
        readable = (Ranges.of(range(n, n + each.length)) for n, each in self.readable)
        return Ranges.covering(readable).gaps(self.file.rows)

    def lost_in(self, keys: list[Key]) -> Ranges:
        # A mask may be made from the lengths of its values.
        needed = {*keys, *(Key("values", key.field) for key in keys if key != METADATA)}
        damaged = (Ranges.of(rows) for key in needed for rows in self.lost.get(key, ()))
        return Ranges.covering([self.unreadable, *damaged])


class _SalvagedStore(FileStore):
    def __init__(self, store: FileStore, salvaged: Mapping[ListedFile, _SalvagedFile]) -> None:
        self.folder, self._store, self._salvaged = store.folder, store, salvaged

    def source_of(self, file: ListedFile, schema: Schema) -> Source:
        """The rows that are unreadable keep their places, and are never read."""
        salvaged, unopened = self._salvaged[file], self._store.deferred(file, schema)
        for _, source in salvaged.readable:
            require_readable_as(source, schema)
        gaps = ((rows.start, Selection(unopened, rows)) for rows in salvaged.unreadable.as_list())
        pieces: dict[int, Source] = dict([*salvaged.readable, *gaps])
        return Concat([pieces[first] for first in sorted(pieces)], schema)

    def deferred(self, file: ListedFile, schema: Schema) -> Deferred:
        return self._store.deferred(file, schema)
