"""The entries of an scp file: `path`, `path:offset` or `path:offset[rows,columns]`."""

import errno
import os
import re
from pathlib import Path

from mds.base.errors import FormatError, MdsError, SchemaError
from mds.core.dtypes import Array
from mds.importers.kaldi.archive import is_named_scp, open_archive
from mds.importers.lines import is_number

_LOCATION = re.compile(r"(.+?)(?::([0-9]{1,13}))?(?:\[([^][]*)\])?")
_RANGE = re.compile(r"([0-9]{1,18}):([0-9]{1,18})")
# Segment times are rounded, so Kaldi lets a range of rows end this far past the last one.
_SPARE_ROWS = 3


def is_scp(table: Path, line: str) -> bool:
    """Whether a table says where its values are. `line` is the text after its first key."""
    if is_named_scp(table):
        return True
    return bool(line) and not line.startswith("[") and not is_number(line.split(maxsplit=1)[0])


def fetch(location: str, table: Path, entry: str) -> Array:
    """The values that an entry of the scp file `table` points to."""
    if not (parts := _LOCATION.fullmatch(location)):
        raise FormatError("the key has no path after it", "add one, or remove the line")
    name, offset, ranges = parts.groups()
    if name.endswith("|") or name.startswith("|") or name == "-":
        raise FormatError(
            f"{location!r:.80} is a command or a pipe, and reading never runs one",
            "write its output to an ark file (with copy-feats, say) and read that",
        )
    with open_archive(_find(name, table, entry)) as archive:
        archive.seek(int(offset or 0))
        is_at_value = archive.is_at_value()
        try:
            value = archive.next_value()
            values = archive.parse(value) if isinstance(value, str) else value
        except MdsError:
            if is_at_value:
                raise
            raise FormatError(
                "no vector or matrix starts here",
                "in an ark file each starts after its key, so write the entry as `path:offset` "
                "with that byte, or read the ark file itself; audio is not read",
            ) from None
    return values if ranges is None else _cut(values, ranges)


def _find(name: str, table: Path, entry: str) -> Path:
    """Kaldi starts from the working folder, but a copied data set starts from its own."""
    found = [path for path in (Path(name), table.parent / name) if os.path.isfile(path)]
    if not found:
        raise FileNotFoundError(
            errno.ENOENT,
            f"{table}: {entry}: expected numbers, or a file in the working folder or beside "
            "this one, but there is no such file",
            name[:500],
        )
    if not found[0].samefile(found[-1]):
        raise SchemaError(
            f"{name!r} is both in the working folder and in {table.parent}, as two files",
            "make the paths absolute, or read it from another working folder",
        )
    return found[0]


def _cut(values: Array, ranges: str) -> Array:
    """A range includes both its ends."""
    texts, slices = ranges.split(","), []
    for text, size, spare in zip(texts, values.shape, (_SPARE_ROWS, 0), strict=False):
        if text == ":":
            slices.append(slice(None))
        elif ends := _RANGE.fullmatch(text):
            first, last = map(int, ends.groups())
            if first < size and first <= last < size + spare:
                slices.append(slice(first, last + 1))
    if len(slices) < len(texts):
        raise SchemaError(
            f"the range {ranges!r:.60} does not fit values of shape {list(values.shape)}",
            "write [first:last] or [first:last,first:last], counting from 0",
        )
    return values[tuple(slices)]
