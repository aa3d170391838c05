"""Adding commits to a local file so that a crash at any point leaves a whole set."""

from __future__ import annotations

import os
from contextlib import closing, suppress

from mds.core.errors import LockedError, SourceChangedError, concerning
from mds.core.schema import Schema
from mds.storage import system
from mds.storage.atomic import NewFile
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.manifest import ManifestReader
from mds.storage.binary.records import SLOT_OFFSETS, Header, Slot, Trailer
from mds.storage.codecs import Codec
from mds.storage.documents import VERSION, needs_upgrade
from mds.storage.files import ByteFile
from mds.storage.limits import Limits
from mds.storage.sinks import DescriptorSink
from mds.storage.system import Buffer


class Appender:
    """Holds a file's lock, and is the sink for the commit that follows `trailer`."""

    def __init__(self, path: str, *, replace: bool, sync: bool) -> None:
        self._path, self._sync, self._process = path, sync, os.getpid()
        self._header = Header.new()
        self.trailer: Trailer | None = None
        self.schema = Schema()
        self._replaces = _identity(path)
        self._new = NewFile(path, sync) if replace else None
        self._descriptor = self._new.descriptor if self._new else self._open_or_create()
        self._sink = DescriptorSink(self._descriptor)
        self._owns_tail = False
        try:
            if not system.try_lock(self._descriptor):
                raise LockedError(
                    f"{path} is being appended to by another Writer; wait for it to close, "
                    "or write a separate shard and merge them"
                )
            if self._new:
                self._sink.write(self._header.encode())
            else:
                self._read_newest()
        except BaseException:
            self.close()
            raise

    def _open_or_create(self) -> int:
        with suppress(FileNotFoundError):
            return system.open_to_update(self._path)
        # Start from an empty set, so that there is a file for rival appenders to find locked.
        with closing(NewFile(self._path, self._sync)) as new, suppress(FileExistsError):
            sink = DescriptorSink(new.descriptor)
            sink.write(self._header.encode())
            Encoder(sink, Codec.RAW).finish(Schema())
            new.publish(replace=False)
        return system.open_to_update(self._path)

    def _read_newest(self) -> None:
        reader = ManifestReader(_Descriptor(self._descriptor, self._path), Limits())
        with concerning(self._path):
            self._header, self.trailer = reader.newest()
            self.schema = reader.schema(self.trailer)
            if self._header.version > VERSION:
                # Our schema would replace the file's, and lose what we do not know of it.
                raise needs_upgrade("format version {}.{}".format(*self._header.version))
        self._sink.position = self.trailer.end

    def _claim_tail(self) -> None:
        """Pin the committed end in both slots; only then may the file grow past it."""
        if self.trailer is not None and not self._owns_tail:
            self._write_slots(Slot(self.trailer.end, self.trailer.rows))
            self._owns_tail = True
            if os.fstat(self._descriptor).st_size > self.trailer.end:
                system.truncate(self._descriptor, self.trailer.end)

    def _write_slots(self, slot: Slot) -> None:
        slots = list(self._header.slots)
        # One at a time and a damaged one first, so that a torn write always leaves a valid slot.
        for number in sorted(range(len(slots)), key=lambda each: slots[each] is not None):
            if slots[number] != slot:
                encoded = slot.encode(self._header.preamble)
                system.write_at(self._descriptor, encoded, SLOT_OFFSETS[number])
                self._make_durable()
        self._header = self._header._replace(slots=(slot, slot))

    def _make_durable(self) -> None:
        if self._sync:
            system.sync(self._descriptor)

    def write(self, data: Buffer) -> None:
        self._claim_tail()
        self._sink.write(data)

    def reserve(self, size: int) -> None:
        self._claim_tail()
        self._sink.reserve(size)

    def rewind(self, position: int) -> None:
        """Drop what was written past `position`."""
        self._sink.position = position
        if self._owns_tail or self.trailer is None:
            with suppress(OSError):  # Readers ignore the tail, and the next appender drops it.
                system.truncate(self._descriptor, position)

    def commit(self, trailer: Trailer) -> None:
        """Publish the commit that has just been written."""
        if self._new and self.trailer is None:
            system.truncate(self._descriptor, trailer.end)
            if _identity(self._path) not in (self._replaces, None):
                raise self._replaced()
            self._new.publish()
        else:
            self._make_durable()
            self.check_unchanged()
            # Once a slot may name the new end, closing must not cut the file back.
            self._owns_tail = False
            self._write_slots(Slot(trailer.end, trailer.rows))
            self._owns_tail = True
        self.trailer = trailer

    def check_unchanged(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(self._descriptor), os.stat(self._path)):
                return
        raise self._replaced()

    def _replaced(self) -> SourceChangedError:
        return SourceChangedError(
            f"{self._path} was replaced or removed while a Writer had it open, so the rows since "
            "the last commit are not in it; open a new Writer and append them again"
        )

    def close(self) -> None:
        """Drop whatever is not committed, and release the file."""
        if os.getpid() != self._process:
            return  # A forked child must leave its parent's work alone.
        try:
            if self.trailer is not None:
                self.rewind(self.trailer.end)
        finally:
            system.unlock(self._descriptor)
            self._new.close() if self._new else os.close(self._descriptor)


def _identity(path: str) -> tuple[int, int] | None:
    """Inodes recur, but not with the same time."""
    with suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns
    return None


class _Descriptor(ByteFile):
    """The very file that is locked, whatever its path names by now."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name = descriptor, name

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read_some(self, offset: int, out: memoryview) -> int:
        return system.read_at(self._descriptor, out, offset)
