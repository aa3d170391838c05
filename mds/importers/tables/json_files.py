"""JSON: an object on each line, or one array of objects."""

import io
import json
import re
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from mds.base.errors import FormatError, LimitError, MdsError, concerning
from mds.base.progress import Meter
from mds.core.convert.choices import Choices
from mds.importers.lines import BOM, LONGEST_LINE, checked_utf8, lines_of, parse_float
from mds.importers.pipeline import Import
from mds.importers.streams import FETCH_AGAIN
from mds.importers.tables import rows
from mds.importers.tables.files import TableFile, is_part, suffix_of
from mds.importers.tables.rows import Rows
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, TableBatches

_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[")
_SPACES = re.compile(r"\s*")
_WRITE_ROWS = 'write each row as {"name": value}'
_READ_CHARACTERS = 1 << 18
_FIRST_ROWS = 100
_LARGEST_DESCRIPTION = 4 << 20
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789E", b"000000000e")


class _Row(NamedTuple):
    values: dict[str, Any]
    line: int
    characters: int


def batches(
    files: list[TableFile],
    choices: Choices,
    job: Import,
    defaults: Mapping[str, Mapping[str, Any]] | None = None,
) -> TableBatches:
    """Each byte counts twice: once as it is parsed, and once as it is converted.

    `defaults` has, by a file's name, the values of keys that its rows may lack.
    """
    job.meter.total = 2 * sum(file.size for file in files)
    with closing(_groups(files, job.meter)) as groups:
        filled = (_with_defaults(each, (defaults or {}).get(each.file)) for each in groups)
        yield from rows.batches(filled, choices, files[0].name, job)


def _with_defaults(group: Rows, defaults: Mapping[str, Any] | None) -> Rows:
    for key, value in (defaults or {}).items():
        for row in group.dicts:
            row.setdefault(key, value)
    return group


def _groups(files: list[TableFile], meter: Meter) -> Generator[Rows, None, None]:
    for file in files:
        dicts, numbers, size = list[Any](), list[int](), 0
        for values, line, characters in _rows(file, meter):
            dicts.append(values)
            numbers.append(line)
            # As Python objects, numbers take ten times their text.
            if (size := size + characters) >= BATCH_BYTES // 4 or len(dicts) == BATCH_ROWS:
                yield Rows(dicts, numbers, "line", file.name)
                dicts, numbers, size = [], [], 0
        if dicts:
            yield Rows(dicts, numbers, "line", file.name)


def first_keys(file: TableFile) -> set[str]:
    """Those of the first rows. One row is too few, as Spark leaves out the key of a null."""
    with closing(_rows(file)) as found:
        return {key for row in islice(found, _FIRST_ROWS) for key in row.values}


def keys_of_lone_object(file: TableFile) -> set[str] | None:
    """Its keys, if the file is a small object that may describe a table. Otherwise None."""
    with suppress(ValueError, RecursionError), file.content() as plain:
        if isinstance(found := json.loads(plain.read(_LARGEST_DESCRIPTION)), dict):
            # A list of objects may be rows, unless it is the list of a shard set.
            firsts = (each[0] for each in found.values() if isinstance(each, list) and each)
            if "shards" in found or not any(isinstance(first, dict) for first in firsts):
                return set(found)
    return None


def _rows(file: TableFile, meter: Meter | None = None) -> Generator[_Row, None, None]:
    with file.content(meter) as plain:
        if _ARRAY.match(plain.peek(1)):
            yield from _Array(plain).rows()
            return
        with lines_of(plain) as lines:
            found = _of_lines(lines)
            if len(first := list(islice(found, 2))) == 1 and _is_document(first[0].values, file):
                raise _one_document("; if it is one row, put [ and ] around it")
            yield from chain(first, found)


# An object on each line


def _of_lines(lines: Iterator[str]) -> Iterator[_Row]:
    is_first = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        if is_first and text == "{":
            raise _one_document()
        if is_first and text[0] != "{" and text.count(separator := max(",;\t|", key=text.count)):
            raise FormatError("it looks like CSV, not JSON", f"pass separator={separator!r}")
        try:
            row = parsed(text)
        except FormatError:
            raise
        except (ValueError, RecursionError) as error:
            raise _invalid(text, error, "mend or remove the line") from None
        yield _Row(_required_object(row, text), number, len(text))
        is_first = False


def _is_document(row: dict[str, Any], file: TableFile) -> bool:
    """Whether a file's only object is likely to be the whole table, and not a row of it."""
    is_of_pandas = all(isinstance(each, dict) and "0" in each for each in row.values())
    is_nested = any(isinstance(each, list | dict) for each in row.values())
    is_lines = suffix_of(file.name) in ("jsonl", "ndjson") or is_part(file.location.base_name)
    return is_nested and (is_of_pandas or not is_lines)


def _one_document(more: str = "") -> FormatError:
    return FormatError(
        "it is one JSON object, not an array of rows or a row on each line",
        "in Python, give mds.from_table the part of json.load(file) that holds the rows, or "
        f"pandas.read_json(path) if pandas wrote it{more}",
    )


# One array


class _Array:
    """Reads the objects of an array one at a time, so that the file need not fit the memory."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = io.TextIOWrapper(file, "utf-8", "surrogateescape")
        self._text, self._at, self._line = "", 0, 1
        self._decoder = _DECODER

    def rows(self) -> Iterator[_Row]:
        with self._file:
            try:
                yield from self._rows()
            except MdsError:
                with concerning(f"line {self._line}"):
                    raise

    def _rows(self) -> Iterator[_Row]:
        self._take(BOM)
        self._take("[")
        is_open = not self._take("]")
        while is_open:
            yield self._row()
            if (is_open := not self._take("]")) and not self._take(","):
                raise self._unexpected("a comma or ]")
        if self._next_character():
            raise self._unexpected("the end of the file")

    def _row(self) -> _Row:
        if (opening := self._next_character()) == "]":
            raise FormatError("a comma follows the last row", "remove it")
        if opening != "{":
            raise self._unexpected("a row", _WRITE_ROWS)
        while True:
            try:
                values, end = self._decoder.raw_decode(self._text, self._at)
                break
            except FormatError:
                raise
            except (ValueError, RecursionError) as error:
                # The object may only go on past what has been read.
                if len(self._text) - self._at > LONGEST_LINE:
                    raise LimitError(
                        f"no row ends within {LONGEST_LINE:,} characters ({error})", "mend it"
                    ) from None
                if not self._read_more():
                    start = self._text[self._at : self._at + 60]
                    self._move_to(getattr(error, "pos", self._at))
                    raise _invalid(start, getattr(error, "msg", error), "mend it") from None
        row = _Row(values, self._line, end - self._at)
        self._move_to(end)
        return row

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if more := self._file.read(max(_READ_CHARACTERS, len(rest))):
            self._text, self._at = rest + checked_utf8(more), 0
            self._decoder = _decoder_for(self._text)
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _next_character(self) -> str:
        """The first that is not white space. Empty at the end of the file."""
        while True:
            self._move_to(_SPACES.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        is_next = self._next_character() == character
        self._at += is_next
        return is_next

    def _unexpected(self, wanted: str, remedy: str = "mend it") -> FormatError:
        if found := self._text[self._at : self._at + 40]:
            return FormatError(f"expected {wanted}, found {found!r}", remedy)
        return FormatError("the array is cut short", FETCH_AGAIN)


# One object


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise FormatError(f"the key {repeated!r:.60} appears twice", "remove one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
_CHECKING_FLOATS = json.JSONDecoder(object_pairs_hook=_object, parse_float=parse_float)


def _decoder_for(text: str) -> json.JSONDecoder:
    """Checking each float is slow, so do it only if one may be past 1e308, by its long parts."""
    pattern = text.encode().translate(_DIGITS_AS_ZERO, b"+")
    return _CHECKING_FLOATS if b"0e000" in pattern or b"0" * 200 in pattern else _DECODER


def parsed(text: str) -> Any:
    return _decoder_for(text).decode(text)


def _invalid(text: str, cause: object, remedy: str) -> FormatError:
    if isinstance(cause, json.JSONDecodeError):
        cause = f"{cause.msg} at character {cause.colno}"
    return FormatError(f"{text!r:.40} is not valid JSON ({cause})", remedy)


def _required_object(row: Any, text: str) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise FormatError(f"{text!r:.40} is not a JSON object", _WRITE_ROWS)
    return row
