"""Paths on this machine."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mds.base.pickling import picklable
from mds.sources.base import Access
from mds.storage.io import atomic, globs, syscalls
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile, LocalFile, StreamFile
from mds.storage.io.sinks import DescriptorSink, Sink, StreamSink
from mds.storage.io.syscalls import Buffer


@picklable
@dataclass(frozen=True)
class LocalLocation(Location):
    name: str
    access = Access.DISK

    @property
    def local_path(self) -> str:
        return self.name

    def child(self, name: str) -> LocalLocation:
        return LocalLocation(os.path.join(self.name, name))

    def parent(self) -> LocalLocation:
        return LocalLocation(os.path.dirname(self.name))

    def resolved(self) -> str:
        return os.path.normcase(os.path.realpath(self.name)).replace(os.sep, "/")

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def is_folder(self) -> bool:
        return os.path.isdir(self.name)

    def is_stream(self) -> bool:
        try:
            mode = os.stat(self.name).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def holds_data(self) -> bool:
        if os.path.isdir(self.name):
            return bool(self.entries())
        return os.path.isfile(self.name) or self._aside().exists()

    def folders_to_try(self) -> list[Location]:
        return [self] if self.exists() else [self._aside(), self]

    def _aside(self) -> LocalLocation:
        folder, name = os.path.split(os.path.realpath(self.name))
        return LocalLocation(os.path.join(folder, atomic.aside_name(name)))

    def make_folder(self, sync: bool) -> None:
        atomic.make_folders(self.name, sync)

    def require_writable(self) -> None:
        atomic.require_writable(self.name)

    def entries(self) -> list[str]:
        if os.path.isfile(self.name):  # Listing a file gives a different error on each system.
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), self.name)
        try:
            return atomic.original_names(os.listdir(self.name))
        except FileNotFoundError:
            return []

    def matches(self) -> list[Location]:
        return [LocalLocation(path) for path in globs.local_matches(self.name)]

    def file(self) -> ByteFile:
        if os.path.isdir(self.name):  # Windows would answer with a PermissionError.
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name)
        if not self.is_stream():
            return LocalFile(self.name)
        with open(self.name, "rb") as stream:
            return StreamFile(stream, spool=True)

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        return [_read_if_present(os.path.join(self.name, name)) for name in names]

    def put(self, pieces: Sequence[Buffer], sync: bool) -> None:
        self.parent().make_folder(sync)
        with syscalls.create(self.name) as descriptor:
            syscalls.write_at(descriptor, pieces, 0)
            if sync:
                syscalls.sync(descriptor)

    @contextmanager
    def replacing(self, sync: bool) -> Iterator[Sink]:
        if self.is_stream():
            with open(self.name, "wb") as stream:
                yield StreamSink(stream)
            return
        with naming_os_errors(self.name), atomic.new_file(self.name, sync) as descriptor:
            yield DescriptorSink(descriptor)

    def modified(self) -> float | None:
        with suppress(OSError):
            return os.path.getmtime(self.name)
        return None

    def can_create(self) -> bool:
        link = f"{self.name}.link{atomic.TEMPORARY_SUFFIX}"
        has_links = syscalls.link(self.name, link)
        atomic.remove(link)
        return has_links

    def create(self, data: bytes, sync: bool) -> None:
        with naming_os_errors(self.name), atomic.new_file(self.name, sync, replace=False) as file:
            syscalls.write_at(file, [data], 0)

    def remove(self) -> None:
        atomic.remove(self.name)


def _read_if_present(path: str) -> bytes | None:
    try:
        with syscalls.open_to_read(path) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


@contextmanager
def naming_os_errors(path: str) -> Iterator[None]:
    """Put the target's name in an `OSError` that names a temporary file, or none (a full disk)."""
    try:
        yield
    except OSError as error:
        named = error.filename
        if error.errno and (named is None or atomic.TEMPORARY_SUFFIX in str(named)):
            raise OSError(error.errno, error.strerror, path) from error
        raise
