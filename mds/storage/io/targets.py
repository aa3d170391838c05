"""From what users pass as a path or a file to a `Location`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeGuard
from urllib.parse import unquote

from mds.storage.io.atomic import not_a_file
from mds.storage.io.cache.cache import Cache
from mds.storage.io.file_objects import FileObject
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.remote.location import remote_location
from mds.storage.io.remote.urls import is_url, shown

PathLike: TypeAlias = str | os.PathLike[str]
Target: TypeAlias = PathLike | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None


def is_file_object(target: object) -> TypeGuard[IO[bytes]]:
    return not isinstance(target, os.PathLike) and (
        hasattr(target, "read") or hasattr(target, "write")
    )


def to_location(
    path: Any, storage_options: StorageOptions = None, cache: Cache | None = None
) -> Location:
    if is_file_object(path):
        return FileObject(path)
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("expected a path, found the content of a file; wrap it in io.BytesIO")
    name = _without_file_scheme(os.fsdecode(path))
    if not name:
        raise FileNotFoundError("the path is empty; name a file")
    if name.startswith("local://"):
        name = name.replace(os.sep, "/")
    if is_url(name):
        return remote_location(name, storage_options or {}, cache)
    return LocalLocation(str(Path(os.path.expanduser(name)).absolute()))


def _without_file_scheme(name: str) -> str:
    if not name.startswith("file://"):
        return name
    path = re.sub("^file://(localhost(?=/))?", "", name)
    if os.name == "nt":
        path = re.sub("^/(?=[a-zA-Z]:)", "", path)
    return unquote(path)


def require_file_name(target: Any) -> None:
    """Refuse a path that ends in a slash. It means a folder, but a `Location` drops the slash."""
    if not is_file_object(target) and (name := os.fsdecode(target)).endswith(("/", os.sep, "/.")):
        raise not_a_file(shown(name))
