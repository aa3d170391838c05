"""What the files of one `open` call share: limits, and a bounded cache of decoded blocks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from mds.core.dtypes import Bytes
from mds.core.pickling import picklable
from mds.storage.io import syscalls
from mds.storage.layout.limits import Limits

# What Python spends on an entry, so that tiny blocks cannot overrun the budget.
_ENTRY_BYTES = 400


@picklable
class Session:
    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self._blocks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._size = 0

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
                self._size -= len(self._blocks.popitem(last=False)[1]) + _ENTRY_BYTES

        syscalls.bookkeeping.call(add)

    def clear(self) -> None:
        def forget() -> None:
            self._blocks, self._size = OrderedDict(), 0

        syscalls.bookkeeping.call(forget)
