"""Telling a caller how far a long job has come."""

from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Self, TypeAlias, TypeVar

S = TypeVar("S", bound=Sized)

Progress: TypeAlias = Callable[[int, int], object]
"""Called as `progress(done, total)`, on the caller's thread."""


@dataclass
class Meter:
    """As a `with` block, it ends at its total if the block succeeds, also after less work."""

    progress: Progress | None = None
    total: int = 0
    done: int = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if raised is None:
            self.finish()

    def advance(self, amount: int) -> None:
        if self.progress and amount:
            self.done = min(self.done + amount, self.total)
            self.progress(self.done, self.total)

    def finish(self) -> None:
        self.advance(self.total - self.done)

    def counting(self, portions: Iterable[S]) -> Iterator[S]:
        """Each counts by its length, once the caller has come back for the next."""
        for portion in portions:
            yield portion
            self.advance(len(portion))

    def stage(self, share: int, total: int) -> "Meter":
        """A meter for work in other units, whose `total` makes the next `share` of this one."""
        start = self.done

        def scaled(done: int, _: int) -> None:
            self.advance(start + share * done // total - self.done)

        return Meter(scaled if self.progress else None, total) if total else Meter()
