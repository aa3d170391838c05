"""The order that `shuffle="blocks"` had in releases 1.0 and 1.1: all ranks shared each window."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from mds.base.cached import cached
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide, expand
from mds.sampling.plans.permutation import hashed_generator
from mds.sampling.plans.source_orders import SourceOrder, StripOrder, excess_of_strips
from mds.sampling.states import StoredCount, StoredPositive, parsing_state

OldOrder: TypeAlias = tuple[StoredPositive, StoredPositive, StoredCount]
"""In a state: a `WindowShuffle`, and the number of passes that still have its order."""


@picklable
class WindowShuffle(NamedTuple):
    """A shuffle of strips of adjacent rows, then of the rows within each window of a few strips."""

    strip_rows: int
    window_strips: int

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
    """It holds the latest pass, in 8 bytes a row."""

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
        return excess_of_strips(strips, draws / self.length, deviations) + float(strips.max())

    def _pass(self, number: int) -> Ints:
        if (rows := self._latest.get(number)) is None:
            assert self.seed is not None
            self._latest = {}  # Free the old pass before the new one is made.
            rows = self.windows.permutation(self.length, hashed_generator(self.seed, number))
            self._latest = {number: rows}
        return rows


@picklable
@dataclass(eq=False)
class OldPassesFirst(StripOrder):
    """After a state of 1.1: the passes that its epoch draws on keep their order."""

    windows: WindowShuffle
    old_passes: int

    @cached
    def _old(self) -> BlockOrder:
        return BlockOrder(self.length, self.seed, self.windows)

    def rows(self, start: int, count: int) -> Ints:
        old = min(count, max(0, self.old_passes * self.length - start))
        earlier = self._old.rows(start, old) if old else np.empty(0, np.int64)
        return np.append(earlier, super().rows(start + old, count - old))


def old_order_of(order: SourceOrder) -> OldOrder | None:
    return (*order.windows, order.old_passes) if isinstance(order, OldPassesFirst) else None


def pop_old_order(facts: dict[str, Any]) -> OldOrder | None:
    """Take the order out of a source's facts, which is where a state of 1.1 has it."""
    if "window" not in facts:
        return None
    with parsing_state():
        windows = msgspec.convert(facts.pop("window"), tuple[StoredPositive, StoredPositive])
    return *windows, 0
