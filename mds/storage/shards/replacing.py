"""The job that replaces a shard set that has no history, and deletes the old one."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

from mds.base.errors import MdsError
from mds.storage.io.atomic import FileLock
from mds.storage.io.leases import Holder, holder_of
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.limits import SPARE_FROM_BYTES
from mds.storage.shards import claims, cleanup
from mds.storage.shards.history import History
from mds.storage.shards.job import ShardJob, new_subfolder, subfolders_in
from mds.storage.shards.manifest import MANIFEST, SPARE, ShardManifest, shard_name


@dataclass(frozen=True)
class ReplacingJob(ShardJob):
    replaces: str | None
    """The subfolder of the set that was there when the job began."""

    def _commit(self, manifest: ShardManifest, version: str | None) -> None:
        self._publish(manifest)
        # The job has succeeded, whatever cannot be deleted now, such as a shard that a reader has
        # open on Windows. The next job deletes it.
        with suppress(OSError):
            cleanup.remove_scratch(self.subfolder)
            if self.replaces:
                cleanup.remove_subfolder(self.folder.child(self.replaces))

    def _publish(self, manifest: ShardManifest) -> None:
        """Check that this job may still commit, and replace the manifest. It deletes no shard."""
        if not claims.begin_commit(self.subfolder):
            raise self.overtaken()
        others = set(subfolders_in(self.folder)) - {manifest.subfolder}
        _require_no_history_job(self.folder, others)
        history = self.history()
        if _committed(history) != self.replaces or history.is_kept:
            raise self.overtaken()
        self.require_written(names := [shard_name(shard.number) for shard in manifest.shards])
        encoded = manifest.encode()
        files = (self.subfolder.child(name).file() for name in names)
        sizes = accumulate((file.size() for file in files), initial=len(encoded))
        is_large = any(size >= SPARE_FROM_BYTES for size in sizes)
        # Delete the spare first, so that it never names a set that is gone.
        self.folder.child(SPARE).remove()
        for name in [MANIFEST, SPARE] if is_large else [MANIFEST]:
            self.write(self.folder.child(name), encoded)


def _committed(history: History) -> str | None:
    """The subfolder that the manifest names, or None if the manifest is missing or damaged."""
    manifest = history.own_manifest
    return manifest.subfolder if isinstance(manifest, ShardManifest) else None


def _require_no_history_job(folder: Location, names: Iterable[str]) -> None:
    """Such a job would make the present set version 1, whose files must then stay."""
    for subfolder in map(folder.child, names):
        with suppress(NotADirectoryError):
            if holder_of(subfolder, subfolder.entries()) == Holder.RUNNING:
                raise claims.another_job(folder)


def remove_leftovers(history: History, lock: FileLock, spared: Collection[str] = ()) -> None:
    """Stop the other jobs, and delete what they and killed ones wrote. The lock must be held."""
    folder = history.folder
    others = [name for name in subfolders_in(folder) if name not in spared]
    revoked = {name for name in others if claims.revoke(folder.child(name), lock)}
    _require_no_history_job(folder, set(others) - revoked)
    cleanup.remove_uncommitted(history, revoked)


@contextmanager
def replacing_job(
    history: History, encoding: Encoding, sync: bool, inputs: Iterable[str]
) -> Iterator[ReplacingJob]:
    """Lock the folder, and start a job in a new subfolder. On an error, delete that subfolder.

    The subfolders of killed jobs are deleted first, except those that hold files of `inputs`.
    """
    folder, subfolder = history.folder, new_subfolder(history.folder)
    lock = claims.folder_lock(folder)
    try:
        claims.acquire(lock, folder, sync)
        remove_leftovers(history, lock, {os.path.basename(os.path.dirname(n)) for n in inputs})
        replaces = _committed(history.again())
        subfolder.make_folder(sync)
        claims.begin(subfolder)
        yield ReplacingJob(folder, subfolder, encoding, sync, history.context, replaces)
        lock.release()
    except BaseException:
        with suppress(OSError, MdsError):  # The next job tries again.
            cleanup.remove_uncommitted(history, [subfolder.base_name])
        lock.release()
        raise
