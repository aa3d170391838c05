"""Every system call that durability depends on, or that differs between platforms.

Write `syscalls.sync(...)`, and never import the function itself, so that tests can make any one
call fail by replacing it here.
"""

import ctypes
import errno
import io
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import Any, TypeAlias

from mds.base.errors import warn
from mds.base.locks import Lock

Buffer: TypeAlias = bytes | bytearray | memoryview

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP}
# How a FAT disk, a FUSE mount or a sandbox reports a call that it does not offer.
_REFUSED = {*_UNSUPPORTED, errno.EPERM, errno.EACCES, errno.ENOTTY}


class Descriptor(io.FileIO):
    """An open file. Unlike a bare number, it cannot leak, be closed twice, or be used once closed.

    Both methods below are C functions, so no signal handler can run in the middle of them.
    """

    __del__ = io.FileIO.close
    # Writes are given this object, not its number. If a signal handler has closed the file, the
    # write then fails. A number might already belong to another file.
    __index__ = io.FileIO.fileno


def open_to_read(path: str) -> Descriptor:
    return Descriptor(path, "r", opener=_opener)


def open_to_update(path: str) -> Descriptor:
    return Descriptor(path, "r+", opener=_opener)


def create(path: str) -> Descriptor:
    return Descriptor(path, "x+", opener=_opener)


def open_or_create(path: str) -> Descriptor:
    return Descriptor(path, "a+", opener=_opener)


def is_file_at(descriptor: Descriptor, path: str) -> bool:
    """Whether `path` still names this open file."""
    with suppress(FileNotFoundError):
        held, named = os.fstat(descriptor.fileno()), os.stat(path)
        # Wine forgets the device of a file that was renamed while it was open.
        return held.st_ino == named.st_ino and held.st_dev in (named.st_dev, 0)
    return False


def make_folder(path: str) -> None:
    os.mkdir(path)


def truncate(descriptor: Descriptor, size: int) -> None:
    os.ftruncate(descriptor, size)  # type: ignore[arg-type]


def rename(source: str, target: str) -> None:
    os.replace(source, target)


def link(source: str, target: str) -> bool:
    """Make a hard link, which fails if `target` exists. False if there are no hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in {*_REFUSED, errno.EXDEV, errno.EMLINK}:
            raise
        return False
    return True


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
    """Fill `out` as far as the file goes, and return the number of bytes read."""
    done = 0
    while done < len(out) and (count := _read_some(descriptor, out[done:], offset + done)):
        done += count
    return done


def reserve(descriptor: Descriptor, offset: int, size: int) -> None:
    """Allocate ahead of a large write: it is faster, and a full disk fails at once.

    Not by `os.posix_fallocate`: where a file system lacks the call, glibc writes to every block.
    """
    if sys.platform == "linux" and _c_fallocate()(descriptor.fileno(), 0, offset, size):
        if (code := ctypes.get_errno()) not in {*_REFUSED, errno.EINTR}:
            raise OSError(code, os.strerror(code))


@cache
def _c_fallocate() -> Any:
    library, number, offset = ctypes.CDLL(None), ctypes.c_int, ctypes.c_int64
    prototype = ctypes.CFUNCTYPE(number, number, number, offset, offset, use_errno=True)
    return prototype(("fallocate64" if hasattr(library, "fallocate64") else "fallocate", library))


def exchange(one: str, other: str) -> bool:
    """Swap two paths atomically. False if the system cannot."""
    call = (
        getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if os.name != "nt" else None
    )
    if call is None:
        return False
    here, swap = -100, 2  # AT_FDCWD, RENAME_EXCHANGE
    if call(here, os.fsencode(one), here, os.fsencode(other), swap) == 0:
        return True
    code = ctypes.get_errno()
    if code in _REFUSED:
        return False
    raise OSError(code, os.strerror(code), other)


def reserve_addresses(size: int) -> mmap.mmap | None:
    """Reserve addresses for `map_at`. This takes no memory, and freeing it unmaps the files."""
    if sys.platform == "linux" and sys.maxsize > 1 << 32:
        with suppress(OSError):
            return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return None


def map_at(address: int, descriptor: Descriptor, size: int) -> bool:
    """Map a file at this address. `mmap.mmap` cannot, and would keep a descriptor open."""
    if sys.platform == "linux":
        with suppress(OSError):
            # A failed fixed map could leave a hole in the reserved range, so try a plain map first.
            mmap.mmap(descriptor.fileno(), size, access=mmap.ACCESS_READ).close()
            flags = mmap.MAP_SHARED | 0x10  # MAP_FIXED
            found = _c_mmap()(address, size, mmap.PROT_READ, flags, descriptor.fileno(), 0)
            return bool(found == address)
    return False


@cache
def _c_mmap() -> Any:
    pointer, number = ctypes.c_void_p, ctypes.c_int
    types = pointer, ctypes.c_size_t, number, number, number, ctypes.c_int64
    return ctypes.CFUNCTYPE(pointer, *types)(("mmap", ctypes.CDLL(None)))


class Locking(Enum):
    """The result of `try_lock`."""

    TAKEN = auto()
    HELD_ELSEWHERE = auto()
    UNSUPPORTED = auto()


# On Windows and on SMB a lock blocks readers too, so there only a byte past any data is locked.
_LOCKED_BYTE = 2**40
_lock_holders: set[weakref.ref[Descriptor]] = set()


def try_lock(descriptor: Descriptor) -> Locking:
    """Lock a file against other descriptors, until `release` or the end of this process."""
    _lock_holders.add(weakref.ref(descriptor, _lock_holders.discard))
    try:
        _lock(descriptor)
    except BlockingIOError:
        return Locking.HELD_ELSEWHERE
    except OSError:
        return Locking.UNSUPPORTED
    return Locking.TAKEN


def release(descriptor: Descriptor | None) -> None:
    """Unlock and close. After closing alone, a child that was just forked would hold the lock."""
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
    import _winapi
    import msvcrt

    def _opener(path: str, flags: int) -> int:
        """As `os.open`, but the file may be renamed and deleted while it is open."""
        access = _winapi.GENERIC_READ | (_winapi.GENERIC_WRITE if flags & os.O_RDWR else 0)
        create_new, open_always, share_all, normal = 1, 4, 7, 0x80
        how = _winapi.OPEN_EXISTING
        if flags & os.O_CREAT:
            how = create_new if flags & os.O_EXCL else open_always
        try:
            handle = _winapi.CreateFile(path, access, share_all, 0, how, normal, 0)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path, error.winerror) from None
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)

    _seeking = Lock()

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
        try:
            _at(descriptor, _LOCKED_BYTE, lambda: msvcrt.locking(descriptor.fileno(), how, 1) or 0)
        except PermissionError:
            raise BlockingIOError from None

    def _unlock(descriptor: Descriptor) -> None:
        _lock(descriptor, msvcrt.LK_UNLCK)

    def open_file_limit() -> int:
        return 512

    def user_id() -> int:
        """What `os.stat` gives as the owner of every file."""
        return 0

    def is_running(process: int) -> bool:
        """This is called only where there are no locks. True is safe: nothing is deleted."""
        return True

    def physical_memory() -> int:
        return sys.maxsize

    def disk_reads() -> int:
        return 0

else:
    import fcntl
    import resource

    _opener = None

    def _read_some(descriptor: Descriptor, out: memoryview, offset: int) -> int:
        return os.preadv(descriptor.fileno(), [out], offset)

    def _write_some(descriptor: Descriptor, pieces: list[memoryview], offset: int) -> int:
        return os.pwritev(descriptor, pieces, offset)  # type: ignore[arg-type]

    def _flush(descriptor: Descriptor | int) -> None:
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # On macOS, fsync stops at the cache.
            try:
                fcntl.fcntl(descriptor, full_sync)
                return
            except OSError as error:
                if error.errno not in _REFUSED:  # SMB shares refuse it.
                    raise
        os.fsync(descriptor)

    def sync(descriptor: Descriptor) -> None:
        try:
            _flush(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            warn("this file system has no fsync, so a save may not outlive a power cut")

    def sync_folder(path: str) -> None:
        opened: list[int] = []  # A `Descriptor` cannot hold a folder.
        try:
            # One C call opens the folder and stores its number, so no interrupt can come between.
            opened.extend(map(os.open, [path], [os.O_RDONLY]))
            _flush(opened[0])
            os.close(opened.pop())
        except BaseException as error:
            for number in opened:
                os.close(number)
            if getattr(error, "errno", None) not in _REFUSED:
                raise

    def _lock(descriptor: Descriptor) -> None:
        if is_on_smb(descriptor):
            _lock_one_byte(descriptor, fcntl.F_WRLCK)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(descriptor: Descriptor) -> None:
        if is_on_smb(descriptor):
            _lock_one_byte(descriptor, fcntl.F_UNLCK)
        else:
            fcntl.flock(descriptor, fcntl.LOCK_UN)

    def is_on_smb(descriptor: Descriptor) -> bool:
        """On Linux, where `flock` is then a lock of every byte, which other readers must heed."""
        if sys.platform != "linux":
            return False
        status = (ctypes.c_ulong * 32)()  # A `struct statfs`, which starts with the system's type.
        failed = _c_fstatfs()(descriptor.fileno(), status)
        return not failed and status[0] & 0xFFFFFFFF in (0xFF534D42, 0xFE534D42)

    @cache
    def _c_fstatfs() -> Any:
        return ctypes.CDLL(None).fstatfs

    def _lock_one_byte(descriptor: Descriptor, how: int) -> None:
        """Like `flock`, such a lock belongs to the open file. The two exclude each other on SMB."""
        request = struct.pack("hhqqi4x", how, os.SEEK_SET, _LOCKED_BYTE, 1, 0)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        except PermissionError:
            raise BlockingIOError from None

    def open_file_limit() -> int:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return sys.maxsize if limit == resource.RLIM_INFINITY else limit

    def user_id() -> int:
        return os.geteuid()

    def is_running(process: int) -> bool:
        try:
            os.kill(process, 0)  # Signal 0 only checks that the process exists.
        except OSError as error:
            return error.errno != errno.ESRCH
        return True

    def physical_memory() -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def disk_reads() -> int:
        """A count that rises whenever this thread reads what is not in the page cache."""
        usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        return usage.ru_inblock + usage.ru_majflt


shared_state_lock = Lock()
"""Guards the state that all threads share: the open files, the maps and the block caches."""

if sys.platform != "win32":
    os.register_at_fork(after_in_child=shared_state_lock.renew)
    os.register_at_fork(after_in_child=_drop_inherited_locks)
