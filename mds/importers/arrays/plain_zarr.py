"""Zarr v2 and v3 folders that other programs wrote."""

import base64
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mds.base.errors import CorruptFileError, FormatError, LimitError
from mds.base.magic import OPEN_IT
from mds.core.dtypes import TEXT, require_storable
from mds.importers.arrays.cf import AMBIGUOUS_FILL
from mds.importers.arrays.container import (
    FileArray,
    chunk_grid,
    nominal_bytes,
    require_axes,
    require_room,
    sliced,
    unsupported,
)
from mds.importers.pipeline import Import
from mds.importers.portions import Portions
from mds.importers.streams import FETCH_AGAIN
from mds.storage.zarr.manifest import ATTRIBUTE, ROOT

_DOCUMENTS: dict[Literal[2, 3], str] = {3: ROOT, 2: ".zarray"}
_MOST_CHUNKS = 10_000_000
# A store names its own codecs, and some, such as "pickle", run code.
_SAFE_CODECS = {
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8", "vlen-bytes"),
    *("blosc", "bz2", "gzip", "lz4", "lzma", "pcodec", "zfpy", "zlib", "zstd"),
    *("adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"),
    *("astype", "bitround", "cast_value", "delta", "fixedscaleoffset", "packbits"),
    *("quantize", "scale_offset", "shuffle"),
}


class PlainZarr:
    def __init__(self, path: Path) -> None:
        self._path = path
        if (path / ROOT).is_file() and ATTRIBUTE in _parse(path / ROOT).get("attributes", {}):
            raise FormatError("it is a set that mds saved", OPEN_IT)
        if _array_document(path):
            raise FormatError(
                "it is one array, not a group",
                f"pass the folder above it, with {path.name!r} as the array's name",
            )

    def names(self) -> Iterator[str]:
        for folder, children, _ in os.walk(self._path):
            children.sort()
            if _array_document(Path(folder)):
                children.clear()
                yield Path(folder).relative_to(self._path).as_posix()

    def find(self, name: str, job: Import) -> FileArray | None:
        folder = self._path / name.lstrip("/")
        if not (found := _array_document(folder)):
            return None
        version, document = found
        array, codecs = _open_safely(folder, version, document), _codec_names(document)
        require_storable(array.dtype)
        require_axes(array.shape)
        require_room(array, array.shards or array.chunks, job)
        _check_chunks(array, folder, is_blosc=not array.shards and codecs[-1:] == ["blosc"])

        def portions(axis: int) -> Portions:
            for portion in sliced(array, axis, job):
                yield portion.astype(TEXT) if "vlen-utf8" in codecs else portion

        return FileArray(array.shape, nominal_bytes(array), portions, _attributes(array, document))

    def close(self) -> None:
        """Nothing stays open between reads."""


def _open_safely(folder: Path, version: Literal[2, 3], document: Any) -> Any:
    import zarr

    if unsafe := [codec for codec in _codec_names(document) if codec not in _SAFE_CODECS]:
        raise FormatError(
            f"it uses the codec {unsafe[0]!r:.40}, which is not among those known to run no "
            "code (reading never unpickles)",
            "write it as numbers or text with a standard codec",
        )
    if (grid := document.get("chunk_grid", {}).get("name", "regular")) != "regular":
        raise FormatError(
            f"its chunk grid is {grid!r:.40}, and only regular grids are read",
            "copy it into an array with chunks of one shape",
        )
    try:
        return zarr.open_array(folder, mode="r", zarr_format=version)
    except (ValueError, KeyError, TypeError) as error:  # Such as a type that zarr lacks.
        raise unsupported(error) from error


def _attributes(array: Any, document: Any) -> dict[str, Any]:
    """With `_FillValue` as netCDF has it. xarray keeps it in one way for each version of Zarr."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and document.get("fill_value") is not None:
        # Zero is also what Zarr gives an array that names no fill value.
        if array.fill_value != 0 or "scale_factor" in attributes:
            attributes.setdefault("_FillValue", array.fill_value)
        else:
            attributes[AMBIGUOUS_FILL] = 0
    elif array.dtype.kind in "fc" and (fill := attributes.get("_FillValue")):
        with suppress(ValueError, TypeError):  # If it is not base64, it stays as it is.
            parts = [base64.b64decode(part, validate=True) for part in np.ravel(fill).tolist()]
            attributes["_FillValue"] = np.frombuffer(
                b"".join(parts), "<c16" if array.dtype.kind == "c" else "<f8"
            )
    return attributes


def _parse(path: Path) -> Any:
    return json.loads(path.read_bytes())  # Zarr writes NaN, which strict parsers refuse.


def _array_document(folder: Path) -> tuple[Literal[2, 3], Any] | None:
    for version, name in _DOCUMENTS.items():
        if os.path.isfile(folder / name):
            document = _parse(folder / name)
            return None if document.get("node_type") == "group" else (version, document)
    return None


def _codec_names(document: Any) -> list[str]:
    """In the order of encoding, each followed by those that it wraps."""
    names = []
    for key in ("filters", "compressor", "codecs", "index_codecs"):
        listed = document.get(key) or []
        for codec in listed if isinstance(listed, list) else [listed]:
            codec = {"name": codec} if isinstance(codec, str) else codec
            names += [
                str(codec[k]).removeprefix("numcodecs.") for k in ("id", "name") if k in codec
            ]
            names += _codec_names(codec.get("configuration") or {})
    return names


def _check_chunks(array: Any, folder: Path, *, is_blosc: bool) -> None:
    """Refuse a chunk that is cut short. Writers leave out those that hold only the fill value."""
    grid = chunk_grid(array.shape, array.shards or array.chunks)
    if (chunks := math.prod(grid)) > _MOST_CHUNKS:
        raise LimitError(
            f"it has {chunks:,} chunks, past the limit of {_MOST_CHUNKS:,}", "write larger chunks"
        )
    for position in np.ndindex(*grid) if chunks else ():
        key = array.metadata.encode_chunk_key(position)
        try:
            with open(folder / key, "rb") as file:
                start, size = file.read(16), os.fstat(file.fileno()).st_size
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
        # Zarr may read an empty shard as fill, and Blosc reads past the end of a cut chunk.
        if not size or (is_blosc and size < max(16, int.from_bytes(start[12:], "little"))):
            raise CorruptFileError(f"the chunk {key} is cut short at byte {size:,}", FETCH_AGAIN)
