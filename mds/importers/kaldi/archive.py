"""The keys and the values of a table. Text and binary entries may share one file."""

import io
import re
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, concerning
from mds.core.dtypes import Array
from mds.importers.kaldi.binary import read_binary
from mds.importers.lines import BOM, FLOAT32, LONGEST_LINE, checked_line, parse_floats
from mds.importers.metering import CallMeter
from mds.importers.streams import BUFFER_BYTES, FETCH_AGAIN, open_bytes

_LONGEST_KEY = 4096
# Each line of an scp file stands for a whole matrix, so its progress is counted in finer steps.
_SCP_BYTES = 512
_CONTROL = re.compile("[\0-\x1f\udc80-\udcff]")
_KEYLESS = re.compile(rb"\0B|(\xef\xbb\xbf)?\s*\[\s+[-+.0-9]")
_VALUE = re.compile(
    rb"(?i)\0B|(\xef\xbb\xbf)?\s*(\[|([-+.0-9e]+|[-+]?(nan|inf))(?![ \t]+(\0B|\[))(\s|$)|$)"
)
_INTEGERS = re.compile(r"(?:[-+]?[0-9]++(?:\s++|$))*+")


def is_named_scp(path: Path) -> bool:
    return ".scp" in path.suffixes


@contextmanager
def open_archive(path: Path, meter: CallMeter | None = None) -> Iterator["Archive"]:
    """Errors from the block name the file, and the line or byte that was reached."""
    with open_bytes(path, meter, _SCP_BYTES if is_named_scp(path) else BUFFER_BYTES) as file:
        archive = Archive(file)
        try:
            yield archive
        except MdsError:
            if archive.is_keyless:
                raise FormatError(
                    "it holds one vector or matrix, with no key",
                    "read an scp file with the line `key path`, which gives it one",
                ) from None
            with concerning(archive.where()):
                raise


class Archive:
    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self._seekable = file, file.seekable()
        self._key, self._start = "", 0
        self.is_keyless = bool(_KEYLESS.match(file.peek(16)))
        self._line, self._newlines, self._all_text = 1, 0, True

    def where(self) -> str:
        place = f"line {self._line}" if self._all_text else f"byte {self._start:,}"
        if not self._key:
            return place
        # A pipe cannot tell its offset.
        return f"key {self._key!r:.80}" + f" at {place}" * (self._all_text or self._seekable)

    def seek(self, offset: int) -> None:
        self._start, self._all_text, self.is_keyless = offset, False, False
        self._file.seek(offset)

    def is_at_value(self) -> bool:
        """Whether what comes next can start a value."""
        return bool(_VALUE.match(self._file.peek(16)))

    def next_key(self) -> str | None:
        """Read a key and the space after it. At the end of the file, there is none."""
        self.is_keyless = self.is_keyless and not self._key  # Then "[" was a key after all.
        self._key, raw = "", bytearray()
        self._start = self._file.tell() if self._seekable else 0
        while (byte := self._file.read(1)) and len(raw) <= _LONGEST_KEY:
            if not byte.isspace():
                raw += byte
            elif raw := raw.removeprefix(BOM.encode()):
                break
            self._newlines += byte == b"\n"
        self._line = self._newlines + 1
        key = raw.decode(errors="surrogateescape").lstrip(BOM)
        if not key and not byte:
            return None
        if _CONTROL.search(key) or byte not in b" \t":
            raise FormatError(
                f"expected a key and a space, found {bytes(raw[:40])!r}",
                "if it is text, save it as UTF-8"
                if _is_foreign_text(raw)
                else "pass a Kaldi ark or scp file",
            )
        self._key = key
        return key

    def next_value(self) -> Array | str:
        """A binary object, or else the rest of the line, for `parse` or to be taken as a path."""
        start = self._file.peek(1)[:1]
        if start == b"\0":
            self._all_text = False
            if self._file.read(2) == b"\0B":
                return read_binary(self._file)
        elif (line := self._next_line()) is not None:
            return line
        raise CorruptFileError("there is no value here", f"if it is cut short, {FETCH_AGAIN}")

    def parse(self, line: str) -> Array:
        """The text object that starts with `line`."""
        if not line.startswith("["):
            return _parse_bare(line)
        if line.endswith("]"):
            return np.frombuffer(parse_floats(line[1:-1]), FLOAT32)
        values, width, rest = array("f"), 0, line[1:]
        while True:
            row = parse_floats(rest.removesuffix("]"))
            if row and len(row) != (width := width or len(row)):
                raise FormatError(
                    f"this row has {len(row)} values, but those above it have {width}",
                    "mend the line",
                )
            values += row
            if rest.endswith("]"):
                return np.frombuffer(values, FLOAT32).reshape(-1 if width else 0, width)
            if (following := self._next_line()) is None or "[" in following:
                raise CorruptFileError("its closing bracket is missing", FETCH_AGAIN)
            rest = following

    def _next_line(self) -> str | None:
        raw = self._file.readline(LONGEST_LINE + 1)
        if not raw.strip(b" \t") and len(raw) <= LONGEST_LINE:
            return None
        self._newlines += 1
        self._line = self._newlines
        # Decode each byte as one character, so that a line cut at the limit counts as too long.
        codec = "utf-8" if len(raw) <= LONGEST_LINE else "latin-1"
        line = checked_line(raw.decode(codec, "surrogateescape")).strip()
        if "\r" in line:
            raise FormatError("its lines end in a bare CR", "save it with LF or CRLF line ends")
        return line


def _is_foreign_text(key: bytearray) -> bool:
    """Whether it may be in UTF-16, or in an encoding such as Latin-1."""
    is_wide = key.startswith((b"\xff\xfe", b"\xfe\xff")) or key[1:4:2] == b"\0\0"
    return is_wide or (not key.isascii() and min(key) >= ord(" "))


def _parse_bare(line: str) -> Array:
    """Without brackets, integers are an alignment. One decimal anywhere makes a float vector."""
    if not _INTEGERS.fullmatch(line):
        return np.frombuffer(parse_floats(line), FLOAT32)
    try:
        return np.frombuffer(array("i", map(int, line.split())), np.int32)
    except (OverflowError, ValueError):
        raise FormatError(
            f"expected 32-bit integers, found {line!r:.60}", "put floats in [ brackets ]"
        ) from None
