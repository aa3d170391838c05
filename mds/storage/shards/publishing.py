"""The job that adds a version to a history. It deletes nothing of any other job's.

The commit is a write of the next manifest that fails if a rival has made it first. The job then
looks at the rival's version, and tries the number after it.

Only `prune` needs more than that, as it replaces manifests and deletes files. It takes the folder's
lease, and then waits for the jobs that are COMMITTING. A job writes COMMITTING, and then goes on
only if no one has that lease.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count

from mds.base.errors import (
    CorruptFileError,
    MdsError,
    RefusedError,
    SourceChangedError,
    TransferError,
    problem_of,
    warn,
)
from mds.core.schema import Schema
from mds.sources.checkouts import Checkouts
from mds.storage.io.leases import Holder, Lease, back_off, holder_of
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding
from mds.storage.rowmaps.rowmap import RowMap
from mds.storage.shards import claims, cleanup
from mds.storage.shards.damage import lost_manifest
from mds.storage.shards.history import VERSIONS_FOLDER, History, as_version, encoding_of
from mds.storage.shards.job import ShardJob, new_subfolder, subfolders_in
from mds.storage.shards.manifest import (
    MANIFEST,
    SPARE,
    Head,
    ShardManifest,
    VersionManifest,
    names_by_subfolder,
)

# After a rival has won, a job waits for up to this many times as long as its try took.
_MOST_TRIES_TO_WAIT = 16
# The waits between tries to write a manifest, when the store does not say whether it has.
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 0)


def lease_folder(folder: Location) -> Location:
    return folder.child(VERSIONS_FOLDER).child(".leases")


@dataclass(frozen=True)
class HistoryJob(ShardJob):
    checkouts: Checkouts
    """The versions of this folder that the job must follow directly."""

    def _commit(self, manifest: ShardManifest, version: str | None) -> None:
        rowmap = as_version(self.folder, manifest, self.context).rowmap
        self.publish(lambda history: rowmap, version, None)

    def publish(
        self, next_rows: Callable[[History], RowMap], version: str | None, message: str | None
    ) -> VersionManifest:
        """Add a version. `next_rows` is asked again whenever a rival has come first."""
        attempt = _Attempt(self)
        try:
            attempt.wait_for_turn()
            for tries in count(1):
                started, history = time.monotonic(), self._begun_history()
                _require_unmoved(history, self.checkouts)
                rowmap = next_rows(history)
                self._require_files(rowmap, history)
                numbers, name = history.numbers, version or rowmap.digest()
                head = Head(
                    numbers.stop, numbers.start, name, datetime.now(UTC), rowmap.length, message
                ).with_encoding(self.encoding)
                data = (manifest := VersionManifest(head, rowmap)).encode()
                if attempt.create(history.location_of(head.number), data):
                    break
                back_off((time.monotonic() - started) * min(tries, _MOST_TRIES_TO_WAIT))
            # The commit is made. This is only a copy, and a rival that writes it too may fail it.
            with suppress(OSError, MdsError):
                if not attempt.is_overdue:
                    self.write(self.folder.child(MANIFEST), data)
            attempt.end()
        except BaseException:
            attempt.end()
            raise
        return manifest

    def _require_files(self, rowmap: RowMap, history: History) -> None:
        """The newest version's files are sure to be there. `prune` may have deleted any other."""
        unknown = set(rowmap.files)
        with suppress(CorruptFileError):
            unknown.difference_update(newest.rowmap.files if (newest := history.newest()) else ())
        by_subfolder = names_by_subfolder(unknown)
        if own := by_subfolder.pop(self.subfolder.base_name, None):
            self.require_written(own)
        for subfolder, names in by_subfolder.items():
            if not names.issubset(self.folder.child(subfolder).entries()):
                raise SourceChangedError(
                    f"{self.folder.name} was pruned or replaced after this set was opened, so "
                    "nothing was committed",
                    "open it again, and make the same changes to that",
                )

    def _begun_history(self) -> History:
        if (history := self.history()).is_kept:
            return history
        self._require_no_replacing_commit()
        # On some stores, of two jobs that write one file at once, one fails. So try twice.
        with suppress(SourceChangedError):
            self._begin_history_if_none()
        self._begin_history_if_none()
        return self.history()

    def _require_no_replacing_commit(self) -> None:
        """A job that replaces the set stops at our lease, unless it has looked already."""
        for name in subfolders_in(self.folder):
            entries = (subfolder := self.folder.child(name)).entries()
            if claims.COMMITTING in entries and holder_of(subfolder, entries) == Holder.NONE:
                lock = claims.folder_lock(self.folder)
                try:
                    if self.folder.local_path:
                        lock.try_acquire()
                    may_commit = not claims.revoke(subfolder, lock)
                finally:
                    lock.release()
                if may_commit and not self.history().is_kept:
                    raise claims.another_job(self.folder)

    def _begin_history_if_none(self) -> None:
        """Make a plain shard set version 1. Jobs that do so at once write the same."""
        if (history := self.history()).is_kept:
            return
        if history.listed_numbers[1:] and not self.history().is_kept:
            raise CorruptFileError(
                f"{history.versions_folder.name} holds a history, but {MANIFEST} is that of "
                "another set",
                "move one of the two out of the folder",
            )
        first = VersionManifest(Head(0, 1, "", None, 0), RowMap.of_files(Schema(), []))
        if history.plain_manifest():
            first, head = history.manifest(1), history.head(1)
            assert head is not None
            first = replace(first, head=head.with_encoding(encoding_of(history)))
            self.write(history.location_of(1), first.encode())
            self.folder.child(SPARE).remove()
        # From here on, earlier releases say "upgrade", and so delete nothing.
        self.write(self.folder.child(MANIFEST), first.encode())


def _require_unmoved(history: History, checkouts: Checkouts) -> None:
    for each in checkouts if history.numbers else ():  # A folder that is gone has nothing to lose.
        newest = history.numbers.stop - 1
        head = history.head(newest) if newest == each.number else None
        if newest != each.newest or (head and head.version != each.version):
            change = f"moved on to version {newest}" if newest > each.newest else "been replaced"
            raise SourceChangedError(
                f"{history.folder.name} has {change} since this set was opened from it, so nothing "
                "was committed",
                "open it again, and make the same changes to that; or to only add rows, use "
                "mds.append",
            )


class _Attempt:
    """A job's turn to commit, and what is known of its outcome."""

    def __init__(self, job: HistoryJob) -> None:
        self._job, self._leases = job, lease_folder(job.folder)
        self._lease: Lease | None = None
        self._began = 0.0
        self._sent: tuple[Location, bytes] | None = None
        """The manifest that has been written, or may have been."""

    def wait_for_turn(self) -> None:
        subfolder = self._job.subfolder
        if not subfolder.child(claims.RUNNING).can_create():
            warn(
                f"{self._job.folder.name}: this store cannot refuse to overwrite a file, so only a "
                "lease keeps out a rival job, and that relies on listings and clocks",
                "to be sure, let one job commit at a time",
            )
            self._lease = Lease(self._leases)
            self._lease.acquire(waits=True)
        while self._begin_commit():
            if self._lease or holder_of(self._leases, self._leases.entries()) != Holder.RUNNING:
                return
            claims.withdraw_commit(subfolder)
            back_off()
        cleanup.remove_subfolder(subfolder)
        raise self._job.overtaken()

    def _begin_commit(self) -> bool:
        self._began = time.time()
        return claims.begin_commit(self._job.subfolder)

    @property
    def is_overdue(self) -> bool:
        """Whether the job has stalled so long that `prune` may soon take it for killed."""
        return time.time() - self._began > claims.LONGEST_COMMIT_SECONDS / 2

    def create(self, location: Location, data: bytes) -> bool:
        """False if a rival has made this manifest. Replies get lost, so what is there decides."""
        if self.is_overdue:
            raise self._job.overtaken()
        self._sent = location, data
        for seconds in _RETRY_SECONDS:
            try:
                if self._lease:
                    self._lease.check()
                    self._job.write(location, data)
                else:
                    location.create(data, self._job.sync)
                return True
            except OSError as error:
                failure = error
            with suppress(TransferError):
                if (found := _fresh_content(location)) == data:
                    return True
                if found is not None:
                    self._sent = None
                    return False
                if not isinstance(failure, TransferError) or isinstance(failure, RefusedError):
                    self._sent = None
                    break
            time.sleep(seconds)
        if not self._sent:
            raise failure
        raise TransferError(
            f"{problem_of(failure)}, so it is not known whether the commit was made",
            "run it again only if mds.versions does not show it",
        )

    def end(self) -> None:
        """COMMITTING stays if the commit may have been made, and so keeps the job's shards."""
        with suppress(OSError):
            location, data = self._sent or (None, None)
            if not location or (location.local_path and _fresh_content(location) != data):
                claims.withdraw_commit(self._job.subfolder)
        if self._lease:
            self._lease.release()


def _fresh_content(location: Location) -> bytes | None:
    location.forget_listings()
    return location.content()


@contextmanager
def history_job(
    history: History, encoding: Encoding, sync: bool, checkouts: Checkouts
) -> Iterator[HistoryJob]:
    """Start a job in a new subfolder. On an error, delete its shards unless they may be in use."""
    folder, subfolder = history.folder, new_subfolder(history.folder)
    if not (history.is_kept or history.plain_manifest()) and folder.child(SPARE).exists():
        raise lost_manifest(folder)
    own = tuple(each for each in checkouts if each.folder == folder.resolved())
    _require_unmoved(history, own)
    lease, has_failed = Lease(subfolder), True
    try:
        subfolder.make_folder(sync)
        lease.hold()
        claims.begin(subfolder)
        yield HistoryJob(folder, subfolder, encoding, sync, history.context, own)
        has_failed = False  # From here on, the markers no longer show that it has committed.
        _end(subfolder, lease, has_failed)
    except BaseException:
        _end(subfolder, lease, has_failed)
        raise


def _end(subfolder: Location, lease: Lease, has_failed: bool) -> None:
    """What cannot be deleted now is left to `prune`."""
    with suppress(OSError, MdsError):
        entries = subfolder.entries() if has_failed else []
        if claims.RUNNING in entries and claims.COMMITTING not in entries:
            cleanup.remove_subfolder(subfolder)
    # The lease goes before COMMITTING, so that `prune` waits for this job and does not skip it.
    lease.release()
    with suppress(OSError, MdsError):
        cleanup.remove_scratch(subfolder)
