"""One file of a table, whose format is told by its content."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

from mds.base import magic
from mds.base.errors import CorruptFileError, FormatError
from mds.base.progress import Meter
from mds.importers.streams import FETCH_AGAIN, as_stream, metered, unpacked
from mds.storage.io.locations import Location
from mds.storage.io.readers import ByteFile


class Kind(StrEnum):
    PARQUET = "Parquet"
    ARROW = "Arrow"
    ARROW_STREAM = "an Arrow stream"
    JSON = "JSON"
    CSV = "CSV"

    @property
    def is_text(self) -> bool:
        return self in (Kind.JSON, Kind.CSV)


_KINDS_BY_SUFFIX = {
    **dict.fromkeys(("parquet", "parq", "pq"), Kind.PARQUET),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), Kind.ARROW),
    **dict.fromkeys(("json", "jsonl", "ndjson"), Kind.JSON),
    **dict.fromkeys(("csv", "tsv", "tab", "psv"), Kind.CSV),
}
# Some name a codec that Parquet uses inside; the file's content tells which it is.
_PACKING = re.compile(r"\.(gz|gzip|xz|bz2|zst|zstd|zip|lz4|snappy|br|deflate)$")
# Spark, Hive and Trino name their files so, and may give them no suffix.
_PART = re.compile(r"part-\d+(-[\w-]+)?|\d{6,}_\d+(_[\w-]+)?")
_PEEK_BYTES = 64 << 10
_KINDS_BY_MAGIC = {
    magic.PARQUET: Kind.PARQUET,
    magic.ARROW: Kind.ARROW,
    magic.ARROW_STREAM: Kind.ARROW_STREAM,
}
_JSON = re.compile(rb'\s*(\{\s*("|\}|$)|\[\s*(\{|\]|$))')
# Before Arrow 0.15, a stream started with the size of its schema, and had no magic.
_OLD_ARROW_STREAM = re.compile(rb"(?s)...\0\x10\0\0\0\0\0\x0a\0")


def suffix_of(name: str) -> str:
    """In lower case, and without its dot or that of a compression. Empty if there is none."""
    _, dot, suffix = _PACKING.sub("", name.lower()).rpartition(".")
    return suffix if dot else ""


def kind_by_name(name: str) -> Kind | None:
    return _KINDS_BY_SUFFIX.get(suffix_of(name))


def is_part(name: str) -> bool:
    return bool(_PART.fullmatch(name.partition(".")[0]))


class TableFile(NamedTuple):
    location: Location
    file: ByteFile
    size: int
    kind: Kind

    @property
    def name(self) -> str:
        return self.location.name

    def stream(self) -> io.BufferedReader:
        return as_stream(self.file)

    @contextmanager
    def content(self, meter: Meter | None = None) -> Iterator[io.BufferedReader]:
        """The bytes of a text file, unpacked. Errors from the block name the file.

        With no meter it is a look at the start, so little is read ahead.
        """
        stream = self.stream() if meter else as_stream(self.file, _PEEK_BYTES)
        with unpacked(metered(stream, meter), self.name) as plain:
            yield plain


def open_file(location: Location, is_csv: bool) -> TableFile:
    """`is_csv` is for text whose separator or columns the user has named."""
    file = location.file()
    head = file.read(0, magic.HEAD_BYTES)
    if kind := _KINDS_BY_MAGIC.get(magic.identify(head)):  # type: ignore[arg-type]
        return TableFile(location, file, file.size(), kind)
    if _OLD_ARROW_STREAM.match(head):
        return TableFile(location, file, file.size(), Kind.ARROW_STREAM)
    if magic.identify(head, among=magic.PACKED):
        with unpacked(as_stream(file, _PEEK_BYTES), location.name) as plain:
            head = plain.read(magic.HEAD_BYTES)
    return TableFile(location, file, file.size(), _kind_of_text(location.name, head, is_csv))


def _kind_of_text(name: str, head: bytes, is_csv: bool) -> Kind:
    named, found = kind_by_name(name), magic.identify(head)
    problem = f"{name} is not Parquet, Arrow, JSON or CSV"
    if found in _KINDS_BY_MAGIC:
        raise FormatError(f"{name} is {found.described} that was compressed whole", "unpack it")
    if found:
        raise magic.wrong_kind(problem, head)
    # Without a BOM and zeros, JSON starts alike in UTF-8, UTF-16 and UTF-32.
    start = head.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff").strip()
    looks_like_json = _JSON.match(start)
    if named and not named.is_text:
        if not head:
            raise CorruptFileError(f"{name} is empty", "write it again, or leave it out")
        if not looks_like_json:
            raise FormatError(
                f"{name} is named as {named}, but starts with {head[:24]!r}",
                f"{FETCH_AGAIN}; or if it is text, rename it",
            )
    if name.lower().endswith(".bin") and not (is_csv or looks_like_json):
        raise FormatError(problem, magic.advice_by_name(name))
    may_be_json = start[:1] in (b"", b"[", b"{")
    if named is Kind.JSON:
        is_json = may_be_json or not is_csv
    elif named is Kind.CSV:
        is_json = bool(looks_like_json) and not is_csv
    else:
        is_json = bool(looks_like_json) or (may_be_json and not is_csv)
    return Kind.JSON if is_json else Kind.CSV
