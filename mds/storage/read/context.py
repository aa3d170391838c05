"""What the files of one `open` call share: limits, its searches, and a cache of decoded blocks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from mds.base.errors import warn
from mds.base.pickling import picklable
from mds.core.dtypes import Bytes, Ints
from mds.storage.io import syscalls
from mds.storage.io.searches import Search
from mds.storage.layout.limits import Limits

# What Python spends on an entry, so that tiny blocks cannot overrun the budget.
_ENTRY_BYTES = 400
# The waste is judged each time that so much has left the cache.
_WATCHED_BYTES, _WASTEFUL_RATIO = 256 << 20, 8


@picklable
class ReadContext:
    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self.searches: list[Search] = []
        self._blocks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._size = 0
        self._wanted = self._evicted = 0
        self._has_warned = False

    def holds(self, sizes: Ints) -> bool:
        """Whether the cache has room for blocks of these sizes."""
        return bool(sizes.sum() + len(sizes) * _ENTRY_BYTES <= self.limits.cache_bytes)

    def note_wanted(self, size: int) -> None:
        """Count bytes that are read by way of the cache."""
        self._wanted += size

    def warn_of_waste(self) -> None:
        """Warn once if far more is read than is wanted."""
        if self._evicted < _WATCHED_BYTES:
            return
        ratio, self._wanted, self._evicted = self._evicted // max(1, self._wanted), 0, 0
        if ratio >= _WASTEFUL_RATIO and not self._has_warned:
            self._has_warned = True
            warn(
                f"random rows keep missing the cache, so {ratio} times their size is read",
                'use shuffle="blocks", save the set with a block_bytes of about one row, or open '
                "it with more cache, as in limits=mds.Limits(cache_bytes=...)",
            )

    def recall(self, keys: Iterable[Hashable]) -> list[Bytes | None]:
        return syscalls.bookkeeping.call(lambda: list(map(self._recall, keys)))

    def _recall(self, key: Hashable) -> Bytes | None:
        if (block := self._blocks.get(key)) is not None:
            self._blocks.move_to_end(key)
        return block

    def keep(self, key: Hashable, block: Bytes) -> None:
        def add() -> None:
            if self._blocks.setdefault(key, block) is block:
                self._size += len(block) + _ENTRY_BYTES
            while self._size > self.limits.cache_bytes and self._blocks:
                size = len(self._blocks.popitem(last=False)[1])
                self._size, self._evicted = self._size - size - _ENTRY_BYTES, self._evicted + size

        syscalls.bookkeeping.call(add)

    def clear(self) -> None:
        def forget() -> None:
            self._blocks, self._size = OrderedDict(), 0

        syscalls.bookkeeping.call(forget)
