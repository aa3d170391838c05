"""Some rows of another source."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.ranges import Ranges
from mds.core.rows import Rows, Steps, as_array, pick
from mds.core.schema import Key
from mds.sources.base import Source, Table
from mds.sources.memory import no_rows


class ChosenRows(Source):
    """The rows may come in any order, and more than once. Nothing is read until it is asked for."""

    _source: Source

    @abstractmethod
    def rows_below(self, rows: Rows) -> Rows:
        """The numbers that these rows have in the child."""

    @abstractmethod
    def ranges_below(self) -> Ranges:
        """The same for all rows."""

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self._source.take(self.rows_below(rows), keys)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._source.lengths(self.rows_below(rows), key)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return self._source.take_decoded(self.rows_below(rows), key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self._source.take_padded(self.rows_below(rows), key, fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        rows = as_array(self.rows_below(steps.rows))
        return self._source.take_steps(steps._replace(rows=rows), key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self._source.narrowed(self.rows_below(rows))


class Selection(ChosenRows):
    """One range of rows, or a number for each row."""

    def __init__(self, source: Source, rows: Rows) -> None:
        self._source, outer = source.as_selection()
        self._rows = pick(outer, rows)
        self.schema, self.length, self.access = source.schema, len(rows), source.access
        self.reorders_rows = not isinstance(self._rows, range)

    def rows_below(self, rows: Rows) -> Rows:
        return pick(self._rows, rows)

    def ranges_below(self) -> Ranges:
        return Ranges.of(self._rows)

    def as_selection(self) -> tuple[Source, Rows]:
        return self._source, self._rows


class Spliced(ChosenRows):
    """Many ranges of rows, so that a few edits of a huge set take little memory."""

    reorders_rows = True

    def __init__(self, source: Source, ranges: Ranges) -> None:
        self._source, self._ranges = source, ranges
        self.schema, self.length, self.access = source.schema, len(ranges), source.access

    def rows_below(self, rows: Rows) -> Rows:
        return self._ranges.pick(rows)

    def ranges_below(self) -> Ranges:
        return self._ranges


def spliced(source: Source, ranges: Ranges) -> Source:
    return source if ranges == Ranges.of(range(source.length)) else Spliced(source, ranges)


def excerpt(source: Source, rows: Rows) -> Source:
    """These rows, as a source that pickles without the files and arrays of any other row."""
    return Selection(*source.narrowed(rows)) if len(rows) else no_rows(source.schema)
