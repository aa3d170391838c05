"""`Cache`, and reading through it."""

import os
import shutil
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeAlias

from mds.base.arguments import Positive, checked
from mds.base.errors import ArgumentError
from mds.base.pickling import picklable
from mds.core.rows import ceil_divide
from mds.storage.io import syscalls
from mds.storage.io.cache.segments import PAGE_BYTES, SEGMENT_PAGES, Segment, growth
from mds.storage.io.cache.space import write_if_room
from mds.storage.io.syscalls import Descriptor, Locking

# A reader waits so long for another's download, which may be stuck, and then makes its own.
_POLL_SECONDS, _PATIENCE_SECONDS = 0.005, 60
_MOST_LOCKS = 64


@picklable
class Cache:
    """A folder that keeps what was fetched from URLs, for all processes that are given it.

    Args:
        folder: It is made if need be. Only the cache's own files in it are ever deleted.
        max_bytes: Past this size, the least recently used data goes. By default the cache leaves a
            tenth of the disk free.
    """

    _described_as = "an mds.Cache"

    @checked
    def __init__(self, folder: str | os.PathLike[str], max_bytes: Positive | None = None) -> None:
        if not (name := os.fspath(folder)) or "://" in name:
            found = "a URL" if name else "empty"
            raise ArgumentError(f"folder is {found}", "name a folder on a local disk")
        self.folder, self.max_bytes = os.path.abspath(os.path.expanduser(name)), max_bytes

    def __repr__(self) -> str:
        return f"mds.Cache({self.folder!r}, max_bytes={self.max_bytes})"


def require_usable(cache: Cache) -> None:
    """Reads go on without a cache that fails them, so a mistake must be reported beforehand."""
    try:
        os.makedirs(cache.folder, exist_ok=True)
    except OSError as error:
        raise ArgumentError(
            f"cache: {cache.folder} cannot be a folder ({error.strerror})", "name another"
        ) from None


def temporary_cache(owner: object, max_bytes: int | None) -> Cache:
    """A cache in a private folder, which is deleted with its owner, or when this process ends."""
    import tempfile

    folder, process = tempfile.mkdtemp(prefix="mds-cache-"), os.getpid()
    weakref.finalize(owner, lambda: shutil.rmtree(folder, True) if os.getpid() == process else None)
    return Cache(folder, max_bytes)


_of_workers: Cache | None = None


def share_with_other_workers(cache: Cache | None) -> None:
    """In this process, read the remote sets that have no cache of their own through this one."""
    global _of_workers
    _of_workers = cache


def own_or_shared(own: Cache | None) -> Cache | None:
    return own or _of_workers


class Span(NamedTuple):
    identity: str
    """Names an object in one of its versions."""
    offset: int
    size: int

    @property
    def pages(self) -> range:
        return range(self.offset // PAGE_BYTES, ceil_divide(self.offset + self.size, PAGE_BYTES))


Fetch: TypeAlias = Callable[[list[Span]], Sequence[bytes]]
"""Downloads spans, each as far as its object goes. It raises if that is another version now."""
_Pages: TypeAlias = dict[Segment, set[int]]
_Found: TypeAlias = dict[Segment, dict[int, memoryview]]


def read_through(cache: Cache, spans: Sequence[Span], fetch: Fetch) -> list[bytes]:
    """The bytes of each span, as far as its object goes. One reader fetches a page for all."""
    reading = _Read(cache, _pages_of(cache, spans), fetch)
    reading.look_up(list(reading.missing))
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while reading.missing:
        if reading.fetch_unclaimed():
            give_up = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() < give_up:
            time.sleep(_POLL_SECONDS)
        else:
            reading.download(list(reading.missing))
    return list(map(reading.bytes_of, spans))


def forget(cache: Cache, spans: Iterable[Span]) -> None:
    """Drop bytes that were damaged when they came, since the store may have been mended."""
    for segment in _pages_of(cache, spans):
        with suppress(OSError):
            os.unlink(segment.path)


def _placed(cache: Cache, span: Span) -> Iterator[tuple[Segment, range]]:
    """The segments that a span touches, each with its own numbers for the pages."""
    pages = span.pages
    for number in range(pages.start // SEGMENT_PAGES, ceil_divide(pages.stop, SEGMENT_PAGES)):
        first = number * SEGMENT_PAGES
        own = range(max(0, pages.start - first), min(SEGMENT_PAGES, pages.stop - first))
        yield Segment(cache.folder, span.identity, number), own


def _pages_of(cache: Cache, spans: Iterable[Span]) -> _Pages:
    pages = defaultdict[Segment, set[int]](set)
    for span in spans:
        for segment, own in _placed(cache, span):
            pages[segment].update(own)
    return dict(pages)


class _Read:
    def __init__(self, cache: Cache, wanted: _Pages, fetch: Fetch) -> None:
        self._cache, self.missing, self._fetch = cache, wanted, fetch
        self._found: _Found = {segment: {} for segment in wanted}

    def _note(self, segment: Segment, pages: dict[int, memoryview]) -> None:
        self._found[segment] |= pages
        self.missing[segment] -= pages.keys()
        if not self.missing[segment]:
            del self.missing[segment]

    def look_up(self, segments: list[Segment]) -> None:
        for segment in segments:
            self._note(segment, segment.read(sorted(self.missing[segment])))

    def fetch_unclaimed(self) -> bool:
        """Get the segments that no one else is fetching. It never waits while it holds a lock."""
        with ExitStack() as locks:
            files = dict(islice(self._claimed(locks), _MOST_LOCKS))
            self.look_up(list(files))  # Their last holders may have added what is missing.
            fetched = self.download([segment for segment in files if segment in self.missing])
            for segment, pages in fetched.items():
                if file := files[segment]:
                    with suppress(OSError):
                        self._keep(segment, file, pages)
        return bool(files)

    def _claimed(self, locks: ExitStack) -> Iterator[tuple[Segment, Descriptor | None]]:
        with suppress(OSError):
            os.makedirs(self._cache.folder, exist_ok=True)
        for segment in self.missing:
            try:
                locks.callback(syscalls.release, file := segment.open())
            except OSError:  # The disk is full or read-only, so nothing will be kept.
                yield segment, None
                continue
            if syscalls.try_lock(file) != Locking.HELD_ELSEWHERE:
                locks.callback(segment.remove_if_empty, file)
                yield segment, file
            else:
                file.close()

    def _keep(self, segment: Segment, file: Descriptor, pages: dict[int, memoryview]) -> None:
        write = partial(segment.add, file, pages)
        write_if_room(self._cache.folder, self._cache.max_bytes, file, growth(file, pages), write)

    def download(self, segments: list[Segment]) -> _Found:
        runs = [(segment, run) for segment in segments for run in _runs(self.missing[segment])]
        spans = [
            Span(identity, (number * SEGMENT_PAGES + run.start) * PAGE_BYTES, len(run) * PAGE_BYTES)
            for (_, identity, number), run in runs
        ]
        fetched: _Found = {segment: {} for segment in segments}
        for (segment, run), data in zip(runs, self._fetch(spans) if spans else (), strict=True):
            for number, page in enumerate(run):
                fetched[segment][page] = memoryview(data)[number * PAGE_BYTES :][:PAGE_BYTES]
        for segment, pages in fetched.items():
            self._note(segment, pages)
        return fetched

    def bytes_of(self, span: Span) -> bytes:
        placed = _placed(self._cache, span)
        pages = [self._found[segment][page] for segment, own in placed for page in own]
        if pages:
            pages[-1] = pages[-1][: (span.offset + span.size - 1) % PAGE_BYTES + 1]
            pages[0] = pages[0][span.offset % PAGE_BYTES :]
        return b"".join(pages)


def _runs(pages: set[int]) -> list[range]:
    starts = sorted(page for page in pages if page - 1 not in pages)
    stops = sorted(page + 1 for page in pages if page + 1 not in pages)
    return list(map(range, starts, stops))
