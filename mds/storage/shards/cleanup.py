"""Deleting the files that no manifest needs. Files that a job did not write are never deleted."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

from mds.base.errors import CorruptFileError
from mds.base.threads import NETWORK_THREADS, run_all
from mds.storage.io import atomic
from mds.storage.io.locations import Location
from mds.storage.layout.limits import Limits
from mds.storage.shards import claims
from mds.storage.shards.manifest import SPARE, committed_subfolder

_SHARD = re.compile(r"[0-9]{5,}\.mds")
_SPILL = re.compile(r"[0-9]{5,}\.spill")


def remove_uncommitted(folder: Location, subfolders: Collection[str], limits: Limits) -> None:
    """Delete these subfolders, except the one that the manifest names.

    Their jobs must no longer be able to commit, though one may have done so already.
    """
    try:
        committed = committed_subfolder(folder, limits)
    except CorruptFileError:
        return  # The manifest may be restored from a copy, and then name any of them.
    if committed is None and folder.child(SPARE).exists():
        return  # The manifest was lost, but `recover` can still read the set from the spare.
    for name in set(subfolders) - {committed}:
        remove_subfolder(folder.child(name))


def remove_subfolder(subfolder: Location) -> None:
    """Delete a job's files, and its subfolder unless someone has put other files there."""
    with suppress(NotADirectoryError):
        entries = subfolder.entries()
        ours = [name for name in entries if _SHARD.fullmatch(name) or _is_scratch(name)]
        if ours == entries:
            subfolder.remove()
        else:
            _remove(subfolder, ours)


def remove_scratch(subfolder: Location) -> None:
    """Delete a job's files, except its shards."""
    _remove(subfolder, filter(_is_scratch, subfolder.entries()))


def _is_scratch(name: str) -> bool:
    """Whether this is a marker, a spill, or a half-written spill or shard of a killed worker."""
    if atomic.is_temporary(name):
        return name in claims.MARKERS or bool(_SHARD.match(name, 1) or _SPILL.match(name, 1))
    return bool(_SPILL.fullmatch(name))


def _remove(folder: Location, names: Iterable[str]) -> None:
    run_all(lambda name: folder.child(name).remove(), names, NETWORK_THREADS)
