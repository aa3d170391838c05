"""A shard set as sources, each of which opens and checks its file when it is first read."""

from dataclasses import dataclass, replace

from mds.base.errors import CorruptFileError
from mds.base.pickling import picklable
from mds.core.merge.attrs import UnitedAttrs
from mds.core.schema import Schema
from mds.storage.binary.reader import BinaryFile
from mds.storage.io.locations import Location
from mds.storage.io.readers import changed
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred, Opener
from mds.storage.shards.manifest import (
    NAME,
    SPARE,
    Shard,
    ShardManifest,
    committed_subfolder,
    shard_name,
)

_WAY_OUT = "restore it from a copy, write the shard set again, or save the rest with `mds recover`"


class MissingShardError(CorruptFileError, FileNotFoundError):
    """A manifest names a shard that is not there."""


def shards_of(folder: Location, manifest: ShardManifest, context: ReadContext) -> list[Deferred]:
    subfolder, sources = folder.child(manifest.subfolder), list[Deferred]()
    agreed = _with_agreed_attrs(manifest)
    for shard in manifest.shards:
        schema, is_first = manifest.schemas[shard.schema], not sources
        opener = ShardOpener(subfolder, shard, schema, context, is_first)
        name = f"{subfolder.name}/{shard_name(shard.number)}"
        sources.append(Deferred(opener, name, agreed[shard.schema], shard.rows, folder.access))
    return sources


def _with_agreed_attrs(manifest: ShardManifest) -> list[Schema]:
    """The format lets shards disagree in an attr. The set then does not have it."""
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
        location = self.subfolder.child(shard_name(shard.number)).pinned(shard.digest)
        try:
            file = BinaryFile(location.file(), location, self.context)
        except (FileNotFoundError, IsADirectoryError):
            if committed_subfolder(folder, self.context.limits) != self.subfolder.base_name:
                raise changed(folder.name) from None
            raise MissingShardError(f"{location.name}: this shard is missing", _WAY_OUT) from None
        if (file.digest, file.length, file.schema) != (shard.digest, shard.rows, self.schema):
            raise CorruptFileError(
                f"{location.name}: this shard is stale or swapped: it has {file.length:,} rows "
                f"and the digest {file.digest}, but {NAME} lists {shard.rows:,} and "
                f"{shard.digest!r:.20}",
                _WAY_OUT,
            )
        return file

    def verify_surroundings(self) -> None:
        if not self.verifies_spare:
            return
        folder = self.subfolder.parent()
        if folder.read_optional(SPARE) not in (None, *folder.read_children([NAME])):
            raise CorruptFileError(
                f"{folder.child(SPARE).name}: this copy of the manifest is damaged, though the "
                "data is whole",
                f"copy {NAME} over it",
            )
