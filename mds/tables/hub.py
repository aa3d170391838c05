"""What Hugging Face datasets says of a table's columns. Importing this module imports pyarrow."""

from __future__ import annotations

import json
import mimetypes
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mds.base.errors import SchemaError
from mds.core.convert.arrow import Members, pa
from mds.core.convert.choices import Path, dotted, naming
from mds.core.convert.flat import FlatColumn
from mds.core.dtypes import INT64, cast_exactly
from mds.core.field import check_codes
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location

FindMedia: TypeAlias = Callable[[str], Location]
"""From the `path` of an image or a recording to its file."""

_MEDIA_FEATURES = ("Image", "Audio", "Video", "Pdf")
_MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")
# Python knows these only in newer releases, or from a table of the system's.
_MORE_MEDIA_SUFFIXES = (".flac", ".ogg", ".m4a", ".sph", ".webp", ".mkv")
_PATHS_ALONE = "to keep the paths alone, choose the column's member `path` in fields="


class HubFeatures:
    """Class names, the shapes of arrays, and which columns are images, audio or other media."""

    def __init__(self, features: Mapping[str, Any]) -> None:
        self._classes: dict[str, tuple[str, ...]] = {}
        self.shapes: dict[str, list[int | None]] = {}
        self.media: set[Path] = set()
        for name, feature in features.items():
            self._add((name,), feature)

    @classmethod
    def of_schema(cls, metadata: Mapping[bytes, bytes]) -> HubFeatures:
        with suppress(KeyError):
            return cls(json.loads(metadata[b"huggingface"])["info"]["features"] or {})
        return cls({})

    def _add(self, path: Path, feature: Any) -> None:
        if isinstance(feature, list):
            self._add(path, feature[0])
        elif not isinstance(kind := feature.get("_type"), str):
            for name, member in feature.items():
                self._add((*path, name), member)
        elif kind == "ClassLabel":
            self._classes[dotted(path)] = tuple(map(str, feature["names"]))
        elif kind in _MEDIA_FEATURES:
            self.media.add(path)
        elif "shape" in feature:
            self.shapes[dotted(path)] = list(feature["shape"])
        elif "feature" in feature:
            self._add(path, feature["feature"])

    def with_classes(self, flat: FlatColumn) -> FlatColumn:
        classes = self._classes.get(dotted(flat.path))
        if classes is None or flat.classes is not None or flat.dtype.kind not in "iu":
            return flat
        with naming(flat.path):
            codes = cast_exactly(flat.elements, INT64)
            if (present := flat.present[-1]) is not None:
                codes = np.where(present, codes, -1)
            check_codes(codes, classes, None)
        return replace(flat, dtype=INT64, elements=codes, classes=classes)


def has_media_by_path(batch: Any, media: Iterable[Path]) -> bool:
    """Whether some media of a record batch lacks its bytes."""

    def lacks_bytes(array: Any, names: Path) -> bool:
        while hasattr(array, "value_lengths"):
            array = array.flatten()
        if not names:
            return bool(array.null_count)
        is_member = pa.types.is_struct(array.type) and names[0] in array.type.names
        return is_member and lacks_bytes(array.field(names[0]), names[1:])

    return any(
        lacks_bytes(batch[name], (*inner, "bytes"))
        for name, *inner in media
        if name in batch.column_names
    )


def with_files_read_in(members: Members, find: FindMedia) -> Members:
    """The members of a media column, with `bytes` also for the rows that have only a `path`."""
    arrays = dict(members)
    if not ({"bytes", "path"} <= arrays.keys() and arrays["bytes"].null_count):
        return members
    contents = [
        _read(find(path)) if content is None and path is not None else content
        for content, path in zip(*(arrays[n].to_pylist() for n in ("bytes", "path")), strict=True)
    ]
    return list((arrays | {"bytes": pa.array(contents, pa.large_binary())}).items())


def _read(location: Location) -> bytes:
    try:
        with closing(location.file()) as file:
            return file.read(0, file.size())
    except (FileNotFoundError, IsADirectoryError):
        raise SchemaError(
            f"it has only a path, and there is no file {location.name}",
            f"put the file there; or, {_PATHS_ALONE}",
        ) from None


def media_beside(table: Location | None) -> FindMedia:
    """For a table from anywhere: its paths must not make us read secrets, or send requests.

    So they may name only local media files, from the table's folder or else the working folder.
    """

    def find(path: str) -> Location:
        kind = mimetypes.guess_type(path)[0] or ""
        is_media = kind.startswith(_MEDIA_TYPES) or path.lower().endswith(_MORE_MEDIA_SUFFIXES)
        if not is_media or "://" in path or (table and not (table.local_path or table.is_stream())):
            raise SchemaError(
                f"it has only the path {path!r:.200}, and only a local table's paths to local "
                "media files are followed",
                f"if you trust it, load it with datasets and pass that to mds.from_table; or, "
                f"{_PATHS_ALONE}",
            )
        beside = os.path.join(os.path.dirname((table and table.local_path) or ""), path)
        return LocalLocation(os.path.abspath(beside if os.path.exists(beside) else path))

    return find
