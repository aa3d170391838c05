"""Writing a shard set: files in a new subfolder, from any number of workers, then one commit."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

from mds.base.errors import CorruptFileError, MdsError, OccupiedError, SourceChangedError
from mds.base.progress import Meter
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.storage.binary.encoder import begin_file
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.limits import SPARE_FROM_BYTES, Limits, check_writable
from mds.storage.shards import claims, cleanup
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    SUBFOLDER,
    Shard,
    ShardManifest,
    committed_subfolder,
    shard_name,
)
from mds.storage.zarr.manifest import ROOT as ZARR_ROOT


@dataclass(frozen=True)
class ShardJob:
    """One write of a shard set. Workers get a copy, and write their shards through it.

    Each file appears atomically, so a task may safely run twice.
    """

    folder: Location
    subfolder: Location
    encoding: Encoding
    sync: bool
    limits: Limits
    replaces: str | None
    """The subfolder of the set that was there when the job began."""

    def spill(self, number: int) -> Location:
        """A temporary file of a shuffle."""
        return self.subfolder.child(f"{number:05}.spill")

    def write_shard(self, number: int, schema: Schema, parts: Iterable[Source]) -> Shard:
        check_writable(schema)
        with self.subfolder.child(shard_name(number)).replacing(self.sync) as sink:
            encoder = begin_file(sink, self.encoding, schema)
            for part in parts:
                encoder.add_source(part, Meter())
            trailer = encoder.finish(schema)
        return Shard(number, trailer.rows, trailer.hex_digest)

    def commit(self, schemas: list[Schema], shards: Iterable[Shard]) -> None:
        """Make these shards the folder's set, and delete the set that they replace."""
        in_order = sorted(shards, key=lambda shard: shard.number)
        self._publish(ShardManifest(self.subfolder.base_name, schemas, in_order))
        # The job has succeeded, whatever cannot be deleted now, such as a shard that a reader has
        # open on Windows. The next job deletes it.
        with suppress(OSError):
            cleanup.remove_scratch(self.subfolder)
            if self.replaces:
                cleanup.remove_subfolder(self.folder.child(self.replaces))

    def _publish(self, manifest: ShardManifest) -> None:
        """Check that this job may still commit, and replace the manifest. It deletes no shard."""
        files = [self.subfolder.child(shard_name(shard.number)) for shard in manifest.shards]
        is_still_ours = claims.begin_commit(self.subfolder)
        if not is_still_ours or _committed(self.folder, self.limits) != self.replaces:
            raise SourceChangedError(
                f"another job has written to {self.folder.name} since this one began, so this one "
                "changed nothing",
                "run one job at a time in a folder",
            )
        present = set(self.subfolder.entries())
        for file in files:
            if file.base_name not in present:
                raise SourceChangedError(
                    f"{file.name} was written, but is not there",
                    "use storage that all workers share",
                )
        encoded = manifest.encode()
        sizes = accumulate((file.file().size() for file in files), initial=len(encoded))
        is_large = any(size >= SPARE_FROM_BYTES for size in sizes)
        # Delete the spare first, so that it never names a set that is gone.
        self.folder.child(SPARE).remove()
        for name in [MANIFEST, SPARE] if is_large else [MANIFEST]:
            with self.folder.child(name).replacing(self.sync) as sink:
                sink.write(encoded)


def _committed(folder: Location, limits: Limits) -> str | None:
    """The subfolder that the manifest names, or None if the manifest is missing or damaged."""
    with suppress(CorruptFileError):
        return committed_subfolder(folder, limits)
    return None


@contextmanager
def new_job(
    folder: Location, encoding: Encoding, sync: bool, limits: Limits, inputs: Iterable[str]
) -> Iterator[ShardJob]:
    """Lock the folder, and start a job in a new subfolder. On an error, delete that subfolder.

    The subfolders of killed jobs are deleted first, except those that hold files of `inputs`.
    """
    _require_usable(folder)
    subfolder = folder.child(f"mds-shards-{os.urandom(8).hex()}")
    lock = claims.folder_lock(folder)
    try:
        claims.acquire(lock, folder, sync)
        others = set(filter(SUBFOLDER.fullmatch, folder.entries()))
        others -= {os.path.basename(os.path.dirname(name)) for name in inputs}
        revoked = [name for name in others if claims.revoke(folder.child(name), lock)]
        cleanup.remove_uncommitted(folder, revoked, limits)
        replaces = _committed(folder, limits)
        claims.begin(subfolder, sync)
        yield ShardJob(folder, subfolder, encoding, sync, limits, replaces)
        lock.release()
    except BaseException:
        with suppress(OSError, MdsError):  # The next job tries again.
            cleanup.remove_uncommitted(folder, [subfolder.base_name], limits)
        lock.release()
        raise


def _require_usable(folder: Location) -> None:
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
