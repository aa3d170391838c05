"""Replacing a store, so that readers always find the old one or the new one, whole."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeAlias

from msgspec.structs import replace

from mds.base.errors import MdsError, OccupiedError, problem_of
from mds.base.threads import NETWORK_THREADS, run_all
from mds.storage.io import atomic
from mds.storage.io.leases import Lease, is_lease
from mds.storage.io.local import LocalLocation, naming_os_errors
from mds.storage.io.locations import Location
from mds.storage.io.remote.location import RemoteLocation
from mds.storage.layout.schema_json import VERSIONS
from mds.storage.zarr.manifest import ROOT, Root

# What file managers leave in a folder, and NFS in place of a deleted file that is still open.
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini|\.nfs[0-9a-fA-F]+")


WriteArrays: TypeAlias = Callable[[Location, Callable[[], None]], Root]
"""Writes the arrays into a folder, and calls the given check before each file."""


def staged(location: Location, write: WriteArrays, sync: bool) -> AbstractContextManager[None]:
    """Write the arrays on entry, and publish them only if the `with` block raises no error."""
    if isinstance(location, RemoteLocation):
        return _staged_remotely(location, write)
    _replaceable_root(location)
    return _staged_locally(location, write, sync)


@contextmanager
def _staged_locally(location: Location, write: WriteArrays, sync: bool) -> Iterator[None]:
    location.child(ROOT).require_writable()
    with naming_os_errors(location.name), atomic.new_folder(location.name, sync) as temporary:
        folder = LocalLocation(temporary)
        folder.child(ROOT).put([write(folder, lambda: None).encode()], sync)
        yield
        _replaceable_root(location)  # Check again: the writing may have taken hours.


def _replaceable_root(location: Location) -> Root | None:
    """The root of the `mds` store here, or None if nothing is here. Raises for anything else."""
    try:
        entries = location.entries()
    except NotADirectoryError:
        raise _occupied(location, "it is a file") from None
    if isinstance(location, RemoteLocation) and entries:
        # Some stores go on listing a folder after its last object is deleted.
        entries = list({name.partition("/")[0] for name in location.files()})
        entries = [name for name in entries if not is_lease(name)]
    if not (entries := _without_litter(entries)):
        return None
    (data,) = location.read_children([ROOT])
    if data is None:
        raise _occupied(location, f"it holds {sorted(entries)[:3]} and is not an mds store")
    try:
        root = Root.decode(data)
        if root.manifest is None or root.staged is not None:
            return root  # Anything else here was left by an interrupted save.
        arrays = {entry.path for entry in root.checked_manifest().arrays}
    except MdsError as error:
        raise _occupied(location, problem_of(error)) from None
    foreign = [name for name in set(entries) - arrays - {ROOT} if not atomic.is_temporary(name)]
    for array in set(entries) & arrays:
        names = set(_without_litter(location.child(array).entries())) - {ROOT}
        foreign += [f"{array}/{name}" for name in names if not re.fullmatch(r"c(\.[0-9]+)+", name)]
    if foreign := sorted(foreign):
        raise _occupied(location, f"{foreign[:3]} in it were not written by mds")
    return root


def _without_litter(names: list[str]) -> list[str]:
    return [name for name in names if not _LITTER.fullmatch(name)]


def _occupied(location: Location, reason: str) -> OccupiedError:
    return OccupiedError(
        f"{location.name} is not replaced: {reason}", "choose another path, or remove it"
    )


@contextmanager
def _staged_remotely(location: RemoteLocation, write: WriteArrays) -> Iterator[None]:
    if location.is_file():
        raise _occupied(location, "it is a file")
    lease = Lease(location)
    try:
        lease.acquire()
        old = _replaceable_root(location)
        is_first = old is None or old.manifest is None
        stage = _staged_in_new_prefix if is_first else _staged_over_old_store
        with stage(location, write, lease):
            yield
        lease.release()
    except BaseException:
        lease.release()
        raise


@contextmanager
def _staged_in_new_prefix(
    location: RemoteLocation, write: WriteArrays, lease: Lease
) -> Iterator[None]:
    # Write a root with no manifest first, so that a retry knows that the files here are ours.
    _put_root(location, Root(VERSIONS[0]), lease)
    _remove_all_but(location, ROOT, lease)
    root = replace(write(location, lease.check), save=os.urandom(8).hex())
    yield
    _put_root(location, root, lease)


@contextmanager
def _staged_over_old_store(
    location: RemoteLocation, write: WriteArrays, lease: Lease
) -> Iterator[None]:
    """Object stores cannot swap folders, so switch readers by replacing one object: the root.

    The root first points to the new arrays in a hidden subfolder, and then to their copies in
    place.
    """
    staged = atomic.temporary_name("staged", atomic.random_name())
    stage = location.child(staged)

    def copy(name: str) -> None:
        lease.check()
        stage.child(name).copy_to(location.child(name))

    try:
        root = replace(write(stage, lease.check), save=os.urandom(8).hex())
        yield
    except BaseException:
        with suppress(OSError):
            stage.remove()
        raise
    _put_root(location, replace(root, staged=staged), lease)
    _remove_all_but(location, staged, lease)
    run_all(copy, stage.files(), NETWORK_THREADS)
    _put_root(location, root, lease)
    stage.remove()


def _put_root(location: RemoteLocation, root: Root, lease: Lease) -> None:
    lease.check()
    location.child(ROOT).put([root.encode()], sync=True)


def _remove_all_but(location: RemoteLocation, kept: str, lease: Lease) -> None:
    for name in set(location.entries()) - {ROOT, kept}:
        if not is_lease(name):
            lease.check()
            location.child(name).remove()
