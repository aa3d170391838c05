"""Telling a caller how far a long job has come."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the work done and the work in all, on the caller's thread."""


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
