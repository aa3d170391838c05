"""Opening and salvaging a shard set. Each shard is opened and checked when it is first read."""

import errno
from contextlib import suppress
from dataclasses import dataclass, replace

from mds.base.errors import CorruptFileError, FormatError, RefusedError, SchemaError, warn
from mds.base.pickling import picklable
from mds.core.display import counted
from mds.core.merge.attrs import UnitedAttrs
from mds.core.schema import Schema
from mds.sources.merging import merged
from mds.storage.binary.files import BinaryFile
from mds.storage.binary.salvage import salvage
from mds.storage.io.locations import Location
from mds.storage.io.readers import source_changed
from mds.storage.layout.errors import UNREADABLE_MANIFEST
from mds.storage.layout.limits import Limits
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.read.format import Format, Salvage
from mds.storage.read.stored import Stored
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    SUBFOLDER,
    Shard,
    ShardManifest,
    committed_subfolder,
    read_manifest,
    shard_name,
)

_REMEDY = "restore it from a copy, write the shard set again, or save the rest with `mds recover`"


class ShardsFormat(Format):
    marker = MANIFEST

    def open(self, location: Location, context: ReadContext) -> list[Deferred] | None:
        if (manifest := read_manifest(location, context.limits)) is None:
            return None
        if location.is_listable:
            _warn_of_ignored_sets(location)
        return _shards_of(location, manifest, context)

    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        if (manifest := _manifest_or_spare(location, context.limits)) is None:
            return None
        readable: list[tuple[int, Stored]] = []
        first, subfolder = 0, location.child(manifest.subfolder)
        for shard in manifest.shards:
            with suppress(CorruptFileError, FormatError, FileNotFoundError):
                found = salvage(subfolder.child(shard_name(shard.number)).file(), context)
                schema = manifest.schemas[shard.schema]
                is_expected = found.rows == shard.rows and found.schema == schema
                if is_expected and found.digest in (None, shard.digest):
                    readable += [(first + start, source) for start, source in found.readable]
            first += shard.rows
        return Salvage(merged(_shards_of(location, manifest, context)).schema, readable, first)

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:
        if SPARE in entries and not has_sets:
            raise CorruptFileError(
                f"{folder.name}: its {MANIFEST} is missing",
                "restore it from a copy, or save the set elsewhere with `mds recover`",
            )
        if any(map(SUBFOLDER.fullmatch, entries)) and not has_sets:
            raise _unfinished(folder.name)

    def check_new_entry(self, location: Location) -> None:
        folder = location.parent()
        with suppress(PermissionError):  # Some keys may only write.
            if folder.child(MANIFEST).exists() and not location.exists():
                raise SchemaError(
                    f"{folder.name} is a shard set, which would not include {location.base_name}",
                    "save it elsewhere; to add its rows, reshard a list of both into the folder",
                )

    def without_unfinished(self, found: list[Location], context: ReadContext) -> list[Location]:
        """Drop shards that no manifest names. If they are all that matched, raise."""
        folders = {folder.name: folder for folder in (each.parent() for each in found)}
        uncommitted = {
            name
            for name, folder in folders.items()
            if SUBFOLDER.fullmatch(folder.base_name)
            and committed_subfolder(folder.parent(), context.limits) != folder.base_name
        }
        if uncommitted and len(uncommitted) == len(folders):
            raise _unfinished(min(uncommitted))
        return [each for each in found if each.parent().name not in uncommitted]


def _warn_of_ignored_sets(folder: Location) -> None:
    with suppress(RefusedError):
        names = [name for name in folder.entries() if name.lower().endswith((".mds", ".zarr"))]
        if names := [name for name in names if name[0] != "."]:
            others = f" and {counted(len(names) - 1, 'other file')}" if names[1:] else ""
            warn(
                f"Ignoring {min(names)}{others}: {folder.child(MANIFEST).name} does not list "
                f"{'them' if others else 'it'}"
            )


def _manifest_or_spare(folder: Location, limits: Limits) -> ShardManifest | None:
    try:
        manifest = read_manifest(folder, limits)
    except UNREADABLE_MANIFEST:
        if (manifest := read_manifest(folder, limits, SPARE)) is None:
            raise
    return manifest or read_manifest(folder, limits, SPARE)


def _unfinished(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"Only an unfinished shard set is here: no {MANIFEST} names these shards, so their job is "
        "still running, failed or was killed; wait for it, or run it again",
        name,
    )


class MissingShardError(CorruptFileError, FileNotFoundError):
    """A manifest names a shard that is not there."""


def _shards_of(folder: Location, manifest: ShardManifest, context: ReadContext) -> list[Deferred]:
    subfolder, sources = folder.child(manifest.subfolder), list[Deferred]()
    agreed = _with_agreed_attrs(manifest)
    for shard in manifest.shards:
        schema, is_first = manifest.schemas[shard.schema], not sources
        opener = ShardOpener(subfolder, shard, schema, context, is_first)
        name = f"{subfolder.name}/{shard_name(shard.number)}"
        sources.append(Deferred(opener, name, agreed[shard.schema], shard.rows, folder.access))
    return sources


def _with_agreed_attrs(manifest: ShardManifest) -> list[Schema]:
    """The schemas without the attrs in which shards disagree, as the format allows them to."""
    schemas = list(manifest.schemas)
    used = {schemas[shard.schema].encoded_attrs: "" for shard in manifest.shards if shard.rows}
    if len(used) < 2:
        return schemas
    attrs = UnitedAttrs(drop=True).united_with(used).encoded()
    return [replace(schema, encoded_attrs=attrs) for schema in schemas]


@picklable
@dataclass(frozen=True, slots=True)
class ShardOpener(Opener):
    subfolder: Location
    shard: Shard
    schema: Schema
    context: ReadContext
    verifies_spare: bool

    def identity(self) -> str:
        return self.shard.digest

    def open(self) -> BinaryFile:
        shard, folder = self.shard, self.subfolder.parent()
        location = self.subfolder.child(shard_name(shard.number)).versioned(shard.digest)
        try:
            file = BinaryFile(location.file(), location, self.context)
        except (FileNotFoundError, IsADirectoryError):
            if committed_subfolder(folder, self.context.limits) != self.subfolder.base_name:
                raise source_changed(folder.name) from None
            raise MissingShardError(f"{location.name}: this shard is missing", _REMEDY) from None
        if (file.digest, file.length, file.schema) != (shard.digest, shard.rows, self.schema):
            raise CorruptFileError(
                f"{location.name}: this shard is stale or swapped: it has {file.length:,} rows "
                f"and the digest {file.digest}, but {MANIFEST} lists {shard.rows:,} and "
                f"{shard.digest!r:.20}",
                _REMEDY,
            )
        return file

    def verify_related_files(self) -> None:
        if not self.verifies_spare:
            return
        folder = self.subfolder.parent()
        if folder.read_optional(SPARE) not in (None, *folder.read_children([MANIFEST])):
            raise CorruptFileError(
                f"{folder.child(SPARE).name}: this copy of the manifest is damaged, though the "
                "data is whole",
                f"copy {MANIFEST} over it",
            )
