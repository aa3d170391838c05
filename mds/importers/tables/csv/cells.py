"""One CSV file as named columns of text. Importing this module imports pyarrow."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mds.base.errors import FormatError, LimitError, SchemaError, concerning
from mds.base.progress import Meter
from mds.base.threads import ordered_map
from mds.core.convert.arrow import pa
from mds.core.convert.choices import require_distinct
from mds.core.dtypes import Ints
from mds.importers.tables.csv.doubts import FIRST_LINES, Doubts, skip_to
from mds.importers.tables.csv.options import CsvOptions
from mds.importers.tables.csv.text import PLAIN_QUOTES, Block, CsvText, count_lines, undecodable
from mds.importers.tables.files import Kind, TableFile, kind_by_name, suffix_of
from mds.tables.batches import BATCH_BYTES

import pyarrow.compute as pc  # isort: skip (an import above says how to install it)
import pyarrow.csv  # isort: skip

T = TypeVar("T")

_MOST_COLUMNS = 100_000
# Arrow parses long cells three times as fast in pieces of this size. It refuses a longer row.
_PIECE_BYTES = 256 << 10


class Cells(NamedTuple):
    """Some rows of a file, with a null for each empty cell."""

    batch: Any
    positions: Ints
    """For each row, how many rows come before it in its block, empty ones too."""
    first_line: int
    file: str
    separator: str
    first_blank: int | None = None
    """In a file of one column, the position of the first blank line that was left out."""

    def line(self, row: int) -> int:
        return self.line_of(int(self.positions[row]))

    def line_of(self, position: int) -> int:
        earlier = self.batch[: int(self.positions.searchsorted(position))]
        breaks = (pc.sum(pc.count_substring(cells, "\n")).as_py() or 0 for cells in earlier.columns)
        return self.first_line + position + sum(breaks)

    def place(self, row: int) -> str:
        return f"line {self.line(row)}"


def unnamed(number: int) -> str:
    """The name of a column that the header leaves blank."""
    return f"column_{number + 1}"


@contextmanager
def open_csv(file: TableFile, options: CsvOptions, meter: Meter | None) -> Iterator[CsvFile | None]:
    """None if the file is empty. With no meter, little more than its header is fetched."""
    with file.content(meter) as plain:
        text = CsvText(plain, options, "\t" if suffix_of(file.name) in ("tsv", "tab") else ",")
        is_said_to_be_csv = options.are_given or kind_by_name(file.name) is Kind.CSV
        if text.first_row and not (text.has_separator or is_said_to_be_csv):
            raise FormatError(
                "it is not Parquet, Arrow or JSON, and its first line has no separator of CSV",
                "if it is CSV, pass separator=; for other data, see `mds import --help`",
            )
        yield text.first_row and CsvFile(file.name, text, text.first_row, options)


class CsvFile:
    def __init__(self, name: str, text: CsvText, first_row: Block, options: CsvOptions) -> None:
        self._name, self._text, self._first_row, self._options = name, text, first_row, options
        header = self._header()
        self.names = _names(header, options.names, first_row.first_line)
        self._doubts = None
        if options.skip_rows is None and options.names is None:  # Or the user has looked at it.
            self._doubts = Doubts(header, first_row.first_line, text.has_separator, options.nulls)

    def mapped(self, work: Callable[[Cells], T]) -> Iterator[T]:
        """`work` of each block's cells, on several threads. There is at least one block."""
        blocks, doubts = self._text.blocks(BATCH_BYTES), self._doubts
        first = next(blocks, Block(b"", 0))
        if self._options.names:
            first = self._first_row._replace(text=self._first_row.text + first.text)
        if doubts:
            doubts.check_text(first)

        def parse(block: Block) -> tuple[Cells, T]:
            cells = self._cells(block)
            if doubts:
                doubts.check_rows(cells.batch, cells.line, is_first=block is first)
            return cells, work(cells)

        last = parse(first)  # Alone, so that a caller may stop after it.
        blank_line = _require_no_gap(last[0], None)
        yield last[1]
        with closing(ordered_map(parse, blocks)) as results:
            for last in results:
                blank_line = _require_no_gap(last[0], blank_line)
                yield last[1]
        if doubts:
            doubts.check_end(last[0].batch, last[0].line)

    def _header(self) -> list[str]:
        if not (row := self._first_row).text.strip():
            return [""]
        if (most := row.text.count(self._text.separator.encode()) + 1) > _MOST_COLUMNS:
            raise LimitError(f"line {row.first_line} has over {_MOST_COLUMNS:,} cells", "split it")
        table, _ = self._table(row, [f"f{n}" for n in range(most)], is_header=True)
        return [cells[0].as_py().strip() for cells in table.columns]

    def _cells(self, block: Block) -> Cells:
        table, odd = self._table(block, self.names)
        batch = pa.record_batch([each.combine_chunks() for each in table.columns], self.names)
        positions = np.delete(np.arange(len(batch) + len(odd)), [row.number - 1 for row in odd])
        cells = Cells(batch, positions, block.first_line, self._name, self._text.separator)
        if wrong := [row for row in odd if row.text.strip(f' \t"{cells.separator}')]:
            raise _wrong_width(wrong, cells)
        self._require_quotes_meant(block, len(batch) + len(odd))
        is_one_column = len(self.names) == 1
        if not (is_one_column and "" in self._options.nulls) and len(empty := _empty_rows(batch)):
            kept = np.delete(np.arange(len(batch)), empty)
            cells = cells._replace(batch=batch.take(kept), positions=positions[kept])
            if is_one_column:
                cells = cells._replace(first_blank=int(positions[empty[0]]))
        if is_one_column:  # Only now does `""` become a null, so that it was no blank line.
            own = pc.if_else(pc.equal(cells.batch[0], ""), None, cells.batch[0])
            cells = cells._replace(batch=pa.record_batch([own], self.names))
        return cells

    def _table(self, block: Block, names: list[str], is_header: bool = False) -> tuple[Any, Any]:
        """The rows, and apart from them those that have another number of cells."""
        if not (text := block.text):
            return pa.table({name: pa.array([], pa.string()) for name in names}), []
        self._require_utf8(block)
        reading = {"autogenerate_column_names": True} if is_header else {"column_names": names}
        converting = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=not is_header,
            quoted_strings_can_be_null=len(names) > 1,
        )

        def parsed(piece_bytes: int) -> tuple[Any, Any]:
            odd: list[Any] = []
            table = pyarrow.csv.read_csv(
                pa.BufferReader(text if text.endswith((b"\n", b"\r")) else text + b"\n"),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=piece_bytes, **reading),
                pyarrow.csv.ParseOptions(
                    delimiter=self._text.separator,
                    quote_char=False if self._options.quotes is False else '"',
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=lambda row: odd.append(row) or "skip",  # type: ignore[func-returns-value]
                ),
                converting,
            )
            return table, odd

        with suppress(pa.ArrowInvalid):
            return parsed(_PIECE_BYTES)
        return parsed(len(text) + 2)

    def _require_utf8(self, block: Block) -> None:
        buffers = [None, *map(pa.py_buffer, (np.array([0, len(block.text)], np.int64), block.text))]
        try:
            pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
        except pa.ArrowInvalid:
            position = block.text.decode(errors="replace").encode().index("\ufffd".encode())
            raise undecodable(block.line_at(position), self._options) from None

    def _require_quotes_meant(self, block: Block, rows: int) -> None:
        """Between tabs or bars, transcripts often open a quote in one row and close it later."""
        separator, text = self._text.separator.encode(), block.text
        may_be_plain = separator in b"\t|" and self._options.quotes is None and b'"' in text
        if not (may_be_plain and count_lines(text.rstrip()) >= rows):
            return
        lines = (line[0] for line in re.finditer(rb"[^\r\n]+", text))
        if all(line.count(separator) == len(self.names) - 1 > 0 for line in lines):
            raise FormatError(
                "quotes join several lines into one cell, though each line looks like a whole row",
                f"{PLAIN_QUOTES}; if not, quotes=True",
            )


def _names(header: list[str], given: Sequence[str] | None, line: int) -> list[str]:
    if given and len(given) != len(header):
        raise SchemaError(
            f"names has {len(given)} entries, but line {line} has {len(header)} cells",
            "name each column, and pass skip_rows= for any lines above the values",
        )
    names = list(given or (name or unnamed(number) for number, name in enumerate(header)))
    remedy = f"pass names=, with skip_rows={line} if that line holds no values"
    with concerning("names" if given else f"line {line}", None if given else remedy):
        require_distinct(names)
    return names


def _wrong_width(wrong: list[Any], cells: Cells) -> FormatError:
    first, width = wrong[0], cells.batch.num_columns
    line = cells.line_of(first.number - 1)
    remedy = f"put a cell that holds {cells.separator!r} in quotes, or pass separator="
    if first.actual_columns < width:
        remedy = "mend the line; if it is the last, the file may be cut short"
    if line <= FIRST_LINES:
        widest = max(wrong[:FIRST_LINES], key=lambda row: row.actual_columns)
        remedy = f"{skip_to(cells.line_of(widest.number - 1))}; or {remedy}"
    return FormatError(
        f"line {line} has {first.actual_columns} cells, not {width}: {first.text!r:.80}", remedy
    )


def _require_no_gap(cells: Cells, blank_line: int | None) -> int | None:
    """Refuse a value below a blank line, which DuckDB reads as a null and pandas skips.

    Takes and returns the first blank line so far, in a file of one column.
    """
    if blank_line is None and cells.first_blank is not None:
        blank_line = cells.line_of(cells.first_blank)
    if blank_line and len(cells.batch) and cells.line(len(cells.batch) - 1) > blank_line:
        raise FormatError(
            f"line {blank_line} is blank, which in a file of one column may be a null or no row",
            "if blank lines are nulls, name the empty text '' in nulls=; if not, remove them",
        )
    return blank_line


def _empty_rows(batch: Any) -> Ints:
    """Those with nothing but spaces. Each column is searched only where the others are empty."""
    rows = np.arange(len(batch))
    for cells in sorted(batch.columns, key=lambda cells: cells.nbytes):
        own = cells if len(rows) == len(batch) else cells.take(rows)
        if not len(rows := rows[np.asarray(pc.fill_null(pc.utf8_is_space(own), True))]):
            break
    return rows
