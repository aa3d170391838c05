"""The index: a manifest in memory. Each part has a run for each array, and runs hold blocks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mds.base.cached import cached
from mds.core.dtypes import INT64, Array, Ints, is_string
from mds.core.merge.schema import fits
from mds.core.rows import expand, offsets_of
from mds.core.schema import Column, FieldSchema, Key, Schema
from mds.storage.layout.codecs import MAX_EXPANSION
from mds.storage.layout.errors import malformed, require
from mds.storage.layout.limits import Limits, check_limit

# Counts below this can be added and scaled without overflow.
MAX_COUNT = 1 << 48


class ArrayId(NamedTuple):
    """One stored array of a column: its offsets at `level`, or its items at `level == depth`."""

    key: Key
    level: int


def arrays_of(schema: Schema) -> dict[ArrayId, Column]:
    """The arrays of a part in stored order: for each column its items, then its offsets."""
    arrays = {}
    for key, column in schema.columns.items():
        arrays[ArrayId(key, column.depth)] = Column(column.dtype, column.shape)
        arrays.update({ArrayId(key, level): Column(INT64, ()) for level in range(column.depth)})
    return arrays


@dataclass(frozen=True)
class BlockTable:
    """For each block: its checksum, its stored and decoded sizes, and its codec."""

    checksums: Array
    stored: Ints
    decoded: Ints
    codecs: Array


@dataclass(frozen=True)
class Index:
    """The parts, runs and blocks of a set, as flat arrays.

    Arrays named `*_starts` work as offsets do. So part `i` owns the runs from `part_run_starts[i]`
    up to `part_run_starts[i + 1]`.
    """

    schema: Schema
    layouts: list[Schema]
    part_layouts: Ints
    part_row_starts: Ints
    part_run_starts: Ints
    run_counts: Ints
    run_block_starts: Ints
    blocks: BlockTable

    @cached
    def layout_positions(self) -> list[dict[ArrayId, int]]:
        """For each layout, the position of each array among a part's runs."""
        return [{array: i for i, array in enumerate(arrays_of(each))} for each in self.layouts]

    def runs_of(self, array: ArrayId) -> Ints:
        """For each part, the run that holds `array`, or -1."""
        positions = [each.get(array, -1) for each in self.layout_positions]
        own = np.array(positions, np.int64)[self.part_layouts]
        return np.where(own < 0, -1, self.part_run_starts[:-1] + own)

    def owner(self, block: int) -> tuple[int, ArrayId | None]:
        """The part and the array that a block belongs to. An extension's block has no array."""
        run = int(self.run_block_starts.searchsorted(block, "right")) - 1
        part = int(self.part_run_starts.searchsorted(run, "right")) - 1
        arrays = list(arrays_of(self.layouts[self.part_layouts[part]]))
        position = run - int(self.part_run_starts[part])
        return part, arrays[position] if position < len(arrays) else None


def check_index(index: Index, limits: Limits) -> None:
    """Check that each part has the runs that its layout needs, and that their sizes agree."""
    blocks = index.blocks
    check_limit(limits, "block_bytes", int(blocks.decoded.max(initial=0)), "the size of a block")
    require(
        blocks.decoded <= blocks.stored * MAX_EXPANSION,
        "a block claims a size that its stored bytes cannot have",
    )
    # For each array of each layout: its item's size, its level, and whether it holds offsets.
    arrays = [
        [
            (column.item_bytes, level, level < layout.columns[key].depth)
            for (key, level), column in arrays_of(layout).items()
        ]
        for layout in index.layouts
    ]
    first_array = offsets_of([len(each) for each in arrays])
    wanted = np.diff(first_array)[index.part_layouts]
    require(np.diff(index.part_run_starts) >= wanted, "a part has too few runs")
    runs = expand(index.part_run_starts[:-1], wanted)
    table = np.array([array for each in arrays for array in each], np.int64).reshape(-1, 3)
    item_bytes, level, is_offsets = table[expand(first_array[index.part_layouts], wanted)].T
    counts, rows = index.run_counts[runs], np.repeat(np.diff(index.part_row_starts), wanted)
    require(
        np.where(level == 0, counts == rows + is_offsets, counts >= is_offsets),
        "a run has another number of rows than its part",
    )
    ends = offsets_of(blocks.decoded)[index.run_block_starts]
    sizes = np.diff(ends)[runs]
    require(
        np.where(item_bytes == 0, sizes == 0, sizes // np.maximum(item_bytes, 1) == counts),
        "the blocks of a run do not add up to its rows",
    )
    units = np.ones(len(index.run_counts), np.int64)
    units[runs] = np.maximum(item_bytes, 1)
    require(
        blocks.decoded % np.repeat(units, np.diff(index.run_block_starts)) == 0,
        "a block does not hold whole rows",
    )
    for field in index.schema.ragged_fields:
        _check_itemless(index, field)


def check_schema_is_stored(index: Index) -> None:
    """Refuse a field that is larger in the schema than in every part.

    Otherwise a tiny file could make a reader allocate any amount of padding.
    """
    layouts = [index.layouts[used] for used in np.unique(index.part_layouts)]
    for field in index.schema.fields if layouts else ():
        stored = [layout[field.name] for layout in layouts]
        wide = field.dtype.kind not in "US" or any(each.dtype == field.dtype for each in stored)
        if not wide or all(each.shape != field.shape for each in stored):
            raise malformed("the manifest", f"no part holds field {field.name!r} as {field.column}")


def _check_itemless(index: Index, field: FieldSchema) -> None:
    """Check that a part whose type does not fit this ragged field has no items."""
    for number, layout in enumerate(index.layouts):
        if not fits(part := layout[field.name], field):
            # The array below the ragged levels: items, or the offsets of strings.
            runs = index.runs_of(ArrayId(field.values_key, field.depth))
            require(
                index.run_counts[runs[index.part_layouts == number]] == is_string(part.dtype),
                f"field {field.name!r}: {part.column} does not merge to {field.column}",
            )
