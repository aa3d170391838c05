"""The endless order in which one source's rows are drawn: pass after pass, each without repeats."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide, expand, offsets_of
from mds.sampling.plans.permutation import hashed, hashed_generator, permuted
from mds.sampling.sorting import stable_order

# Enough strips in a window to mix well, each long enough to use most of the blocks that it touches.
_STRIPS_IN_A_WINDOW = 32
_LONGEST_STRIP_BYTES = 2 << 20


@picklable
@dataclass(eq=False)
class SourceOrder:
    length: int
    seed: int | None
    """`None` keeps the rows in order."""

    def rows(self, start: int, count: int) -> Ints:
        """The rows of `count` draws, from draw `start` on."""
        number, first = divmod(start, self.length)
        indices = np.arange(first, first + count, dtype=np.int64)
        if first + count > self.length:
            return self._at(indices % self.length, number + indices // self.length)
        return indices if self.seed is None else self._at(indices, np.array([number]))

    def _at(self, indices: Ints, passes: Ints) -> Ints:
        """The row at each index of a pass. `passes` has one number for all, or one for each."""
        if self.seed is None:
            return indices
        return permuted(indices, self.length, hashed(self.seed, passes))

    @property
    def cycle(self) -> int:
        """How many groups the draws go through in a fixed order."""
        return 1

    def chances(self) -> Array | None:
        """Each row's share of the draws, unless all have the same."""
        return None

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        """How far runs of adjacent rows can raise the cost of so many draws above the mean."""
        if self.seed is not None:
            return 0
        sums = (costs - costs.mean()).cumsum()
        return float((np.roll(sums, -draws) - sums).max())


@picklable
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


@picklable
@dataclass(eq=False)
class BlockOrder(SourceOrder):
    """The order of `shuffle="blocks"`. It holds the latest pass, in 8 bytes a row."""

    windows: WindowShuffle
    _latest: dict[int, Ints] = field(default_factory=dict, init=False)

    def _at(self, indices: Ints, passes: Ints) -> Ints:
        if len(passes) == 1:
            return self._pass(int(passes[0]))[indices]
        rows = np.empty_like(indices)
        for number in np.unique(passes).tolist():
            own = passes == number
            rows[own] = self._pass(number)[indices[own]]
        return rows

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        starts = np.arange(0, self.length, self.windows.strip_rows)
        strips = np.add.reduceat(costs - costs.mean(), starts)
        # Whole passes always cost the same. Only one at each end is drawn in part.
        drawn = min(draws / self.length, 0.5)
        return deviations * math.sqrt(drawn * math.fsum(strips**2)) + float(strips.max())

    def _pass(self, number: int) -> Ints:
        if (rows := self._latest.get(number)) is None:
            assert self.seed is not None
            self._latest = {}  # Free the old pass before the new one is made.
            rows = self.windows.permutation(self.length, hashed_generator(self.seed, number))
            self._latest = {number: rows}
        return rows


@picklable
@dataclass(eq=False)
class BalancedOrder(SourceOrder):
    """Cycles of one row of each group, shuffled anew each cycle. Each group has its own passes."""

    sizes: Ints
    members: Ints
    """The rows of the first group, then those of the second, and so on."""

    @classmethod
    def of(cls, groups: Ints, seed: int | None) -> "BalancedOrder":
        """`groups` has a code from 0, without gaps, for each row. A row with -1 is never drawn."""
        sizes = np.bincount(groups[groups >= 0])
        return cls(len(groups), seed, sizes, stable_order(groups)[len(groups) - sizes.sum() :])

    @cached
    def _starts(self) -> Ints:
        return offsets_of(self.sizes)

    def rows(self, start: int, count: int) -> Ints:
        cycles, groups = np.divmod(np.arange(start, start + count, dtype=np.int64), len(self.sizes))
        if self.seed is not None:
            groups = permuted(groups, len(self.sizes), hashed(self.seed, cycles))
        passes, indices = np.divmod(cycles, self.sizes[groups])
        if self.seed is not None:
            indices = permuted(indices, self.sizes[groups], hashed(self.seed, passes, groups))
        rows: Ints = self.members[self._starts[groups] + indices]
        return rows

    @property
    def cycle(self) -> int:
        return max(1, len(self.sizes)) if self.seed is None else 1

    def chances(self) -> Array:
        chances = np.zeros(self.length)
        chances[self.members] = np.repeat(1 / (self.sizes * len(self.sizes)), self.sizes)
        return chances

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        if self.seed is not None:
            return 0
        groups = np.split(costs[self.members], self._starts[1:-1])
        cycles = draws // len(groups)
        return sum(SourceOrder(len(own), None).excess(own, cycles, deviations) for own in groups)
