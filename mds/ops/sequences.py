"""From the arguments of `windows` and `packed` to their sources."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from mds.base.errors import SchemaError
from mds.base.progress import Meter, Progress
from mds.core.dtypes import Ints
from mds.core.rows import Steps, expand
from mds.core.schema import FieldSchema, Schema
from mds.ops import row_lengths
from mds.ops.columns import chosen_fields
from mds.sampling.best_fit import best_fit
from mds.sources.base import Source
from mds.sources.packed import POSITIONS, SEGMENTS, PackedRows
from mds.sources.side_by_side import under
from mds.sources.windows import Windows

Overlong: TypeAlias = Literal["error", "split", "truncate"]


def windows(
    source: Source, names: list[str], size: int, stride: int, progress: Progress | None
) -> Source:
    fields = chosen_fields(source.schema, names)
    for field in fields:
        if field.depth > 1 or not (field.depth or field.time_axis):
            raise SchemaError(
                f"fields: {field.name!r}, {field.column}, is not one series for each example",
                "name fields with one ragged level, or give this one a time_axis with mds.Field",
            )
    dense = [field for field in fields if not field.depth]
    if len(dense) < len(fields):
        lengths = _common_lengths(source, [field for field in fields if field.depth], progress)
    else:  # Padding is where no field has a valid step.
        with Meter(progress, source.length * len(dense)) as meter:
            lengths = np.max([row_lengths.steps(source, field, meter) for field in dense], axis=0)
    for field in dense:
        if field.steps < lengths.max(initial=0) or field.steps != dense[0].steps:
            raise SchemaError(
                f"fields: {field.name!r} has {field.steps} steps, which the others do not match",
                "name only fields with the same steps",
            )
    return Windows(source, names, size, stride, np.maximum((lengths - size) // stride + 1, 0))


def packed(
    source: Source, names: list[str], width: int, overlong: Overlong, progress: Progress | None
) -> Source:
    fields = chosen_fields(source.schema, names)
    for field in fields:
        if field.depth != 1:
            raise SchemaError(
                f"fields: {field.name!r} is {field.column}", "name fields with one ragged level"
            )
        if field.name in (POSITIONS, SEGMENTS):
            raise SchemaError(
                f"fields: packing makes its own {field.name!r}", "leave it out, or rename it"
            )
    pieces = _pieces(_common_lengths(source, fields, progress), width, overlong)
    order, offsets = best_fit(pieces.counts, width)
    schema = Schema(fields, False, source.schema.encoded_attrs)
    return PackedRows(under(source, schema), width, pieces.at(order), offsets)


def _pieces(lengths: Ints, width: int, overlong: Overlong) -> Steps:
    if overlong == "error" and (is_long := lengths > width).any():
        raise SchemaError(
            f"row {is_long.argmax()} has {lengths[is_long][0]:,} steps, more than length={width:,} "
            f"({is_long.sum():,} of {len(lengths):,} rows do)",
            'pass overlong="split" or overlong="truncate", or a greater length',
        )
    each = -(-lengths // width) if overlong == "split" else np.minimum(lengths, 1)
    rows, starts = np.arange(len(lengths)).repeat(each), expand(np.zeros_like(each), each, width)
    return Steps(rows, starts, np.minimum(lengths[rows] - starts, width))


def _common_lengths(
    source: Source, fields: Sequence[FieldSchema], progress: Progress | None
) -> Ints:
    meter = Meter(progress, source.length * len(fields))
    lengths = row_lengths.lengths(source, fields[0].name, meter)
    for field in fields[1:]:
        if (differ := (own := row_lengths.lengths(source, field.name, meter)) != lengths).any():
            row = differ.argmax()
            raise SchemaError(
                f"fields: row {row} has {lengths[row]} steps in {fields[0].name!r}, but "
                f"{own[row]} in {field.name!r}",
                "name only fields with the same steps",
            )
    return lengths
