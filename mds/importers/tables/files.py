"""The files of a table, whose format is told by their content."""

import io
import re
from collections.abc import Iterable
from typing import NamedTuple

from mds.base import magic
from mds.base.errors import CorruptFileError, SchemaError, warn
from mds.importers.streams import as_stream
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile
from mds.storage.io.searches import Files

_BINARY_SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
_BINARY_KINDS = (magic.PARQUET, magic.ARROW, magic.ARROW_STREAM)


def _plain_or_packed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + packing for suffix in suffixes for packing in ("", ".gz", ".xz"))


FILES = Files(
    "No Parquet, Arrow or JSON Lines file in the folder (`**/*.parquet` looks deeper)",
    suffixes=_BINARY_SUFFIXES + _plain_or_packed(".jsonl", ".ndjson"),
    # Beside the files above, a .json file is more likely to describe them than to hold rows.
    other_suffixes=_plain_or_packed(".json"),
    ignored_prefixes=("_",),
)


class TableFile(NamedTuple):
    location: Location
    file: ByteFile
    kind: magic.FileKind | None
    """None for JSON Lines, which has no magic."""

    @property
    def name(self) -> str:
        return self.location.name

    def stream(self) -> io.BufferedReader:
        return as_stream(self.file)


def open_files(locations: Iterable[Location]) -> list[TableFile]:
    files = list(map(_open, locations))
    for one in files:
        if (one.kind is None) != (files[0].kind is None):
            raise SchemaError(
                f"only one of {files[0].name} and {one.name} is JSON Lines",
                "read each kind on its own, and merge the sets",
            )
    return files


def _open(location: Location) -> TableFile:
    file = location.versioned().file()
    head = file.read(0, magic.HEAD_BYTES)
    if not head and location.name.lower().endswith(_BINARY_SUFFIXES):
        raise CorruptFileError(f"{location.name} is empty", "write it again, or leave it out")
    kind = magic.identify(head)
    if kind in (None, magic.GZIP, magic.XZ):
        return TableFile(location, file, None)
    if kind not in _BINARY_KINDS:
        raise magic.wrong_kind(f"{location.name} is not Parquet, Arrow or JSON Lines", head)
    return TableFile(location, file, kind)


def warn_of_partitions(files: list[TableFile], columns: Iterable[str]) -> None:
    """Folders such as `year=2020` hold a column that the files in them leave out."""
    pairs = {
        pair for file in files for pair in re.findall(r"(\w+)=([^/\\]*)[/\\]", file.location.path)
    }
    keys = [key for key, _ in pairs]
    for key in sorted({key for key in keys if keys.count(key) > 1} - set(columns)):
        warn(
            f"the folders are named by a column {key!r}, which is not read",
            "to keep it, give mds.from_table a reader that knows such folders, as DuckDB does",
        )
