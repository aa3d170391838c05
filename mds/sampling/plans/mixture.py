"""Which source gives each draw, so that any span of draws is near the sources' shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.sampling.plans.laps import BalancedLaps, Laps

Counts: TypeAlias = tuple[int, ...]
"""For each source, how many draws it has given."""

_MEASURED_STEPS, _MEASURED_DRAWS = 1 << 14, 1 << 20


class Ingredient(NamedTuple):
    laps: Laps
    first_row: int
    """Where its rows start among those of all sources."""
    weight: int


@dataclass(frozen=True, eq=False)
class Mixture:
    """The weights hold from the epoch and the draw in `since`, when the counts were `origin`."""

    ingredients: Sequence[Ingredient]
    origin: Counts
    since: tuple[int, int] = (0, 0)

    @property
    def per_epoch(self) -> int:
        return sum(each.laps.length for each in self.ingredients)

    @property
    def weights(self) -> list[int]:
        return [each.weight for each in self.ingredients]

    @property
    def draws_each_row_once(self) -> bool:
        """Whether every epoch is a whole lap of every source."""
        return all(
            weight == laps.length
            and not isinstance(laps, BalancedLaps)
            and not count % max(1, weight)
            for (laps, _, weight), count in zip(self.ingredients, self.counts(0, 0), strict=True)
        )

    @property
    def is_mix(self) -> bool:
        """Whether draws come from several sources or groups in a fixed cycle."""
        return sum(map(bool, self.weights)) > 1 or any(
            each.laps.cycle > 1 for each in self.ingredients
        )

    def favours_ranks(self, batch_size: int, world_size: int) -> bool:
        """Whether ranks that take batches in turn would get unlike shares of sources or groups."""
        if world_size == 1 or not self.is_mix:
            return False
        if any(batch_size % each.laps.cycle for each in self.ingredients):
            return True
        return _favours_ranks(tuple(self.weights), batch_size, world_size)

    def most_draws(self) -> Array:
        """For each row, a bound on how often one epoch draws it."""
        bounds = np.zeros(self.per_epoch)
        shares = _shares(self.weights, self.per_epoch)
        for (laps, first, weight), draws in zip(self.ingredients, shares, strict=True):
            if weight:
                chances = 1 / laps.length if (own := laps.chances()) is None else own
                bounds[first : first + laps.length] = np.ceil(
                    chances * (draws + laps.cycle + len(shares))
                )
        return bounds

    def excess(self, costs: Array, deviations: float) -> float:
        """How far runs of adjacent rows can raise the cost of an epoch's draws above the mean."""
        if self.draws_each_row_once:
            return 0
        shares = zip(self.ingredients, _shares(self.weights, self.per_epoch), strict=True)
        return sum(
            laps.excess(costs[first : first + laps.length], draws, deviations)
            for (laps, first, weight), draws in shares
            if weight
        )

    def _number(self, epoch: int, offset: int) -> int:
        """The number of a draw, counted from `since`."""
        return (epoch - self.since[0]) * self.per_epoch + offset - self.since[1]

    def counts(self, epoch: int, offset: int) -> Counts:
        shares = _shares(self.weights, self._number(epoch, offset))
        return tuple(map(sum, zip(self.origin, shares, strict=True)))

    def rows(self, epoch: int, offset: int, count: int) -> Ints:
        counts = self.counts(epoch, offset)
        if len(self.ingredients) == 1:
            return self.ingredients[0].laps.rows(counts[0], count)
        owners = _owners(self.weights, self._number(epoch, offset), count)
        rows = np.empty(count, np.int64)
        rows[owners.argsort(kind="stable")] = self._by_source(
            counts, self.counts(epoch, offset + count)
        )
        return rows

    def between(self, start: Counts, stop: Counts) -> Ints:
        """The rows drawn from one count to another under any weights, evenly interleaved."""
        times = [(np.arange(b - a) + 0.5) / max(1, b - a) for a, b in zip(start, stop, strict=True)]
        return self._by_source(start, stop)[np.concatenate(times).argsort(kind="stable")]

    def _by_source(self, start: Counts, stop: Counts) -> Ints:
        spans = zip(self.ingredients, start, stop, strict=True)
        rows = [each.first_row + each.laps.rows(a, b - a) for each, a, b in spans if b > a]
        return np.concatenate([np.empty(0, np.int64), *rows])


@lru_cache(maxsize=64)
def _favours_ranks(weights: tuple[int, ...], batch_size: int, world_size: int) -> bool:
    """Whether a rank's share of a source is further off than chance would put it.

    Spans of several lengths are tried, as weights such as 1 and 1.001 even out only in the end.
    """
    per_step = batch_size * world_size
    steps = max(1, min(_MEASURED_STEPS, _MEASURED_DRAWS // per_step))
    ranks = np.arange(steps * per_step) // batch_size % world_size
    cells = _owners(weights, 0, len(ranks)) * world_size + ranks
    while steps:
        counts = np.bincount(cells[: steps * per_step], minlength=len(weights) * world_size)
        counts = counts.reshape(-1, world_size)
        fair = counts.mean(axis=1, keepdims=True)
        if (np.abs(counts - fair) > np.maximum(fair / 20, 3 * np.sqrt(fair) + 1)).any():
            return True
        steps //= 4
    return False


def _halved(weights: Sequence[int], draws: int) -> tuple[int, int, int]:
    """Where the sources are cut in two; the first half's part of the draws; and the remainder."""
    middle, total = len(weights) // 2, max(1, sum(weights))
    return middle, *divmod(draws * sum(weights[:middle]) + total // 2, total)


def _shares(weights: Sequence[int], draws: int) -> list[int]:
    """How many of the first `draws` draws each source gives."""
    if len(weights) == 1:
        return [draws]
    middle, first, _ = _halved(weights, draws)
    return _shares(weights[:middle], first) + _shares(weights[middle:], draws - first)


def _owners(weights: Sequence[int], start: int, count: int) -> Ints:
    """The source of each of `count` draws, from draw `start` on."""
    owners = np.zeros(count, np.int64)
    if len(weights) > 1 and count:
        middle, first, remainder = _halved(weights, start)
        draws = np.arange(count + 1, dtype=np.int64)
        firsts = (remainder + draws * sum(weights[:middle])) // sum(weights)
        is_first, taken = np.diff(firsts) > 0, int(firsts[-1])
        owners[is_first] = _owners(weights[:middle], first, taken)
        owners[~is_first] = middle + _owners(weights[middle:], start - first, count - taken)
    return owners
