"""Moving a feed's position as Keras's `fit` goes through its epochs."""

from threading import get_ident
from typing import Any

from mds.base.errors import MisuseError
from mds.keras.calls import Call, call_on, is_read_endlessly, sharding_of
from mds.keras.rounds import NumberedRounds
from mds.loader.engine import Engine
from mds.loader.reading import BatchTask
from mds.sampling.plans.plan import Position


class BatchIndex:
    """Which batch each index means, in one call of `fit`, `evaluate` or `predict`."""

    def __init__(self, engine: Engine, start: Position, call: Call) -> None:
        self._sharding = _, world_size, is_by_keras = sharding_of(engine)
        tracker = engine.tracker
        if tracker.rounds_of_rank((world_size - 1, world_size)) < tracker.rounds(world_size):
            raise MisuseError(
                'last="keep" gives some ranks one batch fewer, for which Keras would wait',
                'use last="fill", and evaluate by weighted_metrics',
            )
        self._rounds = NumberedRounds(engine, start, world_size)
        self.count = (
            tracker.rounds(world_size) if call.is_fit else tracker.rounds_left(world_size, start)
        )
        self.length = self.count * (world_size if is_by_keras else 1)
        # Given `steps_per_epoch`, Keras would cut one of its epochs short at the dataset's end.
        self.is_endless = bool(call.steps_per_epoch and self.count)
        self.per_epoch = call.steps_per_epoch or self.count
        """The rounds in one of Keras's epochs."""
        self._consumed = 0
        self.indices = range(0)
        """Those that this process will be asked for in this epoch. It is empty between epochs."""

    def task(self, index: int) -> BatchTask:
        if self._sharding.is_by_keras:
            return self._rounds.task(*divmod(index, self._sharding.world_size))
        return self._rounds.task(index, self._sharding.rank)

    def begin_epoch(self) -> None:
        rank, world_size, is_by_keras = self._sharding
        self.indices = own = range(self._consumed, self._consumed + self.per_epoch)
        if is_by_keras:
            self.indices = range(own.start * world_size + rank, own.stop * world_size, world_size)

    def consume(self, count: int) -> Position:
        """The position after so many more rounds."""
        self._consumed += count
        return self._rounds.consume(self._consumed)


class FitTracker:
    """`fit` takes the feed's rounds as one stream, wherever its own epochs end.

    Keras reads ahead and in any order, so the feed's position moves only when one of those epochs
    ends. `evaluate` and `predict` take a whole epoch of the feed, and leave its position alone.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine, self._tracker = engine, engine.tracker
        self._call: Call | None = None
        self._thread: int | None = None
        """The thread of the call under way. TensorFlow's own threads cannot see that call."""
        self._cache: dict[bool, tuple[object, BatchIndex]] = {}
        """By whether the call is `fit`: the latest index, after the key that it is valid for."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(FitTracker(self.engine))

    def batch_index(self, dataset: object) -> BatchIndex:
        """The index for whichever call is asking."""
        fit = self._cache[True][1] if True in self._cache else None
        if fit and fit.is_endless and is_read_endlessly():
            return fit
        call = self._find_call(dataset)
        if call and call.epoch is not None and not (fit and fit.indices):
            call = self._call = Call()  # Between its epochs, `fit` only prepares to validate.
        return self._index_for(call)

    def _find_call(self, dataset: object) -> Call | None:
        call = call_on(dataset)
        if call or self._thread in (None, get_ident()):
            self._call, self._thread = call, get_ident() if call else None
        return self._call

    def _index_for(self, call: Call | None) -> BatchIndex:
        is_fit, start, key = bool(call and call.is_fit), self._tracker.next_start, self._key(call)
        if is_fit not in self._cache or self._cache[is_fit][0] != key:
            start = Position(start.epoch) if call and not is_fit else start
            self._cache[is_fit] = key, BatchIndex(self.engine, start, call or Call())
        return self._cache[is_fit][1]

    def _key(self, call: Call | None) -> object:
        """When this changes, a cached index is out of date."""
        kind = call and (call.steps_per_epoch, call.epoch is None)
        return self._tracker.next_start, self._tracker.generation, kind

    def begin_epoch(self, dataset: object) -> None:
        index = self._index_for(call := self._find_call(dataset))
        if call and call.epoch and self._tracker.next_start == Position(0):
            # A new feed skips the rounds before `initial_epoch`.
            epochs, rounds = divmod(call.epoch * index.per_epoch, max(1, index.count))
            self._tracker.move_to(BatchIndex(self.engine, Position(epochs), call).consume(rounds))
            index = self._index_for(call)
        index.begin_epoch()

    def end_epoch(self, dataset: object) -> None:
        """Keras also calls this just to reset. Outside Keras, it ends an epoch of a user's loop."""
        index = self._index_for(call := self._find_call(dataset))
        was_in_epoch, index.indices = bool(index.indices), range(0)
        if call is None:
            self._tracker.move_to(Position(self._tracker.next_start.epoch + 1))
        elif was_in_epoch and call.epoch is not None:
            self._tracker.move_to(index.consume(index.per_epoch))
            if index.is_endless:  # Keras keeps its iterator, so the indices go on.
                self._cache[True] = self._key(call), index
