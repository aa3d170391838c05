"""Files mapped into memory: one alone, or many side by side."""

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
# Linux allows a process 65,530 maps, and a file with the gap after it takes two.
_MOST_FILES_SIDE_BY_SIDE = 16_384
_file_counts: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


class Pages:
    """Mapped bytes, which may not be in the system's cache."""

    def __init__(self, mapped: mmap.mmap, start: int) -> None:
        self._mapped, self._start = mapped, start
        self.buffer: Bytes = np.frombuffer(mapped, np.uint8, offset=start)

    def announce(self, starts: Ints, stops: Ints) -> None:
        """Have the disk fetch these spans all at once, and nothing around them."""
        if (advice := getattr(mmap, "MADV_WILLNEED", None)) is None:
            return
        starts = (starts + self._start) // mmap.PAGESIZE * mmap.PAGESIZE
        sizes = stops + self._start - starts
        with suppress(OSError):  # It is only a hint.
            for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                self._mapped.madvise(advice, start, size)


class Announcer:
    """Tells the system which blocks a read will need, before any of them is touched.

    Otherwise the system fetches them one by one, each with much that lies around it. Announcing
    costs a call for each block, so it is done only while reads turn out to reach the disk.
    """

    _is_cold = True

    def read(
        self, pages: Pages, starts: Ints, stops: Ints, use: Callable[[list[memoryview]], T]
    ) -> T:
        before, data = syscalls.disk_reads(), pages.buffer.data
        if self._is_cold:
            pages.announce(starts, stops)
        result = use([data[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)])
        self._is_cold = syscalls.disk_reads() > before
        return result


class Map:
    """Files in memory. What is attached may keep its pages, but must not keep the map itself."""

    def __init__(self, mapped: mmap.mmap, start: int = 0) -> None:
        self.pages = Pages(mapped, start)
        self.buffer = self.pages.buffer
        self.attached: dict[object, Any] = {}


class PerMap(Generic[T]):
    """Something that is known about the bytes of a map, and goes when the map does."""

    def get(self, mapped: Map) -> T | None:
        return mapped.attached.get(self)

    def set(self, mapped: Map, value: T) -> T:
        mapped.attached[self] = value
        return value


def starts_side_by_side(sizes: Sequence[int]) -> list[int]:
    """Where files of these sizes start in one map, and where the last one ends."""
    starts, end = [], 0
    for size in sizes:
        # A large file keeps its huge pages only if they stay aligned.
        starts.append(end + -end % (HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else mmap.PAGESIZE))
        end = starts[-1] + size
    return [*starts, end]


def side_by_side(starts: Sequence[int], mappers: Sequence[Callable[[int], bool]]) -> Map | None:
    """One map that holds no descriptor, or None where that cannot be had.

    Each mapper maps its file at the address that it is given, and says whether it could.
    """
    in_use = syscalls.bookkeeping.call(lambda: sum(_file_counts.values()))
    if in_use + len(mappers) > _MOST_FILES_SIDE_BY_SIDE:
        return None
    if (room := syscalls.reserve_addresses(starts[-1] + HUGE_PAGE_BYTES)) is None:
        return None
    syscalls.bookkeeping.call(lambda: _file_counts.setdefault(room, len(mappers)))
    mapped = Map(room, -np.frombuffer(room, np.uint8).ctypes.data % HUGE_PAGE_BYTES)
    first = mapped.buffer.ctypes.data
    is_whole = all(mapper(first + start) for mapper, start in zip(mappers, starts, strict=False))
    return mapped if is_whole else None
