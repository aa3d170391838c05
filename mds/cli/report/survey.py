"""One pass over a set, a few megabytes at a time, for the figures of `info` and `report`."""

import math
from dataclasses import dataclass

import numpy as np

from mds.base.progress import Meter, Progress
from mds.cli.report import tallies
from mds.cli.report.tallies import Balance, ClassCounter, Numbers
from mds.core.dtypes import INT64, Array, kind
from mds.core.ragged import unnest
from mds.core.rows import Rows
from mds.core.schema import FieldSchema, Key, Schema
from mds.ops.identity import version_of
from mds.sources.base import Source, Table, take_arrays
from mds.sources.streaming import column_bytes, portions
from mds.storage.layout.codecs import Codec
from mds.storage.read.stored import Stored

_COMPRESSIONS = {Codec.ZSTD: "zstd", Codec.LZ4: "lz4", Codec.BLOSC_LZ4: "lz4"}


def _validity(field: FieldSchema, table: Table) -> Array | None:
    """A field's mask as bools that broadcast to its items."""
    if field.mask is None:
        return None
    valid = unnest(table[field.mask_key])[1] != 0
    for offsets in unnest(table[field.values_key])[0][field.mask.depth :] if field.depth else ():
        valid = np.repeat(valid, np.diff(offsets))
    return field.aligned_mask(valid, len(valid))


def step_axis(field: FieldSchema) -> int | None:
    """The axis along which the mask gives each example a length, if there is one."""
    axis = field.time_axis or (1 if len(field.shape) == 1 and not field.depth else None)
    return axis if axis and field.mask and field.mask_axes()[axis - 1] != 1 else None


class FieldFigures:
    """What is known of one field. Masked values take no part in any of it.

    Attributes:
        lengths: One for each ragged level, or one of the valid steps under a mask.
        values: None unless the values were asked for. Class codes are never read as numbers.
    """

    def __init__(self, field: FieldSchema, source: Source, with_values: bool) -> None:
        self.field, self._source = field, source
        self.lengths = [Numbers(INT64) for _ in range(field.depth or bool(step_axis(field)))]
        self.values = Numbers(field.dtype) if with_values and field.classes is None else None
        self.memory_bytes = sum(
            column_bytes(source, key)
            for key in (field.values_key, field.mask_key)
            if key in source.schema.columns
        )
        self._classes = _class_counter(field)
        self._mask_entries = self._valid_entries = self._items = 0

    @property
    def balance(self) -> Balance | None:
        return self._classes.balance() if self._classes else None

    @property
    def padding(self) -> float | None:
        """The share that is masked out; if ragged, the share that padding it all would add."""
        if self.field.depth:
            slots = self._source.length * math.prod(each.high or 0 for each in self.lengths)
            return 1 - self._items / slots if slots else None
        return self.masked_out

    @property
    def masked_out(self) -> float | None:
        return 1 - self._valid_entries / self._mask_entries if self._mask_entries else None

    @property
    def _counts_classes(self) -> bool:
        return self._classes is not None and self._classes.is_counting

    def needed_keys(self) -> list[Key]:
        """The columns that `add` needs. Inner lengths come only with the values."""
        field = self.field
        needs_values = self.values or self._counts_classes or field.depth + bool(field.mask) > 1
        return [field.values_key] * bool(needs_values) + [field.mask_key] * bool(field.mask)

    def add(self, rows: Rows, table: Table) -> None:
        field, valid = self.field, _validity(self.field, table)
        if valid is not None:
            self._add_mask(valid)
        if field.values_key not in table:
            if field.depth:
                self._add_lengths(list(self._source.lengths(rows, field.values_key)[:1]))
            return
        levels, items = unnest(table[field.values_key])
        if levels:
            self._add_lengths([np.diff(offsets) for offsets in levels])
        if self._classes and self._counts_classes:
            self._classes.add(items, valid)
        if self.values:
            self.values.add(tallies.only_valid(items, valid))

    def _add_mask(self, valid: Array) -> None:
        self._mask_entries += valid.size
        self._valid_entries += int(np.count_nonzero(valid))
        if axis := step_axis(self.field):
            others = tuple(other for other in self.field.axes if other != axis)
            self.lengths[0].add(valid.any(axis=others).sum(axis=1))

    def _add_lengths(self, levels: list[Array]) -> None:
        for tally, lengths in zip(self.lengths, levels, strict=True):
            tally.add(lengths)
        self._items += int(levels[-1].sum())


def _class_counter(field: FieldSchema) -> ClassCounter | None:
    if field.classes is not None:
        return tallies.Codes(field.classes)
    if field.role != "label":
        return None
    family = kind(field.dtype)
    if field.shape in ((), (1,)) or (len(field.shape) == 1 and field.time_axis):
        return tallies.DistinctValues() if family in "biuUST" else None
    return tallies.OneHot(field.shape[0]) if len(field.shape) == 1 and family in "biuf" else None


@dataclass(frozen=True)
class Storage:
    """The files or stores that hold a set. Each list names what occurs among them."""

    files: int
    disk_bytes: int
    formats: list[tuple[str, str]]
    """Each with its version."""
    compressions: list[str]

    def __str__(self) -> str:
        formats = [f"{name} {version}" for name, version in self.formats]
        return ", ".join([*formats, *(self.compressions or ["uncompressed"])])


def _storage(source: Source) -> Storage:
    leaves = dict.fromkeys(leaf.opened() for leaf in source.leaves())
    files = [leaf for leaf in leaves if isinstance(leaf, Stored)]
    codecs = {Codec(codec) for file in files for codec in np.unique(file.index.blocks.codecs)}
    return Storage(
        len(files),
        sum(file.stored_bytes() for file in files),
        sorted({(file.format, ".".join(map(str, file.version))) for file in files}),
        sorted({_COMPRESSIONS[codec] for codec in codecs - {Codec.RAW}}),
    )


@dataclass(frozen=True)
class Survey:
    schema: Schema
    length: int
    fields: list[FieldFigures]
    storage: Storage
    version: str | None
    number: int | None
    """The version's number, if the set is from one shard set."""

    @property
    def memory_bytes(self) -> int:
        return sum(figures.memory_bytes for figures in self.fields)


def survey(source: Source, *, with_values: bool, progress: Progress | None = None) -> Survey:
    """Without `with_values`, this reads only lengths, masks and what may be classes."""
    fields = [FieldFigures(field, source, with_values) for field in source.schema.fields]

    def keys() -> list[Key]:
        return [key for figures in fields for key in figures.needed_keys()]

    meter = Meter(progress, source.length)
    for rows in portions(source, keys()):
        table = take_arrays(source, rows, keys())
        for figures in fields:
            figures.add(rows, table)
        meter.advance(len(rows))
    numbers = [each.number for each in source.checkouts]
    number = numbers[0] if len(numbers) == 1 else None
    return Survey(
        source.schema, source.length, fields, _storage(source), version_of(source), number
    )
