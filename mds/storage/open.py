"""From a path, a glob, a folder or a file object to sources. The content decides the format."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import PurePath

from mds.core.display import natural_order
from mds.core.errors import RefusedError, warn
from mds.core.sources.base import Access, Source
from mds.core.threads import NETWORK_THREADS, ordered_map
from mds.storage.formats import FORMATS, MARKERS, SUFFIXES, formats_to_try
from mds.storage.io import atomic, globs
from mds.storage.io.locations import Location
from mds.storage.read.session import Session

NO_MATCH = "No such file, and nothing matches it"


@dataclass(frozen=True)
class Finder:
    """Finds and opens the sources that a location names.

    Attributes:
        output: What the job will write. A glob or a folder leaves it out.
        defers: Keep only each file's schema, length and digest, to plan a job over any number.
    """

    session: Session
    output: Location | None = None
    defers: bool = False

    def find(self, sources: Iterable[Location | Source]) -> list[Source]:
        """Those that are sources already stay as they are."""
        found = ([each] if isinstance(each, Source) else self._find(each) for each in sources)
        return _checked(list(chain.from_iterable(found)))

    def open(self, location: Location) -> list[Source]:
        """As `find`, for a name that is not a pattern."""
        return _checked(self._open(location))

    def _find(self, location: Location) -> list[Source]:
        if self.output and location.is_within(self.output):
            # It is asked for by name, as when a folder is resharded onto itself.
            return replace(self, output=None)._find(location)
        if not globs.is_pattern(location.path) or (location.is_listable and location.exists()):
            return self._open(location)
        if not location.is_listable:
            with suppress(FileNotFoundError):
                return self._open(location)
        if not (sources := self._open_all(_outermost(matches_of(location)))):
            raise FileNotFoundError(errno.ENOENT, NO_MATCH, location.name)
        return sources

    def _open(self, location: Location) -> list[Source]:
        refusal = None
        for each in formats_to_try(location):
            try:
                files = each.open(location, self.session)
            except RefusedError as error:
                # A store that may not be listed also refuses to say that a name is missing.
                refusal = refusal or error
                continue
            if files is not None:
                if self.defers and not location.is_stream():
                    each.check_opened(files)
                    return [file.deferred() for file in files]
                return list(files)
        if refusal:
            raise refusal
        return self._open_folder(location)

    def _open_folder(self, folder: Location) -> list[Source]:
        entries = folder.entries()
        # Hidden names, such as the "._a.mds" that macOS leaves, are not data.
        names = [name for name in entries if name.lower().endswith(SUFFIXES) and name[0] != "."]
        for each in FORMATS:
            each.check_folder(folder, entries, has_sets=bool(names))
        if sources := self._open_all(map(folder.child, names)):
            return sources
        is_folder = entries or (folder.local_path and folder.exists())
        problem = "No .mds or .zarr entry in the folder" if is_folder else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, problem, folder.name)

    def _open_all(self, locations: Iterable[Location]) -> list[Source]:
        found = [each for each in locations if not atomic.is_temporary(each.base_name)]
        found = self._without_output(sorted(found, key=lambda each: natural_order(each.name)))
        for each in FORMATS:
            found = each.without_unfinished(found, self.session)
        threads = NETWORK_THREADS if any(each.access == Access.NETWORK for each in found) else 0
        return [source for sources in ordered_map(self._open, found, threads) for source in sources]

    def _without_output(self, found: list[Location]) -> list[Location]:
        if self.output is None:
            return found
        others = [each for each in found if not each.is_within(self.output)]
        if len(others) < len(found):
            warn(
                f"{self.output.name!r} is the output, so it is left out of the sources that match, "
                "and what it holds now is replaced",
                "to keep those rows, choose another output",
            )
        return others


def _checked(sources: list[Source]) -> list[Source]:
    for each in FORMATS:
        each.check_opened(sources)
    return sources


def matches_of(pattern: Location) -> list[Location]:
    matches = pattern.matches()
    if matches and globs.may_be_a_plain_name(pattern.path, [each.path for each in matches]):
        warn(
            f"there is no {pattern.name!r}, so its brackets are read as a pattern, which matches "
            f"{min(each.name for each in matches)!r}",
            "if you meant that, name it",
        )
    return matches


def _outermost(matches: list[Location]) -> list[Location]:
    """`**` matches a folder and also what is in it, which would be read twice.

    If the folder is a set, this keeps it and drops its contents. Otherwise it drops the folder.
    """
    paths = [PurePath(each.path) for each in matches]
    above = {parent for path in paths for parent in path.parents}
    kept = {
        path: each
        for path, each in zip(paths, matches, strict=True)
        if path not in above or MARKERS & set(each.entries())
    }
    return [each for path, each in kept.items() if kept.keys().isdisjoint(path.parents)]
