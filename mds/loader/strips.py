"""How `shuffle="blocks"` divides a set into strips, and fetches a window of them ahead."""

import math
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple, cast

import numpy as np

from mds.base.errors import MdsError, warn
from mds.base.threads import LARGE_READ_BYTES
from mds.core.dtypes import Ints
from mds.core.ranges import Ranges
from mds.core.rows import as_array, expand, offsets_of
from mds.core.schema import Key
from mds.ops.views.packed import PackedRows
from mds.sources.base import Access, Source
from mds.sources.merging import Concat
from mds.sources.streaming import portions, row_bytes
from mds.storage.binary.encoder import usual_block_bytes
from mds.storage.layout.narrowing import saved_bytes
from mds.storage.zarr.store import ZarrStore, is_store

# Enough strips in a window to mix well, each long enough to use most of the blocks that it touches.
# Past the usual window, both their number and their length grow.
_STRIPS_IN_A_WINDOW, _USUAL_STRIP_BYTES = 32, 2 << 20
# A strip fetches about one block of each array beyond its own rows, so it is made this many times
# as long as those blocks. A window still keeps a few strips.
_STRIP_TO_BLOCKS, _FEWEST_STRIPS = 6, 4
# The size of a row is estimated from so many runs of so many rows, so that few shards are opened.
_SAMPLED_RUNS, _RUN_ROWS = 4, 256
# A window takes about this much for each row, however little the row itself does.
_LEAST_ROW_BYTES = 32


class Strips(NamedTuple):
    rows: int | Ints
    """The rows of each strip but the last; or the edges between strips."""
    row_bytes: int
    stretch: int
    """So many adjacent strips move as one. Only this depends on how the set is stored."""

    @classmethod
    def of(cls, source: Source, window_bytes: int) -> "Strips":
        size = max(_LEAST_ROW_BYTES, round(_stored_row_bytes(source)))
        longest = window_bytes // _STRIPS_IN_A_WINDOW
        rows: int | Ints = max(1, min(longest, math.isqrt(longest * _USUAL_STRIP_BYTES)) // size)
        strip_bytes = int(rows) * size
        if (edges := _edges_of_packing(source)) is not None and len(edges) > 2:
            rows, strip_bytes = edges, max(1, source.length * size // (len(edges) - 1))
        # A small window is asked for by those who have small blocks.
        wanted = _STRIP_TO_BLOCKS * _edge_bytes(source) * min(1, longest / _USUAL_STRIP_BYTES)
        most = window_bytes // _FEWEST_STRIPS // strip_bytes
        is_large = source.access == Access.NETWORK and source.length * size > window_bytes
        if is_large and wanted > window_bytes / _FEWEST_STRIPS:
            _warn_of_short_strips(source)
        return cls(rows, size, max(1, min(math.ceil(wanted / strip_bytes), most)))


def _warn_of_short_strips(source: Source) -> None:
    window = _FEWEST_STRIPS * _STRIP_TO_BLOCKS * _edge_bytes(source)
    warn(
        "this set has so many arrays that ranks will fetch much more than their share of it",
        f"open it with fewer fields, or pass window_bytes={window} and open it with "
        f"limits=mds.Limits(cache_bytes={4 * window})",
    )


def _edge_bytes(whole: Source) -> int:
    """A usual block of each array that is read, and what the first Zarr store's chunks add."""

    @cache
    def arrays(source: Source) -> int:
        if not any(each.expands_rows for each in source.walk()):
            return source.schema.array_count
        return (max if isinstance(source, Concat) else sum)(map(arrays, source.children()))

    store = next(filter(is_store, whole.leaves()), None)
    chunks = cast(ZarrStore, store.opened()).chunk_bytes() if store else []
    block = usual_block_bytes(arrays(whole))
    return arrays(whole) * block + sum(max(0, each - block) for each in chunks)


def _stored_row_bytes(whole: Source) -> float:
    """What a row costs to read, uncompressed, so that a set has one order in any format."""

    @cache
    def expands(source: Source) -> bool:
        return source.expands_rows or any(map(expands, source.children()))

    @cache
    def mean(source: Source) -> float:
        if not (source.length and expands(source)):
            return _sampled_row_bytes(source)
        if (base := source.as_selection()[0]) is not source:
            return mean(base)
        return sum(mean(child) * child.length for child in source.children()) / source.length

    return mean(whole)


def _sampled_row_bytes(source: Source) -> float:
    rows = np.arange(min(source.length, _SAMPLED_RUNS * _RUN_ROWS))
    if source.length > len(rows):
        middles = (2 * np.arange(_SAMPLED_RUNS) + 1) * source.length // (2 * _SAMPLED_RUNS)
        rows = expand(middles - _RUN_ROWS // 2, np.full(_SAMPLED_RUNS, _RUN_ROWS))
    total = int(row_bytes(source, source.schema.columns, rows).sum())
    return total // max(1, len(rows)) - saved_bytes(source.schema)


def _edges_of_packing(source: Source) -> Ints | None:
    """Packed rows draw on all of the strip that they were packed in, so it must not be cut."""
    if isinstance(source, PackedRows):
        return source.strip_edges
    if not any(isinstance(each, PackedRows) for each in source.walk()):
        return None
    base, rows = source.as_selection()
    if base is not source:
        edges, chosen = _edges_of_packing(base), as_array(rows)
        is_rising = edges is not None and (np.diff(chosen) >= 0).all()
        return np.unique(chosen.searchsorted(edges)) if is_rising else None  # type: ignore[arg-type]
    found = [_edges_of_packing(child) for child in source.children()]
    if isinstance(source, Concat):
        starts = offsets_of([child.length for child in source.children()])
        shifted = [e + start for e, start in zip(found, starts, strict=False) if e is not None]
        return np.unique(np.concatenate(shifted)) if len(shifted) == len(found) else None
    return next((e for e in found if e is not None and e[-1] == source.length), None)


def fetch_ahead(source: Source, window: Ranges, keys: Collection[Key]) -> None:
    """Read a window into the block cache, in far fewer requests than its batches would make."""
    with suppress(MdsError):  # The batch that needs those rows raises it again.
        for rows in portions(source, keys, expand(window.starts, window.counts), LARGE_READ_BYTES):
            with suppress(MdsError):
                source.take(rows, keys)
