"""Failures and power cuts, injected through `mds.storage.io.syscalls`."""

import errno
import os
import stat
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from mds.storage.io import syscalls

CALLS = (
    *("create", "make_folder", "write_at", "reserve", "truncate"),
    *("sync", "sync_folder", "rename", "link", "exchange"),
)


@contextmanager
def intercepted(hook):
    """Send each change to the disk through `hook(name, real, *arguments)`, one at a time."""
    lock = threading.RLock()

    def wrap(name, real):
        def call(*arguments):
            with lock:
                if name != "write_at":
                    return hook(name, real, *arguments)
                descriptor, pieces, offset = arguments  # Hooks see the pieces joined.
                joined = descriptor, b"".join(pieces), offset
                return hook(name, lambda file, data, at: real(file, [data], at), *joined)

        return call

    with ExitStack() as stack:
        for name in CALLS:
            stack.enter_context(
                mock.patch.object(syscalls, name, wrap(name, getattr(syscalls, name)))
            )
        yield


class Failure:
    """Fails call number `at`, and with `persistent` all later ones. A write gets half way."""

    def __init__(self, at, persistent=False, error=None):
        self.at, self.persistent, self.calls = at, persistent, []
        self.error = error or OSError(errno.EIO, "Input/output error")

    @property
    def happened(self):
        return len(self.calls) > self.at

    def __call__(self, name, real, *arguments):
        self.calls.append(name)
        if len(self.calls) - 1 == self.at or (self.persistent and self.happened):
            if name == "write_at":
                descriptor, data, offset = arguments
                real(descriptor, data[: len(data) // 2], offset)
            raise self.error
        return real(*arguments)


class Disk:
    """What a power cut may leave of a folder: all that was synced, and any part of the rest."""

    def __init__(self, folder):
        self._descriptors, self._synced, self._unsynced = {}, {}, {}
        self._root = self._discover(os.open(folder, os.O_RDONLY), is_old=True)

    def close(self):
        for descriptor in self._descriptors.values():
            os.close(descriptor)

    def _discover(self, descriptor, is_old=False):
        """Holding each file open keeps its inode from being used again."""
        inode = os.fstat(descriptor).st_ino
        if inode in self._descriptors:
            os.close(descriptor)
            return inode
        self._descriptors[inode], self._unsynced[inode] = descriptor, []
        is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        self._synced[inode] = {} if is_folder else b""
        if is_old:
            self._synced[inode] = self._now(inode, is_old)
        return inode

    def _now(self, inode, is_old=False):
        descriptor = self._descriptors[inode]
        if isinstance(self._synced[inode], bytes):
            return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return {
            name: self._discover(os.open(name, os.O_RDONLY, dir_fd=descriptor), is_old)
            for name in os.listdir(descriptor)
        }

    def record(self, name, *arguments):
        if name in ("write_at", "truncate", "sync", "sync_folder"):
            file = arguments[0]
            path = file if name == "sync_folder" else f"/proc/self/fd/{file.fileno()}"
            inode = self._discover(os.open(path, os.O_RDONLY))
            if name == "write_at":
                self._unsynced[inode].append((arguments[2], bytes(arguments[1])))
            elif name == "truncate":
                self._unsynced[inode].append((arguments[1], None))
            else:
                self._synced[inode], self._unsynced[inode] = self._now(inode), []

    def after_power_cut(self, random, inode=None):
        """Folders as dicts and files as bytes. Unsynced writes are dropped, torn or reordered."""
        inode = inode or self._root
        synced = self._synced[inode]
        if isinstance(synced, dict):
            now = self._now(inode)
            kept = {
                name: random.choice([synced, now]).get(name) for name in sorted({*synced, *now})
            }
            for name, each in synced.items():
                if each in now.values() and each not in kept.values():
                    kept[name] = kept[name] or each  # A rename happens whole or not at all.
            return {name: self.after_power_cut(random, each) for name, each in kept.items() if each}
        data, writes = bytearray(synced), self._unsynced[inode]
        for offset, written in random.sample(writes, random.randint(0, len(writes))):
            data.extend(bytes(max(0, offset - len(data))))
            if written is None:
                del data[offset:]
            else:
                part = written[: random.choice([len(written), random.randint(0, len(written))])]
                data[offset : offset + len(part)] = part
        return bytes(data)


def lay_out(image, path):
    if isinstance(image, bytes):
        path.write_bytes(image)
        return
    path.mkdir()
    for name, each in image.items():
        lay_out(each, path / name)
