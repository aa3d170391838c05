"""Keeping two jobs in one folder from deleting each other's shards.

On a file system a lock refuses the second job. Object stores have no locks, and some shared disks
only pretend to, so two marker files in each job's subfolder decide who may delete it:

    To commit, its job writes COMMITTING, and goes on only if RUNNING is still there.
    To delete it, another job removes RUNNING, and goes on only if COMMITTING is not there.

Each side writes before it looks, so at least one sees the other and gives way.
"""

import os
import platform
import time
from contextlib import suppress

from mds.core.errors import LockedError
from mds.storage.io import syscalls
from mds.storage.io.locations import Location
from mds.storage.io.syscalls import Descriptor, Locking

_RUNNING, _COMMITTING = ".running.tmp", ".committing.tmp"
NAMES = {_RUNNING, _COMMITTING}
_LOCK = ".mds-shards.lock.tmp"
# A commit is one small write. A job that has been at it for this long was killed.
_LONGEST_COMMIT_SECONDS = 3600


class FolderLock:
    """Held by the one job that writes to a local folder. Elsewhere it does nothing."""

    def __init__(self, folder: Location, sync: bool) -> None:
        self._folder, self._sync, self._process = folder, sync, os.getpid()
        self._path = folder.child(_LOCK).name
        self._descriptor: Descriptor | None = None
        self.is_held = False

    def acquire(self) -> None:
        if not self._folder.local_path:
            return
        self._folder.make_folder(self._sync)
        # The last holder deletes the file, so the one that we lock may be gone by then.
        while not (self._descriptor and syscalls.is_file_at(self._descriptor, self._path)):
            self._descriptor = syscalls.open_or_create(self._path)
            outcome = syscalls.try_lock(self._descriptor)
            if outcome == Locking.HELD_ELSEWHERE:
                raise LockedError(
                    f"another job is writing to {self._folder.name}",
                    "wait for it, and run one job at a time in a folder (under several ranks, on "
                    "one of them)",
                )
            self.is_held = outcome == Locking.TAKEN

    def release(self) -> None:
        descriptor = self._descriptor
        if descriptor is None or descriptor.closed or os.getpid() != self._process:
            return
        is_ours = self.is_held or syscalls.try_lock(descriptor) != Locking.HELD_ELSEWHERE
        if is_ours and syscalls.is_file_at(descriptor, self._path):
            with suppress(OSError):
                os.unlink(self._path)
        syscalls.release(descriptor)


def begin(subfolder: Location, sync: bool) -> None:
    """Make the subfolder of a new job."""
    subfolder.make_folder(sync)
    subfolder.child(_RUNNING).put([b"running\n"], sync=False)


def begin_commit(subfolder: Location) -> bool:
    """Whether the job may commit. If so, no other job will delete its shards."""
    subfolder.child(_COMMITTING).put([f"{time.time():.0f} {platform.node()}".encode()], sync=False)
    return subfolder.child(_RUNNING).exists()


def revoke(subfolder: Location, lock: FolderLock) -> bool:
    """Try to keep another job from committing. True if it cannot commit from now on."""
    if not subfolder.entries():  # Its job may be just about to write RUNNING.
        if subfolder.local_path:
            with suppress(OSError):
                os.rmdir(subfolder.local_path)
        return False
    subfolder.child(_RUNNING).remove()
    (marker,) = subfolder.read_children([_COMMITTING])
    since, _, host = (marker or b"").decode(errors="replace").partition(" ")
    if not since.isdecimal():
        return True  # Its job has not finished writing the marker, so it has yet to look.
    is_dead = lock.is_held and host == platform.node()
    return is_dead or time.time() - int(since) > _LONGEST_COMMIT_SECONDS
