"""Telling a caller how far a long job has come."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

S = TypeVar("S", bound=Sized)

Progress: TypeAlias = Callable[[int, int], object]
"""Called as `progress(done, total)`, on the caller's thread."""


@dataclass
class Meter:
    progress: Progress | None = None
    total: int = 0
    done: int = 0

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


@contextmanager
def metered(progress: Progress | None, total: int) -> Iterator[Meter]:
    """A meter that ends at its total if the block succeeds, also when that needed less work."""
    yield (meter := Meter(progress, total))
    meter.finish()
