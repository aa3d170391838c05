"""What the files of one `open` call share: limits, and a bounded cache of decoded blocks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable

from mds.core.dtypes import Bytes
from mds.storage import system
from mds.storage.limits import Limits

# What Python spends on an entry, so that tiny blocks cannot overrun the budget.
_ENTRY_BYTES = 400


class Session:
    def __init__(self, limits: Limits | None = None) -> None:
        if not isinstance(limits, Limits | None):
            raise TypeError(f"limits must be an mds.Limits, found a {type(limits).__name__}")
        self.limits = limits or Limits()
        self._blocks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._size = 0

    def __reduce__(self) -> tuple[type[Session], tuple[Limits]]:
        return Session, (self.limits,)

    def recall(self, keys: Iterable[Hashable]) -> list[Bytes | None]:
        found = []
        with system.bookkeeping:
            for key in keys:
                found.append(block := self._blocks.get(key))
                if block is not None:
                    self._blocks.move_to_end(key)
        return found

    def keep(self, key: Hashable, block: Bytes) -> None:
        with system.bookkeeping:
            if self._blocks.setdefault(key, block) is block:
                self._size += len(block) + _ENTRY_BYTES
            while self._size > self.limits.cache_bytes and self._blocks:
                self._size -= len(self._blocks.popitem(last=False)[1]) + _ENTRY_BYTES

    def clear(self) -> None:
        with system.bookkeeping:
            self._blocks.clear()
            self._size = 0
