"""Warning of a write that would be mostly padding."""

import numpy as np

from mds.core.display import format_bytes
from mds.core.errors import warn, worded
from mds.core.sources.base import Access, Source

_QUIET_BYTES, _QUIET_SHARE, _SAMPLED_ROWS = 64 << 20, 0.9, 32


def warn_of_padding(source: Source) -> None:
    """A merge stores short rows short, but one part has all rows as long as the longest."""
    for field in source.schema.fields if source.access != Access.MEMORY else ():
        size = source.length * field.column.item_bytes
        if not (field.time_axis and field.masks_steps) or size < _QUIET_BYTES:
            continue
        rows = np.linspace(0, source.length - 1, _SAMPLED_ROWS).astype(np.int64)
        mask = field.aligned_mask(source.take(rows, [field.mask_key])[field.mask_key], len(rows))
        valid = mask.any(axis=tuple(axis for axis in field.axes if axis != field.time_axis))
        is_padding = ~np.logical_or.accumulate(np.fliplr(valid), axis=1)
        if is_padding.mean() > _QUIET_SHARE:
            warn(
                f"field {field.name!r} will take {format_bytes(size)}, which is mostly padding, as "
                f"every row is written with the {is_padding.shape[1]:,} steps of the longest",
                worded(
                    "pass {}, leave out the long rows, or store the field as a Ragged",
                    'compression="zstd"',
                    "--compression zstd",
                ),
            )
