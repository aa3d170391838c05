"""Finding the commits of a file whose header, chain or end is gone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, NoReturn

from mds.core.errors import CorruptFileError, FormatError
from mds.core.schema import Schema
from mds.core.threads import CHUNK_BYTES
from mds.storage.binary.manifest import Commit, Manifest, ManifestReader, build_manifest
from mds.storage.binary.reader import FileBlocks
from mds.storage.binary.records import END_MAGIC, HEADER_SIZE, UNPINNED, Header, Slot, Trailer
from mds.storage.cache import Session
from mds.storage.files import ByteFile
from mds.storage.stored import Stored


class Salvage(NamedTuple):
    schema: Schema
    stretches: list[tuple[int, Stored]]
    """Each run of readable commits, with the number of its first row."""
    rows: int
    tail_unknown: bool


def salvage(file: ByteFile, session: Session) -> Salvage:
    reader, size = ManifestReader(file, session.limits), file.size()
    slot: Slot = UNPINNED
    header_error: Exception | None = None
    try:
        slot = Header.decode(file.read(0, HEADER_SIZE)).newest
    except (CorruptFileError, FormatError) as error:
        header_error = error
    # Bytes past a pinned end were never committed, so they are not the set's.
    trailers = list(_trailers(file, reader, min(size, slot.end or size)))
    found = next(_schemas(reader, trailers), None)
    if found is None:
        if isinstance(header_error, FormatError):
            raise header_error
        raise CorruptFileError(
            "no whole manifest is left, and without one the blocks cannot be told apart; "
            "restore the file from a copy"
        )
    # Commits after the newest whole schema may use classes that it does not name.
    newest, schema = found
    commits = []
    for trailer in reversed(trailers[newest:]):
        with suppress(CorruptFileError):
            commits.append(reader.commit(trailer))
    stretches = list(_stretches(commits, schema, file, session))
    tail_unknown = slot == UNPINNED and trailers[0].end != size
    return Salvage(schema, stretches, max(slot.rows, trailers[0].rows), tail_unknown)


def _trailers(file: ByteFile, reader: ManifestReader, end: int) -> Iterator[Trailer]:
    """Newest first. Where the chain breaks, search backwards for the next trailer."""
    while end > HEADER_SIZE:
        try:
            trailer = reader.trailer(end)
        except CorruptFileError:
            end = _previous_magic(file, end - 1)
        else:
            yield trailer
            end = trailer.start


def _previous_magic(file: ByteFile, end: int) -> int:
    """Where the last end magic before `end` stops, or 0."""
    step = 4096
    while end > HEADER_SIZE:
        start = max(0, end - step)
        if (found := file.read(start, end - start).rfind(END_MAGIC)) >= 0:
            return start + found + len(END_MAGIC)
        end, step = start + len(END_MAGIC) - 1, min(2 * step, CHUNK_BYTES)
    return 0


def _schemas(reader: ManifestReader, trailers: list[Trailer]) -> Iterator[tuple[int, Schema]]:
    for number, trailer in enumerate(trailers):
        with suppress(CorruptFileError):
            yield number, reader.schema(trailer)


def _stretches(
    commits: list[Commit], schema: Schema, file: ByteFile, session: Session
) -> Iterator[tuple[int, Stored]]:
    """As few sources as will do: halve the commits until each half is whole and has no gap."""
    if not commits:
        return
    with suppress(CorruptFileError):
        manifest = build_manifest(commits, schema, session.limits)
        source = _Commits(file, manifest, session)
        first = commits[0].trailer.rows - int(manifest.commit_rows[0])
        if first >= 0 and first + source.length == commits[-1].trailer.rows:
            yield from [(first, source)] if source.length else []
            return
    if middle := len(commits) // 2:
        yield from _stretches(commits[:middle], schema, file, session)
        yield from _stretches(commits[middle:], schema, file, session)


class _Commits(Stored):
    def __init__(self, file: ByteFile, manifest: Manifest, session: Session) -> None:
        self._store = FileBlocks(file, manifest, session)
        self.name, self.access, self.session = file.name, file.access, session
        self.schema, self.length = manifest.index.schema, int(manifest.commit_rows.sum())

    def open_store(self) -> FileBlocks:
        return self._store

    def opener(self) -> NoReturn:
        raise TypeError("salvaged commits cannot be opened again")

    def stored_bytes(self) -> int:
        return int(self.index.blocks.stored.sum())
