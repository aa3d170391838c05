"""Where a Keras dataset gets the tasks of each epoch: from a schedule, or from a feed."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from itertools import accumulate

from mds.core.errors import warn
from mds.sampling.feeding.bookmark import Bookmark, Task
from mds.sampling.feeding.plan import Place, Stint
from mds.sampling.schedule import Schedule


class Epochs(ABC):
    """The batches of the current epoch, by number."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def task(self, number: int) -> Task: ...

    @abstractmethod
    def advance(self) -> None: ...


class Scheduled(Epochs):
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._number, self._epoch = schedule, 0, schedule.epoch(0)

    def __len__(self) -> int:
        return self._schedule.per_epoch

    def task(self, number: int) -> Task:
        return Task(self._epoch.batch(number), ())

    def advance(self) -> None:
        self._number, self._epoch = self._number + 1, self._schedule.epoch(self._number + 1)


class Fed(Epochs):
    """Keras reads ahead and in any order, so the feed's place moves only from epoch to epoch."""

    def __init__(self, bookmark: Bookmark, rank: int, world_size: int) -> None:
        self._bookmark, self._rank, self._world_size = bookmark, rank, world_size
        self._planned: tuple[object, list[Stint], list[int]] = (None, [], [0])

    def _stints(self) -> tuple[list[Stint], list[int]]:
        """Those of the epoch, and the number of each one's first step."""
        start = self._bookmark.next_start
        if self._planned[0] != (key := (start, self._bookmark.turn)):
            if start.offset:
                warn(
                    f"Keras cannot begin in the middle of an epoch, so epoch {start.epoch} starts "
                    "again"
                )
            stints = list(self._bookmark.stints(self._world_size, Place(start.epoch)))
            self._planned = key, stints, list(accumulate((s.steps for s in stints), initial=0))
        return self._planned[1:]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_planned": (None, [], [0])}

    def __len__(self) -> int:
        return self._stints()[1][-1]

    def task(self, number: int) -> Task:
        stints, firsts = self._stints()
        which = bisect_right(firsts, number) - 1
        stint, step = stints[which], number - firsts[which]
        return Task(stint.batch(step, self._rank), stint.spot(step, self._rank))

    def advance(self) -> None:
        self._bookmark.set_epoch(self._bookmark.next_start.epoch + 1)
