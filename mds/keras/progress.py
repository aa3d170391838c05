"""Keeping a feed's place in step with Keras."""

from threading import get_ident
from typing import Any

from mds.dataset.feeding.feed import Feed
from mds.keras.calls import Call, Sharding, call_on, sharding_of
from mds.keras.steps import Steps
from mds.sampling.feeding.bookmark import Task
from mds.sampling.feeding.plan import Place


class FitProgress:
    """`fit` takes the feed's steps as one stream, wherever its own epochs end.

    Keras reads ahead and in any order, so the feed's place moves only when one of them ends.
    `evaluate` and `predict` take the rest of the feed's epoch, and leave its place alone.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed, self._bookmark = feed, feed._bookmark
        self._call: Call | None = None
        self._thread: int | None = None
        """That of the call under way. TensorFlow's own threads cannot see it."""
        self._plan: tuple[object, Steps, Sharding, int] | None = None
        """What it holds for, the steps, how they are dealt out, and how many are offered."""
        self._consumed = 0
        """The steps that earlier epochs of an endless `fit` have taken."""
        self.indices_in_epoch = range(0)
        """Those that this process will be asked for. It is empty outside an epoch."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(FitProgress(self._feed))

    def refresh(self, dataset: object) -> None:
        """Look at who is calling, and plan anew if that or the feed's place has changed."""
        call = call_on(dataset)
        if call is None and self._thread not in (None, get_ident()):
            return
        self._call, self._thread = call, get_ident() if call else None
        if self._plan is None or self._plan[0] != self._circumstances():
            self._replan()

    def _circumstances(self) -> object:
        bookmark, call = self._bookmark, self._call or Call()
        return (
            bookmark.next_start,
            bookmark.turn,
            call.is_fit,
            call.steps_per_epoch,
            call.epoch is None,
        )

    def _replan(self) -> None:
        sharding = sharding_of(self._feed)
        steps = Steps(self._bookmark, self._bookmark.next_start, sharding.world_size)
        if self._call and self._call.is_fit:
            count = self._bookmark.steps(sharding.world_size)
        else:
            count = steps.count_in_first_epoch()
        self._plan, self._consumed = (self._circumstances(), steps, sharding, count), 0

    @property
    def _planned(self) -> tuple[Steps, Sharding, int]:
        assert self._plan
        return self._plan[1:]

    @property
    def is_endless(self) -> bool:
        """Given `steps_per_epoch`, Keras would cut one of its epochs short at the dataset's end."""
        return bool(self._call and self._call.steps_per_epoch and self._planned[2])

    @property
    def length(self) -> int:
        _, sharding, count = self._planned
        return count * (sharding.world_size if sharding.is_by_keras else 1)

    def task(self, index: int) -> Task:
        steps, sharding, _ = self._planned
        if sharding.is_by_keras:
            return steps.task(*divmod(index, sharding.world_size))
        return steps.task(index, sharding.rank)

    @property
    def _steps_per_epoch(self) -> int:
        return (self._call and self._call.steps_per_epoch) or self._planned[2]

    def begin_epoch(self) -> None:
        if self._call and self._call.epoch and self._bookmark.next_start == Place(0):
            self._skip(self._call.epoch * self._steps_per_epoch)  # As by `initial_epoch`.
        rank, world_size, is_by_keras = self._planned[1]
        first, stop = self._consumed, self._consumed + self._steps_per_epoch
        self.indices_in_epoch = (
            range(first * world_size + rank, stop * world_size, world_size)
            if is_by_keras
            else range(first, stop)
        )

    def _skip(self, count: int) -> None:
        _, sharding, per_epoch = self._planned
        epochs, rest = divmod(count, max(1, per_epoch))
        self._bookmark.move_to(
            Steps(self._bookmark, Place(epochs), sharding.world_size).consume(rest)
        )
        self._replan()

    def end_epoch(self) -> None:
        """Keras also calls this to reset. Otherwise it ends an epoch of the user's own loop."""
        was_in_epoch, self.indices_in_epoch = bool(self.indices_in_epoch), range(0)
        if self._call is None:
            self._bookmark.move_to(Place(self._bookmark.next_start.epoch + 1))
        elif was_in_epoch and self._call.epoch is not None:
            self._consumed += self._steps_per_epoch
            self._bookmark.move_to(self._planned[0].consume(self._consumed))
            if self.is_endless:  # Keras keeps its iterator, so the numbers go on.
                self._plan = (self._circumstances(), *self._planned)
