"""From draws to rounds. A round is one batch for each rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.ranges import Ranges
from mds.core.rows import ceil_divide
from mds.sampling.plans.mixture import Counts, Mixture
from mds.sampling.plans.permutation import hashed

Last: TypeAlias = Literal["repeat", "drop", "fill", "keep", "overlap"]
"""What to do if the rows do not fill an epoch's last round."""
Ranking: TypeAlias = tuple[int, int]
"""A rank and the world size."""
BatchKey: TypeAlias = tuple[int, ...]
"""Identifies a batch in a run, and so seeds its randomness. Row `i` adds `i` to the last entry."""

FILLER = -1
"""In place of a row number: a row whose masks are all zero."""
# Rows are looked up about this many at a time, since larger arrays take longer for each row.
# A long epoch starts with fewer, so that its first batch comes soon.
_DRAWS_AT_ONCE, _FIRST_DRAWS = 32_000, 2000


@picklable
class PoolAssignment(NamedTuple):
    """One division of a pool's rows among the ranks. Each change of world size adds another."""

    counts: Counts
    """How many draws each source had given once the pool was filled for this assignment."""
    world_size: int
    rounds: int
    done: int
    rows: int = 0
    """For windows: how many of the waiting rows it divides."""
    batch_size: int = 0
    """For windows; 0 under a budget."""


@picklable
class Position(NamedTuple):
    """A point between two rounds. It is the same on all ranks."""

    epoch: int
    offset: int = 0
    """The draws of this epoch that were consumed, or are in the open pool."""
    pool_start: Counts = ()
    """How many draws each source had given before the open pool, if there is one."""
    assignments: tuple[PoolAssignment, ...] = ()
    step: int = 0
    """The rounds that the run has taken in this epoch. The tracker counts them, not the plans.

    It stays 0 throughout an epoch that release 1.1 began.
    """

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.offset or self.assignments)


class RoundGroup(NamedTuple):
    """Consecutive rounds that are planned together. Its functions number them from 0."""

    rounds: int
    batch: Callable[[int, int], Ints]
    """The rows of a round and a rank."""
    key: Callable[[int, int], BatchKey]
    after: Callable[[int], Position]
    """The position once so many of the rounds are consumed."""
    window: Callable[[int], Ranges | None] = lambda rank: None
    """All rows of a rank's batches, if they are best fetched at once."""

    def rotated(self, random_bits: Array, world_size: int) -> "RoundGroup":
        """With each round's batches moved on by a random number of ranks."""
        shifts = (random_bits % np.uint64(world_size)).tolist()
        return self._replace(
            batch=lambda number, rank: self.batch(number, (rank + shifts[number]) % world_size),
            key=lambda number, rank: self.key(number, (rank + shifts[number]) % world_size),
        )

    def cut(self, rounds: int, end: Position) -> "RoundGroup":
        """Only the first rounds, which then lead to `end`."""
        return self._replace(
            rounds=rounds, after=lambda done: end if done == rounds else self.after(done)
        )


@dataclass(frozen=True, eq=False)
class Plan(ABC):
    last: Last

    @abstractmethod
    def rounds(self, mixture: Mixture, world_size: int) -> int:
        """The rounds of an epoch. Every epoch has as many, since trainers ask only once."""

    @abstractmethod
    def groups(self, mixture: Mixture, world_size: int, start: Position) -> Iterator[RoundGroup]:
        """The rounds from a position to the end of its epoch."""

    def leap(
        self, mixture: Mixture, world_size: int, start: Position, most: int
    ) -> tuple[Position, int]:
        """As far as arithmetic alone leads in an epoch: a position, and the rounds up to it."""
        return start, 0

    def in_version_1(self) -> "Plan":
        """The plan by which release 1.1 ordered the same feed."""
        return self

    # Under `last="keep"`, an epoch's last round may have no rows for the highest ranks.

    def rounds_of_rank(self, mixture: Mixture, ranking: Ranking) -> int:
        """As `rounds`, but only those in which this rank has a batch."""
        rank, world_size = ranking
        rounds = self.rounds(mixture, world_size)
        if self.last != "keep":
            return rounds
        return min(rounds, ceil_divide(mixture.per_epoch - rank, world_size))

    def groups_of_rank(
        self, mixture: Mixture, ranking: Ranking, start: Position
    ) -> Iterator[RoundGroup]:
        """As `groups`, but the epoch ends with this rank's last batch."""
        rank, world_size = ranking
        groups = self.groups(mixture, world_size, start)
        if self.last == "keep" and rank:
            return _without_empty_batch(groups, rank, Position(start.epoch + 1))
        return groups

    def _rounds_for(self, draws: int, per_round: int) -> int:
        return draws // per_round if self.last == "drop" else ceil_divide(draws, per_round)


def _without_empty_batch(
    groups: Iterator[RoundGroup], rank: int, end: Position
) -> Iterator[RoundGroup]:
    for group, following in pairwise(chain(groups, [None])):
        assert group
        if not len(group.batch(group.rounds - 1, rank)):
            group = group.cut(group.rounds - 1, end)
        elif following and not len(following.batch(0, rank)):
            group = group.cut(group.rounds, end)
        if group.rounds:
            yield group


@picklable
@dataclass(frozen=True, eq=False)
class SequentialPlan(Plan):
    """Each round takes the next draws."""

    batch_size: int
    rotates: bool = True
    """Whether ranks trade places in each round, if each would otherwise see only part of a mix."""

    def in_version_1(self) -> "SequentialPlan":
        return replace(self, rotates=False)

    def rounds(self, mixture: Mixture, world_size: int) -> int:
        return self._rounds_for(mixture.per_epoch, self.batch_size * world_size)

    def groups(self, mixture: Mixture, world_size: int, start: Position) -> Iterator[RoundGroup]:
        (epoch, offset, *_), per_round = start, self.batch_size * world_size
        rotates = self.rotates and mixture.favours_ranks(self.batch_size, world_size)
        for rows, edges, draws in self._spans(mixture, world_size, start):
            is_last = not self._rounds_for(mixture.per_epoch - offset - draws, per_round)
            end = Position(epoch + 1) if is_last else Position(epoch, offset + draws)
            group = _group(rows, edges, world_size, Position(epoch, offset), end)
            if self.last == "fill" and draws < per_round:
                group = _with_filler(group, self.batch_size)
            if rotates:
                offsets = offset + per_round * np.arange(group.rounds)
                group = group.rotated(hashed(epoch, offsets), world_size)
            yield group
            offset += draws

    def leap(
        self, mixture: Mixture, world_size: int, start: Position, most: int
    ) -> tuple[Position, int]:
        per_round = self.batch_size * world_size
        # The last two rounds may be short.
        rounds = max(0, min(most, (mixture.per_epoch - start.offset) // per_round - 2))
        return Position(start.epoch, start.offset + rounds * per_round), rounds

    def _spans(
        self, mixture: Mixture, world_size: int, start: Position
    ) -> Iterator[tuple[Ints, Sequence[int], int]]:
        """For each group: its rows, the edges of its batches in them, and its count of draws."""
        (epoch, offset, *_), size = start, self.batch_size
        left, per_round = mixture.per_epoch - offset, size * world_size
        short_rounds = self._short_rounds(left, world_size)
        full = left - (left % per_round if self.last == "drop" else sum(short_rounds))
        wanted = full if full <= _DRAWS_AT_ONCE else _FIRST_DRAWS
        rows = None
        while full:
            draws = min(full, ceil_divide(wanted, per_round) * per_round)
            # A lookup has a high fixed cost, so the last one also covers the short rounds.
            rows = mixture.rows(epoch, offset, draws + sum(short_rounds) * (draws == full))
            yield rows, range(0, draws + 1, size), draws
            rows, offset, full = rows[draws:], offset + draws, full - draws
            wanted = min(8 * wanted, _DRAWS_AT_ONCE)
        for draws in short_rounds:
            rows = mixture.rows(epoch, offset, left) if rows is None else rows
            yield *self._short_round(mixture, epoch, rows[:draws], world_size), draws
            rows = rows[draws:]

    def _short_rounds(self, draws: int, world_size: int) -> list[int]:
        """The draws of each round, after the full ones, when the epoch has `draws` more."""
        per_round = self.batch_size * world_size
        rest = draws % per_round
        if self.last == "drop" or not rest:
            return []
        if self.last in ("repeat", "keep") and rest < world_size < per_round <= draws:
            # Taking a few rows from the round before leaves one for each rank of the last.
            return [per_round + rest - world_size, world_size]
        return [rest]

    def _short_round(
        self, mixture: Mixture, epoch: int, rows: Ints, world_size: int
    ) -> tuple[Ints, Sequence[int]]:
        """Its rows, and the edges of its batches in them."""
        if self.last == "overlap":
            draws = min(self.batch_size * world_size, mixture.per_epoch)
            latest = mixture.rows(epoch, mixture.per_epoch - draws, draws)
            rows = np.concatenate(equal_batches(latest, world_size))
        elif len(rows) < world_size and self.last == "repeat":
            rows = np.resize(rows, world_size)
        elif len(rows) < world_size and self.last == "keep":
            return rows, range(world_size + 1)
        return rows, [ceil_divide(rank * len(rows), world_size) for rank in range(world_size + 1)]


def _group(
    rows: Ints, edges: Sequence[int], world_size: int, start: Position, end: Position
) -> RoundGroup:
    """The batches between these edges, which go to the ranks in turn."""
    rounds = (len(edges) - 1) // world_size

    def batch(number: int, rank: int) -> Ints:
        index = number * world_size + rank
        return rows[edges[index] : edges[index + 1]]

    def key(number: int, rank: int) -> BatchKey:
        return start.epoch, start.offset + edges[number * world_size + rank]

    def after(done: int) -> Position:
        return end if done == rounds else Position(start.epoch, key(done, 0)[1])

    return RoundGroup(rounds, batch, key, after)


def _with_filler(group: RoundGroup, size: int) -> RoundGroup:
    return group._replace(batch=lambda number, rank: filled(group.batch(number, rank), size))


def filled(rows: Ints, size: int) -> Ints:
    return np.append(rows, np.full(size - len(rows), FILLER))


def equal_batches(rows: Ints, count: int) -> list[Ints]:
    """So many batches of one size that cover the rows. They overlap if they must."""
    size = ceil_divide(len(rows), count)
    return [rows[number * len(rows) // count :][:size] for number in range(count)]
