"""The two orders between sorted and fully shuffled: by windows, and by buckets of like length."""

from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Ints
from mds.core.rows import ceil_divide, expand

# Enough strips in a window to mix well, each long enough to use most of the blocks that it touches.
_STRIPS_IN_A_WINDOW = 32
_LONGEST_STRIP_BYTES = 2 << 20
# The fewest and most batches to sort together. More pad less, but vary less between epochs.
_POOL_BATCHES = (32, 512)


class WindowShuffle(NamedTuple):
    """A shuffle of strips of adjacent rows, then of the rows within each window of a few strips."""

    strip_rows: int
    window_strips: int

    @classmethod
    def fitting(cls, window_bytes: int, row_bytes: int) -> "WindowShuffle":
        strip_bytes = min(_LONGEST_STRIP_BYTES, window_bytes // _STRIPS_IN_A_WINDOW)
        strip_rows = max(1, strip_bytes // row_bytes)
        return cls(strip_rows, max(1, window_bytes // (strip_rows * row_bytes)))

    def permutation(self, length: int, random: "np.random.RandomState") -> Ints:
        starts = random.permutation(np.arange(0, length, self.strip_rows, dtype=np.int64))
        rows, done = np.empty(length, np.int64), 0
        for strips in np.array_split(starts, ceil_divide(len(starts), self.window_strips)):
            window = expand(strips, np.minimum(self.strip_rows, length - strips))
            rows[done : done + len(window)] = random.permutation(window)
            done += len(window)
        return rows


class Buckets(NamedTuple):
    """A sort by length within pools of a few batches, then a shuffle of each pool's batches."""

    lengths: Ints
    pool_batches: int

    @classmethod
    def fitting(cls, lengths: Ints, window_batches: int | None) -> "Buckets":
        """Where adjacent rows should be read together, a pool keeps to about one window."""
        fewest, most = _POOL_BATCHES
        pool = most if window_batches is None else min(most, max(fewest, window_batches))
        return cls(np.ascontiguousarray(lengths, "<i8"), pool)

    def arrange(self, rows: Ints, size: int, random: "np.random.RandomState | None") -> None:
        batches = ceil_divide(len(rows), size)
        pools = ceil_divide(batches, self.pool_batches)
        for number in range(pools):
            pool = rows[number * batches // pools * size : (number + 1) * batches // pools * size]
            pool[:] = pool[np.argsort(self.lengths[pool], kind="stable")]
            # A short batch stays last, after the batch that it may overlap.
            free = len(pool) // size - bool(len(pool) % size)
            if random is not None and free > 1:
                whole = pool[: free * size].reshape(free, size)
                whole[:] = whole[random.permutation(free)]
