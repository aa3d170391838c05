"""Shard sets as a format: opening one, and telling its files from sets of their own."""

import errno
from collections.abc import Sequence
from contextlib import suppress

from mds.base.errors import CorruptFileError, OccupiedError, RefusedError, SchemaError, warn
from mds.core.display import counted
from mds.sources.base import Source
from mds.storage.io.locations import Location
from mds.storage.io.searches import is_data_name
from mds.storage.read.context import ReadContext
from mds.storage.read.format import Format, Salvage
from mds.storage.rowmaps.snapshot import Snapshot
from mds.storage.shards import damage
from mds.storage.shards.history import VERSIONS_FOLDER, History
from mds.storage.shards.manifest import MANIFEST, SPARE, SUBFOLDER
from mds.storage.shards.opening import snapshot_of


class ShardsFormat(Format):
    marker = MANIFEST

    def open(self, location: Location, context: ReadContext) -> list[Snapshot] | None:
        history = _history_at(location, context)
        if not (history and (manifest := history.newest())):
            return None
        _warn_of_ignored_sets(location)
        return [snapshot_of(location, manifest, context)]

    def open_version(
        self, location: Location, context: ReadContext, version: int | str
    ) -> Snapshot | None:
        if location.is_stream():
            return None
        history = History(location, context)
        manifest = history.manifest(history.number_of(version))
        return snapshot_of(location, manifest, context, newest=history.numbers[-1])

    def stored_files(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        if not ((history := _history_at(location, context)) and history.numbers):
            return None
        _warn_of_ignored_sets(location)
        return list(damage.all_files(history))

    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        return None if location.is_stream() else damage.salvage(location, context)

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:
        if has_sets:
            return
        history = History(folder, ReadContext())
        if VERSIONS_FOLDER in entries and MANIFEST not in entries and history.listed_numbers:
            raise CorruptFileError(
                f"{folder.name}: its {MANIFEST} is missing, though it is only a copy",
                f"copy {history.location_of(history.listed_numbers[-1]).name} to that name",
            )
        if SPARE in entries:
            raise damage.lost_manifest(folder)
        if any(map(SUBFOLDER.fullmatch, entries)):
            raise _unfinished(folder.name)

    def check_new_entry(self, location: Location) -> None:
        folder = location.parent()
        with suppress(PermissionError):  # Some keys may only write.
            if folder.child(MANIFEST).exists() and not location.exists():
                raise SchemaError(
                    f"{folder.name} is a shard set, which would not include {location.base_name}",
                    "save it elsewhere, or add its rows with mds.append",
                )
            if SUBFOLDER.fullmatch(folder.base_name) and location.exists():
                history = History(folder.parent(), ReadContext())
                if history.is_kept:
                    raise SchemaError(
                        f"{location.name} is part of a history, whose files never change",
                        f"open the folder {history.folder.name}, and commit the changed set to it",
                    )

    def check_new_file(self, location: Location) -> None:
        """A disk refuses by itself. An object store would keep both, and one would be hidden."""
        if location.local_path or location.is_stream():
            return
        with suppress(PermissionError):
            if location.child(MANIFEST).exists():
                raise OccupiedError(
                    f"{location.name} is a shard set, which a file does not replace",
                    "give the file a name of its own, or make the set a version there with commit",
                )

    def without_unfinished(self, found: list[Location], context: ReadContext) -> list[Location]:
        """Drop shards that no manifest names. If they are all that matched, raise."""
        folders = {folder.name: folder for folder in (each.parent() for each in found)}
        uncommitted = {
            name
            for name, folder in folders.items()
            if SUBFOLDER.fullmatch(folder.base_name) and not _is_committed(folder, context)
        }
        if uncommitted and len(uncommitted) == len(folders):
            raise _unfinished(min(uncommitted))
        return [each for each in found if each.parent().name not in uncommitted]


def _history_at(location: Location, context: ReadContext) -> History | None:
    if location.is_stream():
        return None
    history = History(location, context)
    return None if history.own_manifest is None else history


def _is_committed(subfolder: Location, context: ReadContext) -> bool:
    history = History(subfolder.parent(), context)
    if history.is_kept:
        raise SchemaError(
            f"{subfolder.name} is part of a history, whose files also hold rows that were since "
            "dropped or corrected",
            f"open the folder {history.folder.name}",
        )
    manifest = history.plain_manifest()
    return manifest is not None and manifest.subfolder == subfolder.base_name


def sets_among(entries: list[str]) -> list[str]:
    return [name for name in entries if is_data_name(name, (".mds", ".zarr"))]


def _warn_of_ignored_sets(folder: Location) -> None:
    with suppress(RefusedError):
        if folder.is_listable and (names := sets_among(folder.entries())):
            others = f" and {counted(len(names) - 1, 'other file')}" if names[1:] else ""
            warn(
                f"Ignoring {min(names)}{others}: {folder.child(MANIFEST).name} does not list "
                f"{'them' if others else 'it'}"
            )


def _unfinished(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"Only an unfinished shard set is here: no {MANIFEST} names these shards, so their job is "
        "still running, failed or was killed; wait for it, or run it again",
        name,
    )
