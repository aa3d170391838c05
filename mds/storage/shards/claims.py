"""Keeping two jobs in one folder from deleting each other's shards.

On a file system a lock refuses the second job. Object stores have no locks, and some shared disks
only pretend to lock, so two marker files in each job's subfolder decide who may delete it:

    To commit, its job writes COMMITTING, and goes on only if RUNNING is still there.
    To delete it, another job removes RUNNING, and goes on only if COMMITTING is not there.

Each job changes one marker before it reads the other, so at least one sees the conflict and stops.
"""

import os
import platform
import time
from contextlib import suppress

from mds.base.errors import LockedError
from mds.storage.io.atomic import FileLock
from mds.storage.io.locations import Location

_RUNNING, _COMMITTING = ".running.tmp", ".committing.tmp"
MARKERS = {_RUNNING, _COMMITTING}
_LOCK = ".mds-shards.lock.tmp"
# A commit is one small write, so a job that has been committing for this long was killed.
_LONGEST_COMMIT_SECONDS = 3600


def folder_lock(folder: Location) -> FileLock:
    return FileLock(folder.child(_LOCK).name)


def acquire(lock: FileLock, folder: Location, sync: bool) -> None:
    """Refuse a second job in a local folder. Elsewhere there is no lock to take."""
    if folder.local_path:
        folder.make_folder(sync)
        if not lock.try_acquire():
            raise LockedError(
                f"another job is writing to {folder.name}",
                "wait for it, and run one job at a time in a folder (under several ranks, on one "
                "of them)",
            )


def begin(subfolder: Location, sync: bool) -> None:
    """Make the subfolder of a new job."""
    subfolder.make_folder(sync)
    subfolder.child(_RUNNING).put([b"running\n"], sync=False)


def begin_commit(subfolder: Location) -> bool:
    """Whether this job may commit. If so, no other job will delete its shards."""
    subfolder.child(_COMMITTING).put([f"{time.time():.0f} {platform.node()}".encode()], sync=False)
    return subfolder.child(_RUNNING).exists()


def revoke(subfolder: Location, lock: FileLock) -> bool:
    """Try to stop another job from committing. True if its subfolder may now be deleted."""
    if not subfolder.entries():  # Its job may be just about to write RUNNING.
        if subfolder.local_path:
            with suppress(OSError):
                os.rmdir(subfolder.local_path)
        return False
    subfolder.child(_RUNNING).remove()
    (marker,) = subfolder.read_children([_COMMITTING])
    since, _, host = (marker or b"").decode(errors="replace").partition(" ")
    if not since.isdecimal():
        return True  # No marker, or half of one: that job has yet to check RUNNING, and will stop.
    was_killed = lock.is_held and host == platform.node()
    return was_killed or time.time() - int(since) > _LONGEST_COMMIT_SECONDS
