"""What every kind of table is turned into first: batches of rows, read as flat columns."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mds.base.errors import concerning
from mds.core import ragged
from mds.core.convert.columns import naming_bad_row
from mds.core.convert.flat import Columns, FlatColumn
from mds.core.dtypes import is_string
from mds.core.schema import Column, Schema

T = TypeVar("T")

# A batch has about this many bytes, and at most this many rows.
BATCH_BYTES, BATCH_ROWS = 4 << 20, 1 << 16


class TableBatch(NamedTuple):
    """Consecutive rows of a table."""

    length: int
    read: Callable[[range], Columns]
    """Converts some of the rows. After an error it is called on fewer, to find the row at fault."""
    place: Callable[[int], str]
    """Such as "line 7", for a row of the batch."""
    file: str = "the table"
    known: Schema = Schema()
    """If the table was exported from a set, the schema of that set."""
    siblings: Sequence[TableBatch] = ()
    """If the table has several files, a batch of no rows for each."""


TableBatches: TypeAlias = Generator[TableBatch, None, None]
"""All of a table. Closing it releases the files and threads that it reads with."""


def blaming(work: Callable[[range], T], length: int, place: Callable[[int], str], file: str) -> T:
    """`work` on all rows of a batch. An error names the file and the first bad row."""
    with concerning(file):
        return naming_bad_row(work, length, place)


def type_of(flat: FlatColumn) -> Column:
    return Column(flat.dtype, flat.shape, len(flat.levels))


def stored_items(flat: FlatColumn, rows: int) -> Any:
    """What lies below the column's ragged levels, in stored form."""
    if is_string(flat.dtype):
        return ragged.nest_strings(
            [], flat.items_shape(rows), flat.elements.offsets, flat.elements.data
        )
    return flat.elements.reshape(flat.items_shape(rows))


def mask_of_nulls(flat: FlatColumn, rows: int) -> Any:
    return None if (mask := flat.mask(rows)) is None else ragged.nest(*mask)
