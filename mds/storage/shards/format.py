"""Opening and salvaging a shard set. A `Job` writes one."""

import errno
from contextlib import suppress

from mds.base.errors import CorruptFileError, FormatError, RefusedError, SchemaError, warn
from mds.sources.merging import merged
from mds.storage.binary.salvage import salvage
from mds.storage.io.locations import Location
from mds.storage.layout.errors import UNREADABLE_MANIFEST
from mds.storage.layout.limits import Limits
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred
from mds.storage.read.format import Format, Salvage
from mds.storage.read.stored import Stored
from mds.storage.shards.manifest import (
    NAME,
    SPARE,
    SUBFOLDER,
    ShardManifest,
    committed_subfolder,
    read_manifest,
    shard_name,
)
from mds.storage.shards.reader import shards_of


class ShardsFormat(Format):
    marker = NAME

    def open(self, location: Location, context: ReadContext) -> list[Deferred] | None:
        if (manifest := _manifest_if_present(location, context.limits, NAME)) is None:
            return None
        if location.is_listable:
            _warn_of_other_sets(location)
        return shards_of(location, manifest, context)

    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        if (manifest := _manifest_or_spare(location, context.limits)) is None:
            return None
        readable: list[tuple[int, Stored]] = []
        first, subfolder = 0, location.child(manifest.subfolder)
        for shard in manifest.shards:
            with suppress(CorruptFileError, FormatError, FileNotFoundError):
                found = salvage(subfolder.child(shard_name(shard.number)).file(), context)
                schema = manifest.schemas[shard.schema]
                is_alike = found.rows == shard.rows and found.schema == schema
                if is_alike and found.digest in (None, shard.digest):
                    readable += [(first + start, source) for start, source in found.readable]
            first += shard.rows
        return Salvage(merged(shards_of(location, manifest, context)).schema, readable, first)

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:
        if SPARE in entries and not has_sets:
            raise CorruptFileError(
                f"{folder.name}: its {NAME} is missing",
                "restore it from a copy, or save the set elsewhere with `mds recover`",
            )
        if any(map(SUBFOLDER.fullmatch, entries)) and not has_sets:
            raise _unfinished(folder.name)

    def check_new_entry(self, location: Location) -> None:
        folder = location.parent()
        with suppress(PermissionError):  # Some keys may only write.
            if folder.child(NAME).exists() and not location.exists():
                raise SchemaError(
                    f"{folder.name} is a shard set, which would not include {location.base_name}",
                    "save it elsewhere; to add its rows, reshard a list of both into the folder",
                )

    def without_unfinished(self, found: list[Location], context: ReadContext) -> list[Location]:
        """Drop shards that no manifest names. If they are all that matched, raise."""
        folders = {folder.name: folder for folder in (each.parent() for each in found)}
        stray = {
            name
            for name, folder in folders.items()
            if SUBFOLDER.fullmatch(folder.base_name)
            and committed_subfolder(folder.parent(), context.limits) != folder.base_name
        }
        if stray and len(stray) == len(folders):
            raise _unfinished(min(stray))
        return [each for each in found if each.parent().name not in stray]


def _warn_of_other_sets(folder: Location) -> None:
    with suppress(RefusedError):
        names = [name for name in folder.entries() if name.lower().endswith((".mds", ".zarr"))]
        if names := [name for name in names if name[0] != "."]:
            warn(
                f"{folder.name!r} is a shard set, so {min(names)!r} and its like in it are not read"
            )


def _manifest_if_present(folder: Location, limits: Limits, name: str) -> ShardManifest | None:
    with suppress(FileNotFoundError, IsADirectoryError):
        return read_manifest(folder, limits, name)
    return None


def _manifest_or_spare(folder: Location, limits: Limits) -> ShardManifest | None:
    try:
        manifest = _manifest_if_present(folder, limits, NAME)
    except UNREADABLE_MANIFEST:
        if (manifest := _manifest_if_present(folder, limits, SPARE)) is None:
            raise
    return manifest or _manifest_if_present(folder, limits, SPARE)


def _unfinished(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"Only an unfinished shard set is here: no {NAME} names these shards, so their job is "
        "still running, failed or was killed; wait for it, or run it again",
        name,
    )
