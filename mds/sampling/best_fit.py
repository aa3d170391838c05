"""Best-fit packing, longest first: each piece goes to the fullest bin that has room for it."""

from bisect import bisect_left, insort
from collections import defaultdict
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
    moves, bins = _moves(distinct[::-1].tolist(), counts[::-1].tolist(), capacity)
    first, many, each = np.fromiter(moves, np.int64, len(moves)).reshape(-1, 3).T
    bin_of = np.empty(len(sizes), np.int64)
    bin_of[stable_order(-sizes)] = expand(first, many).repeat(each.repeat(many))
    leaders = np.full(bins, len(sizes))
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


def _moves(sizes: list[int], counts: list[int], capacity: int) -> tuple[list[int], int]:
    """Triples of a first bin, a number of bins and the pieces that each gets; and all bins' number.

    Bins with equal room are filled together, so the work is for each size, not each piece. It is
    one loop without calls, as it runs for every strip.
    """
    moves, opened = list[int](), 0
    by_room = defaultdict[int, list[tuple[int, int]]](list)  # A first bin, and a number of bins.
    rooms: list[int] = []  # Rising, with one entry for each of those runs of bins.
    for size, count in zip(sizes, counts, strict=True):
        while count:
            if rooms and rooms[-1] >= size:
                room = rooms.pop(bisect_left(rooms, size))
                first, bins = by_room[room].pop()
            else:
                room, first, bins = capacity, opened, ceil_divide(count, capacity // size)
                opened += bins
            each = room // size if room // size < count else count
            many = count // each if count // each < bins else bins
            moves += first, many, each
            count -= many * each
            if left := room - each * size:
                insort(rooms, left)
                by_room[left].append((first, many))
            if many < bins:
                insort(rooms, room)
                by_room[room].append((first + many, bins - many))
    return moves, opened
