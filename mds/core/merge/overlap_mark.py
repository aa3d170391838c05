"""The attr that marks rows as windows that may share steps. spec/splits.md has its form."""

from collections.abc import Iterable
from dataclasses import replace

from mds.core import messagepack
from mds.core.schema import Schema

OVERLAPS = "mds.overlaps"


def series_columns(schema: Schema) -> list[str | None]:
    """The fields that are equal in all windows of one series. `None` stands for the metadata."""
    listed = schema.attrs.get(OVERLAPS)
    own: list[str | None] = [*schema, *[None] * schema.has_metadata]
    return [each for each in own if isinstance(listed, list) and each in listed]


def marked(schema: Schema, columns: Iterable[str | None]) -> Schema:
    attrs = schema.attrs | {OVERLAPS: list(columns)}
    return replace(schema, encoded_attrs=messagepack.encode_attrs(attrs))
