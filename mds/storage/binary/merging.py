"""Adding sources to a commit as parts, copying their blocks undecoded where that is possible."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, islice, pairwise
from typing import NamedTuple, cast

import numpy as np

from mds.base.progress import Meter
from mds.base.threads import ordered_map
from mds.core.dtypes import Ints
from mds.core.merge.rows import becomes_text, needs_recoding
from mds.core.merge.schema import fits
from mds.core.rows import expand, offsets_of
from mds.core.schema import METADATA, Column, FieldSchema, Key, Schema
from mds.sources.base import Source
from mds.sources.merging import Concat, Converted
from mds.sources.selection import Selection
from mds.storage.binary.blocks import FileBlockReader
from mds.storage.binary.encoder import EncodedBlocks, Encoder
from mds.storage.binary.files import BinaryFile, MultiFile
from mds.storage.binary.records import BLOCK
from mds.storage.layout.codecs import Codec, Encoding
from mds.storage.layout.index import ArrayId, Index
from mds.storage.read.blocks import BlockError

# How many files are copied under one index. This bounds its memory.
_FILES_AT_ONCE = 1024


def add_merged(encoder: Encoder, sources: Sequence[Source], schema: Schema, meter: Meter) -> None:
    """Add sources whose merged schema is `schema`."""
    segments = (each.opened() for source in sources for each in source.inputs() if each.length)
    for copies, group in groupby(segments, partial(_can_copy, schema, encoder.encoding, {})):
        if copies:
            while files := list(islice(group, _FILES_AT_ONCE)):
                _copy_parts(encoder, cast(list[BinaryFile], files), schema, meter)
        else:
            others = list(group)
            encoder.add_source(Concat(others, _with_shortest_time_axes(schema, others)), meter)


def _can_copy(
    schema: Schema, encoding: Encoding, known: dict[Hashable, bool], file: Source
) -> bool:
    """Whether a source is a file whose blocks can be copied as they are.

    `known` caches the answer by schema and layouts, so that most files need no index for this.
    """
    if not isinstance(file, BinaryFile) or encoding.block_bytes:
        return False
    # A compressed file also has raw blocks, where compression did not help.
    if file.manifest.codecs - {Codec.RAW} != {encoding.codec} - {Codec.RAW}:
        return False
    kind = file.trailer.schema_identity, *{each.tables.layouts for each in file.manifest.commits}
    if kind not in known:
        known[kind] = all(
            fits(replace(layout[field.name], time_axis=field.time_axis), field)
            and not becomes_text(layout[field.name], field)
            for layout in file.index.layouts
            for field in schema.fields
        )
    return known[kind]


def _with_shortest_time_axes(schema: Schema, sources: Sequence[Source]) -> Schema:
    """`schema` with each time axis only as long as these sources need."""
    schemas = {id(source.schema): source.schema for source in sources}.values()
    fields = (_with_shape(f, max(each[f.name].shape for each in schemas)) for f in schema.fields)
    return replace(schema, fields=tuple(fields))


def _with_shape(field: FieldSchema, shape: tuple[int, ...]) -> FieldSchema:
    if shape == field.shape or field.mask is None or field.time_axis is None:
        return field
    mask = list(field.mask.shape)
    if mask:
        axis = field.time_axis - 1
        mask[axis if len(mask) == len(shape) else 0] = shape[axis]
    return replace(field, shape=shape, mask=Column(field.mask.dtype, tuple(mask)))


class _CopyPlan(NamedTuple):
    """How the parts of one layout are written."""

    layout: Schema
    actions: list[int | Key]
    """Each is the position of a run to copy, or a column to decode and write again."""


def _copy_parts(
    encoder: Encoder, files: Sequence[BinaryFile], schema: Schema, meter: Meter
) -> None:
    """Copy every block undecoded, except those of fields whose classes were renumbered."""
    multi_file = MultiFile(files, schema)
    parts = list(_planned_parts(multi_file, files))
    runs = [
        first + action
        for first, (*_, plan) in zip(multi_file.index.part_run_starts.tolist(), parts, strict=False)
        for action in plan.actions
        if isinstance(action, int)
    ]
    copier = _RunCopier(multi_file.block_reader, np.array(runs, np.int64))
    try:
        for file, rows, (layout, actions) in parts:
            with encoder.part(layout, len(rows)):
                for action in actions:
                    if isinstance(action, int):
                        copier.copy_next(encoder, meter)
                    else:
                        encoder.add_column(Converted(Selection(file, rows), layout), action, meter)
    except BlockError as error:
        multi_file.fail(error)
    copier.finish()


def _planned_parts(
    multi_file: MultiFile, files: Sequence[BinaryFile]
) -> Iterator[tuple[BinaryFile, range, _CopyPlan]]:
    """For each part: its file, its rows in that file, and how to write it."""
    index, plans = multi_file.index, dict[int, _CopyPlan]()
    layouts, starts = index.part_layouts.tolist(), index.part_row_starts.tolist()

    @cache  # Otherwise each file's field would build the table of all class codes again.
    def with_united_classes(bare: FieldSchema) -> FieldSchema:
        united = multi_file.schema[bare.name]
        return replace(bare, dtype=united.dtype, classes=united.classes)

    for file, (first, stop) in zip(files, pairwise(multi_file.file_parts.tolist()), strict=True):
        for part in range(first, stop):
            if (number := layouts[part]) not in plans:
                recoded = {
                    field.name: with_united_classes(replace(file.schema[field.name], classes=None))
                    for field in multi_file.schema.fields
                    if needs_recoding(file.schema[field.name], field)
                }
                plans[number] = _plan_copy(index, number, recoded)
            rows = range(starts[part] - starts[first], starts[part + 1] - starts[first])
            yield file, rows, plans[number]


def _plan_copy(index: Index, number: int, recoded: dict[str, FieldSchema]) -> _CopyPlan:
    stored, positions = index.layouts[number], index.layout_positions[number]
    fields = tuple(recoded.get(name) or stored[name] for name in index.schema)
    layout, actions = Schema(fields, stored.has_metadata), list[int | Key]()
    for key, column in layout.columns.items():
        if key != METADATA and key.field in recoded:
            actions.append(key)
        else:
            levels = column.depth, *range(column.depth)
            actions += [positions[ArrayId(key, level)] for level in levels]
    return _CopyPlan(layout, actions)


class _RunCopier:
    """Copies the given runs in order. It reads megabytes at a time, however short the runs are."""

    def __init__(self, block_reader: FileBlockReader, runs: Ints) -> None:
        index, table = block_reader.index, block_reader.index.blocks
        counts = np.diff(index.run_block_starts)[runs]
        blocks = expand(index.run_block_starts[runs], counts)
        columns = table.checksums, table.stored, table.decoded, table.codecs
        entries = np.rec.fromarrays([each[blocks] for each in columns], BLOCK)
        self._entries = entries.view(np.ndarray)
        self._stored = offsets_of(table.stored[blocks])
        self._decoded = offsets_of(table.decoded[blocks])
        edges = pairwise(offsets_of(counts).tolist())
        self._runs = zip(index.run_counts[runs].tolist(), edges, strict=True)

        def read(task: slice) -> tuple[slice, memoryview]:
            data = np.empty(table.stored[blocks[task]].sum(), np.uint8)
            block_reader.read_stored(blocks[task], data)
            return task, data.data

        self._reads = ordered_map(read, block_reader.split_into_tasks(blocks), threads=1)
        self._latest = slice(0, 0), memoryview(b"")

    def copy_next(self, encoder: Encoder, meter: Meter) -> None:
        count, (first, stop) = next(self._runs)
        size = self._stored.item(stop) - self._stored.item(first)
        encoder.add_run(count, size, self._pieces(first, stop), meter)

    def _pieces(self, first: int, stop: int) -> Iterator[EncodedBlocks]:
        stored, decoded = self._stored.item, self._decoded.item
        while first < stop:
            if first == self._latest[0].stop:
                self._latest = next(self._reads)
            task, data = self._latest
            last, origin = min(stop, task.stop), stored(task.start)
            own = data[stored(first) - origin : stored(last) - origin]
            yield EncodedBlocks(own, self._entries[first:last], decoded(last) - decoded(first))
            first = last

    def finish(self) -> None:
        """Let the reading thread end."""
        next(self._reads, None)
