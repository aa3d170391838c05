"""Every system call that durability rests on, or that differs between platforms.

Callers write `system.sync(...)`, never `from system import sync`, so that tests can fail or drop
any one call by replacing it here.
"""

import ctypes
import errno
import io
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import TypeAlias

from mds.core.locks import Lock

Buffer: TypeAlias = bytes | bytearray | memoryview

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}


class Descriptor(io.FileIO):
    """An open file. Unlike a bare number, it cannot leak, be closed twice, or outlive its file.

    Both methods below are C functions, so no signal handler can run in the middle of them.
    """

    __del__ = io.FileIO.close
    # A write takes the object itself. If a handler has closed it, the write fails, where a number
    # might by then belong to another file.
    __index__ = io.FileIO.fileno


def open_to_read(path: str) -> Descriptor:
    return Descriptor(path, "r")


def open_to_update(path: str) -> Descriptor:
    return Descriptor(path, "r+")


def create(path: str) -> Descriptor:
    return Descriptor(path, "x+")


def open_or_create(path: str) -> Descriptor:
    return Descriptor(path, "a+")


def is_file_at(descriptor: Descriptor, path: str) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor.fileno()), os.stat(path))
    return False


def make_folder(path: str) -> None:
    os.mkdir(path)


def truncate(descriptor: Descriptor, size: int) -> None:
    os.ftruncate(descriptor, size)  # type: ignore[arg-type]


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def link(source: str, target: str) -> None:
    """Give a file a second name, unless that name is taken."""
    os.link(source, target)


def write_at(descriptor: Descriptor, pieces: Sequence[Buffer], offset: int) -> None:
    """Write the pieces end to end, in one system call if the system takes them all."""
    views = [memoryview(piece) for piece in pieces if len(piece)]
    while views:
        written = _write_some(descriptor, views, offset)
        offset += written
        while views and len(views[0]) <= written:
            written -= len(views.pop(0))
        if written:
            views[0] = views[0][written:]


def read_at(descriptor: Descriptor, out: memoryview, offset: int) -> int:
    """Fill `out`, and return how much of it there was before the file ended."""
    done = 0
    while done < len(out) and (count := _read_some(descriptor, out[done:], offset + done)):
        done += count
    return done


def reserve(descriptor: Descriptor, offset: int, size: int) -> None:
    """Allocate ahead of a large write: it is faster, and a full disk fails at once."""
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, offset, size)  # type: ignore[arg-type]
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


class Locking(Enum):
    """What came of an attempt to lock a file."""

    TAKEN = auto()
    HELD_ELSEWHERE = auto()
    UNSUPPORTED = auto()


_lock_holders: set[weakref.ref[Descriptor]] = set()


def try_lock(descriptor: Descriptor) -> Locking:
    """Lock a file against other descriptors, until `release` or the end of this process."""
    _lock_holders.add(weakref.ref(descriptor, _lock_holders.discard))
    try:
        _lock(descriptor)
    except (BlockingIOError, PermissionError):
        return Locking.HELD_ELSEWHERE
    except OSError as error:
        if error.errno not in {*_UNSUPPORTED, errno.ENOLCK}:
            raise
        return Locking.UNSUPPORTED
    return Locking.TAKEN


def release(descriptor: Descriptor | None) -> None:
    """Unlock and close. Closing alone would leave the lock to a child that was just forked."""
    if descriptor is not None and not descriptor.closed:
        with suppress(OSError):
            _unlock(descriptor)
        descriptor.close()


def _drop_inherited_locks() -> None:
    """A forked worker must not keep a file locked after its parent is killed."""
    for holder in list(_lock_holders):
        if (descriptor := holder()) is not None:
            descriptor.close()


if sys.platform == "win32":
    import msvcrt

    _seeking = Lock()
    _LOCKED_BYTE = 2**40  # Windows locks bar readers too, so lock a byte that none of them wants.

    def _at(descriptor: Descriptor, offset: int, transfer: Callable[[], int]) -> int:
        def seek_and_transfer() -> int:
            descriptor.seek(offset)
            return transfer()

        return _seeking.call(seek_and_transfer)

    def _read_some(descriptor: Descriptor, out: memoryview, offset: int) -> int:
        return _at(descriptor, offset, lambda: descriptor.readinto(out))

    def _write_some(descriptor: Descriptor, pieces: list[memoryview], offset: int) -> int:
        return _at(descriptor, offset, lambda: descriptor.write(pieces[0]))

    def sync(descriptor: Descriptor) -> None:
        os.fsync(descriptor)

    def sync_folder(path: str) -> None:
        """Windows has no such call."""

    def _lock(descriptor: Descriptor, how: int = msvcrt.LK_NBLCK) -> None:
        _at(descriptor, _LOCKED_BYTE, lambda: msvcrt.locking(descriptor.fileno(), how, 1) or 0)

    def _unlock(descriptor: Descriptor) -> None:
        _lock(descriptor, msvcrt.LK_UNLCK)

    def open_file_limit() -> int:
        return 512

    def user_id() -> int:
        """What `os.stat` gives as the owner of every file."""
        return 0

    def physical_memory() -> int:
        return sys.maxsize

else:
    import fcntl
    import resource

    def _read_some(descriptor: Descriptor, out: memoryview, offset: int) -> int:
        return os.preadv(descriptor.fileno(), [out], offset)

    def _write_some(descriptor: Descriptor, pieces: list[memoryview], offset: int) -> int:
        return os.pwritev(descriptor, pieces, offset)  # type: ignore[arg-type]

    def sync(descriptor: Descriptor) -> None:
        if sys.platform == "darwin":
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # Its fsync stops short of the disk.
        else:
            os.fsync(descriptor)

    def sync_folder(path: str) -> None:
        opened: list[int] = []  # A `Descriptor` cannot hold a folder.
        try:
            opened.extend(map(os.open, [path], [os.O_RDONLY]))  # No interrupt can lose the number.
            os.fsync(opened[0])
            os.close(opened.pop())
        except BaseException as error:
            for number in opened:
                os.close(number)
            if getattr(error, "errno", None) not in _UNSUPPORTED:
                raise

    def _lock(descriptor: Descriptor) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(descriptor: Descriptor) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def open_file_limit() -> int:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit

    def user_id() -> int:
        return os.geteuid()

    def physical_memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


bookkeeping = Lock()
"""Guards brief changes to what all threads share: the open files and the cached blocks."""

if sys.platform != "win32":
    os.register_at_fork(after_in_child=bookkeeping.renew)
    os.register_at_fork(after_in_child=_drop_inherited_locks)
