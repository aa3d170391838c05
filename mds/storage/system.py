"""Every system call that durability rests on, or that differs between platforms.

Callers write `system.sync(...)`, never `from system import sync`, so that tests can fail or drop
any one call by replacing it here.
"""

import ctypes
import errno
import os
import sys
import threading
from contextlib import suppress
from typing import TypeAlias

Buffer: TypeAlias = bytes | bytearray | memoryview

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP}
_BINARY = getattr(os, "O_BINARY", 0)


def open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY | _BINARY)


def open_to_update(path: str) -> int:
    return os.open(path, os.O_RDWR | _BINARY)


def create(path: str, mode: int = 0o666) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | _BINARY, mode)


def make_folder(path: str) -> None:
    os.mkdir(path)


def truncate(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def link(source: str, target: str) -> None:
    """Give a file a second name, unless that name is taken."""
    os.link(source, target)


def write_at(descriptor: int, data: Buffer, offset: int) -> None:
    view = memoryview(data)
    while view:
        written = _write_some(descriptor, view, offset)
        view, offset = view[written:], offset + written


def read_at(descriptor: int, out: memoryview, offset: int) -> int:
    """Fill `out`, and return how much of it there was before the file ended."""
    done = 0
    while done < len(out) and (count := _read_some(descriptor, out[done:], offset + done)):
        done += count
    return done


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Allocate ahead of a large write: it is faster, and a full disk fails at once."""
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, offset, size)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise


def exchange(one: str, other: str) -> bool:
    """Swap two paths in one step. False where the system cannot."""
    call = (
        getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if os.name != "nt" else None
    )
    if call is None:
        return False
    here, swap = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    if call(here, os.fsencode(one), here, os.fsencode(other), swap) == 0:
        return True
    code = ctypes.get_errno()
    if code in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code), other)


if sys.platform == "win32":
    import msvcrt

    _seeking = threading.Lock()
    _LOCKED_BYTE = 2**40  # Windows locks bar readers too, so lock a byte that none of them wants.

    def _read_some(descriptor: int, out: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            data = os.read(descriptor, min(len(out), 1 << 30))
        out[: len(data)] = data
        return len(data)

    def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
        with _seeking:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)

    def sync(descriptor: int) -> None:
        os.fsync(descriptor)

    def sync_folder(path: str) -> None:
        """Windows has no such call."""

    def try_lock(descriptor: int) -> bool:
        os.lseek(descriptor, _LOCKED_BYTE, os.SEEK_SET)
        with suppress(PermissionError):
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
            return True
        return False

    def unlock(descriptor: int) -> None:
        """Closing the file releases its lock."""

    def open_file_limit() -> int:
        return 512

    def physical_memory() -> int:
        return sys.maxsize

else:
    import fcntl
    import resource

    def _read_some(descriptor: int, out: memoryview, offset: int) -> int:
        return os.preadv(descriptor, [out], offset)

    def _write_some(descriptor: int, data: memoryview, offset: int) -> int:
        return os.pwrite(descriptor, data, offset)

    def sync(descriptor: int) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # Its fsync stops short of the disk.
        else:
            os.fsync(descriptor)

    def sync_folder(path: str) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        finally:
            os.close(descriptor)

    def try_lock(descriptor: int) -> bool:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    def unlock(descriptor: int) -> None:
        """Closing is not enough: a forked child would keep the lock alive."""
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def open_file_limit() -> int:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit

    def physical_memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class _ForkSafeLock:
    """Guards brief bookkeeping. A fork waits for it, so no child inherits it held."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        if sys.platform != "win32":
            release = self._lock.release
            os.register_at_fork(
                before=self._lock.acquire, after_in_parent=release, after_in_child=release
            )

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


bookkeeping = _ForkSafeLock()
