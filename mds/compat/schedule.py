"""Which rows make up each batch of each epoch. Saved states rest on these orders: see `VERSION`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np
import xxhash

from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_array, ceil_divide
from mds.sampling import orders
from mds.sampling.partial_orders import Buckets, WindowShuffle

Last: TypeAlias = Literal["keep", "drop", "overlap"]

VERSION = 1
"""Raise it with any change to an order, so that older states are refused and not misread."""


@dataclass(frozen=True, eq=False)
class Epoch:
    """One rank's batches: batch `i` is `rows[edges[i]:edges[i + 1]]`."""

    rows: Rows
    edges: range
    overlap: int = 0
    """How many rows before its edge the last batch starts."""

    def __len__(self) -> int:
        return len(self.edges) - 1

    def batch(self, number: int) -> Ints:
        start = self.edges[number] - (self.overlap if number == len(self) - 1 else 0)
        return as_array(self.rows[start : self.edges[number + 1]])


@dataclass(frozen=True, eq=False)
class Schedule:
    """One rank's epochs, as a function of the settings alone.

    It is the only code that knows how rows are cut into batches.
    """

    length: int
    batch_size: int
    last: Last
    seed: int | None
    """`None` keeps the rows in order."""
    windows: WindowShuffle | None
    buckets: Buckets | None
    rank: int
    world_size: int

    @property
    def _share(self) -> range:
        """This rank's positions in an epoch's order. Being adjacent, they touch few blocks."""
        start, stop = (n * self.length // self.world_size for n in (self.rank, self.rank + 1))
        if self.last == "drop":
            whole = self.length // self.world_size // self.batch_size
            return range(start, start + whole * self.batch_size)
        if self.last == "overlap":
            return range(start, start + ceil_divide(self.length, self.world_size))
        return range(start, stop)

    @property
    def per_epoch(self) -> int:
        return ceil_divide(len(self._share), self.batch_size)

    def epoch(self, number: int) -> Epoch:
        random = None if self.seed is None else orders.generator(self.seed, number)
        rows: Rows
        if random is None:
            rows = range(self.length)
        elif self.windows and self.length:
            rows = self.windows.permutation(self.length, random)
        else:
            rows = random.permutation(self.length).astype(np.int64, copy=False)
        rows, size = rows[self._share.start : self._share.stop], self.batch_size
        if self.buckets:
            self.buckets.arrange(rows := as_array(rows), size, random)
        overlap = -len(rows) % size if self.last == "overlap" and len(rows) > size else 0
        return Epoch(rows, range(0, len(rows) + size, size), overlap)

    def by_epoch(self, start: int, stop: int | None) -> Iterator[Iterator[Ints]]:
        """As `batches`, with an iterator for each epoch."""
        while start != stop:
            number, first = divmod(start, self.per_epoch)
            yield self._rest_of(number, first)
            start += self.per_epoch - first

    def _rest_of(self, number: int, first: int) -> Iterator[Ints]:
        """Batches are copies, so that an epoch's order is freed before the next one is made."""
        epoch = self.epoch(number)
        for batch in range(first, len(epoch)):
            yield epoch.batch(batch).copy()

    def batches(self, start: int, stop: int | None) -> Iterator[Ints]:
        """Yield the row numbers of batches `start` to `stop`, which is the end of an epoch.

        Batches are counted across epochs. `stop=None` never ends.
        """
        return chain.from_iterable(self.by_epoch(start, stop))

    def settings(self) -> dict[str, Any]:
        """As plain JSON, all that decides the order except the seed."""
        return {
            "version": VERSION,
            "length": self.length,
            "batch_size": self.batch_size,
            "shuffle": "blocks" if self.windows else self.seed is not None,
            "window": list(self.windows) if self.windows else None,
            "last": self.last,
            "bucket_by": self.buckets and xxhash.xxh3_64_hexdigest(self.buckets.lengths.data),
            "pool": self.buckets and self.buckets.pool_batches,
            "rank": self.rank,
            "world_size": self.world_size,
        }

    def __str__(self) -> str:
        return (
            f"rank {self.rank} of {self.world_size}, from {self.length} examples with "
            f"batch_size={self.batch_size} and last={self.last!r}"
        )
