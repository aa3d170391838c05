"""What a file gives its example, by its suffix."""

import io
import json
from enum import Enum
from typing import Any

import numpy as np

from mds.base.errors import FormatError
from mds.core.dtypes import Array, to_storable
from mds.importers.arrays.npz import read_npy_header
from mds.importers.streams import read_array
from mds.importers.tables.json_files import parsed
from mds.media import audio, images


class Kind(Enum):
    """The value is the name of the field. In this order the fields stand in a set."""

    IMAGE = "image"
    AUDIO = "audio"
    TEXT = "text"
    LABEL = "label"
    JSON = "json"
    NPY = "npy"
    OTHER = "other"

    @property
    def is_media(self) -> bool:
        return self in (Kind.IMAGE, Kind.AUDIO)

    @property
    def has_own_type(self) -> bool:
        """Whether the type of the field is known only from all such files."""
        return self in (Kind.JSON, Kind.NPY)


_SIDECARS = {"txt": Kind.TEXT, "cls": Kind.LABEL, "json": Kind.JSON, "npy": Kind.NPY}
_SIZES = {Kind.IMAGE: images.Size._fields, Kind.AUDIO: audio.Size._fields}


def kind_of(suffix: str) -> Kind:
    """For a suffix in lower case, such as `jpg` or `seg.png`."""
    if (last := suffix.rpartition(".")[2]) in images.SUFFIXES:
        return Kind.IMAGE
    return Kind.AUDIO if last in audio.SUFFIXES else _SIDECARS.get(suffix, Kind.OTHER)


def columns(kind: Kind, name: str, content: bytes) -> dict[str, Any]:
    if kind.is_media:
        size = (images if kind is Kind.IMAGE else audio).size_of(content)
        return {name: content} | {f"{name}.{s}": n for s, n in zip(_SIZES[kind], size, strict=True)}
    return {name: _READERS[kind](content)}


def sample_columns(kind: Kind, name: str) -> dict[str, Any]:
    """As `columns`, with any values of the right types, or with a null where the files decide."""
    value = None if kind.has_own_type else {Kind.TEXT: "", Kind.LABEL: 0}.get(kind, b"")
    return {name: value} | {f"{name}.{size}": 0 for size in _SIZES.get(kind, ())}


def _text(content: bytes) -> str:
    """Without what an editor adds: a BOM, CRLF, and the last line's end."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise FormatError(f"it is not UTF-8, at byte {error.start}") from None
    return text.rstrip("\n")


def _label(content: bytes) -> int:
    try:
        return int(np.int64(int(_text(content))))
    except (ValueError, OverflowError):
        raise FormatError(f"it holds {content[:40]!r}, not the number of a class") from None


def _json(content: bytes) -> Any:
    try:
        return parsed(_text(content))
    except (json.JSONDecodeError, RecursionError) as error:
        raise FormatError(f"it is not valid JSON ({error})") from None


def _array(content: bytes) -> Array:
    file = io.BytesIO(content)
    shape, is_fortran, dtype = read_npy_header(file)
    array = read_array(file, dtype, shape[::-1]).T if is_fortran else read_array(file, dtype, shape)
    return to_storable(array) if shape else array


_READERS: dict[Kind, Any] = {
    Kind.TEXT: _text,
    Kind.LABEL: _label,
    Kind.JSON: _json,
    Kind.NPY: _array,
    Kind.OTHER: bytes,
}
