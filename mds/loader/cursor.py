"""A place among a schedule's batches that can be saved, and the iterator that advances it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from mds.base.arguments import Count, Seed, check
from mds.base.errors import SchemaError, concerning
from mds.compat.schedule import Schedule
from mds.sampling.row_records import RowCheck, RowRecord, other_rows

T = TypeVar("T")

_END = object()


class Cursor:
    """Counts the batches that were consumed, however far ahead anything has read.

    Args:
        epochs: The epochs in all, or `None` for no end.
        drawn: Whether the schedule's seed was drawn, so that a state may bring its own.
        facts: What else a state must agree on.
    """

    def __init__(
        self,
        schedule: Schedule,
        epochs: int | None,
        drawn: bool,
        facts: Mapping[str, Any],
        rows: RowCheck,
    ) -> None:
        if epochs is None and not schedule.per_epoch:
            raise SchemaError(
                f"with epochs=None there must be a batch to repeat, but there is none "
                f"for {schedule}"
            )
        self.schedule, self.position = schedule, 0
        self.stop = None if epochs is None else epochs * schedule.per_epoch
        self._drawn, self._rows, self._records_rows = drawn, rows, True
        self._settings = {**schedule.settings(), **facts, "epochs": epochs}

    def _place(self) -> dict[str, Any]:
        return {**self._settings, "seed": self.schedule.seed, "position": self.position}

    def state(self) -> dict[str, Any]:
        if not self._records_rows:
            return self._place()
        return self._place() | {
            "rows": msgspec.json.decode(msgspec.json.encode(self._rows.record()))
        }

    def restore(self, state: Mapping[str, Any], strict: bool) -> None:
        """Go to a state's position. A refusal changes nothing."""
        ours = self._place()
        with concerning("cannot resume"):
            if not isinstance(state, Mapping) or not ours.keys() <= state.keys():
                raise _malformed(f"found {state!r:.80}")
            free = ("position", "seed") if self._drawn else ("position",)
            if differences := [
                f"{name} is {state[name]!r:.40} in the state, but {value!r} here"
                for name, value in ours.items()
                if name not in free and state[name] != value
            ]:
                raise SchemaError("; ".join(differences), "use the same set and settings")
            position = check("its position", state["position"], Count)
            if self.stop is not None and position > self.stop:
                raise SchemaError(f"its position is {position}, past all {self.stop} batches")
            if strict and "rows" in state and not self._rows.starts_with(_parsed(state["rows"])):
                raise other_rows()
            if self._drawn:
                self.schedule = replace(self.schedule, seed=check("its seed", state["seed"], Seed))
        # A state from before 2.0 has no record, and nothing shows that these were its rows.
        self.position, self._records_rows = position, "rows" in state


def _parsed(rows: Any) -> RowRecord:
    try:
        return msgspec.convert(rows, RowRecord)
    except msgspec.ValidationError as error:
        raise _malformed(f"but its rows are not: {error}") from None


def _malformed(detail: str) -> SchemaError:
    return SchemaError(f"state must be what state_dict() returned, {detail}")


class Batches(Iterator[T]):
    """An iterator over batches that knows its epoch, and resumes exactly.

    A batch that raises an error or is interrupted is not counted, so the next call reads it again.

    Args:
        read: Gives the batches from the cursor's position on. It is called again if they end early.
    """

    def __init__(self, cursor: Cursor, read: Callable[[Cursor], Iterator[T]]) -> None:
        self._cursor, self._read = cursor, read
        self._stream: Iterator[T] = iter(())

    def __next__(self) -> T:
        cursor, position = self._cursor, self._cursor.position
        try:
            while (batch := next(self._stream, _END)) is _END:
                if position == cursor.stop:
                    raise StopIteration
                self._stream = self._read(cursor)
            cursor.position = position + 1
            return batch  # type: ignore[return-value]
        except BaseException:
            cursor.position, self._stream = position, iter(())
            raise

    def __len__(self) -> int:
        """This rank's batches over all epochs, however many have been consumed."""
        if self._cursor.stop is None:
            raise TypeError("with epochs=None the batches never end, so they have no len()")
        return self._cursor.stop

    @property
    def epochs_completed(self) -> int:
        """It rises with each epoch's last batch."""
        return self._cursor.position // max(1, self._cursor.schedule.per_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was consumed, as plain JSON."""
        return self._cursor.state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Go on from a state of the same set and settings, without reading what is skipped.

        `strict=False` accepts other rows.
        """
        self._stream = iter(())
        self._cursor.restore(state, check("strict", strict, bool))
