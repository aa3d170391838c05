"""Where a feed stands, and the iterator that moves it on."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, tee
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mds.core.dtypes import Ints
from mds.core.errors import MisuseError, concerning, warn
from mds.sampling.feeding import state
from mds.sampling.feeding.mixture import Mixture
from mds.sampling.feeding.plan import Place, Plan, Spot, Stint
from mds.sampling.feeding.state import Facts

T = TypeVar("T")

Position: TypeAlias = Place | tuple[Stint, int]
"""A place; or a stint and how many of its steps are done, which is cheaper to note at each step."""


class Task(NamedTuple):
    """All that it takes to read one batch."""

    rows: Ints
    spot: Spot


def _place_of(position: Position) -> Place:
    return position if isinstance(position, Place) else position[0].after(position[1])


class Bookmark:
    """It counts the steps that were consumed, however far ahead anything has read."""

    def __init__(
        self, plan: Plan, mixture: Mixture, settings: Facts, sources: Mapping[str, Facts]
    ) -> None:
        self._plan, self._mixture, self._settings, self._sources = plan, mixture, settings, sources
        self.position: Position = Place(0)
        self.turn = 0
        """Counts the iterators that have begun. Only the last may go on."""
        self.is_lent = False
        """Whether another library's loader has taken batches, whose count is not known here."""
        self.loaded: Place | None = None
        """The place of a state that no iterator has begun from yet."""
        self._next_start: Place | None = Place(0)
        """Where the next iterator begins, unless that is simply the next epoch."""
        self._begun = -1

    @property
    def place(self) -> Place:
        return _place_of(self.position)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"position": self.place}

    def steps(self, world_size: int) -> int:
        return self._plan.steps(self._mixture, world_size)

    def stints(self, world_size: int, place: Place) -> Iterator[Stint]:
        return self._plan.stints(self._mixture, world_size, place)

    @property
    def next_start(self) -> Place:
        return self._next_start or Place(self._begun + 1)

    def begin(self) -> Place:
        self.position = start = self.next_start
        self._next_start, self._begun, self.is_lent = None, start.epoch, False
        self.turn, self.loaded = self.turn + 1, None
        return start

    def set_epoch(self, epoch: int) -> None:
        if self._next_start is None or self._next_start.epoch != epoch:
            self._next_start = Place(epoch)
        if self.place.epoch != epoch:
            self.position = Place(epoch)

    def state(self) -> dict[str, Any]:
        if self.is_lent:
            raise MisuseError(
                "a loader that was made from ours, as by Accelerate's prepare, has taken the "
                "batches, so only it knows the place",
                "to resume with state_dict, leave the loader out of prepare",
            )
        return state.encode(self._settings, self._sources, self._mixture, self.place)

    def restore(self, saved: Any) -> None:
        with concerning("cannot resume"):
            self._mixture, place = state.decode(saved, self._settings, self._sources, self._mixture)
        self.position = self._next_start = self.loaded = place
        self.turn, self.is_lent = self.turn + 1, False
        if self._plan.last == "fill" and not self._mixture.draws_each_row_once:
            warn(
                "the state has other weights or sources, so the sets no longer start with each "
                'epoch, and last="fill" cannot give each row exactly once',
                "to evaluate, use a feed that has loaded no state",
            )


def tasks_of(stints: Iterator[Stint], ranks: range) -> Iterator[Task]:
    for steps, batch, spot, _ in stints:
        for step in range(steps):
            for rank in ranks:
                yield Task(batch(step, rank), spot(step, rank))


class EpochIterator(Iterator[T]):
    """One rank's batches to the end of an epoch. The first `next` settles the rank and the epoch.

    A batch that raises an error or is interrupted is not counted, so the next call reads it again.

    Args:
        ranking: Gives the rank and the world size.
        read: Gives a rank's batches of some stints. It is called again if they end early.
    """

    def __init__(
        self,
        bookmark: Bookmark,
        ranking: Callable[[], tuple[int, int]],
        read: Callable[[Iterator[Stint], int], Iterator[T]],
    ) -> None:
        self._bookmark, self._ranking, self._read = bookmark, ranking, read
        self._turn: int | None = None
        self._position: Position = bookmark.position
        self._steps: Iterator[tuple[tuple[Stint, int], T]] = iter(())

    def __next__(self) -> T:
        bookmark = self._bookmark
        if bookmark.turn != self._turn:
            self._begin()
        before = self._position
        try:
            while (step := next(self._steps, None)) is None:
                self._start_reading()
            bookmark.position = self._position = step[0]
            return step[1]
        except StopIteration:
            raise
        except BaseException:
            bookmark.position = self._position = before
            self._steps = iter(())
            raise

    def _begin(self) -> None:
        if self._turn is not None:
            raise MisuseError(
                "the feed was iterated again or given a state since this iterator began",
                "use one iterator at a time",
            )
        self._rank, self._world_size = self._ranking()
        start = self._bookmark.begin()
        self._position = start
        self._epoch, self._turn = start.epoch, self._bookmark.turn

    def _start_reading(self) -> None:
        self._steps = iter(())  # This ends the workers, even if the caller keeps the iterator.
        if (place := _place_of(self._position)).epoch != self._epoch:
            raise StopIteration
        stints = self._bookmark.stints(self._world_size, place)
        if (first := next(stints, None)) is None:
            self._bookmark.position = self._position = Place(self._epoch + 1)
            raise StopIteration
        ours, theirs = tee(chain([first], stints))
        positions = ((stint, done + 1) for stint in ours for done in range(stint.steps))
        self._steps = zip(positions, self._read(theirs, self._rank), strict=False)
