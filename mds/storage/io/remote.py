"""URLs, through fsspec."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from mds.core.dtypes import Bytes
from mds.core.errors import (
    MdsError,
    RefusedError,
    SourceChangedError,
    TransferError,
    import_extra,
    worded,
)
from mds.core.pickling import picklable
from mds.core.sources.base import Access
from mds.core.threads import NETWORK_THREADS, run_all
from mds.storage.io import atomic
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile, changed
from mds.storage.io.sinks import Sink
from mds.storage.io.syscalls import Buffer

# S3 allows 10,000 parts, so this allows objects of 312 GiB.
_UPLOAD_PART_BYTES = 32 << 20
_OPTIONS = "storage_options", "--storage-option"


@picklable
@dataclass(frozen=True)
class RemoteLocation(Location):
    name: str
    options: Mapping[str, Any] = field(repr=False)  # It holds secrets.
    access = Access.NETWORK

    @contextmanager
    def connected(self) -> Iterator[tuple[Any, str]]:
        """The file system and the path in it. A driver's errors come out as an `OSError`."""
        import fsspec

        if self.name.startswith(("s3://", "s3a://")):
            import_extra("s3fs", "s3")
        try:
            # fsspec keeps one instance for each process, which makes this safe after a fork.
            yield fsspec.url_to_fs(self.name, **self.options)
        except (MdsError, ImportError, IsADirectoryError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, "No such object or bucket", self.name) from error
        except PermissionError as error:
            raise RefusedError(
                f"{self.name}: the store refused access ({error})",
                worded("check the keys in {} or the environment", *_OPTIONS),
            ) from error
        except Exception as error:
            raise TransferError(
                f"{self.name}: the transfer failed ({type(error).__name__}: {error})",
                worded("check the URL, {} and the connection, then try again", *_OPTIONS),
            ) from error

    def child(self, name: str) -> RemoteLocation:
        return RemoteLocation(f"{self.name.removesuffix('/')}/{name}", self.options)

    def parent(self) -> RemoteLocation:
        return RemoteLocation(self.name.rstrip("/").removesuffix(self.base_name), self.options)

    def resolved(self) -> str:
        with self.connected() as (files, path):
            return str(files.unstrip_protocol(path)).rstrip("/")

    def exists(self) -> bool:
        with suppress(FileNotFoundError), self.connected() as (files, path):
            files.invalidate_cache()
            files.info(path)  # `exists` would take a dropped connection for a missing object.
            return True
        return False

    def entries(self) -> list[str]:
        with suppress(FileNotFoundError), self.connected() as (files, path):
            files.invalidate_cache()
            listed = files.ls(path, detail=True)
            if any(each["name"] == path and each["type"] == "file" for each in listed):
                return [self.base_name]
            names = [each["name"].rstrip("/") for each in listed]
            return [name.rpartition("/")[2] for name in names if name != path.rstrip("/")]
        return []

    def matches(self) -> list[Location]:
        with self.connected() as (files, path):
            files.invalidate_cache()
            return [
                RemoteLocation(files.unstrip_protocol(each), self.options)
                for each in files.glob(path)
            ]

    def file(self) -> RemoteFile:
        return RemoteFile(self)

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        with self.connected() as (files, path):
            paths = [f"{path.rstrip('/')}/{name}" for name in names]
            results = files.cat_ranges(paths, [0] * len(paths), [None] * len(paths))
            for result in results:
                if isinstance(result, BaseException) and not isinstance(result, FileNotFoundError):
                    raise result
        return [None if isinstance(result, BaseException) else result for result in results]

    def put(self, pieces: Sequence[Buffer], sync: bool) -> None:
        with self.connected() as (files, path):
            files.pipe_file(path, b"".join(pieces))

    def files(self) -> list[str]:
        """Every object below this folder, by its path from here."""
        with self.connected() as (files, path):
            files.invalidate_cache()
            return [name.removeprefix(f"{path}/") for name in files.find(path)]

    def copy_to(self, target: RemoteLocation) -> None:
        """Copy an object within its store, without downloading it."""
        with target.connected() as (_, target_path), self.connected() as (files, path):
            files.cp_file(path, target_path)

    @contextmanager
    def replacing(self, sync: bool) -> Iterator[Sink]:
        with self.connected() as (files, _):
            upload = _HeldUpload(self) if files.async_impl else _RenamedUpload(self)
        try:
            upload.open()
            yield upload
            upload.publish()
        except BaseException:
            with suppress(OSError), self.connected():
                upload.discard()
            raise

    def remove(self) -> None:
        with suppress(FileNotFoundError), self.connected() as (files, path):
            files.invalidate_cache()
            # Not `rm`, which would read brackets and stars in the name as a pattern.
            found = files.find(path, withdirs=True, detail=True)
            folders = {name for name in found if found[name]["type"] == "directory"}
            run_all(partial(_if_present, files.rm_file), found.keys() - folders, NETWORK_THREADS)
            for folder in sorted(folders, reverse=True):
                with suppress(OSError, ValueError):  # On an object store it went with its files.
                    files.rmdir(folder)


def _if_present(action: Callable[[str], object], path: str) -> None:
    with suppress(FileNotFoundError):
        action(path)


class _Upload(ABC):
    """Unlike an fsspec file, it does not publish what it has when an error closes it."""

    _stream: Any = None

    def __init__(self, location: RemoteLocation) -> None:
        self._location = location

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...

    def write(self, *pieces: Buffer) -> None:
        with self._location.connected():
            for piece in pieces:
                self._stream.write(piece)

    def reserve(self, size: int) -> None:  # noqa: B027 (no driver takes the hint)
        pass


class _HeldUpload(_Upload):
    """To an object store, which holds an upload back until it is committed."""

    def open(self) -> None:
        with self._location.connected() as (files, path):
            self._stream = files.open(path, "wb", autocommit=False, block_size=_UPLOAD_PART_BYTES)

    def publish(self) -> None:
        with self._location.connected():
            self._stream.close()
            self._stream.commit()

    def discard(self) -> None:
        if self._stream is not None:
            self._stream.closed = True  # Or it would upload its buffer when collected.
            self._stream.discard()


class _RenamedUpload(_Upload):
    """To a temporary name. With no locks here, whatever is staged is taken for a killed save's."""

    def __init__(self, location: RemoteLocation) -> None:
        super().__init__(location)
        self._staging = location.parent().child(atomic.staging_name(location.base_name))
        self._temporary = self._staging.child(atomic.random_name())

    def open(self) -> None:
        self._leftovers = self._staging.entries()
        with self._staging.connected() as (files, folder), self._temporary.connected() as (_, path):
            files.makedirs(folder, exist_ok=True)
            self._stream = files.open(path, "wb")

    def publish(self) -> None:
        with self._temporary.connected() as (_, old), self._location.connected() as (files, new):
            self._stream.close()
            try:
                _rename(files, old, new)
            except FileNotFoundError:
                raise SourceChangedError(
                    f"another job wrote to {self._location.name} meanwhile, and deleted this one's "
                    "temporary file",
                    "run one job at a time for a target",
                ) from None
        for name in self._leftovers:
            self._staging.child(name).remove()
        self.discard()

    def discard(self) -> None:
        if self._stream is not None:
            self._stream.close()
        self._temporary.remove()
        with suppress(OSError), self._staging.connected() as (files, folder):
            files.rmdir(folder)


def _rename(files: Any, old: str, new: str) -> None:
    import fsspec

    if type(files).mv is fsspec.AbstractFileSystem.mv:  # It would read the names as patterns.
        files.cp_file(old, new)
        files.rm_file(old)
    else:
        files.mv(old, new)


class RemoteFile(ByteFile):
    access = Access.NETWORK

    def __init__(self, location: RemoteLocation) -> None:
        self.name, self._location = location.name, location

    def size(self) -> int:
        try:
            with self._location.connected() as (files, path):
                files.invalidate_cache()
                return int(files.size(path))
        except FileNotFoundError:
            if self._seal is None:
                raise
            raise changed(self.name) from None

    def tail(self, size: int) -> bytes:
        """At most `size` bytes from the end, without a request for the length."""
        with self._location.connected() as (files, path):
            return bytes(files.cat_file(path, start=-size))

    def _fetch(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        starts, stops = [start for start, _ in spans], [start + size for start, size in spans]
        try:
            with self._location.connected() as (files, path):
                results = files.cat_ranges([path] * len(spans), starts, stops)
                for result in results:
                    if isinstance(result, BaseException):
                        raise result
                return list(results)
        except FileNotFoundError:
            if self._seal is None:
                raise
            raise changed(self.name) from None
        except TransferError as error:
            # Object stores answer a range past the end with an error, not with no bytes.
            if getattr(error.__cause__, "errno", None) == errno.EINVAL and self.size() <= max(
                starts
            ):
                return [b""] * len(spans)
            raise

    def read_some(self, offset: int, out: memoryview) -> int:
        (data,) = self._fetch([(offset, len(out))])
        if len(data) > len(out):
            raise TransferError(f"{self.name}: the server ignores byte ranges", "download the file")
        out[: len(data)] = data
        return len(data)

    def read_many(self, spans: Sequence[tuple[int, int]]) -> list[Bytes]:
        pieces = [np.frombuffer(data, np.uint8) for data in self._fetch(spans)]
        for (offset, size), piece in zip(spans, pieces, strict=True):
            if len(piece) != size:
                raise self.cut_short(offset + size)
        return pieces
