"""The caller's open file, as a location that holds a single file."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NoReturn

from mds.base.errors import ArgumentError, SchemaError
from mds.sources.base import Access
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile, StreamFile, name_of
from mds.storage.io.sinks import Sink, StreamSink


class FileObject(Location):
    access = Access.DISK

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.name = stream, name_of(stream)
        if isinstance(stream, io.TextIOBase):
            raise TypeError(f"{self.name} is open as text; open it with mode 'rb' or 'wb'")

    @property
    def base_name(self) -> str:
        return ""  # The format is always .mds, whatever the file's name.

    def is_stream(self) -> bool:
        return True

    def resolved(self) -> str:
        path = getattr(self._stream, "name", None)
        return LocalLocation(path).resolved() if isinstance(path, str) else f"<{id(self._stream)}>"

    def exists(self) -> bool:
        return True

    def holds_data(self) -> bool:
        return False

    def entries(self) -> list[str]:
        return []

    def read_children(self, names: Sequence[str]) -> list[bytes | None]:
        return [None] * len(names)

    def file(self) -> ByteFile:
        return StreamFile(self._stream)

    @contextmanager
    def replacing(self, sync: bool) -> Iterator[Sink]:
        if isinstance(self._stream, io.BufferedReader):
            raise ArgumentError(f"the target {self.name} is open for reading", "open it with 'wb'")
        yield StreamSink(self._stream)
        getattr(self._stream, "flush", lambda: None)()

    def _not_a_folder(self, *arguments: object, **options: object) -> NoReturn:
        raise SchemaError("a Zarr store is a folder", "give it a path or a URL, not a file object")

    child = parent = matches = put = remove = _not_a_folder
