"""Reading bytes at any offset of a remote file."""

import os
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import numpy as np

from mds.base.cached import cached
from mds.base.errors import TransferError, warn
from mds.core.display import format_bytes
from mds.core.dtypes import Bytes
from mds.sources.base import Access
from mds.storage.io.cache.cache import Cache, Span, forget, own_or_shared, read_through
from mds.storage.io.readers import ByteFile, LocalFile, source_changed
from mds.storage.io.remote import web
from mds.storage.io.remote.connection import (
    Connection,
    PastTheEndError,
    drop_listings,
    is_asynchronous,
    protocols_of,
)
from mds.storage.io.remote.urls import Url

R = TypeVar("R")

_QUIET_DOWNLOAD_BYTES = 64 << 20
# To fetch so few bytes costs no more than to ask whether a copy of them is still right.
_UNCACHED_BYTES = 4096
# The facts by which drivers tell one version of a file from another: tags, and then times.
_TAGS = ("ETag", "etag", "generation", "blob_id")
_TIMES = ("mtime", "LastModified", "last_modified", "created")


class RemoteFile(ByteFile):
    """A cache keeps it under its expected tail, which has its digest, or else under its stamp."""

    access = Access.NETWORK

    def __init__(self, connection: Connection, url: Url, cache: Cache | None) -> None:
        self._connection, self._url, self.name = connection, url, str(url)
        self._cache, self.is_cached = cache, cache is not None

    @abstractmethod
    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        """At most `size` bytes from each `(offset, size)`."""

    @abstractmethod
    def _stamp(self) -> str | None:
        """A text that any change of the file changes. None if the store gives none to trust."""

    def _call(self, action: Callable[[Any, str], R]) -> R:
        try:
            return self._connection.call(self._url, action)
        except (FileNotFoundError, IsADirectoryError):
            if self._expected_tail is None:
                raise
            raise source_changed(self.name) from None

    def _ranges_ignored(self) -> TransferError:
        return TransferError(f"{self.name}: the driver ignores byte ranges", "download the file")

    def read_some(self, offset: int, out: memoryview) -> int:
        # Appends change an .mds file's header, so its start is always asked of the store.
        is_header = not offset and self._expected_tail
        read = self._fetch if is_header else self._read
        (data,) = read([(offset, len(out))]) if len(out) else [b""]
        if len(data) > len(out):
            raise self._ranges_ignored()
        out[: len(data)] = data
        return len(data)

    def read_many(self, spans: Sequence[tuple[int, int]]) -> list[Bytes]:
        pieces = [np.frombuffer(data, np.uint8) for data in (self._read(spans) if spans else ())]
        for (offset, size), piece in zip(spans, pieces, strict=True):
            if len(piece) != size:
                self.forget([(offset, size)])
                raise self.cut_short(offset + size)
        return pieces

    def check_unchanged(self) -> None:
        if self._expected_tail is not None:
            end, last_bytes = self._expected_tail
            if self._fetch([(end - len(last_bytes), len(last_bytes))]) != [last_bytes]:
                raise source_changed(self.name)

    # The cache.

    def forget(self, spans: Sequence[tuple[int, int]]) -> None:
        if (cache := own_or_shared(self._cache)) and self._expected_tail:
            forget(cache, (Span(self._identity, *span) for span in spans))

    @property
    def _identity(self) -> str:
        return f"{self.name} {self._expected_tail or self._first_stamp!r}"

    @cached
    def _first_stamp(self) -> str | None:
        return self._stamp()

    def _cache_for(self, spans: Sequence[tuple[int, int]]) -> Cache | None:
        if self._expected_tail:
            is_appended = any(offset + size > self._expected_tail[0] for offset, size in spans)
            return None if is_appended else own_or_shared(self._cache)
        is_worth_it = self._cache and sum(size for _, size in spans) > _UNCACHED_BYTES
        return self._cache if is_worth_it and self._first_stamp else None

    def _read(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        if not (cache := self._cache_for(spans)):
            return self._fetch(spans)
        identity = self._identity
        return read_through(cache, [Span(identity, *span) for span in spans], self._download)

    def _download(self, spans: list[Span]) -> list[bytes]:
        """The check comes afterwards, so that no bytes are kept under another version's name."""
        pieces = self._fetch([(span.offset, span.size) for span in spans])
        if any(len(piece) > span.size for piece, span in zip(pieces, spans, strict=True)):
            raise self._ranges_ignored()
        if self._expected_tail:
            self.check_unchanged()
        elif self._stamp() != self._first_stamp:
            raise source_changed(self.name)
        return pieces


class DriverFile(RemoteFile):
    """A file in an object store, or anywhere else that an fsspec driver reads."""

    def size(self) -> int:
        def size(driver: Any, path: str) -> int:
            if (found := driver.info(path))["type"] == "directory":
                raise IsADirectoryError
            return int(found["size"])

        return self._call(size)

    def _stamp(self) -> str | None:
        self._call(lambda driver, _: drop_listings(driver))
        found = self._call(lambda driver, path: dict(driver.info(path)))
        if tag := next(filter(None, map(found.get, _TAGS)), None):
            return f"{found['size']} {tag}"
        when = next(filter(None, map(found.get, _TIMES)), None)
        seconds = when.timestamp() if isinstance(when, datetime) else when
        is_settled = isinstance(seconds, int | float) and time.time() - seconds > web.TICK_SECONDS
        return f"{found['size']} {seconds}" if is_settled else None

    def check_unchanged(self) -> None:
        self._call(lambda driver, _: drop_listings(driver))
        super().check_unchanged()

    def tail(self, size: int) -> bytes:
        # S3 accepts a range counted from the end, which saves a request. Many drivers do not.
        if self._call(lambda driver, _: "s3" in protocols_of(driver)):
            return self._call(lambda driver, path: bytes(driver.cat_file(path, start=-size)))
        return super().tail(size)

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        try:
            return self._call(lambda driver, path: _read_spans(driver, path, spans))
        except PastTheEndError:
            self._call(lambda driver, _: drop_listings(driver))
            if self.size() > max(start for start, _ in spans):
                raise
            return [b""] * len(spans)


def _read_spans(driver: Any, path: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    from fsspec import AbstractFileSystem
    from fsspec.implementations.cached import CachingFileSystem

    if is_asynchronous(driver) or type(driver).cat_file is not AbstractFileSystem.cat_file:
        starts, stops = [start for start, _ in spans], [start + size for start, size in spans]
        results = driver.cat_ranges([path] * len(spans), starts, stops)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return list(results)
    # fsspec's default `cat_file` would open the file for each span, and read megabytes ahead.
    options = {} if isinstance(driver, CachingFileSystem) else {"cache_type": "none"}
    with driver.open(path, "rb", **options) as file:
        results = []
        for start, size in spans:
            file.seek(start)
            results.append(file.read(size))
        return results


class WebFile(RemoteFile):
    """A file on a web server. If the server ignores ranges, it is downloaded once and kept."""

    _copy: LocalFile | None = None
    _last_size: int | None = None
    _last_stamp: str | None = None

    def size(self) -> int:
        self._fetch([(0, 1)])
        return self._known_size()

    def tail(self, size: int) -> bytes:
        total = self.size() if self._last_size is None else self._known_size()
        return self.read(max(0, total - size), size)

    def _stamp(self) -> str | None:
        self._fetch([(0, 1)])
        return self._last_stamp and f"{self._last_size} {self._last_stamp}"

    def _known_size(self) -> int:
        if self._last_size is None:
            raise TransferError(f"{self.name}: the server does not tell its size", "download it")
        return self._last_size

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        if self._copy is None:
            url = self._url.in_full
            responses = self._call(lambda driver, _: web.read_spans(driver, url, spans))
            self._last_size, self._last_stamp = responses[0].file_size, responses[0].stamp
            for response in responses:
                if response.temporary_file:
                    self._use_copy(response.temporary_file)
            if self._copy is None:
                return [response.data for response in responses]
        return [self._copy.read(*span) for span in spans]

    def _use_copy(self, path: str) -> None:
        self._copy = copy = LocalFile(path, self.name)
        weakref.finalize(self, _delete_copy, copy, path, os.getpid())
        self._last_size = copy.size()
        if self._last_size > _QUIET_DOWNLOAD_BYTES:
            warn(
                f"{self.name}: the server ignores byte ranges, so all "
                f"{format_bytes(self._last_size)} were downloaded to a temporary file",
                "to read only the rows that you need, use a server that takes ranges",
            )


def _delete_copy(copy: LocalFile, path: str, owner: int) -> None:
    copy.close()
    if os.getpid() == owner:  # A forked child shares its parent's copy.
        with suppress(OSError):
            os.unlink(path)
