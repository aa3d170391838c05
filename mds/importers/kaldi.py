"""Kaldi's tables: archives (ark) and the lists that point into them (scp)."""

import errno
import io
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path, PurePath
from typing import Unpack

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, SchemaError, concerning, reword
from mds.base.progress import Meter, Progress
from mds.core.dtypes import BYTE, Array, as_bytes, cast_exactly
from mds.core.ragged import Ragged, Values, unnest
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.labels import KeyedExamples, Labels
from mds.importers.lines import BOM, FLOAT32, LONGEST_LINE, checked_line, is_number, parse_floats
from mds.importers.pipeline import Import, Parts, Spool, reader
from mds.importers.streams import BUFFER_BYTES, FETCH_AGAIN, local_path, open_bytes, read_array
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.searches import Files
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

_FILES = Files("No *.ark file in the folder", (".ark",))

_LONGEST_KEY = 4096
# Each line of an scp file stands for a whole matrix, so its progress is counted in finer steps.
_SCP_BYTES = 512
_CONTROL = re.compile("[\0-\x1f\udc80-\udcff]")
_KEYLESS = re.compile(rb"\0B|(\xef\xbb\xbf)?\s*\[\s+[-+.0-9]")
_VALUE = re.compile(
    rb"(?i)\0B|(\xef\xbb\xbf)?\s*(\[|([-+.0-9e]+|[-+]?(nan|inf))(?![ \t]+(\0B|\[))(\s|$)|$)"
)
_INTEGERS = re.compile(r"(?:[-+]?[0-9]++(?:\s++|$))*+")

_ADDRESS = re.compile(r"(.+?)(?::([0-9]{1,13}))?(?:\[([^][]*)\])?")
_RANGE = re.compile(r"([0-9]{1,18}):([0-9]{1,18})")
# Segment times are rounded, so Kaldi lets a range of rows end this far past the last one.
_SPARE_ROWS = 3

# An integer is written after a byte that gives its size.
_INTEGER = np.dtype([("size", "u1"), ("value", "<i4")])
_PLAIN = {b"FV": ("<f4", 1), b"DV": ("<f8", 1), b"FM": ("<f4", 2), b"DM": ("<f8", 2)}
_EVENLY_COMPRESSED = {b"CM2": "<u2", b"CM3": "u1"}

# In a "CM" matrix, these bytes stand for a column's 0th, 25th, 75th and 100th percentiles.
_KNOTS = np.array([0, 64, 192, 255])
_SEGMENTS = _KNOTS[1:].searchsorted(np.arange(256))
_STEPS = (np.arange(256) - _KNOTS[_SEGMENTS]).astype(np.float32)


@reader
def read_kaldi(
    path: PathLike | Iterable[PathLike],
    *,
    labels: Labels = None,
    strict: bool = True,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet | LazyDataSet:
    """Read the vectors, matrices or alignments of an ark or scp file as the ragged `feats`.

    Each example's metadata is `{"key": key}`. A command in an scp file is refused, never run.

    Args:
        path: A file, a glob, a folder of `*.ark` files, or a list of them.
        labels: As in `read_vectors`; usually the path of `utt2spk`.
        strict: Refuse a file of labels that seems to have a header.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the files that are read, and their bytes in all.
            An scp file counts, and the files that it points to do not.
    """
    job = Import(out, saving, progress)
    return job.run(_parts(job, job.find(path, _FILES), labels, strict))


def _parts(job: Import, files: list[Location], labels: Labels, strict: bool) -> Parts:
    """Any row may change the type of all, so the parts before the last wait for it."""
    examples, rows = KeyedExamples(job, labels, files, strict), _Rows()
    with closing(Spool[MultiDataSet](job)) as waiting:
        for table in files:
            with _open_archive(table, job.meter) as archive:
                for key, row in _entries(archive, table, job):
                    rows.add(row)
                    if examples.add(key, table, row.nbytes):
                        waiting.add(examples.take_part("feats", rows.take_early()))
        for part in waiting:
            yield part.replace(features={"feats": rows.conformed(part.features["feats"])})
    yield examples.take_part("feats", rows.take())


def _entries(archive: "_Archive", table: Location, job: Import) -> Iterator[tuple[str, Array]]:
    is_list = None
    while (key := archive.next_key()) is not None:
        value = archive.next_value()
        if is_list is None:
            is_list = isinstance(value, str) and _is_scp(table, value)
        if isinstance(value, str):
            value = _fetch(value, table, archive.where(), job) if is_list else archive.parse(value)
        yield key, value


class _Rows:
    """A `Ragged` that grows in place, so that no row is held twice."""

    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), array("q", [0])
        self._dtype: np.dtype[np.generic] = FLOAT32
        self._shape: tuple[int, ...] = ()
        self._has_type = False
        self._too_large: Array = np.empty(0, np.int32)
        """The first integer of the rows already taken that float32 would round, if there is one."""

    def add(self, row: Array) -> None:
        # Kaldi writes any empty matrix as 0 by 0, so empty rows have no say in shape or dtype.
        if row.size:
            if not self._has_type:
                self._dtype, self._shape, self._has_type = row.dtype, row.shape[1:], True
            if row.shape[1:] != self._shape:
                raise SchemaError(
                    f"it is {_described(row.shape[1:])}, but each one before it is "
                    f"{_described(self._shape)}",
                    "read them as separate sets",
                )
            if row.dtype != self._dtype:
                row = self._in_common_dtype(row)
            self._data += row.tobytes()
        self._offsets.append(self._offsets[-1] + (len(row) if row.size else 0))

    def _in_common_dtype(self, row: Array) -> Array:
        """In text, `0 1` reads as integers until a `0 0.5` shows that the table holds floats."""
        dtype = np.result_type(*(each for each in (self._dtype, row.dtype) if each.kind == "f"))
        try:
            if dtype != self._dtype:
                cast_exactly(self._too_large, dtype)  # Refuse it as if its row were still here.
                self._data = bytearray(as_bytes(cast_exactly(self._items(), dtype)).data)
                self._dtype = dtype
            return cast_exactly(row, dtype)
        except SchemaError as error:
            reword(error, remedy="read the entries of integers and of floats as separate sets")
            raise

    def _items(self) -> Array:
        return np.frombuffer(self._data, self._dtype).reshape(-1, *self._shape)

    def take(self) -> Ragged:
        """The rows since the last call."""
        rows = Ragged(self._items(), np.frombuffer(self._offsets, np.int64))
        self._data, self._offsets = bytearray(), array("q", [0])
        return rows

    def take_early(self) -> Ragged:
        """As `take`, while a later row may still change the type of all."""
        if self._dtype.kind == "i" and not len(self._too_large):
            items = self._items()
            self._too_large = items[items.astype(FLOAT32) != items][:1]
        return self.take()

    def conformed(self, rows: Values) -> Ragged:
        """Rows that were taken earlier, in the type that all have by now."""
        (offsets,), items = unnest(rows)
        return Ragged(cast_exactly(items, self._dtype).reshape(-1, *self._shape), offsets)


def _described(item_shape: tuple[int, ...]) -> str:
    return f"a matrix of {item_shape[0]} columns" if item_shape else "a vector"


# Tables. Text and binary entries may share one file.


def _is_named_scp(table: Location) -> bool:
    return ".scp" in PurePath(table.base_name).suffixes


@contextmanager
def _open_archive(table: Location, meter: Meter | None = None) -> Iterator["_Archive"]:
    """Errors from the block name the file, and the line or byte that was reached."""
    with open_bytes(table, meter, _SCP_BYTES if _is_named_scp(table) else BUFFER_BYTES) as file:
        archive = _Archive(file)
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


class _Archive:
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
                return _read_binary(self._file)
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


# The entries of an scp file: `path`, `path:offset` or `path:offset[rows,columns]`.


def _is_scp(table: Location, line: str) -> bool:
    """Whether a table says where its values are. `line` is the text after its first key."""
    if _is_named_scp(table):
        return True
    return bool(line) and not line.startswith("[") and not is_number(line.split(maxsplit=1)[0])


def _fetch(address: str, table: Location, entry: str, job: Import) -> Array:
    """The values that an entry of the scp file `table` points to."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise FormatError("the key has no path after it", "add one, or remove the line")
    name, offset, ranges = parts.groups()
    if name.endswith("|") or name.startswith("|") or name == "-":
        raise FormatError(
            f"{address!r:.80} is a command or a pipe, and reading never runs one",
            "write its output to an ark file (with copy-feats, say) and read that",
        )
    target = job.input(LocalLocation(str(_find(name, local_path(table), entry))))
    with _open_archive(target) as archive:
        archive.seek(int(offset or 0))
        is_at_value = archive.is_at_value()
        try:
            value = archive.next_value()
            values = archive.parse(value) if isinstance(value, str) else value
        except MdsError:
            if is_at_value:
                raise
            raise FormatError(
                "no vector or matrix starts here",
                "in an ark file each starts after its key, so write the entry as `path:offset` "
                "with that byte, or read the ark file itself; audio is not read",
            ) from None
    return values if ranges is None else _cut(values, ranges)


def _find(name: str, table: Path, entry: str) -> Path:
    """Kaldi resolves a path from the working folder, but a copied data set needs its own."""
    found = [path for path in (Path(name), table.parent / name) if os.path.isfile(path)]
    if not found:
        raise FileNotFoundError(
            errno.ENOENT,
            f"{table}: {entry}: expected numbers, or a file in the working folder or beside "
            "this one, but there is no such file",
            name[:500],
        )
    if not found[0].samefile(found[-1]):
        raise SchemaError(
            f"{name!r} is both in the working folder and in {table.parent}, as two files",
            "make the paths absolute, or read it from another working folder",
        )
    return found[0]


def _cut(values: Array, ranges: str) -> Array:
    """The values in these ranges, each of which includes both its ends."""
    texts, slices = ranges.split(","), []
    for text, size, spare in zip(texts, values.shape, (_SPARE_ROWS, 0), strict=False):
        if text == ":":
            slices.append(slice(None))
        elif ends := _RANGE.fullmatch(text):
            first, last = map(int, ends.groups())
            if first < size and first <= last < size + spare:
                slices.append(slice(first, last + 1))
    if len(slices) < len(texts):
        raise SchemaError(
            f"the range {ranges!r:.60} does not fit values of shape {list(values.shape)}",
            "write [first:last] or [first:last,first:last], counting from 0",
        )
    return values[tuple(slices)]


# Binary objects, which follow the marker `\0B`. All numbers are little-endian.


def _read_binary(file: io.BufferedReader) -> Array:
    """A vector, a matrix or a vector of integers."""
    if file.peek(1).startswith(b"\4"):
        integers = _integers(file, _integers(file, 1).item())
        if file.peek(1).startswith(b"\4"):
            raise _unsupported("nested lists, such as posteriors")
        return integers
    token = read_array(file, BYTE, [3]).tobytes()
    if token in _EVENLY_COMPRESSED:
        file.read(1)  # The space that ends a token.
    token = token.removesuffix(b" ")
    if token in _PLAIN:
        dtype, rank = _PLAIN[token]
        return read_array(file, np.dtype(dtype), _integers(file, rank).tolist())
    if token != b"CM" and token not in _EVENLY_COMPRESSED:
        raise _unsupported(f"an object that starts with {token!r}")
    lowest, span = read_array(file, np.dtype("<f4"), [2])
    rows, columns = read_array(file, np.dtype("<i4"), [2]).tolist()

    # Each increment is rounded as Kaldi rounds it: one from a double, the other as a float.
    if token in _EVENLY_COMPRESSED:
        steps = read_array(file, np.dtype(_EVENLY_COMPRESSED[token]), [rows, columns])
        values: Array = lowest + np.float32(float(span) * (1 / np.iinfo(steps.dtype).max)) * steps
        return values
    steps = read_array(file, np.dtype("<u2"), [columns, 4])
    percentiles = lowest + span * np.float32(1 / 65535) * steps
    return _interpolate(percentiles, read_array(file, BYTE, [columns, rows])).T


def _interpolate(percentiles: Array, codes: Array) -> Array:
    """The values of a "CM" matrix, rounded where Kaldi rounds so as to agree bit for bit."""
    segments = _SEGMENTS[codes]
    starts = np.take_along_axis(percentiles, segments, 1)
    rises = np.take_along_axis(np.diff(percentiles), segments, 1) * _STEPS[codes]
    values: Array = starts + rises * (1 / np.diff(_KNOTS))[segments]
    return values.astype(np.float32)


def _integers(file: io.BufferedReader, count: int) -> Array:
    integers = read_array(file, _INTEGER, [count])
    if (integers["size"] != 4).any():
        raise _unsupported("something else where a 32-bit integer belongs")
    return integers["value"].astype(np.int32)


def _unsupported(found: str) -> FormatError:
    return FormatError(
        f"expected a vector, a matrix or an alignment, found {found}",
        "convert it with Kaldi, or if it is damaged, write it again",
    )
