"""Writing to a shard set: files in a new subfolder, from any number of workers, then one commit."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from mds.base.errors import OccupiedError, SourceChangedError
from mds.base.progress import Meter
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.checkouts import Checkouts
from mds.storage.binary.encoder import begin_file
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.limits import check_writable
from mds.storage.read.context import ReadContext
from mds.storage.shards.history import History
from mds.storage.shards.manifest import MANIFEST, SUBFOLDER, Shard, ShardManifest, shard_name
from mds.storage.zarr.manifest import ROOT as ZARR_ROOT


class JobInputs(NamedTuple):
    """What a job reads, which may lie in the folder that it writes to."""

    file_names: list[str]
    checkouts: Checkouts

    @classmethod
    def of(cls, source: Source) -> JobInputs:
        return cls(source.file_names(), source.checkouts)


@dataclass(frozen=True)
class ShardJob(ABC):
    """One write to a shard set. Workers get a copy, and write their shards through it.

    Each file appears atomically, so a task may safely run twice.
    """

    folder: Location
    subfolder: Location
    encoding: Encoding
    sync: bool
    context: ReadContext

    def spill(self, number: int) -> Location:
        """A temporary file of a shuffle."""
        return self.subfolder.child(f"{number:05}.spill")

    def write_shard(
        self, number: int, schema: Schema, parts: Iterable[Source], meter: Meter | None = None
    ) -> Shard:
        check_writable(schema)
        with self.subfolder.child(shard_name(number)).replacing(self.sync) as sink:
            encoder = begin_file(sink, self.encoding, schema)
            for part in parts:
                encoder.add_source(part, meter or Meter())
            trailer = encoder.finish(schema)
        return Shard(number, trailer.rows, trailer.hex_digest)

    def commit(
        self, schemas: list[Schema], shards: Iterable[Shard], version: str | None = None
    ) -> None:
        """Make these shards the folder's set. `version` names their rows, if they had a name."""
        in_order = sorted(shards, key=lambda shard: shard.number)
        self._commit(ShardManifest(self.subfolder.base_name, schemas, in_order), version)

    @abstractmethod
    def _commit(self, manifest: ShardManifest, version: str | None) -> None: ...

    def history(self) -> History:
        """The folder as it is now."""
        return History(self.folder, self.context).again()

    def write(self, location: Location, data: bytes) -> None:
        """Write or replace a manifest atomically."""
        with location.replacing(self.sync) as sink:
            sink.write(data)

    def require_written(self, names: Iterable[str]) -> None:
        if missing := set(names) - set(self.subfolder.entries()):
            raise SourceChangedError(
                f"{self.subfolder.child(min(missing)).name} was written, but is not there",
                "use storage that all workers share",
            )

    def overtaken(self) -> SourceChangedError:
        return SourceChangedError(
            f"another job has written to {self.folder.name} since this one began, so this one "
            "changed nothing",
            "run one job at a time in a folder",
        )


def new_subfolder(folder: Location) -> Location:
    return folder.child(f"mds-shards-{os.urandom(8).hex()}")


def subfolders_in(folder: Location) -> list[str]:
    """The names of the subfolders that jobs have made."""
    return list(filter(SUBFOLDER.fullmatch, folder.entries()))


def require_usable(folder: Location) -> None:
    folder.require_writable()
    try:
        entries = folder.entries()
        # An object store lists a file as its own only entry.
        is_file = entries == [folder.base_name] and not folder.child(entries[0]).exists()
    except NotADirectoryError:
        entries, is_file = [], True
    if is_file or ZARR_ROOT in entries:
        raise OccupiedError(
            f"{folder.name} is a file or a Zarr store", "give the shard set a folder of its own"
        )
    folder.child(MANIFEST).require_writable()
