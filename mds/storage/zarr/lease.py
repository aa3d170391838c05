"""Keeping a second save out of a prefix on an object store, which has no locks.

A save writes a lease file, and then lists the prefix. So of two saves that begin together, at least
one sees the other's lease and backs off. The file holds a time, which the running save renews.
"""

import re
import threading
import time
from contextlib import suppress
from random import SystemRandom

from mds.base.errors import LockedError
from mds.storage.io import atomic
from mds.storage.io.locations import Location

_LEASE_NAME = re.compile(r"\.lease\.(?P<tag>.+)\.tmp")
# A save stops writing long before others treat its lease as expired, which allows for clock skew.
_RENEW_SECONDS, _VALID_SECONDS, _EXPIRY_SECONDS = 10, 60, 120
_TRIES, _MAX_BACKOFF_SECONDS = 4, 0.3

_held_here: set[str] = set()


def is_lease(name: str) -> bool:
    return bool(_LEASE_NAME.fullmatch(name))


class Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._tag = folder, atomic.process_tag()
        self._file = folder.child(atomic.temporary_name("lease", self._tag))
        self._renewed, self._released = 0.0, threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="mds", daemon=True)

    def acquire(self) -> None:
        _held_here.add(self._tag)
        for tries_left in reversed(range(_TRIES)):
            self._renew()
            if not any(map(self._is_other_live_lease, self._folder.entries())):
                with suppress(RuntimeError):  # Python 3.12 starts no thread at shutdown.
                    self._renewer.start()
                return
            self._file.remove()
            if tries_left:  # Both saves may have backed off.
                time.sleep(SystemRandom().uniform(0, _MAX_BACKOFF_SECONDS))
        raise LockedError(
            f"another save is writing to {self._folder.name}, so this one changed nothing",
            f"wait for it to end; if it was killed, try again in {_EXPIRY_SECONDS} seconds",
        )

    def _is_other_live_lease(self, name: str) -> bool:
        """Whether this entry is the lease of another running save. Deletes an expired one."""
        if not (found := _LEASE_NAME.fullmatch(name)) or (tag := found["tag"]) == self._tag:
            return False
        (written,) = self._folder.read_children([name])
        if written is None:
            return False
        is_from_here = tag.partition("-")[2] == self._tag.partition("-")[2]
        has_ended = tag not in _held_here if is_from_here else atomic.process_has_ended(tag)
        if has_ended or (written.isdigit() and time.time() - int(written) > _EXPIRY_SECONDS):
            self._folder.child(name).remove()
            return False
        return True

    def _renew(self) -> None:
        now = time.time()
        self._file.put([b"%d" % now], sync=False)
        self._renewed = now

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS) and self._is_valid():
            with suppress(OSError):  # The next try may get through.
                self._renew()

    def _is_valid(self) -> bool:
        return time.time() - self._renewed < _VALID_SECONDS

    def check(self) -> None:
        """Call this before each write: a save that was paused may have lost its lease."""
        if not self._is_valid():
            raise LockedError(
                f"the save to {self._folder.name} was paused or cut off for over {_VALID_SECONDS} "
                "seconds, so another may have taken over",
                "save again",
            )

    def release(self) -> None:
        """Safe to call at any time, and more than once."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        _held_here.discard(self._tag)
        with suppress(OSError):  # If this fails, the lease expires in time.
            self._file.remove()
