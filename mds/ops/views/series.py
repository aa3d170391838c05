"""`ds.series`: a table of readings as one example for each series, whose steps are its rows."""

import datetime
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import ArgumentError, SchemaError, concerning
from mds.base.progress import Meter, Progress
from mds.core.changes import FillNans
from mds.core.dtypes import BOOL, Array, Ints, kind, without_bfloat16
from mds.core.rows import as_index
from mds.core.schema import Column, FieldSchema, Schema
from mds.core.sorting import stable_order
from mds.ops.columns import RowValues, as_field, passes, row_values
from mds.ops.selecting import ranks_of
from mds.ops.views.grouped import Grouped
from mds.sources.base import Source
from mds.sources.memory import Memory
from mds.sources.rewritten import Rewritten
from mds.sources.selection import Selection
from mds.sources.side_by_side import SideBySide, beside, with_schema

Gap: TypeAlias = float | datetime.timedelta | np.timedelta64

_LEAVE_OUT = "leave such rows out with filter"


def series(source: Source, by: Any, time: Any, max_gap: Any, progress: Progress | None) -> Source:
    _check_gap(max_gap)
    if isinstance(by, str) and isinstance(time, str) and by == time:
        raise ArgumentError(f"by and time both name {by!r}", "leave by out for a single series")
    fields = [f for f in source.schema.fields if not (isinstance(by, str) and f.name == by)]
    for field in fields:
        _require_reading(field)
    floats = [field for field in fields if kind(field.dtype) in "fc"]
    reads = len(floats) + sum(passes(source, each) for each in (by, time) if each is not None)
    with Meter(progress, source.length * reads) as meter:
        with concerning("by"):
            groups = None if by is None else row_values(source, by, meter).complete(_LEAVE_OUT)
            ranks = np.zeros(source.length, np.int64) if groups is None else _ranks(groups, meter)
        with concerning("time"):
            stamps = row_values(source, time, meter).complete(_LEAVE_OUT)
            order, offsets = _cut(ranks, _times(stamps, meter), max_gap)
        masked = [_without_nan(source, field, meter) for field in floats]
    others = Schema(tuple(field for field in fields if field not in floats))
    parts = [with_schema(source, others), *masked]
    if isinstance(time, str) and time not in source.schema:
        parts.append(as_field(stamps, time))
    parts = [Grouped(Selection(beside(parts), order), offsets)]
    if groups and isinstance(by, str):
        parts.append(Selection(as_field(groups, by), order[offsets[:-1]]))
    whole = beside(parts)
    places = source.schema.positions
    in_order = sorted(whole.schema.fields, key=lambda f: (f.role, places.get(f.name, len(places))))
    return with_schema(whole, Schema(tuple(in_order), False, source.schema.encoded_attrs))


def _require_reading(field: FieldSchema) -> None:
    if field.depth or field.time_axis:
        raise SchemaError(
            f"field {field.name!r}, {field.column}, has steps already",
            "leave it out, with .replace() or fields=",
        )
    if field.mask and field.mask.shape:
        raise SchemaError(
            f"field {field.name!r} has a mask for each element, but a step has only one",
            "keep the channels as separate fields, and stack them after windows",
        )


def _ranks(groups: RowValues, meter: Meter) -> Ints:
    ranks, is_number = ranks_of(groups, meter)
    if is_number is not None and not is_number.all():
        raise SchemaError(f"row {is_number.argmin()} is NaN", _LEAVE_OUT)
    return ranks


def _times(column: RowValues, meter: Meter) -> Array:
    if column.names is not None or kind(column.field.dtype) not in "iufMm":
        raise SchemaError(
            "its values are not integers, floats or datetimes",
            'read it with types={name: "datetime64[ms]"} if it has ISO dates, or else convert it',
        )
    times: Array = without_bfloat16(column.all_stored(meter).reshape(-1))
    if times.dtype.kind not in "iu" and not (is_finite := np.isfinite(times)).all():
        raise SchemaError(f"row {is_finite.argmin()} has {times[~is_finite][0]}", _LEAVE_OUT)
    return times


def _cut(ranks: Ints, times: Array, max_gap: Any) -> tuple[Ints, Ints]:
    """The rows by group and time, and where each series starts among them."""
    order = stable_order(ranks)
    goes_on, own = np.diff(ranks[order]) == 0, times[order]
    if (goes_on & (own[1:] < own[:-1])).any():  # Most tables are in order of time already.
        by_time = np.argsort(times.view(np.int64) if times.dtype.kind in "Mm" else times)
        own = times[order := by_time[stable_order(ranks[by_time])]]
    if (is_twice := goes_on & (own[1:] == own[:-1])).any():
        first, second = sorted(order[is_twice.argmax() :][:2].tolist())
        raise SchemaError(
            f"rows {first} and {second} of one series both have the time {times[first]}",
            "give by= a column that tells them apart, or leave one out: with unique() if they "
            "agree in every field, or else with select()",
        )
    if max_gap is not None:
        goes_on &= ~_is_gap(own, max_gap)
    starts = np.flatnonzero(np.append(True, ~goes_on))[: len(order)]
    return order, np.append(starts, len(order))


def _is_gap(times: Array, max_gap: Any) -> Array:
    is_duration = isinstance(max_gap, datetime.timedelta | np.timedelta64)
    if is_duration != (times.dtype.kind in "Mm"):
        wanted = "a number" if is_duration else "a timedelta, such as np.timedelta64(5, 's')"
        raise ArgumentError(f"it is {times.dtype}, but max_gap is {max_gap!r}", f"give {wanted}")
    found: Array
    if is_duration:
        found = np.diff(times) > _duration(max_gap)
    elif times.dtype.kind == "f":  # 0.4 - 0.3 is a little more than 0.1, but no gap.
        rounding = 2 * np.spacing(np.maximum(abs(times[1:]), abs(times[:-1])))
        found = np.diff(times.astype(np.float64)) > max_gap + rounding
    else:  # Unsigned, no difference overflows.
        found = np.diff(times.astype(np.uint64)) > int(min(max_gap, 2**64 - 1))
    return found


def _duration(gap: Any) -> np.timedelta64:
    found = np.timedelta64(gap.to_numpy() if hasattr(gap, "to_numpy") else gap)  # That of pandas.
    if np.datetime_data(found.dtype)[0] in ("Y", "M", "generic"):
        raise ArgumentError(f"max_gap is {gap!r}", "give it in weeks, days or a shorter unit")
    return found


def _check_gap(gap: Any) -> None:
    is_duration = isinstance(gap, datetime.timedelta | np.timedelta64)
    is_real = isinstance(gap, int | float | np.integer | np.floating)
    is_number = is_real and not isinstance(gap, bool)
    is_valid = _duration(gap).astype(int) >= 0 if is_duration else is_number and gap >= 0
    if gap is not None and not is_valid:
        raise ArgumentError(f"max_gap must be a number or a timedelta, from 0, found {gap!r:.40}")


def _without_nan(source: Source, field: FieldSchema, meter: Meter) -> Source:
    """The field alone. A reading with NaN in it is masked, as one that is null is."""
    alone = with_schema(source, Schema((field,)))
    values, is_number = RowValues(alone, field), np.empty(source.length, BOOL)
    for rows in meter.counting(values.portions()):
        is_nan = np.isnan(without_bfloat16(values.stored(rows)))
        is_number[as_index(rows)] = ~is_nan.any(axis=tuple(range(1, is_nan.ndim)))
    if is_number.all():
        return alone
    old = alone.take(range(source.length), [field.mask_key])[field.mask_key] if field.mask else True
    mask = is_number * old
    pad = None if np.isnan(field.fill()) else field.pad_bytes
    field = replace(field, mask=None, pad_bytes=pad)
    bare = with_schema(alone, Schema((replace(field, pad_bytes=values.field.pad_bytes),)))
    filled = Rewritten(bare, Schema((field,)), {field.values_key: FillNans(field.fill())})
    flags = FieldSchema(field.name, field.role, mask.dtype, ())
    masks = Memory(Schema((flags,)), len(mask), {flags.values_key: mask})
    origins = {
        field.values_key: (filled, field.values_key),
        field.mask_key: (masks, flags.values_key),
    }
    return SideBySide(Schema((replace(field, mask=Column(mask.dtype, ())),)), len(mask), origins)
