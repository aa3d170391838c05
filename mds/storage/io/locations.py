"""The interface that the formats use for a path, a URL or a file object."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress

from mds.base.errors import RefusedError
from mds.base.threads import NETWORK_THREADS
from mds.sources.base import Access
from mds.storage.io.cache.cache import Cache
from mds.storage.io.readers import ByteFile
from mds.storage.io.sinks import Sink
from mds.storage.io.syscalls import Buffer


class Location(ABC):
    """A file or a folder. It pickles, and does not depend on the working directory."""

    name: str
    """The name for messages. It holds no secret."""
    access: Access
    is_listable = True
    """False where a folder may not be listed or even be seen to exist, as on a web server."""

    @property
    def path(self) -> str:
        """The path within the name: the portion that may be a pattern, and that `child` extends."""
        return self.name

    @property
    def base_name(self) -> str:
        return os.path.basename(self.path.rstrip("/"))

    @property
    def local_path(self) -> str | None:
        """The path, if this is on a file system that has renames and locks."""
        return None

    @property
    def request_threads(self) -> int:
        """How many threads to give many small requests. On a local disk, none are worth it."""
        return NETWORK_THREADS if self.access == Access.NETWORK else 0

    def is_stream(self) -> bool:
        """Whether this is a file object, a pipe or a device, which cannot be opened again."""
        return False

    def is_folder(self) -> bool:
        return False

    def keep_listings(self) -> None:  # noqa: B027 (only a remote listing is slow)
        """From now on, this and the locations that come from it may list each folder only once."""

    def forget_listings(self) -> None:  # noqa: B027 (only a remote driver keeps them)
        """Let the next read see what other jobs have written since the last."""

    def is_within(self, other: Location) -> bool:
        """Whether this is `other`, or lies below it."""
        return f"{self.resolved()}/".startswith(f"{other.resolved()}/")

    def holds_data(self) -> bool:
        """Whether writing here would replace something."""
        return self.exists()

    @property
    def cache(self) -> Cache | None:
        """The disk cache to keep its contents in. `file()` does so by itself."""
        return None

    def content(self) -> bytes | None:
        """All bytes of this small file, or None if it is missing."""
        return self.parent().read_children([self.base_name])[0]

    def read_optional(self, name: str) -> bytes | None:
        """A file in this folder, or None. Some stores deny access to a file that is missing."""
        with suppress(RefusedError):
            return self.read_children([name])[0]
        return None

    def folders_to_try(self) -> list[Location]:
        """Where to look for this folder, which has another name while it is being replaced."""
        return [self]

    def make_folder(self, sync: bool) -> None:  # noqa: B027 (object stores have no folders)
        pass

    def require_writable(self) -> None:  # noqa: B027 (object stores tell at the first write)
        pass

    def modified(self) -> float | None:
        """When the file was last written, as Unix time, if that is known."""
        return None

    def can_create(self) -> bool:
        """Whether `create` works here. This is tried on this file, which must be scratch."""
        return False

    def create(self, data: bytes, sync: bool) -> None:
        """Write a file atomically, or raise an `OSError` if there is one already."""
        raise NotImplementedError

    @abstractmethod
    def child(self, name: str) -> Location: ...

    @abstractmethod
    def parent(self) -> Location: ...

    @abstractmethod
    def resolved(self) -> str:
        """The canonical name, which is equal for all spellings of this location."""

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
        """Write a small new file. This is not atomic on a local disk."""

    @abstractmethod
    def replacing(self, sync: bool) -> AbstractContextManager[Sink]:
        """Write a file atomically: it appears only if the `with` block raises no error."""

    @abstractmethod
    def remove(self) -> None:
        """Delete the file or the whole folder, if it is there."""
