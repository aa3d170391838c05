"""The attr that says of plain rows that they are windows. spec/splits.md has its form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from mds.core import messagepack
from mds.core.schema import Schema

WINDOWS = "mds.windows"


class WindowMark(NamedTuple):
    series: list[str | None]
    """The fields that are equal in all windows of one series. `None` stands for the metadata."""
    cut: list[int] | None
    """The span and stride of each cut that made them, or `None` if they may share steps."""

    @classmethod
    def of(cls, attr: Any) -> WindowMark:
        """One that is malformed promises nothing."""
        entries = attr if isinstance(attr, dict) else {}
        series, cut = entries.get("series"), entries.get("cut")
        return cls(
            series if isinstance(series, list) else [], cut if isinstance(cut, list) else None
        )

    def merged_with(self, other: WindowMark) -> WindowMark:
        """Windows that were cut in two ways may be of one series, and so share its steps."""
        series = [each for each in self.series if each in other.series]
        return WindowMark(series, self.cut if self.cut == other.cut else None)

    def put_on(self, schema: Schema) -> Schema:
        attrs = schema.attrs | {WINDOWS: self._asdict()}
        return replace(schema, encoded_attrs=messagepack.encode_attrs(attrs))


def mark_of(schema: Schema) -> WindowMark | None:
    return WindowMark.of(schema.attrs[WINDOWS]) if WINDOWS in schema.attrs else None


def may_share_steps(schema: Schema) -> bool:
    return (mark := mark_of(schema)) is not None and mark.cut is None


def single_columns(schema: Schema) -> list[str | None]:
    """The fields with one value for each row, then `None` if there is metadata."""
    names = [field.name for field in schema.fields if field.is_single]
    return [*names, None] if schema.has_metadata else [*names]


def series_columns(schema: Schema) -> list[str | None]:
    """The mark's series columns that the set still has, with one value for each row."""
    mark = mark_of(schema)
    return [each for each in single_columns(schema) if each in mark.series] if mark else []


def with_series(schema: Schema, columns: Iterable[str | None]) -> Schema:
    """The schema with these series columns in its mark, if it has a mark."""
    mark = mark_of(schema)
    return mark._replace(series=list(columns)).put_on(schema) if mark else schema
