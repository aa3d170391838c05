"""From what users pass as a path or a file to a `Location`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeGuard

from mds.storage.io.atomic import not_a_file
from mds.storage.io.file_objects import FileObject
from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.remote import RemoteLocation

PathLike: TypeAlias = str | os.PathLike[str]
Target: TypeAlias = PathLike | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)")


def is_file_object(target: object) -> TypeGuard[IO[bytes]]:
    return not isinstance(target, os.PathLike) and (
        hasattr(target, "read") or hasattr(target, "write")
    )


def to_location(path: Any, storage_options: StorageOptions = None) -> Location:
    if is_file_object(path):
        return FileObject(path)
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("expected a path, found the content of a file; wrap it in io.BytesIO")
    name = os.fsdecode(path).removeprefix("file://")
    if not name:
        raise FileNotFoundError("the path is empty; name a file")
    if _URL.match(name):
        return RemoteLocation(name, dict(storage_options or {}))
    return LocalLocation(str(Path(os.path.expanduser(name)).absolute()))


def require_file_name(target: Any) -> None:
    """A location forgets a slash at the end, which says that a folder was meant."""
    if not is_file_object(target) and (name := os.fsdecode(target)).endswith(("/", os.sep, "/.")):
        raise not_a_file(name)
