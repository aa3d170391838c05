"""The rows that a user's function keeps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mds.base.errors import MdsError, SchemaError, concerning
from mds.base.progress import Meter
from mds.core.display import format_rows
from mds.core.dtypes import Array, Ints, dtype_name, to_array
from mds.core.rows import Rows
from mds.sources.base import Source, to_copy
from mds.sources.memory import Memory, read_batch
from mds.sources.streaming import portions


@contextmanager
def naming_rows(call: str, rows: Rows) -> Iterator[None]:
    """A user's own error keeps its type and its traceback, and gains a note."""
    subject = f"{call}, on {format_rows([range(rows[0], rows[-1] + 1)])}"
    try:
        with concerning(subject):
            yield
    except MdsError:
        raise
    except Exception as error:
        error.add_note(f"In {subject}")
        raise


def kept_rows(source: Source, fn: Callable[[Memory], Any], meter: Meter) -> Ints:
    kept = [np.empty(0, np.int64)]
    for rows in meter.counting(portions(source, source.schema.columns)):
        batch = read_batch(source, to_copy(source, rows), pad=False)
        with naming_rows("filter", rows):
            kept.append(np.flatnonzero(_to_bools(fn(batch), len(rows))) + rows[0])
    return np.concatenate(kept)


def _to_bools(result: Any, count: int) -> Array:
    remedy = 'return a bool for each row of the batch, as batch.column("score") > 0.5 does'
    if isinstance(result, np.ndarray) and hasattr(result, "filled") and result.dtype.kind == "b":
        result = result.filled(False)  # A row with no value passes no test.
    with concerning("what fn returned", remedy):
        bools = to_array(_of_list(result) if isinstance(result, list) else result)
    if bools.dtype.kind != "b" or bools.shape not in ((count,), (count, 1)):
        raise SchemaError(
            f"fn returned {dtype_name(bools.dtype)} {list(bools.shape)} for {count} rows", remedy
        )
    return bools


def _of_list(items: list[Any]) -> Any:
    if set(map(type, items)) == {bool}:
        return np.frombuffer(bytes(items), np.bool_)  # Twice as fast as NumPy's own way.
    return [False if item is np.ma.masked else item for item in items]
