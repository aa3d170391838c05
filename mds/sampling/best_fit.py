"""Best-fit packing, longest first: each piece goes to the fullest bin that has room for it."""

from bisect import bisect_left, insort
from itertools import pairwise

import numpy as np

from mds.core.dtypes import Ints
from mds.core.rows import ceil_divide, expand, offsets_of
from mds.core.sorting import stable_order


def best_fit(sizes: Ints, capacity: int) -> tuple[Ints, Ints]:
    """The pieces, bin after bin, and where each bin starts. Sizes are from 1 to `capacity`.

    Bins come in the order of their first pieces, and pieces keep their order within a bin.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    bins = _Bins(capacity)
    for size, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        bins.fill(size, count)
    first, many, each = np.array(bins.moves, np.int64).reshape(-1, 3).T
    bin_of = np.empty(len(sizes), np.int64)
    bin_of[stable_order(-sizes)] = expand(first, many).repeat(each.repeat(many))
    leaders = np.full(bins.count, len(sizes))
    np.minimum.at(leaders, bin_of, np.arange(len(sizes)))
    return stable_order(leaders[bin_of]), offsets_of(np.bincount(bin_of)[leaders.argsort()])


def best_fit_in_strips(sizes: Ints, capacity: int, strip_size: int) -> tuple[Ints, Ints, Ints]:
    """As `best_fit`, within runs of pieces of about this size; and each run's first bin."""
    totals = sizes.cumsum()
    total = int(totals[-1]) if len(sizes) else 0
    strips = max(1, total // strip_size)
    cuts = totals.searchsorted([total * number // strips for number in range(1, strips)], "right")
    orders, counts = [], []
    for start, stop in pairwise([0, *cuts.tolist(), len(sizes)]):
        order, offsets = best_fit(sizes[start:stop], capacity)
        orders.append(start + order)
        counts.append(np.diff(offsets))
    edges = offsets_of(list(map(len, counts)))
    return np.concatenate(orders), offsets_of(np.concatenate(counts)), edges


class _Bins:
    """Bins with equal room are filled together, so the work is for each size, not each piece."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self.count = capacity, 0
        self._by_room: dict[int, list[range]] = {}
        self._rooms: list[int] = []
        """The keys of `_by_room`, rising."""
        self.moves: list[tuple[int, int, int]] = []
        """The first of some bins, how many they are, and how many pieces each of them got."""

    def fill(self, size: int, count: int) -> None:
        while count:
            room, bins = self._fullest_with_room(size, count)
            each = min(room // size, count)
            many = min(len(bins), count // each)
            self.moves.append((bins[0], many, each))
            self._keep(bins[:many], room - each * size)
            self._keep(bins[many:], room)
            count -= many * each

    def _fullest_with_room(self, size: int, count: int) -> tuple[int, range]:
        if (position := bisect_left(self._rooms, size)) == len(self._rooms):
            start = self.count
            self.count += ceil_divide(count, self._capacity // size)
            return self._capacity, range(start, self.count)
        room = self._rooms[position]
        bins = self._by_room[room].pop()
        if not self._by_room[room]:
            del self._by_room[room], self._rooms[position]
        return room, bins

    def _keep(self, bins: range, room: int) -> None:
        if bins and room:
            if room not in self._by_room:
                insort(self._rooms, room)
            self._by_room.setdefault(room, []).append(bins)
