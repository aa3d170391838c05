"""Adding commits to a local file, so that a crash at any point leaves a valid set.

Any method may be interrupted, and is then safe to call again.
"""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import takewhile

from mds.base.errors import LimitError, LockedError, SourceChangedError, concerning, warn
from mds.core.display import format_bytes
from mds.core.schema import Schema
from mds.storage.binary.encoder import Encoder, begin_file
from mds.storage.binary.files import BinaryFile
from mds.storage.binary.manifest import ManifestReader
from mds.storage.binary.records import HEADER_SIZE, SLOT_OFFSETS, Header, Slot, Trailer
from mds.storage.io import atomic, syscalls
from mds.storage.io.local import LocalLocation
from mds.storage.io.readers import ByteFile
from mds.storage.io.sinks import DescriptorSink, Sink
from mds.storage.io.syscalls import Descriptor, Locking
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.errors import needs_upgrade
from mds.storage.layout.limits import Limits
from mds.storage.layout.schema_json import ITEMLESS_PARTS, VERSIONS, requirements
from mds.storage.read.context import ReadContext

# If copies of the schema take over a quarter of a file, warn once they pass the first size, and
# raise once they pass the second.
_QUIET_SCHEMA_BYTES, _MAX_SCHEMA_BYTES = 32 * 10**6, 10**9


class Appender:
    """Holds a file's lock from `open` to `close`, and publishes the commits written to it."""

    _descriptor: Descriptor

    def __init__(self, path: str, *, replace: bool, sync: bool) -> None:
        atomic.require_no_folder(path)
        atomic.require_writable(path)
        self._path, self._sync = path, sync
        self._new = atomic.NewFile(path, sync) if replace else None
        self._original_file = _file_identity(path)
        """The file that was at the path when this appender was made."""
        self.published: Trailer | None = None
        """The newest commit that readers see."""
        self._pinned_end: int | None = None
        """Once the slots are pinned: the largest end that either slot may hold."""
        self._schema_copies = 0, 0
        """The offset up to which copies of the schema have been counted, and their total size."""

    def open(self) -> Schema:
        """Lock the file, and return the schema of what it holds."""
        if self._new:
            self._descriptor = self._new.open()
            DescriptorSink(self._descriptor).write(Header.new().encode())
            return Schema()
        if not os.path.exists(self._path):
            self._create()
        self._descriptor = syscalls.open_to_update(self._path)
        locking = syscalls.try_lock(self._descriptor)
        if locking == Locking.UNSUPPORTED:
            warn(
                f"{self._path} is on a file system without locks, so a second Writer would not be "
                "refused, and would damage it",
                "make sure that only one appends at a time",
            )
        if locking == Locking.HELD_ELSEWHERE:
            raise LockedError(
                f"{self._path} is being appended to by another Writer",
                "wait for it to close, or write a separate shard and merge them",
            )
        reader = self._manifest_reader()
        with concerning(self._path):
            header, self.published = reader.newest()
            schema = reader.schema(self.published)
            if header.version > VERSIONS[1]:  # Version 1.2 adds nothing to a file of rows.
                # Our schema would replace the file's, and drop the keys that we do not know.
                raise needs_upgrade("format version {}.{}".format(*header.version))
        return schema

    def _create(self) -> None:
        """Create an empty set, so that there is a file to lock against other appenders."""
        with (
            suppress(FileExistsError),
            atomic.new_file(self._path, self._sync, replace=False) as descriptor,
        ):
            begin_file(DescriptorSink(descriptor), Encoding(), Schema()).finish(Schema())

    def has_itemless_parts(self) -> bool:
        if self.published is None:
            return False
        return ITEMLESS_PARTS in requirements(self._manifest_reader().schema_bytes(self.published))

    def check_schema_copies(self) -> None:
        """Each commit that adds classes stores all of them again. Stop that quadratic growth."""
        if self.published is None or self.published.end < _QUIET_SCHEMA_BYTES:
            return
        counted, before = self._schema_copies
        chain = self._manifest_reader().chain(self.published)
        new = takewhile(lambda trailer: trailer.end > counted, chain)
        size = before + sum(each.schema_size for each in new if each.has_own_schema)
        self._schema_copies = self.published.end, size
        if 4 * size < self.published.end:
            return
        problem = (
            f"{self._path}: each commit that adds classes stores all of them again, and these "
            f"copies take {format_bytes(size)}"
        )
        remedy = (
            "give the first batch all classes, commit less often, or compact the file between "
            "writers with mds.open(path).save(path)"
        )
        if size > _MAX_SCHEMA_BYTES:
            raise LimitError(f"{problem}, which is past the limit", remedy)
        if before < _QUIET_SCHEMA_BYTES <= size:
            warn(problem, remedy)

    def committed(self) -> BinaryFile:
        """The rows that readers see, as a source. There must be at least one commit."""
        file = _LockedFile(self._descriptor, self._path)
        return BinaryFile(file, LocalLocation(self._path), ReadContext(), self.published)

    def _manifest_reader(self) -> ManifestReader:
        return ManifestReader(_LockedFile(self._descriptor, self._path), Limits(), look_behind=0)

    def encoder_after(self, previous: Trailer | None, encoding: Encoding) -> Encoder:
        """An encoder for the next commit. Give it a sink from `sink_at` before each use."""
        has_copy = previous is not None and self._manifest_reader().has_second_schema_copy(previous)
        return Encoder(
            DescriptorSink(self._descriptor), encoding, previous, may_share_schema=has_copy
        )

    def sink_at(self, position: int) -> Sink:
        """Truncate the file at `position`, and return a sink that writes from there."""
        if self.published is not None and self._pinned_end is None:
            self._write_slots(self.published)  # The file may grow only once its end is pinned.
            self._pinned_end = self.published.end
        self._truncate(position)
        return DescriptorSink(self._descriptor, position)

    def _truncate(self, position: int) -> None:
        if os.fstat(self._descriptor.fileno()).st_size > position:
            syscalls.truncate(self._descriptor, position)

    def publish(self, trailer: Trailer) -> None:
        """Make a commit visible to readers. It must have been written in full."""
        if trailer == self.published:
            return
        if self._new and self.published is None:
            if _file_identity(self._path) not in (self._original_file, None):
                # Raise, unless an interrupted call has put our own file there.
                self._check_unchanged()
            self._new.publish()
        else:
            self._sync_file()
            self._check_unchanged()
            self._pinned_end = trailer.end
            self._write_slots(trailer)
        self.published = trailer

    def _write_slots(self, trailer: Trailer) -> None:
        slot = Slot(trailer.end, trailer.rows)
        header = Header.decode(_LockedFile(self._descriptor, self._path).read(0, HEADER_SIZE))
        if header.slots == (slot, slot):
            return
        # Write one slot at a time, a damaged one first, so that a torn write leaves a valid slot.
        for number in sorted(range(2), key=lambda each: header.slots[each] is not None):
            syscalls.write_at(
                self._descriptor, [slot.encode(header.preamble)], SLOT_OFFSETS[number]
            )
            self._sync_file()

    def _sync_file(self) -> None:
        if self._sync:
            syscalls.sync(self._descriptor)

    def _check_unchanged(self) -> None:
        if not syscalls.is_file_at(self._descriptor, self._path):
            raise SourceChangedError(
                f"{self._path} was replaced or removed while a Writer had it open, so the rows "
                "since the last commit are not in it",
                "open a new Writer and append them again",
            )

    def close(self) -> None:
        """Drop whatever is not committed, and release the file."""
        if self._pinned_end is not None and not self._descriptor.closed:
            with suppress(OSError):  # Readers ignore the tail, and the next appender drops it.
                self._truncate(self._pinned_end)
        if self._new:
            self._new.close()
        elif hasattr(self, "_descriptor"):
            syscalls.release(self._descriptor)


def _file_identity(path: str) -> tuple[int, int] | None:
    """Identifies the file at `path`. The time tells apart two files that reuse an inode."""
    with suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns
    return None


class _LockedFile(ByteFile):
    """Reads the locked file itself, even if its path names another file by now."""

    def __init__(self, descriptor: Descriptor, name: str) -> None:
        self._descriptor, self.name = descriptor, name

    def size(self) -> int:
        return os.fstat(self._descriptor.fileno()).st_size

    def read_some(self, offset: int, out: memoryview) -> int:
        return syscalls.read_at(self._descriptor, out, offset)
