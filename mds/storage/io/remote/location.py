"""A URL as a location."""

from __future__ import annotations

import errno
import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self, SupportsIndex, TypeVar
from weakref import WeakSet

from mds.base.errors import SchemaError
from mds.base.pickling import _restore, picklable
from mds.base.threads import NETWORK_THREADS, run_all
from mds.sources.base import Access
from mds.storage.io.cache.cache import Cache, own_or_shared, require_usable
from mds.storage.io.globs import for_glob, is_pattern
from mds.storage.io.locations import Location
from mds.storage.io.remote import secrets, web
from mds.storage.io.remote.cache_links import split_off_cache
from mds.storage.io.remote.connection import (
    MISSING,
    Connection,
    drop_listings,
    is_asynchronous,
    protocols_of,
)
from mds.storage.io.remote.files import DriverFile, RemoteFile, WebFile
from mds.storage.io.remote.uploads import ObjectUpload, RenamedUpload
from mds.storage.io.remote.urls import Url
from mds.storage.io.sinks import Sink
from mds.storage.io.syscalls import Buffer, shared_state_lock

R = TypeVar("R")

# The drivers whose `mode="create"` is a single step.
_HAVE_CREATE = {"s3", "gcs", "abfs", "memory"}
_refuse_to_overwrite = WeakSet[Any]()


def remote_location(text: str, options: Mapping[str, Any], cache: Cache | None) -> RemoteLocation:
    text, options, cache = split_off_cache(text, options, cache)
    if cache:
        require_usable(cache)
    url = Url.parse(text)
    if not (url.before or url.after):
        # A chained URL takes its options by protocol. Accept that form also after the cache link is
        # removed.
        protocol = url.link.partition("://")[0]
        own = options.pop(protocol) if isinstance(options.get(protocol), Mapping) else {}
        options |= own
    kind = WebLocation if url.is_web else PinnedLocation if url.version else RemoteLocation
    return kind(text, options, cache)


@picklable
class RemoteLocation(Location):
    """A URL. `version` is ignored, but pickles of 1.1 pass it, so it must stay."""

    access = Access.NETWORK

    def __init__(
        self,
        text: str,
        options: Mapping[str, Any],
        cache: Cache | None = None,
        version: str | None = None,
        lacks_secrets: bool = False,
    ) -> None:
        if lacks_secrets:
            text, options = secrets.recalled(text, options)
        self._text, self._options, self._cache = text, options, cache
        self._url = Url.parse(text)
        self.name, self._connection = str(self._url), Connection(self._url, options)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Leave the secrets out of a pickle, unless it goes straight to a worker."""
        kept: dict[str, Any] = {"text": self._text, "options": self._options}
        if not secrets.is_pickled_for_a_worker():
            public = secrets.public_options(self._options)
            if (self.name, public) != (self._text, self._options):
                secrets.remember(self.name, public, self._text, self._options)
                kept = {"text": self.name, "options": public, "lacks_secrets": True}
        return _restore, (type(self).__name__, kept | {"cache": self._cache})

    def _at(self, url: Url) -> Self:
        location = type(self)(url.in_full, self._options, self._cache)
        location._connection = self._connection
        return location

    def call(self, action: Callable[[Any, str], R]) -> R:
        """Return `action(driver, path)`, with the driver's errors translated."""
        return self._connection.call(self._url, action)

    def _call_uncached(self, action: Callable[[Any, str], R]) -> R:
        """As `call`, after clearing the driver's cached listings."""
        self.forget_listings()
        return self.call(action)

    def forget_listings(self) -> None:
        if not self._connection.keeps_listings:
            self.call(lambda driver, _: drop_listings(driver))

    def keep_listings(self) -> None:
        self._connection.keeps_listings = True

    @property
    def path(self) -> str:
        return self._url.path

    def child(self, name: str) -> Self:
        return self._at(self._url.child(name))

    def parent(self) -> Self:
        return self._at(self._url.parent())

    def resolved(self) -> str:
        own = self.call(lambda driver, path: f"{min(protocols_of(driver))}://{path.strip('/')}")
        return self._url.after + own

    @property
    def cache(self) -> Cache | None:
        return own_or_shared(self._cache)

    def _type(self) -> str | None:
        """The driver's own `exists` would report a dropped connection as a missing object."""
        with suppress(FileNotFoundError):
            return self._call_uncached(lambda driver, path: str(driver.info(path)["type"]))
        return None

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_folder(self) -> bool:
        return self._type() == "directory"

    def entries(self) -> list[str]:
        def names(driver: Any, path: str) -> list[str]:
            listed = driver.ls(path, detail=True)
            if any(each["name"] == path and each["type"] == "file" for each in listed):
                return [self.base_name]
            paths = [each["name"].strip("/") for each in listed]
            return [each.rpartition("/")[2] for each in paths if each != path.strip("/")]

        with suppress(FileNotFoundError):
            return self._call_uncached(names)
        return []

    def matches(self) -> list[Location]:
        # Leading folders that exist are taken literally, even with brackets in their names.
        segments = self.path.strip("/").split("/")
        start = self._url.link.rstrip("/").removesuffix("/".join(segments))
        root = self._at(replace(self._url, link=start))
        while len(segments) > 1:
            if is_pattern(segments[0]) and not root.child(segments[0]).exists():
                break
            root = root.child(segments.pop(0))

        def below_root(driver: Any, path: str) -> list[str]:
            folder = f"{path.rstrip('/')}/" if path else ""
            found = driver.glob(glob.escape(folder) + "/".join(map(for_glob, segments)))
            return [name.lstrip("/").removeprefix(folder.lstrip("/")) for name in found]

        return [root.child(name) for name in root._call_uncached(below_root)]

    def file(self) -> RemoteFile:
        # Each driver fails in its own way when it opens a folder, so check first.
        if self.call(lambda driver, path: not is_asynchronous(driver) and driver.isdir(path)):
            raise IsADirectoryError(errno.EISDIR, "Is a folder", self.name)
        return DriverFile(self._connection, self._url, self._cache)

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        def read(driver: Any, path: str) -> list[bytes | None]:
            paths = [f"{path.rstrip('/')}/{name}" for name in names]
            results = driver.cat_ranges(paths, [0] * len(paths), [None] * len(paths))
            for result in results:
                if isinstance(result, BaseException) and not isinstance(result, _NO_FILE):
                    raise result
            return [None if isinstance(result, BaseException) else result for result in results]

        return self.call(read)

    def files(self) -> list[str]:
        """The relative path of every object below this folder."""
        return self._call_uncached(
            lambda driver, path: [name.removeprefix(f"{path}/") for name in driver.find(path)]
        )

    def require_writable(self) -> None:
        if self._url.query:  # It is no part of the path, so "run?a=1" and "run?a=2" are one object.
            raise SchemaError(
                f"the URL {self.name} has a query, which a store does not take for part of a name",
                "choose a name without '?', and pass any keys in storage_options",
            )

    def make_folder(self, sync: bool) -> None:
        self.call(
            lambda driver, path: _is_object_store(driver) or driver.makedirs(path, exist_ok=True)
        )

    def put(self, pieces: Sequence[Buffer], sync: bool) -> None:
        self.parent().make_folder(sync)
        self.call(lambda driver, path: driver.pipe_file(path, b"".join(pieces)))

    def modified(self) -> float | None:
        with suppress(OSError):  # Not every driver tells.
            return self.call(lambda driver, path: float(driver.modified(path).timestamp()))
        return None

    def can_create(self) -> bool:
        """Some servers that speak S3 ignore the condition, so it is tried once for each driver."""
        driver = self.call(lambda driver, _: driver)
        if protocols_of(driver) & _HAVE_CREATE and driver not in _refuse_to_overwrite:
            before = self.content()
            with suppress(OSError):
                self.create(b"overwritten", sync=False)
            if before is not None and self.content() == before:
                _refuse_to_overwrite.add(driver)
        return driver in _refuse_to_overwrite

    def create(self, data: bytes, sync: bool) -> None:
        def create(driver: Any, path: str) -> None:
            write = partial(driver.pipe_file, path, data, mode="create")
            # The driver of memory:// looks first and then writes.
            write() if is_asynchronous(driver) else shared_state_lock.call(write)

        self.call(create)

    def copy_to(self, target: RemoteLocation) -> None:
        """Copy an object within its store, without downloading it if the driver can."""
        target.parent().make_folder(sync=False)
        self.call(partial(_copy, target.call(lambda _, path: path)))

    def move_to(self, target: RemoteLocation) -> None:
        self.call(partial(_move, target.call(lambda _, path: path)))

    @contextmanager
    def replacing(self, sync: bool) -> Iterator[Sink]:
        is_object_store = self.call(lambda driver, _: _is_object_store(driver))
        upload = ObjectUpload(self) if is_object_store else RenamedUpload(self)
        try:
            upload.open()
            yield upload
            upload.publish()
            self.call(lambda driver, _: drop_listings(driver))
        except BaseException:
            with suppress(OSError):
                upload.discard()
            raise

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self._call_uncached(_remove)


@picklable
class WebLocation(RemoteLocation):
    """A URL on a static web server, whose response for a folder means nothing."""

    is_listable = False

    def _type(self) -> str | None:
        try:
            self.file().read(0, 1)
        except FileNotFoundError:
            return None
        except IsADirectoryError:
            return "directory"
        return "file"

    def file(self) -> RemoteFile:
        return WebFile(self._connection, self._url, self._cache)

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        urls = [self._url.child(name).in_full for name in names]
        return self.call(lambda driver, _: web.read_files(driver, urls))

    def require_writable(self) -> NoReturn:
        raise SchemaError(
            f"{self.name} is on a web server, which mds only reads",
            "save to a path or an object store, and serve that",
        )


@picklable
class PinnedLocation(RemoteLocation):
    """One version of one object. As a folder or a pattern it is empty, never the newest files."""

    def entries(self) -> list[str]:
        return []

    def matches(self) -> list[Location]:
        return []

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        return [None] * len(names)

    def require_writable(self) -> NoReturn:
        raise SchemaError(f"{self.name} names one version of an object", "save to its URL alone")


_NO_FILE = (*MISSING, IsADirectoryError)


def _is_object_store(driver: Any) -> bool:
    """Such a store has no folders, and a file appears in it only when it is complete."""
    return is_asynchronous(driver) or "hf" in protocols_of(driver)


def _copy(new: str, driver: Any, old: str) -> None:
    try:
        driver.cp_file(old, new)
    # SFTP cannot copy. Only Zarr chunks are copied, and they fit in memory.
    except NotImplementedError:
        driver.pipe_file(new, driver.cat_file(old))


def _move(new: str, driver: Any, old: str) -> None:
    import fsspec

    # fsspec's default `mv` would treat the names as patterns.
    if driver.mv.__func__ is fsspec.AbstractFileSystem.mv:
        driver.cp_file(old, new)
        driver.rm_file(old)
    else:
        driver.mv(old, new)


def _remove(driver: Any, path: str) -> None:
    """Delete a file or a folder. A recursive `rm` would treat `[` and `*` in names as patterns."""
    found = driver.find(path, withdirs=True, detail=True)
    if isinstance(found, list):  # As adlfs gives for a file, whatever it was asked for.
        found = {name: {} for name in found}
    folders = {name for name in found if found[name].get("type") == "directory"}
    names = found.keys() - folders
    if _is_object_store(driver):
        if plain := [name for name in names if not glob.has_magic(name)]:
            driver.rm(plain)  # `rm` deletes many objects in one request.
        run_all(driver.rm_file, filter(glob.has_magic, names), NETWORK_THREADS)
        return
    for name in names:
        with suppress(FileNotFoundError):
            driver.rm_file(name)
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            driver.rmdir(folder)
