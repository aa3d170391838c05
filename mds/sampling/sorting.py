"""Stable orders. NumPy's own stable sort is several times slower than its unstable one."""

from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Array, Bytes, Ints
from mds.core.spans import gather
from mds.core.threads import run_all

# Python sorts so few ties, or those this many bytes in, faster than further passes of NumPy do.
_FEW_TIES, _DEEPEST = 200, 256
# So many stay in the processor's cache from pass to pass.
_CACHED_TIES = 1 << 15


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
    """Strings in groups, within each of which the first `depth` bytes are the same."""

    strings: Ints
    starts_group: Array
    depth: int

    def halves(self) -> list["_Ties"]:
        """Cut between two groups, if there are two."""
        if len(edges := np.flatnonzero(self.starts_group)) < 2:
            return [self]
        cut = edges[1 + np.abs(edges[1:] - len(self.strings) // 2).argmin()]
        return [
            _Ties(self.strings[h], self.starts_group[h], self.depth)
            for h in (slice(cut), slice(cut, None))
        ]


def string_ranks(offsets: Ints, data: Bytes) -> Ints:
    """As `ranks`, for strings by their bytes. Each pass sorts those still tied by a few more."""
    sorter, count = _StringSorter(offsets, data), len(offsets) - 1
    large, small = [_Ties(np.arange(count), np.arange(count) == 0, 0)], []
    while large:
        ties = large.pop()
        if len(ties.strings) <= _CACHED_TIES or ties.depth > _DEEPEST:
            small.append(ties)
        else:
            halves = ties.halves()
            large += halves if len(halves) > 1 else [sorter.refined(ties)]
    run_all(sorter.finish, small)
    return sorter.ranks


class _StringSorter:
    def __init__(self, offsets: Ints, data: Bytes) -> None:
        self._offsets, self._data = offsets, np.concatenate([data, np.zeros(8, np.uint8)])
        self.ranks = np.zeros(len(offsets) - 1, np.int64)
        """For each string, how many are known to come before it."""

    def refined(self, ties: _Ties) -> _Ties:
        strings, groups = ties.strings, ties.starts_group.cumsum(dtype=np.uint64)
        # A key is the group, then the next bytes, then in 3 bits how many of those there are.
        width = (61 - int(groups[-1]).bit_length()) // 8
        starts = self._offsets[strings] + ties.depth
        taken = np.minimum(self._offsets[strings + 1] - starts, width).astype(np.uint64)
        words = gather(self._data, starts, 8).view(">u8") >> 64 - 8 * width
        absent = (width - taken) * 8
        keys = (groups << 8 * width | words >> absent << absent) << 3 | taken
        # Strings that are repeated stay tied to their ends, so later passes find little to move.
        order = keys.argsort(
            kind="stable" if 16 * (keys[1:] < keys[:-1]).sum() < len(keys) else None
        )
        strings, keys = strings[order], keys[order]
        is_first = np.append(True, keys[1:] != keys[:-1])
        gains = _run_starts(is_first) - _run_starts(ties.starts_group)
        moved = np.flatnonzero(gains)
        self.ranks[strings[moved]] += gains[moved]
        goes_on = ~(is_first & np.append(is_first[1:], True)) & (keys & 7 == width)
        return _Ties(strings[goes_on], is_first[goes_on], ties.depth + width)

    def finish(self, ties: _Ties) -> None:
        while len(ties.strings) > _FEW_TIES and ties.depth <= _DEEPEST:
            ties = self.refined(ties)
        strings, data = ties.strings, self._data.data
        rests = map(
            slice,
            (self._offsets[strings] + ties.depth).tolist(),
            self._offsets[strings + 1].tolist(),
        )
        entries = zip(
            self.ranks[strings].tolist(),
            (bytes(data[r]) for r in rests),
            strings.tolist(),
            strict=True,
        )
        places: dict[object, int] = {}
        for place, (rank, rest, string) in enumerate(sorted(entries)):
            self.ranks[string] += places.setdefault((rank, rest), place) - places.setdefault(
                rank, place
            )


def _run_starts(is_first: Array) -> Ints:
    return np.maximum.accumulate(np.arange(len(is_first)) * is_first)
