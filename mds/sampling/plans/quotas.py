"""How large pools are, and how many steps each gets, so that all epochs have as many."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.plan import Plan

# A larger pool pads less, but its batches vary less between epochs.
_POOL_BATCHES, _FEWEST_POOL_STEPS, MOST_POOL_ROWS = 1024, 32, 1 << 21
# Under a token budget, the batches that a pool needs vary by chance. So that all epochs are equally
# long, each pool gets what a typical one needs, plus so many standard deviations and batches.
_SPARE_DEVIATIONS, _SPARE_BATCHES = 5, 2


@dataclass(frozen=True, eq=False)
class Quotas(Plan):
    """The half of `Pooled` that counts rows and steps. A pool's quota is the steps that it gets."""

    capacities: Ints | int
    """The most rows in a batch: one number, or for each row the most in a batch that holds it."""
    seed: int | None
    most_rows: int | None
    """The size that a pool should stay within, if rows are best read near each other."""
    _spreads: dict[tuple[int, ...], tuple[Ints, Array]] = field(default_factory=dict)
    _totals: dict[tuple[Mixture, int], int] = field(default_factory=dict)
    keeps_order: bool = False
    """Whether a pool is cut into batches as it was drawn, and not sorted first."""

    def steps(self, mixture: Mixture, world_size: int) -> int:
        if isinstance(self.capacities, int) or not mixture.per_epoch:
            return self._steps_for(mixture.per_epoch, self._unit(world_size))
        if (mixture, world_size) not in self._totals:
            self._totals[mixture, world_size] = self._total(mixture, world_size)
        return self._totals[mixture, world_size]

    def _unit(self, world_size: int) -> int:
        """A pool with a multiple of these rows can be dealt out with none repeated or dropped."""
        return world_size * (self.capacities if isinstance(self.capacities, int) else 1)

    def _capacities_of(self, rows: Ints) -> Ints:
        if isinstance(self.capacities, int):
            return np.full(len(rows), self.capacities)
        return self.capacities[rows]

    def _pool_size(self, mixture: Mixture, world_size: int, left: int) -> int:
        """The draws of the next pool, when the epoch has `left` more."""
        capacities, chances = self._spread(mixture)
        per_batch = round(1 / math.fsum(chances / capacities))
        wanted = min(_POOL_BATCHES * per_batch, self.most_rows or MOST_POOL_ROWS)
        pools = ceil_divide(
            left, max(wanted, min(_FEWEST_POOL_STEPS * world_size * per_batch, MOST_POOL_ROWS))
        )
        unit = self._unit(world_size)
        size = ceil_divide(left, pools * unit) * unit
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
        """Whether pools hold runs of adjacent rows, so that some may need far more steps."""
        has_runs = self.seed is None or self.most_rows is not None
        return has_runs and not isinstance(self.capacities, int)

    def _total(self, mixture: Mixture, world_size: int) -> int:
        sizes = Counter(self._pool_sizes(mixture, world_size).values())
        typical = sum(n * self._quota(mixture, world_size, size) for size, n in sizes.items())
        if not self._is_uneven:
            return typical
        if mixture.draws_each_row_once and (self.seed is None or sizes.total() == 1):
            return sum(self._needs(mixture, world_size, 0).values())  # All epochs are alike.
        if self.keeps_order:
            wanted = ceil_divide(self._most_batches_in_order(mixture) + sizes.total(), world_size)
        else:
            excess = mixture.excess(1 / np.asarray(self.capacities), _SPARE_DEVIATIONS)
            wanted = typical + math.ceil(excess / world_size)
        wanted += sizes.total()  # Each pool may lose a step, as its batches fill whole steps.
        return min(wanted, sum(n * self._steps_for(size, world_size) for size, n in sizes.items()))

    def _most_batches_in_order(self, mixture: Mixture) -> int:
        """A bound for any epoch, apart from the last batch of each pool.

        For any `n`, a batch has at least `n` rows, or else holds or is followed by a row whose
        capacity is below `n`. Each such row accounts for at most two batches.
        """
        draws = np.bincount(np.asarray(self.capacities), mixture.most_draws())
        sizes = np.arange(1, len(draws))
        return math.ceil(float((mixture.per_epoch / sizes + 2 * draws.cumsum()[:-1]).min()))

    def _needs(self, mixture: Mixture, world_size: int, epoch: int) -> dict[int, int]:
        """The fewest steps of each pool, by its offset."""
        needs = {}
        for offset, size in self._pool_sizes(mixture, world_size).items():
            rows = mixture.between(
                mixture.counts(epoch, offset), mixture.counts(epoch, offset + size)
            )
            own = self._capacities_of(rows)
            edges = batches_in_order(own) if self.keeps_order else full_batches(np.sort(own))
            steps = ceil_divide(len(edges) - 1, world_size)
            needs[offset] = min(steps, self._steps_for(size, world_size))
        return needs

    def _uneven_quotas(self, mixture: Mixture, world_size: int, epoch: int) -> dict[int, int]:
        """What each pool needs, and a share of the steps that the epoch has to spare."""
        quotas = self._needs(mixture, world_size, epoch)
        sizes = self._pool_sizes(mixture, world_size)
        room = {at: self._steps_for(sizes[at], world_size) - quotas[at] for at in quotas}
        spare = max(0, self.steps(mixture, world_size) - sum(quotas.values()))
        for done, offset in enumerate(sorted(room, key=room.__getitem__)):
            share = min(room[offset], spare // (len(room) - done))
            quotas[offset], spare = quotas[offset] + share, spare - share
        return quotas

    def _quota(self, mixture: Mixture, world_size: int, size: int) -> int:
        """The steps of a random pool. One that needs more, about once in millions, takes more."""
        if isinstance(self.capacities, int):
            return self._steps_for(size, self._unit(world_size))
        capacities, chances = self._spread(mixture)
        typical = capacities.repeat(
            np.diff(np.rint(chances.cumsum() * size), prepend=0).astype(int)
        )
        variance = math.fsum(chances * (1 / capacities - math.fsum(chances / capacities)) ** 2)
        if mixture.draws_each_row_once:
            variance *= 1 - size / mixture.per_epoch
        spare = _SPARE_DEVIATIONS * math.sqrt(size * variance) + _SPARE_BATCHES * (variance > 1e-20)
        wanted = ceil_divide(len(full_batches(typical)) - 1 + round(spare), world_size)
        return min(wanted, self._steps_for(size, world_size))

    def _spread(self, mixture: Mixture) -> tuple[Ints, Array]:
        """The distinct capacities, rising, and the chance that a draw has each."""
        if isinstance(self.capacities, int):
            return np.array([self.capacities]), np.ones(1)
        if (weights := tuple(mixture.weights)) not in self._spreads:
            chances = np.zeros(self.capacities.max() + 1)
            for laps, first, weight in (each for each in mixture.ingredients if each.weight):
                own = np.bincount(self.capacities[first : first + laps.length], laps.chances())
                chances[: len(own)] += own / own.sum() * (weight / sum(weights))
            self._spreads[weights] = np.flatnonzero(chances), chances[chances > 0]
        return self._spreads[weights]


def full_batches(capacities: Ints) -> list[int]:
    """The edges of full batches, for rising capacities. Only the last may be short."""
    edges = [0]
    while edges[-1] < len(capacities):
        edges.append(min(edges[-1] + capacities.item(edges[-1]), len(capacities)))
    return edges


def batches_in_order(capacities: Ints) -> list[int]:
    """The same for capacities in any order: a batch ends before the first row that does not fit."""
    edges, size, room = [0], 0, math.inf
    for row, capacity in enumerate(capacities.tolist()):
        size, room = size + 1, capacity if capacity < room else room
        if size > room:
            edges.append(row)
            size, room = 1, capacity
    return [*edges, len(capacities)] if size else edges
