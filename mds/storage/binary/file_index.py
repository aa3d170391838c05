"""Joining the tables of commits into one index, and checking it before any row is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.rows import offsets_of
from mds.core.schema import Schema
from mds.storage.binary.manifest import Commit, Manifest
from mds.storage.binary.records import (
    ALIGNMENT,
    BLOCK,
    PART,
    RUN,
)
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import needs_upgrade, require
from mds.storage.layout.index import MAX_COUNT, BlockTable, Index, check_index
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import decode_layouts


@dataclass(frozen=True)
class FileIndex:
    """An index, with where its blocks lie in one or more `.mds` files."""

    index: Index
    block_offsets: Ints
    """Where each block starts in the file that holds it."""
    padding: Ints
    """`[2, runs]`: where the zeros before each run start, and where they stop."""
    commit_rows: Ints
    """The examples that each commit adds."""
    file_parts: Ints
    """The number of each file's first part, and then the number of parts."""


def checked_index(manifests: Sequence[Manifest], schema: Schema, limits: Limits) -> FileIndex:
    """As `build_index`, and check that no commit is missing. A salvaged file may lack some."""
    found = build_index(manifests, schema, limits)
    totals = [[0, *(commit.trailer.rows for commit in each.commits)] for each in manifests]
    require(
        found.commit_rows.tolist() == [b - a for own in totals for a, b in pairwise(own)],
        "parts do not add up to the rows of their commit",
    )
    return found


def build_index(manifests: Sequence[Manifest], schema: Schema, limits: Limits) -> FileIndex:
    """Join the commits' tables into one index. The checks work on whole arrays, for speed."""
    commits = [commit for each in manifests for commit in each.commits]
    parts, runs, table = (
        np.frombuffer(b"".join(getattr(commit.tables, name) for commit in commits), dtype)
        for name, dtype in (("parts", PART), ("runs", RUN), ("blocks", BLOCK))
    )
    commit_parts, commit_runs, commit_blocks = (
        offsets_of([getattr(commit.trailer, name) for commit in commits])
        for name in ("parts", "runs", "blocks")
    )
    layouts, part_layouts = _layouts(manifests, parts["layout"], np.diff(commit_parts))
    require(parts["rows"] > 0, "a part has no rows")
    index = Index(
        schema,
        layouts,
        part_layouts,
        part_row_starts=_starts(parts["rows"]),
        part_run_starts=_starts(parts["runs"]),
        run_counts=_counts(runs["count"]),
        run_block_starts=_starts(runs["blocks"]),
        blocks=BlockTable(
            np.ascontiguousarray(table["checksum"]),
            table["stored"].astype(np.int64),
            table["decoded"].astype(np.int64),
            np.ascontiguousarray(table["codec"]),
        ),
    )
    require(index.part_run_starts[commit_parts] == commit_runs, "parts do not add up to the runs")
    require(
        index.run_block_starts[commit_runs] == commit_blocks, "runs do not add up to the blocks"
    )
    blocks = index.blocks
    if (codec := blocks.codecs.max(initial=0)) > Codec.LZ4:
        raise needs_upgrade(f"codec {codec}")
    require(
        (blocks.codecs != Codec.RAW) | (blocks.stored == blocks.decoded),
        "a raw block has two sizes",
    )
    require(blocks.decoded > 0, "a block claims a size that its stored bytes cannot have")
    check_index(index, limits)
    block_offsets, padding = _place_blocks(index, _counts(runs["offset"]), commits, commit_runs)
    commit_rows = np.diff(index.part_row_starts[commit_parts])
    file_parts = commit_parts[offsets_of([len(each.commits) for each in manifests])]
    return FileIndex(index, block_offsets, padding, commit_rows, file_parts)


def _counts(numbers: Array) -> Ints:
    require(numbers.max(initial=0) < MAX_COUNT, "a count or an offset is impossibly large")
    return numbers.astype(np.int64)


def _starts(numbers: Array) -> Ints:
    # A sum is refused for passing `MAX_COUNT` long before it could overflow.
    return _counts(offsets_of(_counts(numbers)))


def _layouts(
    manifests: Sequence[Manifest], numbers: Array, part_counts: Ints
) -> tuple[list[Schema], Ints]:
    """The layouts of all commits, each decoded once, and for each part the one that it uses."""
    layouts: list[Schema] = []
    known: dict[tuple[bytes, int], tuple[int, int]] = {}
    used = []
    for schema, commits in manifests:
        for commit in commits:
            if (key := (commit.tables.layouts, id(schema))) not in known:
                decoded = decode_layouts(commit.tables.layouts, schema)
                known[key] = len(layouts), len(decoded)
                layouts += decoded
            used.append(known[key])
    first, count = np.repeat(used, part_counts, axis=0).T
    require(numbers < count, "a part uses a layout that is not listed")
    return layouts, first + numbers


def _place_blocks(
    index: Index, run_offsets: Ints, commits: Sequence[Commit], commit_runs: Ints
) -> tuple[Ints, Ints]:
    """The offset of each block, and the padding before each run.

    This checks that the runs fill each commit in order, with no overlap and no bytes left over.
    """
    stored_before = offsets_of(index.blocks.stored)
    run_edges = stored_before[index.run_block_starts]
    run_ends = run_offsets + np.diff(run_edges)
    starts, data_ends = np.array([(c.trailer.start, c.trailer.tables_start) for c in commits]).T
    has_runs = np.diff(commit_runs) > 0
    previous_ends = np.concatenate([[0], run_ends])[:-1]
    previous_ends[commit_runs[:-1][has_runs]] = starts[has_runs]
    starts[has_runs] = run_ends[commit_runs[1:][has_runs] - 1]
    require(
        (run_offsets == previous_ends + -previous_ends % ALIGNMENT).all()
        & (starts == data_ends).all(),
        "runs overlap, leave a gap or pass the end of their commit",
    )
    shifts = np.repeat(run_offsets - run_edges[:-1], np.diff(index.run_block_starts))
    return stored_before[:-1] + shifts, np.stack([previous_ends, run_offsets])
