"""CSV files as one table. Importing this module imports pyarrow.

A column's type is decided by all of its cells, but the first block nearly always shows it. So the
files are read once, in that block's types. If a later cell does not fit, the import starts again.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

from mds.base.errors import SourceChangedError
from mds.base.progress import Meter
from mds.core.convert.arrow import Flattener, pa
from mds.core.convert.choices import Choices
from mds.core.convert.flat import Columns
from mds.core.dtypes import family
from mds.importers.tables.csv.cells import Cells, open_csv, unnamed
from mds.importers.tables.csv.options import CsvOptions
from mds.importers.tables.files import TableFile
from mds.importers.tables.partitions import Partitions
from mds.importers.tables.rows import no_rows_in
from mds.tables.batches import TableBatch, TableBatches
from mds.tables.cells import CellType, has_points, shows_decimal_commas

import pyarrow.compute as pc  # isort: skip (an import above says how to install it)

T = TypeVar("T")


class _TypesChangedError(SourceChangedError):
    """The batches so far had the wrong types. The right ones are known now.

    Users see it only if it comes twice.
    """


def imported(
    files: Sequence[TableFile],
    partitions: Partitions,
    options: CsvOptions,
    choices: Choices,
    meter: Meter,
    run: Callable[[TableBatches], T],
) -> T:
    """The result of `run` on all batches. If that fails, it must leave nothing behind."""
    table = _Table(files, partitions, options, choices, meter)
    try:
        return run(table.batches())
    except _TypesChangedError:
        return run(table.batches())


class _Table:
    """The columns of all the files. One that a file lacks has its partition's value, or is null."""

    def __init__(
        self,
        files: Sequence[TableFile],
        partitions: Partitions,
        options: CsvOptions,
        choices: Choices,
        meter: Meter,
    ) -> None:
        self._files, self._options, self._choices, self._meter = files, options, choices, meter
        self._partitions = partitions
        self._types: dict[str, CellType] = {}
        self._unnamed: set[str] = set()
        self._with_points: set[str] = set()
        """Of the columns in `types`, those in which a comma is no decimal sign."""
        has_header = False
        for file in files:
            with open_csv(file, options, None) as csv:
                has_header |= bool(csv)
                for number, name in enumerate(csv.names if csv else ()):
                    if choices.reads((name,)):
                        self._types.setdefault(name, CellType())
                        self._unnamed |= {name} & {unnamed(number)}
        if not has_header:
            raise no_rows_in(files[0].name)
        with closing(self._mapped(lambda cells: cells, Meter())) as blocks:
            first = next(blocks)
        if any(map(shows_decimal_commas, first.batch.columns)):
            for found in self._types.values():
                found.is_beside_decimal_commas = True
        self._observe(first)

    def batches(self) -> TableBatches:
        with closing(self._mapped(self._batch, self._metered())) as batches:
            for batch in batches:
                if batch is None:
                    break
                yield batch
            else:
                return
        self._observe_all()
        raise _TypesChangedError(f"{self._files[0].name} changed as it was read", "read it again")

    def _metered(self) -> Meter:
        """The meter, with room for one more pass over the files."""
        self._meter.total = self._meter.done + sum(file.size for file in self._files)
        return self._meter

    def _mapped(self, work: Callable[[Cells], T], meter: Meter) -> Generator[T, None, None]:
        for file in self._files:
            with open_csv(file, self._options, meter) as csv:
                yield from csv.mapped(work) if csv else ()

    def _observe_all(self) -> None:
        """Read all cells, and again if a type changed after some were found to fit the old one."""
        for found in self._types.values():
            found.is_settled = False
        while not all(found.is_settled for found in self._types.values()):
            for found in self._types.values():
                found.is_settled = True
            with closing(self._mapped(lambda cells: cells, self._metered())) as blocks:
                self._meter.total += self._meter.total - self._meter.done  # For the pass after.
                for cells in blocks:
                    self._observe(cells)

    def _observe(self, cells: Cells) -> None:
        for name, found in self._types.items():
            own = self._own(cells, name)
            if name not in self._choices.types:
                found.observe(own, cells.separator == ";")
            elif cells.separator == ";" and has_points(own):
                self._with_points.add(name)

    def _own(self, cells: Cells, name: str) -> Any:
        if (number := cells.batch.schema.get_field_index(name)) < 0:
            value = self._partitions.get(name, {}).get(cells.file)
            return pa.repeat(pa.scalar(value, pa.string()), len(cells.batch))
        own = cells.batch[number]
        if nulls := self._options.nulls:
            is_null = pc.is_in(pc.utf8_trim_whitespace(own), pa.array(nulls))
            return pc.if_else(is_null, None, own)
        return own

    def _batch(self, cells: Cells) -> TableBatch | None:
        """None if a cell does not fit its column's type."""
        arrays = {}
        for name, found in self._types.items():
            if (values := self._values(name, self._own(cells, name), cells.separator)) is None:
                return None
            # A separator at the end of each line makes no column.
            if found.has_values or name not in self._unnamed - self._choices.types.keys():
                arrays[name] = values
        return TableBatch(len(cells.batch), partial(self._read, arrays), cells.place, cells.file)

    def _values(self, name: str, cells: Any, separator: str) -> Any:
        """A column in `types` stays text, which is cast as in any other table."""
        if (dtype := self._choices.types.get(name)) is None:
            return self._types[name].values(cells, separator == ";")
        if family(dtype) in ("text", "bytes"):
            return cells
        if separator == ";" and name not in self._with_points:
            if has_points(cells):
                return None
            cells = pc.replace_substring(cells, ",", ".")
        return pc.if_else(pc.utf8_is_space(cells), None, cells)

    def _read(self, arrays: dict[str, Any], rows: range) -> Columns:
        columns, flattener = Columns([], {}), Flattener(self._choices)
        for name, array in arrays.items():
            flattener.add(columns, (name,), array[rows.start : rows.stop])
        return columns
