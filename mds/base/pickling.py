"""Pickles that name no module of this package, so that modules can move.

A pickle holds a class's name and its constructor's arguments, and calls `mds._restore` with them.
Users keep pickles of sets in memory, so those classes must keep their names and parameters.
"""

import inspect
import pickle
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, SupportsIndex, TypeVar

import xxhash

C = TypeVar("C", bound=type)

_CLASSES: dict[str, type] = {}
_BUILDERS: dict[str, Callable[..., Any]] = {}
# Classes and parameters that stored pickles know by another name.
_RENAMED = {"Session": "ReadContext", "session": "context", "DiskCache": "Cache"}


def picklable(cls: C, build: Callable[..., Any] | None = None) -> C:
    """Pickle a class as a call of `build`, by default its constructor.

    Each parameter must be an attribute of the same name, with or without a leading underscore.
    """
    _CLASSES[cls.__name__], _BUILDERS[cls.__name__] = cls, build or cls
    # A class that inherits a way to pickle keeps it.
    if not any("__reduce_ex__" in vars(base) for base in cls.__mro__[:-1]):
        cls.__reduce_ex__ = reduced  # type: ignore[method-assign, assignment]
    return cls


def reduced(instance: object, protocol: SupportsIndex, without: str | None = None) -> Any:
    """The call that makes the instance again, perhaps without one of its arguments."""
    name = type(instance).__name__
    if _CLASSES.get(name) is not type(instance):  # A user's subclass may hold more.
        return object.__reduce_ex__(instance, protocol)
    parameters = (each for each in _parameters(name) if each != without)
    return _restore, (name, {each: _attribute(instance, each) for each in parameters})


def digest(value: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    """That of the value's pickle. It is the same in every process, on any Python."""
    hasher = xxhash.xxh3_128()
    own = pickler(SimpleNamespace(write=hasher.update), protocol=4)
    own.fast = True  # Or the result would depend on which equal objects are the same one.
    own.dump(value)
    return hasher.digest()


@cache
def _parameters(name: str) -> list[str]:
    return list(inspect.signature(_BUILDERS[name]).parameters)


def _attribute(instance: object, name: str) -> Any:
    return getattr(instance, f"_{name}" if hasattr(instance, f"_{name}") else name)


def _restore(name: str, arguments: dict[str, Any]) -> Any:
    name = _RENAMED.get(name, name)
    arguments = {_RENAMED.get(key, key): value for key, value in arguments.items()}
    return _BUILDERS[name](**arguments)


_restore.__module__ = "mds"
