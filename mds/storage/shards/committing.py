"""Making a source a folder's next version, or adding its rows to the newest."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import count, pairwise

from mds.base.errors import LimitError, SchemaError
from mds.base.progress import Meter, Progress
from mds.core.ranges import Moves, Ranges
from mds.core.rows import ceil_divide
from mds.core.schema import METADATA, FieldSchema, Key, Schema
from mds.core.strings import checked_text
from mds.sources.base import Source
from mds.sources.checkouts import Checkouts
from mds.sources.selection import Selection, spliced
from mds.sources.side_by_side import SideBySide, origins_in, with_schema
from mds.sources.streaming import total_bytes
from mds.storage.io.locations import Location
from mds.storage.layout.codecs import Encoding, FileOptions, to_encoding
from mds.storage.read.context import ReadContext
from mds.storage.rowmaps.placements import Placement, rowmap_of
from mds.storage.rowmaps.rowmap import ListedFile, RowMap
from mds.storage.rowmaps.snapshot import Snapshot
from mds.storage.rowmaps.tracing import trace
from mds.storage.shards.format import sets_among
from mds.storage.shards.history import History, encoding_of
from mds.storage.shards.job import JobInputs, ShardJob, require_usable
from mds.storage.shards.manifest import (
    MAX_MESSAGE_CHARACTERS,
    SHARD_PATH,
    VersionManifest,
    shard_path,
)
from mds.storage.shards.opening import ShardStore, snapshot_of
from mds.storage.shards.publishing import HistoryJob, history_job
from mds.storage.shards.replacing import replacing_job

# `prune` rewrites whole files, so they should be small. Too many would slow random reads.
_FILE_BYTES, _MOST_NEW_FILES = 256 << 20, 4096


@dataclass(frozen=True)
class ShardFolder:
    """A folder to write a shard set to, with the caller's options."""

    location: Location
    saving: FileOptions
    context: ReadContext

    def new_job(self, inputs: JobInputs) -> AbstractContextManager[ShardJob]:
        """A job that adds a version if the folder has a history, or else replaces its set."""
        if (history := self.history()).is_kept:
            return self.history_job(history, inputs.checkouts)
        return replacing_job(history, self._encoding(Encoding()), self._sync, inputs.file_names)

    def history_job(
        self, history: History, checkouts: Checkouts = ()
    ) -> AbstractContextManager[HistoryJob]:
        return history_job(history, self._encoding(encoding_of(history)), self._sync, checkouts)

    def history(self) -> History:
        self.location.require_writable()
        if not (history := History(self.location, self.context).again()).is_kept:
            require_usable(self.location)
        return history

    @property
    def _sync(self) -> bool:
        return self.saving.get("sync", True)

    def _encoding(self, usual: Encoding) -> Encoding:
        asked = to_encoding(self.saving.get("compression"), None).codec
        codec = asked if "compression" in self.saving else usual.codec
        return Encoding(codec, self.saving.get("block_bytes", usual.block_bytes))


def commit(
    source: Source,
    folder: ShardFolder,
    version: str | None,
    message: str | None,
    progress: Progress | None,
) -> Snapshot:
    """`version` is the name that the source's rows have already, if any."""
    _check_message(message)
    with folder.history_job(folder.history(), source.checkouts) as job:
        rowmap = FileWriter(job).stored(source, progress)
        manifest = job.publish(lambda history: rowmap, version, message)
    return snapshot_of(folder.location, manifest, folder.context)


def append(
    source: Source,
    folder: ShardFolder,
    fit: Callable[[Source, Schema], Source],
    merge: Callable[[Source, Source], Source],
    message: str | None,
    progress: Progress | None,
) -> Snapshot:
    """The rows are written once, after `fit` has suited them to the folder's schema.

    Only the manifest is made anew if a rival comes first.
    """
    location, context = folder.location, folder.context

    def after(last: VersionManifest | None, rows: Source) -> Source:
        if last is None:
            return rows
        both = snapshot_of(location, last, context), rows
        # Keep each side one input of the merge. `as_one_input` would first list its files.
        return merge(*(SideBySide(each.schema, each.length, origins_in(each)) for each in both))

    _check_message(message)
    history = folder.history()
    if newest := history.newest():
        source = fit(source, newest.rowmap.schema)
    after(newest, source)  # Refuse rows that do not fit, before writing them.
    if newest is None and (names := sets_among(location.entries())):
        raise SchemaError(
            f"{location.name} holds {min(names)}, which a version would not include",
            "commit the rows that are there to a folder of their own, and append to that",
        )
    with folder.history_job(history) as job:
        writer, store = FileWriter(job), ShardStore(location, context)
        rows = Snapshot(writer.stored(source, progress), store, "data", "")
        manifest = job.publish(lambda now: writer.stored(after(now.newest(), rows)), None, message)
    return snapshot_of(location, manifest, context)


def _check_message(message: str | None) -> None:
    if message and len(checked_text(message)) > MAX_MESSAGE_CHARACTERS:
        raise LimitError(
            f"message has {len(message):,} characters, past the limit of "
            f"{MAX_MESSAGE_CHARACTERS:,}",
            "keep longer notes in attrs",
        )


class FileWriter:
    """Writes the files of one job, in its own process."""

    def __init__(self, job: ShardJob) -> None:
        self._job, self._numbers = job, count()

    def stored(self, source: Source, progress: Progress | None = None) -> RowMap:
        """The source's row map, once all that the folder lacks of it has been written."""
        found, schema = trace(source, self._job.folder, SHARD_PATH.fullmatch), source.schema
        positions = defaultdict[Key, list[Ranges]](list)
        for unplaced in found.unplaced:
            for key in unplaced.keys:
                positions[key].append(unplaced.positions)
        together = defaultdict[Ranges, list[Key]](list)
        for key, some in positions.items():
            together[Ranges.covering(some)].append(key)
        new = {rows: _to_write(source, keys) for rows, keys in together.items()}
        # The absence of a mask or metadata is listed only if it is known for every row.
        unknown = set(positions) - {key for _, keys in new.values() for key in keys}
        placements = [each.without(unknown) for each in found.placements]
        pieces = {rows: spliced(columns, rows) for rows, (columns, keys) in new.items() if keys}
        sizes = {rows: total_bytes(piece) for rows, piece in pieces.items()}
        with Meter(progress, sum(sizes.values())) as meter:
            for rows, piece in pieces.items():
                files = list(self._write_in_pieces(piece, sizes[rows], meter))
                moves = Moves(rows.offsets[:-1], rows.starts, rows.counts)
                placements.append(Placement(new[rows][1], files, moves))
        return rowmap_of(schema, source.length, placements)

    def _write_in_pieces(self, source: Source, size: int, meter: Meter) -> Iterator[ListedFile]:
        files = max(1, min(ceil_divide(size, _FILE_BYTES), _MOST_NEW_FILES, source.length))
        for start, stop in pairwise(source.length * n // files for n in range(files + 1)):
            yield self.write(Selection(source, range(start, stop)) if files > 1 else source, meter)

    def write(self, source: Source, meter: Meter) -> ListedFile:
        shard = self._job.write_shard(next(self._numbers), source.schema, [source], meter)
        path = shard_path(self._job.subfolder.base_name, shard.number)
        return ListedFile(path, shard.rows, shard.digest)


def _to_write(source: Source, keys: list[Key]) -> tuple[Source, dict[Key, Key]]:
    """These columns as a set of their own, and for each the key that it has there.

    The attrs stay out, so that changing one never makes `prune` rewrite a file.
    """
    fields, own_keys = [], dict[Key, Key]()
    for field in source.schema.fields:
        if field.values_key in keys:
            fields.append(field if field.mask_key in keys else replace(field, mask=None))
            own_keys |= {key: key for key in (field.values_key, field.mask_key) if key in keys}
        elif field.mask and field.mask_key in keys:
            fields.append(FieldSchema(field.name, field.role, *field.mask))
            own_keys[field.mask_key] = field.values_key
    schema = Schema(tuple(fields), source.schema.has_metadata and METADATA in keys)
    if METADATA in keys and schema.columns:
        own_keys[METADATA] = METADATA
    if all(key == own for key, own in own_keys.items()):
        return with_schema(source, schema), own_keys
    origins = {own: (source, key) for key, own in own_keys.items()}
    return SideBySide(schema, source.length, origins), own_keys
