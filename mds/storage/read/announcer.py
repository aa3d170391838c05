"""Reading scattered blocks out of a map, when the file may not be in the system's cache."""

from collections.abc import Callable
from typing import TypeVar

from mds.core.dtypes import Ints
from mds.storage.io import syscalls
from mds.storage.io.maps import Pages

T = TypeVar("T")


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
