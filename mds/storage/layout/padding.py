"""Warning of a write that would be mostly padding."""

from collections import Counter

import numpy as np

from mds.core.display import format_bytes
from mds.core.errors import warn, worded
from mds.core.rows import Rows
from mds.core.schema import FieldSchema
from mds.core.sources.base import Access, Source

_QUIET_BYTES, _QUIET_SHARE, _SAMPLED_ROWS = 64 << 20, 0.9, 32


def warn_of_padding(source: Source) -> None:
    """A merge stores short rows short, but one part has all rows as long as the longest."""
    for field in _padded_fields(source) if source.access != Access.MEMORY else ():
        size = source.length * field.column.item_bytes
        if size >= _QUIET_BYTES and _padding_share(source, field) > _QUIET_SHARE:
            warn(
                f"field {field.name!r} will take {format_bytes(size)}, which is mostly padding, as "
                f"every row is written with the {field.steps:,} steps of the longest",
                worded(
                    "pass {}, leave out the long rows, or store the field as a Ragged",
                    'compression="zstd"',
                    "--compression zstd",
                ),
            )


class PaddingWatch:
    """The same for a `Writer`, which gets its padding a batch at a time. It warns once a field."""

    def __init__(self) -> None:
        self._bytes, self._padding_bytes = Counter[str](), Counter[str]()
        self._warned: set[str] = set()

    def note(self, batch: Source) -> None:
        for field in _padded_fields(batch) if batch.access == Access.MEMORY else ():
            name, size = field.name, batch.length * field.column.item_bytes
            if name in self._warned or not size:
                continue
            self._bytes[name] += size
            self._padding_bytes[name] += int(size * _padding_share(batch, field))
            total = self._bytes[name]
            if total >= _QUIET_BYTES and self._padding_bytes[name] > _QUIET_SHARE * total:
                self._warned.add(name)
                warn(
                    f"field {name!r} takes {format_bytes(total)} so far, which is mostly padding",
                    'to keep it ragged, append batches(pad=False); or pass compression="zstd"',
                )


def _padded_fields(source: Source) -> list[FieldSchema]:
    return [field for field in source.schema.fields if field.time_axis and field.masks_steps]


def _padding_share(source: Source, field: FieldSchema) -> float:
    """Of the steps, those after a row's last valid one. Rows that are not in memory are sampled."""
    rows: Rows = range(source.length)
    if source.access != Access.MEMORY:
        rows = np.linspace(0, source.length - 1, _SAMPLED_ROWS).astype(np.int64)
    mask = field.aligned_mask(source.take(rows, [field.mask_key])[field.mask_key], len(rows))
    valid = mask.any(axis=tuple(axis for axis in field.axes if axis != field.time_axis))
    return 1 - float(np.logical_or.accumulate(np.fliplr(valid), axis=1).mean())
