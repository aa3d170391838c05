"""Telling a caller how far a long job has come."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Self, TypeAlias, TypeVar

S = TypeVar("S", bound=Sized)

Progress: TypeAlias = Callable[[int, int], object]
"""Called as `progress(done, total)`, on the caller's thread."""

# A throttled meter reports each hundredth, or more often if a hundredth is over `LONGEST_STEP`.
STEPS, LONGEST_STEP = 100, 1 << 20


class _Cancelled(BaseException):
    """Carries what `progress` raised past the handlers that would blame a file for it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


@dataclass
class Meter:
    """Counts work, and reports it to `progress`.

    As a `with` block, it ends at its total if the block succeeds, also after less work. If
    `progress` raises, the block raises that same exception, whatever handlers lie in between.

    Attributes:
        throttled: For work that advances in very small steps, which are then not all reported.
    """

    progress: Progress | None = None
    total: int = 0
    done: int = 0
    throttled: bool = False
    _reported: int = field(default=0, init=False)
    _is_entered: bool = field(default=False, init=False)

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        self._is_entered = False
        if raised is None:
            self.finish()
        elif isinstance(raised, _Cancelled):
            context = raised.error.__context__
            try:
                raise raised.error
            finally:
                raised.error.__context__ = context  # Keep the carrier out of the user's traceback.

    def advance(self, amount: int) -> None:
        if self.progress and amount:
            self.done = min(self.done + amount, self.total)
            if not self.throttled or self._has_made_a_step():
                self.report()

    def _has_made_a_step(self) -> bool:
        step = min(self.total // STEPS, LONGEST_STEP, self.total - self._reported)
        return self.done - self._reported >= max(1, step)

    def report(self) -> None:
        """Call `progress` even if nothing has moved, which gives it a chance to cancel."""
        if self.progress:
            self._reported = self.done
            try:
                self.progress(self.done, self.total)
            except BaseException as error:
                if self._is_entered:
                    raise _Cancelled(error) from None
                raise

    def finish(self) -> None:
        self.advance(self.total - self.done)

    def counting(self, portions: Iterable[S]) -> Iterator[S]:
        """Yield the portions, and advance by the length of each when the next is asked for."""
        for portion in portions:
            yield portion
            self.advance(len(portion))

    def stage(self, share: int, total: int) -> "Meter":
        """A meter for work in other units, whose `total` makes the next `share` of this one."""
        start = self.done

        def scaled(done: int, _: int) -> None:
            self.advance(start + share * done // total - self.done)

        return Meter(scaled if self.progress else None, total) if total else Meter()
