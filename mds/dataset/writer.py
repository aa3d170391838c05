"""Writing a set piece by piece."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, Self

from mds.core.errors import SchemaError, warn
from mds.core.joined import Joined
from mds.core.progress import Meter
from mds.core.resolve import UnitedAttrs, resolve
from mds.core.schema import Schema
from mds.core.source import Source, read, total_bytes
from mds.dataset.sets import DataSet, source_of
from mds.storage.binary.appender import Appender
from mds.storage.binary.encoder import Encoder
from mds.storage.binary.merging import add_merged
from mds.storage.codecs import Compression, to_codec
from mds.storage.limits import check_writable
from mds.storage.places import LocalPlace, naming_os_errors
from mds.storage.targets import PathLike, to_place

# Small batches wait until they fill this much, so that they share blocks.
_BUFFER_BYTES = 32 << 20
# What Python spends on each waiting batch, and on each of its columns.
_OBJECT_BYTES = 600
_CLASS_BYTES = 16


class Writer:
    """Writes a local `.mds` file from batches, in bounded memory, by the rules of `merge`.

    Leaving the `with` block commits. An exception discards the rows since the last commit.

    Args:
        mode: `"w"` replaces the file at the first commit; `"a"` appends, and creates a missing one.
        compression, sync: As in `save`.
    """

    def __init__(
        self,
        path: PathLike,
        mode: Literal["w", "a"] = "w",
        *,
        compression: Compression = None,
        sync: bool = True,
    ) -> None:
        if mode not in ("w", "a"):
            raise SchemaError(f"mode must be 'w' or 'a', found {mode!r}")
        self._codec, place = to_codec(compression), to_place(path)
        if (
            not isinstance(place, LocalPlace)
            or place.is_stream()
            or place.name.lower().endswith(".zarr")
        ):
            raise SchemaError(
                f"{place.name}: a Writer needs a local .mds file; write one, then convert it "
                "with mds.open(path).save(target)"
            )
        self._path = place.name
        with naming_os_errors(self._path):
            self._file = Appender(self._path, replace=mode == "w", sync=sync)
        self._state: Literal["open", "closed", "failed"] = "open"
        self._schema = self._file.schema
        self._rows = self._file.trailer.rows if self._file.trailer else 0
        self._attrs = UnitedAttrs([self._schema.encoded_attrs] if self._rows else [])
        self._encoder = Encoder(self._file, self._codec, self._file.trailer)
        self._waiting: list[Source] = []
        self._waiting_bytes = 0
        self._last_batch: Schema | None = None
        self._has_changes = self._file.trailer is None

    def append(self, batch: DataSet) -> None:
        """Add a set's rows. If this raises, none of them was added, and the writer goes on."""
        self._require_open()
        source = source_of(batch)
        if not source.length:
            if not self._rows and self._schema == Schema():
                self._schema, self._has_changes = source.schema, True
            return
        is_new = source.schema != self._last_batch
        if is_new or self._last_batch is None:
            schema, own = self._resolved(source.schema), source.schema
        else:
            schema, own = self._schema, self._last_batch  # One object, however many wait.
        size = total_bytes(source) + _OBJECT_BYTES * (1 + len(own.columns))
        if is_new:  # It keeps its own schema alive.
            classes = sum(len(field.classes or ()) for field in own.fields)
            size += _CLASS_BYTES * classes + len(own.encoded_attrs) + _OBJECT_BYTES * len(own)
        if self._waiting_bytes + size > _BUFFER_BYTES:
            self._write_waiting()
        if size > _BUFFER_BYTES // 8:
            self._write_waiting()
            self._write([source], schema)
        else:
            # A copy, since the caller may fill the same arrays again.
            self._waiting.append(read(Joined([source], own), range(source.length)))
            self._waiting_bytes += size
        self._schema, self._last_batch = schema, own
        self._rows += source.length
        self._has_changes = True
        if is_new:
            self._attrs.add(own.encoded_attrs)

    def _resolved(self, batch: Schema) -> Schema:
        inputs = {self._schema: self._path} if self._rows else {}
        inputs.setdefault(batch, "the batch")
        schema = resolve(inputs)
        check_writable(schema)
        return schema

    def _write(self, sources: list[Source], schema: Schema) -> None:
        try:
            with naming_os_errors(self._path), self._encoder.all_or_nothing():
                add_merged(self._encoder, sources, schema, Meter())
        except BaseException:
            self._file.rewind(self._encoder.position)
            raise

    def _write_waiting(self) -> None:
        if self._waiting:
            self._write(self._waiting, self._schema)
            self._waiting, self._waiting_bytes = [], 0

    def commit(self) -> None:
        """Make every row so far durable, and visible to readers that open the file from now on."""
        self._require_open()
        if not self._has_changes:
            return
        attrs = self._attrs.encoded() if self._rows else self._schema.encoded_attrs
        try:
            self._write_waiting()
            with naming_os_errors(self._path):
                self._file.commit(self._encoder.finish(replace(self._schema, encoded_attrs=attrs)))
        except BaseException:
            # After a failed sync, nobody knows what the disk holds: do not build on it.
            self._release("failed")
            raise
        self._encoder = Encoder(self._file, self._codec, self._file.trailer)
        self._has_changes = False

    def close(self) -> None:
        """Commit, and release the file."""
        if self._state == "open":
            self.commit()
            self._release("closed")

    def _require_open(self) -> None:
        if self._state != "open":
            reason = "is closed" if self._state == "closed" else "stopped when a commit failed"
            raise ValueError(f"the Writer of {self._path} {reason}; open a new one with mode='a'")

    def _release(self, state: Literal["closed", "failed"]) -> None:
        if self._state == "open":
            self._state, self._waiting = state, []
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._release("closed")

    def __del__(self) -> None:
        if getattr(self, "_state", None) == "open":
            if self._has_changes and self._rows:
                warn(f"the Writer of {self._path} was never closed, so uncommitted rows are lost")
            self._release("closed")
