"""Finding what a pattern or a folder names, and keeping a job from writing there."""

import errno
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mds.base.errors import SchemaError
from mds.core.display import natural_order
from mds.storage.io import atomic, globs
from mds.storage.io.locations import Location


class Search(NamedTuple):
    """A pattern or a folder, with the entries that it gave.

    Attributes:
        suffixes: Those by which a folder's entries are chosen.
    """

    where: Location
    found: Sequence[Location] = ()
    is_folder: bool = False
    suffixes: tuple[str, ...] = ()

    def in_order(self) -> list[Location]:
        """What was found, in the order for reading, without the files of saves in progress."""
        found = (each for each in self.found if not atomic.is_temporary(each.base_name))
        return sorted(found, key=lambda each: natural_order(each.name))

    def refuse_as_source(self, output: Location, inside: str | None = None) -> None:
        """Refuse an output that this search finds, or would find once it is written.

        A source that is replaced loses its rows, and a new one doubles them at the next run.
        `inside` is the path of a file that will be written in the output, if that is a folder.
        """
        if output.is_stream() or self.where.is_within(output):  # As a folder resharded in place.
            return
        written = [output, output.child(inside)] if inside else [output]
        if any(map(self._would_find, written)) or any(
            each.is_within(output) for each in self.found
        ):
            raise SchemaError(
                f"the output {output.name} is, or would become, one of the sources that "
                f"{self.where.name} names",
                "write it elsewhere, or list the sources by name",
            )

    def _would_find(self, output: Location) -> bool:
        where, path = self.where.resolved().split("/"), output.resolved().split("/")
        has_data_name = is_data_name(path[-1], self.suffixes)
        if self.is_folder:
            return has_data_name and where == path[:-1]
        is_in_a_match = has_data_name and globs.would_match(where, path[:-1])
        return is_in_a_match or globs.would_match(where, path)


def is_data_name(name: str, suffixes: tuple[str, ...]) -> bool:
    # Hidden names, such as the "._a.mds" that macOS leaves, are not data.
    return name.lower().endswith(suffixes) and not name.startswith(".")


def is_pattern(location: Location) -> bool:
    """Whether to take a name for a pattern. A file that has this very name comes first."""
    return globs.is_pattern(location.path) and not (location.is_listable and location.exists())


def search_folder(folder: Location, entries: Iterable[str], suffixes: tuple[str, ...]) -> Search:
    found = [folder.child(name) for name in entries if is_data_name(name, suffixes)]
    return Search(folder, found, True, suffixes)


class Files(NamedTuple):
    """Which files of another format a reader takes from a folder or a pattern.

    Attributes:
        suffixes: Of the files in a folder. By default it takes every file, but no subfolder.
    """

    missing: str = "No file in the folder"
    suffixes: tuple[str, ...] = ()


def find_files(location: Location, wanted: Files, output: Location | None) -> list[Location]:
    """The files that a name stands for. A pattern or a folder must not also find `output`."""
    if is_pattern(location) and (location.is_listable or not location.exists()):
        search = Search(location, _files(location.matches(), wanted.suffixes))
        missing = globs.no_match(location.name)
    elif location.is_folder():
        search = search_folder(location, location.entries(), wanted.suffixes or ("",))
        if not wanted.suffixes:
            search = search._replace(found=_files(search.found))
        missing = FileNotFoundError(errno.ENOENT, wanted.missing, location.name)
    elif location.local_path and not location.exists():
        raise globs.no_match(location.name)
    else:
        return [location]
    if output:
        search.refuse_as_source(output)
    if not (found := search.in_order()):
        raise missing
    return found


def _files(locations: Iterable[Location], suffixes: tuple[str, ...] = ()) -> list[Location]:
    """Without the folders. One that is named like a file of data, as by Spark, would lose rows."""
    files = []
    for each in locations:
        if not each.is_folder():
            files.append(each)
        elif is_data_name(each.base_name, suffixes):
            raise SchemaError(
                f"{each.name} matches, but is a folder", "list it by name, beside the files"
            )
    return files
