"""Reading bytes at any offset of a local file or a file object."""

from __future__ import annotations

import errno
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import PurePath
from typing import IO

import numpy as np

from mds.base.errors import CorruptFileError, SourceChangedError
from mds.base.locks import Lock
from mds.core.dtypes import Bytes
from mds.sources.base import Access
from mds.storage.io import syscalls
from mds.storage.io.maps import MemoryMap


class ByteFile(ABC):
    """A file that is read by offset, from any thread."""

    name: str
    access = Access.DISK
    is_cached = False
    _expected_tail: tuple[int, bytes] | None = None

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def read_some(self, offset: int, out: memoryview) -> int:
        """Fill `out` as far as the file goes, and return the number of bytes read."""

    def read_into(self, offset: int, out: memoryview) -> None:
        if self.read_some(offset, out) < len(out):
            raise self.cut_short(offset + len(out))

    def read(self, offset: int, size: int) -> bytes:
        """At most `size` bytes."""
        out = memoryview(bytearray(size))
        return bytes(out[: self.read_some(offset, out)])

    def tail(self, size: int) -> bytes:
        """At most `size` bytes from the end."""
        return self.read(max(0, self.size() - size), size)

    def read_many(self, spans: Sequence[tuple[int, int]]) -> list[Bytes]:
        """Exactly `size` bytes from each `(offset, size)`."""
        pieces = [np.empty(size, np.uint8) for _, size in spans]
        for (offset, _), piece in zip(spans, pieces, strict=True):
            self.read_into(offset, piece.data)
        return pieces

    def map(self) -> MemoryMap | None:
        return None

    def map_at(self, address: int) -> bool:
        """Map the file, up to its expected tail, at a reserved address. False if that fails."""
        return False

    def close(self) -> None:  # noqa: B027 (only local files hold a descriptor)
        """Release the descriptor. The next read opens the file again."""

    def forget(self, spans: Sequence[tuple[int, int]]) -> None:  # noqa: B027 (only a cache must)
        """These spans were found damaged, so no copy of them may be kept."""

    def expect_tail(self, end: int, last_bytes: bytes) -> None:
        """Remember the bytes that end at `end`. If they change, the file was replaced."""
        self._expected_tail = end, last_bytes

    def check_unchanged(self) -> None:
        if self._expected_tail is not None:
            end, last_bytes = self._expected_tail
            if self.size() < end or self.read(end - len(last_bytes), len(last_bytes)) != last_bytes:
                raise source_changed(self.name)

    def count_overwrites(self) -> int:
        """How often the file was seen to be written in place. Raises if it holds another set now.

        Only a map needs this, because its blocks are checked once. Other reads check every time.
        """
        return 0

    def cut_short(self, wanted: int) -> CorruptFileError:
        """The error for a file that ends too early. Raises if the cause is that it was replaced."""
        self.check_unchanged()
        return CorruptFileError(
            f"the file ends before byte {wanted:,}, so it was cut short",
            "copy it again, or save its earlier commits with `mds recover`",
        )


def source_changed(name: str) -> SourceChangedError:
    return SourceChangedError(
        f"{name} was replaced or removed after it was opened", "open it again"
    )


class _Handle:
    """An open file. It closes when its last reference goes, so eviction never disturbs a read."""

    def __init__(self, descriptor: syscalls.Descriptor) -> None:
        self.descriptor = descriptor
        self.map: MemoryMap | None = None


_open_files: weakref.WeakKeyDictionary[LocalFile, None] = weakref.WeakKeyDictionary()


class LocalFile(ByteFile):
    """A file on disk. Only so many are open at once; the others reopen when they are read."""

    access = Access.MAP
    _is_mappable, _overwrites = True, 0

    def __init__(self, path: str, name: str | None = None) -> None:
        self._path, self.name = path, name or path
        self._handle: _Handle | None = None
        self._seen = os.fstat(self._open().descriptor.fileno())

    def _open(self) -> _Handle:
        try:
            handle = _Handle(syscalls.open_to_read(self._path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if self._expected_tail is None:
                raise
            raise source_changed(self.name) from None
        if self._expected_tail is not None:
            end, expected = self._expected_tail
            found = memoryview(bytearray(len(expected)))
            syscalls.read_at(handle.descriptor, found, end - len(found))
            if found != expected:
                raise source_changed(self.name)
        syscalls.shared_state_lock.call(lambda: self._keep(handle))
        return handle

    def _keep(self, handle: _Handle) -> None:
        # Use half of the descriptor limit at most. A mapped file takes two descriptors.
        while len(_open_files) >= min(max(1, syscalls.open_file_limit() // 4), 16_384):
            next(iter(_open_files))._drop()
        _open_files[self], self._handle = None, handle

    def _drop(self) -> None:
        self._handle = None
        _open_files.pop(self, None)

    def size(self) -> int:
        handle = self._handle or self._open()
        return os.fstat(handle.descriptor.fileno()).st_size

    def read_some(self, offset: int, out: memoryview) -> int:
        handle = self._handle or self._open()
        try:
            return syscalls.read_at(handle.descriptor, out, offset)
        except OSError as error:
            if error.errno == errno.ESTALE:  # On NFS, another machine has replaced the file.
                raise source_changed(self.name) from None
            raise OSError(error.errno, error.strerror, self.name) from None

    def map(self) -> MemoryMap | None:
        handle = self._handle or self._open()
        if handle.map is None and self._expected_tail is not None and self._is_mappable:
            self.check_unchanged()
            try:
                mapped = mmap.mmap(
                    handle.descriptor.fileno(), self._expected_tail[0], access=mmap.ACCESS_READ
                )
                handle.map = MemoryMap(mapped)
            except OSError:  # Some mounts refuse. Rows are then read through the block cache.
                self._is_mappable = False
        return handle.map

    def map_at(self, address: int) -> bool:
        assert self._expected_tail is not None
        handle = self._handle or self._open()
        self.check_unchanged()
        return syscalls.map_at(address, handle.descriptor, self._expected_tail[0])

    def count_overwrites(self) -> int:
        before, handle = self._seen, self._handle
        try:
            now = os.fstat(handle.descriptor.fileno()) if handle else os.stat(self._path)
        except OSError:
            now = None
        # If the file was removed, or replaced by a rename, its map keeps the old bytes.
        if now and (handle or os.path.samestat(before, now)):
            is_touched = now.st_mtime_ns != before.st_mtime_ns
            if handle or is_touched or now.st_ctime_ns != before.st_ctime_ns:
                self.check_unchanged()
            # Appends are harmless.
            self._overwrites += is_touched and now.st_size == before.st_size
            self._seen = now
        return self._overwrites

    def close(self) -> None:
        syscalls.shared_state_lock.call(self._drop)


def close_files_in(path: str) -> None:
    """Close this process's files at or below `path`. They open again when they are read."""

    def drop() -> None:
        for file in list(_open_files):
            if PurePath(os.path.realpath(file._path)).is_relative_to(os.path.realpath(path)):
                file._drop()

    syscalls.shared_state_lock.call(drop)


def name_of(stream: IO[bytes]) -> str:
    name = getattr(stream, "name", None)
    return name if isinstance(name, str) else f"<{type(stream).__name__}>"


class StreamFile(ByteFile):
    """The caller's file object, read from its current position. It is never closed here."""

    def __init__(self, stream: IO[bytes], *, spool: bool = False) -> None:
        self.name = name_of(stream)
        if not isinstance(stream.read(0), bytes):
            raise TypeError(f"{self.name} is open as text; open it with mode 'rb'")
        if spool or not (hasattr(stream, "seekable") and stream.seekable()):
            stream = self._spool(stream)
        self._stream, self._start = stream, stream.tell()
        self._lock, self._process = Lock(), os.getpid()

    def _spool(self, pipe: IO[bytes]) -> IO[bytes]:
        """The manifest comes last, so a pipe is first copied to an unnamed temporary file."""
        import shutil
        import tempfile

        copy = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, copy.close)
        shutil.copyfileobj(pipe, copy, 1 << 20)
        copy.seek(0)
        return copy

    def size(self) -> int:
        return self._lock.call(self._size)

    def _size(self) -> int:
        self._stream.seek(0, os.SEEK_END)
        return self._stream.tell() - self._start

    def read_some(self, offset: int, out: memoryview) -> int:
        if os.getpid() != self._process:
            raise TypeError(f"processes cannot share the file object {self.name}; open a path")
        return self._lock.call(lambda: self._read_some(offset, out))

    def _read_some(self, offset: int, out: memoryview) -> int:
        self._stream.seek(self._start + offset)
        done = 0
        while done < len(out) and (data := self._stream.read(len(out) - done)):
            out[done : done + len(data)] = data
            done += len(data)
        return done
