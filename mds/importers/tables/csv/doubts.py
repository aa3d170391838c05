"""Signs that the first row of a CSV file is not its header, or that another row is no example.

Each is a refusal, which `skip_rows` overrules. Importing this module imports pyarrow.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from mds.base.errors import FormatError
from mds.importers.lines import BOM
from mds.importers.tables.csv.text import SEPARATORS, Block, without_quoted

import pyarrow.compute as pc  # isort: skip (an import above says how to install it)

FIRST_LINES = 20
"""How far down a header is looked for."""

_VALUE = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?|\d{4}-\d\d-\d\d([T ].*)?")
_INTEGER = re.compile(r"[-+]?\d+")
_YEAR = re.compile(r"(1[89]|2[01])\d\d")
_BOOL = re.compile(r"(?i)true|false")
_NOT_FINITE = re.compile(r"(?i)[-+]?(nan|inf)")
_TOTAL = re.compile(r"(?i)(grand )?totals?:?")
# So many values below a word make it likely that the word is a name or a unit.
_FEWEST_VALUES = 2


def skip_to(line: int) -> str:
    return f"if the header is line {line}, below a title, pass skip_rows={line - 1}"


class Doubts(NamedTuple):
    header: list[str]
    line: int
    has_separator: bool
    nulls: Sequence[str]

    @property
    def _overrule(self) -> str:
        return f"if the file is right as it is, pass skip_rows={self.line - 1}"

    def check_text(self, first: Block) -> None:
        """A title with no separator would make the table below it one column of text."""
        if self.has_separator:
            return
        lines = without_quoted(first.text[: 1 << 16]).splitlines()[:FIRST_LINES]
        for separator in SEPARATORS:
            counts = {n: line.count(separator) for n, line in enumerate(lines) if line.strip()}
            start = next((number for number, count in counts.items() if count), len(lines))
            below = [count for number, count in counts.items() if number >= start]
            if len(below) > 1 and sum(map(bool, below)) > len(below) / 2:
                widest = max(counts, key=counts.__getitem__)
                raise FormatError(
                    f"line {self.line} is one cell, but the lines below have {separator!r} in them",
                    f"{skip_to(first.first_line + widest)}; if it is one column, pass a separator= "
                    "that it does not hold",
                )

    def check_rows(self, batch: Any, line_of: Callable[[int], int], is_first: bool) -> None:
        if is_first:
            columns = [list(map(self._text, each[:FIRST_LINES].to_pylist())) for each in batch]
            self._refuse_title(columns, line_of)
            self._refuse_values_as_names(columns)
            self._refuse_second_header(columns, line_of)
        self._refuse_repeated_header(batch, line_of)

    def check_end(self, batch: Any, line_of: Callable[[int], int]) -> None:
        cells = [self._text(each[-1].as_py()) for each in batch] if len(batch) else []
        words = [cell for cell in cells if cell and not _VALUE.fullmatch(cell)]
        has_sums = any(map(_VALUE.fullmatch, cells))
        if has_sums and len(words) == 1 and _TOTAL.fullmatch(words[0]):
            raise FormatError(
                f"line {line_of(len(batch) - 1)} looks like a row of totals",
                f"remove it; or, {self._overrule}",
            )

    def _text(self, cell: str | None) -> str:
        """Empty for a null, or for NaN, which are signs of neither a name nor a value."""
        text = (cell or "").strip()
        return "" if text in self.nulls or _NOT_FINITE.fullmatch(text) else text

    def _refuse_title(self, columns: list[list[str]], line_of: Callable[[int], int]) -> None:
        """A spreadsheet fills a title's row with empty cells. pandas' index has no name either."""
        for number, (name, cells) in enumerate(zip(self.header, columns, strict=True)):
            if number and not name and any(cells):
                filled = [sum(map(bool, row)) for row in zip(*columns, strict=True)]
                raise FormatError(
                    f"line {self.line} has no name for column {number + 1}, which has values",
                    f"{skip_to(line_of(filled.index(max(filled))))}; {self._overrule}",
                )

    def _refuse_values_as_names(self, columns: list[list[str]]) -> None:
        if self._are_numbered(columns):
            return
        for name, cells in zip(self.header, columns, strict=True):
            if self._is_like(name, cells):
                raise FormatError(
                    f"line {self.line} holds a value, {name!r:.40}, where a name should be",
                    f"if there is no header, pass names=; {self._overrule}",
                )

    def _is_like(self, name: str, cells: list[str]) -> bool:
        """Whether a column's name might as well be one of its cells."""
        if _BOOL.fullmatch(name):
            return any(map(_BOOL.fullmatch, cells))
        if _VALUE.fullmatch(name):
            return any(map(_VALUE.fullmatch, cells)) or not any(cells)
        return bool(name) and not self._text(name) and _are_values(cells)

    def _are_numbered(self, columns: list[list[str]]) -> bool:
        """Whether the header counts its columns, as pandas does, or names them by year.

        A row of values may count by chance, so something else must set the header apart.
        """
        named = list(zip(self.header, columns, strict=True))
        numbered = [(name, cells) for name, cells in named if _VALUE.fullmatch(name)]
        numbers = [name for name, _ in numbered]
        if len(numbers) < 2 or not all(map(str.isdecimal, numbers)):
            return False
        if any(int(b) != int(a) + 1 for a, b in pairwise(numbers)):
            return False
        has_index = not self.header[0] and numbers[0] == "0"
        words = (cells for name, cells in named if self._text(name) and name not in numbers)
        if has_index or any(map(_are_values, words)):
            return True
        form = _YEAR if _YEAR.fullmatch(numbers[0]) else _INTEGER
        return not any(all(map(form.fullmatch, filter(None, cells))) for _, cells in numbered)

    def _refuse_second_header(
        self, columns: list[list[str]], line_of: Callable[[int], int]
    ) -> None:
        tops = [cells[0] for cells in columns if _are_values(cells[1:], _FEWEST_VALUES)]
        words = list(filter(None, tops))
        if words and not any(map(_VALUE.fullmatch, tops)) and len(words) >= len(tops) / 2:
            line = line_of(0)
            raise FormatError(
                f"line {line} has only words, such as {words[0]!r:.40}, above columns of values",
                f"{skip_to(line)}; if it holds units, pass names= and skip_rows={line}; "
                f"{self._overrule}",
            )

    def _refuse_repeated_header(self, batch: Any, line_of: Callable[[int], int]) -> None:
        """As files that were joined with `cat` have."""
        if len(self.header) < 2 or not any(self.header):
            return
        number = max(n for n, name in enumerate(self.header) if name)
        is_named = pc.fill_null(pc.equal(batch[number], self.header[number]), False)
        for row in pc.indices_nonzero(is_named)[:FIRST_LINES].to_pylist():
            if [(each[row].as_py() or "").strip(f' "{BOM}') for each in batch] == self.header:
                raise FormatError(
                    f"line {line_of(row)} repeats the header",
                    f"remove it, or read the files that were joined; {self._overrule}",
                )


def _are_values(cells: list[str], fewest: int = 1) -> bool:
    filled = list(filter(None, cells))
    return len(filled) >= fewest and all(map(_VALUE.fullmatch, filled))
