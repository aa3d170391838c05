"""A lock between threads that Ctrl-C cannot leave held."""

from collections.abc import Callable
from contextlib import suppress
from threading import RLock, get_ident
from typing import TypeVar

R = TypeVar("R")


class Lock:
    """It calls a function, because an interrupt at the end of a `with` block skips `__exit__`."""

    def __init__(self) -> None:
        self._lock = RLock()
        self._holder: int | None = None

    @property
    def is_mine(self) -> bool:
        """Whether this thread is inside `call`, as it may be when a signal handler is called."""
        return self._holder == get_ident()

    def call(self, function: Callable[[], R]) -> R:
        try:
            self._lock.acquire()
            self._holder = get_ident()
            result = function()
            self._holder = None
            self._lock.release()
            return result
        except BaseException:
            if self.is_mine:
                self._holder = None
            with suppress(RuntimeError):  # It was not yet taken, or is released already.
                self._lock.release()
            raise

    def renew(self) -> None:
        """Free the lock in a forked child, where the thread that held it does not exist."""
        self._lock, self._holder = RLock(), None
