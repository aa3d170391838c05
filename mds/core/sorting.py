"""Stable orders. NumPy's own stable sort is several times slower than its unstable one."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mds.base.threads import ordered_map
from mds.core.dtypes import Array, Bytes, Ints
from mds.core.rows import in_budgets
from mds.core.spans import gather

# Python's sort beats further passes of NumPy once few strings are tied, or they share a long start.
_FEW_TIES, _DEEPEST = 200, 256
# This many tied strings stay in the processor's cache from pass to pass.
_CACHED_TIES = 1 << 15
# Entry `n` masks the first `n` bytes of a big-endian word.
_FIRST_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(8)], np.uint64)


def stable_order(keys: Ints) -> Ints:
    bits = len(keys).bit_length()
    if not len(keys) or int(keys.max()) - int(keys.min()) >= 1 << 63 - bits:
        return np.argsort(keys, kind="stable")
    # With its position in its low bits no key is tied, so any sort is stable.
    packed: Ints = (keys - keys.min()) << bits | np.arange(len(keys))
    packed.sort()
    return packed & (1 << bits) - 1


def ranks(values: Array) -> Ints:
    """Integers that compare as the values do. There must be no NaN."""
    if values.dtype.kind in "biu" and values.itemsize < 8:
        return values.astype(np.int64)
    if (
        values.dtype == np.int64
        and len(values)
        and max(-int(values.min()), int(values.max())) < 1 << 32
    ):
        return values
    return np.unique(values, return_inverse=True)[1]


class _Ties(NamedTuple):
    """Positions in the order so far, in groups of strings with the same first `depth` bytes."""

    positions: Ints
    depth: int


def string_ranks(offsets: Ints, data: Bytes) -> Ints:
    """As `ranks`, for strings by their bytes. Each pass sorts those still tied by a few more."""
    sorter, count = _StringSorter(offsets, data), len(offsets) - 1
    waiting = [_Ties(np.arange(count), 0)]
    while waiting:
        waiting = [part for parts in ordered_map(sorter.advance, waiting) for part in parts]
    result = np.empty(count, np.int64)
    result[sorter.order] = sorter.starts_group.cumsum()
    return result


class _StringSorter:
    """A radix sort. NumPy's sort of text is slower, and stops comparing at a NUL."""

    def __init__(self, offsets: Ints, data: Bytes) -> None:
        self._data = np.concatenate([data, np.zeros(8, np.uint8)])
        self.order = np.arange(len(offsets) - 1)
        self.starts_group = self.order == 0
        # These move with the order, so that each pass reads them in turn.
        self._starts, self._sizes = offsets[:-1].copy(), np.diff(offsets)

    def advance(self, ties: _Ties) -> list[_Ties]:
        """Sort the ties fully if they fit the cache. Else make one pass, and return those left."""
        if len(ties.positions) <= _CACHED_TIES or ties.depth > _DEEPEST:
            self._finish(ties)
            return []
        ties = self._refined(ties)
        firsts = np.append(np.flatnonzero(self.starts_group[ties.positions]), len(ties.positions))
        spans = in_budgets(np.diff(firsts), _CACHED_TIES)
        return [_Ties(ties.positions[firsts[s.start] : firsts[s.stop]], ties.depth) for s in spans]

    def _refined(self, ties: _Ties) -> _Ties:
        """Sort each group by its next few bytes, and return the strings that are still tied."""
        positions, keys = ties.positions, self.starts_group[ties.positions].cumsum(dtype=np.uint64)
        # A key is the group, then the next bytes, then in 3 bits how many of those there are.
        width = (61 - int(keys[-1]).bit_length()) // 8
        taken = np.minimum(self._sizes[positions] - ties.depth, width)
        words = (
            gather(self._data, self._starts[positions] + ties.depth, 8).view(">u8")
            & _FIRST_BYTES[taken]
        )
        words >>= 61 - 8 * width
        keys <<= 8 * width + 3
        keys |= words | taken.view(np.uint64)
        # Strings that are repeated stay tied to their ends, so later passes find little to move.
        if falls := np.count_nonzero(keys[1:] < keys[:-1]):
            order = keys.argsort(kind="stable" if 16 * falls < len(keys) else None)
            keys = keys[order]
            self._move(positions, positions[order])
        self.starts_group[positions] = is_first = np.append(True, keys[1:] != keys[:-1])
        goes_on = ~(is_first & np.append(is_first[1:], True)) & (keys & 7 == width)
        return _Ties(positions[goes_on], ties.depth + width)

    def _move(self, targets: Ints, sources: Ints) -> None:
        moved = np.flatnonzero(targets != sources)
        targets, sources = targets[moved], sources[moved]
        for each in (self.order, self._starts, self._sizes):
            each[targets] = each[sources]

    def _finish(self, ties: _Ties) -> None:
        while len(ties.positions) > _FEW_TIES and ties.depth <= _DEEPEST:
            ties = self._refined(ties)
        positions, data = ties.positions, self._data.data
        starts, groups = self._starts[positions], self.starts_group[positions].cumsum().tolist()
        rests = map(
            slice, (starts + ties.depth).tolist(), (starts + self._sizes[positions]).tolist()
        )
        keys = list(zip(groups, (bytes(data[rest]) for rest in rests), strict=True))
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._move(positions, positions[order])
        self.starts_group[positions[1:]] = [keys[a] != keys[b] for a, b in pairwise(order)]
