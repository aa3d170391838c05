"""Sending values to worker processes, and their errors back, where plain `pickle` cannot."""

import os
import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from mds.base.cached import cached
from mds.base.errors import SchemaError

# In a worker: the values that its latest job shipped, by token.
_received: dict[str, "Shipped"] = {}
_MOST_RECEIVED = 2  # A job ships at most its function and its set.
_SMALL_BYTES = 1 << 20


class Shipped:
    """A value, such as a lambda that holds a tokenizer, which each worker unpickles only once."""

    def __init__(self, value: Any, what: str) -> None:
        vars(self)["value"] = value
        self._what, self._token = what, os.urandom(16).hex()
        self._is_installed = False

    @cached
    def value(self) -> Any:
        return pickle.loads(self.pickled)

    @cached
    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(self.value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SchemaError(
                f"{self._what} cannot be sent to another process ({error})",
                "open files and connections inside fn, or use neither workers nor an executor",
            ) from error

    def is_small(self) -> bool:
        """Whether the value is cheap enough to send with every task."""
        with suppress(SchemaError):
            return len(self.pickled) < _SMALL_BYTES
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._token, None if self._is_installed else self.pickled)


def installer_of(values: Sequence[Shipped]) -> Callable[[], None]:
    """A call for each new worker to start with. From now on, a task only names these values."""
    pickles = {each._token: each.pickled for each in values}
    for each in values:
        each._is_installed = True
    return partial(_install, pickles)


def _install(pickles: dict[str, bytes]) -> None:
    for token, pickled in pickles.items():
        _receive(token, pickled)


def _receive(token: str, pickled: bytes | None) -> Shipped:
    if (shipped := _received.get(token)) is None:
        shipped = _received[token] = object.__new__(Shipped)
        vars(shipped)["pickled"] = pickled
        for old in list(_received)[:-_MOST_RECEIVED]:
            _received.pop(old, None)
    return shipped


def picklable_call(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """The function itself, or if `pickle` cannot name it, as a lambda, one that is sent whole."""
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return partial(_call_shipped, Shipped(function, what))
    return function


def _call_shipped(function: Shipped, *arguments: Any) -> Any:
    return function.value(*arguments)


class Failure:
    """Carries a worker's error and its traceback to the caller, even if the error won't pickle."""

    def __init__(self, error: Exception | bytes | None, trace: str = "") -> None:
        self._error, self._trace = error, trace

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        assert isinstance(self._error, Exception)
        trace, pickled = "".join(traceback.format_exception(self._error)), None
        with suppress(Exception):
            pickled = cloudpickle.dumps(self._error)
        return Failure, (pickled, trace)

    def raise_here(self) -> NoReturn:
        if isinstance(self._error, Exception):
            raise self._error
        error: Exception = RuntimeError(self._trace)
        with suppress(Exception):  # An error whose class needs two arguments does not unpickle.
            error = pickle.loads(self._error or b"")
        raise error from _WorkerTracebackError(f"\n{self._trace}")


class _WorkerTracebackError(Exception):
    pass
