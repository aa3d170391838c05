"""The order that `batches` and the loaders of bare sets had in releases 1.0 and 1.1.

There, each rank took one contiguous share of an epoch's order, and a state belonged to one rank.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from mds.base.cached import cached
from mds.base.errors import SchemaError
from mds.base.pickling import picklable
from mds.compat.blocks import WindowShuffle
from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_array, ceil_divide
from mds.sampling import orders
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.plan import BatchKey, Plan, Position, Ranking, RoundGroup
from mds.sampling.states import StoredCount, StoredPositive, parsing_state


class _ScheduleState(msgspec.Struct):
    version: Literal[1]
    length: StoredCount
    batch_size: StoredPositive
    last: Literal["keep", "drop", "overlap"]
    shuffle: bool | Literal["blocks"]
    seed: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None
    window: tuple[StoredPositive, StoredPositive] | None
    pool: StoredPositive | None
    """With `bucket_by`, the batches that were sorted together."""
    rank: StoredCount
    world_size: StoredPositive
    schema: str
    position: StoredCount
    """The batches that were consumed, over all epochs."""

    def __post_init__(self) -> None:
        if self.window and self.shuffle != "blocks":
            raise ValueError("it has a `window`, but is not shuffled by blocks")


def is_old_state(state: Any) -> bool:
    return isinstance(state, Mapping) and "position" in state


def _parsed(state: Mapping[str, Any]) -> _ScheduleState:
    with parsing_state():
        return msgspec.convert(state, _ScheduleState)


@picklable
@dataclass(frozen=True, eq=False)
class Schedule(Plan):
    """The rest of a run that saved such a state. A position's offset counts its rank's batches."""

    state: Mapping[str, Any]
    lengths: Ints | None
    """For each row, what `bucket_by` gives."""

    @classmethod
    def of(cls, state: Mapping[str, Any], lengths: Ints | None) -> "Schedule":
        return cls(_parsed(state).last, dict(state), lengths)

    @cached
    def _saved(self) -> _ScheduleState:
        return _parsed(self.state)

    @property
    def start(self) -> Position:
        return Position(*divmod(self._saved.position, max(1, self._per_epoch)))

    def state_at(self, position: Position) -> dict[str, Any]:
        return {**self.state, "position": position.epoch * self._per_epoch + position.offset}

    def rounds(self, mixture: Mixture, world_size: int) -> int:
        return self._per_epoch

    def rounds_of_rank(self, mixture: Mixture, ranking: Ranking) -> int:
        return self._per_epoch

    def groups(self, mixture: Mixture, world_size: int, start: Position) -> Iterator[RoundGroup]:
        (epoch, first, *_), saved = start, self._saved
        if not (rounds := self._per_epoch - first):
            return
        rows, size = self._rows(epoch), saved.batch_size

        def batch(number: int, rank: int) -> Ints:
            if (rank, world_size) != (saved.rank, saved.world_size):
                raise SchemaError(
                    f"the loaded state is that of rank {saved.rank} of {saved.world_size} alone, "
                    f"but this is rank {rank} of {world_size}",
                    "load each rank's own state, or call set_epoch instead of loading one",
                )
            edge = (first + number) * size
            if self.last == "overlap":
                edge = max(0, min(edge, len(rows) - size))
            # A copy, so that no batch keeps the whole epoch's order alive.
            return as_array(rows[edge : edge + size]).copy()

        def key(number: int, rank: int) -> BatchKey:
            return epoch, first + number, rank, 0

        def after(done: int) -> Position:
            return Position(epoch + 1) if done == rounds else Position(epoch, first + done)

        yield RoundGroup(rounds, batch, key, after)

    @property
    def _share(self) -> range:
        """Which part of an epoch's order is this rank's."""
        length, rank, world_size = self._saved.length, self._saved.rank, self._saved.world_size
        start, size = rank * length // world_size, self._saved.batch_size
        if self.last == "drop":
            return range(start, start + length // world_size // size * size)
        if self.last == "overlap":
            return range(start, start + ceil_divide(length, world_size))
        return range(start, (rank + 1) * length // world_size)

    @property
    def _per_epoch(self) -> int:
        return ceil_divide(len(self._share), self._saved.batch_size)

    def _rows(self, epoch: int) -> Rows:
        """This rank's rows, in order."""
        saved = self._saved
        random = None if saved.seed is None else orders.generator(saved.seed, epoch)
        rows: Rows
        if random is None:
            rows = range(saved.length)
        elif saved.window:
            rows = WindowShuffle(*saved.window).permutation(saved.length, random)
        else:
            rows = random.permutation(saved.length).astype(np.int64, copy=False)
        rows = rows[self._share.start : self._share.stop]
        if saved.pool and self.lengths is not None:
            _bucket(rows := as_array(rows), self.lengths, saved.batch_size, saved.pool, random)
        return rows


def _bucket(
    rows: Ints, lengths: Ints, size: int, pool_batches: int, random: "np.random.RandomState | None"
) -> None:
    """In place, sort each pool of rows by length, and then shuffle its batches."""
    batches = ceil_divide(len(rows), size)
    pools = ceil_divide(batches, pool_batches)
    for number in range(pools):
        pool = rows[number * batches // pools * size : (number + 1) * batches // pools * size]
        pool[:] = pool[np.argsort(lengths[pool], kind="stable")]
        # A short batch stays last, after the batch that it may overlap.
        free = len(pool) // size - bool(len(pool) % size)
        if random is not None and free > 1:
            whole = pool[: free * size].reshape(free, size)
            whole[:] = whole[random.permutation(free)]
