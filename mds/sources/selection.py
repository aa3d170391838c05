"""Some rows of another source."""

from collections.abc import Collection, Sequence
from typing import Any

from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, as_array, pick
from mds.core.schema import Key
from mds.sources.base import Source, Table
from mds.sources.memory import no_rows


class Selection(Source):
    """The rows may come in any order, and more than once. Nothing is read until it is asked for."""

    def __init__(self, source: Source, rows: Rows) -> None:
        self._source, outer = source.as_selection()
        self._rows = pick(outer, rows)
        self.schema, self.length, self.access = source.schema, len(rows), source.access
        self.reorders_rows = not isinstance(self._rows, range)

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        return self._source.take(pick(self._rows, rows), keys)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._source.lengths(pick(self._rows, rows), key)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return self._source.take_decoded(pick(self._rows, rows), key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return self._source.take_padded(pick(self._rows, rows), key, fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        rows = as_array(pick(self._rows, steps.rows))
        return self._source.take_steps(steps._replace(rows=rows), key)

    def as_selection(self) -> tuple[Source, Rows]:
        return self._source, self._rows

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return self._source.narrowed(pick(self._rows, rows))


def excerpt(source: Source, rows: Rows) -> Source:
    """These rows, as a source that pickles without the files and arrays of any other row."""
    return Selection(*source.narrowed(rows)) if len(rows) else no_rows(source.schema)
