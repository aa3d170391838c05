"""Putting a new store in the place of an old one, so that readers always find one of them whole."""

import os
import re
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from mds.core.errors import MdsError, OccupiedError
from mds.core.threads import NETWORK_THREADS, run_all
from mds.storage import atomic
from mds.storage.documents import VERSION
from mds.storage.places import LocalPlace, Place, naming_os_errors
from mds.storage.remote import RemotePlace
from mds.storage.zarr.manifest import ROOT, Root

_HARMLESS = {ROOT, ".DS_Store"}


def publish(place: Place, write_arrays: Callable[[Place], Root], sync: bool) -> None:
    old = replaceable_root(place)
    if isinstance(place, RemotePlace):
        if old is None or old.manifest is None:
            _publish_first(place, write_arrays)
        else:
            _publish_over(place, write_arrays)
        return
    atomic.require_writable(place.child(ROOT).name)
    with naming_os_errors(place.name), atomic.new_folder(place.name, sync) as temporary:
        folder = LocalPlace(temporary)
        folder.child(ROOT).put([write_arrays(folder).encode()], sync)
        replaceable_root(place)  # The writing may have taken hours.


def replaceable_root(place: Place) -> Root | None:
    """The root of our store at `place`, or None if nothing is there. Anything else is refused."""
    try:
        entries = place.entries()
    except NotADirectoryError:
        raise _occupied(place, "it is a file") from None
    if isinstance(place, RemotePlace) and entries:
        # Some stores go on listing a folder after its last object is deleted.
        entries = list({name.partition("/")[0] for name in place.files()})
    if not entries:
        return None
    (data,) = place.read_children([ROOT])
    if data is None:
        raise _occupied(place, f"it holds {sorted(entries)[:3]} and is not an mds store")
    try:
        root = Root.decode(data)
        if root.manifest is None or root.staged is not None:
            return root  # What else is here is left over from an interrupted save of ours.
        ours = {*_HARMLESS, *(entry.path for entry in root.checked_manifest().arrays)}
    except MdsError as error:
        raise _occupied(place, str(error).partition(";")[0]) from None
    foreign = [name for name in set(entries) - ours if not atomic.is_temporary(name)]
    for array in set(entries) & ours - _HARMLESS:
        names = (name for name in place.child(array).entries() if name not in _HARMLESS)
        foreign += [f"{array}/{name}" for name in names if not re.fullmatch(r"c(\.[0-9]+)+", name)]
    if foreign := sorted(foreign):
        raise _occupied(place, f"{foreign[:3]} in it were not written by mds")
    return root


def _occupied(place: Place, reason: str) -> OccupiedError:
    return OccupiedError(
        f"{place.name} is not replaced: {reason}; choose another path, or remove it"
    )


def _publish_first(place: RemotePlace, write_arrays: Callable[[Place], Root]) -> None:
    # The marker lets a second try tell our leftovers from somebody's data.
    _put_root(place, Root(VERSION))
    _clear(place, keep=ROOT)
    _put_root(place, replace(write_arrays(place), save=os.urandom(8).hex()))


def _publish_over(place: RemotePlace, write_arrays: Callable[[Place], Root]) -> None:
    """Object stores cannot swap folders, but they replace one object atomically: the root."""
    staged = atomic.temporary_name("staged", atomic.random_name())
    stage = place.child(staged)
    try:
        root = replace(write_arrays(stage), save=os.urandom(8).hex())
    except BaseException:
        with suppress(OSError):
            stage.remove()
        raise
    _put_root(place, replace(root, staged=staged))
    _clear(place, keep=staged)
    run_all(
        lambda name: stage.child(name).copy_to(place.child(name)), stage.files(), NETWORK_THREADS
    )
    _put_root(place, root)
    stage.remove()


def _put_root(place: RemotePlace, root: Root) -> None:
    place.child(ROOT).put([root.encode()], sync=True)


def _clear(place: RemotePlace, keep: str) -> None:
    for name in set(place.entries()) - {ROOT, keep}:
        place.child(name).remove()
