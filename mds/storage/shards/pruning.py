"""Deleting old versions, and every byte that only they needed.

A file that holds anything that no kept version uses is written again without it, and the kept
manifests are pointed at the new files. That is done twice: first beside the other jobs, since it
may take long, and then with the folder to itself, for what they have committed meanwhile.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import filterfalse
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from mds.base.errors import CorruptFileError, FormatError, LockedError, OccupiedError, concerning
from mds.base.progress import Meter, Progress
from mds.base.threads import ordered_map, run_all
from mds.core import messagepack
from mds.core.ranges import Moves, Ranges
from mds.core.schema import METADATA, Key, Schema
from mds.sources.base import Source
from mds.sources.merging import Concat
from mds.sources.selection import spliced
from mds.storage.io import atomic
from mds.storage.io.leases import Holder, Lease, back_off, holder_of
from mds.storage.io.locations import Location
from mds.storage.rowmaps.placements import Placement, placements_of, rowmap_of
from mds.storage.rowmaps.rowmap import ListedFile, RowMap, edges_of
from mds.storage.rowmaps.snapshot import Snapshot
from mds.storage.shards import claims, cleanup
from mds.storage.shards.committing import FileWriter, ShardFolder
from mds.storage.shards.format import sets_among
from mds.storage.shards.history import VERSIONS_FOLDER, History, version_name
from mds.storage.shards.job import subfolders_in
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    SUBFOLDER,
    VersionManifest,
    names_by_subfolder,
)
from mds.storage.shards.opening import ShardStore
from mds.storage.shards.publishing import HistoryJob, lease_folder
from mds.storage.shards.replacing import remove_leftovers
from mds.storage.shards.views import FileOrViewFormat

_Used: TypeAlias = dict[Key, Ranges]
"""For each column of a file, the rows that some version uses."""

_SUFFIXES = (".mds", ".zarr", ".view", "zarr.json")


def prune(folder: ShardFolder, keep: int, progress: Progress | None) -> None:
    history = folder.history()
    if not history.is_kept:
        history.require_some()
    _require_no_other_data(history, keep)
    if history.is_kept:
        _prune_history(folder, history, keep, progress)
    else:
        _prune_plain(history)


def _require_no_other_data(history: History, keep: int) -> None:
    """The user's own files are not ours to change, but could hold what is taken for erased."""
    folder = history.folder
    kept = cache(lambda: _Names.of(each.rowmap.schema for each in _newest(history, keep)))

    def holds_more(location: Location) -> bool:
        name = location.base_name
        try:
            found = FileOrViewFormat().open(location, history.context)
        except FormatError:
            found = None
        except CorruptFileError:
            return name.lower().endswith((".mds", ".view"))
        if found and isinstance(found[0], Snapshot):
            return not kept().cover(found[0].schema)
        return bool(found or sets_among([name])) or name == "zarr.json"

    if found := list(filter(holds_more, _other_entries(folder))):
        names = sorted(each.name.removeprefix(folder.name)[1:] for each in found)
        raise OccupiedError(
            f"{folder.name} also holds {', '.join(names):.400}, from which prune cannot erase, so "
            "nothing was pruned",
            "move them out of the folder, or delete them",
        )


def _other_entries(folder: Location) -> Iterator[Location]:
    """All that is not ours at the top; and further down, what is named as a set or a view."""
    for name in filterfalse(atomic.is_temporary, folder.entries()):
        if name not in (MANIFEST, SPARE, VERSIONS_FOLDER) and not SUBFOLDER.fullmatch(name):
            yield (entry := folder.child(name))
            if not sets_among([name]) and entry.is_folder():
                below = entry.child("**").matches()
                yield from (each for each in below if each.name.lower().endswith(_SUFFIXES))


def _prune_history(
    folder: ShardFolder, history: History, keep: int, progress: Progress | None
) -> None:
    with folder.history_job(history) as job:
        rewriter, lease = _Rewriter(job), Lease(lease_folder(job.folder))
        rewriter.cleaned(_newest(history, keep), progress)
        try:
            lease.acquire(waits=True)
            if not claims.begin_commit(job.subfolder):
                raise job.overtaken()
            ended = _wait_for_commits(job)
            kept = _newest(history := job.history(), keep)
            rowmaps = rewriter.cleaned(kept, None)
            _replace_manifests(job, history, kept, rowmaps, lease)
            _remove_unlisted(job, history, kept, rowmaps, ended, lease)
            lease.release()
        except BaseException:
            lease.release()
            raise


def _prune_plain(history: History) -> None:
    """A set without a history uses all its shards, so only what failed jobs left can go."""
    lock = claims.folder_lock(history.folder)
    try:
        claims.acquire(lock, history.folder, sync=False)
        remove_leftovers(history, lock)
    finally:
        lock.release()


def _newest(history: History, keep: int) -> list[VersionManifest]:
    threads = history.folder.request_threads
    try:
        return list(ordered_map(history.manifest, history.numbers[-keep:], threads))
    except CorruptFileError:
        with concerning("nothing was pruned, as the files of a kept version are not known"):
            raise


def _wait_for_commits(job: HistoryJob) -> list[str]:
    """The subfolders of the jobs that have ended. Those that still run cannot commit for now."""

    def has_ended(name: str) -> bool:
        subfolder = job.folder.child(name)
        while claims.COMMITTING in (entries := subfolder.entries()):
            if claims.revoke(subfolder, None):
                return True
            if holder_of(subfolder, entries) == Holder.SILENT:
                raise LockedError(
                    f"the job that wrote {subfolder.name} stopped in the middle of its commit, and "
                    "may yet go on, so nothing was pruned",
                    "try again in an hour",
                )
            back_off()
        # The job of an empty subfolder may be just about to take its lease.
        has_only_shards = bool(entries) and all(map(cleanup.SHARD.fullmatch, entries))
        return has_only_shards or claims.revoke(subfolder, None)

    names = set(subfolders_in(job.folder)) - {job.subfolder.base_name}
    ended = ordered_map(has_ended, names, job.folder.request_threads)
    return [name for name, is_over in zip(names, ended, strict=True) if is_over]


def _replace_manifests(
    job: HistoryJob,
    history: History,
    kept: list[VersionManifest],
    rowmaps: list[RowMap],
    lease: Lease,
) -> None:
    """After any of these writes, every version opens: the old files are all still there."""
    for manifest, rowmap in zip(kept, rowmaps, strict=True):
        if rowmap is not manifest.rowmap or manifest is kept[-1]:
            head = msgspec.structs.replace(manifest.head, oldest=kept[0].head.number)
            data = VersionManifest(head, rowmap).encode()
            lease.check()
            job.write(history.location_of(head.number), data)
    if kept:
        job.write(job.folder.child(MANIFEST), data)


def _remove_unlisted(
    job: HistoryJob,
    history: History,
    kept: list[VersionManifest],
    rowmaps: list[RowMap],
    subfolders: list[str],
    lease: Lease,
) -> None:
    oldest = kept[0].head.number if kept else 1
    pruned = [version_name(number) for number in history.listed_numbers if number < oldest]
    half_written = filter(atomic.is_temporary, history.versions_folder.entries())
    cleanup.remove(history.versions_folder, [*pruned, *half_written])
    cleanup.remove(job.folder, [SPARE, atomic.staging_name(MANIFEST), atomic.staging_name(SPARE)])
    listed = names_by_subfolder({file for rowmap in rowmaps for file in rowmap.files})

    def clear(name: str) -> None:
        lease.check()
        cleanup.remove_subfolder(job.folder.child(name), listed.get(name, ()))

    run_all(clear, subfolders, job.folder.request_threads)
    own = set(filter(cleanup.SHARD.fullmatch, job.subfolder.entries()))
    cleanup.remove(job.subfolder, own - listed[job.subfolder.base_name])


class _Piece(NamedTuple):
    """A new file, and the rows of an old one that it holds."""

    file: ListedFile
    rows: Ranges


class _Rewriter:
    def __init__(self, job: HistoryJob) -> None:
        self._store, self._writer = ShardStore(job.folder, job.context), FileWriter(job)
        self._schemas: dict[ListedFile, Schema] = {}
        self._written: dict[Hashable, ListedFile] = {}

    def cleaned(self, kept: Sequence[VersionManifest], progress: Progress | None) -> list[RowMap]:
        """Row maps of the same versions, whose files hold nothing else."""
        rowmaps = [manifest.rowmap for manifest in kept]
        used, names = _used_rows(rowmaps), _Names.of(each.schema for each in rowmaps)
        unread = [file for file in used if file not in self._schemas]
        threads = self._store.folder.request_threads
        found = ordered_map(lambda file: self._open(file).schema, unread, threads)
        self._schemas.update(zip(unread, found, strict=True))
        plans = {
            file: list(_parts_to_keep(self._schemas[file], used[file], names.classes))
            for file in used
            if _holds_more(file, self._schemas[file], used[file], names)
        }
        moved = defaultdict[ListedFile, dict[Key, _Piece]](dict)
        with Meter(progress, sum(file.rows for file in plans)) as meter:
            for file, parts in plans.items():
                for keys, schema, rows in parts:
                    piece = _Piece(self._rewritten(file, schema, rows), rows)
                    moved[file] |= dict.fromkeys(keys, piece)
                meter.advance(file.rows)
        return [_relocated(rowmap, moved, used) for rowmap in rowmaps]

    def _open(self, file: ListedFile) -> Source:
        return self._store.deferred(file, Schema()).opened()

    def _rewritten(self, file: ListedFile, schema: Schema, rows: Ranges) -> ListedFile:
        if (key := (file, schema, rows)) not in self._written:
            source = spliced(Concat([self._open(file)], schema), rows)
            self._written[key] = self._writer.write(source, Meter())
        return self._written[key]


class _Names(NamedTuple):
    """What some schemas hold that may have to be erased."""

    classes: set[str | int]
    attrs: set[tuple[str, bytes]]

    @classmethod
    def of(cls, schemas: Iterable[Schema]) -> "_Names":
        distinct = set(schemas)
        classes = {name for s in distinct for each in s.fields for name in each.classes or ()}
        return cls(classes, {attr for schema in distinct for attr in _attrs_of(schema)})

    def cover(self, schema: Schema) -> bool:
        has_all = all(field.with_only_classes(self.classes) == field for field in schema.fields)
        return has_all and self.attrs.issuperset(_attrs_of(schema))


def _attrs_of(schema: Schema) -> set[tuple[str, bytes]]:
    return {(name, messagepack.canonical(value)) for name, value in schema.attrs.items()}


def _used_rows(rowmaps: list[RowMap]) -> dict[ListedFile, _Used]:
    """What these row maps use of each file.

    The rows of all files are numbered end to end, to avoid a loop over each file of each version.
    """
    files = list(dict.fromkeys(file for rowmap in rowmaps for file in rowmap.files))
    edges, all_rows = edges_of(files), defaultdict[Key, set[Ranges]](set)
    starts = dict(zip(files, edges.tolist(), strict=False))
    for placement in (each for rowmap in rowmaps for each in placements_of(rowmap) if each.files):
        moves, numbers = placement.by_file()
        firsts = np.array([starts[file] for file in placement.files])[numbers]
        rows = Ranges.joined(firsts + moves.rows, moves.counts)
        for key in placement.keys.values():
            all_rows[key].add(rows)
    used = defaultdict[ListedFile, _Used](dict)
    for key, some in all_rows.items():
        moves, numbers = Moves.to(Ranges.covering(some)).cut(edges)
        for number, own in moves.grouped(numbers):
            used[files[number]][key] = Ranges(own.rows, own.counts)
    return dict(used)


def _holds_more(file: ListedFile, schema: Schema, used: _Used, names: _Names) -> bool:
    """A mask goes with its values, so it counts only if no row of it is used."""
    return (
        any(key not in used for key in schema.columns)
        or any(len(used[key]) < file.rows for key in schema.columns if key.kind != "mask")
        or not names.cover(schema)
    )


def _parts_to_keep(
    schema: Schema, used: _Used, classes: Container[str | int]
) -> Iterator[tuple[list[Key], Schema, Ranges]]:
    """For the fields of which the same rows are used: their keys, a schema, and those rows."""
    together = defaultdict[Ranges, list[Key]](list)
    for key in used:
        whole = [key] if key == METADATA else [Key(kind, key.field) for kind in ("values", "mask")]
        together[Ranges.covering(used[each] for each in whole if each in used)].append(key)
    for rows, keys in together.items():
        fields = tuple(
            replace(field, mask=field.mask if field.mask_key in keys else None)
            for field in schema.fields
            if field.values_key in keys or field.mask_key in keys
        )
        has_metadata = METADATA in keys and (schema.has_metadata or not fields)
        trimmed = tuple(field.with_only_classes(classes) for field in fields)
        yield keys, Schema(trimmed, has_metadata), rows


def _relocated(
    rowmap: RowMap, moved: dict[ListedFile, dict[Key, _Piece]], used: Container[ListedFile]
) -> RowMap:
    if all(file in used and file not in moved for file in rowmap.files):
        return rowmap
    placements = [new for old in placements_of(rowmap) for new in _relocate(old, moved)]
    return rowmap_of(rowmap.schema, rowmap.length, placements)


def _relocate(old: Placement, moved: dict[ListedFile, dict[Key, _Piece]]) -> Iterator[Placement]:
    moves, numbers = old.by_file()
    has_moved = np.array([file in moved for file in old.files] or [False])[numbers]
    if not has_moved.all():
        stayed = moves._replace(rows=moves.rows + edges_of(old.files)[numbers])
        yield old._replace(moves=stayed.at(~has_moved))
    for number, own in moves.at(has_moved).grouped(numbers[has_moved]):
        by_piece = defaultdict[_Piece, dict[Key, Key]](dict)
        for key, own_key in old.keys.items():
            by_piece[moved[old.files[number]][own_key]][key] = own_key
        for (file, rows), keys in by_piece.items():
            yield Placement(keys, [file], own._replace(rows=rows.positions_of(own.rows)))
