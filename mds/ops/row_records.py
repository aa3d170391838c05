"""Telling whether a source has the rows that it had before, without reading them all."""

from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from typing import Annotated

import msgspec
import numpy as np
import xxhash

from mds.base.cached import cached
from mds.base.errors import CorruptFileError
from mds.core.dtypes import Ints, as_bytes
from mds.core.rows import as_array, in_steps, offsets_of
from mds.core.schema import Schema
from mds.ops.identity import digest_of_fields, identity, summary, version_of
from mds.sampling.states import StoredCount
from mds.sources.base import ROWS_AT_ONCE, Source
from mds.sources.checkouts import Checkouts, all_of
from mds.sources.compare import fingerprint
from mds.sources.flattening import Flattened
from mds.sources.memory import Memory
from mds.sources.selection import Selection
from mds.sources.side_by_side import with_schema
from mds.sources.streaming import total_bytes
from mds.storage.read.deferred import Deferred
from mds.storage.rowmaps.snapshot import Snapshot

# The sample has a run of rows at the start of each file, and at this many evenly spaced places.
_EVEN_PLACES, _RUN_ROWS, _RUN_BYTES = 9, 8, 64 << 10
_MOST_PLACES = 10**7
# Larger arrays may be maps of a disk, so they are sampled as files are.
_MOST_HASHED_BYTES = 4 << 30


class RowRecord(msgspec.Struct):
    """What a state keeps of a set's rows, so that it is not resumed on others."""

    length: StoredCount
    base: str | None
    """A digest of the files or arrays that the rows are chosen from."""
    order: str
    """A digest of which of their rows are chosen."""
    is_content: bool
    """Whether `base` is a digest of the rows' values, and so equal for all equal sets."""
    gaps: list[tuple[StoredCount, StoredCount]]
    """The distances between the sampled places, from row 0, each with how often it repeats."""
    run: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    """The rows that are sampled at each place."""
    sample: str | None
    """Their fingerprint, unless they could not be read."""

    def __post_init__(self) -> None:
        if sum(times for _, times in self.gaps) > _MOST_PLACES:
            raise ValueError("it samples too many places")


class SourceRows:
    """Records a source's rows, and compares them with a record.

    Digests decide where they can. Between different files, a fixed sample of rows does.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._base, self._rows = source.as_selection()
        self._record: RowRecord | None = None

    def record(self) -> RowRecord:
        if self._record is None:
            starts, run, sample = _sampled_places(self._source), 1, None
            with suppress(CorruptFileError, OSError):  # Damage must not stop a checkpoint.
                run = _run_rows(self._source, starts)
                sample = self._sample(starts, run, self._source.length)
            gaps = [(gap, len(list(same))) for gap, same in groupby(np.diff(starts).tolist())]
            self._record = RowRecord(self._source.length, *self._digests, gaps, run, sample)
        return self._record

    def starts_with(self, saved: RowRecord) -> bool:
        """Whether the source has the recorded rows, in that order, and perhaps more after them."""
        if saved.length > self._source.length:
            return False
        base, order, is_content = self._digests
        if saved.length == self._source.length and base and saved.base:
            if (saved.base, saved.order) == (base, order):
                self._record = self._record or (saved if saved.sample else None)
                return True
            if saved.base == base or (is_content and saved.is_content):
                return False
        starts = offsets_of([gap for gap, times in saved.gaps for _ in range(times)])
        return saved.sample == self._sample(starts, saved.run, saved.length)

    @cached
    def version(self) -> str | None:
        return version_of(self._source)

    @cached
    def checkouts(self) -> Checkouts:
        """The versions that it reads. A copy of their rows is told by its own digests."""
        return all_of(each.checkouts for each in self._source.walk() if _reads_a_version(each))

    def view_digest(self) -> str | None:
        """The digest of a lazy view's row numbers that release 1.1 put in a feed's state."""
        if any(isinstance(each, Flattened) for each in self._source.walk()):
            return None  # The row numbers that it covered are gone, so it cannot be checked.
        digests = summary(self._source, _row_digests)
        return xxhash.xxh3_64_hexdigest(digests.encode()) if digests else None

    @cached
    def _digests(self) -> tuple[str | None, str, bool]:
        """The `base`, `order` and `is_content` of a record."""
        in_memory = [each for each in self._base.leaves() if isinstance(each, Memory)]
        is_large = sum(map(total_bytes, in_memory)) > _MOST_HASHED_BYTES
        base = None if is_large else identity(self._base, digest_of_fields)
        is_whole = isinstance(self._rows, range) and len(self._rows) == self._base.length
        order = xxhash.xxh3_64()
        for some in () if is_whole else in_steps(self._rows, ROWS_AT_ONCE):
            order.update(as_bytes(as_array(some).astype("<i8", copy=False)).data)
        return base, order.hexdigest(), is_whole and isinstance(self._base, Memory)

    def _sample(self, starts: Ints, run: int, length: int) -> str:
        rows = np.unique(starts.clip(max=max(0, length - run))[:, None] + np.arange(run))
        schema = Schema(self._source.schema.fields, self._source.schema.has_metadata)
        return fingerprint(Selection(with_schema(self._source, schema), rows[rows < length]))


def _reads_a_version(source: Source) -> bool:
    if isinstance(source, Snapshot):
        return bool(source.store.checkout)
    return isinstance(source, Deferred) and bool(source.opener().checkout)


def digest_of_integers(values: Ints) -> str:
    return xxhash.xxh3_64_hexdigest(as_bytes(values.astype("<i8", copy=False)).data)


def _row_digests(source: Source, of: Callable[[Source], str]) -> str:
    """The digests of the row numbers in this source and in those beneath it, end to end."""
    rows = source.as_selection()[1]
    own = "" if isinstance(rows, range) else digest_of_integers(rows)
    return own + "".join(map(of, source.children()))


def _sampled_places(source: Source) -> Ints:
    even = np.arange(_EVEN_PLACES) * max(0, source.length - 1) // (_EVEN_PLACES - 1)
    return np.union1d(even, summary(source, _file_starts))


def _run_rows(source: Source, starts: Ints) -> int:
    size = total_bytes(Selection(source, starts[:1])) if source.length else 1
    return max(1, min(_RUN_ROWS, _RUN_BYTES // max(1, size)))


def _file_starts(source: Source, of: Callable[[Source], Ints]) -> Ints:
    """The first row that the source takes from each of its files, in rising order."""
    base, rows = source.as_selection()
    if base is not source:
        starts = of(base)
        if isinstance(rows, range):
            return np.union1d(
                [0], starts[(starts > rows.start) & (starts < rows.stop)] - rows.start
            )
        if len(starts) == 1:
            return starts
        firsts = np.zeros(len(starts), np.int64)
        firsts[starts.searchsorted(rows[::-1], "right") - 1] = np.arange(len(rows))[::-1]
        return np.union1d([0], firsts)
    if len(segments := source.inputs()) > 1:
        offsets = offsets_of([each.length for each in segments])
        found = [offset + of(each) for offset, each in zip(offsets, segments, strict=False)]
    else:
        found = [of(each) for each in source.children() if each.length == source.length]
    return np.unique(np.concatenate([np.zeros(1, np.int64), *found]))
