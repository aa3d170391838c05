"""From a path, a glob, a folder or a file object to sources. The content decides the format."""

import copy
import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath

from mds.core.errors import CorruptFileError, concerning, warn
from mds.core.source import Source
from mds.core.text import natural_order
from mds.core.threads import NETWORK_THREADS, ordered_map
from mds.storage import atomic, globs
from mds.storage.binary.reader import BinaryFile
from mds.storage.cache import Session
from mds.storage.files import StreamFile
from mds.storage.places import LocalPlace, Place
from mds.storage.shards import manifest as shards_manifest
from mds.storage.shards.reading import open_shards, unfinished, without_unfinished
from mds.storage.targets import StorageOptions, Target, is_file_object, to_place
from mds.storage.zarr import manifest as zarr_manifest
from mds.storage.zarr.reader import ZarrStore, find_root

_SUFFIXES = (".mds", ".zarr")


class Survey(Session):
    """Keeps only the schema, length and digest of each file, to plan a job over any number."""


def open_target(
    target: Target, session: Session, storage_options: StorageOptions, skip: Place | None = None
) -> list[Source]:
    """Every source that `target` names. A glob or a folder leaves out `skip`."""
    if is_file_object(target):
        return [BinaryFile(StreamFile(target), None, session)]
    place = to_place(target, storage_options)
    if skip and place.is_within(skip):
        skip = None  # It is asked for by name, as when a folder is resharded onto itself.
    if not globs.is_pattern(place.name) or place.exists():
        return open_place(place, session, skip)
    if not (sources := _open_all(_outermost(matches_of(place)), session, skip)):
        raise FileNotFoundError(errno.ENOENT, "No such file, and nothing matches it", place.name)
    return sources


def matches_of(pattern: Place) -> list[Place]:
    matches = pattern.matches()
    if matches and globs.may_be_a_plain_name(pattern.name, [each.name for each in matches]):
        warn(
            f"there is no {pattern.name!r}, so its brackets are read as a pattern, which matches "
            f"{min(each.name for each in matches)!r}; if you meant that, name it"
        )
    return matches


def open_place(place: Place, session: Session, skip: Place | None = None) -> list[Source]:
    # Windows answers PermissionError for a folder, so ask first where asking is cheap.
    if not (isinstance(place, LocalPlace) and os.path.isdir(place.name)):
        with suppress(FileNotFoundError, IsADirectoryError):
            return [_kept(BinaryFile(place.file(), place, session), session)]
    if found := find_root(place):
        store = ZarrStore(place, found, session)
        store.check_documents()
        return [_kept(store, session)]
    entries = place.entries()
    # Hidden names, such as the "._a.mds" that macOS leaves, are not data.
    names = [name for name in entries if name.lower().endswith(_SUFFIXES) and name[0] != "."]
    if shards_manifest.NAME in entries:
        if names:
            warn(
                f"{place.name!r} is a shard set, so files in it such as {min(names)!r} are not read"
            )
        return open_shards(place, session)
    with concerning(place.name):
        if {".zgroup", ".zarray"} & set(entries):
            raise zarr_manifest.plain_zarr()
        if entries and place.base_name.lower().endswith(".zarr"):
            raise zarr_manifest.damaged(f"its {zarr_manifest.ROOT} is missing")
    if sources := _open_all(map(place.child, names), session, skip):
        return sources
    if shards_manifest.SPARE in entries:
        raise CorruptFileError(
            f"{place.name}: its {shards_manifest.NAME} is missing; restore it from a copy, "
            "or save the set elsewhere with `mds recover`"
        )
    if any(map(shards_manifest.SUBFOLDER.fullmatch, entries)):
        raise unfinished(place.name)
    is_folder = entries or (isinstance(place, LocalPlace) and place.exists())
    problem = "No .mds or .zarr entry in the folder" if is_folder else os.strerror(errno.ENOENT)
    raise FileNotFoundError(errno.ENOENT, problem, place.name)


def _kept(source: Source, session: Session) -> Source:
    if isinstance(session, Survey):
        with suppress(TypeError):  # A pipe cannot be opened again.
            return copy.copy(source)  # As when it is pickled, the copy is `Deferred`.
    return source


def _open_all(places: Iterable[Place], session: Session, skip: Place | None) -> list[Source]:
    found = [
        place
        for place in sorted(places, key=lambda place: natural_order(place.name))
        if not atomic.is_temporary(place.base_name)
    ]
    wanted = [place for place in found if not (skip and place.is_within(skip))]
    if skip and len(wanted) < len(found):
        warn(
            f"{skip.name!r} is the output, so it is left out of the sources that match, and what "
            "it holds now is replaced; to keep those rows, name it among the sources"
        )
    wanted = without_unfinished(wanted, session.limits)
    threads = 0 if all(isinstance(place, LocalPlace) for place in wanted) else NETWORK_THREADS
    opened = ordered_map(lambda place: open_place(place, session, skip), wanted, threads)
    return [source for sources in opened for source in sources]


def _outermost(matches: list[Place]) -> list[Place]:
    """`**` matches a folder and also what is in it, which would be read twice.

    Of a store, the folder is meant; of any other folder, the matches in it.
    """
    names = {place.name.rstrip("/") for place in matches}
    parents = {name: set(map(str, PurePath(name).parents)) for name in names}
    with_matches = set().union(*parents.values())
    plain = {
        place.name.rstrip("/")
        for place in matches
        if str(PurePath(place.name)) in with_matches
        and not {zarr_manifest.ROOT, shards_manifest.NAME} & set(place.entries())
    }
    stores = {str(PurePath(name)) for name in names - plain}
    return [
        place
        for place in matches
        if (name := place.name.rstrip("/")) not in plain and not parents[name] & stores
    ]
