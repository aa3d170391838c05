"""From draws to steps, each of which has a batch for every rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.rows import ceil_divide
from mds.sampling.plans.mixture import Counts, Mixture
from mds.sampling.plans.permutation import hashed

Last: TypeAlias = Literal["repeat", "drop", "fill"]
Spot: TypeAlias = tuple[int, ...]
"""Tells a batch from all others, and so seeds its randomness. The last entry counts rows."""

FILLER = -1
"""In place of a row number: a row whose masks are all zero."""
# Rows are looked up about this many at a time, which stay in the processor's cache.
_DRAWS_AT_ONCE = 1 << 15


class Deal(NamedTuple):
    """One way in which a pool was dealt out. There is another after each change of world size."""

    counts: Counts
    """How many draws each source had given when the pool was filled for this deal."""
    world_size: int
    steps: int
    done: int


class Place(NamedTuple):
    """A point between two steps. It is the same on all ranks."""

    epoch: int
    offset: int = 0
    """The draws of this epoch that were consumed, or are in the open pool."""
    pool_start: Counts = ()
    """How many draws each source had given before the open pool, if there is one."""
    deals: tuple[Deal, ...] = ()


class Stint(NamedTuple):
    """Consecutive steps, which are planned together."""

    steps: int
    batch: Callable[[int, int], Ints]
    """The rows of a step and a rank."""
    spot: Callable[[int, int], Spot]
    after: Callable[[int], Place]
    """The place once so many of the steps are consumed."""


@dataclass(frozen=True, eq=False)
class Plan(ABC):
    last: Last

    @abstractmethod
    def steps(self, mixture: Mixture, world_size: int) -> int:
        """The steps of an epoch. Every epoch has as many, since trainers ask only once."""

    @abstractmethod
    def stints(self, mixture: Mixture, world_size: int, place: Place) -> Iterator[Stint]:
        """From a place to the end of its epoch."""

    def in_version_1(self) -> "Plan":
        """The plan by which release 1.1 ordered the same feed."""
        return self

    def _steps_for(self, draws: int, per_step: int) -> int:
        return draws // per_step if self.last == "drop" else ceil_divide(draws, per_step)


@dataclass(frozen=True, eq=False)
class InOrder(Plan):
    """Each step takes the next draws."""

    batch_size: int
    rotates: bool = False
    """Whether ranks trade places at each step, where each would otherwise see a part of a mix."""

    def in_version_1(self) -> "InOrder":
        return replace(self, rotates=False)

    def steps(self, mixture: Mixture, world_size: int) -> int:
        return self._steps_for(mixture.per_epoch, self.batch_size * world_size)

    def stints(self, mixture: Mixture, world_size: int, place: Place) -> Iterator[Stint]:
        (epoch, offset, *_), per_step, most = place, self.batch_size * world_size, 1
        rotates = self.rotates and mixture.favours_ranks(self.batch_size, world_size)
        while steps := self._steps_for(left := mixture.per_epoch - offset, per_step):
            # The last two steps may be short, so each is a stint of its own. Stints start small
            # and grow, so that the first batch comes soon.
            count = max(1, min(steps - 2, most))
            most = min(8 * most, ceil_divide(_DRAWS_AT_ONCE, per_step))
            size = count * per_step
            if steps <= 2 and self.last != "drop":
                # Leaving a row for each rank of the last step saves repeating any.
                spared = (steps - 1) * world_size * (self.last == "repeat")
                size = min(size, left, max(world_size, left - spared))
            rows = mixture.rows(epoch, offset, size)
            end = Place(epoch + 1) if count == steps else Place(epoch, offset + size)
            make = self._whole if size == count * per_step else self._short
            stint = make(rows, world_size, Place(epoch, offset), end)
            if rotates:
                keys = hashed(epoch, offset + per_step * np.arange(stint.steps))
                stint = rotated(stint, keys, world_size)
            yield stint
            offset += size

    def _whole(self, rows: Ints, world_size: int, start: Place, end: Place) -> Stint:
        table, size = rows.reshape(-1, world_size, self.batch_size), self.batch_size
        return Stint(
            len(table),
            lambda step, rank: table[step, rank],
            lambda step, rank: (start.epoch, start.offset + (step * world_size + rank) * size),
            lambda done: (
                end
                if done == len(table)
                else Place(start.epoch, start.offset + done * world_size * size)
            ),
        )

    def _short(self, rows: Ints, world_size: int, start: Place, end: Place) -> Stint:
        if self.last == "repeat":
            rows = np.resize(rows, max(len(rows), world_size))
        edges = [ceil_divide(rank * len(rows), world_size) for rank in range(world_size + 1)]

        def batch(step: int, rank: int) -> Ints:
            own = rows[edges[rank] : edges[rank + 1]]
            return filled(own, self.batch_size) if self.last == "fill" else own

        return Stint(
            1, batch, lambda _, rank: (start.epoch, start.offset + edges[rank]), lambda _: end
        )


def rotated(stint: Stint, keys: Array, world_size: int) -> Stint:
    """With each step's batches moved on by some ranks, which that step's random key decides."""
    shifts = (keys % np.uint64(world_size)).tolist()
    return stint._replace(
        batch=lambda step, rank: stint.batch(step, (rank + shifts[step]) % world_size),
        spot=lambda step, rank: stint.spot(step, (rank + shifts[step]) % world_size),
    )


def filled(rows: Ints, size: int) -> Ints:
    return np.append(rows, np.full(size - len(rows), FILLER))
