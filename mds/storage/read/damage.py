"""Finding the rows that damaged blocks make unreadable, and reporting them."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mds.base.errors import CorruptFileError
from mds.core.display import counted, format_rows
from mds.core.dtypes import INT64, Ints
from mds.core.ranges import Ranges
from mds.core.rows import as_array, in_steps, offsets_of
from mds.core.schema import Key
from mds.core.spans import gather
from mds.storage.read.blocks import BlockError
from mds.storage.read.stored_array import StoredArrays


def lost_rows(arrays: StoredArrays, blocks: Iterable[int]) -> dict[Key, list[range]]:
    """For each column, the rows that need any of these blocks."""
    damaged = np.array(list(blocks), np.int64)
    owners = {
        (part, array.key): None
        for part, array in map(arrays.block_reader.index.owner, damaged)
        if array
    }
    lost: dict[Key, list[range]] = {}
    for part, key in owners:
        lost.setdefault(key, []).extend(_lost_in_part(arrays, part, key, damaged))
    return {key: Ranges.covering(map(Ranges.of, rows)).as_list() for key, rows in lost.items()}


def _lost_in_part(arrays: StoredArrays, part: int, key: Key, damaged: Ints) -> Iterator[range]:
    """A ragged row is lost if it needs a damaged block at any level, so follow its offsets down."""
    index = arrays.block_reader.index
    column = index.layouts[index.part_layouts[part]].columns[key]
    first, stop = arrays.row_starts[part : part + 2].tolist()
    if not column.depth:
        array = arrays[key, 0]
        rows = ((array.edges - array.part_starts[part]) // column.item_bytes + first).tolist()
        for position in np.flatnonzero(np.isin(array.blocks, damaged)):
            yield range(max(first, rows[position]), min(stop, rows[position + 1]))
        return
    levels = [arrays[key, level] for level in range(column.depth + 1)]
    damaged_before = [offsets_of(np.isin(array.blocks, damaged)) for array in levels]
    for window in in_steps(range(first, stop), 1 << 18):
        intact = as_array(window)
        low, high = intact - first, intact - first + 1
        for level, array in enumerate(levels):
            is_offsets = level < column.depth
            size = INT64.itemsize if is_offsets else column.item_bytes
            starts, stops = (array.part_starts[part] + each * size for each in (low, high))
            ends = stops + size * is_offsets
            before = damaged_before[level][array.edges[1:].searchsorted(starts, "right")]
            through = damaged_before[level][array.edges[:-1].searchsorted(ends, "left")]
            hit = (through > before) & (ends > starts)
            yield from _ranges(intact[hit])
            intact = intact[~hit]
            if is_offsets:
                low, high = (
                    gather(*array.locate(part, each[~hit], size), size).view(INT64)
                    for each in (starts, stops)
                )
                # Clip malformed offsets. Reading their rows reports them.
                most = levels[level + 1].counts[part] - (level + 1 < column.depth)
                low = low.clip(0, most)
                high = high.clip(low, most)


def _ranges(rows: Ints) -> Iterator[range]:
    for adjacent in np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1) if len(rows) else ():
        yield range(adjacent[0], adjacent[-1] + 1)


def to_error(name: str, arrays: StoredArrays, errors: Sequence[BlockError]) -> CorruptFileError:
    """The error that names the damaged fields and rows. Raises if the set was replaced instead."""
    block_reader, errors = arrays.block_reader, list(errors)
    block_reader.check_unchanged()
    while True:
        try:
            lost = lost_rows(arrays, (error.block for error in errors))
            break
        except BlockError as also_damaged:
            errors.append(also_damaged)
    what = "; ".join(f"{key}, {format_rows(rows)}" for key, rows in list(lost.items())[:8])
    what = what or "the spare manifest or an extension, though the data is whole"
    others = f", as do {counted(len(errors) - 1, 'other')}" if len(errors) > 1 else ""
    return CorruptFileError(
        f"{name}: damage in {what}: {block_reader.describe(errors[0].block)} "
        f"{errors[0].problem}{others}",
        "restore it from a copy, or save the rest with `mds recover`",
    )
