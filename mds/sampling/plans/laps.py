"""The endless order in which one source's rows are drawn: lap after lap, each without repeats."""

import math
from dataclasses import dataclass, field

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.rows import offsets_of
from mds.sampling.partial_orders import WindowShuffle
from mds.sampling.plans.permutation import hashed, hashed_generator, permuted
from mds.sampling.sorting import stable_order


@dataclass(eq=False)
class Laps:
    length: int
    key: int | None
    """`None` keeps the rows in order."""

    def rows(self, start: int, count: int) -> Ints:
        """The rows of `count` draws, from draw `start` on."""
        lap, first = divmod(start, self.length)
        positions = np.arange(first, first + count, dtype=np.int64)
        if first + count <= self.length:
            return self._at(positions, np.array([lap]))
        return self._at(positions % self.length, lap + positions // self.length)

    def _at(self, positions: Ints, laps: Ints) -> Ints:
        if self.key is None:
            return positions
        return permuted(positions, self.length, hashed(self.key, laps))

    @property
    def cycle(self) -> int:
        """How many groups the draws go through in a fixed order."""
        return 1

    def chances(self) -> Array | None:
        """Each row's share of the draws, unless all have the same."""
        return None

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        """How far runs of adjacent rows can raise the cost of so many draws above the mean."""
        if self.key is not None:
            return 0
        sums = (costs - costs.mean()).cumsum()
        return float((np.roll(sums, -draws) - sums).max())


@dataclass(eq=False)
class BlockLaps(Laps):
    """Laps under `shuffle="blocks"`. It keeps the order of the latest lap."""

    windows: WindowShuffle
    _latest: tuple[int, Ints] | None = field(default=None, init=False)

    def _at(self, positions: Ints, laps: Ints) -> Ints:
        rows = np.empty_like(positions)
        for lap in np.unique(laps).tolist():
            own = slice(None) if len(laps) == 1 else laps == lap
            rows[own] = self._lap(lap)[positions[own]]
        return rows

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        starts = np.arange(0, self.length, self.windows.strip_rows)
        strips = np.add.reduceat(costs - costs.mean(), starts)
        # Whole laps always cost the same. Only one at each end is drawn in part.
        drawn = min(draws / self.length, 0.5)
        return deviations * math.sqrt(drawn * math.fsum(strips**2)) + float(strips.max())

    def _lap(self, lap: int) -> Ints:
        if (latest := self._latest) is None or latest[0] != lap:
            assert self.key is not None
            random = hashed_generator(self.key, lap)
            latest = self._latest = lap, self.windows.permutation(self.length, random)
        return latest[1]


class BalancedLaps(Laps):
    """Rounds of one row of each group, in a new order each round. Each group runs its own laps."""

    def __init__(self, groups: Ints, key: int | None) -> None:
        """`groups` has a code from 0, without gaps, for each row. A row with -1 is never drawn."""
        super().__init__(len(groups), key)
        self._sizes = np.bincount(groups[groups >= 0])
        self._members = stable_order(groups)[len(groups) - self._sizes.sum() :]
        self._starts = offsets_of(self._sizes)

    def rows(self, start: int, count: int) -> Ints:
        rounds, groups = np.divmod(
            np.arange(start, start + count, dtype=np.int64), len(self._sizes)
        )
        if self.key is not None:
            groups = permuted(groups, len(self._sizes), hashed(self.key, rounds))
        laps, positions = np.divmod(rounds, self._sizes[groups])
        if self.key is not None:
            positions = permuted(positions, self._sizes[groups], hashed(self.key, laps, groups))
        rows: Ints = self._members[self._starts[groups] + positions]
        return rows

    @property
    def cycle(self) -> int:
        return max(1, len(self._sizes)) if self.key is None else 1

    def chances(self) -> Array:
        chances = np.zeros(self.length)
        chances[self._members] = np.repeat(1 / (self._sizes * len(self._sizes)), self._sizes)
        return chances

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        if self.key is not None:
            return 0
        groups = np.split(costs[self._members], self._starts[1:-1])
        rounds = draws // len(groups)
        return sum(Laps(len(own), None).excess(own, rounds, deviations) for own in groups)
