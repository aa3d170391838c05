"""Tables that are a dict of columns, or a pandas `DataFrame`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from mds.base.errors import SchemaError, concerning
from mds.core import ragged
from mds.core.convert.choices import Choices, require_distinct
from mds.core.convert.columns import AddRows, row_adder, row_name
from mds.core.convert.flat import Columns, flat_column
from mds.core.convert.values import ValueType
from mds.sources.accessors import in_memory_form
from mds.tables.batches import BATCH_BYTES, BATCH_ROWS, TableBatch

_FIRST_ROWS = 64


def frame_columns(frame: Any) -> dict[str, Any]:
    """The columns by name, after each level of the index that has a name."""
    named = [
        (name, frame.index.get_level_values(level).to_series())
        for level, name in enumerate(frame.index.names)
        if name is not None
    ]
    own = [(str(name), column) for name, column in frame.items()]
    with concerning("table"):
        require_distinct(name for name, _ in own)
    columns, indexes = dict(own), {str(name): index for name, index in named}
    for name, index in named:
        if not index.array.equals((indexes | columns)[str(name)].array):
            raise SchemaError(f"table: the index's name {name!r} is used twice", "rename one")
    return indexes | columns


def batches(table: Mapping[Any, Any], choices: Choices) -> Iterator[TableBatch]:
    root, lengths, adders = ValueType((), choices), {}, []
    for name, column in table.items():
        if root.reads(name):
            lengths[name] = _length(name, column)
            adders.append(_adder(name, column, choices))
    if len(set(lengths.values())) > 1:
        raise SchemaError(
            f"table: the columns have the lengths {lengths!r:.200}", "make them equal"
        )

    length, step = max(lengths.values(), default=0), _FIRST_ROWS

    def read(first: int, rows: range) -> Columns:
        nonlocal step
        columns = Columns([], {})
        for add in adders:
            add(columns, slice(first + rows.start, first + rows.stop))
        # The size of these rows decides how many come next.
        size = sum(flat.elements.nbytes for flat in columns.flat)
        step = max(1, min(BATCH_BYTES * len(rows) // max(1, size), 8 * len(rows), BATCH_ROWS))
        return columns

    first = 0
    while True:
        count = min(step, length - first)
        yield TableBatch(count, partial(read, first), partial(row_name, first))
        if (first := first + count) == length:
            return


def _length(name: str, column: Any) -> int:
    is_column = (
        isinstance(column, Sequence)
        or hasattr(column, "__array__")
        or hasattr(column, "__arrow_c_stream__")
    )
    if is_column and not isinstance(column, str | bytes) and getattr(column, "ndim", None) != 0:
        return len(column)
    raise SchemaError(
        f"table: column {name!r} is a {type(column).__name__}",
        "give a list or an array with one entry for each row; of a DatasetDict, choose a split",
    )


def _adder(name: str, column: Any, choices: Choices) -> AddRows:
    column = in_memory_form(column)
    if isinstance(column, ragged.Ragged) and name not in choices.metadata:
        return partial(_add_ragged, name, column)
    with concerning("the table"):
        return row_adder((name,), column, choices)


def _add_ragged(name: str, column: ragged.Ragged, columns: Columns, rows: slice) -> None:
    levels, items = ragged.unnest(column[rows])
    with concerning(f"column {name!r}"):
        flat = flat_column((name,), items)
    for offsets in reversed(levels):
        flat = flat.under(offsets, None)
    columns.flat.append(flat)
