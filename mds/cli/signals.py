"""Stopping by an exception, so that whatever was being written is cleared away."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_STOPPING = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Interrupt(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        self.number = number


def exit_code(number: int) -> int:
    """What a shell reports for a process that this signal ended."""
    return 128 + number


def as_interrupts() -> AbstractContextManager[None]:
    def interrupt(number: int, _frame: object) -> None:
        # A second Ctrl-C must not cut short the clearing up after the first.
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise Interrupt(number)

    return _handled_by(interrupt)


def ignored() -> AbstractContextManager[None]:
    """For the last step of a job, when finishing is safer than stopping."""
    return _handled_by(lambda *_: None)


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    # A signal that the caller ignores, as nohup does, stays ignored.
    numbers = [number for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)
