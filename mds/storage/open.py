"""From a path, a glob, a folder or a file object to sources. The content decides the format."""

import errno
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePath

from mds.base.errors import RefusedError, SchemaError
from mds.base.threads import ordered_map
from mds.sources.base import Source
from mds.storage.formats import FORMATS, MARKERS, SUFFIXES, formats_to_try
from mds.storage.io import globs
from mds.storage.io.locations import Location
from mds.storage.io.searches import Search, is_pattern, search_folder
from mds.storage.read.context import ReadContext
from mds.storage.read.stored import Stored


@dataclass(frozen=True)
class Finder:
    """Finds and opens the sources that a location names.

    Attributes:
        defers: Keep only each file's schema, length and digest, to plan a job over any number.
        verifies: Give each file of a shard set or a view on its own, and those of all versions.
    """

    context: ReadContext
    defers: bool = False
    verifies: bool = False

    def find(self, sources: Iterable[Location | Source]) -> list[Source]:
        """The sources that these locations name. An item that is a source already is kept."""
        found = ([each] if isinstance(each, Source) else self._find(each) for each in sources)
        return _checked(list(chain.from_iterable(found)))

    def open(self, location: Location) -> list[Source]:
        """As `find`, for a name that is not a pattern."""
        return _checked(self._open(location))

    def open_version(self, location: Location, version: int | str) -> Source:
        for each in FORMATS:
            if found := each.open_version(location, self.context, version):
                return found
        raise SchemaError(f"version: {location.name} has no versions", "name a shard set")

    def _find(self, location: Location) -> list[Source]:
        if not is_pattern(location):
            return self._open(location)
        if not location.is_listable:
            with suppress(FileNotFoundError):
                return self._open(location)
        search = Search(location, _outermost(location.matches()), suffixes=SUFFIXES)
        if not (sources := self._open_all(search)):
            raise globs.no_match(location.name)
        return sources

    def _open(self, location: Location) -> list[Source]:
        refusal = None
        for each in formats_to_try(location):
            try:
                files = (each.stored_files if self.verifies else each.open)(location, self.context)
            except RefusedError as error:
                # A store that may not be listed also refuses to say that a name is missing.
                refusal = refusal or error
                continue
            if files is not None:
                if self.defers and not location.is_stream():
                    each.check_opened(files)
                    return [f.deferred() if isinstance(f, Stored) else f for f in files]
                return list(files)
        if refusal:
            raise refusal
        return self._open_folder(location)

    def _open_folder(self, folder: Location) -> list[Source]:
        entries = folder.entries()
        search = search_folder(folder, entries, SUFFIXES)
        for each in FORMATS:
            each.check_folder(folder, entries, has_sets=bool(search.found))
        if sources := self._open_all(search):
            return sources
        if entries or (folder.local_path and folder.exists()):
            problem = "No .mds or .zarr entry in the folder"
            raise FileNotFoundError(errno.ENOENT, problem, folder.name)
        raise globs.no_match(folder.name)

    def _open_all(self, search: Search) -> list[Source]:
        self.context.searches.append(search)
        found = search.in_order()
        for each in FORMATS:
            found = each.without_unfinished(found, self.context)
        threads = max((each.request_threads for each in found), default=0)
        return [source for sources in ordered_map(self._open, found, threads) for source in sources]


def _checked(sources: list[Source]) -> list[Source]:
    for each in FORMATS:
        each.check_opened(sources)
    return sources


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
