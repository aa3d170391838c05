"""From what users pass as a path to a `Place`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeGuard

from mds.storage.places import LocalPlace, Place
from mds.storage.remote import RemotePlace

PathLike: TypeAlias = str | os.PathLike[str]
Target: TypeAlias = PathLike | IO[bytes]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(://|::.*://)")


def is_file_object(target: object) -> TypeGuard[IO[bytes]]:
    return not isinstance(target, os.PathLike) and (
        hasattr(target, "read") or hasattr(target, "write")
    )


def to_place(path: Any, storage_options: StorageOptions = None) -> Place:
    if isinstance(path, bytes) and b"\0" in path:
        raise TypeError("expected a path, found the content of a file; wrap it in io.BytesIO")
    name = os.fsdecode(path).removeprefix("file://")
    if not name:
        raise FileNotFoundError("the path is empty; name a file")
    if _URL.match(name):
        return RemotePlace(name, dict(storage_options or {}))
    return LocalPlace(str(Path(os.path.expanduser(name)).absolute()))
