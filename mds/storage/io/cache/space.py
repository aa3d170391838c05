"""Keeping a cache's folder within its bound.

A ledger holds the size of all segments, so that a write need not list them. It is raised before a
write, so a kill can only leave it too high, which the next eviction corrects.
"""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress

from mds.storage.io import syscalls
from mds.storage.io.cache.segments import SEGMENT_FILE
from mds.storage.io.syscalls import Descriptor, Locking

_LEDGER, _DIGITS = "mds-cache.ledger", 20
# Eviction lists the whole folder, so it frees this share of it beyond what is needed.
_EXTRA_SHARE = 0.05
_POLL_SECONDS, _PATIENCE_SECONDS = 0.001, 10


def write_if_room(
    folder: str, max_bytes: int | None, file: Descriptor, size: int, write: Callable[[], None]
) -> None:
    """Make room for `size` more bytes in a segment's file, and call `write` if that succeeds."""
    if max_bytes and size > max_bytes - _DIGITS:
        return
    path, give_up = os.path.join(folder, _LEDGER), time.monotonic() + _PATIENCE_SECONDS
    syscalls.open_or_create(path).close()
    ledger = syscalls.open_to_update(path)
    try:
        while syscalls.try_lock(ledger) == Locking.HELD_ELSEWHERE:
            if time.monotonic() > give_up:
                raise TimeoutError
            time.sleep(_POLL_SECONDS)
        used = _recorded(ledger)
        if used is None or (used and _room(folder, max_bytes, used) < size):
            _record(ledger, used := _evict(folder, max_bytes, file, size))
        if _room(folder, max_bytes, used) >= size:
            _record(ledger, used + size)
            write()
    finally:
        syscalls.release(ledger)


def _recorded(ledger: Descriptor) -> int | None:
    syscalls.read_at(ledger, memoryview(digits := bytearray(_DIGITS)), 0)
    return int(digits) if digits.isdigit() else None


def _record(ledger: Descriptor, used: int) -> None:
    syscalls.write_at(ledger, [b"%0*d" % (_DIGITS, used)], 0)


def _room(folder: str, max_bytes: int | None, used: int) -> int:
    disk = shutil.disk_usage(folder)
    if max_bytes is None:
        return disk.free - disk.total // 10
    return min(disk.free, max_bytes - _DIGITS - used)


def _evict(folder: str, max_bytes: int | None, spared: Descriptor, size: int) -> int:
    """Delete the least recently used segments until `size` fits. Returns the size of the rest."""
    segments = []
    for name in filter(SEGMENT_FILE.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            found = os.lstat(path := os.path.join(folder, name))
            segments.append((found.st_mtime_ns, found.st_size, path))
    used = sum(own_size for _, own_size, _ in segments)
    if (lacking := size - _room(folder, max_bytes, used)) > 0:
        target = used - lacking - used * _EXTRA_SHARE
        for _, own_size, path in sorted(segments):
            if used > target and not syscalls.is_file_at(spared, path):
                with suppress(OSError):
                    os.unlink(path)
                    used -= own_size
    return used
