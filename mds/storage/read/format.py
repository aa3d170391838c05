"""What a storage format must provide. `mds/storage/formats.py` lists the formats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from mds.base.progress import Meter
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Compression
from mds.storage.read.context import ReadContext
from mds.storage.read.deferred import Deferred
from mds.storage.read.stored import Stored


class Salvage(NamedTuple):
    """What is left of a damaged set."""

    schema: Schema
    readable: list[tuple[int, Stored]]
    """The sources whose manifest is whole, each with the number of its first row."""
    rows: int
    tail_unknown: bool = False
    digest: str | None = None
    """The digest of the whole file, if its last trailer is still there."""


class Format(ABC):
    """A way to store a set, which is told from the others by its content."""

    marker: str | None = None
    """If the format is a folder, the file in it that makes it one."""

    @abstractmethod
    def open(self, location: Location, context: ReadContext) -> Sequence[Stored | Deferred] | None:
        """The set's files, or None if what is there is not of this format."""

    @abstractmethod
    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        """As `open`, for a set that may be damaged."""

    def check_opened(self, sources: Sequence[Source]) -> None:  # noqa: B027
        """Make the checks that `open` has left, because they cost less for many files at once."""

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:  # noqa: B027
        """Raise if a folder that no format opens is what remains of a set in this one."""

    def check_new_entry(self, location: Location) -> None:  # noqa: B027
        """Raise if a set saved here would lie in a set of this format, and not be read with it."""

    def without_unfinished(self, found: list[Location], context: ReadContext) -> list[Location]:
        """Leave out of a pattern's matches what a writer of this format has not committed."""
        return found


class WriteOptions(NamedTuple):
    compression: Compression
    block_bytes: int | None
    sync: bool
    meter: Meter
    keeps_parts: bool
    """Whether the inputs of a merge may stay apart, so that their blocks can be copied."""


class SavedFormat(Format):
    """A format that `save` writes."""

    name: str
    suffix: str

    @abstractmethod
    def staged(
        self, source: Source, location: Location, options: WriteOptions
    ) -> AbstractContextManager[None]:
        """Write the set on entry, and let it appear only if the block ends well."""
