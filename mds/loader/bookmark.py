"""Where a feed stands, and the iterator that moves it on."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, tee
from typing import Any, NamedTuple, TypeAlias, TypeVar

from mds.base.callers import callers
from mds.base.errors import MisuseError, SchemaError, concerning
from mds.compat import scheduled
from mds.compat.scheduled import Scheduled
from mds.core.dtypes import Ints
from mds.core.schema import Classes
from mds.loader import state
from mds.loader.state import Setup
from mds.sampling.plans.mixture import Mixture
from mds.sampling.plans.plan import Place, Plan, Spot, Stint
from mds.sampling.row_records import RowCheck

T = TypeVar("T")

Position: TypeAlias = Place | tuple[Stint, int]
"""A place; or a stint and how many of its steps are done, which is cheaper to note at each step."""


class Task(NamedTuple):
    """All that it takes to read one batch."""

    rows: Ints
    spot: Spot


def _place_of(position: Position) -> Place:
    return position if isinstance(position, Place) else position[0].after(position[1])


class _Looks(NamedTuple):
    """Iterations in a row that took one batch each, as `next(iter(feed))` does."""

    start: Place
    """Where the first began, and so where a whole iteration still begins."""
    ranking: tuple[int, int]
    times: int
    after: Place
    """The place after the furthest batch that they took."""
    call_sites: frozenset[int] = frozenset()


class Bookmark:
    """It counts the steps that were consumed, however far ahead anything has read."""

    # A pickle from release 1.1 lacks these.
    _rows: Mapping[str, RowCheck] = {}
    _classes: Mapping[str, Classes] = {}
    _looks: _Looks | None = None
    _epoch_in_version_1: int | None = None
    """The epoch that a loaded state of that version is in the middle of."""
    _scheduled: Scheduled | None = None

    def __init__(self, plan: Plan, mixture: Mixture, setup: Setup) -> None:
        self._plan, self._mixture = plan, mixture
        self._settings, self._sources, self._rows, self._classes = setup
        self.position: Position = Place(0)
        self.turn = 0
        """Counts the iterators that have begun. Only the last may go on."""
        self.is_lent = False
        """Whether another library's loader has taken batches, whose count is not known here."""
        self.loaded: Place | None = None
        """The place of a state that no iterator has gone on from yet."""
        self._next_start: Place | None = Place(0)
        """Where the next iterator begins, unless that is simply the next epoch."""
        self._begun = -1

    @property
    def place(self) -> Place:
        return _place_of(self.position)

    @property
    def _setup(self) -> Setup:
        return Setup(self._settings, self._sources, self._rows, self._classes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"position": self.place}

    def steps(self, world_size: int) -> int:
        return (self._scheduled or self._plan).steps(self._mixture, world_size)

    def steps_left(self, world_size: int, place: Place) -> int:
        return sum(stint.steps for stint in self.stints(world_size, place))

    def stints(self, world_size: int, place: Place) -> Iterator[Stint]:
        plan = self._plan.in_version_1() if self._version_at(place) == 1 else self._plan
        return (self._scheduled or plan).stints(self._mixture, world_size, place)

    def _version_at(self, place: Place) -> int:
        is_old = place.epoch == self._epoch_in_version_1 or not self._rows
        return 1 if is_old else state.VERSION

    @property
    def _chosen_start(self) -> Place | None:
        return self._next_start or (self._looks.start if self._looks else None)

    @property
    def next_start(self) -> Place:
        return self._chosen_start or Place(self._begun + 1)

    def begin(self, ranking: tuple[int, int], call_site: int = 0) -> tuple[Place, Place]:
        """Start an iteration. Gives its start, and the place of the batch that it gives first.

        The two differ only in a loop of looks, which must get new rows: after two looks, and if
        one of them came from the same call site.
        """
        looks, start = self._looks, self.next_start
        if not looks or looks.ranking != ranking:
            looks = _Looks(start, ranking, 0, start)
        first = looks.after if looks.times > 1 and call_site in looks.call_sites else start
        looks = looks._replace(call_sites=looks.call_sites | {call_site})
        if first.epoch != start.epoch:  # The looks have used the epoch up.
            looks, start = looks._replace(start=first), first
        self.position, self._looks, self._next_start = first, looks, None
        self._begun, self.is_lent, self.turn = start.epoch, False, self.turn + 1
        return start, first

    def note_first_batch(self, first: Place) -> None:
        if looks := self._looks:
            after = self.place if first == looks.after else looks.after
            self._looks = looks._replace(times=looks.times + 1, after=after)

    def note_going_on(self) -> None:
        """The iteration is more than a look, so the next one is the next epoch."""
        self._looks = self.loaded = None

    def move_to(self, place: Place) -> None:
        self.position, self._next_start, self._looks = place, place, None

    def set_epoch(self, epoch: int) -> None:
        start, position = self._chosen_start, self.position
        self.move_to(start if start and start.epoch == epoch else Place(epoch))
        if _place_of(position).epoch == epoch:
            self.position = position

    def state(self) -> dict[str, Any]:
        if self.is_lent:
            raise MisuseError(
                "a loader that was made from ours, as by Accelerate's prepare, has taken the "
                "batches, so only it knows the place",
                "to resume with state_dict, leave the loader out of prepare",
            )
        if self._scheduled:
            return self._scheduled.state(self.place)
        return state.encode(self._setup, self._mixture, self.place, self._version_at(self.place))

    def restore(self, saved: Any, strict: bool) -> None:
        """A refusal changes nothing."""
        with concerning("cannot resume"):
            if scheduled.is_scheduled(saved):
                self._scheduled, place = scheduled.decode(saved, self._setup, self._plan)
            else:
                place = self._restored(saved, strict)
        self.move_to(place)
        self.loaded, self.turn, self.is_lent = place, self.turn + 1, False

    def _restored(self, saved: Any, strict: bool) -> Place:
        mixture, place, version = state.decode(saved, self._setup, self._mixture, strict)
        is_midway = place != Place(place.epoch)
        if is_midway and version > 1 and not self._rows:
            raise SchemaError("this feed was pickled by an older release", "make it anew")
        if self._plan.last == "fill" and not mixture.draws_each_row_once:
            raise SchemaError(
                "the state has other weights or sources, so the sets would no longer start with "
                'each epoch, and last="fill" could not give each row exactly once',
                "to evaluate, use a feed that has loaded no state",
            )
        self._mixture, self._scheduled = mixture, None
        self._epoch_in_version_1 = place.epoch if is_midway and version == 1 else None
        return place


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
        self._start = self._first = bookmark.next_start
        """Where the epoch's batches begin, and the place of the one that is given first."""
        self._is_look = True
        """Whether at most one batch has been asked for."""
        self._after_first: Place | None = None

    def __next__(self) -> T:
        bookmark = self._bookmark
        if bookmark.turn != self._turn:
            self._begin()
        elif self._is_look and self._after_first:
            self._go_on()
        before = self._position, self._first, self._after_first
        try:
            while (step := next(self._steps, None)) is None:
                self._start_reading()
            bookmark.position = self._position = step[0]
            if self._is_look or self._first is not self._start:
                self._note_step()
            return step[1]
        except StopIteration:
            bookmark.note_going_on()
            raise
        except BaseException:
            self._position, self._first, self._after_first = before
            bookmark.position, self._steps = self._position, iter(())
            raise

    def _begin(self) -> None:
        if self._turn is not None:
            raise MisuseError(
                "the feed was iterated again or given a state since this iterator began",
                "use one iterator at a time",
            )
        ranking = self._rank, self._world_size = self._ranking()
        site = hash(tuple((frame.f_code.co_filename, frame.f_lineno) for _, frame in callers()))
        self._start, self._first = self._bookmark.begin(ranking, site)
        self._position, self._turn = self._first, self._bookmark.turn

    def _go_on(self) -> None:
        """Go back for the batches that earlier looks took, so that the epoch is whole."""
        self._bookmark.note_going_on()
        if self._first != self._start:
            self._position, self._steps = self._start, iter(())
        self._is_look = False

    def _note_step(self) -> None:
        if self._is_look:
            self._after_first = _place_of(self._position)
            self._bookmark.note_first_batch(self._first)
        elif self._after_first and _place_of(self._position) == self._first:  # It was given.
            self._bookmark.position = self._position = self._after_first
            self._first, self._steps = self._start, iter(())

    def _start_reading(self) -> None:
        self._steps = iter(())  # This ends the workers, even if the caller keeps the iterator.
        if (place := _place_of(self._position)).epoch != self._start.epoch:
            raise StopIteration
        stints = self._bookmark.stints(self._world_size, place)
        if (first := next(stints, None)) is None:
            self._bookmark.position = self._position = Place(place.epoch + 1)
            raise StopIteration
        ours, theirs = tee(chain([first], stints))
        positions = ((stint, done + 1) for stint in ours for done in range(stint.steps))
        self._steps = zip(positions, self._read(theirs, self._rank), strict=False)
