"""A feed's rounds by number, as Keras asks for them."""

from bisect import bisect_right
from collections.abc import Iterator

from mds.base.locks import Lock
from mds.loader.engine import Engine
from mds.loader.reading import BatchTask
from mds.sampling.plans.plan import Position, RoundGroup


class NumberedRounds:
    """The rounds from a position on, epoch after epoch. TensorFlow asks from its own thread."""

    def __init__(self, engine: Engine, start: Position, world_size: int) -> None:
        self._reader, self._tracker = engine.reader, engine.tracker
        self._start, self._world_size = start, world_size
        self._unplanned, self._lock = self._all_groups(), Lock()
        self._groups: list[RoundGroup] = []
        self._firsts = [0]
        """The number of each group's first round, and of the round after the last."""

    def _all_groups(self) -> Iterator[RoundGroup]:
        start = self._start
        while self._tracker.rounds(self._world_size):
            yield from self._tracker.groups(self._world_size, start)
            start = Position(start.epoch + 1)

    def task(self, number: int, rank: int) -> BatchTask:
        group, within = self._lock.call(lambda: self._find(number))
        return self._reader.task(group, within, rank)

    def consume(self, count: int) -> Position:
        """The position after the first `count` rounds. Earlier ones can no longer be asked for."""

        def last_round() -> tuple[RoundGroup, int]:
            found = self._find(count - 1)
            passed = bisect_right(self._firsts, count - 1) - 1
            del self._groups[:passed], self._firsts[:passed]
            return found

        if not count:
            return self._start
        group, within = self._lock.call(last_round)
        return group.after(within + 1)

    def _find(self, number: int) -> tuple[RoundGroup, int]:
        while number >= self._firsts[-1] and (group := next(self._unplanned, None)):
            self._groups.append(group)
            self._firsts.append(self._firsts[-1] + group.rounds)
        if not self._firsts[0] <= number < self._firsts[-1]:
            raise IndexError(f"there is no batch {number}")
        which = bisect_right(self._firsts, number) - 1
        return self._groups[which], number - self._firsts[which]
