"""The names of a table's columns, and which of them a call asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeAlias

from mds.base.errors import SchemaError, concerning, remedy_of
from mds.core.dtypes import DType

Path: TypeAlias = tuple[str, ...]
"""The names of the structs around a column, and its own. A column outside a table has none."""

_OPTIONS = ("fields", "labels", "classes", "ragged", "metadata", "types")


def dotted(path: Path) -> str:
    return ".".join(path)


class UnfitError(SchemaError):
    """No field can hold a column."""

    path: Path = ()

    def remedy_for_tables(self) -> str:
        """The way out for `from_table` and `read_table`, whose arguments can take the column."""
        return f"{self._as_a_field()}; or to keep it as it is, metadata={self.path[0]!r}"

    def _as_a_field(self) -> str | None:
        return remedy_of(self)


class NeedsTextError(UnfitError):
    """No dtype but text holds all of a column's values."""

    def _as_a_field(self) -> str:
        return f"to read it as text, pass types={{{dotted(self.path)!r}: 'text'}}"


class NullListsError(UnfitError):
    """A mask of steps would make a null list look like an empty one."""

    @classmethod
    def found(cls) -> NullListsError:
        problem = "it has null lists beside nulls within lists, and no mask marks both"
        return cls(problem, "fill one kind of null")

    def _as_a_field(self) -> str:
        return f"to read a null list as an empty one, pass ragged={self.path[0]!r}"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Start the message of any error with the column's name, if it has one."""
    try:
        with concerning(f"column {dotted(path)!r}") if path else nullcontext():
            yield
    except UnfitError as error:
        error.path = error.path or path
        raise


def _names_of(path: Path) -> list[str]:
    """Each name by which a user may choose this column."""
    return list(accumulate(path, lambda outer, name: f"{outer}.{name}"))


def is_among(path: Path, names: Collection[str]) -> bool:
    return any(name in names for name in _names_of(path))


def require_distinct(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise SchemaError(f"two columns have the name {name!r}", "rename one")


@dataclass(frozen=True)
class Choices:
    """The columns that the arguments of a call name."""

    labels: Collection[str] = ()
    classes: Collection[str] = ()
    ragged: Collection[str] = ()
    metadata: Collection[str] = ()
    fields: Collection[str] | None = None
    types: Mapping[str, DType] = field(default_factory=dict)
    seen: dict[str, None] = field(default_factory=dict)
    """The name of every column and struct in the table, whether it is read or not."""

    def __deepcopy__(self, memo: object) -> Choices:
        return self  # Copies of a `ValueType` must all add to the same `seen`.

    def reads(self, path: Path) -> bool:
        """Whether anything at or below `path` is wanted."""
        self.seen[dotted(path)] = None
        if self.fields is None:
            return True
        named = [name for option in _OPTIONS for name in getattr(self, option)]
        return is_among(path, named) or any(name.startswith(f"{dotted(path)}.") for name in named)

    def dtype_of(self, path: Path) -> DType | None:
        """What `types` asks for this column, or for the nearest struct around it."""
        return next((self.types[n] for n in reversed(_names_of(path)) if n in self.types), None)

    def require_seen(self) -> None:
        for option in _OPTIONS:
            for name in getattr(self, option) or ():
                if name not in self.seen:
                    raise SchemaError(
                        f"{option}: there is no column {name!r}",
                        f"choose among {list(self.seen)!r:.400}",
                    )
