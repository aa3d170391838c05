"""Several sources end to end."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import wraps
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, MdsError
from mds.base.progress import Meter
from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged, unnest
from mds.core.rows import Rows, Steps, as_array, as_index, offsets_of
from mds.core.schema import Key, Schema
from mds.sources.base import Access, Share, Source, Table
from mds.sources.converted import converted
from mds.sources.copying import copy_shares, join_ragged, order_of
from mds.sources.selection import excerpt

Read = TypeVar("Read", bound=Callable[..., Any])


def _from_multi_file_if_scattered(read: Read) -> Read:
    @wraps(read)
    def either_way(self: "Concat", rows: Rows | Steps, *arguments: Any) -> Any:
        # Combining the files pays once they have been asked as often as there are files.
        is_worth_it = not isinstance(rows, range) and self._asked >= len(self._sources)
        if is_worth_it and (multi_file := self._multi_file):
            with suppress(CorruptFileError):  # Read apart, the error names the file.
                return getattr(multi_file, read.__name__)(rows, *arguments)
        return read(self, rows, *arguments)

    return cast(Read, either_way)


class Concat(Source):
    """`schema` must be one that every source fits. A `Concat` of others is as flat as they are."""

    _asked = 0
    """The shares of all reads that were scattered over several sources."""

    def __init__(self, sources: Sequence[Source], schema: Schema) -> None:
        self._sources = [segment for source in sources for segment in source.segments()]
        self._starts = offsets_of([source.length for source in self._sources])
        self.schema, self.length = schema, int(self._starts[-1])
        self.access = max(source.access for source in sources)

    @cached
    def _converted(self) -> list[Source]:
        return converted(self._sources, self.schema)

    @cached
    def _multi_file(self) -> Source | None:
        if self.access != Access.NETWORK:
            with suppress(MdsError, OSError):  # The reads that need a bad file raise its error.
                return self._sources[0].combined(self._sources, self.schema)
        return None

    def close(self) -> None:
        self._asked = 0
        vars(self).pop("_multi_file", None)
        super().close()

    def children(self) -> Sequence[Source]:
        return self._sources

    def segments(self) -> Sequence[Source]:
        return self._sources

    @_from_multi_file_if_scattered
    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        shares = self.shares(rows)
        if len(shares) == 1 and (only := shares[0]).source.access != Access.MEMORY:
            return only.source.take(only.rows, keys)
        return copy_shares(self, shares, rows, keys, None)

    @_from_multi_file_if_scattered
    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return super().take_decoded(rows, key)

    @_from_multi_file_if_scattered
    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return super().take_padded(rows, key, fill)

    @_from_multi_file_if_scattered
    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        shares = self.shares(steps.rows)
        pieces = [
            unnest(source.take_steps(steps.at(positions)._replace(rows=as_array(own)), key))
            for source, own, positions in shares
        ]
        return join_ragged(pieces, shares, self.schema.columns[key], Meter())

    @_from_multi_file_if_scattered
    def lengths(self, rows: Rows, key: Key) -> Ints:
        counts = np.empty((self.schema.columns[key].depth, len(rows)), np.int64)
        for source, own, positions in self.shares(rows):
            counts[:, as_index(positions)] = source.lengths(own, key)
        return counts

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        if not (len(rows) and self.schema.columns[key].depth):
            return super().sizes(rows, key)
        each = (source.sizes(own, key) for source, own, _ in self.shares(rows))
        return [sum(level) for level in zip(*each, strict=True)]

    def shares(self, rows: Rows) -> list[Share]:
        if not len(rows):
            return []
        sources = self._converted
        if isinstance(rows, range):
            first, last = self._starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
            shares = []
            bounds = pairwise(self._starts[first : last + 2].tolist())
            for source, (start, stop) in zip(sources[first : last + 1], bounds, strict=True):
                low, high = max(start, rows.start), min(stop, rows.stop)
                positions = range(low - rows.start, high - rows.start)
                shares.append(Share(source, range(low - start, high - start), positions))
            return shares
        owners = self._starts.searchsorted(rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        own = rows[order] - self._starts[owners]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        self._asked += len(cuts) - 1 if len(cuts) > 2 else 0
        return [Share(sources[owners[a]], own[a:b], order[a:b]) for a, b in pairwise(cuts)]

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        shares = self.shares(rows)
        joined = Concat([excerpt(share.source, share.rows) for share in shares], self.schema)
        return joined, range(len(rows)) if isinstance(rows, range) else order_of(shares)
