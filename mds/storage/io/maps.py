"""Memory maps of one file, or of many files in one range of addresses."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np

from mds.core.dtypes import Bytes, Ints
from mds.storage.io import syscalls

T = TypeVar("T")

HUGE_PAGE_BYTES = 2 << 20
# Linux allows a process 65,530 maps, of which files that are mapped alone take up to 16,384.
_MAX_MAPS = 40_000
_map_counts: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


class MappedPages:
    """Mapped bytes, which may not be in the page cache yet."""

    def __init__(self, mapped: mmap.mmap, start: int) -> None:
        self._mapped, self._start = mapped, start
        self.buffer: Bytes = np.frombuffer(mapped, np.uint8, offset=start)

    def prefetch(self, starts: Ints, stops: Ints) -> None:
        """Ask the kernel to read these spans in parallel, without reading ahead around them."""
        if (advice := getattr(mmap, "MADV_WILLNEED", None)) is None:
            return
        starts = (starts + self._start) // mmap.PAGESIZE * mmap.PAGESIZE
        sizes = stops + self._start - starts
        with suppress(OSError):  # It is only a hint.
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                self._mapped.madvise(advice, start, size)


class PagePrefetcher:
    """Reads scattered blocks from a map, and first tells the kernel which pages it will touch.

    Otherwise each page fault reads from disk in turn, with much read-ahead that is of no use. The
    hint costs a system call for each block, so it is given only if the last read reached the disk.
    """

    _is_cold = True

    def read(
        self, pages: MappedPages, starts: Ints, stops: Ints, use: Callable[[list[memoryview]], T]
    ) -> T:
        """Call `use` with the bytes of these spans."""
        before, data = syscalls.disk_reads(), pages.buffer.data
        if self._is_cold:
            pages.prefetch(starts, stops)
        result = use([data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)])
        self._is_cold = syscalls.disk_reads() > before
        return result


class MemoryMap:
    """The mapped bytes of one or more files.

    `attached` holds the values of each `PerMap`. They may refer to `pages`, but not to the map
    itself: that cycle would keep the files mapped until the garbage collector runs.
    """

    def __init__(self, mapped: mmap.mmap, start: int = 0) -> None:
        self.pages = MappedPages(mapped, start)
        self.buffer = self.pages.buffer
        self.attached: dict[object, Any] = {}


class PerMap(Generic[T]):
    """A value that is kept for each map, and freed with it, such as which blocks are checked."""

    def get(self, mapped: MemoryMap) -> T | None:
        return mapped.attached.get(self)

    def set(self, mapped: MemoryMap, value: T) -> T:
        mapped.attached[self] = value
        return value


def offsets_in_one_map(sizes: Sequence[int]) -> list[int]:
    """Where files of these sizes start in one map, and then where the last one ends."""
    starts, end = [], 0
    for size in sizes:
        # A large file keeps its huge pages only if they stay aligned.
        starts.append(end + -end % (HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else mmap.PAGESIZE))
        end = starts[-1] + size
    return [*starts, end]


def map_together(
    starts: Sequence[int], mappers: Sequence[Callable[[int], bool]]
) -> MemoryMap | None:
    """Map many files into one range of addresses, or return None if the system refuses.

    Each mapper maps its file at the given address, and returns whether that worked. The result
    holds no file descriptor.
    """
    # The gap before a large file, which aligns it, is a map too.
    needed = len(mappers) + sum(start % HUGE_PAGE_BYTES == 0 for start in starts[1:-1])
    if syscalls.shared_state_lock.call(lambda: sum(_map_counts.values())) + needed > _MAX_MAPS:
        return None
    if (addresses := syscalls.reserve_addresses(starts[-1] + HUGE_PAGE_BYTES)) is None:
        return None
    syscalls.shared_state_lock.call(lambda: _map_counts.setdefault(addresses, needed))
    mapped = MemoryMap(addresses, -np.frombuffer(addresses, np.uint8).ctypes.data % HUGE_PAGE_BYTES)
    first = mapped.buffer.ctypes.data
    is_whole = all(mapper(first + start) for mapper, start in zip(mappers, starts, strict=False))
    return mapped if is_whole else None
