"""The options that decide how many steps a batch's rows have: `crop`, `pad` and `pad_multiple`."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from mds.base.cached import cached
from mds.base.errors import ArgumentError, MdsError, SchemaError, concerning
from mds.base.pickling import picklable
from mds.core.dtypes import Array, Ints
from mds.core.rows import Rows, Steps, ceil_divide, in_steps
from mds.core.schema import FieldSchema, Schema
from mds.ops import row_lengths
from mds.ops.views.windows import Windows
from mds.sources.base import Source, Table
from mds.sources.memory import Memory, holding, read, read_batch, read_padded

_SEARCHED_AT_ONCE = 4096


@picklable
@dataclass(eq=False)
class Shapes:
    crop: Mapping[str, int]
    pad: Mapping[str, bool | int]
    """For each ragged field: whether it is padded, or to which width."""
    multiple: int
    inner_widths: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    """For nested fields: the inner axes of a batch in which all rows are empty."""

    @classmethod
    def of(cls, source: Source, crop: Mapping[str, int], pad: Any, multiple: int) -> "Shapes":
        schema, own = source.schema, pad if isinstance(pad, Mapping) else {}
        fields_with_steps(schema, crop, "crop")
        require_ragged(schema, own, "pad")
        pads = {f.name: own.get(f.name, True) if pad is own else pad for f in schema.ragged_fields}
        if (widest := max([multiple, *own.values()])) > sys.maxsize:
            raise ArgumentError(
                f"no array can be padded to {widest} steps", "give a smaller pad or pad_multiple"
            )
        # No row is longer than an int64 can say, so a greater crop keeps every step too.
        crop = {name: min(steps, sys.maxsize) for name, steps in crop.items()}
        nested = (field for field in schema.ragged_fields if field.depth > 1 and pads[field.name])
        return cls(crop, pads, multiple, {f.name: _inner_widths(source, f) for f in nested})

    @cached
    def pads(self) -> bool:
        return any(self.pad.values())

    @cached
    def is_plain(self) -> bool:
        """Whether nothing is cropped, and no field or every field is padded to its longest row."""
        pads_all = self.multiple == 1 and all(each is True for each in self.pad.values())
        return not self.crop and (pads_all or not self.pads)

    def is_fixed(self, name: str) -> bool:
        return not isinstance(self.pad[name], bool)

    def lengths(self, source: Source, name: str) -> Ints:
        """The steps of each row, once it is cropped."""
        lengths = row_lengths.lengths(source, name)
        return np.minimum(lengths, self.crop[name]) if name in self.crop else lengths

    def widths(self, name: str, lengths: Any) -> Any:
        """For each length, the width of a batch whose longest row has that length."""
        if not self.pad.get(name):
            return lengths
        if self.is_fixed(name):
            return np.full_like(lengths, self.pad[name])
        return self._rounded(lengths)

    def _rounded(self, lengths: Any) -> Any:
        return (
            lengths if self.multiple == 1 else ceil_divide(lengths, self.multiple) * self.multiple
        )

    def cropped(self, source: Source, rows: Ints, fractions: Array) -> Source:
        """These rows in memory. Each crop starts at its row's fraction of the possible starts."""
        if not self.crop:
            return read(source, rows)
        fields = list(map(source.schema.__getitem__, self.crop))
        cut = {key: field.name for field in fields if field.depth for key in field.step_keys}
        table = source.take(rows, [key for key in source.schema.columns if key not in cut])
        batch: Source = Memory(source.schema, len(rows), table)
        lengths = {
            f.name: source.lengths(rows, f.values_key)[0]
            if f.depth
            else row_lengths.steps(batch, f)
            for f in fields
        }
        lengths = _longest_of_each_width(fields, lengths)
        starts = {name: self._starts(name, lengths, fractions) for name in lengths}
        for key, name in cut.items():
            counts = np.minimum(lengths[name], self.crop[name])
            table[key] = source.take_steps(Steps(rows, starts[name], counts), key)
        for field in fields:
            if field.time_axis and (spare := field.steps - self.crop[field.name]) > 0:
                windows = Windows(
                    batch, [field.name], self.crop[field.name], 1, np.full(len(rows), spare + 1)
                )
                batch = read(windows, np.arange(len(rows)) * (spare + 1) + starts[field.name])
        return batch

    def _starts(self, name: str, lengths: Mapping[str, Ints], fractions: Array) -> Ints:
        """Fields of one length share a start, which must suit the longest of their crops."""
        own = lengths[name]
        longest = np.max([(each == own) * self.crop[other] for other, each in lengths.items()], 0)
        starts: Ints = (fractions * (np.maximum(own - longest, 0) + 1)).astype(np.int64)
        return starts

    def plain_batch(self, source: Source, rows: Rows) -> Memory:
        """These rows as users see them, if `is_plain`."""
        batch = read_batch(source, rows, self.pads)
        if any(not batch.schema[name].steps for name in self.inner_widths):
            return self.padded(read(source, rows), least=0)
        return batch

    def padded(self, batch: Source, least: int) -> Memory:
        """The batch as users see it. No ragged axis is padded to less than `least`."""
        schema, rows = batch.schema, range(batch.length)
        fields, arrays = [], Table()
        for field in (each for each in schema.ragged_fields if self.pad[each.name]):
            values, mask = read_padded(batch, rows, field)
            found = values.shape[1 : 1 + field.depth]
            found = found if found[0] else (0, *self.inner_widths.get(field.name, found[1:]))
            outer, *inner = (max(size, least) for size in found)
            sizes = [int(self.widths(field.name, outer)), *map(self._rounded, inner)]
            values, mask = widened(values, sizes, field.fill()), widened(mask, sizes, np.array(0))
            arrays |= {field.values_key: values, field.mask_key: mask}
            fields.append(field.padded(values, mask))
        arrays |= {
            key: batch.take_decoded(rows, key) for key in schema.columns if key not in arrays
        }
        return holding(schema.with_fields(fields), batch.length, arrays)


def _inner_widths(source: Source, field: FieldSchema) -> list[int]:
    """Those of the first row that is not empty, so that a batch with no boxes is `[N, 0, 4]`."""
    with suppress(MdsError):  # The batch that needs those rows raises it again.
        for rows in in_steps(range(source.length), _SEARCHED_AT_ONCE):
            counts = source.lengths(rows, field.values_key)[: field.depth]
            if counts.any():
                first = counts[:, (counts[0] > 0).argmax()].tolist()
                return [ceil_divide(inner, max(1, outer)) for outer, inner in pairwise(first)]
    return [0] * (field.depth - 1)


def _longest_of_each_width(fields: list[FieldSchema], lengths: dict[str, Ints]) -> dict[str, Ints]:
    """Give fields of one width one length, so that they are cropped alike whatever their masks."""
    widths = {f.name: lengths[f.name] if f.depth else f.steps for f in fields}
    return {
        name: np.max([(widths[other] == width) * lengths[other] for other in widths], axis=0)
        for name, width in widths.items()
    }


def widened(array: Array, sizes: list[int], fill: Array) -> Array:
    """The array with the axes after the first padded to these sizes."""
    shape = (len(array), *sizes, *array.shape[1 + len(sizes) :])
    if shape == array.shape:
        return array
    wide = np.full(shape, fill, array.dtype)
    wide[tuple(map(slice, array.shape))] = array
    return wide


def _fields_named(schema: Schema, names: Collection[str], option: str) -> tuple[FieldSchema, ...]:
    if not names:
        return ()
    with concerning(option):
        return schema.only(names).fields


def fields_with_steps(
    schema: Schema, names: Collection[str], option: str
) -> tuple[FieldSchema, ...]:
    for field in (fields := _fields_named(schema, names, option)):
        if not (field.depth or field.time_axis):
            raise SchemaError(
                f"{option}: field {field.name!r}, {field.column}, has no steps",
                "name a ragged field or one with a time_axis",
            )
    return fields


def require_ragged(schema: Schema, names: Collection[str], option: str) -> None:
    for field in _fields_named(schema, names, option):
        if not field.depth:
            raise SchemaError(
                f"{option}: field {field.name!r}, {field.column}, has the same shape in every "
                "batch",
                "name a ragged field" + ", or give batch_size" * (option == "max_tokens"),
            )
