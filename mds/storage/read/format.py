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


class Salvage(NamedTuple):
    """What can still be read of a damaged set."""

    schema: Schema
    readable: Sequence[tuple[int, Source]]
    """Sources, each with the number of its first row. A `Stored` one may have damaged blocks."""
    rows: int
    tail_unknown: bool = False
    digest: str | None = None
    """The digest of the whole file, if its last trailer is intact."""


class Format(ABC):
    """A way to store a set. Formats are recognized by content, not by name."""

    marker: str | None = None
    """If the format is a folder, the name of the file that identifies it."""

    @abstractmethod
    def open(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        """The set, or None if the location holds no set in this format."""

    def open_version(
        self, location: Location, context: ReadContext, version: int | str
    ) -> Source | None:
        """As `open`, for a format that has versions."""
        return None

    def stored_files(self, location: Location, context: ReadContext) -> Sequence[Source] | None:
        """As `open`, to verify: each file of each version."""
        return self.open(location, context)

    @abstractmethod
    def salvage(self, location: Location, context: ReadContext) -> Salvage | None:
        """As `open`, for a set that may be damaged."""

    def check_opened(self, sources: Sequence[Source]) -> None:  # noqa: B027
        """Finish the checks that `open` put off, because they cost less for many files at once."""

    def check_folder(self, folder: Location, entries: list[str], has_sets: bool) -> None:  # noqa: B027
        """Raise if a folder that no format could open holds a broken set of this format."""

    def check_new_entry(self, location: Location) -> None:  # noqa: B027
        """Raise if a set saved here would lie inside a set of this format, and be ignored."""

    def check_new_file(self, location: Location) -> None:  # noqa: B027
        """Raise if a file saved here would share its name with a set of this format."""

    def without_unfinished(self, found: list[Location], context: ReadContext) -> list[Location]:
        """A pattern's matches, without the files that a writer has not committed."""
        return found


class WriteOptions(NamedTuple):
    compression: Compression
    block_bytes: int | None
    sync: bool
    meter: Meter
    keeps_parts: bool
    """Whether the inputs of a merge may stay separate parts, so that their blocks can be copied."""


class SavedFormat(Format):
    """A format that `save` writes."""

    name: str
    suffix: str

    @abstractmethod
    def staged(
        self, source: Source, location: Location, options: WriteOptions
    ) -> AbstractContextManager[None]:
        """Write the set on entry, and publish it only if the `with` block raises no error."""
