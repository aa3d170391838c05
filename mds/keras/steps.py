"""A feed's steps by number, as Keras asks for them."""

from bisect import bisect_right
from collections.abc import Iterator

from mds.base.locks import Lock
from mds.loader.bookmark import Bookmark, Task
from mds.sampling.plans.plan import Place, Stint


class Steps:
    """Those from a place on, epoch after epoch. TensorFlow reads them on a thread of its own."""

    def __init__(self, bookmark: Bookmark, start: Place, world_size: int) -> None:
        self._bookmark, self.start, self.world_size = bookmark, start, world_size
        self._unplanned, self._lock = self._all_stints(), Lock()
        self._stints: list[Stint] = []
        self._firsts = [0]
        """The number of each stint's first step, and of the step after the last."""

    def _all_stints(self) -> Iterator[Stint]:
        place = self.start
        while self._bookmark.steps(self.world_size):
            yield from self._bookmark.stints(self.world_size, place)
            place = Place(place.epoch + 1)

    def count_in_first_epoch(self) -> int:
        return self._bookmark.steps_left(self.world_size, self.start)

    def task(self, number: int, rank: int) -> Task:
        stint, step = self._lock.call(lambda: self._find(number))
        return Task(stint.batch(step, rank), stint.spot(step, rank))

    def consume(self, count: int) -> Place:
        """The place after the first `count` steps. Earlier ones can no longer be asked for."""

        def last_step() -> tuple[Stint, int]:
            found = self._find(count - 1)
            passed = bisect_right(self._firsts, count - 1) - 1
            del self._stints[:passed], self._firsts[:passed]
            return found

        if not count:
            return self.start
        stint, step = self._lock.call(last_step)
        return stint.after(step + 1)

    def _find(self, number: int) -> tuple[Stint, int]:
        while number >= self._firsts[-1] and (stint := next(self._unplanned, None)):
            self._stints.append(stint)
            self._firsts.append(self._firsts[-1] + stint.steps)
        if not self._firsts[0] <= number < self._firsts[-1]:
            raise IndexError(f"there is no batch {number}")
        which = bisect_right(self._firsts, number) - 1
        return self._stints[which], number - self._firsts[which]
