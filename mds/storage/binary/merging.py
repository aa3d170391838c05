"""Adding sources to a commit as parts, copying their blocks undecoded where that is possible."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import cast

from mds.base.progress import Meter
from mds.core.merge.convert import becomes_text
from mds.core.merge.schema import fits
from mds.core.schema import Column, FieldSchema, Schema
from mds.sources.base import Source
from mds.sources.concat import Concat
from mds.storage.binary.block_copy import copy_parts
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.reader import BinaryFile
from mds.storage.layout.codecs import Codec, Encoding

# Bounds the memory of their index.
_FILES_AT_ONCE = 1024


def add_merged(encoder: Encoder, sources: Sequence[Source], schema: Schema, meter: Meter) -> None:
    """Add sources that have been resolved to `schema`."""
    segments = (each.opened() for source in sources for each in source.segments() if each.length)
    for copies, group in groupby(segments, partial(_can_copy, schema, encoder.encoding, {})):
        if copies:
            while files := list(islice(group, _FILES_AT_ONCE)):
                copy_parts(encoder, cast(list[BinaryFile], files), schema, meter)
        else:
            others = list(group)
            encoder.add_source(Concat(others, _shortened(schema, others)), meter)


def _can_copy(
    schema: Schema, encoding: Encoding, known: dict[Hashable, bool], file: Source
) -> bool:
    """`known` keeps the answers for files of one schema and layout, which need no index then."""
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
