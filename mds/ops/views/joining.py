"""`ds.join` and `ds.rename`: two sets side by side, and a set under other names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from mds.base.errors import SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.dtypes import Ints
from mds.core.merge.attrs import DropAttrs, UnitedAttrs
from mds.core.merge.window_mark import series_columns, with_series
from mds.core.schema import METADATA, Key, Schema
from mds.core.strings import checked_text
from mds.ops import finding
from mds.ops.columns import RowValues, column_names, passes, row_values
from mds.sources import compare
from mds.sources.base import Source
from mds.sources.checkouts import with_values_from
from mds.sources.merging import with_blank_row
from mds.sources.selection import Selection
from mds.sources.side_by_side import SideBySide, origins_in, with_schema

Missing: TypeAlias = Literal["error", "mask", "drop"]

_RENAME = "rename it in one, or remove it with replace"


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    with concerning("names"):
        source.schema.require(names)
        new = {old: checked_text(names.get(old, old)) for old in source.schema}
    owners: dict[str, str] = {}
    for old, name in new.items():
        if owners.setdefault(name, old) != old:
            raise SchemaError(
                f"names: {owners[name]!r} and {old!r} would both be {name!r}",
                "rename the other too, or remove it with replace",
            )
    schema = replace(
        source.schema, fields=tuple(replace(f, name=new[f.name]) for f in source.schema.fields)
    )
    schema = with_series(schema, (each and new[each] for each in series_columns(source.schema)))
    origins = {
        key if key == METADATA else Key(key.kind, new[key.field]): (source, key)
        for key in source.schema.columns
    }
    return SideBySide(schema, source.length, origins)


def joined(
    ours: Source,
    other: Source,
    on: Any,
    missing: Missing,
    drop_attrs: DropAttrs,
    progress: Progress | None,
) -> Source:
    inputs = {ours.schema.encoded_attrs: "this set", other.schema.encoded_attrs: "other"}
    attrs = UnitedAttrs(drop_attrs).united_with(inputs).encoded()
    own_key, other_key = keys_for_each(ours, other, on)
    if on is None:
        left_out = _require_aligned(ours, other, progress)
    else:
        # Leave out the other's key. As a field it would hide a key of that name in our metadata,
        # and lack values in the rows that have no match.
        left_out = {other_key} if isinstance(other_key, str) else set()
    added = tuple(field for field in other.schema.fields if field.name not in left_out)
    for field in added:
        if field.name in ours.schema:
            raise SchemaError(f"both sets have a field {field.name!r}", _RENAME)
    theirs = with_schema(other, Schema(added))
    if on is not None:
        keys, _, rows = match(ours, other, (own_key, other_key), progress)
        if missing == "error" and (rows < 0).any():
            with concerning(f"{named(other_key)}, in other"):
                raise finding.missing_keys(keys, rows, 'pass missing="mask" or missing="drop"')
        if missing == "drop":
            ours, rows = Selection(ours, np.flatnonzero(rows >= 0)), rows[rows >= 0]
        if missing == "mask":
            theirs, rows = with_blank_row(theirs), np.where(rows < 0, theirs.length, rows)
        is_in_order = np.array_equal(rows, np.arange(len(rows)))
        theirs = Selection(theirs, range(len(rows)) if is_in_order else rows)
    fields = sorted([*ours.schema.fields, *theirs.schema.fields], key=lambda field: field.role)
    their_series = [each for each in series_columns(other.schema) if each in list(theirs.schema)]
    schema = Schema(tuple(fields), ours.schema.has_metadata, attrs)
    schema = with_series(schema, series_columns(ours.schema) + their_series)
    checkouts = with_values_from(ours.checkouts, other.checkouts)
    return SideBySide(schema, ours.length, origins_in(ours) | origins_in(theirs), checkouts)


def keys_for_each(ours: Source, other: Source, on: Any) -> tuple[Any, Any]:
    if not (isinstance(on, tuple) and len(on) == 2):
        return on, on
    are_two_names = all(isinstance(key, str) for key in on) and on[0] != on[1]
    if are_two_names and all(column_names(side, Meter()) >= set(on) for side in (ours, other)):
        raise SchemaError(
            f"on={on!r} may mean one key for each set or a key of two columns, as both have both",
            f"give the keys themselves, as in on=(ds.column({on[0]!r}), other.column({on[1]!r})), "
            "and rename any field that both have",
        )
    return on


def _require_aligned(ours: Source, other: Source, progress: Progress | None) -> set[str]:
    """Refuse to pair rows by position if a shared column disagrees. Return the shared fields."""
    if ours.length != other.length:
        raise SchemaError(
            f"this set has {ours.length} examples, but other has {other.length}",
            "to match rows by a key, name its column with on=",
        )
    total = sum(side.length for side in (ours, other) if side.schema.has_metadata)
    with Meter(progress, total) as meter:
        shared = column_names(ours, meter) & column_names(other, meter)
    for name in sorted(shared):
        if difference := _difference(ours, other, name):
            raise SchemaError(
                f"both sets have a column {name!r}, and it differs ({difference})",
                f"to match rows by it, pass on={name!r}; or {_RENAME}",
            )
    return shared & set(ours.schema)


def _difference(ours: Source, other: Source, name: str) -> str | None:
    own, theirs = row_values(ours, name), row_values(other, name)
    are_fields = name in ours.schema and name in other.schema
    if are_fields:
        alone = (with_schema(side, Schema((side.schema[name],))) for side in (ours, other))
        found = next(iter(compare.differences(*alone, metadata=False, most=1)), None)
        if not (found and own.is_single and theirs.is_single):  # Equal keys may differ in type.
            return found
    for row, (a, b) in enumerate(zip(finding.keys_of(own), finding.keys_of(theirs), strict=True)):
        # Of two fields only ours is kept, so a value that only one has is a difference too.
        if a != b and (are_fields or None not in (a, b)):
            return f"row {row}: {finding.shown_key(own, row)} != {finding.shown_key(theirs, row)}"
    return None


class Matches(NamedTuple):
    keys: RowValues
    other_keys: RowValues
    rows: Ints
    """For each of our rows, the other's with its key, or -1."""


def match(ours: Source, other: Source, on: tuple[Any, Any], progress: Progress | None) -> Matches:
    own_key, other_key = on
    total = ours.length * passes(ours, own_key) + other.length * passes(other, other_key)
    with Meter(progress, total) as meter:
        with concerning(named(own_key)):
            keys = row_values(ours, own_key, meter)
        with concerning(f"{named(other_key)}, in other"):
            other_keys = row_values(other, other_key, meter)
            rows = finding.matches(keys, other_keys, meter)
            finding.require_alike_keys(other_keys, keys, rows, "in this set")
    return Matches(keys, other_keys, rows)


def named(key: Any) -> str:
    return f"on={key!r}" if isinstance(key, str) else "on"
