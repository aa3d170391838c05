"""Vectors of one length, such as i-vectors or word embeddings, as lines of `key v1 v2 ...`."""

import re
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import NamedTuple, Unpack

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, MdsError, SchemaError
from mds.base.progress import Meter, Progress
from mds.core.display import counted, printable
from mds.core.dtypes import Array
from mds.dataset.sets import LazyDataSet, MultiDataSet
from mds.importers.headers import doubtful, header_error, is_column_name
from mds.importers.labels import KeyedExamples, Labels
from mds.importers.lines import (
    BOM,
    FLOAT32,
    WRITE_NUMBERS,
    open_lines,
    parse_floats,
    split_at_ascii_spaces,
)
from mds.importers.pipeline import Import, Parts, reader
from mds.importers.streams import FETCH_AGAIN
from mds.storage.io.locations import Location
from mds.storage.io.searches import Files
from mds.storage.io.targets import PathLike
from mds.storage.save import SaveOptions

_DECIMAL = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_FLOAT = re.compile(rf"{_DECIMAL.pattern}|[-+]?[0-9]+[eE][-+][0-9]+")
_COUNT_LINE = re.compile(r"\s*([0-9]{1,18})\s+([1-9][0-9]{0,8})\s*")

_ADD_KEYS = "start each line with a key, or if this is one, put the values in [ brackets ]"
_ONLY_NUMBERS = f"{WRITE_NUMBERS}; remove any header, and join the words of a key with _"


@reader
def read_vectors(
    paths: PathLike | Iterable[PathLike],
    *,
    labels: Labels = None,
    strict: bool = True,
    out: PathLike | None = None,
    progress: Progress | None = None,
    **saving: Unpack[SaveOptions],
) -> MultiDataSet[Array] | LazyDataSet:
    """Read lines of `key v1 v2 ...` or `key [ v1 v2 ... ]` as the float32 feature `vector`.

    Each example's metadata is `{"key": key}`. A file may start with the line `count width`, as
    those of word2vec and fastText do.

    Args:
        paths: A file, a glob, a folder, or a list of them.
        labels: Where `label` gets its classes: a file of `key class` lines, a mapping from key
            to class, or `"filename"` when there is one file for each class.
        strict: Refuse a file that seems to have a header, or no keys.
        out: Stream to this path or URL, with the options of `save`, and return it opened.
        progress: Called with the bytes of the files that are read, and their bytes in all.
    """
    job = Import(out, saving, progress)
    return job.run(_parts(job, job.find(paths, Files()), labels, strict))


def _parts(job: Import, files: list[Location], labels: Labels, strict: bool) -> Parts:
    vectors = _Vectors(KeyedExamples(job, labels, files, strict), strict)
    for file in files:
        yield from vectors.read(file, job.meter)
    yield vectors.take_part()


class _Entry(NamedTuple):
    key: str
    vector: "array[float]"


class _Vectors:
    def __init__(self, examples: KeyedExamples, strict: bool) -> None:
        self._examples, self._strict, self._values = examples, strict, array("f")
        self._width, self._width_from = 0, ""

    def take_part(self) -> MultiDataSet[Array]:
        values, self._values = np.frombuffer(self._values, FLOAT32), array("f")
        shape = (-1 if self._width else 0, self._width)
        return self._examples.take_part("vector", values.reshape(shape))

    def read(self, file: Location, meter: Meter) -> Parts:
        """Add a file's vectors, and yield each part that they fill."""
        name, count, float_keys, promised = printable(file.name), 0, 0, None
        with open_lines(file, meter, keeps_bom=True) as every_line:
            lines: Iterator[str] = (line for line in every_line if line.lstrip(BOM).strip())
            if not (first := next(lines, "").lstrip(BOM)):
                return
            readings = _readings(first)
            if not self._width:
                _require_key(readings[0].key, first)
            # Only the second line can tell what the first is, or where its key ends.
            counts = _COUNT_LINE.fullmatch(first)
            second = list(islice(lines, 1)) if counts or len(readings) > 1 else []
            if counts and second and _is_count_line(int(counts[2]), second[0]):
                self._expect(int(counts[2]), f"the first line of {printable(file.base_name)}")
                promised, lines = int(counts[1]), chain(second, lines)  # A BOM is part of a word.
            else:
                key, vector = _likeliest(readings, second)
                self._expect(len(vector), f"{key!r:.80} in {printable(file.base_name)}")
                lines = (line.lstrip(BOM) for line in chain([first], second, lines))
            for key, vector in map(self._entry, lines):
                self._values += vector
                count += 1
                float_keys += bool(_FLOAT.fullmatch(key))
                if self._examples.add(key, file, len(vector) * vector.itemsize):
                    yield self.take_part()
        if promised is None and self._strict:
            _check_layout(name, first, count, float_keys)
        if promised not in (None, count):
            raise CorruptFileError(
                f"{name}: its first line promises {promised:,} vectors, but it holds {count:,}",
                f"{FETCH_AGAIN}, or if you changed it, remove that line",
            )

    def _expect(self, width: int, source: str) -> None:
        if not self._width:
            self._width, self._width_from = width, source

    def _entry(self, line: str) -> _Entry:
        readings = _readings(line)
        for entry in readings:
            if len(entry.vector) == self._width:
                return entry
        key, vector = readings[0]
        raise SchemaError(
            f"{key!r:.80} has {counted(len(vector), 'value')}, but {self._width_from} "
            f"has {self._width}",
            "mend the line that is cut short, remove any header, or read vectors of unequal "
            "length with mds.read_kaldi",
        )


def _is_count_line(width: int, second: str) -> bool:
    """Whether two integers on line 1 are `count width`, and not a key and its one value."""
    widths = _widths(second)
    if 1 not in widths:
        return True
    return not second.split()[0].isdecimal() if width == 1 else width in widths


def _likeliest(readings: list[_Entry], later: list[str]) -> _Entry:
    """The reading whose width a later line also has, or else the widest."""
    widths = {width for line in later for width in _widths(line)}
    return max(readings, key=lambda each: (len(each.vector) in widths, len(each.vector)))


def _widths(line: str) -> set[int]:
    return {len(entry.vector) for entry in _readings(line)}


def _readings(line: str) -> list[_Entry]:
    """The ways to parse a line: a non-ASCII space may be a part of the key, or may end it."""
    splits = [split_at_ascii_spaces(line, 1)]
    if splits[0][0].split() != splits[0][:1]:
        splits.append(line.split(maxsplit=1))
    readings = []
    for words in splits:
        with suppress(MdsError):
            readings.append(_parse(*words))
    return readings or [_parse(*splits[0])]


def _parse(key: str, numbers: str = "") -> _Entry:
    if (numbers := numbers.strip()).startswith("["):
        if not numbers.endswith("]"):
            raise FormatError(
                f"the vector {key!r:.80} has no closing bracket",
                "mend the line if it is cut short, or read matrices with mds.read_kaldi",
            )
        numbers = numbers[1:-1]
    if not (vector := parse_floats(numbers, _ONLY_NUMBERS)):
        raise FormatError(
            f"expected `key v1 v2 ...`, found {key!r:.60}",
            "separate the key and its values with spaces",
        )
    return _Entry(key, vector)


def _require_key(key: str, line: str) -> None:
    """Refuse a file with no keys, in which each vector's first value would pass for its key."""
    if _DECIMAL.fullmatch(key) and "[" not in line:
        raise FormatError(f"it starts with the number {key:.40}, where a key belongs", _ADD_KEYS)


def _check_layout(file: str, first: str, count: int, float_keys: int) -> None:
    key, *values = first.split()
    counts = _COUNT_LINE.fullmatch(first)
    are_numbered = any(values == [str(n + start) for n in range(len(values))] for start in (0, 1))
    may_count = counts and int(counts[1]) == count - 1 and (counts[2] == "1" or count == 1)
    if may_count or (are_numbered and len(values) > 1 and is_column_name(key)):
        raise header_error(file, first.strip(), "a vector")
    if 2 * float_keys >= count and "[" not in first:
        raise doubtful(
            f"{file}: its keys look like the first values of vectors that have none", _ADD_KEYS
        )
