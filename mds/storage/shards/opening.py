"""A version of a shard set as a source. Each shard is opened and checked when it is first read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, SourceChangedError
from mds.base.pickling import picklable
from mds.core.schema import Schema
from mds.sources.checkouts import Checkout
from mds.storage.binary.files import BinaryFile
from mds.storage.io.locations import Location
from mds.storage.io.readers import source_changed
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.rowmaps.rowmap import ListedFile
from mds.storage.rowmaps.snapshot import FileStore, Snapshot
from mds.storage.shards.history import History
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    Shard,
    VersionManifest,
    shard_name,
    shard_path,
)

_REMEDY = "restore it from a copy, write the shard set again, or save the rest with `mds recover`"


class MissingShardError(CorruptFileError, FileNotFoundError):
    """A manifest names a shard that is not there."""


def snapshot_of(
    folder: Location, manifest: VersionManifest, context: ReadContext, newest: int | None = None
) -> Snapshot:
    """`newest` is the number of the folder's newest version, if that may be another than this."""
    head = manifest.head
    newest = head.number if newest is None else newest
    checkout = Checkout(folder.resolved(), folder.name, head.number, head.version, newest)
    store = ShardStore(folder, context, checkout, manifest.shard_schemas)
    return Snapshot(manifest.rowmap, store, folder.name, head.version)


@picklable
@dataclass(frozen=True)
class ShardStore(FileStore):
    folder: Location
    context: ReadContext
    checkout: Checkout | None = None
    shard_schemas: Mapping[str, Schema] = field(default_factory=dict)

    @cached
    def _subfolders(self) -> dict[str, Location]:
        return {}

    def deferred(self, file: ListedFile, schema: Schema) -> Deferred:
        name, _, base_name = file.path.partition("/")
        if (subfolder := self._subfolders.get(name)) is None:
            subfolder = self._subfolders[name] = self.folder.child(name)
        shard = Shard(int(base_name.partition(".")[0]), file.rows, file.digest)
        is_first = file.path == next(iter(self.shard_schemas), None)
        listed = self.shard_schemas.get(file.path)
        opener = ShardOpener(subfolder, shard, listed, self.context, is_first, self.checkout)
        return Deferred(
            opener, f"{subfolder.name}/{base_name}", schema, file.rows, subfolder.access
        )


@picklable
@dataclass(frozen=True, slots=True)
class ShardOpener(Opener):
    subfolder: Location
    shard: Shard
    schema: Schema | None
    """Only a plain manifest lists it."""
    context: ReadContext
    verifies_spare: bool
    checkout: Checkout | None = None

    def identity(self) -> str:
        return self.shard.digest

    def located(self) -> Location:
        return self.subfolder.child(shard_name(self.shard.number))

    def open(self) -> BinaryFile:
        shard, location = self.shard, self.located()
        file: BinaryFile | None = self.context.open_files.get(location.name)
        try:
            file = file or BinaryFile(location.file(), location, self.context)
        except (FileNotFoundError, IsADirectoryError):
            raise self._why_missing() from None
        is_listed = (file.digest, file.length) == (shard.digest, shard.rows)
        if not is_listed or self.schema not in (None, file.schema):
            raise CorruptFileError(
                f"{location.name}: this shard is stale or swapped: it has {file.length:,} rows "
                f"and the digest {file.digest}, but the manifest lists {shard.rows:,} and "
                f"{shard.digest!r:.20}",
                _REMEDY,
            )
        self.context.open_files[location.name] = file
        return file

    def _why_missing(self) -> Exception:
        folder = self.subfolder.parent()
        history = History(folder, self.context).again()
        # `prune` reads the files of all versions, and so has no checkout.
        numbers = [self.checkout.number] if self.checkout else history.numbers[::-1]
        kept = [number for number in numbers if number in history.numbers]
        path = shard_path(self.subfolder.base_name, self.shard.number)
        if any(file.path == path for n in kept for file in history.manifest(n).rowmap.files):
            return MissingShardError(f"{self.located().name}: this shard is missing", _REMEDY)
        if not (history.is_kept and self.checkout):
            return source_changed(folder.name)
        number = self.checkout.number
        remedy = f"open it again, with version={number}" if kept else "open a version that is left"
        return SourceChangedError(
            f"{folder.name} was pruned after version {number} was opened", remedy
        )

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
