"""A shard set as sources, each of which opens and checks its file when it is first read."""

import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mds.core.errors import CorruptFileError
from mds.core.schema import Schema
from mds.core.source import Source
from mds.storage.binary.reader import BinaryFile
from mds.storage.cache import Session
from mds.storage.files import changed
from mds.storage.limits import Limits
from mds.storage.places import Place
from mds.storage.shards.manifest import (
    NAME,
    SPARE,
    SUBFOLDER,
    Manifest,
    Shard,
    committed_subfolder,
    read_manifest,
    shard_name,
)
from mds.storage.stored import Deferred

_WAY_OUT = "restore it from a copy, or write the shard set again"


class MissingShardError(CorruptFileError, FileNotFoundError):
    """A manifest names a shard that is not there."""


def open_shards(folder: Place, session: Session) -> list[Source]:
    return [*shards_of(folder, read_manifest(folder, session.limits), session)]


def shards_of(folder: Place, manifest: Manifest, session: Session) -> list[Deferred]:
    opened, subfolder = (
        _Opened(folder, manifest.subfolder, session),
        folder.child(manifest.subfolder),
    )
    sources: list[Deferred] = []
    for shard in manifest.shards:
        schema, name = (
            manifest.schemas[shard.schema],
            f"{subfolder.name}/{shard_name(shard.number)}",
        )
        opener = partial(opened.shard, shard, schema)
        sources.append(Deferred(opener, name, schema, shard.rows, folder.access))
    sources[0].verify_also = opened.verify_spare
    return sources


@dataclass(frozen=True)
class _Opened:
    """A shard set without its list of shards, so that one shard pickles without the others."""

    folder: Place
    subfolder: str
    session: Session

    def verify_spare(self) -> None:
        manifest, spare = self.folder.read_children([NAME, SPARE])
        if spare not in (None, manifest):
            raise CorruptFileError(
                f"{self.folder.child(SPARE).name}: this copy of the manifest is damaged, though "
                f"the data is whole; copy {NAME} over it"
            )

    def shard(self, shard: Shard, schema: Schema) -> BinaryFile:
        place = self.folder.child(self.subfolder).child(shard_name(shard.number))
        try:
            file = BinaryFile(place.file(), place, self.session)
        except FileNotFoundError:
            if committed_subfolder(self.folder, self.session.limits) != self.subfolder:
                raise changed(self.folder.name) from None
            raise MissingShardError(f"{place.name}: this shard is missing; {_WAY_OUT}") from None
        if (file.digest, file.length, file.schema) != (shard.digest, shard.rows, schema):
            raise CorruptFileError(
                f"{place.name}: this shard is stale or swapped: it has {file.length:,} rows and "
                f"the digest {file.digest}, but {NAME} lists {shard.rows:,} and "
                f"{shard.digest!r:.20}; {_WAY_OUT}"
            )
        return file


def without_unfinished(places: Sequence[Place], limits: Limits) -> list[Place]:
    """Leave out the shards that no manifest names. It is an error if nothing else is there."""
    parents = {os.path.dirname(place.name): place for place in places}
    stray = {
        name
        for name, place in parents.items()
        if SUBFOLDER.fullmatch(subfolder := os.path.basename(name))
        and committed_subfolder(_parent(_parent(place)), limits) != subfolder
    }
    if stray and len(stray) == len(parents):
        raise unfinished(min(stray))
    return [place for place in places if os.path.dirname(place.name) not in stray]


def _parent(place: Place) -> Place:
    return replace(place, name=os.path.dirname(place.name))  # type: ignore[type-var]


def unfinished(name: str) -> FileNotFoundError:
    return FileNotFoundError(
        errno.ENOENT,
        f"Only an unfinished shard set is here: no {NAME} names these shards, so their job is "
        "still running, failed or was killed; wait for it, or run it again",
        name,
    )
