"""The text of a CSV file, in blocks of whole rows whose quotes have been checked.

Arrow's parser takes any quotes: one that is never closed swallows the rows after it.
"""

import codecs
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mds.base.errors import FormatError, LimitError, concerning
from mds.core.dtypes import Array
from mds.importers.lines import LONGEST_LINE
from mds.importers.tables.csv.options import CsvOptions

SEPARATORS = "\t,;|"
PLAIN_QUOTES = "if its quotes are plain characters, pass quotes=False"

_IN_QUOTES = rb'"[^"]*+(?:""[^"]*+)*+'
_LINE_END = re.compile(rb"\r?\n|\r(?=.)", re.DOTALL)
_EMPTY_ROW = re.compile(rb'(?:[\s,;|]|"")*')
_EXCEL_HINT = re.compile(rb"sep=([\t,;|])\s*")
_LINE_BYTES = 8 << 10


class Block(NamedTuple):
    text: bytes
    """In UTF-8, unless the file is not what it was taken for."""
    first_line: int

    def line_at(self, position: int) -> int:
        return self.first_line + count_lines(self.text[:position])


def count_lines(text: bytes) -> int:
    """Old Macs end a line with CR alone."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord("\n"))) or text.count(b"\r")


def without_quoted(text: bytes) -> str:
    """With nothing left of a quoted cell but its line ends."""
    rest = re.sub(_IN_QUOTES + b'"?', lambda cell: b"\n" * cell[0].count(b"\n"), text)
    return rest.decode(errors="replace")


def undecodable(line: int, options: CsvOptions) -> FormatError:
    return FormatError(
        f"line {line} is not {options.encoding or 'UTF-8'} text",
        "save it as UTF-8, or name its encoding, as in encoding='cp1252' or encoding='utf-16'",
    )


class CsvText:
    """Reads up to the first row at once, and finds the separator in it.

    Attributes:
        first_row: The header, or with `names` the first row of values. None if the file is empty.
        has_separator: Whether one was given or found. If not, the file has one column.
    """

    def __init__(self, file: io.BufferedReader, options: CsvOptions, default: str) -> None:
        self._file, self._options, self._line, self._rest = file, options, 1, b""
        self._decoder = options.encoding and codecs.getincrementaldecoder(options.encoding)()
        stated, start = self._skip_to_table()
        bare = without_quoted(_unescaped(start, options.escape) if options.escape else start)
        separator = options.separator or stated or self._separator_in(bare)
        self.separator, self.has_separator = separator or default, bool(separator)
        # People who type `a, b` mean the space as a part of the separator.
        gaps = re.findall(rf"{re.escape(self.separator)}( ?)(?=[^\r\n])", bare)
        self._is_spaced = bool(gaps) and all(gaps) and self.separator != " "
        self._quoting = _Quoting(self.separator, self._is_spaced, options.escape)
        self.first_row = self._block(start) if start else None

    def blocks(self, size: int) -> Iterator[Block]:
        """The rows after the first."""
        while text := self._read(size):
            yield self._block(text)

    def _read(self, size: int = 0) -> bytes:
        """About so many bytes, and on to the end of their line."""
        pieces, rest = [self._rest, self._more(size)] if size else [], b"" if size else self._rest
        while not (end := _LINE_END.search(rest)) and (more := self._more(len(rest) + _LINE_BYTES)):
            if len(rest) > LONGEST_LINE:
                raise LimitError(f"a line is longer than {LONGEST_LINE:,} bytes", "split it")
            rest += more
        stop = end.end() if end else len(rest)
        self._rest = rest[stop:]
        return b"".join([*pieces, rest[:stop]])

    def _more(self, size: int) -> bytes:
        data = self._file.read(size)
        try:
            return self._decoder.decode(data, not data).encode() if self._decoder else data
        except UnicodeError as error:
            before = self._rest + data[: getattr(error, "start", 0)]
            raise undecodable(self._line + count_lines(before), self._options) from None

    def _skip_to_table(self) -> tuple[str | None, bytes]:
        """The separator if a line states it, as for Excel; and the first line of the table."""
        separator, skipped = None, self._options.skip_rows or 0
        # In one column with no header, an empty row may be the first value.
        keeps_empty = len(self._options.names or ()) == 1
        while line := self._read().removeprefix(codecs.BOM_UTF8):
            if b"\0" in line:
                raise undecodable(self._line, self._options)
            if hint := _EXCEL_HINT.fullmatch(line):
                separator = hint[1].decode()
            elif self._line > skipped and (keeps_empty or not _EMPTY_ROW.fullmatch(line)):
                break
            self._line += 1
        return separator, line

    def _separator_in(self, line: str) -> str | None:
        found = [each for each in SEPARATORS if each in line]
        if len(found) > 1 and "\t" not in found:  # Nobody puts a tab in a name.
            raise FormatError(
                f"line {self._line} has both {found[0]!r} and {found[1]!r} between its cells",
                f"pass the right one, as in separator={found[1]!r}",
            )
        return found[0] if found else None

    def _block(self, text: bytes) -> Block:
        """These lines, and those that their last cell goes on in."""
        if has_quotes := self._options.quotes is not False and b'"' in text:
            text = self._with_quotes_closed(text)
        first, self._line = self._line, self._line + count_lines(text)
        text = self._quoting.without_spaces(text) if self._is_spaced else text
        return Block(self._quoting.without_escapes(text) if has_quotes else text, first)

    def _with_quotes_closed(self, text: bytes) -> bytes:
        pieces, size, opening = [text], len(text), 0
        while (stop := self._quoting.checked_up_to(text)) < len(text):
            if stop or len(pieces) == 1:
                opening = size - len(text) + stop
            is_open = self._quoting.stays_open(text, stop)
            if not (is_open and size - opening <= LONGEST_LINE and (line := self._read())):
                block = Block(b"".join(pieces), self._line)
                with concerning(f"line {block.line_at(opening)}"):
                    raise self._bad_quote(block.text[opening:], is_open)
            pieces.append(line)
            text, size = b'"' + line, size + len(line)  # The next line starts within quotes.
        return b"".join(pieces)

    def _bad_quote(self, text: bytes, is_open: bool) -> FormatError:
        """`text` starts with the cell at fault."""
        cell = re.match(_IN_QUOTES + b'"?', text)
        if cell and rb"\"" in cell[0] and not self._options.escape:
            return FormatError(
                "a quote within quotes has a backslash before it, as Spark writes it",
                r"pass escape='\\'; if the backslash is a part of the text, mend the quotes",
            )
        fault = "is never closed" if is_open else "closes in the middle of its cell"
        return FormatError(f"a quote {fault}", f"mend it; or, {PLAIN_QUOTES}")


def _unescaped(text: bytes, escape: str) -> bytes:
    """With each escaped quote doubled, and each escaped escape single."""
    pattern = rb'%b(["%b])' % (own := re.escape(escape).encode(), own)
    return re.sub(pattern, lambda pair: b'""' if pair[1] == b'"' else pair[1], text)


class _Quoting:
    """A cell that starts with a quote must end with one. In any other, a quote is plain."""

    def __init__(self, separator: str, is_spaced: bool, escape: str | None) -> None:
        self._escape, in_quotes = escape, _IN_QUOTES
        if escape:
            in_quotes = rb'"(?s:[^"%b]++|%b.?|"")*+' % ((re.escape(escape).encode(),) * 2)
        own = re.escape(separator).encode()
        start = rb"(?<![^%b\r\n])" % own
        start = rb"(?:%b|(?<=%b ))" % (start, own) if is_spaced else start
        quoted = rb'%b%b" *+(?![^%b\r\n])' % (start, in_quotes, own)
        self._quoted, self._not_closed = re.compile(quoted), re.compile(in_quotes + rb"\Z")
        self._sound = re.compile(rb'(?:[^"]++|%b|(?!%b)")*+' % (quoted, start))
        self._spaces = re.compile(rb"(%b)|(?<=%b) " % (quoted, own))
        self._is_edge: Array = np.isin(np.arange(256), list(f'{separator}"\r\n'.encode()))

    def checked_up_to(self, text: bytes) -> int:
        """The position of the first quote that opens a cell and does not close it, or the end."""
        is_worth_trying = len(text) > _LINE_BYTES and not self._escape
        if is_worth_trying and self._are_all_in_pairs(np.frombuffer(text, np.uint8)):
            return len(text)
        return self._sound.match(text).end()  # type: ignore[union-attr]

    def _are_all_in_pairs(self, text: Array) -> bool:
        """The usual case, which NumPy checks several times as fast as the expression."""
        quotes = np.flatnonzero(text == ord('"'))
        outside = np.append(quotes[::2] - 1, quotes[1::2] + 1)
        return len(quotes) % 2 == 0 and bool(self._is_edge[text.take(outside, mode="clip")].all())

    def stays_open(self, text: bytes, opening: int) -> bool:
        return bool(self._not_closed.match(text, opening))

    def without_escapes(self, text: bytes) -> bytes:
        """Outside quotes the escape is a plain character. Arrow's parser would drop it there."""
        if not (escape := self._escape):
            return text
        return self._quoted.sub(lambda cell: _unescaped(cell[0], escape), text)

    def without_spaces(self, text: bytes) -> bytes:
        return self._spaces.sub(rb"\1", text)
