"""Attributes that are computed."""

from collections.abc import Callable
from typing import Any, Generic, Never, TypeVar

T = TypeVar("T")


class cached(Generic[T]):
    """`functools.cached_property` without Python 3.11's lock, which a fork can leave held."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class computed(cached[T]):
    """A read-only `property`. IPython completes the keys of its value, but not of a real one's."""

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        return self if instance is None else self._compute(instance)  # type: ignore[return-value]

    def __set__(self, instance: Any, value: Never) -> None:
        raise AttributeError(f"{self._compute.__name__} is read-only; use replace")
