"""Paths from one folder to files in others, which stay right when they are all moved together."""

import os
import posixpath
import re
from contextlib import suppress
from urllib.parse import quote

from mds.storage.io.local import LocalLocation
from mds.storage.io.locations import Location
from mds.storage.io.remote.location import PinnedLocation, WebLocation

# With a backslash or "::", a path could name another machine, which would get the user's keys.
_RELATIVE = re.compile(r"(\.\./)*+((?!\.\.?(/|\Z))(?!.*::)[^/\\\0]+(/(?!\Z)|\Z))+", re.DOTALL)


def is_relative(path: str) -> bool:
    return bool(_RELATIVE.fullmatch(path))


def path_between(start: Location, folder: Location) -> str | None:
    """The path from one folder to another, or None if they are not in one store."""
    if start.local_path and folder.local_path:
        with suppress(ValueError):  # They are on two drives.
            path = os.path.relpath(*map(os.path.realpath, (folder.local_path, start.local_path)))
            return path.replace(os.sep, "/")
    if start.local_path or folder.local_path or isinstance(folder, PinnedLocation):
        return None
    return path_to_url(start, folder.resolved())


def path_to_url(start: Location, resolved: str) -> str | None:
    (store, _, here), (other, _, there) = (
        f.rpartition("://") for f in (start.resolved(), resolved)
    )
    path = posixpath.relpath(f"/{there}", f"/{here}")
    return path if store == other and stays_in_store(start, path) else None


def stays_in_store(start: Location, path: str) -> bool:
    """A URL's first name is a bucket or a host, and a path must not lead to another."""
    if start.local_path or not (steps_up := path.split("/").count("..")):
        return True
    depth = len([name for name in start.path.split("/") if name])
    return steps_up < depth + isinstance(start, WebLocation)


def follow(start: Location, path: str) -> Location:
    if start.local_path:
        start = LocalLocation(os.path.realpath(start.local_path))
    for name in (quote(path) if isinstance(start, WebLocation) else path).split("/"):
        start = start.parent() if name == ".." else start.child(name)
    return start
