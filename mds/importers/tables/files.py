"""Finding the files of a table, and telling their format by their content."""

import errno
import io
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from mds.base.errors import CorruptFileError, FormatError, SchemaError, warn
from mds.core.display import natural_order
from mds.importers.paths import LOAD_NPY, OPEN_IT
from mds.storage.io import atomic, globs
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile
from mds.storage.io.searches import Search

_BINARY_SUFFIXES = "parquet|pq|arrows?|feather|ipc"
_IN_FOLDER = re.compile(rf"[^._].*\.({_BINARY_SUFFIXES}|(jsonl|ndjson)(\.gz|\.xz)?)", re.I)
# Beside the files above, a .json file is more likely to describe them than to hold rows.
_ELSE_IN_FOLDER = re.compile(r"[^._].*\.json(\.gz|\.xz)?", re.I)
_FORMATS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow stream"}
_OTHERS = {
    b"\x89MDS": ("an .mds file", OPEN_IT),
    b"\x89HDF": ("an HDF5 file", "read it with mds.read_arrays"),
    b"\x93NUMPY": ("an .npy file", LOAD_NPY),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "unpack it with `zstd -d`"),
    b"BZh": ("compressed with bzip2", "unpack it with `bzip2 -d`"),
    b"PK\x03\x04": (
        "a zip file",
        (
            "name its files, as in zip://*.jsonl::file:///path/all.zip, or read npz with "
            "mds.read_arrays"
        ),
    ),
}
_BUFFER_BYTES = 4 << 20


class TableFile(NamedTuple):
    location: Location
    file: ByteFile
    format: str

    @property
    def name(self) -> str:
        return self.location.name

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self.file), _BUFFER_BYTES)


def find(locations: Iterable[Location], output: Location | None) -> list[TableFile]:
    files = [_table_file(each) for location in locations for each in _expand(location, output)]
    for one in files:
        if (one.format == "json") != (files[0].format == "json"):
            raise SchemaError(
                f"only one of {files[0].name} and {one.name} is JSON Lines",
                "read each kind on its own, and merge the sets",
            )
    return files


def _expand(location: Location, output: Location | None) -> list[Location]:
    if globs.is_pattern(location.path) and not location.exists():
        if output:
            Search(location).refuse_as_source(output)
        found = [each for each in location.matches() if not _is_folder(each)]
        found = [
            each
            for each in found
            if not atomic.is_temporary(each.base_name) and each.base_name[0] != "_"
        ]
        missing = globs.no_match(location.name)
    elif _is_folder(location):
        names = location.entries()
        names = list(filter(_IN_FOLDER.fullmatch, names)) or list(
            filter(_ELSE_IN_FOLDER.fullmatch, names)
        )
        found = list(map(location.child, names))
        problem = "No Parquet, Arrow or JSON Lines file in the folder (`**/*.parquet` looks deeper)"
        missing = FileNotFoundError(errno.ENOENT, problem, location.name)
    else:
        return [location]
    if not found:
        raise missing
    return sorted(found, key=lambda each: natural_order(each.name))


def _is_folder(location: Location) -> bool:
    if location.is_stream():
        return False
    try:
        location.file().read(0, 1)
    except IsADirectoryError:
        return True
    except FileNotFoundError:
        return location.is_listable and bool(location.entries())
    return False


def _table_file(location: Location) -> TableFile:
    file = location.pinned().file()
    start = file.read(0, 8)
    if not start and re.search(rf"\.({_BINARY_SUFFIXES})$", location.name, re.I):
        raise CorruptFileError(f"{location.name} is empty", "write it again, or leave it out")
    for magic, (seems_to_be, remedy) in _OTHERS.items():
        if start.startswith(magic):
            raise FormatError(f"{location.name} is {seems_to_be}", remedy)
    found = (name for magic, name in _FORMATS.items() if start.startswith(magic))
    return TableFile(location, file, next(found, "json"))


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


class _Stream(io.RawIOBase):
    def __init__(self, file: ByteFile) -> None:
        self._file, self._size, self._position = file, file.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, out: Any) -> int:
        wanted = memoryview(out)[: max(0, self._size - self._position)]
        self._file.read_into(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)
