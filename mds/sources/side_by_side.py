"""Columns of several sources of one length, under new names."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from mds.core.dtypes import Array, Ints
from mds.core.ragged import Ragged
from mds.core.rows import Rows, Steps
from mds.core.schema import FieldSchema, Key, Schema
from mds.sources.base import Access, Source, Table, to_copy
from mds.sources.checkouts import Checkouts, all_of
from mds.sources.memory import Memory, holding
from mds.sources.selection import excerpt

Origins: TypeAlias = Mapping[Key, tuple[Source, Key]]


class SideBySide(Source):
    """For each column of `schema`, `origins` names a source and its column of the same type.

    `checkouts` are by default those of all these sources.
    """

    def __init__(
        self, schema: Schema, length: int, origins: Origins, checkouts: Checkouts | None = None
    ) -> None:
        self.schema, self.length = schema, length
        if checkouts is None:
            checkouts = all_of(origins[key][0].checkouts for key in schema.columns)
        self.checkouts = checkouts
        self._origins = {key: origins[key][0].origin(origins[key][1]) for key in schema.columns}
        self.access = max((child.access for child in self.children()), default=Access.MEMORY)

    def children(self) -> Sequence[Source]:
        return list(dict.fromkeys(source for source, _ in self._origins.values()))

    @property
    def origins(self) -> Origins:
        return self._origins

    def origin(self, key: Key) -> tuple[Source, Key]:
        return self._origins[key]

    def _rows_for(self, source: Source, rows: Rows) -> Rows:
        """Make a child in memory copy its rows, unless this whole source is in memory."""
        return rows if self.access == Access.MEMORY else to_copy(source, rows)

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        table: Table = {}
        while missing := [key for key in keys if key not in table]:
            source = self._origins[missing[0]][0]
            # A column that has two names here is read twice, so that they share no array.
            names = {self._origins[k][1]: k for k in missing if self._origins[k][0] is source}
            taken = source.take(self._rows_for(source, rows), names)
            table |= {key: taken[own] for own, key in names.items()}
        return table

    def lengths(self, rows: Rows, key: Key) -> Ints:
        source, own = self._origins[key]
        return source.lengths(rows, own)

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        source, own = self._origins[key]
        return source.take_decoded(self._rows_for(source, rows), own)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        source, own = self._origins[key]
        return source.take_padded(rows, own, fill)

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        source, own = self._origins[key]
        return source.take_steps(steps, own)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        source, own = self._origins[key]
        return source.sizes(rows, own)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        excerpts = {child: excerpt(child, rows) for child in SideBySide.children(self)}
        origins = {key: (excerpts[source], own) for key, (source, own) in self._origins.items()}
        return SideBySide(self.schema, len(rows), origins), range(len(rows))


def plain_schema(schema: Schema, keys: Sequence[Key]) -> Schema:
    """Each of these columns as a field of its own, since a mask may be there without its values."""
    return Schema(tuple(FieldSchema(str(key), "feature", *schema.column(key)) for key in keys))


def origins_in(source: Source) -> dict[Key, tuple[Source, Key]]:
    return {key: (source, key) for key in source.schema.columns}


def beside(sources: Sequence[Source]) -> Source:
    """The fields of sources of one length, with the metadata and attrs of the first."""
    fields = sorted((f for each in sources for f in each.schema.fields), key=lambda f: f.role)
    origins = {key: (each, key) for each in reversed(sources) for key in each.schema.columns}
    return SideBySide(replace(sources[0].schema, fields=tuple(fields)), sources[0].length, origins)


def with_schema(source: Source, schema: Schema) -> Source:
    """The source with fewer of its columns, or with other attrs."""
    if isinstance(source, Memory):  # So that no other array is kept alive or pickled.
        arrays = {key: each for key, each in source.arrays.items() if key in schema.columns}
        return holding(schema, source.length, arrays, source.checkouts)
    return SideBySide(schema, source.length, origins_in(source), source.checkouts)
