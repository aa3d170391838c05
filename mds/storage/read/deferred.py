"""A file or store that is opened only when it is read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from mds.base.cached import cached
from mds.base.progress import Meter
from mds.core.dtypes import BOOL
from mds.core.merge.itemless import typed_as
from mds.core.merge.schema import fits
from mds.core.rows import Rows
from mds.core.schema import Column, FieldSchema, Schema
from mds.sources.base import Access, Source
from mds.sources.checkouts import Checkout, Checkouts
from mds.sources.merging import each_converted
from mds.sources.proxy import Proxy
from mds.storage.io.locations import Location
from mds.storage.layout.errors import malformed
from mds.storage.read.context import ReadContext


class Opener(ABC):
    """What is needed to open one particular save of a file or store. It pickles."""

    __slots__ = ()
    context: ReadContext
    checkout: Checkout | None = None

    @abstractmethod
    def identity(self) -> str:
        """The `digest` of the source that `open` returns."""

    @abstractmethod
    def located(self) -> Location: ...

    @abstractmethod
    def open(self) -> Source:
        """Open that same save, or raise `SourceChangedError`."""

    def verify_related_files(self) -> None:  # noqa: B027 (most files have none)
        """Check other files that belong to the set, such as the spare of a shard set."""


def can_be_read_as(stored: FieldSchema, wanted: FieldSchema) -> bool:
    """Whether a merge converts one field to the other. A mask that is not wanted is not read."""
    if stored.depth != wanted.depth or stored.time_axis not in (None, wanted.time_axis):
        return False
    if wanted.mask is None:
        any_mask = Column(BOOL, () if wanted.depth else wanted.shape)
        stored, wanted = replace(stored, mask=None), replace(wanted, mask=any_mask)
    # Ragged rows that have no items may be of any type.
    stored = typed_as(stored, wanted) if wanted.depth else stored
    have_classes = {stored.classes is None, wanted.classes is None}
    return len(have_classes) == 1 and fits(replace(stored, time_axis=wanted.time_axis), wanted)


def require_readable_as(file: Source, schema: Schema) -> None:
    for wanted in schema.fields:
        stored = file.schema.by_role[None].get(wanted.name)
        if stored != wanted and not (stored and can_be_read_as(stored, wanted)):
            found = stored.column if stored else "no such field"
            raise malformed(
                f"the manifest that lists {file.name}",
                f"it takes field {wanted.name!r} as {wanted.column}, but the file has {found}",
            )


class Deferred(Proxy):
    """Stands in for a `Stored` of a known length. Every `Stored` pickles as one.

    The file's fields are converted to `schema`, which may leave some of them out.
    """

    def __init__(self, opener: Opener, name: str, schema: Schema, length: int, access: int) -> None:
        self._opener, self._access = opener, int(access)
        self.name, self.schema, self.length, self.access = name, schema, length, Access(access)

    def opener(self) -> Opener:
        return self._opener

    @property
    def context(self) -> ReadContext:
        return self._opener.context

    @property
    def digest(self) -> str:
        return self._opener.identity()

    @cached
    def checkouts(self) -> Checkouts:
        return (checkout,) if (checkout := self._opener.checkout) else self.context.copied_from

    @cached
    def _file(self) -> Source:
        file = self._opener.open()
        require_readable_as(file, self.schema)
        return file

    def _make_target(self) -> Source:
        file = self._file
        return file if file.schema == self.schema else each_converted([file], self.schema)[0]

    def opened(self) -> Source:
        return self._file

    def deferred(self) -> Deferred:
        """A copy that is not open yet. What the copy opens and reads is freed with it."""
        assert self.name is not None
        return Deferred(self._opener, self.name, self.schema, self.length, self.access)

    def combined(self, sources: Sequence[Source], schema: Schema, mapped: bool) -> Source | None:
        return self._file.combined(sources, schema, mapped)

    def children(self) -> Sequence[Source]:
        return ()  # Not the file itself, or listing a set's files would open them all.

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self.deferred(), rows

    def verify(self, meter: Meter) -> None:
        self._file.verify(meter)
        self._opener.verify_related_files()

    def close(self) -> None:
        if "_file" in vars(self):
            self._file.close()
