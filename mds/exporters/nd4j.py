"""From a set to a file that ND4J's `MultiDataSet.load` reads."""

import math
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mds.base.arguments import checked
from mds.base.errors import concerning, warn
from mds.base.progress import Meter, Progress
from mds.base.threads import PORTION_BYTES
from mds.core import messagepack
from mds.core.dtypes import Array, DType
from mds.core.schema import METADATA, FieldSchema, Role, Shape
from mds.dataset.sets import DataSet, source_of
from mds.exporters.java import encode_list
from mds.importers.nd4j.layout import (
    METADATA_MARKER,
    check_holds,
    could_be_placeholder,
    encode_elements,
    encode_header,
)
from mds.sources import streaming
from mds.sources.base import Source
from mds.sources.memory import check_unaltered, read_padded
from mds.storage.io.locations import Location
from mds.storage.io.sinks import Sink
from mds.storage.io.targets import Target, require_file_name, to_location
from mds.storage.save import check_replaceable

_ROLES: tuple[Role, ...] = ("feature", "label")
_NAMES_SHOWN = 8
# Metadata is encoded an item at a time, which is slow, so its portions are small.
_METADATA_BYTES = 256 << 10


class _Outgoing(NamedTuple):
    """An array to write. Its portions are read only as they are written."""

    dtype: DType
    shape: Shape
    portions: Iterable[Array]


@checked
def write_nd4j(ds: DataSet, target: Target, *, progress: Progress | None = None) -> None:
    """Write a set, lazy or not, for `MultiDataSet.load` in ND4J 1.0.0-beta4 or later.

    Series of rank 3 are written time last, and ragged fields padded. One warning lists all that
    the format cannot hold.

    Args:
        target: A path or a URL, which is replaced all or nothing, or a binary file object.
        progress: Called with the bytes of arrays and metadata that are written, and those in all.
    """
    location = to_location(target)
    require_file_name(target)
    write_location(source_of(ds), location, progress)


def write_location(source: Source, location: Location, progress: Progress | None) -> None:
    location.require_writable()
    check_replaceable(source, location)
    check_unaltered(source)
    plan = _Plan(source)
    if plan.changes:
        warn(f"ND4J's format cannot hold all of this set: {plan.summary()}")
    total = plan.total_bytes() if progress else 0
    with Meter(progress, total, throttled=True) as meter, location.replacing(sync=True) as sink:
        plan.write(sink, meter)
        meter.finish()  # While cancelling still leaves the old file.


class _Plan:
    """What will be written. Every refusal and warning comes before the first byte."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.changes: dict[str, list[str]] = {}
        values, masks = zip(*map(self._group, _ROLES), strict=True)
        self._groups: list[list[_Outgoing]] = [*values, *masks]
        for name in source.schema.attrs:
            self._note("attrs are dropped", name)

    def _note(self, change: str, name: str) -> None:
        self.changes.setdefault(change, []).append(f"{name!r:.40}")

    def summary(self) -> str:
        return "; ".join(
            f"{change} ({', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)})"
            for change, names in self.changes.items()
        )

    def _group(self, role: Role) -> tuple[list[_Outgoing], list[_Outgoing]]:
        fields = self._source.schema.by_role[role].values()
        # ND4J's own mark for a missing mask loads as a real mask of -1 in a new JVM.
        needs_masks = any(field.mask or field.depth for field in fields)
        arrays, masks = [], []
        for position, field in enumerate(fields):
            with concerning(f"field {field.name!r}"):
                check_holds(field.column)
            if field.name != f"{role}s_{position}":
                self._note("names become positions", field.name)
            self._note_options(field)
            field, values, mask = self._dense(field)
            arrays.append(self._values(field, values))
            if needs_masks:
                masks.append(self._mask(field, mask))
        return arrays, masks

    def _dense(self, field: FieldSchema) -> tuple[FieldSchema, Iterable[Array], Iterable[Array]]:
        """The field with no ragged axis, its values, and its mask if it has one."""
        source = self._source
        if not field.depth:
            masks = streaming.stream(source, field.mask_key) if field.mask else ()
            return field, streaming.stream(source, field.values_key), masks
        self._note("ragged rows are padded and masked", field.name)
        values, mask = read_padded(source, range(source.length), field)
        return field.padded(values, mask), [values], [mask]

    def _note_options(self, field: FieldSchema) -> None:
        if field.classes is not None:
            self._note("class names are dropped", field.name)
        if field.pad_bytes is not None:
            self._note("pad_value is dropped", field.name)
        if field.time_axis is not None and not _is_series(field):
            self._note("time_axis is dropped, as the rank is not 3", field.name)

    def _values(self, field: FieldSchema, portions: Iterable[Array]) -> _Outgoing:
        shape = (self._source.length, *_time_last(field, field.shape))
        return _Outgoing(field.dtype, shape, (_portion_time_last(field, each) for each in portions))

    def _mask(self, field: FieldSchema, portions: Iterable[Array]) -> _Outgoing:
        length = self._source.length
        if field.mask is None:
            self._note("a mask of ones is added, as a neighbour has a mask", field.name)
            shape = (length, *[1] * len(field.shape))
            mask = _Outgoing(np.dtype(np.float32), shape, [np.ones(shape, np.float32)])
        else:
            mask = _Outgoing(field.mask.dtype, (length, *field.mask.shape), portions)
        if _is_series(field):
            mask = self._series_mask(field, mask)
        if could_be_placeholder(mask.dtype, mask.shape):
            (only,) = mask.portions
            if only.item() == -1:
                self._note("a mask that is a single -1 stands for no mask", field.name)
            mask = mask._replace(portions=[only])
        return mask

    def _series_mask(self, field: FieldSchema, mask: _Outgoing) -> _Outgoing:
        """ND4J does not broadcast the mask of a series: it takes `[N, T]` or `[N, C, T]`."""
        axes, (channels, steps) = field.mask_axes(), _time_last(field, field.shape)
        is_full = field.mask is not None and field.mask.shape == field.shape
        shape = (channels, steps) if is_full or _time_last(field, axes)[0] != 1 else (steps,)
        if field.mask and not is_full and field.mask.shape != (steps,):
            self._note("the mask of a series is spread to [N, T] or [N, C, T]", field.name)
        turned = (
            _portion_time_last(field, each.reshape(len(each), *axes)) for each in mask.portions
        )
        portions = (np.broadcast_to(each, (len(each), *(1, *shape)[-2:])) for each in turned)
        return _Outgoing(mask.dtype, (mask.shape[0], *shape), portions)

    def total_bytes(self) -> int:
        """Metadata counts by its size in the set, since its size in Java's form is not known."""
        source, arrays = self._source, chain.from_iterable(self._groups)
        metadata = streaming.column_bytes(source, METADATA) if source.schema.has_metadata else 0
        return metadata + sum(math.prod(each.shape) * each.dtype.itemsize for each in arrays)

    def write(self, sink: Sink, meter: Meter) -> None:
        source = self._source
        sink.write(struct.pack(">4i", *map(len, self._groups)))
        for group in self._groups:
            for array in group:
                sink.write(encode_header(array.dtype, array.shape))
                for portion in array.portions:
                    for rows in _in_pieces(portion):
                        sink.write(encode_elements(rows))
                        meter.advance(rows.nbytes)
        if source.schema.has_metadata:
            sink.write(METADATA_MARKER)
            for piece in encode_list(source.length, self._metadata(meter)):
                sink.write(piece)

    def _metadata(self, meter: Meter) -> Iterator[list[Any]]:
        for rows in streaming.portions(self._source, [METADATA], budget=_METADATA_BYTES):
            encoded = self._source.take(rows, [METADATA])[METADATA]
            yield messagepack.decode_items(encoded)
            meter.advance(encoded.nbytes)


def _is_series(field: FieldSchema) -> bool:
    return len(field.shape) == 2


def _is_time_first(field: FieldSchema) -> bool:
    return _is_series(field) and field.time_axis == 1


def _time_last(field: FieldSchema, shape: Shape) -> Shape:
    return shape[::-1] if _is_time_first(field) else shape


def _portion_time_last(field: FieldSchema, portion: Array) -> Array:
    return portion.swapaxes(1, 2) if _is_time_first(field) else portion


def _in_pieces(portion: Array) -> Iterator[Array]:
    """Encoding copies, so a padded field or a spread mask goes a few megabytes at a time."""
    step = max(1, PORTION_BYTES // max(1, portion[:1].nbytes))
    return (portion[start : start + step] for start in range(0, len(portion), step))
