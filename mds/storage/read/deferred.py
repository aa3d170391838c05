"""A file or store that is opened only when it is read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from mds.base.cached import cached
from mds.base.progress import Meter
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps
from mds.core.schema import Key, Schema
from mds.sources.base import Access, Source, Table
from mds.storage.read.context import ReadContext


class Opener(ABC):
    """What is needed to open one particular save of a file or store. It pickles."""

    __slots__ = ()
    context: ReadContext

    @abstractmethod
    def identity(self) -> str:
        """The `digest` of the source that `open` returns."""

    @abstractmethod
    def open(self) -> Source:
        """Open that same save, or raise `SourceChangedError`."""

    def verify_related_files(self) -> None:  # noqa: B027 (most files have none)
        """Check other files that belong to the set, such as the spare of a shard set."""


class Deferred(Source):
    """Stands in for a `Stored` whose schema and length are known. Every `Stored` pickles as one."""

    def __init__(self, opener: Opener, name: str, schema: Schema, length: int, access: int) -> None:
        self._opener, self._access = opener, int(access)
        self.name, self.schema, self.length, self.access = name, schema, length, Access(access)

    @property
    def context(self) -> ReadContext:
        return self._opener.context

    @property
    def digest(self) -> str:
        return self._opener.identity()

    @cached
    def _file(self) -> Source:
        return self._opener.open()

    def opened(self) -> Source:
        return self._file

    def deferred(self) -> Deferred:
        """A copy that is not open yet. What the copy opens and reads is freed with it."""
        assert self.name is not None
        return Deferred(self._opener, self.name, self.schema, self.length, self.access)

    def combined(self, sources: Sequence[Source], schema: Schema) -> Source | None:
        return self._file.combined(sources, schema)

    def children(self) -> Sequence[Source]:
        return ()  # Not the file itself, or listing a set's files would open them all.

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self._file.take(rows, keys)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._file.lengths(rows, key)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return self._file.take_decoded(rows, key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self._file.take_padded(rows, key, fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        return self._file.take_steps(steps, key)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        return self._file.sizes(rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self.deferred(), rows

    def verify(self, meter: Meter) -> None:
        self._file.verify(meter)
        self._opener.verify_related_files()

    def close(self) -> None:
        if "_file" in vars(self):
            self._file.close()
