"""The names of a table's columns, and which of them a call asks for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TypeAlias

from mds.base.errors import SchemaError, concerning

Path: TypeAlias = tuple[str, ...]
"""The names of the structs around a column, and its own. A column outside a table has none."""


def dotted(path: Path) -> str:
    return ".".join(path)


def naming(path: Path) -> AbstractContextManager[None]:
    """Start the message of any error with the column's name, if it has one."""
    return concerning(f"column {dotted(path)!r}") if path else nullcontext()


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
    seen: dict[str, None] = field(default_factory=dict)
    """The name of every column and struct in the table, whether it is read or not."""

    def __deepcopy__(self, memo: object) -> Choices:
        return self  # Copies of a `ValueType` must all add to the same `seen`.

    def reads(self, path: Path) -> bool:
        """Whether anything at or below `path` is wanted."""
        self.seen[dotted(path)] = None
        if self.fields is None:
            return True
        named = [*self.fields, *self.labels, *self.classes, *self.ragged, *self.metadata]
        return is_among(path, named) or any(name.startswith(f"{dotted(path)}.") for name in named)

    def require_seen(self) -> None:
        for option in ("fields", "labels", "classes", "ragged", "metadata"):
            for name in getattr(self, option) or ():
                if name not in self.seen:
                    raise SchemaError(
                        f"{option}: there is no column {name!r}",
                        f"choose among {list(self.seen)!r:.400}",
                    )
