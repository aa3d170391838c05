"""The fixed-size structures of a file, named as in the spec."""

from __future__ import annotations

import operator
import struct
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from mds.base.errors import CorruptFileError, FormatError
from mds.base.magic import advice_by_name, identify, wrong_kind
from mds.base.pickling import picklable
from mds.storage.layout.checksums import checksum, to_hex
from mds.storage.layout.errors import damaged
from mds.storage.layout.schema_json import VERSIONS, check_version

MAGIC = b"\x89MDS\r\n\x1a\n"
END_MAGIC = MAGIC[::-1]
SPARE_MAGIC = b"MDSSPARE"
ALIGNMENT = 64
HEADER_SIZE = 64
SLOT_OFFSETS = (16, 40)
TRAILER_SIZE = 112
# A disk fault may destroy a whole page, so two copies of a thing lie at least this far apart.
PAGE_SIZE = 4096

PART = np.dtype([("rows", "<u8"), ("layout", "<u4"), ("runs", "<u4")])
RUN = np.dtype([("offset", "<u8"), ("count", "<u8"), ("blocks", "<u8")])
BLOCK = np.dtype([("checksum", "<u8"), ("stored", "<u4"), ("decoded", "<u4"), ("codec", "u1")])

_PREAMBLE = struct.Struct("<8sHH4x")
_SLOT = struct.Struct("<QQ")
_TRAILER = struct.Struct("<12Q")
_CHECKSUM = struct.Struct("<Q")


class Slot(NamedTuple):
    """Where the last commit ends, and how many examples there are up to there."""

    end: int
    rows: int

    def encode(self, preamble: bytes) -> bytes:
        body = _SLOT.pack(*self)
        return body + _CHECKSUM.pack(checksum(preamble + body))


UNPINNED = Slot(0, 0)
"""The last commit ends where the file does."""


class Header(NamedTuple):
    preamble: bytes
    slots: tuple[Slot | None, ...]
    """`None` for a slot that fails its checksum."""

    @classmethod
    def new(cls, version: tuple[int, int] = VERSIONS[0]) -> Header:
        return cls(_PREAMBLE.pack(MAGIC, *version), (UNPINNED, UNPINNED))

    @property
    def version(self) -> tuple[int, int]:
        _, major, minor = _PREAMBLE.unpack(self.preamble)
        return major, minor

    @property
    def newest(self) -> Slot:
        return max(slot for slot in self.slots if slot is not None)

    def encode(self) -> bytes:
        return self.preamble + b"".join(slot.encode(self.preamble) for slot in self.slots if slot)

    @classmethod
    def decode(cls, data: bytes, name: str = "") -> Header:
        """More of the file's start, and its name, help to say what it is if it is not ours."""
        if not MAGIC.startswith(data[: len(MAGIC)]):
            raise _not_mds(data, name)
        if len(data) < HEADER_SIZE:
            raise CorruptFileError(
                f"there are only {len(data)} bytes, less than a header",
                "copy the file again (a file object is read from its current position, so rewind "
                "it first)",
            )
        preamble = data[: _PREAMBLE.size]
        header = cls(preamble, _slots(preamble, data))
        # A flipped bit in the version must not pass for a newer format.
        as_known = (_slots(_PREAMBLE.pack(MAGIC, *known), data)[0] for known in VERSIONS)
        if header.version not in VERSIONS and not any(as_known):
            check_version(header.version[0])
        if not any(header.slots):
            raise damaged("the header fails its checksums")
        return header


def _slots(preamble: bytes, header: bytes) -> tuple[Slot | None, ...]:
    slots = {offset: Slot(*_SLOT.unpack_from(header, offset)) for offset in SLOT_OFFSETS}
    return tuple(
        slot if header.startswith(slot.encode(preamble), offset) else None
        for offset, slot in slots.items()
    )


@picklable
class Trailer(NamedTuple):
    """The last bytes of a commit, which spans `start` to `end`."""

    start: int
    end: int
    previous_digest: int
    rows: int
    schema_offset: int
    schema_size: int
    schema_checksum: int
    layouts_size: int
    parts: int
    runs: int
    blocks: int
    tables_checksum: int

    @property
    def digest(self) -> int:
        """The trailer's checksum. It covers the commit and, by the chain, all before it."""
        return checksum(_TRAILER.pack(*self))

    @property
    def hex_digest(self) -> str:
        return to_hex(self.digest)

    @property
    def has_own_schema(self) -> bool:
        """Whether the commit stores a schema, and does not point to an earlier commit's."""
        return self.schema_offset >= self.start

    @property
    def table_sizes(self) -> tuple[int, int, int, int]:
        return (
            self.layouts_size,
            self.parts * PART.itemsize,
            self.runs * RUN.itemsize,
            self.blocks * BLOCK.itemsize,
        )

    @property
    def tables_end(self) -> int:
        """A commit's own schema lies between its tables and its trailer."""
        return self.schema_offset if self.has_own_schema else self.end - TRAILER_SIZE

    @property
    def tables_start(self) -> int:
        return self.tables_end - sum(self.table_sizes)

    @property
    def schema_identity(self) -> tuple[int, int]:
        """Equal for two copies of one schema."""
        return self.schema_size, self.schema_checksum

    def encode(self, magic: bytes = END_MAGIC) -> bytes:
        return _TRAILER.pack(*self) + _CHECKSUM.pack(self.digest) + magic

    @classmethod
    def decode(cls, data: bytes, magic: bytes = END_MAGIC) -> Trailer:
        if len(data) != TRAILER_SIZE or not data.endswith(magic):
            raise damaged(
                "a commit does not end where it should, so the file is cut short or damaged"
            )
        if checksum(data[: _TRAILER.size]) != _CHECKSUM.unpack_from(data, _TRAILER.size)[0]:
            raise damaged("a trailer fails its checksum")
        return cls._make(_TRAILER.unpack_from(data))


class Tables(NamedTuple):
    """What one commit holds, and where."""

    layouts: bytes
    parts: bytes
    runs: bytes
    blocks: bytes

    def with_extension(self, offset: int, count: int, blocks: bytes) -> Tables:
        """The tables with one more run at the end of the last part."""
        parts = np.frombuffer(self.parts, PART).copy()
        parts["runs"][-1] += 1
        run = np.array((offset, count, len(blocks) // BLOCK.itemsize), RUN).tobytes()
        return Tables(self.layouts, parts.tobytes(), self.runs + run, self.blocks + blocks)

    def encode(self) -> bytes:
        return b"".join(self)

    @classmethod
    def decode(cls, data: bytes, trailer: Trailer) -> Tables:
        if checksum(data) != trailer.tables_checksum:
            raise damaged("the block table fails its checksum")
        edges = accumulate(trailer.table_sizes, initial=0)
        return cls._make(data[start:stop] for start, stop in pairwise(edges))


def _not_mds(head: bytes, name: str) -> FormatError:
    """Say what a file without our magic seems to be, and what reads it."""
    problem = "not an .mds file"
    if sum(map(operator.eq, head, MAGIC)) == len(MAGIC) - 1:
        return FormatError(
            f"{problem}: one byte of its magic is wrong",
            "if it was one, `mds recover` saves its rows",
        )
    if head.startswith(MAGIC[:4]):
        return FormatError(
            f"{problem}: its magic is altered, as by a transfer in text mode",
            "copy it again as binary",
        )
    if identify(head) or advice_by_name(name):
        return wrong_kind(problem, head, advice_by_name(name))
    return FormatError(
        f"{problem}: it starts with {head[:8]!r}, not the magic {MAGIC!r}. MosaicML's streaming "
        "shards share the extension but are another format",
        "for other data, see `mds import --help`. If it was an .mds file, try `mds recover`",
    )
