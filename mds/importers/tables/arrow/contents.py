"""What the readers of Parquet and of Arrow's files share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mds.base.errors import CorruptFileError, FormatError, MdsError
from mds.core.convert.arrow import pa
from mds.importers.streams import FETCH_AGAIN
from mds.importers.tables.files import TableFile

_SEARCHED_BYTES = 4 << 20


class RowRange(NamedTuple):
    """Consecutive rows of a file, which can be read on their own."""

    first_row: int
    read: Callable[[list[str]], Iterator[tuple[Any, float]]]
    """Record batches with at least these columns, each with its share of the file's bytes."""


class Contents(NamedTuple):
    schema: Any
    length: int | None
    """Its number of rows, if that is known."""
    ranges: list[RowRange]


@contextmanager
def opened(file: TableFile) -> Iterator[Any]:
    """The file for pyarrow, whose errors in the block are taken for damage."""
    path = None if file.location.is_stream() else file.location.local_path
    try:
        with pa.OSFile(path) if path else pa.PythonFile(file.stream(), "r") as source:
            yield source
    except (MdsError, MemoryError):
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        problem = f"{file.name} is damaged or cut short ({str(error).strip():.200})"
        raise CorruptFileError(problem, FETCH_AGAIN) from None


def require_one_file(file: TableFile, unclaimed: int, magic: bytes) -> None:
    """Refuse files that were joined with `cat`, of which pyarrow would read only one.

    The last footer then leaves at least the earlier files' bytes `unclaimed`. So the first file
    ends within that many, with its magic just before that of the next.
    """
    for start in range(0, unclaimed, _SEARCHED_BYTES):
        size = min(_SEARCHED_BYTES, unclaimed - start) + 2 * len(magic)
        if 2 * magic in file.file.read(start, size):
            raise FormatError(
                f"{file.name} is several {file.kind} files end to end",
                "read the files that were joined, as a list or a pattern",
            )
