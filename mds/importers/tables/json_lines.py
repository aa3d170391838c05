"""JSON Lines: an object on each line."""

import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from mds.base.errors import FormatError
from mds.base.progress import Meter
from mds.importers.lines import lines_of, parse_float
from mds.importers.streams import metered, unpacked
from mds.importers.tables.files import TableFile
from mds.importers.tables.rows import Rows
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS

_DOCUMENT = re.compile(r"\{$|\[\s*(\{|\]|$)")  # A list of anything but objects holds no rows.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise FormatError(f"the key {repeated!r:.60} appears twice", "remove one")
    return found


_decode = json.JSONDecoder(object_pairs_hook=_object).decode
_decode_checking_floats = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=parse_float
).decode
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789E", b"000000000e")


def _may_overflow(text: str) -> bool:
    """A quick test, as checking each float is slow. One past 1e308 has a long part."""
    pattern = text.encode().translate(_DIGITS_AS_ZERO, b"+")
    return b"0e000" in pattern or b"0" * 200 in pattern


def groups(files: list[TableFile], meter: Meter) -> Generator[Rows, None, None]:
    for file in files:
        yield from _groups(file, meter)


def _groups(file: TableFile, meter: Meter) -> Iterator[Rows]:
    name = file.name
    dicts, numbers, size, is_first = list[Any](), list[int](), 0, True
    with unpacked(metered(file.stream(), meter), name) as plain, lines_of(plain) as lines:
        for number, line in enumerate(lines, 1):
            if not line or line.isspace():
                continue
            dicts.append(_row(line, is_first))
            numbers.append(number)
            size, is_first = size + len(line), False
            # As Python objects, numbers take ten times their text.
            if size >= BATCH_BYTES // 4 or len(dicts) == BATCH_ROWS:
                yield Rows(dicts, numbers, "line", name)
                dicts, numbers, size = [], [], 0
    if dicts:
        yield Rows(dicts, numbers, "line", name)


def _in_python(table: str, rest: str = "") -> str:
    return f"read it with mds.from_table({table}){rest}"


def _row(line: str, is_first: bool) -> dict[str, Any]:
    text = line.strip()
    if is_first and _DOCUMENT.match(text):
        raise FormatError(
            "it is one JSON document, not an object on each line",
            _in_python("json.load(file)", ", or with the part that holds the rows"),
        )
    if is_first and text[0] not in "{[" and text.count(sep := max(",;\t", key=text.count)):
        option = "" if sep == "," else f", sep={sep!r}"
        raise FormatError(
            "it looks like CSV, not JSON Lines", _in_python(f"pandas.read_csv(path{option})")
        )
    try:
        row = (_decode_checking_floats if _may_overflow(text) else _decode)(text)
    except FormatError:
        raise
    except (ValueError, RecursionError) as error:
        cause = (
            f"{error.msg} at character {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise FormatError(
            f"{text!r:.40} is not valid JSON ({cause})", "mend or remove the line"
        ) from None
    if not isinstance(row, dict):
        raise FormatError(f"{text!r:.40} is not a JSON object", 'write each row as {"name": value}')
    return row
