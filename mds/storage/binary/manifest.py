"""Reading the chain of commits, and checking it before any data is exposed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Array, Ints
from mds.core.errors import CorruptFileError
from mds.core.rows import offsets_of
from mds.core.schema import Schema
from mds.core.sources.base import Access
from mds.storage.binary.records import (
    ALIGNMENT,
    BLOCK,
    END_MAGIC,
    HEADER_SIZE,
    PAGE_SIZE,
    PART,
    RUN,
    TRAILER_SIZE,
    UNPINNED,
    Header,
    Tables,
    Trailer,
)
from mds.storage.io.readers import ByteFile
from mds.storage.layout.codecs import Codec
from mds.storage.layout.errors import damaged, malformed, needs_upgrade, require
from mds.storage.layout.index import MAX_COUNT, BlockTable, Index, check_index
from mds.storage.layout.limits import Limits, check_limit
from mds.storage.layout.schema_json import decode_layouts, decode_schema
from mds.storage.read.blocks import checksum


class Commit(NamedTuple):
    trailer: Trailer
    tables: Tables


class Manifest(NamedTuple):
    schema: Schema
    commits: Sequence[Commit]

    @property
    def codecs(self) -> set[int]:
        """Those of its blocks, without the cost of an index. Each entry ends with its codec."""
        step = BLOCK.itemsize
        return set(b"".join(commit.tables.blocks[step - 1 :: step] for commit in self.commits))


class ManifestReader:
    """Reads from the end of a file towards its start, fetching some of what comes before."""

    def __init__(self, file: ByteFile, limits: Limits, look_behind: int = 4096) -> None:
        self._file, self._limits = file, limits
        self._look_behind = 256 << 10 if file.access == Access.NETWORK else look_behind
        self._window, self._window_start = b"", 0

    def _read(self, start: int, stop: int) -> bytes:
        if not self._window_start <= start <= stop <= self._window_start + len(self._window):
            self._window_start = max(0, min(start, stop - self._look_behind))
            self._window = self._file.read(self._window_start, stop - self._window_start)
            if self._window_start + len(self._window) < stop:
                raise self._file.cut_short(stop)
        return self._window[start - self._window_start : stop - self._window_start]

    def newest(self) -> tuple[Header, Trailer]:
        file = self._file
        # Take the size before the header. An appender pins the slots before the file grows, so if
        # they are unpinned, that size is still the end of the last commit.
        size = None if file.access == Access.NETWORK else file.size()
        header = Header.decode(file.read(0, HEADER_SIZE))
        slot = header.newest
        if slot.end >= MAX_COUNT:
            raise malformed("the header", f"a slot ends the file at byte {slot.end}")
        if slot != UNPINNED:
            if size is not None and file.size() < slot.end:
                raise file.cut_short(slot.end)
            trailer = self.trailer(slot.end)
            require(trailer.rows == slot.rows, "the header and the trailer count different rows")
        elif size is None:
            self._window = file.tail(self._look_behind)
            end = Trailer.decode(self._window[-TRAILER_SIZE:]).end
            self._window_start = end - len(self._window)
            require(0 <= self._window_start < MAX_COUNT, "a trailer is not where it says it is")
            trailer = self.trailer(end)
        else:
            trailer = self.trailer(size)
        return header, trailer

    def trailer(self, end: int, magic: bytes = END_MAGIC) -> Trailer:
        trailer = Trailer.decode(self._read(max(0, end - TRAILER_SIZE), end), magic)
        if trailer.end != end:
            raise damaged(
                f"the trailer for byte {trailer.end:,} is at {end:,}, so bytes were moved"
            )
        check_limit(self._limits, "examples", trailer.rows, "the number of examples")
        schema_end, own_schema = trailer.schema_offset + trailer.schema_size, end - TRAILER_SIZE
        in_order = (
            HEADER_SIZE <= trailer.start <= trailer.tables_start
            and trailer.schema_offset >= HEADER_SIZE
            and (
                schema_end == own_schema
                if trailer.schema_offset >= trailer.start
                else schema_end < trailer.start
            )
            and trailer.rows < MAX_COUNT
        )
        if not in_order:
            raise malformed("a trailer", "its offsets and sizes do not lie inside its commit")
        return trailer

    def schema_bytes(self, trailer: Trailer) -> bytes:
        check_limit(self._limits, "manifest_bytes", trailer.schema_size, "the size of the schema")
        data = self._read(trailer.schema_offset, trailer.schema_offset + trailer.schema_size)
        if checksum(data) != trailer.schema_checksum:
            self._file.check_unchanged()
            raise damaged("the schema fails its checksum")
        return data

    def schema(self, trailer: Trailer) -> Schema:
        return decode_schema(self.schema_bytes(trailer), self._limits)

    def chain(self, trailer: Trailer) -> Iterator[Trailer]:
        """Trailers from this one back to the first. Each step goes backwards, so it cannot loop."""
        while True:
            yield trailer
            if trailer.start == HEADER_SIZE:
                return
            expected, trailer = trailer.previous_digest, self.trailer(trailer.start)
            if trailer.digest != expected:
                raise damaged("a commit is not the one that the next was appended to")

    def has_distant_schema(self, trailer: Trailer) -> bool:
        """Whether a commit's schema has an earlier copy that no one damaged page can reach too."""
        schema_and_trailer = trailer.schema_size + TRAILER_SIZE
        with suppress(CorruptFileError):
            for earlier in self.chain(self.trailer(trailer.schema_offset + schema_and_trailer)):
                if earlier.schema_identity != trailer.schema_identity:
                    break
                if earlier.schema_offset + schema_and_trailer + PAGE_SIZE <= trailer.schema_offset:
                    return True
        return False

    def commit(self, trailer: Trailer) -> Commit:
        start, stop = trailer.tables_start, trailer.tables_end
        check_limit(self._limits, "manifest_bytes", stop - start, "the size of the manifest")
        return Commit(trailer, Tables.decode(self._read(start, stop), trailer))

    def commits(self, newest: Trailer) -> list[Commit]:
        """The whole chain, oldest first."""
        commits, size = [], newest.schema_size
        for trailer in self.chain(newest):
            size += sum(trailer.table_sizes) + TRAILER_SIZE
            check_limit(self._limits, "manifest_bytes", size, "the size of the manifest")
            commits.append(self.commit(trailer))
        return commits[::-1]


@dataclass(frozen=True)
class FileIndex:
    index: Index
    block_offsets: Ints
    """Each in its own file."""
    padding: Ints
    """`[2, runs]`: where the zeros before each run start, and where they stop."""
    commit_rows: Ints
    """The examples that each commit adds."""
    file_parts: Ints
    """Where each file's parts start, and where the last one's end."""


def checked_index(manifests: Sequence[Manifest], schema: Schema, limits: Limits) -> FileIndex:
    """As `build_index`, for files that must be whole."""
    found = build_index(manifests, schema, limits)
    totals = [[0, *(commit.trailer.rows for commit in each.commits)] for each in manifests]
    require(
        found.commit_rows.tolist() == [b - a for own in totals for a, b in pairwise(own)],
        "parts do not add up to the rows of their commit",
    )
    return found


def build_index(manifests: Sequence[Manifest], schema: Schema, limits: Limits) -> FileIndex:
    """Join the commits' tables into one index. All checks work on whole tables, to stay fast."""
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
    # The sum passes the bound long before it can overflow.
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
    """Check that the runs fill each commit in order, so that nothing overlaps or is left over."""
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
