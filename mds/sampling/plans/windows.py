"""The plan of `shuffle="blocks"`, in which each rank reads only its own strips.

The draws come strip after strip. A pool is cut into consecutive windows, one for each rank, which
that rank shuffles and cuts into batches by itself. So it need not work out any other rank's rows.

After a change of the world size or the batch size, the rows that are left of the open pool are cut
anew. If ranks are fewer now, that takes several assignments, so that no window grows.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from mds.base.pickling import picklable
from mds.core.dtypes import Ints
from mds.core.ranges import Ranges
from mds.core.rows import ceil_divide
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.permutation import hashed_generator
from mds.sampling.plans.plan import (
    BatchKey,
    Plan,
    PoolAssignment,
    Position,
    RoundGroup,
    SequentialPlan,
)
from mds.sampling.plans.pools import (
    SPARE_DEVIATIONS,
    PooledPlan,
    after_rounds,
    full_batches,
)

# A window in more pieces, as the rest of one is, is not worth fetching ahead.
_MOST_RANGES = 1024
# The cost of a full batch. Costs are integers, so that every machine cuts a pool alike.
_BATCH_COST = 1 << 32


class _Rows(NamedTuple):
    """Rows in the order of their draws, of which any slice can be had without the rest."""

    size: int
    between: Callable[[int, int], Ints]

    @classmethod
    def of(cls, rows: Ints) -> "_Rows":
        return cls(len(rows), lambda start, stop: rows[start:stop])


class _Window(NamedTuple):
    rows: Ints
    batches: list[Ints]
    """Indices into `rows`, for each round."""


@picklable
@dataclass(frozen=True, eq=False)
class WindowPlan(PooledPlan):
    """`most_rows` is the size of a window. With `keeps_order` it is shuffled, but not sorted."""

    _replayed: list[tuple[Mixture, Position, Ints]] = field(default_factory=list, init=False)

    def in_version_1(self) -> Plan:
        if self.keeps_order:
            return SequentialPlan(self.last, self._unit(1), rotates=False)
        arguments = self.last, self.capacities, self.lengths, self.seed, self.most_rows
        return PooledPlan(*arguments, keeps_order=False, rotates=False)

    # Assigning rows to ranks.

    def _goes_on(self, assignment: PoolAssignment, world_size: int) -> bool:
        is_alike = (assignment.world_size, assignment.batch_size) == (world_size, self.batch_size)
        return is_alike and assignment.done != assignment.rounds

    def _assigned(
        self, mixture: Mixture, world_size: int, at: Position, quotas: Mapping[int, int] | None
    ) -> Position:
        epoch, offset, pool_start, earlier, _ = at
        left, unit = mixture.per_epoch - offset, self._unit(world_size)
        if not earlier:
            pool_start = mixture.counts(epoch, offset)
            size = draws = self._pool_size(mixture, world_size, left)
        else:
            waiting = len(self._rows_left(mixture, at))
            size, draws = ceil_divide(waiting, _parts(earlier, world_size) * unit) * unit, 0
            if size + unit > waiting:
                draws = left if left < -waiting % unit + unit else -waiting % unit
                size = waiting + draws
        counts = mixture.counts(epoch, offset + draws)
        new = PoolAssignment(counts, world_size, 0, 0, size, self.batch_size)
        at = Position(epoch, offset + draws, pool_start, (*earlier, new))
        if self.batch_size:
            rounds = self._rounds_for(size, unit)
        else:
            rounds = self._need(self._offered(mixture, at).between(0, size), world_size)
            rounds = max(rounds, 0 if earlier or not quotas else quotas.get(offset, 0))
        return at._replace(assignments=(*earlier, new._replace(rounds=rounds)))

    def _offered(self, mixture: Mixture, at: Position) -> _Rows:
        """The rows that waited when the last assignment was made. It took the first of them."""
        *earlier, last = at.assignments
        drawn = mixture.only_between(earlier[-1].counts if earlier else at.pool_start, last.counts)
        new = _Rows(sum(drawn.weights), lambda start, stop: drawn.rows(0, start, stop - start))
        if not earlier:
            return new
        old = self._rows_left(mixture, at._replace(assignments=tuple(earlier)))
        return _Rows.of(np.append(old, new.between(0, new.size)) if new.size else old)

    def _rows_left(self, mixture: Mixture, at: Position) -> Ints:
        """Each step of the replay builds on the one before, which is therefore remembered."""
        at = at._replace(offset=0)
        for own, position, rows in self._replayed:
            if (own, position) == (mixture, at):
                return rows
        last, offered = at.assignments[-1], self._offered(mixture, at)
        kept = [offered.between(0, offered.size)]
        if last.done:
            window_of = self._windows(mixture, at, offered)
            windows = map(window_of, range(last.world_size))
            kept = [np.delete(rows, np.concatenate(own[: last.done])) for rows, own in windows]
            kept.append(offered.between(last.rows, offered.size))
        self._replayed[:] = [*self._replayed[-1:], (mixture, at, rows := np.concatenate(kept))]
        return rows

    def _group(self, mixture: Mixture, at: Position) -> RoundGroup:
        assignment, offered = at.assignments[-1], self._offered(mixture, at)
        first, pool_key = assignment.done, _key_of(at)
        # A loader that another library has rebuilt asks for the batches of all ranks in turn.
        window_of = cache(self._windows(mixture, at, offered))

        def batch(number: int, rank: int) -> Ints:
            rows, batches = window_of(rank)
            return self._topped_up(rows[batches[first + number]])

        def key(number: int, rank: int) -> BatchKey:
            return *pool_key, first + number, rank, 0

        @lru_cache(assignment.world_size)
        def window(rank: int) -> Ranges | None:
            rows = window_of(rank).rows
            if not self.most_rows or len(rows) > 2 * self.most_rows:
                return None
            ranges = Ranges.covering([Ranges.of(rows)])
            return ranges if len(ranges.starts) <= _MOST_RANGES else None

        last_round = assignment.rounds if assignment.rows >= offered.size else None
        after = partial(after_rounds, mixture, at, last_round)
        return RoundGroup(
            self._rounds_left(assignment, assignment.rounds), batch, key, after, window
        )

    # From a pool to windows, and from a window to batches.

    def _windows(self, mixture: Mixture, at: Position, offered: _Rows) -> Callable[[int], _Window]:
        """A function that works out a rank's window in the last assignment."""
        assignment, pool_key = at.assignments[-1], _key_of(at)
        _, world_size, rounds, _, size, batch_size = assignment
        edges = _even_edges(size, world_size)
        if not batch_size and rounds * world_size < size:
            edges = _with_at_least(
                rounds, self._edges_by_cost(offered.between(0, size), world_size)
            )
        # An earlier assignment may have had another batch size.
        plan = self if batch_size == self.batch_size else replace(self, capacities=batch_size)

        def window_of(rank: int) -> _Window:
            start, stop = edges[rank : rank + 2].tolist()
            if self.last == "overlap" or (self.last == "repeat" and size < world_size):
                start = rank * size // world_size
                stop = start + ceil_divide(size, world_size)
            rows = offered.between(start, stop)
            assert self.seed is not None
            random = hashed_generator(self.seed, *pool_key, rank)
            order = _shuffled_within(mixture.owners_of(rows), random)
            return _Window(rows, plan._batches_of_window(rows, order, rounds, pool_key))

        return window_of

    def _batches_of_window(
        self, rows: Ints, order: Ints, rounds: int, pool_key: tuple[int, ...]
    ) -> list[Ints]:
        if self.last == "drop" and (self.batch_size or len(rows) <= rounds + 1):
            order = order[: self._most_rows_in(rows[order], rounds)]
        if not self.keeps_order:
            order = order[self._longest_first(rows[order])]
        batches = self._cut(rows, order, PoolAssignment((), 1, rounds, 0))
        if self.keeps_order:
            return sorted(batches, key=len, reverse=True)
        # All ranks take their batches in one order, so that those of a round are alike in length.
        assert self.seed is not None
        turns = hashed_generator(self.seed, *pool_key).permutation(rounds).tolist()
        return sorted((batches[turn] for turn in turns), key=lambda batch: not len(batch))

    def _most_rows_in(self, rows: Ints, rounds: int) -> int:
        """Under a budget, one row too many is dropped only if it would need a round of its own."""
        if self.batch_size:
            return rounds * self.batch_size
        return len(rows) if self._batches_for(rows) <= rounds else rounds

    # The sizes of pools, and their rounds.

    def _pool_size(self, mixture: Mixture, world_size: int, left: int) -> int:
        fewest = self.batch_size if self.keeps_order else self._fewest_to_sort(mixture)
        return self._even_pool(left, world_size * max(self.most_rows or 0, fewest), world_size)

    def _edges_by_cost(self, rows: Ints, world_size: int) -> Ints:
        """Those of windows that need about equally many batches, whatever their rows' lengths."""
        totals = (_BATCH_COST // self._capacities_of(rows)).cumsum()
        inner = totals.searchsorted(totals[-1] // world_size * np.arange(1, world_size), "right")
        return np.concatenate([[0], inner, [len(rows)]])

    def _batches_for(self, rows: Ints) -> int:
        return len(full_batches(np.sort(self._capacities_of(rows)))) - 1

    def _need(self, rows: Ints, world_size: int) -> int:
        edges = self._edges_by_cost(rows, world_size).tolist()
        most = max(self._batches_for(rows[start:stop]) for start, stop in pairwise(edges))
        return min(most, self._rounds_for(len(rows), world_size))

    def _needs(self, mixture: Mixture, world_size: int, epoch: int) -> dict[int, int]:
        needs = {}
        for offset, size in self._pool_sizes(mixture, world_size).items():
            ends = mixture.counts(epoch, offset), mixture.counts(epoch, offset + size)
            needs[offset] = self._need(mixture.only_between(*ends).rows(0, 0, size), world_size)
        return needs

    def _total(self, mixture: Mixture, world_size: int) -> int:
        """A bound on the rounds that any epoch needs, where a row costs 1 / its capacity.

        A sorted window's last batch may be short. Any other has as many rows as its first row's
        capacity `c`, and these cost at least `c / d`, if the next batch has the capacity `d`.
        """
        sizes = self._pool_sizes(mixture, world_size).values()
        if mixture.draws_each_row_once and world_size == len(sizes) == 1:
            return sum(self._needs(mixture, world_size, 0).values())  # All epochs are alike.
        capacities, chances = self._spread(mixture)
        cost = mixture.per_epoch * math.fsum(chances / capacities)
        cost += mixture.excess(1 / np.asarray(self.capacities), SPARE_DEVIATIONS)
        shortfalls = (1 - capacities[:-1] / capacities[1:])[capacities[:-1] < max(sizes)]
        waste = 1 + 1 / int(capacities[0]) + math.fsum(shortfalls)
        bound = math.floor(cost / world_size + len(sizes) * waste + 0.001)
        return min(bound, sum(self._rounds_for(size, world_size) for size in sizes))


def _key_of(at: Position) -> tuple[int, ...]:
    return at.epoch, sum(at.assignments[-1].counts), len(at.assignments) - 1


def _parts(earlier: tuple[PoolAssignment, ...], world_size: int) -> int:
    """The assignments that it still takes to get through the windows of a larger world."""
    made = takewhile(lambda each: each.world_size == world_size, reversed(earlier))
    return max(1, ceil_divide(earlier[0].world_size, world_size) - len(list(made)))


def _even_edges(size: int, world_size: int) -> Ints:
    ranks = np.arange(world_size + 1, dtype=np.int64)
    return ranks * (size // world_size) + np.minimum(ranks, size % world_size)


def _with_at_least(rows: int, edges: Ints) -> Ints:
    """Edges moved so that each window has so many rows. Any that grows has exactly so many."""
    least = rows * np.arange(len(edges))
    moved: Ints = np.minimum(np.maximum.accumulate(edges - least), edges[-1] - least[-1]) + least
    return moved


def _shuffled_within(owners: Ints, random: "np.random.RandomState") -> Ints:
    """A random order in which each source keeps its places, so that a mix stays even."""
    order = random.permutation(len(owners))
    order[owners.argsort(kind="stable")] = order[owners[order].argsort(kind="stable")]
    return order
