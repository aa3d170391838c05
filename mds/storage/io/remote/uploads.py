"""Writing a remote file that appears whole or not at all.

An fsspec file publishes whatever it has when it is closed, even after an error or by the garbage
collector. These never do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, Self

from mds.base.errors import SourceChangedError
from mds.storage.io import atomic
from mds.storage.io.syscalls import Buffer

# S3 allows 10,000 parts, so this allows objects of 312 GiB.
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
        """A driver sends all that it holds once that fills a part. R2 needs parts of one size."""
        while view:
            size = min(len(view), PART_BYTES - self._written % PART_BYTES)
            self._stream.write(view[:size])
            self._written, view = self._written + size, view[size:]

    def reserve(self, size: int) -> None:  # noqa: B027 (no driver takes the hint)
        pass


class HeldUpload(Upload):
    """To a store that holds an upload back until it is committed."""

    def open(self) -> None:
        self._location.call(self._open)

    def _open(self, driver: Any, path: str) -> None:
        # Given to `open`, False would also leave the file in the driver's transaction for ever.
        self._stream = driver.open(path, "wb", autocommit=True, block_size=PART_BYTES)
        self._stream.autocommit = False

    def publish(self) -> None:
        self._stream.autocommit = True
        self._location.call(lambda *_: self._stream.close())

    def discard(self) -> None:
        if self._stream is not None:
            self._stream.closed = True  # Or it would upload its buffer when collected.
            self._location.call(lambda *_: self._stream.discard())


class RenamedUpload(Upload):
    """To a temporary name. With no locks here, whatever is staged is taken for a killed save's."""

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
                f"another job wrote to {self._location.name} meanwhile, and deleted this one's "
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
        with suppress(OSError):  # It stays while another save works in it.
            self._staging.call(lambda driver, folder: driver.rmdir(folder))
