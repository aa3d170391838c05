"""A lock between processes, in a file that is there only while the lock is held."""

import os
from contextlib import suppress

from mds.storage.io import syscalls
from mds.storage.io.syscalls import Descriptor, Locking


class FileLock:
    def __init__(self, path: str) -> None:
        self._path, self._process = path, os.getpid()
        self._descriptor: Descriptor | None = None
        self.is_held = False
        """Stays False where the file system has no locks, though `try_acquire` returns True."""

    def try_acquire(self) -> bool:
        """False if another holds it."""
        while True:
            self._descriptor = descriptor = syscalls.open_or_create(self._path)
            outcome = syscalls.try_lock(descriptor)
            if outcome != Locking.TAKEN:
                return outcome == Locking.UNSUPPORTED
            # The last holder deletes the file, so the one that we locked may be gone.
            if syscalls.is_file_at(descriptor, self._path):
                self.is_held = True
                return True

    def release(self) -> None:
        """It may be called at any point, and more than once."""
        descriptor = self._descriptor
        if descriptor is None or descriptor.closed or os.getpid() != self._process:
            return
        is_ours = self.is_held or syscalls.try_lock(descriptor) != Locking.HELD_ELSEWHERE
        if is_ours and syscalls.is_file_at(descriptor, self._path):
            with suppress(OSError):
                os.unlink(self._path)
        syscalls.release(descriptor)
