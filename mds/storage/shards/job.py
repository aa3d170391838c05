"""Writing a shard set: files in a new subfolder, from any number of workers, then one commit."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from mds.core.errors import CorruptFileError, MdsError, OccupiedError, SourceChangedError
from mds.core.progress import Meter
from mds.core.schema import Schema
from mds.core.source import Source
from mds.core.threads import NETWORK_THREADS, run_all
from mds.storage import atomic
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.records import Header
from mds.storage.codecs import Codec
from mds.storage.limits import Limits, check_writable
from mds.storage.places import LocalPlace, Place
from mds.storage.shards.manifest import (
    NAME,
    SUBFOLDER,
    Manifest,
    Shard,
    committed_subfolder,
    shard_name,
)
from mds.storage.zarr.manifest import ROOT as ZARR_ROOT

_SHARD = re.compile(r"[0-9]{5,}\.mds")
_SPILL = re.compile(r"[0-9]{5,}\.spill")


@dataclass(frozen=True)
class Job:
    """Where and how workers write. Each file appears whole, so a task may run twice."""

    folder: Place
    subfolder: Place
    codec: Codec
    sync: bool
    limits: Limits

    def spill(self, number: int) -> Place:
        return self.subfolder.child(f"{number:05}.spill")

    def write_shard(self, number: int, schema: Schema, parts: Iterable[Source]) -> Shard:
        check_writable(schema)
        with self.subfolder.child(shard_name(number)).replacing(self.sync) as sink:
            sink.write(Header.new().encode())
            encoder = Encoder(sink, self.codec)
            for part in parts:
                encoder.add_source(part, Meter())
            trailer = encoder.finish(schema)
        return Shard(number, trailer.rows, f"{trailer.digest:016x}")

    def commit(self, schemas: list[Schema], shards: Iterable[Shard]) -> None:
        """Make these shards the folder's set, and delete the set that they replace."""
        manifest = Manifest(self.subfolder.base_name, schemas, sorted(shards, key=_number))
        present = set(self.subfolder.entries())
        for shard in manifest.shards:
            if (name := shard_name(shard.number)) not in present:
                raise SourceChangedError(
                    f"{self.subfolder.child(name).name} was written, but is not there; run one "
                    "job at a time in a folder, and use storage that all workers share"
                )
        earlier = None
        with suppress(CorruptFileError):
            earlier = committed_subfolder(self.folder, self.limits)
        with self.folder.child(NAME).replacing(self.sync) as sink:
            sink.write(manifest.encode())
        _remove(self.subfolder, filter(_is_scratch, present))
        if earlier:
            _remove_ours(self.folder.child(earlier))


def _number(shard: Shard) -> int:
    return shard.number


@contextmanager
def new_job(
    folder: Place, codec: Codec, sync: bool, limits: Limits, inputs: set[str]
) -> Iterator[Job]:
    """Clear what killed jobs left, except the subfolders `inputs`. On an error, clear its own."""
    entries = _entries_of_folder(folder)
    _remove_uncommitted(folder, set(filter(SUBFOLDER.fullmatch, entries)) - inputs, limits)
    _remove(folder, (e for e in entries if e.startswith(f".{NAME}.") and atomic.is_temporary(e)))
    subfolder = folder.child(f"mds-shards-{os.urandom(8).hex()}")
    if isinstance(subfolder, LocalPlace):
        # Here, since a spill would make it without syncing.
        atomic.make_folders(subfolder.name, sync)
    try:
        yield Job(folder, subfolder, codec, sync, limits)
    except BaseException:
        with suppress(OSError, MdsError):  # The next job tries again.
            _remove_uncommitted(folder, [subfolder.base_name], limits)
        raise


def _entries_of_folder(folder: Place) -> list[str]:
    with suppress(NotADirectoryError):
        entries = folder.entries()
        # An object store lists a file as its own only entry.
        is_file = entries == [folder.base_name] and not folder.child(entries[0]).exists()
        if not is_file and ZARR_ROOT not in entries:
            return entries
    raise OccupiedError(
        f"{folder.name} is a file or a Zarr store; give the shard set a folder of its own"
    )


def _remove_uncommitted(folder: Place, subfolders: Collection[str], limits: Limits) -> None:
    try:
        committed = committed_subfolder(folder, limits)
    except CorruptFileError:
        return  # Any of them may hold the set that a restored manifest names.
    for name in set(subfolders) - {committed}:
        _remove_ours(folder.child(name))


def _is_scratch(name: str) -> bool:
    """Whether this is a spill, or what a killed worker had written of a spill or a shard."""
    if atomic.is_temporary(name):
        return bool(_SHARD.match(name, 1) or _SPILL.match(name, 1))
    return bool(_SPILL.fullmatch(name))


def _remove_ours(subfolder: Place) -> None:
    """Delete a job's files, and its subfolder unless someone has put other files there."""
    with suppress(NotADirectoryError):
        entries = subfolder.entries()
        ours = [name for name in entries if _SHARD.fullmatch(name) or _is_scratch(name)]
        subfolder.remove() if ours == entries else _remove(subfolder, ours)


def _remove(folder: Place, names: Iterable[str]) -> None:
    run_all(lambda name: folder.child(name).remove(), names, NETWORK_THREADS)
