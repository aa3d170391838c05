"""What all files of one `open` call share."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

from mds.base.pickling import picklable
from mds.core.dtypes import Bytes, Ints
from mds.sources.checkouts import Checkouts
from mds.storage.io import syscalls
from mds.storage.io.searches import Search
from mds.storage.layout.limits import Limits

# Python's overhead for each cached block. Counting it keeps tiny blocks within the budget.
_ENTRY_BYTES = 400


@picklable
class ReadContext:
    """The limits and the block cache of one `open` call. A pickle leaves out what was read.

    `copied_from` is for a file that was just written from versions of shard sets.
    """

    def __init__(self, limits: Limits | None = None, copied_from: Checkouts = ()) -> None:
        self.limits, self.copied_from = limits or Limits(), copied_from
        self.cache = BlockCache(self.limits.cache_bytes)
        self.open_files: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        """Files that a row map lists, so that one is opened once for all of its columns."""
        self.last_manifest: tuple[bytes | None, Any] = None, None
        """A shard set's manifest as bytes and decoded, since a commit reads it more than once."""
        self.searches: list[Search] = []
        """The patterns and folders that found the files, so that no output is written there."""


class BlockCache:
    """Decoded blocks, of which the least recently used are evicted. Threads may share it."""

    def __init__(self, max_bytes: int) -> None:
        self._blocks: OrderedDict[Hashable, Bytes] = OrderedDict()
        self._size, self._max_bytes = 0, max_bytes

    def could_hold(self, sizes: Ints) -> bool:
        """Whether blocks of these sizes fit in the cache together."""
        return bool(sizes.sum() + len(sizes) * _ENTRY_BYTES <= self._max_bytes)

    def get_many(self, keys: Iterable[Hashable]) -> list[Bytes | None]:
        return syscalls.shared_state_lock.call(lambda: list(map(self._get, keys)))

    def _get(self, key: Hashable) -> Bytes | None:
        if (block := self._blocks.get(key)) is not None:
            self._blocks.move_to_end(key)
        return block

    def put(self, key: Hashable, block: Bytes) -> None:
        def add() -> None:
            if self._blocks.setdefault(key, block) is block:
                self._size += len(block) + _ENTRY_BYTES
            while self._size > self._max_bytes and self._blocks:
                self._size -= len(self._blocks.popitem(last=False)[1]) + _ENTRY_BYTES

        syscalls.shared_state_lock.call(add)

    def clear(self) -> None:
        def forget() -> None:
            self._blocks, self._size = OrderedDict(), 0

        syscalls.shared_state_lock.call(forget)
