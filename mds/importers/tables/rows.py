"""Rows of dicts. One pass finds their types and spools them to a file; a second converts them."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from mds.base.errors import SchemaError
from mds.base.progress import Meter
from mds.core.convert.choices import Choices
from mds.core.convert.flat import Columns
from mds.core.convert.values import ValueType
from mds.importers.pipeline import Import, Spool
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, TableBatch, TableBatches, blaming


class Rows(NamedTuple):
    dicts: list[Any]
    numbers: Sequence[int]
    unit: str
    """What the numbers count: rows or lines."""
    file: str

    def place(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"


def batches(groups: Iterable[Rows], choices: Choices, name: str, job: Import) -> TableBatches:
    """Making `groups` is the first half of the meter's work, and converting them is the rest."""
    found, left, meter = ValueType((), choices), 0, job.meter
    with closing(Spool[Rows](job)) as spool:
        for rows in groups:
            found = blaming(
                partial(found.observing, rows.dicts), len(rows.dicts), rows.place, rows.file
            )
            spool.add(rows)
            left += len(rows.dicts)
        if not left:
            raise no_rows_in(name)
        meter.total = meter.total or left
        for rows in spool:
            length = len(rows.dicts)
            yield TableBatch(length, partial(_read, found, rows), rows.place, rows.file)
            meter.advance((meter.total - meter.done) * length // left)
            left -= length


def no_rows_in(name: str) -> SchemaError:
    return SchemaError(f"{name} has no rows, and so no columns", "check what made it")


def _read(found: ValueType, rows: Rows, chosen: range) -> Columns:
    found.add(columns := Columns([], {}), rows.dicts[chosen.start : chosen.stop])
    return columns


def in_groups(dicts: Iterable[Any], meter: Meter) -> Iterator[Rows]:
    """Each row is copied as it comes, since a generator may fill the same dict or array again."""
    copies, size, first = list[Any](), 0, 0
    for number, row in enumerate(dicts):
        if not isinstance(row, Mapping):
            raise SchemaError(f"table: row {number} is {row!r:.40}", "give a dict for each row")
        try:
            pickled = pickle.dumps(dict(row), pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise SchemaError(
                f"table: row {number} cannot be stored ({error})", "give plain values"
            ) from None
        copies.append(pickle.loads(pickled))
        size += len(pickled)
        if size >= BATCH_BYTES // 4 or len(copies) == BATCH_ROWS:
            yield Rows(copies, range(first, number + 1), "row", "the table")
            meter.advance(len(copies) // 2)
            copies, size, first = [], 0, number + 1
    if copies:
        yield Rows(copies, range(first, first + len(copies)), "row", "the table")
