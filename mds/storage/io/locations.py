"""Where a set may be: a path, a URL or a file object, with what the formats need of any of them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

from mds.base.errors import RefusedError
from mds.sources.base import Access
from mds.storage.io.readers import ByteFile
from mds.storage.io.sinks import Sink
from mds.storage.io.syscalls import Buffer


class Location(ABC):
    """Locations pickle, and name the same thing from any working directory."""

    name: str
    """For messages. It has no secret in it."""
    access: Access
    is_listable = True
    """False if a folder may not show what it holds, or even that it is there."""

    @property
    def path(self) -> str:
        """The part of the name that may be a pattern, and that `child` adds to."""
        return self.name

    @property
    def base_name(self) -> str:
        return os.path.basename(self.path.rstrip("/"))

    @property
    def local_path(self) -> str | None:
        """The path, if this is on a file system that has renames and locks."""
        return None

    def is_stream(self) -> bool:
        """Whether this is a file object, a pipe or a device, which cannot be opened again."""
        return False

    def is_within(self, other: Location) -> bool:
        """Whether this is `other`, or lies below it."""
        return f"{self.resolved()}/".startswith(f"{other.resolved()}/")

    def holds_data(self) -> bool:
        """Whether writing here would replace something."""
        return self.exists()

    def pinned(self, version: str | None = None) -> Location:
        """This location, for files that do not change while `version` stays, and so may be cached.

        By default it is a file, and its version is taken from its last bytes.
        """
        return self

    def read_optional(self, name: str) -> bytes | None:
        """A file in this folder that may be missing, which some stores answer with a refusal."""
        with suppress(RefusedError):
            return self.read_children([name])[0]
        return None

    def folders_to_try(self) -> list[Location]:
        """Where the folder of this name is, or may be while it is being replaced."""
        return [self]

    def make_folder(self, sync: bool) -> None:  # noqa: B027 (object stores have no folders)
        pass

    def require_writable(self) -> None:  # noqa: B027 (an object store says so at the first write)
        pass

    @abstractmethod
    def child(self, name: str) -> Location: ...

    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def resolved(self) -> str:
        """One name for all the ways to spell this location."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def entries(self) -> list[str]:
        """The names in this folder; none if it is missing."""

    @abstractmethod
    def matches(self) -> list[Location]:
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
