"""Keeping the jobs in one folder from deleting each other's shards.

On a file system a lock refuses a second job that would replace the set. Object stores have no
locks, some shared disks only pretend to lock, and many jobs may add to a history at once. So two
marker files in each job's subfolder decide who may delete it:

    To commit, its job writes COMMITTING, and goes on only if RUNNING is still there.
    To delete it, another job removes RUNNING, and goes on only if COMMITTING is not there.

Each job changes one marker before it reads the other, so at least one sees the conflict and stops.
A job that adds to a history also holds a lease in its subfolder, and is left alone while it does.
"""

import os
import platform
import time
from contextlib import suppress

from mds.base.errors import LockedError
from mds.storage.io.atomic import FileLock
from mds.storage.io.leases import Holder, holder_of
from mds.storage.io.locations import Location

RUNNING, COMMITTING = ".running.tmp", ".committing.tmp"
_LOCK = ".mds-shards.lock.tmp"
# A commit is a few small writes, so a job that has been committing for this long was killed.
LONGEST_COMMIT_SECONDS = 3600


def folder_lock(folder: Location) -> FileLock:
    return FileLock(folder.child(_LOCK).name)


def acquire(lock: FileLock, folder: Location, sync: bool) -> None:
    """Refuse a second job in a local folder. Elsewhere there is no lock to take."""
    if folder.local_path:
        folder.make_folder(sync)
        if not lock.try_acquire():
            raise another_job(folder)


def another_job(folder: Location) -> LockedError:
    return LockedError(
        f"another job is writing to {folder.name}",
        "wait for it, and run one job at a time in a folder (under several ranks, on one of them)",
    )


def begin(subfolder: Location) -> None:
    subfolder.child(RUNNING).put([b"running\n"], sync=False)


def begin_commit(subfolder: Location) -> bool:
    """Whether this job may commit. If so, no other job will delete its shards."""
    subfolder.child(COMMITTING).put([f"{time.time():.0f} {platform.node()}".encode()], sync=False)
    return subfolder.child(RUNNING).exists()


def withdraw_commit(subfolder: Location) -> None:
    """For a job that is sure that it has not committed."""
    subfolder.child(COMMITTING).remove()


def revoke(subfolder: Location, lock: FileLock | None) -> bool:
    """Try to stop another job from committing. True if its subfolder may now be deleted.

    `lock` is None in a folder with a history, where only a job that has a lease can commit.
    """
    if not (entries := subfolder.entries()):  # Its job may be just about to write RUNNING.
        if subfolder.local_path and lock:
            with suppress(OSError):
                os.rmdir(subfolder.local_path)
        return False
    if (holder := holder_of(subfolder, entries)) == Holder.RUNNING:
        return False
    if holder == Holder.ENDED or (holder == Holder.NONE and lock is None):
        return True
    subfolder.child(RUNNING).remove()
    (marker,) = subfolder.read_children([COMMITTING])
    since, _, host = (marker or b"").decode(errors="replace").partition(" ")
    if not since.isdecimal():
        return True  # No marker, or half of one: that job has yet to check RUNNING, and will stop.
    was_killed = holder == Holder.NONE and lock and lock.is_held and host == platform.node()
    return bool(was_killed) or time.time() - int(since) > LONGEST_COMMIT_SECONDS
