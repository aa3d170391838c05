"""Adding sources to a commit as parts, copying their blocks undecoded where that is possible."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import cast

import numpy as np

from mds.core.merge.convert import becomes_text, needs_recoding
from mds.core.merge.schema import fits
from mds.core.progress import Meter
from mds.core.schema import METADATA, Column, FieldSchema, Schema
from mds.core.sources.base import Source
from mds.core.sources.concat import Concat
from mds.core.sources.converted import Converted
from mds.core.sources.selection import Selection
from mds.core.threads import ordered_map
from mds.storage.binary.encoder import Encoded, Encoder
from mds.storage.binary.reader import BinaryFile
from mds.storage.binary.records import BLOCK
from mds.storage.layout.codecs import Codec, Encoding
from mds.storage.layout.index import ArrayId
from mds.storage.read.blocks import BlockError


def add_merged(encoder: Encoder, sources: Sequence[Source], schema: Schema, meter: Meter) -> None:
    """Add sources that have been resolved to `schema`."""
    segments = (each.opened() for source in sources for each in source.segments() if each.length)
    for copies, group in groupby(segments, lambda each: _can_copy(each, schema, encoder.encoding)):
        if copies:
            for file in group:
                _copy_parts(encoder, cast(BinaryFile, file), schema, meter)
        else:
            others = list(group)
            encoder.add_source(Concat(others, _shortened(schema, others)), meter)


def _can_copy(source: Source, schema: Schema, encoding: Encoding) -> bool:
    if not isinstance(source, BinaryFile) or encoding.block_bytes:
        return False
    # A compressed file also has raw blocks, where compression did not help.
    used = set(np.unique(source.index.blocks.codecs).tolist())
    return used - {Codec.RAW} == {encoding.codec} - {Codec.RAW} and all(
        fits(replace(layout[field.name], time_axis=field.time_axis), field)
        and not becomes_text(layout[field.name], field)
        for layout in source.index.layouts
        for field in schema.fields
    )


def _shortened(schema: Schema, sources: Sequence[Source]) -> Schema:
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


def _copy_parts(encoder: Encoder, file: BinaryFile, schema: Schema, meter: Meter) -> None:
    # Every block is copied as it is, except for codes whose classes have been renumbered.
    recoded = {
        field.name: replace(file.schema[field.name], dtype=field.dtype, classes=field.classes)
        for field in schema.fields
        if needs_recoding(file.schema[field.name], field)
    }
    index = file.index
    for part, layout_number in enumerate(index.part_layouts.tolist()):
        stored, positions = index.layouts[layout_number], index.layout_positions[layout_number]
        fields = tuple(recoded.get(name) or stored[name] for name in schema)
        layout = Schema(fields, stored.has_metadata)
        rows = range(*index.part_row_starts[part : part + 2].tolist())
        with encoder.part(layout, len(rows)):
            for key in layout.columns:
                if key != METADATA and key.field in recoded:
                    encoder.add_column(Converted(Selection(file, rows), layout), key, meter)
                    continue
                depth = stored.columns[key].depth
                for level in (depth, *range(depth)):
                    run = index.part_run_starts[part] + positions[ArrayId(key, level)]
                    _copy_run(encoder, file, int(run), meter)


def _copy_run(encoder: Encoder, file: BinaryFile, run: int, meter: Meter) -> None:
    block_reader, table = file.block_reader, file.index.blocks
    blocks = np.arange(*file.index.run_block_starts[run : run + 2])

    def read(task: slice) -> Encoded:
        some = blocks[task]
        data = np.empty(table.stored[some].sum(), np.uint8)
        block_reader.read_stored(some, data)
        columns = table.checksums, table.stored, table.decoded, table.codecs
        entries = np.rec.fromarrays([each[some] for each in columns], dtype=BLOCK)
        return Encoded(data.data, entries, int(table.decoded[some].sum()))

    try:
        pieces = ordered_map(read, block_reader.tasks(blocks), threads=1)
        encoder.add_run(
            int(file.index.run_counts[run]), int(table.stored[blocks].sum()), pieces, meter
        )
    except BlockError as error:
        file.fail(error)
