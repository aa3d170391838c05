"""Keeping a second save away from a prefix on an object store, which has no locks.

A save writes a marker, and then lists the prefix. Of two that begin together, at least one sees the
other's marker and gives way. A marker holds the time, which its save renews while it runs.
"""

import re
import threading
import time
from contextlib import suppress
from random import SystemRandom

from mds.base.errors import LockedError
from mds.storage.io import atomic
from mds.storage.io.locations import Location

_MARKER = re.compile(r"\.lease\.(?P<tag>.+)\.tmp")
# A save stops well before others take it for dead, which leaves room for clocks that differ.
_RENEW_SECONDS, _VALID_SECONDS, _DEAD_SECONDS = 10, 60, 120
_TRIES, _MOST_PAUSE_SECONDS = 4, 0.3

_held_here: set[str] = set()


def is_marker(name: str) -> bool:
    return bool(_MARKER.fullmatch(name))


class Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._tag = folder, atomic.process_tag()
        self._marker = folder.child(atomic.temporary_name("lease", self._tag))
        self._renewed, self._released = 0.0, threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="mds", daemon=True)

    def acquire(self) -> None:
        _held_here.add(self._tag)
        for tries_left in reversed(range(_TRIES)):
            self._renew()
            if not any(map(self._is_rival, self._folder.entries())):
                with suppress(RuntimeError):  # Python 3.12 starts no thread at shutdown.
                    self._renewer.start()
                return
            self._marker.remove()
            if tries_left:  # Both may have given way.
                time.sleep(SystemRandom().uniform(0, _MOST_PAUSE_SECONDS))
        raise LockedError(
            f"another save is writing to {self._folder.name}, so this one changed nothing",
            f"wait for it to end; if it was killed, try again in {_DEAD_SECONDS} seconds",
        )

    def _is_rival(self, name: str) -> bool:
        """The marker of a dead save is removed."""
        if not (found := _MARKER.fullmatch(name)) or (tag := found["tag"]) == self._tag:
            return False
        (written,) = self._folder.read_children([name])
        if written is None:
            return False
        is_from_here = tag.partition("-")[2] == self._tag.partition("-")[2]
        has_ended = tag not in _held_here if is_from_here else atomic.has_ended(tag)
        if has_ended or (written.isdigit() and time.time() - int(written) > _DEAD_SECONDS):
            self._folder.child(name).remove()
            return False
        return True

    def _renew(self) -> None:
        now = time.time()
        self._marker.put([b"%d" % now], sync=False)
        self._renewed = now

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS) and self._is_valid():
            with suppress(OSError):  # The next try may get through.
                self._renew()

    def _is_valid(self) -> bool:
        return time.time() - self._renewed < _VALID_SECONDS

    def check(self) -> None:
        """Call this before each write: a save that was paused may have lost the prefix."""
        if not self._is_valid():
            raise LockedError(
                f"the save to {self._folder.name} was paused or cut off for over {_VALID_SECONDS} "
                "seconds, so another may have taken over",
                "save again",
            )

    def release(self) -> None:
        """It may be called at any point, and more than once."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        _held_here.discard(self._tag)
        with suppress(OSError):  # Others take it for dead in time.
            self._marker.remove()
