"""Which rows make up each batch of each epoch. Saved states rest on these orders: see `VERSION`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_array, expand
from mds.sampling import orders

Last: TypeAlias = Literal["keep", "drop", "overlap"]

VERSION = 1
"""Raise it with any change to an order, so that older states are refused and not misread."""

# Enough runs in a window to mix well, each long enough to use most of the blocks that it touches.
_RUNS_IN_A_WINDOW = 32
_LONGEST_RUN_BYTES = 2 << 20
# The fewest and most batches to sort together. More pad less, but vary less between epochs.
_POOL_BATCHES = (32, 512)


class Blocks(NamedTuple):
    """A shuffle of runs of adjacent rows, then of the rows within each window of a few runs."""

    run_rows: int
    window_runs: int

    @classmethod
    def fitting(cls, window_bytes: int, row_bytes: int) -> "Blocks":
        run_bytes = min(_LONGEST_RUN_BYTES, window_bytes // _RUNS_IN_A_WINDOW)
        run_rows = max(1, run_bytes // row_bytes)
        return cls(run_rows, max(1, window_bytes // (run_rows * row_bytes)))

    def permutation(self, length: int, random: "np.random.RandomState") -> Ints:
        starts = random.permutation(np.arange(0, length, self.run_rows, dtype=np.int64))
        rows, done = np.empty(length, np.int64), 0
        for runs in np.array_split(starts, _ceil(len(starts), self.window_runs)):
            window = expand(runs, np.minimum(self.run_rows, length - runs))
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
        batches = _ceil(len(rows), size)
        pools = _ceil(batches, self.pool_batches)
        for number in range(pools):
            pool = rows[number * batches // pools * size : (number + 1) * batches // pools * size]
            pool[:] = pool[np.argsort(self.lengths[pool], kind="stable")]
            # A short batch stays last, after the batch that it may overlap.
            free = len(pool) // size - bool(len(pool) % size)
            if random is not None and free > 1:
                whole = pool[: free * size].reshape(free, size)
                whole[:] = whole[random.permutation(free)]


@dataclass(frozen=True, eq=False)
class Plan:
    """One rank's batches, as a function of the settings and the epoch alone."""

    length: int
    batch_size: int
    last: Last
    seed: int | None
    """`None` keeps the rows in order."""
    blocks: Blocks | None
    buckets: Buckets | None
    rank: int
    world_size: int

    @property
    def share(self) -> range:
        """This rank's places in an epoch's order. They are adjacent, and so are its blocks."""
        start, stop = (n * self.length // self.world_size for n in (self.rank, self.rank + 1))
        if self.last == "drop":
            whole = self.length // self.world_size // self.batch_size
            return range(start, start + whole * self.batch_size)
        if self.last == "overlap":
            return range(start, start + _ceil(self.length, self.world_size))
        return range(start, stop)

    @property
    def per_epoch(self) -> int:
        return _ceil(len(self.share), self.batch_size)

    def order(self, epoch: int) -> Rows:
        """This rank's rows, to be cut every `batch_size`."""
        random = None if self.seed is None else orders.generator(self.seed, epoch)
        rows: Rows
        if random is None:
            rows = range(self.length)
        elif self.blocks and self.length:
            rows = self.blocks.permutation(self.length, random)
        else:
            rows = random.permutation(self.length).astype(np.int64, copy=False)
        rows = rows[self.share.start : self.share.stop]
        if self.buckets:
            self.buckets.arrange(rows := as_array(rows), self.batch_size, random)
        return rows

    def cut(self, order: Rows, first: int, count: int = 1) -> Ints:
        """The rows of batch `first` and of those that adjoin it, up to `count` batches in all."""
        size, start, end = self.batch_size, first * self.batch_size, len(order)
        if self.last == "overlap":
            if start + size > end:
                return as_array(order[-size:])
            end -= end % size
        return as_array(order[start : min(start + count * size, end)])

    def stretches(self, start: int, stop: int | None, count: int = 1) -> Iterator[Ints]:
        """`cut` after `cut`, from batch `start` to the end of an epoch at `stop`, or for ever."""
        per_epoch = self.per_epoch
        while start != stop:
            epoch, batch = divmod(start, per_epoch)
            order = self.order(epoch)
            while batch < per_epoch:
                yield (rows := self.cut(order, batch, count))
                batch += _ceil(len(rows), self.batch_size)
            start = (epoch + 1) * per_epoch


def _ceil(total: int, step: int) -> int:
    return -(-total // step)
