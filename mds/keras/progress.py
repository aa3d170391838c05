"""Keeping a feed's place in step with Keras."""

from threading import get_ident
from typing import Any

from mds.dataset.feed import Feed
from mds.keras.calls import Call, call_on, is_read_endlessly, sharding_of
from mds.keras.steps import Steps
from mds.loader.bookmark import Task
from mds.sampling.plans.plan import Place


class Offer:
    """The batches that one kind of caller gets, by index."""

    def __init__(self, feed: Feed, start: Place, call: Call) -> None:
        self._sharding = sharding = sharding_of(feed)
        self._steps = Steps(feed._bookmark, start, sharding.world_size)
        if call.is_fit:
            self.count = feed._bookmark.steps(sharding.world_size)
        else:
            self.count = self._steps.count_in_first_epoch()
        self.length = self.count * (sharding.world_size if sharding.is_by_keras else 1)
        # Given `steps_per_epoch`, Keras would cut one of its epochs short at the dataset's end.
        self.is_endless = bool(call.steps_per_epoch and self.count)
        self.per_epoch = call.steps_per_epoch or self.count
        self._consumed = 0
        self.indices = range(0)
        """Those that this process will be asked for in this epoch. It is empty between epochs."""

    def task(self, index: int) -> Task:
        if self._sharding.is_by_keras:
            return self._steps.task(*divmod(index, self._sharding.world_size))
        return self._steps.task(index, self._sharding.rank)

    def begin_epoch(self) -> None:
        rank, world_size, is_by_keras = self._sharding
        self.indices = own = range(self._consumed, self._consumed + self.per_epoch)
        if is_by_keras:
            self.indices = range(own.start * world_size + rank, own.stop * world_size, world_size)

    def place_after(self, count: int) -> Place:
        """Consume so many more steps."""
        self._consumed += count
        return self._steps.consume(self._consumed)


class FitProgress:
    """`fit` takes the feed's steps as one stream, wherever its own epochs end.

    Keras reads ahead and in any order, so the feed's place moves only when one of them ends.
    `evaluate` and `predict` take a whole epoch, and leave the place alone.
    """

    def __init__(self, feed: Feed) -> None:
        self._feed, self._bookmark = feed, feed._bookmark
        self._call: Call | None = None
        self._thread: int | None = None
        """That of the call under way. TensorFlow's own threads cannot see it."""
        self._offers: dict[bool, tuple[object, Offer]] = {}
        """That for `fit` and that for all others, each with what it was made for."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(FitProgress(self._feed))

    def offer(self, dataset: object) -> Offer:
        """That for whoever is calling."""
        fit = self._offers[True][1] if True in self._offers else None
        if fit and fit.is_endless and is_read_endlessly():
            return fit
        call = self._find_call(dataset)
        if call and call.epoch is not None and not (fit and fit.indices):
            call = self._call = Call()  # Between its epochs, `fit` only prepares to validate.
        return self._offer_for(call)

    def _find_call(self, dataset: object) -> Call | None:
        call = call_on(dataset)
        if call or self._thread in (None, get_ident()):
            self._call, self._thread = call, get_ident() if call else None
        return self._call

    def _offer_for(self, call: Call | None) -> Offer:
        is_fit, start = bool(call and call.is_fit), self._bookmark.next_start
        circumstances = self._circumstances(call)
        if is_fit not in self._offers or self._offers[is_fit][0] != circumstances:
            start = Place(start.epoch) if call and not is_fit else start
            self._offers[is_fit] = circumstances, Offer(self._feed, start, call or Call())
        return self._offers[is_fit][1]

    def _circumstances(self, call: Call | None) -> object:
        kind = call and (call.steps_per_epoch, call.epoch is None)
        return self._bookmark.next_start, self._bookmark.turn, kind

    def begin_epoch(self, dataset: object) -> None:
        offer = self._offer_for(call := self._find_call(dataset))
        if call and call.epoch and self._bookmark.next_start == Place(0):  # As by `initial_epoch`.
            epochs, steps = divmod(call.epoch * offer.per_epoch, max(1, offer.count))
            self._bookmark.move_to(Offer(self._feed, Place(epochs), call).place_after(steps))
            offer = self._offer_for(call)
        offer.begin_epoch()

    def end_epoch(self, dataset: object) -> None:
        """Keras also calls this to reset. Otherwise it ends an epoch of the user's own loop."""
        offer = self._offer_for(call := self._find_call(dataset))
        was_in_epoch, offer.indices = bool(offer.indices), range(0)
        if call is None:
            self._bookmark.move_to(Place(self._bookmark.next_start.epoch + 1))
        elif was_in_epoch and call.epoch is not None:
            self._bookmark.move_to(offer.place_after(offer.per_epoch))
            if offer.is_endless:  # Keras keeps its iterator, so the indices go on.
                self._offers[True] = self._circumstances(call), offer
