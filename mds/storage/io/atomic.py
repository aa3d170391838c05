"""Changing local files safely: atomic replacement, and locks between processes.

This code must survive Ctrl-C at any line. Ctrl-C can cut a `finally` block short, so cleanup is
written as the last step of a `try` and again in its `except`. It must be safe to run twice.
"""

import errno
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import filterfalse

from mds.storage.io import syscalls
from mds.storage.io.readers import close_files_in
from mds.storage.io.syscalls import Descriptor, Locking

TEMPORARY_SUFFIX = ".tmp"
_ASIDE_SUFFIX = ".aside"
_NEW_FOLDER, _OLD_FOLDER = ".new", ".old"
# A temporary name keeps only this much of the target's name, to stay within 255 bytes of UTF-8.
_KEPT_CHARACTERS = 48
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 0)
_KEPT_BY_NFS = re.compile(r"\.nfs[0-9a-fA-F]+")
_PROCESS_TAG = re.compile(r"[0-9a-f]{12}-(?P<host>[0-9a-f]{8})-(?P<process>[0-9]{1,9})")


def random_name() -> str:
    return os.urandom(6).hex()


def process_tag() -> str:
    """A unique name that also identifies the machine and the process that made it."""
    return f"{random_name()}-{_host()}-{os.getpid()}"


def process_has_ended(tag: str) -> bool:
    """Whether the process of a `process_tag` ran on this machine and has ended."""
    found = _PROCESS_TAG.fullmatch(tag)
    if found is None or found["host"] != _host():
        return False
    return not syscalls.is_running(int(found["process"]))


def _host() -> str:
    from socket import gethostname

    return f"{zlib.crc32(gethostname().encode()):08x}"


def temporary_name(name: str, tag: str) -> str:
    """A hidden name that searches for data skip."""
    return f".{name[:_KEPT_CHARACTERS]}.{tag}{TEMPORARY_SUFFIX}"


def staging_name(name: str) -> str:
    """The folder where every save to `name` writes, so that it finds a killed save's leftovers."""
    if len(name) <= _KEPT_CHARACTERS:
        return temporary_name(name, "saving")
    # Long names, such as those of numbered shards, may differ only in the end that is cut off.
    return temporary_name(name, f"{zlib.crc32(os.fsencode(name)):08x}.saving")


def is_temporary(name: str) -> bool:
    return name.startswith(".") and name.endswith((TEMPORARY_SUFFIX, _ASIDE_SUFFIX))


def aside_name(name: str) -> str:
    """The name that an old folder has while it is replaced by two renames."""
    return f".{name}{_ASIDE_SUFFIX}"


def original_names(names: list[str]) -> list[str]:
    """A folder's entries, with each `aside_name` undone."""
    if _ASIDE_SUFFIX not in "".join(names):  # As nearly always, and there may be very many.
        return names
    is_aside = re.compile(rf"\.(.*){re.escape(_ASIDE_SUFFIX)}", re.DOTALL).fullmatch
    return list({found[1] if (found := is_aside(name)) else name for name in names})


def make_folders(path: str, sync: bool) -> None:
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        if parent != path:  # A missing drive is its own parent.
            make_folders(parent, sync)
        with suppress(FileExistsError):
            syscalls.make_folder(path)
        if sync:
            syscalls.sync_folder(parent)


def remove(path: str) -> None:
    """Delete a file or a whole folder. `shutil.rmtree` would leak descriptors at Ctrl-C.

    NFS keeps a deleted file under another name until it is closed. A folder with one stays.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        if not stat.S_ISDIR(os.lstat(path).st_mode):
            _retry_while_open(partial(os.unlink, path), path)
            return
        for name in filterfalse(_KEPT_BY_NFS.fullmatch, os.listdir(path)):
            remove(os.path.join(path, name))
        if not _holds_only_deleted_files(path):
            _retry_while_open(partial(os.rmdir, path), path)


def _holds_only_deleted_files(folder: str) -> bool:
    names = os.listdir(folder)
    return bool(names) and all(
        _KEPT_BY_NFS.fullmatch(name)
        or (os.path.isdir(inner := os.path.join(folder, name)) and _holds_only_deleted_files(inner))
        for name in names
    )


def require_writable(path: str) -> None:
    """Refuse a read-only target. A rename would replace it, and `os.access` lets root pass."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
            problem = "The target is read-only; make it writable, or choose another path"
            raise PermissionError(errno.EACCES, problem, path)


def require_no_folder(path: str) -> None:
    if os.path.isdir(path):
        raise not_a_file(path)


def not_a_file(path: str) -> IsADirectoryError:
    return IsADirectoryError(f"{path} is a folder; give the file a name of its own")


class NewFile:
    """A temporary file that replaces `target` when it is published.

    The file lies in the target's staging folder, and is locked while it is open. So an unlocked
    file in that folder was left by a killed save, and the next save deletes it.
    """

    def __init__(self, target: str, sync: bool) -> None:
        require_writable(target)
        self.target, self._sync, self._process = os.path.realpath(target), sync, os.getpid()
        self._parent, self._name = os.path.split(self.target)
        self._staging = os.path.join(self._parent, staging_name(self._name))
        self.path = os.path.join(self._staging, process_tag())
        self._descriptor: Descriptor | None = None

    def open(self) -> Descriptor:
        make_folders(self._parent, self._sync)
        while True:
            with suppress(FileNotFoundError):  # Another save deleted the staging folder. Try again.
                self._prepare_staging()
                self.path = os.path.join(self._staging, process_tag())
                self._descriptor = descriptor = syscalls.create(self.path)
                is_ours = syscalls.try_lock(descriptor) != Locking.HELD_ELSEWHERE
                if is_ours and os.path.exists(self.path):
                    if os.path.isfile(self.target):
                        _copy_permissions(self.target, self.path)
                    return descriptor
            os.stat(self._parent)  # Raise if the target's folder is gone, or this would never end.

    def _prepare_staging(self) -> None:
        """Make the staging folder, or clear it of leftovers. If it is not ours, use a new one."""
        with suppress(FileExistsError):
            syscalls.make_folder(self._staging)
            return
        if _is_own_folder(self._staging):
            for name in os.listdir(self._staging):
                _remove_if_abandoned(self._staging, name)
        else:
            self._staging = os.path.join(self._parent, temporary_name(self._name, random_name()))
            syscalls.make_folder(self._staging)

    def publish(self, *, replace: bool = True) -> None:
        """Put the file in place, and leave it open. If this is interrupted, call it again."""
        assert self._descriptor is not None
        if not syscalls.is_file_at(self._descriptor, self.target):
            if self._sync:
                syscalls.sync(self._descriptor)
            if replace:
                _retry_while_open(partial(syscalls.rename, self.path, self.target), self.target)
            elif not syscalls.link(self.path, self.target):
                _copy_to_new(self._descriptor, self.target, self._sync)
        if self._sync:
            syscalls.sync_folder(self._parent)
        self._clear()

    def close(self) -> None:
        if os.getpid() == self._process:  # A forked child must leave its parent's work alone.
            syscalls.release(self._descriptor)
            self._clear()

    def _clear(self) -> None:
        with suppress(OSError):  # The folder is not empty while another save uses it.
            _remove_staged(self.path)
            os.rmdir(self._staging)


def _retry_while_open(change: Callable[[], None], path: str) -> None:
    """Windows cannot replace or delete an open file. Close ours, and wait briefly for others'."""
    if os.name != "nt":
        return change()
    close_files_in(path)
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            return change()
        time.sleep(seconds)
    problem = "A Writer or another process has it open, and Windows replaces no open file"
    raise PermissionError(errno.EACCES, f"{problem}; close it first", path)


def _copy_to_new(source: Descriptor, path: str, sync: bool) -> None:
    """Copy a small file to a name that must not exist yet, where there are no hard links."""
    content = memoryview(bytearray(os.fstat(source.fileno()).st_size))
    syscalls.read_at(source, content, 0)
    with syscalls.create(path) as copy:
        try:
            syscalls.write_at(copy, [content], 0)
            if sync:
                syscalls.sync(copy)
        except BaseException:
            os.unlink(path)
            raise


def _is_own_folder(path: str) -> bool:
    """Another user's folder may not be writable, and must not be trusted."""
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == syscalls.user_id()


def _remove_if_abandoned(staging: str, name: str) -> None:
    if not _PROCESS_TAG.fullmatch(name):
        return
    path = os.path.join(staging, name)
    with suppress(OSError), syscalls.open_to_update(path) as descriptor:
        outcome = syscalls.try_lock(descriptor)
        if outcome == Locking.UNSUPPORTED:  # Without locks, go by the process in the name.
            is_abandoned = process_has_ended(name)
        else:
            is_abandoned = outcome == Locking.TAKEN
        if is_abandoned:
            _remove_staged(path)


def _remove_staged(path: str) -> None:
    for suffix in (_NEW_FOLDER, _OLD_FOLDER, ""):
        remove(path + suffix)


@contextmanager
def new_file(path: str, sync: bool, *, replace: bool = True) -> Iterator[Descriptor]:
    """A temporary file that replaces `path` if the `with` block raises no error."""
    require_no_folder(path)
    new = NewFile(path, sync)
    try:
        yield new.open()
        new.publish(replace=replace)
        new.close()
    except BaseException:
        new.close()
        raise


@contextmanager
def new_folder(path: str, sync: bool) -> Iterator[str]:
    """A temporary folder that replaces `path` if the `with` block raises no error."""
    # This file is never published. Its lock shows that the folder beside it is in use.
    lock = NewFile(path, sync)
    try:
        lock.open()
        syscalls.make_folder(lock.path + _NEW_FOLDER)
        yield lock.path + _NEW_FOLDER
        _publish_folder(lock.path + _NEW_FOLDER, lock.target, lock.path + _OLD_FOLDER, sync)
        lock.close()
    except BaseException:
        lock.close()
        raise


def _publish_folder(new: str, path: str, discarded: str, sync: bool) -> None:
    parent, name = os.path.split(path)
    _copy_permissions(path, new)
    if sync:
        for folder, _, _ in os.walk(new, topdown=False):
            syscalls.sync_folder(folder)
    aside = os.path.join(parent, aside_name(name))
    if not os.path.exists(path):
        syscalls.rename(new, path)
    elif not syscalls.exchange(new, path):
        _replace_in_two_steps(new, path, aside, sync)
    if sync:
        syscalls.sync_folder(parent)
    if os.path.exists(aside):
        # Rename before deleting: a kill must not leave a half-deleted folder where readers look.
        syscalls.rename(aside, discarded)


def _replace_in_two_steps(new: str, path: str, aside: str, sync: bool) -> None:
    """Between the renames, or after a kill there, readers find the old folder at `aside`."""
    remove(aside)
    try:
        _retry_while_open(partial(syscalls.rename, path, aside), path)
        if sync:
            syscalls.sync_folder(os.path.dirname(path))
        syscalls.rename(new, path)
    except BaseException:
        with suppress(OSError):
            syscalls.rename(aside, path)
        raise


def _copy_permissions(old: str, new: str) -> None:
    with suppress(OSError):
        os.chmod(new, stat.S_IMODE(os.stat(old).st_mode))


class FileLock:
    """A lock between processes. Its file exists only while the lock is held."""

    def __init__(self, path: str) -> None:
        self._path, self._process = path, os.getpid()
        self._descriptor: Descriptor | None = None
        self.is_held = False
        """Stays False where the file system has no locks, though `try_acquire` returns True."""

    def try_acquire(self) -> bool:
        """False if another holder has the lock."""
        while True:
            self._descriptor = descriptor = syscalls.open_or_create(self._path)
            outcome = syscalls.try_lock(descriptor)
            if outcome != Locking.TAKEN:
                return outcome == Locking.UNSUPPORTED
            # A holder deletes the file on release, so the file that we locked may be gone.
            if syscalls.is_file_at(descriptor, self._path):
                self.is_held = True
                return True

    def release(self) -> None:
        """Safe to call at any time, and more than once."""
        descriptor = self._descriptor
        if descriptor is None or descriptor.closed or os.getpid() != self._process:
            return
        is_ours = self.is_held or syscalls.try_lock(descriptor) != Locking.HELD_ELSEWHERE
        if is_ours and syscalls.is_file_at(descriptor, self._path):
            with suppress(OSError):
                os.unlink(self._path)
        syscalls.release(descriptor)
