"""The patterns and folders that a job takes its sources from, and so must not write to."""

from collections.abc import Sequence
from typing import NamedTuple

from mds.base.errors import SchemaError
from mds.storage.io import globs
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

    def refuse_as_source(self, output: Location, inside: str | None = None) -> None:
        """A match that is replaced loses its rows. A new match doubles them at the next run.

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
        is_set = path[-1].lower().endswith(self.suffixes) and not path[-1].startswith(".")
        if self.is_folder:
            return is_set and where == path[:-1]
        return globs.would_match(where, path) or (is_set and globs.would_match(where, path[:-1]))
