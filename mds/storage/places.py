"""A path or a URL, with the few operations that the formats need of either."""

from __future__ import annotations

import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from mds.core.source import Access
from mds.storage import atomic, globs, system
from mds.storage.files import ByteFile, LocalFile, StreamFile
from mds.storage.sinks import DescriptorSink, Sink, StreamSink
from mds.storage.system import Buffer


class Place(ABC):
    """Places pickle, and name the same thing from any working directory."""

    name: str
    access: Access

    @property
    def base_name(self) -> str:
        return os.path.basename(self.name.rstrip("/"))

    @abstractmethod
    def child(self, name: str) -> Place: ...

    @abstractmethod
    def resolved(self) -> str:
        """One name for all the ways to spell this place."""

    def is_within(self, other: Place) -> bool:
        """Whether this is `other`, or lies below it."""
        return f"{self.resolved()}/".startswith(f"{other.resolved()}/")

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def entries(self) -> list[str]:
        """The names in this folder; none if it is missing."""

    def holds_data(self) -> bool:
        """Whether writing here would replace something."""
        return self.exists()

    @abstractmethod
    def matches(self) -> list[Place]:
        """What this name matches as a glob."""

    @abstractmethod
    def file(self) -> ByteFile: ...

    @abstractmethod
    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        """The contents of files in this folder, with `None` for a missing one."""

    @abstractmethod
    def put(self, pieces: Sequence[Buffer], sync: bool) -> None:
        """Write a small new file. Locally, a reader may see a part of it."""

    @abstractmethod
    def replacing(self, sync: bool) -> AbstractContextManager[Sink]:
        """Write a file that appears, whole, only if the block ends well."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the file or the whole folder, if it is there."""


@dataclass(frozen=True)
class LocalPlace(Place):
    name: str
    access = Access.DISK

    def child(self, name: str) -> LocalPlace:
        return LocalPlace(os.path.join(self.name, name))

    def resolved(self) -> str:
        return os.path.realpath(self.name)

    def exists(self) -> bool:
        return os.path.exists(self.name)

    def is_stream(self) -> bool:
        """Whether this is a pipe or a device, which cannot be replaced or read twice."""
        try:
            mode = os.stat(self.name).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))

    def holds_data(self) -> bool:
        if os.path.isdir(self.name):
            return bool(self.entries())
        return os.path.isfile(self.name) or self.aside().exists()

    def aside(self) -> LocalPlace:
        folder, name = os.path.split(os.path.realpath(self.name))
        return LocalPlace(os.path.join(folder, atomic.aside_name(name)))

    def entries(self) -> list[str]:
        try:
            return list({atomic.original_name(name) for name in os.listdir(self.name)})
        except FileNotFoundError:
            return []

    def matches(self) -> list[Place]:
        return [LocalPlace(path) for path in globs.local_matches(self.name)]

    def file(self) -> ByteFile:
        if not self.is_stream():
            return LocalFile(self.name)
        with open(self.name, "rb") as stream:
            return StreamFile(stream, spool=True)

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        return [_read_if_present(os.path.join(self.name, name)) for name in names]

    def put(self, pieces: Sequence[Buffer], sync: bool) -> None:
        atomic.make_folders(os.path.dirname(self.name), sync)
        with system.create(self.name) as descriptor:
            system.write_at(descriptor, pieces, 0)
            if sync:
                system.sync(descriptor)

    @contextmanager
    def replacing(self, sync: bool) -> Iterator[Sink]:
        if self.is_stream():
            with open(self.name, "wb") as stream:
                yield StreamSink(stream)
            return
        with naming_os_errors(self.name), atomic.new_file(self.name, sync) as descriptor:
            yield DescriptorSink(descriptor)

    def remove(self) -> None:
        atomic.remove(self.name)


def _read_if_present(path: str) -> bytes | None:
    try:
        with system.open_to_read(path) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


@contextmanager
def naming_os_errors(path: str) -> Iterator[None]:
    """Make a full disk name the target, where it would name nothing or a temporary file."""
    try:
        yield
    except OSError as error:
        named = error.filename
        if error.errno and (named is None or atomic.TEMPORARY_SUFFIX in str(named)):
            raise OSError(error.errno, error.strerror, path) from error
        raise
