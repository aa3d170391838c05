"""Showing that a job is still running, where there may be no locks, as on an object store.

A lease is a file that holds a time, which its job renews. To have a folder to itself, a job writes
its lease and then lists the folder. So of two jobs that begin together, at least one sees the
other's lease and backs off.
"""

import re
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from enum import IntEnum
from random import SystemRandom

from mds.base.errors import LockedError
from mds.storage.io import atomic
from mds.storage.io.locations import Location

_LEASE_NAME = re.compile(r"\.lease\.(?P<tag>.+)\.tmp")
# A job stops writing long before others treat its lease as expired, which allows for clock skew.
_RENEW_SECONDS, _VALID_SECONDS, _EXPIRY_SECONDS = 10, 60, 120
_TRIES, _MAX_BACKOFF_SECONDS = 4, 0.3

_held_here: set[str] = set()


class Holder(IntEnum):
    """What is known of the job that has a lease."""

    NONE = 0
    ENDED = 1
    SILENT = 2
    """It has let its lease expire, so it was killed or is paused."""
    RUNNING = 3


def is_lease(name: str) -> bool:
    return bool(_LEASE_NAME.fullmatch(name))


def holder_of(folder: Location, entries: Iterable[str]) -> Holder:
    """The liveliest job that has a lease among these entries of the folder."""
    return max((_holder(folder, name) for name in entries), default=Holder.NONE)


def _holder(folder: Location, name: str) -> Holder:
    if not (found := _LEASE_NAME.fullmatch(name)):
        return Holder.NONE
    if (written := folder.read_children([name])[0]) is None:
        return Holder.NONE
    tag = found["tag"]
    is_from_here = tag.partition("-")[2] == atomic.process_tag().partition("-")[2]
    has_ended = tag not in _held_here if is_from_here else atomic.process_has_ended(tag)
    if has_ended:
        return Holder.ENDED
    renewed = int(written) if written.isdigit() else folder.child(name).modified()
    return Holder.SILENT if renewed and time.time() - renewed > _EXPIRY_SECONDS else Holder.RUNNING


def back_off(seconds: float | None = None) -> None:
    """Wait for up to this long, at random, so that jobs that have met do not meet again."""
    time.sleep(SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS if seconds is None else seconds))


class Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._tag = folder, atomic.process_tag()
        self._file = folder.child(atomic.temporary_name("lease", self._tag))
        self._renewed, self._released = 0.0, threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="mds", daemon=True)

    def hold(self) -> None:
        """Take the lease, whoever else has one."""
        self._write_first()
        self._start_renewing()

    def acquire(self, *, waits: bool = False) -> None:
        """Take the folder's only lease. While another job has it, wait or raise."""
        tries = 0
        while True:
            self._write_first()
            if not any(map(self._is_of_a_rival, self._folder.entries())):
                return self._start_renewing()
            self._file.remove()
            if (tries := tries + 1) == _TRIES and not waits:
                raise LockedError(
                    f"another save is writing to {self._folder.name}, so this one changed nothing",
                    f"wait for it to end; if it was killed, try again in {_EXPIRY_SECONDS} seconds",
                )
            back_off()  # Both jobs may have withdrawn.

    def _is_of_a_rival(self, name: str) -> bool:
        """Whether this entry is the lease of another running job. Deletes an expired one."""
        holder = Holder.NONE if name == self._file.base_name else _holder(self._folder, name)
        if holder in (Holder.ENDED, Holder.SILENT):
            self._folder.child(name).remove()
        return holder == Holder.RUNNING

    def _write_first(self) -> None:
        _held_here.add(self._tag)
        self._renewed = time.time()
        self._file.put([b"%d" % self._renewed], sync=False)

    def _start_renewing(self) -> None:
        with suppress(RuntimeError):  # Python 3.12 starts no thread at shutdown.
            self._renewer.start()

    def _renew(self) -> None:
        now = time.time()
        if self._file.local_path:  # There, `put` only makes new files.
            with self._file.replacing(sync=False) as sink:
                sink.write(b"%d" % now)
        else:
            self._file.put([b"%d" % now], sync=False)
        self._renewed = now

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS) and self._is_valid():
            with suppress(OSError):  # The next try may get through.
                self._renew()

    def _is_valid(self) -> bool:
        return time.time() - self._renewed < _VALID_SECONDS

    def check(self) -> None:
        """Call this before each write: a job that was paused may have lost its lease."""
        if not self._is_valid():
            raise LockedError(
                f"the job in {self._folder.name} was paused or cut off for over {_VALID_SECONDS} "
                "seconds, so another may have taken over",
                "run it again",
            )

    def release(self) -> None:
        """Safe to call at any time, and more than once."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        _held_here.discard(self._tag)
        with suppress(OSError):  # If this fails, the lease expires in time.
            self._file.remove()
