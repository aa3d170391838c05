"""Checking the arguments of public calls against their type annotations."""

import collections.abc
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from numbers import Real
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    IO,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypeVar,
    Union,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np

from mds.base.errors import ArgumentError

F = TypeVar("F", bound=Callable[..., Any])
_ANY_KEYWORD = "**"


class Bounds(NamedTuple):
    """The range of a number, for use in `Annotated`. Both ends are allowed."""

    least: int
    most: int | None = None


OWN_CHECK = object()
"""In `Annotated`: the function checks this argument itself, to give better advice."""

Count: TypeAlias = Annotated[int, Bounds(0)]
Positive: TypeAlias = Annotated[int, Bounds(1)]
Amount: TypeAlias = Annotated[float, Bounds(0)]
Seed: TypeAlias = Annotated[int, Bounds(0, 2**32 - 1)]
Names: TypeAlias = str | Iterable[str]


def checked(function: F) -> F:
    """Make a call refuse each argument that does not fit its annotation, by name.

    The function gets plain values: a `bool` for 0 or 1, an `int` for a NumPy integer, and a list
    for any iterable. What is annotated as `Any` it must check itself.
    """

    @functools.cache  # At the first call, as annotations may name classes that come later.
    def rules() -> dict[str, _Rule]:
        # Not the result's, which may name a class that only type checkers import.
        own = {name: hint for name, hint in function.__annotations__.items() if name != "return"}
        hints = get_type_hints(
            SimpleNamespace(__annotations__=own), function.__globals__, include_extras=True
        )
        return {name: _rule(hint) for name, hint in _parameters(function, hints)}

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        known = rules()
        leading = [_apply(*named, value) for named, value in zip(known.items(), arguments)]  # noqa: B905
        for name in known.keys() & options.keys():
            options[name] = _apply(name, known[name], options[name])
        if (unknown := options.keys() - known.keys()) and _ANY_KEYWORD not in known:
            raise TypeError(
                f"{function.__qualname__}() got an unexpected keyword argument {min(unknown)!r}"
            )
        return function(*leading, *arguments[len(leading) :], **options)

    return call  # type: ignore[return-value]


def check(name: str, value: Any, annotation: Any) -> Any:
    """As `checked`, for one value."""
    return _apply(name, _rule(annotation), value)


def listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _parameters(function: Callable[..., Any], hints: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each parameter's name and annotation, with `**options: Unpack[...]` spelled out."""
    for each in inspect.signature(function).parameters.values():
        hint = hints.get(each.name, Any)
        if get_origin(hint) is Unpack:
            yield from get_type_hints(get_args(hint)[0], include_extras=True).items()
        else:
            yield (_ANY_KEYWORD, Any) if each.kind == each.VAR_KEYWORD else (each.name, hint)


class _MisfitError(Exception):
    def __init__(self, value: object) -> None:
        self.value = value


class _Rule(NamedTuple):
    words: list[str]
    """The things that it allows, for a message."""
    accepts: Callable[[Any], object]
    convert: Callable[[Any], Any] = lambda value: value

    def __call__(self, value: Any) -> Any:
        if not self.accepts(value):
            raise _MisfitError(value)
        return self.convert(value)


def _apply(name: str, rule: _Rule, value: Any) -> Any:
    try:
        return rule(value)
    except _MisfitError as misfit:
        found = _shown(misfit.value, is_secret=name == "storage_options")
        if misfit.value is not value:
            found += f" in the {type(value).__name__}"
        raise ArgumentError(f"{name} must be {_either(rule.words)}, found {found}") from None


def _shown(value: object, is_secret: bool) -> str:
    """Only the type of a container, which may be huge or hold secrets."""
    if isinstance(value, str | Real | np.generic | None) and not is_secret:
        return f"{value!r:.40}"
    return f"a value of type {type(value).__name__}"


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@functools.cache
def _rule(annotation: Any) -> _Rule:
    if isinstance(annotation, TypeVar):
        return _rule(annotation.__bound__)
    origin, inner = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return _any_of(list(map(_rule, inner)))
    if origin is Annotated:
        return _SIMPLE[Any] if inner[1] is OWN_CHECK else _bounded(_rule(inner[0]), inner[1])
    if origin is Literal:
        return _Rule(
            list(map(repr, inner)), lambda v: isinstance(v, str) and v in inner, str.__str__
        )
    if origin is Mapping:
        return _mapping(*map(_rule, inner))
    if origin in (Iterable, collections.abc.Sequence):
        return _list(_rule(inner[0]), is_ordered=origin is not Iterable)
    return _SIMPLE.get(origin) or _Rule(
        [getattr(origin, "_described_as", f"an instance of {origin.__name__}")],
        lambda value: isinstance(value, origin),
    )


def _any_of(rules: list[_Rule]) -> _Rule:
    return _Rule(
        list(dict.fromkeys(word for rule in rules for word in rule.words)),
        lambda value: any(rule.accepts(value) for rule in rules),
        lambda value: next(rule for rule in rules if rule.accepts(value)).convert(value),
    )


def _bounded(rule: _Rule, bounds: Bounds) -> _Rule:
    least, most = bounds
    limits = f"of at least {least}" if most is None else f"from {least} to {most}"
    return _Rule(
        [f"{rule.words[0]} {limits}"],
        lambda value: rule.accepts(value) and value >= least and (most is None or value <= most),
        rule.convert,
    )


def _list(item: _Rule, is_ordered: bool) -> _Rule:
    refused = (str, bytes, Set, Mapping) if is_ordered else (str, bytes)
    return _Rule(
        [f"a list in which each item is {_either(item.words)}"],
        lambda value: _is_iterable(value) and not isinstance(value, refused),
        lambda value: [item(each) for each in value],
    )


def _mapping(key: _Rule, item: _Rule) -> _Rule:
    return _Rule(
        ["a dict" if item is _SIMPLE[Any] else f"a dict with {item.words[0]} for each key"],
        lambda value: isinstance(value, Mapping),
        lambda value: {key(name): item(each) for name, each in value.items()},
    )


def _is_iterable(value: object) -> bool:
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return (is_sequence or isinstance(value, Iterable)) and getattr(value, "ndim", 1) > 0


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)


def _is_number(value: object) -> bool:
    value = value[()] if isinstance(value, np.ndarray) else value
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_flag(value: object) -> bool:
    return isinstance(value, int | np.integer | np.bool_) and value in (0, 1)


_SIMPLE: dict[Any, _Rule] = {
    Any: _Rule(["anything"], lambda value: True),
    NoneType: _Rule(["None"], lambda value: value is None),
    bool: _Rule(["False", "True"], _is_flag, bool),
    int: _Rule(["an integer"], _is_integer, int),
    float: _Rule(["a number"], _is_number),
    str: _Rule(["text"], lambda value: isinstance(value, str)),
    os.PathLike: _Rule(["a path"], lambda value: isinstance(value, os.PathLike | bytes)),
    IO: _Rule(["a binary file"], lambda value: hasattr(value, "read") or hasattr(value, "write")),
    # False, as in `progress=verbose and callback`.
    collections.abc.Callable: _Rule(["a function"], lambda f: callable(f) or f is False),
}
