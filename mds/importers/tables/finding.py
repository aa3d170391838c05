"""From the paths that a user gives to the open files of one table."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mds.base.errors import SchemaError
from mds.importers.pipeline import Import
from mds.importers.tables import folders, json_files, partitions
from mds.importers.tables.files import Kind, TableFile, is_part, kind_by_name, open_file, suffix_of
from mds.storage.io.targets import Target

_DESCRIBING = re.compile(r"(?i)info|meta|config|stat[es]|schema|manifest|summary|index")


class Table(NamedTuple):
    files: list[TableFile]
    partitions: partitions.Partitions


def open_table(job: Import, paths: Target | Iterable[Target], is_csv: bool) -> Table:
    files, roots = list[TableFile](), []
    for where in job.locate_all(paths):
        found = folders.find(where, job.output)
        own = [open_file(job.input(each), is_csv) for each in found.files]
        if found.root:
            roots.append(found.root)
            own = _without_descriptions(own)
            if not own:
                raise folders.no_table_in(where)
            if found.is_folder:
                folders.require_one_table(where, [each.location for each in own])
        files += own
    if all(file.kind.is_text for file in files):  # An empty part does not show which text it is.
        files = [file for file in files if file.size or kind_by_name(file.name)] or files
    _require_one_kind(files)
    return Table(files, partitions.of_files([each.location for each in files], roots))


def _without_descriptions(files: list[TableFile]) -> list[TableFile]:
    """Leave out each `.json` file that is one object, if it is not a row of the table."""
    named = (f for f in files if f.kind is Kind.JSON and suffix_of(f.name) == "json")
    single = (f for f in named if not is_part(f.location.base_name))
    lone = {f.name: keys for f in single if (keys := json_files.keys_of_lone_object(f)) is not None}
    if not lone:
        return files
    others = [file for file in files if file.name not in lone]
    columns = {key for f in others if f.kind is Kind.JSON for key in json_files.first_keys(f)}
    if not columns and all(file.kind is Kind.JSON for file in others):
        return files
    of_rows, series = set(map(_without_numbers, others)), Counter(map(_without_numbers, files))

    def is_data(file: TableFile) -> bool:
        if (keys := lone.get(file.name)) is None or _without_numbers(file) in of_rows:
            return True
        if len(shared := keys & columns) > len(keys) / 2:
            return True
        is_one_of_many = columns and series[_without_numbers(file)] > 1
        if (shared or is_one_of_many) and not _DESCRIBING.search(file.location.base_name):
            raise SchemaError(
                f"{file.name} is one object whose keys are mostly not columns of the other files, "
                "so it may be a row or a description",
                "if it is a row, end its name in .jsonl; if not, start its name with _; or list "
                "the files by name",
            )
        return False

    return list(filter(is_data, files))


def _without_numbers(file: TableFile) -> str:
    """What the names of a series of files, such as `day-1.json` and `day-2.json`, share."""
    return re.sub(r"\d+", "0", file.location.base_name)


def _require_one_kind(files: list[TableFile]) -> None:
    """Parquet and Arrow mix, as both have Arrow's types."""
    first = files[0]
    for file in files:
        if file.kind is not first.kind and (file.kind.is_text or first.kind.is_text):
            raise SchemaError(
                f"{first.name} is {first.kind}, but {file.name} is {file.kind}",
                "choose one kind with a pattern; or read each on its own, and merge the sets",
            )
