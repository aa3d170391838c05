"""Comparing and fingerprinting sources, a few megabytes at a time."""

import os
import reprlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xxhash

from mds.base.progress import Meter, Progress
from mds.core import messagepack
from mds.core.dtypes import (
    Array,
    Classes,
    Ints,
    as_bytes,
    canonical_bytes,
    dtype_name,
    is_string,
    kind,
)
from mds.core.field import pad_bytes
from mds.core.ragged import Ragged, from_stored, take, unnest
from mds.core.schema import ADDED_OPTIONS, METADATA, FieldSchema, Key, Schema
from mds.sources.base import Source
from mds.sources.streaming import column_bytes, portions, stream

RowName: TypeAlias = Callable[[int], str]


class Tolerance(NamedTuple):
    rtol: float
    atol: float


def differences(
    a: Source,
    b: Source,
    *,
    tolerance: Tolerance | None = None,
    metadata: bool = True,
    progress: Progress | None = None,
    most: int | None = None,
    row_name: RowName = "row {}".format,
) -> list[str]:
    """What differs, cheapest to find first. Without a tolerance, bits are compared."""
    work = _column_sizes(a, progress)
    with Meter(progress, sum(work.values())) as meter:
        return list(islice(_differences(a, b, tolerance, metadata, meter, work, row_name), most))


def _differences(
    a: Source,
    b: Source,
    tolerance: Tolerance | None,
    metadata: bool,
    meter: Meter,
    work: dict[Key, int],
    row_name: RowName,
) -> Iterator[str]:
    if a.length != b.length:
        yield f"examples: {a.length} != {b.length}"
    if list(a.schema) != list(b.schema):
        yield f"fields: {list(a.schema)} != {list(b.schema)}"
    for name in a.schema:
        if name in b.schema:
            yield from _option_differences(a.schema[name], b.schema[name])
    if metadata:
        yield from _attr_differences(a.schema, b.schema)
        if a.schema.has_metadata != b.schema.has_metadata:
            yield f"metadata: only the {'first' if a.schema.has_metadata else 'second'} set has any"
    if a.length != b.length:
        return
    for key in a.schema.columns:
        is_alike = key in b.schema.columns and a.schema.column(key) == b.schema.column(key)
        if is_alike and (metadata or key != METADATA):
            is_codes = key.kind == "values" and a.schema[key.field].classes is not None
            is_exact = is_codes or key in a.schema.string_columns
            rows = meter.stage(work[key], a.length)
            yield from _column_differences(
                a, b, key, None if is_exact else tolerance, rows, row_name
            )


def _column_sizes(source: Source, progress: Progress | None) -> dict[Key, int]:
    """Each column's bytes. Counting them reads lengths, so that is done only for `progress`."""
    is_asked = progress and source.length
    return {key: column_bytes(source, key) if is_asked else 0 for key in source.schema.columns}


def _options(field: FieldSchema) -> dict[str, Any]:
    """All that describes a field, as plain values. A default pad counts as if it were given."""
    mask, pad = field.mask, field.effective_pad
    return {
        "role": field.role,
        "dtype": dtype_name(field.dtype),
        "shape": [*[None] * field.depth, *field.shape],
        "mask": None
        if mask is None
        else [dtype_name(mask.dtype), *[None] * mask.depth, *mask.shape],
        **field.stored_options,
        "pad_value": pad_bytes(pad, field.dtype) if field.classes is None else int(pad),
    }


def _option_differences(a: FieldSchema, b: FieldSchema) -> Iterator[str]:
    def shown(field: FieldSchema, option: str) -> str:
        readable = {"shape": field.column, "mask": field.mask, "pad_value": field.effective_pad}
        if option in readable:
            return str(readable[option])
        return reprlib.repr((ADDED_OPTIONS | _options(field))[option])

    ours, theirs = (ADDED_OPTIONS | _options(field) for field in (a, b))
    for option in ours:
        # Pads of different dtypes always differ in their bytes, so report only the dtype.
        if ours[option] != theirs[option] and (option != "pad_value" or a.dtype == b.dtype):
            if option == "classes" and a.classes and b.classes:
                yield f"field {a.name!r}: classes{_class_contrast(a.classes, b.classes)}"
            else:
                yield f"field {a.name!r}: {option}: {shown(a, option)} != {shown(b, option)}"


def _class_contrast(a: Classes, b: Classes) -> str:
    """Both lists from the first code at which they differ, if a short form would not reach it."""
    pairs = enumerate(zip(a, b, strict=False))
    first = next((code for code, (x, y) in pairs if x != y), min(len(a), len(b)))
    start = first if first >= reprlib.aRepr.maxtuple else 0
    where = f" from code {start}" if start else ""
    return f"{where}: {reprlib.repr(a[start:])} != {reprlib.repr(b[start:])}"


def _attr_differences(a: Schema, b: Schema) -> Iterator[str]:
    ours, theirs = a.attrs, b.attrs
    for key in {**ours, **theirs}:
        if key not in ours or key not in theirs:
            yield f"attrs[{key!r}]: only the {'first' if key in ours else 'second'} set has it"
        elif messagepack.canonical(ours[key]) != messagepack.canonical(theirs[key]):
            yield f"attrs[{key!r}]: {ours[key]!r:.60} != {theirs[key]!r:.60}"


def _column_differences(
    a: Source, b: Source, key: Key, tolerance: Tolerance | None, meter: Meter, row_name: RowName
) -> Iterator[str]:
    count, example = 0, ""
    for portion in portions(a, [key]):
        for rows in meter.counting(portions(b, [key], portion)):
            ours, theirs = a.take(rows, [key])[key], b.take(rows, [key])[key]
            if key == METADATA:
                unequal = _unequal_metadata(ours, theirs)
            else:
                unequal = _unequal_rows(ours, theirs, tolerance, key.kind == "mask")
            if not count and unequal.any():
                first = int(unequal.argmax())
                one = range(first, first + 1)
                pair = (
                    from_stored(take(side, one), *a.schema.column(key)) for side in (ours, theirs)
                )
                contrast = _contrast(*pair, key=key)
                example = f"first at {row_name(int(rows[first]))}: {contrast}"
            count += int(unequal.sum())
    if count:
        yield f"{key}: {count} of {a.length} rows differ, {example}"


def _unequal_metadata(a: Ragged, b: Ragged) -> Array:
    unequal = _unequal_rows(a, b, None, is_mask=False)
    suspects = np.flatnonzero(unequal)
    pairs = zip(*(messagepack.decode_items(take(side, suspects)) for side in (a, b)), strict=True)
    unequal[suspects] = [messagepack.canonical(x) != messagepack.canonical(y) for x, y in pairs]
    return unequal


def _unequal_rows(a: Any, b: Any, tolerance: Tolerance | None, is_mask: bool) -> Array:
    if not isinstance(a, Ragged):
        return _unequal(a, b, tolerance, is_mask).any(axis=tuple(range(1, a.ndim)))  # type: ignore[return-value]
    unequal: Array = a.lengths != b.lengths
    alike = np.flatnonzero(~unequal)
    if len(alike) < len(a):
        a, b = take(a, alike), take(b, alike)
    items = np.flatnonzero(_unequal_rows(a.values, b.values, tolerance, is_mask))
    unequal[alike[a.offsets.searchsorted(items, "right") - 1]] = True
    return unequal


def _unequal(a: Array, b: Array, tolerance: Tolerance | None, is_mask: bool = False) -> Array:
    """Which elements differ."""
    ours, theirs = canonical_bytes(a), canonical_bytes(b)
    if np.array_equal(ours, theirs):
        return np.zeros(a.shape, np.bool_)
    unequal: Array = (ours != theirs).reshape(*a.shape, a.itemsize).any(axis=-1)
    if tolerance is None or kind(a.dtype) not in "iufc":
        return unequal
    x, y = a[unequal], b[unequal]
    with np.errstate(all="ignore"):
        if kind(a.dtype) in "iu":
            # Subtract as integers: two large ones may round to the same float.
            gap = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
            close = gap <= tolerance.atol + tolerance.rtol * np.abs(y.astype(np.float64))
        else:
            wide = np.complex128 if a.dtype.kind == "c" else np.float64
            close = np.isclose(x.astype(wide), y.astype(wide), *tolerance, equal_nan=True)
    if is_mask:
        close &= (x == 0) == (y == 0)
    unequal[unequal] = ~close
    return unequal


def _contrast(a: Any, b: Any, *, key: Key) -> str:
    """The first difference between two columns of one row each."""
    if key == METADATA:
        return " != ".join(f"{messagepack.decode_items(side)[0]!r:.60}" for side in (a, b))
    while isinstance(a, Ragged):
        if (differ := a.lengths != b.lengths).any():
            return f"length {a.lengths[differ][0]} != {b.lengths[differ][0]}"
        a, b = a.values, b.values
    if is_string(a.dtype):
        ours, theirs = next((x, y) for x, y in zip(a.flat, b.flat, strict=True) if x != y)
        start = max(0, len(os.path.commonprefix([ours, theirs])) - 20)  # noqa: RUF071 (no paths)
        return " != ".join(f"{'…' * bool(start)}{s[start : start + 50]!r}" for s in (ours, theirs))
    differ = _unequal(a, b, None)
    return f"{a[differ].item(0)!r:.60} != {b[differ].item(0)!r:.60}"


def schema_digest(schema: Schema) -> str:
    """Equal for schemas whose fields are equal."""
    fields = [[field.name, _options(field)] for field in schema.fields]
    return xxhash.xxh3_128_hexdigest(messagepack.canonical([fields, schema.has_metadata]))


def fingerprint(source: Source, progress: Progress | None = None) -> str:
    """Version 1. Users store fingerprints, so any change to this needs a new prefix."""
    schema, work = source.schema, _column_sizes(source, progress)
    meter = Meter(progress, sum(work.values()))
    whole = xxhash.xxh3_128(
        messagepack.canonical([source.length, schema_digest(schema), schema.attrs])
    )
    for key, column in schema.columns.items():
        # A digest for each level, so that the result does not depend on where portions end.
        lengths, items = [xxhash.xxh3_128() for _ in range(column.depth)], xxhash.xxh3_128()
        for portion in meter.stage(work[key], source.length).counting(stream(source, key)):
            if key == METADATA:
                items.update(
                    b"".join(map(messagepack.canonical, messagepack.decode_items(portion)))
                )
                continue
            levels: list[Ints]
            levels, values = unnest(portion)
            for digest, offsets in zip(lengths, levels, strict=True):
                digest.update(as_bytes(np.diff(offsets)).data)
            items.update(canonical_bytes(values).data)
        whole.update(b"".join(digest.digest() for digest in (*lengths, items)))
    meter.finish()
    return f"v1:{whole.hexdigest()}"
