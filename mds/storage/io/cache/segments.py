"""A segment's file: a table of its pages, and then those pages in the order that they came."""

import os
import re
import struct
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from mds.storage.io import syscalls
from mds.storage.io.syscalls import Descriptor

# A page is small beside a block, so that little is fetched at the edges of a read.
PAGE_BYTES, SEGMENT_PAGES = 16 << 10, 256
SEGMENT_FILE = re.compile(r"[0-9a-f]{32}\.mds-cache")

_ENTRY = struct.Struct("<QQQ")  # A page's offset, size and checksum. Zeros if it is missing.
_TABLE_BYTES = SEGMENT_PAGES * _ENTRY.size


class Segment(NamedTuple):
    folder: str
    identity: str
    """Names an object in one of its versions."""
    number: int

    @property
    def path(self) -> str:
        key = f"{self.identity} {self.number}".encode(errors="backslashreplace")
        return os.path.join(self.folder, f"{xxh3_128_hexdigest(key)}.mds-cache")

    def read(self, pages: Collection[int]) -> dict[int, memoryview]:
        """Those of the pages that are there and intact. This counts as a use."""
        found, seed = {}, _seed(path := self.path)
        with suppress(OSError), syscalls.open_to_read(path) as file:
            syscalls.read_at(file, table := memoryview(bytearray(_TABLE_BYTES)), 0)
            for page in pages:
                offset, size, checksum = _ENTRY.unpack_from(table, page * _ENTRY.size)
                if 0 < offset < 1 << 40 and size <= PAGE_BYTES:
                    data = memoryview(bytearray(size))
                    data = data[: syscalls.read_at(file, data, offset)]
                    if xxh3_64_intdigest(data, seed + page) == checksum:
                        found[page] = data
            os.utime(path)
        return found

    def open(self) -> Descriptor:
        """Open the file to lock it and add pages. It is made if need be."""
        syscalls.open_or_create(self.path).close()
        return syscalls.open_to_update(self.path)

    def remove_if_empty(self, file: Descriptor) -> None:
        with suppress(OSError):
            if not os.fstat(file.fileno()).st_size and syscalls.is_file_at(file, self.path):
                os.unlink(self.path)

    def add(self, file: Descriptor, pages: Mapping[int, memoryview]) -> None:
        offset, seed = max(_TABLE_BYTES, os.fstat(file.fileno()).st_size), _seed(self.path)
        syscalls.read_at(file, table := memoryview(bytearray(_TABLE_BYTES)), 0)
        syscalls.write_at(file, list(pages.values()), offset)
        for page, data in pages.items():
            checksum = xxh3_64_intdigest(data, seed + page)
            _ENTRY.pack_into(table, page * _ENTRY.size, offset, len(data), checksum)
            offset += len(data)
        syscalls.write_at(file, [table], 0)


def growth(file: Descriptor, pages: Mapping[int, memoryview]) -> int:
    """The bytes that these pages add to a segment's file."""
    return max(0, _TABLE_BYTES - os.fstat(file.fileno()).st_size) + sum(map(len, pages.values()))


def _seed(path: str) -> int:
    """Checksums depend on the file's name, so that a file under another's name has no page."""
    return int(os.path.basename(path)[:15], 16)
