"""The endless order in which one source's rows are drawn: pass after pass, each without repeats."""

import math
from dataclasses import dataclass, field

import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.rows import as_array, offsets_of
from mds.core.sorting import stable_order
from mds.sampling.plans.permutation import hashed, permuted

_FEW_STRIPS = 32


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
@dataclass(eq=False)
class StripOrder(SourceOrder):
    """Strips of adjacent rows in a random order, each from its first row to its last.

    A pass over few strips starts at a random row, so that ranks do not always get the same rows.
    """

    strips: int | Ints
    """The rows of each strip but the last; or the edges between strips."""
    stretch: int = field(default=1, kw_only=True)
    """So many adjacent strips count as one."""
    _latest: dict[range, tuple[Ints, Ints]] = field(default_factory=dict, init=False)

    @cached
    def _edges(self) -> Ints:
        if isinstance(self.strips, int):
            starts = np.arange(0, self.length, self.strips, dtype=np.int64)
        else:
            starts = self.strips[:-1]
        return np.append(starts[:: self.stretch], self.length)

    def _at(self, indices: Ints, passes: Ints) -> Ints:
        first = int(passes[0])
        ends, shifts = self._laid_out(range(first, int(passes[-1]) + 1))
        if len(self._edges) <= _FEW_STRIPS:
            starts = hashed(self.seed, passes, 0) % np.uint64(self.length)
            indices = (indices + starts.astype(np.int64)) % self.length
        places = indices + (passes - first) * self.length
        rows: Ints = places + shifts[ends.searchsorted(places, "right")]
        return rows

    def _laid_out(self, passes: range) -> tuple[Ints, Ints]:
        """For the strips of these passes in turn: where each ends, and how far off its rows are."""
        if (found := self._latest.get(passes)) is None:
            count, keys = len(self._edges) - 1, hashed(self.seed, as_array(passes))
            numbers = np.tile(np.arange(count, dtype=np.int64), len(passes))
            strips = permuted(numbers, count, keys.repeat(count) if len(keys) > 1 else keys)
            ends = np.diff(self._edges)[strips].cumsum()
            self._latest = {passes: (found := (ends, self._edges[strips + 1] - ends))}
        return found

    def excess(self, costs: Array, draws: int, deviations: float) -> float:
        sums = np.append(0, (costs - costs.mean()).cumsum())
        # The draws start and end within a strip, at each end of the two passes that they cut.
        within = np.maximum.reduceat(sums, self._edges[:-1]) - np.minimum.reduceat(
            sums, self._edges[:-1]
        )
        whole = excess_of_strips(np.diff(sums[self._edges]), draws / self.length, deviations)
        return whole + 2 * float(within.max() + costs.max())


def excess_of_strips(costs: Array, passes: float, deviations: float) -> float:
    """Whole passes always cost the same. Only one at each end is drawn in part."""
    return deviations * math.sqrt(min(passes, 0.5) * math.fsum(costs**2))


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
