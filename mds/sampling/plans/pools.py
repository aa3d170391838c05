"""Batches of like length: draws gather in a pool, which is sorted and cut into rounds.

Under a token budget, the batches that a pool needs vary by chance. Trainers need every epoch to be
equally long, so each pool gets a quota of rounds beforehand, and halves some batches to meet it.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from mds.base.errors import SchemaError
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide
from mds.core.sorting import stable_order
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.permutation import hashed, hashed_generator
from mds.sampling.plans.plan import (
    BatchKey,
    Plan,
    PoolAssignment,
    Position,
    RoundGroup,
    equal_batches,
    filled,
)

# A larger pool pads less, but its batches vary less between epochs.
_POOL_BATCHES, _FEWEST_POOL_ROUNDS, MOST_POOL_ROWS = 1024, 32, 1 << 21
# A quota is what a typical pool needs, plus so many standard deviations and batches.
SPARE_DEVIATIONS, _SPARE_BATCHES = 5, 2


@picklable
@dataclass(frozen=True, eq=False)
class PooledPlan(Plan):
    capacities: Ints | int
    """The most rows in a batch: one number, or for each row the most in a batch that holds it."""
    lengths: Ints
    """For each row, what a pool is sorted by."""
    seed: int | None
    most_rows: int | None
    """The size that a pool should stay within, if rows are best read near each other."""
    keeps_order: bool
    """Whether a pool is cut into batches as it was drawn, and not sorted first."""
    rotates: bool = True
    """Whether ranks trade places in each round of an unshuffled mix, so each sees all of it."""
    _spreads: dict[tuple[int, ...], tuple[Ints, Array]] = field(default_factory=dict, init=False)
    _totals: dict[tuple[Mixture, int], int] = field(default_factory=dict, init=False)

    @property
    def batch_size(self) -> int:
        """0 under a token budget."""
        return self.capacities if isinstance(self.capacities, int) else 0

    def in_version_1(self) -> Plan:
        return replace(self, keeps_order=False, rotates=False)

    def rounds(self, mixture: Mixture, world_size: int) -> int:
        if isinstance(self.capacities, int) or not mixture.per_epoch:
            return self._rounds_for(mixture.per_epoch, self._unit(world_size))
        if (mixture, world_size) not in self._totals:
            self._totals[mixture, world_size] = self._total(mixture, world_size)
        return self._totals[mixture, world_size]

    def groups(self, mixture: Mixture, world_size: int, start: Position) -> Iterator[RoundGroup]:
        at, epoch = start, start.epoch
        quotas = self._uneven_quotas(mixture, world_size, epoch) if self._is_uneven else None
        while at.epoch == epoch and (at.assignments or at.offset < mixture.per_epoch):
            if not at.assignments or not self._goes_on(at.assignments[-1], world_size):
                at = self._assigned(mixture, world_size, at, quotas)
            group = self._group(mixture, at)
            if group.rounds:
                yield group
            at = group.after(group.rounds)

    # From a pool to its batches.

    def _goes_on(self, assignment: PoolAssignment, world_size: int) -> bool:
        return assignment.world_size == world_size

    def _assigned(
        self, mixture: Mixture, world_size: int, at: Position, quotas: Mapping[int, int] | None
    ) -> Position:
        """The position with a new pool; or with the open one, topped up for this world size."""
        epoch, offset, pool_start, assignments, _ = at
        left, unit = mixture.per_epoch - offset, self._unit(world_size)
        if assignments:
            size = -len(self._rows_left(mixture, at)) % unit
            size, quota = left if left < size + unit else size, 0
        else:
            pool_start = mixture.counts(epoch, offset)
            size = self._pool_size(mixture, world_size, left)
            if quotas is None:
                quota = self._quota(mixture, world_size, size)
            else:
                quota = quotas.get(offset, 0)
        new = PoolAssignment(mixture.counts(epoch, offset + size), world_size, quota, 0)
        return Position(epoch, offset + size, pool_start, (*assignments, new))

    def _rows_left(self, mixture: Mixture, at: Position) -> Ints:
        """The open pool's rows that no round has consumed, found by replaying its assignments."""
        rows, counts = np.empty(0, np.int64), at.pool_start
        for number, each in enumerate(at.assignments):
            rows, counts = np.append(rows, mixture.between(counts, each.counts)), each.counts
            if each.done:
                batches = self._batches(rows, each, (at.epoch, sum(counts), number))
                rows = np.delete(rows, np.concatenate(batches[: each.done * each.world_size]))
        return rows

    def _group(self, mixture: Mixture, at: Position) -> RoundGroup:
        """The rest of the open pool."""
        *earlier, assignment = at.assignments
        world_size, first = assignment.world_size, assignment.done
        rows = self._rows_left(mixture, _with_done(at, 0))
        pool_key = at.epoch, sum(assignment.counts), len(earlier)
        batches = self._batches(rows, assignment, pool_key)
        rounds = len(batches) // world_size

        def batch(number: int, rank: int) -> Ints:
            return self._topped_up(rows[batches[(first + number) * world_size + rank]])

        def key(number: int, rank: int) -> BatchKey:
            return *pool_key, first + number, rank, 0

        after = partial(after_rounds, mixture, at, rounds)
        group = RoundGroup(self._rounds_left(assignment, rounds), batch, key, after)
        if self._needs_rotation(mixture, world_size):
            return group.rotated(hashed(*pool_key, np.arange(first, rounds)), world_size)
        return group

    def _rounds_left(self, assignment: PoolAssignment, rounds: int) -> int:
        if assignment.done > rounds:
            raise SchemaError(
                f"the loaded state is at round {assignment.done} of a pool that has only {rounds}",
                "load what state_dict() returned, unchanged",
            )
        return rounds - assignment.done

    def _topped_up(self, rows: Ints) -> Ints:
        if self.last != "fill":
            return rows
        return filled(rows, int(self._capacities_of(rows).min()) if len(rows) else self._unit(1))

    def _needs_rotation(self, mixture: Mixture, world_size: int) -> bool:
        if not (self.rotates and self.seed is None and mixture.is_mix):
            return False
        return self.keeps_order or mixture.favours_ranks(int(np.max(self.capacities)), world_size)

    def _batches(
        self, rows: Ints, assignment: PoolAssignment, pool_key: tuple[int, ...]
    ) -> list[Ints]:
        """Indices into `rows`, for each rank of each round."""
        world_size = assignment.world_size
        random = None if self.seed is None else hashed_generator(self.seed, *pool_key)
        order = np.arange(len(rows)) if random is None else random.permutation(len(rows))
        if self.last == "drop":
            order = order[: len(order) - len(order) % self._unit(world_size)]
        if self.keeps_order:
            return self._cut(rows, order, assignment)
        batches = self._cut(rows, order[self._longest_first(rows[order])], assignment)
        table = np.arange(len(batches)).reshape(-1, world_size)
        if random is None:
            earliest = [batches[first].min() for first in table[:, 0]]
            table = table[np.argsort(earliest, kind="stable")]
        else:
            ranks = random.random_sample(table.shape).argsort(axis=1, kind="stable")
            table = np.take_along_axis(table, ranks, 1)[random.permutation(len(table))]
        batches = [batches[number] for number in table.ravel().tolist()]
        if self.last == "keep":  # Empty batches go last, so that `len` can tell who gets them.
            batches.sort(key=lambda batch: not len(batch))
        return batches

    def _longest_first(self, rows: Ints) -> Ints:
        if isinstance(self.capacities, int):
            return stable_order(-self.lengths[rows])
        return np.lexsort((-self.lengths[rows], self.capacities[rows]))

    def _cut(self, rows: Ints, order: Ints, assignment: PoolAssignment) -> list[Ints]:
        """Cut `order`, which indexes `rows`, into batches that make whole rounds."""
        world_size, unit = assignment.world_size, self._unit(assignment.world_size)
        if isinstance(self.capacities, int):
            edges = [*range(0, len(order), self.capacities), len(order)]
        else:
            cut = _batches_in_order if self.keeps_order else full_batches
            edges = cut(self.capacities[rows[order]])
        if self.last == "overlap" and len(order) % unit:
            full = pairwise(edges[: len(order) // unit * world_size + 1])
            return [order[a:b] for a, b in full] + equal_batches(order[-unit:], world_size)
        count = world_size * max(assignment.rounds, ceil_divide(len(edges) - 1, world_size))
        batches = [order[a:b] for a, b in pairwise(_split(edges, count))]
        # If ranks still lack a batch, only single rows were left to split.
        for number in range(count - len(batches)):
            batches.append(order[:0] if self.last in ("fill", "keep") else batches[number])
        return batches

    # The sizes of pools, and their quotas of rounds.

    def _unit(self, world_size: int) -> int:
        """Any multiple of so many rows makes whole rounds, with none repeated or dropped."""
        return world_size * (self.capacities if isinstance(self.capacities, int) else 1)

    def _capacities_of(self, rows: Ints) -> Ints:
        if isinstance(self.capacities, int):
            return np.full(len(rows), self.capacities)
        return self.capacities[rows]

    def _pool_size(self, mixture: Mixture, world_size: int, left: int) -> int:
        """The draws of the next pool, when the epoch has `left` more."""
        wanted = min(_POOL_BATCHES * self._typical_batch(mixture), self.most_rows or MOST_POOL_ROWS)
        fewest = min(world_size * self._fewest_to_sort(mixture), MOST_POOL_ROWS)
        return self._even_pool(left, max(wanted, fewest), world_size)

    def _fewest_to_sort(self, mixture: Mixture) -> int:
        """The rows that each rank needs in a pool, for sorting to be of use."""
        return _FEWEST_POOL_ROUNDS * self._typical_batch(mixture)

    def _typical_batch(self, mixture: Mixture) -> int:
        capacities, chances = self._spread(mixture)
        return round(1 / math.fsum(chances / capacities))

    def _even_pool(self, left: int, wanted: int, world_size: int) -> int:
        """The size of equal pools of whole rounds, each within about `wanted`."""
        unit = self._unit(world_size)
        size = ceil_divide(left, ceil_divide(left, wanted) * unit) * unit
        return left if left < size + unit else size

    def _pool_sizes(self, mixture: Mixture, world_size: int) -> dict[int, int]:
        """The sizes of an epoch's pools, by the offset of each."""
        sizes, offset = {}, 0
        while offset < mixture.per_epoch:
            sizes[offset] = self._pool_size(mixture, world_size, mixture.per_epoch - offset)
            offset += sizes[offset]
        return sizes

    @property
    def _is_uneven(self) -> bool:
        """Whether pools hold runs of adjacent rows, so that some may need far more rounds."""
        has_runs = self.seed is None or self.most_rows is not None
        return has_runs and not isinstance(self.capacities, int)

    def _total(self, mixture: Mixture, world_size: int) -> int:
        """The rounds of an epoch under a token budget."""
        sizes = Counter(self._pool_sizes(mixture, world_size).values())
        typical = sum(n * self._quota(mixture, world_size, size) for size, n in sizes.items())
        if not self._is_uneven:
            return typical
        if mixture.draws_each_row_once and (self.seed is None or sizes.total() == 1):
            return sum(self._needs(mixture, world_size, 0).values())  # All epochs are alike.
        if self.keeps_order:
            wanted = ceil_divide(self._most_batches_in_order(mixture) + sizes.total(), world_size)
        else:
            excess = mixture.excess(1 / np.asarray(self.capacities), SPARE_DEVIATIONS)
            wanted = typical + math.ceil(excess / world_size)
        wanted += sizes.total()  # Each pool may lose a round, as its batches fill whole rounds.
        return min(wanted, sum(n * self._rounds_for(size, world_size) for size, n in sizes.items()))

    def _most_batches_in_order(self, mixture: Mixture) -> int:
        """A bound for any epoch, apart from the last batch of each pool.

        For any `n`, a batch has at least `n` rows, or else holds or is followed by a row whose
        capacity is below `n`. Each such row accounts for at most two batches.
        """
        draws = np.bincount(np.asarray(self.capacities), mixture.most_draws())
        sizes = np.arange(1, len(draws))
        return math.ceil(float((mixture.per_epoch / sizes + 2 * draws.cumsum()[:-1]).min()))

    def _needs(self, mixture: Mixture, world_size: int, epoch: int) -> dict[int, int]:
        """The fewest rounds of each pool, by its offset."""
        needs = {}
        for offset, size in self._pool_sizes(mixture, world_size).items():
            rows = mixture.between(
                mixture.counts(epoch, offset), mixture.counts(epoch, offset + size)
            )
            own = self._capacities_of(rows)
            edges = _batches_in_order(own) if self.keeps_order else full_batches(np.sort(own))
            rounds = ceil_divide(len(edges) - 1, world_size)
            needs[offset] = min(rounds, self._rounds_for(size, world_size))
        return needs

    def _uneven_quotas(self, mixture: Mixture, world_size: int, epoch: int) -> dict[int, int]:
        """What each pool needs, and a share of the rounds that the epoch has to spare."""
        quotas = self._needs(mixture, world_size, epoch)
        sizes = self._pool_sizes(mixture, world_size)
        room = {at: self._rounds_for(sizes[at], world_size) - quotas[at] for at in quotas}
        spare = max(0, self.rounds(mixture, world_size) - sum(quotas.values()))
        for done, offset in enumerate(sorted(room, key=room.__getitem__)):
            share = min(room[offset], spare // (len(room) - done))
            quotas[offset], spare = quotas[offset] + share, spare - share
        return quotas

    def _quota(self, mixture: Mixture, world_size: int, size: int) -> int:
        """The rounds of a shuffled pool. About one in millions needs more, and then takes more."""
        if isinstance(self.capacities, int):
            return self._rounds_for(size, self._unit(world_size))
        capacities, chances = self._spread(mixture)
        typical = capacities.repeat(
            np.diff(np.rint(chances.cumsum() * size), prepend=0).astype(int)
        )
        variance = math.fsum(chances * (1 / capacities - math.fsum(chances / capacities)) ** 2)
        if mixture.draws_each_row_once:
            variance *= 1 - size / mixture.per_epoch
        spare = SPARE_DEVIATIONS * math.sqrt(size * variance) + _SPARE_BATCHES * (variance > 1e-20)
        wanted = ceil_divide(len(full_batches(typical)) - 1 + round(spare), world_size)
        return min(wanted, self._rounds_for(size, world_size))

    def _spread(self, mixture: Mixture) -> tuple[Ints, Array]:
        """The distinct capacities, rising, and the chance that a draw has each."""
        if isinstance(self.capacities, int):
            return np.array([self.capacities]), np.ones(1)
        if (weights := tuple(mixture.weights)) not in self._spreads:
            chances = np.zeros(self.capacities.max() + 1)
            for order, first, weight in (each for each in mixture.sources if each.weight):
                own = np.bincount(self.capacities[first : first + order.length], order.chances())
                chances[: len(own)] += own / own.sum() * (weight / sum(weights))
            self._spreads[weights] = np.flatnonzero(chances), chances[chances > 0]
        return self._spreads[weights]


def _with_done(at: Position, done: int) -> Position:
    return at._replace(assignments=(*at.assignments[:-1], at.assignments[-1]._replace(done=done)))


def after_rounds(mixture: Mixture, at: Position, last_round: int | None, rounds: int) -> Position:
    """The position after so many more rounds of the open pool, which ends with `last_round`."""
    if (done := at.assignments[-1].done + rounds) != last_round:
        return _with_done(at, done)
    is_last = at.offset >= mixture.per_epoch
    return Position(at.epoch + 1) if is_last else Position(at.epoch, at.offset)


def full_batches(capacities: Ints) -> list[int]:
    """The edges of full batches, for rising capacities. Only the last may be short."""
    edges = [0]
    while edges[-1] < len(capacities):
        edges.append(min(edges[-1] + capacities.item(edges[-1]), len(capacities)))
    return edges


def _batches_in_order(capacities: Ints) -> list[int]:
    """The same for capacities in any order: a batch ends before the first row that does not fit."""
    edges, size, room = [0], 0, math.inf
    for row, capacity in enumerate(capacities.tolist()):
        size, room = size + 1, capacity if capacity < room else room
        if size > room:
            edges.append(row)
            size, room = 1, capacity
    return [*edges, len(capacities)] if size else edges


def _split(edges: list[int], count: int) -> list[int]:
    """The edges of `count` batches, or of as many as there can be, by halving the largest."""
    if len(edges) > count:
        return edges
    largest = [(start - stop, start) for start, stop in pairwise(edges)]
    heapq.heapify(largest)
    while 0 < len(largest) < count and largest[0][0] < -1:
        size, start = heapq.heappop(largest)
        half = -size // 2
        heapq.heappush(largest, (-half, start))
        heapq.heappush(largest, (size + half, start + half))
    return [*sorted(start for _, start in largest), edges[-1]]
