"""From the paths that a user gives to the open files of one table."""

from collections.abc import Iterable
from typing import NamedTuple

from mds.base.errors import SchemaError
from mds.importers.pipeline import Import
from mds.importers.tables import folders, json_files, partitions
from mds.importers.tables.files import Kind, TableFile, open_file, suffix_of
from mds.storage.io.targets import Target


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
    _require_one_kind(files)
    return Table(files, partitions.of_files([each.location for each in files], roots))


def _without_descriptions(files: list[TableFile]) -> list[TableFile]:
    """Leave out a `.json` file that is one object, unless most of its keys are columns."""
    named = (f for f in files if f.kind is Kind.JSON and suffix_of(f.name) == "json")
    lone = {f.name: keys for f in named if (keys := json_files.keys_of_lone_object(f)) is not None}
    if not lone or len(lone) == len(files):
        return files
    with_rows = (f for f in files if f.kind is Kind.JSON and f.name not in lone)
    columns = {key for file in with_rows for key in json_files.first_row(file)}
    describing = {name for name, keys in lone.items() if len(keys & columns) <= len(keys) / 2}
    return [file for file in files if file.name not in describing]


def _require_one_kind(files: list[TableFile]) -> None:
    """Parquet and Arrow mix, as both have Arrow's types."""
    first = files[0]
    for file in files:
        if file.kind is not first.kind and (file.kind.is_text or first.kind.is_text):
            raise SchemaError(
                f"{first.name} is {first.kind}, but {file.name} is {file.kind}",
                "choose one kind with a pattern; or read each on its own, and merge the sets",
            )
