"""Handing out batches and counting them: one epoch of a feed, or all epochs of `batches`.

Neither iterator counts a batch that raises an error or is interrupted, so the next call reads it
again.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, repeat
from typing import Any, TypeAlias, TypeVar

from mds.base.arguments import check
from mds.base.callers import callers
from mds.base.errors import MisuseError, SchemaError, concerning
from mds.compat.schedule import is_old_state
from mds.loader import planning
from mds.loader.engine import Engine
from mds.loader.state import require_equal, seed_in
from mds.loader.tracker import LazyPosition, Tracker, resolved
from mds.sampling.plans.plan import Position, Ranking, RoundGroup
from mds.sources.memory import Memory

T = TypeVar("T")

_Read: TypeAlias = Callable[[Iterator[RoundGroup], int], Iterator[T]]
"""Gives one rank's batches of some groups. If they end early, it is called again for the rest."""
_Stream: TypeAlias = Iterator[tuple[T, LazyPosition]]
"""Batches, each with the position after it."""


def _rest_of_epoch(
    tracker: Tracker, ranking: Ranking, start: Position, read: _Read[T]
) -> _Stream[T] | None:
    """`None` if the epoch has no more batches."""
    groups = tracker.groups_of_rank(ranking, start)
    if (first := next(groups, None)) is None:
        return None
    # Not `itertools.tee`, which keeps dozens of finished groups and their rows alive.
    being_read = deque[RoundGroup]()

    def noted(group: RoundGroup) -> RoundGroup:
        being_read.append(group)
        return group

    batches = read(map(noted, chain([first], groups)), ranking[0])
    positions = (
        zip(repeat(group), range(1, group.rounds + 1)) for group in iter(being_read.popleft, None)
    )
    return zip(batches, chain.from_iterable(positions), strict=False)


class EpochIterator(Iterator[T]):
    """One rank's batches to the end of an epoch. The first `next` settles rank and epoch."""

    def __init__(
        self, tracker: Tracker, find_ranking: Callable[[], Ranking], read: _Read[T]
    ) -> None:
        self._tracker, self._find_ranking, self._read = tracker, find_ranking, read
        self._generation: int | None = None
        self._latest = tracker.latest
        self._stream: _Stream[T] = iter(())
        self._start = self._first = tracker.next_start
        """Where the iteration starts, and where the batch that it gives first is."""
        self._is_peek = True
        """Whether at most one batch has been asked for."""
        self._after_first: Position | None = None

    def __next__(self) -> T:
        tracker = self._tracker
        if tracker.generation != self._generation:
            is_skipping = self._generation is not None and tracker.skipped_in == self._generation
            self._go_on_after_skip() if is_skipping else self._begin()
        elif self._is_peek and self._after_first:
            self._end_peek()
        before = self._latest, self._first, self._after_first
        try:
            while (item := next(self._stream, None)) is None:
                self._start_reading()
            batch, self._latest = item
            tracker.latest = self._latest
            if self._is_peek or self._first is not self._start:
                self._note_batch()
            return batch
        except StopIteration:
            tracker.note_more_than_a_peek()
            raise
        except BaseException:
            self._latest, self._first, self._after_first = before
            tracker.latest, self._stream = self._latest, iter(())
            raise

    def _begin(self) -> None:
        if self._generation is not None:
            raise MisuseError(
                "the feed was iterated again or given a state since this iterator began",
                "use one iterator at a time",
            )
        self._ranking = self._find_ranking()
        site = hash(tuple((frame.f_code.co_filename, frame.f_lineno) for _, frame in callers()))
        self._start, self._first = self._tracker.begin(self._ranking, site)
        self._latest, self._generation = self._first, self._tracker.generation

    def _go_on_after_skip(self) -> None:
        tracker = self._tracker
        if tracker.position.epoch != self._start.epoch:
            self._stream = iter(())
            raise StopIteration
        self._start, self._first = tracker.begin(self._ranking)
        self._latest, self._generation, self._stream = self._first, tracker.generation, iter(())
        self._end_peek()

    def _end_peek(self) -> None:
        """Go back for the batches that earlier peeks took, so that the epoch is whole."""
        self._tracker.note_more_than_a_peek()
        if self._first != self._start:
            self._latest, self._stream = self._start, iter(())
        self._is_peek = False

    def _note_batch(self) -> None:
        if self._is_peek:
            self._after_first = resolved(self._latest)
            self._tracker.note_first_batch(self._first)
        elif self._after_first and resolved(self._latest) == self._first:
            # The next batch is the one that this iterator gave first, so skip it.
            self._tracker.latest = self._latest = self._after_first
            self._first, self._stream = self._start, iter(())

    def _start_reading(self) -> None:
        self._stream = iter(())  # This ends the workers, even if the caller keeps the iterator.
        if (at := resolved(self._latest)).epoch != self._start.epoch:
            raise StopIteration
        if (stream := _rest_of_epoch(self._tracker, self._ranking, at, self._read)) is None:
            self._tracker.latest = self._latest = Position(at.epoch + 1)
            raise StopIteration
        self._stream = stream


class Batches(Iterator[T]):
    """An iterator over the batches of several epochs, which resumes exactly.

    Args:
        epochs: `None` for no end.
        has_drawn_seed: Whether the user left the seed to chance, so that a state may bring its own.
    """

    def __init__(
        self, engine: Engine, epochs: int | None, has_drawn_seed: bool, wrap: Callable[[Memory], T]
    ) -> None:
        self._engine, self._epochs, self._has_drawn_seed = engine, epochs, has_drawn_seed
        self._ranking, self._read = engine.checked_ranking(), partial(engine.read, wrap)
        self._stream: _Stream[T] = iter(())
        if epochs is None and not self._per_epoch:
            rank, world_size = self._ranking
            raise SchemaError(
                f"with epochs=None there must be a batch to repeat, but rank {rank} of "
                f"{world_size} gets none from {engine.reader.source.length} examples with "
                f"last={engine.tracker.plan.last!r}",
                "give a smaller batch_size, another last, or a number of epochs",
            )

    @property
    def _per_epoch(self) -> int:
        return self._engine.tracker.rounds_of_rank(self._ranking)

    def __next__(self) -> T:
        tracker = self._engine.tracker
        before = tracker.latest
        try:
            while (item := next(self._stream, None)) is None:
                self._start_reading(tracker)
            batch, tracker.latest = item
            return batch
        except BaseException:
            tracker.latest, self._stream = before, iter(())
            raise

    def _start_reading(self, tracker: Tracker) -> None:
        self._stream, at = iter(()), tracker.position
        while at.epoch != self._epochs:
            if stream := _rest_of_epoch(tracker, self._ranking, at, self._read):
                self._stream = stream
                return
            if not at.is_mid_epoch:  # All epochs are equally long, so none has a batch.
                break
            at = Position(at.epoch + 1)
        raise StopIteration

    def __len__(self) -> int:
        """This rank's batches over all epochs, however many have been consumed."""
        if self._epochs is None:
            raise TypeError("with epochs=None the batches never end, so they have no len()")
        return self._epochs * self._per_epoch

    @property
    def epochs_completed(self) -> int:
        """It rises with each epoch's last batch."""
        return self._engine.tracker.position.epoch

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was consumed, as plain JSON."""
        return self._engine.tracker.state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a state, as a `Feed` does. `strict=False` accepts other rows."""
        strict, seed = check("strict", strict, bool), seed_in(state)
        # A new tracker takes the state, so that the checks after it can still refuse.
        if self._has_drawn_seed and seed is not None:
            tracker = planning.reseeded(self._engine.tracker, seed)
        else:
            tracker = copy.copy(self._engine.tracker)
        tracker.restore(state, strict)
        with concerning("cannot resume"):
            if is_old_state(state):
                self._check_old(state, tracker)
            if self._epochs is not None and tracker.position > Position(self._epochs):
                raise SchemaError(
                    f"the state is past the end of all {self._epochs} epochs", "give more epochs"
                )
        self._engine.tracker, self._stream = tracker, iter(())

    def _check_old(self, state: Mapping[str, Any], tracker: Tracker) -> None:
        """Such a state would overrule these options without a word, so they must be its own."""
        settings, (rank, world_size) = tracker.description.settings, self._ranking
        own = {
            "seed": settings["seed"] if settings["shuffle"] else None,
            "last": tracker.plan.last,
            "rank": rank,
            "world_size": world_size,
        }
        require_equal(state, own, own)
