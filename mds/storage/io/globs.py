"""Patterns in paths."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

from mds.storage.io import atomic


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?[]", name))


def may_be_a_plain_name(pattern: str, matches: list[str]) -> bool:
    """Whether brackets may have been meant as they are, as in the name of a file that is gone."""
    # A folder that the pattern shares with its matches exists under that very name.
    shared = os.path.commonprefix([pattern, *matches])  # noqa: RUF071 (it may be a URL)
    rest = re.sub(r"\[[*?[]\]", "", pattern[len(os.path.dirname(shared)) :])  # As `glob.escape`.
    if re.search("[*?]", rest):
        return bool(re.search(r"\[\w\]", rest))
    return bool(re.search(r"\[(\w|\d+)\]", rest)) or ("[" in rest and len(matches) == 1)


def local_matches(pattern: str) -> set[str]:
    """As `glob`, but it finds stores that wait aside, and `**` enters no folder twice."""
    # The folders that exist are meant as they are, even with brackets in their names.
    root, *segments = PurePath(pattern).parts
    while len(segments) > 1 and os.path.isdir(os.path.join(root, segments[0])):
        root = os.path.join(root, segments.pop(0))
    if "**" not in segments:
        return set(_expand(root, segments, ()))
    found = _expand(root, segments, (os.path.realpath(root),))
    # Of several ways to one entry, the shortest is kept.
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
        names += map(atomic.original_name, glob.glob(atomic.aside_name(segment), root_dir=folder))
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
