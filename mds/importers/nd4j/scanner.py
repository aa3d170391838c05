"""Java's `DataInput` and `DataOutput`: big-endian numbers and counted text."""

import re
import struct
from typing import Any

from mds.base.errors import CorruptFileError
from mds.storage.io.readers import ByteFile

_WINDOW_BYTES = 1 << 16
_BEYOND_16_BITS = re.compile("[\U00010000-\U0010ffff]")


class Scanner:
    """A position in a file. Every size is checked against what is left before it is read."""

    def __init__(self, file: ByteFile) -> None:
        self.file, self.size, self.offset = file, file.size(), 0
        self._window, self._window_start = b"", 0

    @property
    def left(self) -> int:
        return self.size - self.offset

    def peek(self, size: int) -> bytes:
        """At most `size` bytes."""
        size, start = min(size, self.left), self.offset - self._window_start
        if not 0 <= start <= len(self._window) - size:
            self._window = self.file.read(self.offset, min(max(size, _WINDOW_BYTES), self.left))
            self._window_start, start = self.offset, 0
        return self._window[start : start + size]

    def require(self, size: int) -> None:
        if size > self.left:
            raise CorruptFileError(
                f"it needs {size:,} more at byte {self.offset:,}, but the file ends at byte "
                f"{self.size:,}",
                "it is cut short or damaged, so copy it or save it again",
            )

    def read(self, size: int) -> bytes:
        self.require(size)
        data = self.peek(size)
        self.offset += size
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f">{layout}", self.read(struct.calcsize(f">{layout}")))

    def integer(self, letter: str) -> int:
        return int(self.unpack(letter)[0])

    def name(self) -> str:
        """One of the format's own words, which are ASCII."""
        return self.read(self.integer("H")).decode("latin-1")


def damaged(offset: int, problem: str) -> CorruptFileError:
    return CorruptFileError(f"at byte {offset:,}, {problem}", "copy the file or save it again")


def encode_name(name: str) -> bytes:
    return struct.pack(">H", len(name)) + name.encode("ascii")


def encode_text(text: str) -> bytes:
    """Java's "modified UTF-8": each UTF-16 unit on its own, and two bytes for NUL."""

    def surrogates(match: re.Match[str]) -> str:
        return "".join(map(chr, struct.unpack(">2H", match[0].encode("utf-16-be"))))

    units = _BEYOND_16_BITS.sub(surrogates, text)
    return units.encode(errors="surrogatepass").replace(b"\0", b"\xc0\x80")


def decode_text(data: bytes) -> str:
    units = data.replace(b"\xc0\x80", b"\0").decode(errors="surrogatepass")
    return units.encode("utf-16-be", "surrogatepass").decode("utf-16-be", "surrogatepass")
