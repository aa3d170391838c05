"""A place among a schedule's batches that can be saved, and the iterator that advances it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from mds.core.arguments import Count, Seed, check
from mds.core.errors import MisuseError, SchemaError, concerning, warn
from mds.sampling.schedule import Schedule

T = TypeVar("T")

_END = object()


class Cursor:
    """Counts the batches that were consumed, however far ahead anything has read.

    Args:
        epochs: The epochs in one pass, or `None` for no end.
        drawn: Whether the schedule's seed was drawn, so that a state may bring its own.
        facts: What else a state must agree on.
    """

    def __init__(
        self, schedule: Schedule, epochs: int | None, drawn: bool, facts: Mapping[str, Any]
    ) -> None:
        if epochs is None and not schedule.per_epoch:
            raise SchemaError(
                f"with epochs=None there must be a batch to repeat, but there is none "
                f"for {schedule}"
            )
        self.schedule, self.position = schedule, 0
        self.per_pass = None if epochs is None else epochs * schedule.per_epoch
        self._drawn = drawn
        self.turn = 0
        """Counts the iterators that have taken the cursor over. Only the last may advance it."""
        self._settings = {**schedule.settings(), **facts, "epochs": epochs}

    def __len__(self) -> int:
        if self.per_pass is None:
            raise TypeError("with epochs=None the batches never end, so they have no len()")
        return self.per_pass

    @property
    def end_of_pass(self) -> int | None:
        """The position at which the pass that is under way, or about to begin, will end."""
        return self.per_pass and (self.position // self.per_pass + 1) * self.per_pass

    def begin_turn(self) -> None:
        self.turn += 1

    def state(self) -> dict[str, Any]:
        return {**self._settings, "seed": self.schedule.seed, "position": self.position}

    def restore(self, state: Mapping[str, Any], most: int | None = None) -> None:
        """Go to a state's position, which may not be past `most`. A refusal changes nothing."""
        ours = self.state()
        with concerning("cannot resume"):
            if not isinstance(state, Mapping) or not ours.keys() <= state.keys():
                raise SchemaError(f"state must be what state_dict() returned, found {state!r:.80}")
            free = ("position", "seed") if self._drawn else ("position",)
            if differences := [
                f"{name} is {state[name]!r:.40} in the state, but {value!r} here"
                for name, value in ours.items()
                if name not in free and state[name] != value
            ]:
                raise SchemaError("; ".join(differences), "use the same set and settings")
            position = check("its position", state["position"], Count)
            if most is not None and position > most:
                raise SchemaError(f"its position is {position}, past all {most} batches")
            if self._drawn:
                self.schedule = replace(self.schedule, seed=check("its seed", state["seed"], Seed))
        self.position = position


class Resumable:
    """What users see of a cursor."""

    _cursor: Cursor

    @property
    def epochs_completed(self) -> int:
        """It rises with each epoch's last batch."""
        return self._cursor.position // max(1, self._cursor.schedule.per_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was consumed, as plain JSON."""
        return self._cursor.state()


def cursor_of(batches: Resumable) -> Cursor:
    return batches._cursor


class Pass(Iterator[T]):
    """The batches from a cursor's position to `stop`. It is the only thing that advances a cursor.

    A batch that raises an error or is interrupted is not counted, so the next call reads it again.

    Args:
        read: Gives the batches from the cursor's position on. It is called again if they end early.
        stream: What `read` gave, if it was called already.
    """

    def __init__(
        self,
        cursor: Cursor,
        stop: int | None,
        read: Callable[[], Iterator[T]],
        stream: Iterator[T] | None = None,
    ) -> None:
        self._cursor, self._stop, self._read = cursor, stop, read
        self._stream = iter(()) if stream is None else stream
        self._turn, self._has_ended = cursor.turn, False

    def __next__(self) -> T:
        cursor, position = self._cursor, self._cursor.position
        if cursor.turn != self._turn:
            raise MisuseError(
                "the loader was iterated again or given a state since this iterator began",
                "use one iterator at a time, and begin it after load_state_dict",
            )
        try:
            while (batch := next(self._stream, _END)) is _END:
                if position == self._stop:
                    self._has_ended = True
                    raise StopIteration
                self._stream = self._read()
            cursor.position = position + 1
            return batch  # type: ignore[return-value]
        except BaseException:
            cursor.position, self._stream = position, iter(())
            raise


class Batches(Resumable, Pass[T]):
    """An iterator over batches that knows its epoch, and resumes exactly."""

    def __init__(self, cursor: Cursor, read: Callable[[Cursor], Iterator[T]]) -> None:
        super().__init__(cursor, cursor.per_pass, partial(read, cursor))

    def __iter__(self) -> Iterator[T]:
        if self._has_ended and len(self):
            warn("these batches are used up; pass epochs=, or call batches() again for each epoch")
        return self

    def __len__(self) -> int:
        """This rank's batches over all epochs, however many have been consumed."""
        return len(self._cursor)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state of the same set and settings, without reading what is skipped."""
        self._stream, self._has_ended = iter(()), False
        self._cursor.restore(state, self._cursor.per_pass)
