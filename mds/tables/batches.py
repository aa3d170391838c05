"""What every kind of table is turned into first: batches of rows, which are read as leaves."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mds.base.errors import MdsError, concerning
from mds.core.convert.leaves import Leaf
from mds.core.schema import Schema

T = TypeVar("T")

# A batch is cut to about this size, and a part gathers as much.
BATCH_BYTES, BATCH_ROWS = 4 << 20, 1 << 16


class Columns(NamedTuple):
    leaves: list[Leaf]
    metadata: dict[str, list[Any]]


class Batch(NamedTuple):
    """Consecutive rows of a table."""

    length: int
    read: Callable[[range], Columns]
    """Converts some of the rows. After an error it is called on fewer, to find the row at fault."""
    place: Callable[[int], str]
    """Such as "line 7", for a row of the batch."""
    file: str = "the table"
    known: Schema = Schema()
    """The schema of the set that the table was made from."""
    siblings: Sequence[Batch] = ()
    """If the table has several files, a batch of no rows for each."""


Batches: TypeAlias = Generator[Batch, None, None]
"""All of a table. Closing it releases the files and threads that it reads with."""


def blaming(work: Callable[[range], T], length: int, place: Callable[[int], str], file: str) -> T:
    """`work` on all rows. If it fails, bisect for the first bad row, and name that in the error."""

    def fails(count: int) -> bool:
        try:
            work(range(count))
        except MdsError:
            return True
        return False

    with concerning(file):
        try:
            return work(range(length))
        except MdsError:
            count = bisect_left(range(length), True, key=fails)
            if not count:
                raise
        with concerning(place(count - 1)):
            return work(range(count))  # It raises.
