"""Fetching whole strips of a remote set, as `shuffle="blocks"` soon asks for all of their rows."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from mds.base.errors import MdsError
from mds.core.dtypes import Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps, expand
from mds.core.schema import Key
from mds.sampling.plans.source_orders import WindowShuffle
from mds.sources.base import Access, Source, Table

# Requests for so many rows take about as long as one for their strip. One of very many ranks gets
# fewer rows of each strip, and so fetches only those.
_ROWS_WORTH_A_STRIP = 4
_REMEMBERED_WINDOWS = 2


def by_strips(source: Source, windows: WindowShuffle) -> Source:
    is_worth_it = source.access == Access.NETWORK and windows.strip_rows > _ROWS_WORTH_A_STRIP
    # To fetch a strip of decoded files would be to decode each of them twice.
    if is_worth_it and not any(each.decodes_files for each in source.walk()):
        return ByStrips(source, *windows)
    return source


class ByStrips(Source):
    """The same rows. Once a strip is in demand, all of it is read into the block cache."""

    def __init__(self, source: Source, strip_rows: int, window_strips: int) -> None:
        self._source, self._strip_rows, self._window_strips = source, strip_rows, window_strips
        self.schema, self.length, self.access = source.schema, source.length, source.access
        self._asked: dict[frozenset[Key], dict[int, int]] = {}
        """For columns that are read together: how many rows were asked of each recent strip."""

    def children(self) -> Sequence[Source]:
        return [self._source]

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        if not isinstance(rows, range) and len(strips := self._newly_in_demand(rows, keys)):
            starts = strips * self._strip_rows
            whole = expand(starts, np.minimum(self._strip_rows, self.length - starts))
            # Ignore prefetch errors; the batch that needs those rows raises them.
            with suppress(MdsError):
                self._source.take(whole, keys)
        return self._source.take(rows, keys)

    def _newly_in_demand(self, rows: Ints, keys: Collection[Key]) -> Ints:
        """The strips to fetch now. It needs no lock: a race only repeats or skips a prefetch."""
        asked = self._asked.setdefault(frozenset(keys), {})
        strips, counts = np.unique(rows // self._strip_rows, return_counts=True)
        before = np.array([asked.get(strip, 0) for strip in strips.tolist()], np.int64)
        asked.update(zip(strips.tolist(), (before + counts).tolist(), strict=True))
        for old in list(asked)[: -_REMEMBERED_WINDOWS * self._window_strips]:
            asked.pop(old, None)
        is_new = (before < _ROWS_WORTH_A_STRIP) & (before + counts >= _ROWS_WORTH_A_STRIP)
        # A batch touches at most two windows. A wider read must not fetch the whole set.
        wanted: Ints = strips[is_new][: _REMEMBERED_WINDOWS * self._window_strips]
        return wanted

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        return self._source.take_steps(steps, key)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        return self._source.lengths(rows, key)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        return self._source.sizes(rows, key)
