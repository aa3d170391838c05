"""Writing a remote file atomically.

An fsspec file publishes whatever it holds when it is closed, even after an error or by the garbage
collector. These uploads publish only when they are told to.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, Self

from mds.base.errors import SourceChangedError
from mds.storage.io import atomic
from mds.storage.io.syscalls import Buffer

# The size of one part of a multipart upload. S3 allows 10,000, so an object can hold 312 GiB.
PART_BYTES = 32 << 20


class UploadTarget(Protocol):
    """What an upload needs of a `RemoteLocation`."""

    name: str

    @property
    def base_name(self) -> str: ...
    def call(self, action: Callable[[Any, str], Any]) -> Any: ...
    def child(self, name: str) -> Self: ...
    def parent(self) -> Self: ...
    def entries(self) -> list[str]: ...
    def make_folder(self, sync: bool) -> None: ...
    def move_to(self, target: Self) -> None: ...
    def remove(self) -> None: ...


class Upload(ABC):
    _stream: Any = None

    def __init__(self, location: UploadTarget) -> None:
        self._location, self._written = location, 0

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...

    @abstractmethod
    def discard(self) -> None: ...

    def write(self, *pieces: Buffer) -> None:
        for piece in pieces:
            self._location.call(lambda *_, piece=piece: self._write(memoryview(piece)))

    def _write(self, view: memoryview) -> None:
        """Cut writes at `PART_BYTES`: a driver uploads its whole buffer, and R2 needs one size."""
        while view:
            size = min(len(view), PART_BYTES - self._written % PART_BYTES)
            self._stream.write(view[:size])
            self._written, view = self._written + size, view[size:]

    def reserve(self, size: int) -> None:  # noqa: B027 (no driver takes the hint)
        pass


class ObjectUpload(Upload):
    """An upload to an object store, which shows the object only once the upload is committed."""

    def open(self) -> None:
        self._location.call(self._open)

    def _open(self, driver: Any, path: str) -> None:
        # With `autocommit=False`, `open` would keep the file in the driver's transaction for ever.
        self._stream = driver.open(path, "wb", autocommit=True, block_size=PART_BYTES)
        self._stream.autocommit = False

    def publish(self) -> None:
        self._stream.autocommit = True
        self._location.call(lambda *_: self._stream.close())

    def discard(self) -> None:
        if self._stream is not None:
            self._stream.closed = True  # Otherwise it uploads its buffer when it is collected.
            self._location.call(lambda *_: self._stream.discard())


class RenamedUpload(Upload):
    """An upload to a temporary name that is then renamed, for drivers such as SFTP.

    There are no locks, so files that are already in the staging folder count as the leftovers of a
    killed save, and are deleted.
    """

    def __init__(self, location: UploadTarget) -> None:
        super().__init__(location)
        self._staging = location.parent().child(atomic.staging_name(location.base_name))
        self._temporary = self._staging.child(atomic.random_name())

    def open(self) -> None:
        self._leftovers = self._staging.entries()
        self._staging.make_folder(sync=False)
        self._stream = self._temporary.call(lambda driver, path: driver.open(path, "wb"))

    def publish(self) -> None:
        self._temporary.call(lambda *_: self._stream.close())
        try:
            self._temporary.move_to(self._location)
        except FileNotFoundError:
            raise SourceChangedError(
                f"another job wrote to {self._location.name} meanwhile, and deleted this job's "
                "temporary file",
                "run one job at a time for a target",
            ) from None
        for name in self._leftovers:
            self._staging.child(name).remove()
        self._remove_staging()

    def discard(self) -> None:
        if self._stream is not None:
            with suppress(OSError):
                self._temporary.call(lambda *_: self._stream.close())
        self._temporary.remove()
        self._remove_staging()

    def _remove_staging(self) -> None:
        with suppress(OSError):  # The folder is not empty while another save uses it.
            self._staging.call(lambda driver, folder: driver.rmdir(folder))
