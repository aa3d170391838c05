"""Finding the intact commits of a file whose header, chain of trailers or end is damaged."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NoReturn

from mds.base.errors import CorruptFileError, FormatError
from mds.base.threads import PORTION_BYTES
from mds.core.schema import Schema
from mds.sources.base import Access
from mds.storage.binary.blocks import FileBlockReader
from mds.storage.binary.file_index import FileIndex, build_index
from mds.storage.binary.manifest import Commit, Manifest, ManifestReader
from mds.storage.binary.records import (
    END_MAGIC,
    HEADER_SIZE,
    PAGE_SIZE,
    SPARE_MAGIC,
    Header,
    Slot,
    Trailer,
)
from mds.storage.io.readers import ByteFile
from mds.storage.read.context import ReadContext
from mds.storage.read.format import Salvage
from mds.storage.read.stored import Stored


def salvage(file: ByteFile, context: ReadContext) -> Salvage:
    reader, size = ManifestReader(file, context.limits), file.size()
    slot: Slot | None = None
    header_error: Exception | None = None
    try:
        slot = Header.decode(file.read(0, HEADER_SIZE)).newest
    except (CorruptFileError, FormatError) as error:
        header_error = error
    # Bytes past a pinned end were never committed, so ignore them.
    found = list(_trailers(file, reader, min(size, slot.end) if slot and slot.end else size))
    with_schema = next(_schemas(reader, found), None)
    if with_schema is None:
        if isinstance(header_error, FormatError):
            raise header_error
        raise CorruptFileError(
            "no whole manifest is left, and without one the blocks cannot be told apart",
            "restore the file from a copy",
        )
    # Skip the commits after the newest intact schema: they may use classes that it lacks.
    newest, schema = with_schema
    commits = [commit for copies in found[newest:] if (commit := _first_intact(reader, copies))]
    readable = list(_readable(commits[::-1], schema, file, context))
    last = found[0][0]
    # An appender pins the end before it writes, so an unpinned file has only one commit.
    is_last = last.end == size or (slot is not None and (slot.end or last.start == HEADER_SIZE))
    rows = max(slot.rows if slot else 0, last.rows)
    digest = last.hex_digest if last.end == size else None
    return Salvage(schema, readable, rows, not is_last, digest)


def _trailers(file: ByteFile, reader: ManifestReader, end: int) -> Iterator[list[Trailer]]:
    """For each commit, newest first: its trailer and its spare's, whichever are intact.

    Where the chain breaks, this searches backwards for the next trailer.
    """

    def at(position: int, magic: bytes) -> list[Trailer]:
        with suppress(CorruptFileError):
            return [reader.trailer(position, magic)] if position > HEADER_SIZE else []
        return []

    while end > HEADER_SIZE:
        if copies := at(end, END_MAGIC):
            spares = at(copies[0].tables_start - PAGE_SIZE, SPARE_MAGIC)
            copies += [spare for spare in spares if spare.start == copies[0].start]
        else:
            copies = at(end, SPARE_MAGIC)
        if copies:
            yield copies
        end = copies[0].start if copies else _previous_magic(file, end - 1)


def _previous_magic(file: ByteFile, end: int) -> int:
    """The offset just after the last trailer magic before `end`, or 0 if there is none."""
    step = 4096
    while end > HEADER_SIZE:
        start = max(0, end - step)
        data = file.read(start, end - start)
        if (found := max(data.rfind(END_MAGIC), data.rfind(SPARE_MAGIC))) >= 0:
            return start + found + len(END_MAGIC)
        end, step = start + len(END_MAGIC) - 1, min(2 * step, PORTION_BYTES)
    return 0


def _schemas(reader: ManifestReader, found: list[list[Trailer]]) -> Iterator[tuple[int, Schema]]:
    """For each schema with an intact copy: the position of its newest commit, and the schema."""
    copies: dict[tuple[int, int], dict[int, Trailer]] = {}
    for trailer in chain.from_iterable(found):
        copies.setdefault(trailer.schema_identity, {})[trailer.schema_offset] = trailer
    for number, (trailer, *_) in enumerate(found):
        for copy in copies.pop(trailer.schema_identity, {}).values():
            with suppress(CorruptFileError):
                yield number, reader.schema(copy)


def _first_intact(reader: ManifestReader, copies: list[Trailer]) -> Commit | None:
    for trailer in copies:
        with suppress(CorruptFileError):
            return reader.commit(trailer)
    return None


def _readable(
    commits: list[Commit], schema: Schema, file: ByteFile, context: ReadContext
) -> Iterator[tuple[int, Stored]]:
    """The commits as few sources, each with the number of its first row.

    If the commits are not all valid and consecutive, each half is tried on its own.
    """
    if not commits:
        return
    with suppress(CorruptFileError):
        file_index = build_index([Manifest(schema, commits)], schema, context.limits)
        source = _SalvagedCommits(file, file_index, context)
        first = commits[0].trailer.rows - int(file_index.commit_rows[0])
        if first >= 0 and first + source.length == commits[-1].trailer.rows:
            if source.length:
                yield first, source
            return
    if middle := len(commits) // 2:
        yield from _readable(commits[:middle], schema, file, context)
        yield from _readable(commits[middle:], schema, file, context)


class _SalvagedCommits(Stored):
    def __init__(self, file: ByteFile, file_index: FileIndex, context: ReadContext) -> None:
        self._block_reader = FileBlockReader(file, file_index, context)
        self.name, self.access, self.context = file.name, max(file.access, Access.DISK), context
        self.schema, self.length = file_index.index.schema, int(file_index.commit_rows.sum())

    def open_blocks(self) -> FileBlockReader:
        return self._block_reader

    def opener(self) -> NoReturn:
        raise TypeError("salvaged commits cannot be opened again")

    def stored_bytes(self) -> int:
        return int(self.index.blocks.stored.sum())
