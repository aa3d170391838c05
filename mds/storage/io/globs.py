"""Patterns in paths."""

import errno
import glob
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath

from mds.storage.io import atomic


def is_pattern(name: str) -> bool:
    """Brackets alone count only as a range, or as `glob.escape` writes them.

    Others are most often a part of the name, and a missing `a[1].mds` must not open `a1.mds`.
    """
    return bool(re.search(r"[*?]|\[!?(\w-\w)+\]|\[\[\]", name))


def for_glob(segment: str) -> str:
    """One part of a path, spelled so that `glob` reads its brackets as `is_pattern` does."""
    return segment if is_pattern(segment) else glob.escape(segment)


def no_match(name: str) -> FileNotFoundError:
    problem = os.strerror(errno.ENOENT)
    if is_pattern(name):
        problem = "No such file, and nothing matches it"
    if any("[" in part and not is_pattern(part) for part in PurePath(name).parts):
        problem += " (brackets are a pattern only as a range, such as [0-3], or beside * or ?)"
    return FileNotFoundError(errno.ENOENT, problem, name)


def would_match(pattern: Sequence[str], path: Sequence[str]) -> bool:
    """Whether a pattern finds a path, once that exists. Each is given as its parts."""
    if not (pattern and path):
        return not (pattern or path)
    (segment, *rest), (name, *below) = pattern, path
    is_shown = not name.startswith(".") or segment.startswith(".")
    if segment == "**":
        return would_match(rest or ["*"], path) or (is_shown and would_match(pattern, below))
    fits = name == segment or (is_shown and fnmatchcase(name, for_glob(segment)))
    return fits and would_match(rest, below)


def local_matches(pattern: str) -> set[str]:
    """As `glob`, but `**` enters no folder twice, and a store in mid-replacement is found."""
    # A leading folder that exists is taken literally, even with brackets in its name.
    root, *segments = PurePath(pattern).parts
    while len(segments) > 1 and os.path.isdir(os.path.join(root, segments[0])):
        root = os.path.join(root, segments.pop(0))
    segments = list(map(for_glob, segments))
    if "**" not in segments:
        return set(_expand(root, segments, ()))
    found = _expand(root, segments, (os.path.realpath(root),))
    # Where links give several paths to one entry, keep the shortest.
    longest_first = sorted(found, key=lambda path: (path.count(os.sep), path), reverse=True)
    return set({_entry(path): path for path in longest_first}.values())


def _entry(path: str) -> str:
    folder, name = (path, "") if os.path.isdir(path) else os.path.split(path)
    return os.path.join(os.path.realpath(folder), name)


def _expand(folder: str, segments: list[str], walked: tuple[str, ...]) -> Iterator[str]:
    """`walked` has the real path of each folder on the way here, or none if no loop can arise."""
    segment, *rest = segments
    if segment == "**":
        yield from _expand(folder, rest or ["*"], walked)
        segment, rest = f"*{os.sep}", segments
    names = glob.glob(segment, root_dir=folder)
    if not rest:
        names += atomic.original_names(glob.glob(atomic.aside_name(segment), root_dir=folder))
    for name in names:
        path = os.path.join(folder, name.rstrip(os.sep))
        if is_pattern(segment) and os.path.islink(path) and _leads_back(path, walked):
            continue
        if not rest:
            yield path
        elif os.path.isdir(path):
            yield from _expand(path, rest, walked and (*walked, os.path.realpath(path)))


def _leads_back(link: str, walked: tuple[str, ...]) -> bool:
    target = os.path.realpath(link)
    return any(PurePath(folder).is_relative_to(target) for folder in walked)
