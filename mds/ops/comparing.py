"""How two sets differ, with rows paired by position or by a key."""

import reprlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.display import counted
from mds.core.dtypes import Ints
from mds.core.merge.schema import resolve
from mds.core.schema import FieldSchema, Schema
from mds.ops import finding
from mds.ops.columns import RowValues, row_values
from mds.sources import compare
from mds.sources.base import Source
from mds.sources.merging import Converted
from mds.sources.selection import Selection

_KEYS_SHOWN = 5


def differences(
    a: Source,
    b: Source,
    on: Any,
    progress: Progress | None,
    tolerance: compare.Tolerance | None = None,
    metadata: bool = True,
) -> list[str]:
    options: dict[str, Any] = {"tolerance": tolerance, "metadata": metadata, "progress": progress}
    if on is None:
        return compare.differences(a, b, **options)
    with concerning(f"on={on!r:.80}" if isinstance(on, str) else "on"):
        ours, theirs = row_values(a, on), row_values(b, on)
        in_second = finding.matches(ours, theirs, Meter())
        in_first = finding.matches(theirs, ours, Meter())
    rows = np.flatnonzero(in_second >= 0)
    first, second = _with_same_codes(Selection(a, rows), Selection(b, in_second[rows]))
    return [
        *_unpaired("first", ours, np.flatnonzero(in_second < 0)),
        *_unpaired("second", theirs, np.flatnonzero(in_first < 0)),
        *_class_differences(a.schema, b.schema),
        *compare.differences(
            first, second, row_name=lambda n: f"key {finding.shown_key(ours, rows[n])}", **options
        ),
    ]


def _unpaired(side: str, keys: RowValues, rows: Ints) -> list[str]:
    shown = [finding.shown_key(keys, row) for row in rows[:_KEYS_SHOWN].tolist()]
    listed = ", ".join(shown + ["…"] * (len(rows) > len(shown)))
    return [f"only in the {side}: {counted(len(rows), 'row')}: {listed}"] if shown else []


def _with_same_codes(a: Source, b: Source) -> tuple[Source, Source]:
    """A class that was added or trimmed changes the codes of others, but not the rows."""
    united: list[FieldSchema] = []
    for field in a.schema.fields:
        other = b.schema.by_role[None].get(field.name, field)
        if field != other == replace(field, classes=other.classes):
            with suppress(SchemaError):  # Then their codes are compared.
                united += resolve({Schema((field,)): "first", Schema((other,)): "second"}).fields
    return Converted(a, a.schema.with_fields(united)), Converted(b, b.schema.with_fields(united))


def _class_differences(a: Schema, b: Schema) -> Iterator[str]:
    for side, own, other in (("first", a, b), ("second", b, a)):
        for field in own.fields:
            known = other.by_role[None].get(field.name, field).codes
            if names := [name for name in field.classes or () if name not in known]:
                shown = reprlib.repr(names)
                yield f"field {field.name!r}: only the {side} has the classes {shown}"
