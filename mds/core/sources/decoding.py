"""From the stored form of a column, in which sources give it, to the array that users see."""

from typing import Any

from mds.core import ragged, strings
from mds.core.rows import Rows
from mds.core.schema import Key, Schema
from mds.core.sources.base import Source, Table


def decoded(stored: Any, schema: Schema, key: Key) -> Any:
    """The inverse of `ragged.to_stored`."""
    if key not in schema.string_columns:
        return stored
    dtype, shape, depth = schema.string_columns[key]
    levels, data = ragged.unnest(stored)
    items = strings.split(levels[-1], data, dtype).reshape(len(levels[depth]) - 1, *shape)
    return ragged.nest(levels[:depth], items)


def decoded_table(table: Table, schema: Schema) -> Table:
    if not schema.string_columns:
        return table
    return {key: decoded(stored, schema, key) for key, stored in table.items()}


def read_column(source: Source, rows: Rows, key: Key) -> Any:
    return decoded(source.take(rows, [key])[key], source.schema, key)
