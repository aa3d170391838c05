"""Choices of rows as ranges, which take memory for each range and not for each row."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.core.dtypes import Ints
from mds.core.rows import Rows, expand, offsets_of


@picklable
@dataclass(frozen=True, eq=False)
class Ranges:
    """`counts[i]` rows from `starts[i]` on, for each `i` in turn. No range is empty."""

    starts: Ints
    counts: Ints

    @classmethod
    def of(cls, rows: Rows) -> Ranges:
        if isinstance(rows, range):
            return cls.joined(np.array([rows.start]), np.array([len(rows)]))
        return cls.joined(rows, np.ones(len(rows), np.int64))

    @classmethod
    def joined(cls, starts: Ints, counts: Ints) -> Ranges:
        """These rows in the fewest ranges."""
        starts, counts = starts[counts > 0], counts[counts > 0]
        is_first = np.ones(len(starts), np.bool_)
        is_first[1:] = starts[1:] != (starts + counts)[:-1]
        return cls(starts[is_first], np.add.reduceat(counts, np.flatnonzero(is_first)))

    @classmethod
    def covering(cls, others: Iterable[Ranges]) -> Ranges:
        """Each row that any of the others has, once and in rising order."""
        all_ranges = [cls.of(range(0)), *others]
        starts = np.concatenate([each.starts for each in all_ranges])
        stops = starts + np.concatenate([each.counts for each in all_ranges])
        order = np.argsort(starts, kind="stable")
        starts, stops = starts[order], np.maximum.accumulate(stops[order])
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return cls.joined(starts, stops - starts)

    @cached
    def offsets(self) -> Ints:
        """The position of each range's first row, and then the number of rows."""
        return offsets_of(self.counts)

    @cached
    def _shifts(self) -> Ints:
        return self.starts - self.offsets[:-1]

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self._bytes == other._bytes

    def __hash__(self) -> int:
        return hash(self._bytes)

    @property
    def _bytes(self) -> bytes:
        return self.starts.tobytes() + self.counts.tobytes()

    def as_list(self) -> list[range]:
        return list(map(range, self.starts.tolist(), (self.starts + self.counts).tolist()))

    def gaps(self, length: int) -> Ranges:
        """The other rows below `length`. These must be in rising order."""
        starts = np.append(0, self.starts + self.counts)
        return Ranges.joined(starts, np.append(self.starts, length) - starts)

    def pick(self, positions: Rows) -> Rows:
        """The rows at these positions."""
        if not isinstance(positions, range):
            return positions + self._shifts[self.offsets.searchsorted(positions, "right") - 1]
        rows, _, counts = Moves.to(Ranges.of(positions)).through(self)
        if len(rows) > 1:
            return expand(rows, counts)
        # There is one range or none, so each sum is that range's own number, or 0.
        return range(int(rows.sum()), int(rows.sum() + counts.sum()))

    def positions_of(self, rows: Ints) -> Ints:
        """The inverse of `pick`, for ranges in rising order."""
        return rows - self._shifts[self.starts.searchsorted(rows, "right") - 1]


class Moves(NamedTuple):
    """`counts[i]` rows of a source, from `rows[i]` on, lie at `positions[i]` on in a result."""

    rows: Ints
    positions: Ints
    counts: Ints

    @classmethod
    def to(cls, rows: Ranges) -> Moves:
        """Those that give these rows as the result."""
        return cls(rows.starts, rows.offsets[:-1], rows.counts)

    def at(self, index: Ints | slice) -> Moves:
        return Moves(*(each[index] for each in self))

    def through(self, chosen: Ranges) -> Moves:
        """The same result from another source, of which this source is the `chosen` rows."""
        moves, pieces = self.cut(chosen.offsets)
        return moves._replace(rows=moves.rows + chosen.starts[pieces])

    def cut(self, edges: Ints) -> tuple[Moves, Ints]:
        """The same result from the pieces between these edges, and the piece of each move."""
        stops = self.rows + self.counts
        first = edges.searchsorted(self.rows, "right") - 1
        spanned = edges.searchsorted(stops, "left") - first
        pieces, whole = expand(first, spanned), np.repeat(np.arange(len(first)), spanned)
        starts = np.maximum(self.rows[whole], edges[pieces])
        counts = np.minimum(stops[whole], edges[pieces + 1]) - starts
        positions = (self.positions - self.rows)[whole] + starts
        kept = np.flatnonzero(counts)
        return Moves(starts - edges[pieces], positions, counts).at(kept), pieces[kept]

    def grouped(self, labels: Ints) -> Iterator[tuple[int, Moves]]:
        """Each distinct label, with the moves that have it."""
        order = np.argsort(labels, kind="stable")
        distinct, firsts = np.unique(labels[order], return_index=True)
        moves, edges = self.at(order), pairwise([*firsts.tolist(), len(order)])
        for label, (first, stop) in zip(distinct.tolist(), edges, strict=True):
            yield label, moves.at(slice(first, stop))
