"""Finding the examples that are still intact in a damaged file, store or shard set."""

import errno
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

from mds.base.errors import MdsError, reword
from mds.core.display import counted, format_rows
from mds.core.ranges import Ranges
from mds.sources.base import Source
from mds.sources.memory import no_rows
from mds.sources.merging import Concat
from mds.sources.selection import Selection
from mds.storage.formats import FORMATS
from mds.storage.io.locations import Location
from mds.storage.read.context import ReadContext
from mds.storage.read.stored import Stored


@dataclass(frozen=True)
class Recovery:
    """What `recover` saved and lost.

    Attributes:
        saved: The number of examples written.
        lost: The rows that are gone, numbered as they were in the source.
        tail_unknown: Whether more rows may have followed, of which no record is left.
    """

    saved: int
    lost: tuple[range, ...]
    tail_unknown: bool = False

    def __str__(self) -> str:
        count = sum(map(len, self.lost))
        losses = [f"{count:,} ({format_rows(list(self.lost), len(self.lost))})"] if count else []
        if self.tail_unknown:
            losses.append(f"any from row {self.saved + count} on")
        return f"saved {counted(self.saved, 'example')}, lost {' and '.join(losses) or 'none'}"


def find_intact(location: Location, context: ReadContext) -> tuple[Source, Recovery]:
    """The rows that can still be read, as a source, and the report of what is lost."""
    try:
        found = next(filter(None, (each.salvage(location, context) for each in FORMATS)), None)
    except MdsError as error:
        if "`mds recover`" in str(error):  # Do not advise the command that has just failed.
            reword(error, remedy="nothing can be saved from it, so restore it from a copy")
        raise
    if found is None:
        problem = "There is no file, Zarr store or shard set to recover"
        raise FileNotFoundError(errno.ENOENT, problem, location.name)
    schema = found.schema
    pieces: list[Source] = []
    kept: list[range] = []
    for first, source in found.readable:
        lost = source.lost_rows().values() if isinstance(source, Stored) else ()
        for good in _gaps(chain.from_iterable(lost), source.length):
            pieces.append(Selection(source, good))
            kept.append(range(first + good.start, first + good.stop))
    intact = Concat(pieces, schema) if pieces else no_rows(schema)
    return intact, Recovery(intact.length, tuple(_gaps(kept, found.rows)), found.tail_unknown)


def _gaps(ranges: Iterable[range], length: int) -> list[range]:
    """The ranges below `length` that these do not cover."""
    return Ranges.covering(map(Ranges.of, ranges)).gaps(length).as_list()
