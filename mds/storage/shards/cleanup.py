"""Deleting the files that no manifest needs. Files that a job did not write are never deleted."""

import re
from collections.abc import Collection, Container, Iterable
from contextlib import suppress

from mds.base.errors import CorruptFileError
from mds.base.threads import run_all
from mds.storage.io.locations import Location
from mds.storage.shards.history import History
from mds.storage.shards.manifest import SPARE

SHARD = re.compile(r"[0-9]{5,}\.mds")
# A spill, a marker, a lease, or what a killed job had written of one of these or of a shard.
_SCRATCH = re.compile(
    r"[0-9]{5,}\.spill|\.(running|committing|\.?lease|[0-9]{5,}\.(mds|spill))(\..*)?\.tmp"
)


def remove_uncommitted(history: History, subfolders: Collection[str]) -> None:
    """Delete these subfolders of a plain shard set, except the one that the manifest names.

    Their jobs must no longer be able to commit, though one may have done so already.
    """
    history, folder = history.again(), history.folder
    try:
        manifest = history.plain_manifest()
    except CorruptFileError:
        return  # The manifest may be restored from a copy, and then name any of them.
    if history.is_kept:
        return  # Another job has begun a history, in which only `prune` deletes.
    if manifest is None and folder.child(SPARE).exists():
        return  # The manifest was lost, but `recover` can still read the set from the spare.
    for name in set(subfolders) - {manifest and manifest.subfolder}:
        remove_subfolder(folder.child(name))


def remove_subfolder(subfolder: Location, kept: Container[str] = ()) -> None:
    """Delete a job's files, except the shards `kept`; and its subfolder, if it is then empty."""
    with suppress(NotADirectoryError):
        entries = subfolder.entries()
        ours = [name for name in entries if SHARD.fullmatch(name) or _SCRATCH.fullmatch(name)]
        if (unwanted := [name for name in ours if name not in kept]) == entries:
            subfolder.remove()
        else:
            remove(subfolder, unwanted)


def remove_scratch(subfolder: Location) -> None:
    """Delete a job's files, except its shards."""
    remove_subfolder(subfolder, set(filter(SHARD.fullmatch, subfolder.entries())))


def remove(folder: Location, names: Iterable[str]) -> None:
    run_all(lambda name: folder.child(name).remove(), names, folder.request_threads)
