"""The one interface that carries all data."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.base.progress import Meter
from mds.core import ragged
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, as_array, as_index, in_steps
from mds.core.schema import Key, Schema
from mds.sources.checkouts import Checkouts, all_of

Table: TypeAlias = dict[Key, Any]
"""Columns of equal length, each an array or a `Ragged`.

Sources give them in their stored form, in which each text or bytes value is a ragged row of bytes.
"""

# The lengths of ragged rows are read for this many rows at a time, to bound their memory.
ROWS_AT_ONCE = 1 << 17


class Access(IntEnum):
    """Where a source's rows come from, nearest first."""

    MEMORY = 0
    MAP = 1
    """A local file whose rows need no decoding."""
    DISK = 2
    NETWORK = 3


class SubRead(NamedTuple):
    """One source's part of a read: which of its rows, and their positions in the result."""

    source: Source
    rows: Rows
    positions: Rows


class Source(ABC):
    """Rows under a schema. A source never changes, and serves several threads at once.

    A leaf is a file, a store or arrays in memory. A view computes its rows from other sources, its
    children. A new kind of source sets `schema`, `length` and `access`, keeps its constructor's
    arguments as attributes, and defines the three abstract methods. All else has a right default.
    """

    schema: Schema
    length: int
    access: Access
    name: str | None = None
    """The path or URL, if the source is one file or store."""
    table: Table | None = None
    """For a source in memory: the columns that it holds in their stored form."""
    reorders_rows = False
    """Whether this view itself gives its children's rows out of order."""
    decodes_files = False
    """Whether this view itself decodes images or audio, which costs more than reading them."""
    expands_rows = False
    """Whether this view's rows take far more bytes than it reads for them."""
    is_flat = False
    """Whether the views below this one have a fixed depth, so that flattening leaves them alone."""
    operation = "a computation"
    """For messages: what a view that computes new values does."""

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("mds."):
            picklable(cls)

    @abstractmethod
    def children(self) -> Sequence[Source]:
        """The sources that this one reads from."""

    @abstractmethod
    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        """These columns of these rows: new arrays, except for a range of a source in memory."""

    @abstractmethod
    def lengths(self, rows: Rows, key: Key) -> Ints:
        """`[depth, N]`: each row's entries at each level of a ragged column. Reads no values."""

    # What follows from the children.

    def walk(self) -> Iterator[Source]:
        """This source and all below it, depth first. One that several views read comes once."""
        seen, stack = set[Source](), [self]
        while stack:
            if (source := stack.pop()) not in seen:
                seen.add(source)
                yield source
                stack += reversed(source.children())

    def leaves(self) -> Iterator[Source]:
        """The files, stores and arrays in memory that this source reads from."""
        return (source for source in self.walk() if not source.children())

    @cached
    def checkouts(self) -> Checkouts:
        """The versions of shard sets that its rows come from. A copy of rows keeps them."""
        return all_of(child.checkouts for child in self.children())

    def file_names(self) -> list[str]:
        return [leaf.name for leaf in self.leaves() if leaf.name]

    def is_scattered(self) -> bool:
        """Whether rows that are adjacent here may lie far apart where they are stored."""
        return any(source.reorders_rows for source in self.walk())

    def verify(self, meter: Meter) -> None:
        """Check every stored byte, advancing the meter by rows. Only leaves override this."""
        for leaf in self.leaves():
            if leaf is not self:
                leaf.verify(meter)

    def close(self) -> None:
        """Let go of open files and cached blocks. Only leaves override this."""
        for source in self.walk():
            if source.children():
                source.drop_caches()
            elif source is not self:
                source.close()

    # Overriding any of these only saves time or memory.

    def drop_caches(self) -> None:  # noqa: B027 (most views have none)
        """Let go of what this view itself has cached, as it is closed."""

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        """A column as users see it, with text and bytes decoded."""
        return ragged.from_stored(self.take(rows, [key])[key], *self.schema.column(key))

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        """A ragged column, padded, and its mask."""
        return ragged.pad(self.take(rows, [key])[key], range(len(rows)), fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        """Some steps of each of some rows of a ragged column. `steps` names at least one row.

        In a column of single `bytes` values, a step is a byte.
        """
        rows, positions = np.unique(steps.rows, return_inverse=True)
        return ragged.take_steps(self.take(rows, [key])[key], steps._replace(rows=positions))

    def take_into(self, rows: Rows, out: Table, positions: Rows) -> None:
        """Copy rows of the dense columns that `out` has to these positions in it."""
        for key, column in self.take(rows, out.keys()).items():
            out[key][as_index(positions)] = column

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        """The number of rows, then their total entries at each ragged level."""
        totals = np.zeros(self.schema.columns[key].depth, np.int64)
        for some in in_steps(rows, ROWS_AT_ONCE) if len(totals) else ():
            totals += self.lengths(some, key).sum(axis=1)
        return [len(rows), *totals.tolist()]

    def sub_reads(self, rows: Rows) -> list[SubRead]:
        """Which sources to ask for these rows. Each has this source's columns."""
        return [SubRead(self, rows, range(len(rows)))] if len(rows) else []

    def inputs(self) -> Sequence[Source]:
        """The inputs, if this is a merge: end to end and under its schema, they give its rows."""
        return [self]

    def as_selection(self) -> tuple[Source, Rows]:
        """The source that a selection chooses from, and the chosen rows. Else all of this one."""
        return self, range(self.length)

    def origin(self, key: Key) -> tuple[Source, Key]:
        """The source that this column is taken from unchanged, and its key there."""
        return self, key

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        """For a worker: a source with little else than these rows, and their numbers in it."""
        return self, rows

    def opened(self) -> Source:
        """The file or store itself, if this source stands in for one."""
        return self

    def combined(self, sources: Sequence[Source], schema: Schema, mapped: bool) -> Source | None:
        """One reader of these files end to end, if this format has one. Random rows need a map."""
        return None


def take_arrays(source: Source, rows: Rows, keys: Collection[Key]) -> Table:
    """As `source.take`, but as users see the columns."""
    if not (strings := source.schema.string_columns):
        return source.take(rows, keys)
    arrays = source.take(rows, [key for key in keys if key not in strings])
    return arrays | {key: source.take_decoded(rows, key) for key in keys if key in strings}


def crop(source: Source, steps: Steps, key: Key) -> Any:
    """As `source.take_steps`, but decoded. A column without steps, such as a mask, is not cut."""
    column = source.schema.column(key)
    if not (column.depth and len(steps.rows)):
        return source.take_decoded(steps.rows, key)
    return ragged.from_stored(source.take_steps(steps, key), *column)


def to_copy(source: Source, rows: Rows) -> Rows:
    """The same rows, named so that `source.take` copies them. A range would give views."""
    return as_array(rows) if source.access == Access.MEMORY else rows
