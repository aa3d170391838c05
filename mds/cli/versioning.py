"""The commands for a folder's history."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

from mds.cli import terminal
from mds.cli.options import AsJson, Merging, Reading, Sources
from mds.cli.outputs import BlockBytes, Compression, file_options
from mds.core.display import counted
from mds.dataset import versioning
from mds.dataset.sets import source_of
from mds.storage.io.remote.urls import shown

Folder = Annotated[str, Argument(metavar="FOLDER", help="A shard set; a path or a URL.")]


def log(folder: Folder, reading: Reading, as_json: AsJson = False) -> None:
    """List the versions of a shard set, oldest first.

    Example:
      mds log corpus
    """
    versions = versioning.versions(folder, **reading.options())
    if as_json:
        documents = [asdict(v) | {"time": v.time and v.time.isoformat()} for v in versions]
        return terminal.show_json({"versions": documents})
    rows: list[list[Any]] = [
        [
            (str(each.number), "bold"),
            each.version,
            f"{each.time:%Y-%m-%d %H:%M:%S}" if each.time else "",
            f"{each.rows:,}",
            each.message or "",
        ]
        for each in versions
    ]
    return terminal.show_table(rows, ["number", "version", "time (UTC)", "rows", "message"])


def append(
    folder: Folder,
    sources: Sources,
    merging: Merging,
    message: Annotated[
        str | None, Option("--message", "-m", metavar="TEXT", help="What `mds log` shows.")
    ] = None,
    compression: Compression = None,
    block_bytes: BlockBytes = None,
) -> None:
    """Add the rows of sets to a folder, as its next version.

    It makes the folder if need be. Any number of jobs may append at once.

    Example:
      mds append corpus train.mds -m "Recordings of May"
    """
    options = merging.options() | file_options(compression, block_bytes)
    with terminal.progress("appending") as progress:
        corpus = versioning.append(folder, sources, message=message, progress=progress, **options)
    (checkout,) = source_of(corpus).checkouts
    rows = counted(len(corpus), "example")
    terminal.show((shown(folder), "bold"), f": version {checkout.number} has {rows}")


def prune(
    folder: Folder,
    reading: Reading,
    keep: Annotated[int, Option(metavar="N", min=1, help="How many versions stay.")] = 1,
) -> None:
    """Delete old versions, and every byte that only they use.

    This cannot be undone. Files that also hold rows of the kept versions are written again.

    Example:
      mds prune corpus --keep 3
    """
    with terminal.progress("pruning") as progress:
        before = versioning.versions(folder, **reading.options())
        versioning.prune(folder, keep=keep, progress=progress, **reading.options())
        after = versioning.versions(folder, **reading.options())
    pruned = counted(sum(each.number < after[0].number for each in before), "version")
    terminal.show((shown(folder), "bold"), f": deleted {pruned}, kept {len(after):,}")


COMMANDS = [log, append, prune]
