"""A file that grows by batches: what has been written to it, and what still waits in memory."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from mds.core.merge.attrs import UnitedAttrs
from mds.core.merge.schema import resolve
from mds.core.progress import Meter
from mds.core.schema import Schema
from mds.core.sources.base import Source
from mds.core.sources.copying import materialize
from mds.core.sources.memory import Memory, check_unaltered
from mds.core.sources.streaming import total_bytes
from mds.storage.binary.appender import Appender
from mds.storage.binary.encoder import Encoder, Mark
from mds.storage.binary.merging import add_merged
from mds.storage.binary.records import Trailer
from mds.storage.layout import codecs
from mds.storage.layout.codecs import Codec
from mds.storage.layout.limits import check_writable

# Small batches wait until they fill this much, so that they share blocks.
_BUFFER_BYTES = 32 << 20
# What Python spends on each waiting batch, and on each of its columns.
_OBJECT_BYTES = 600
_CLASS_BYTES = 16


class _Waiting(NamedTuple):
    """The first `length` of `batches`. Any others are from an append that did not finish."""

    batches: list[Source]
    length: int = 0
    size: int = 0

    def followed_by(self, batch: Source, size: int) -> _Waiting:
        self.batches[self.length :] = [batch]
        return _Waiting(self.batches, self.length + 1, self.size + size)


class _State(NamedTuple):
    schema: Schema
    rows: int
    attrs: UnitedAttrs
    finished: Trailer | None
    """The newest commit that is written in full. It may not be published yet."""
    encoder: Encoder
    written: Mark
    waiting: _Waiting
    has_changes: bool
    last_batch: Schema | None = None


class GrowingFile:
    """Each step builds a new state, and adopts it in one assignment.

    So wherever an interrupt or a signal handler breaks in, the state describes whole batches, and
    the next step writes over whatever the broken one left past it.
    """

    def __init__(self, path: str, codec: Codec, *, replace: bool, sync: bool) -> None:
        self._path, self._codec = path, codec
        codecs.prepare(codec)
        self._file = Appender(path, replace=replace, sync=sync)

    def open(self) -> None:
        schema, trailer = self._file.open(), self._file.published
        rows = trailer.rows if trailer else 0
        attrs = UnitedAttrs([schema.encoded_attrs] if rows else [])
        encoder = self._file.encoder_after(trailer, self._codec)
        self._state = _State(
            schema, rows, attrs, trailer, encoder, encoder.mark(), _Waiting([]), trailer is None
        )

    def close(self) -> None:
        self._file.close()

    @property
    def rows(self) -> int:
        return self._state.rows

    @property
    def committed_rows(self) -> int:
        return self._file.published.rows if self._file.published else 0

    def append(self, source: Source) -> None:
        state = self._state
        if source.table is not None:  # Of a view, only the rows that are copied are checked.
            check_unaltered(source)
        if not source.length:
            if not state.rows and state.schema == Schema():
                self._state = state._replace(schema=source.schema, has_changes=True)
            return
        size = total_bytes(source) + _OBJECT_BYTES * (1 + len(source.schema.columns))
        if source.schema == state.last_batch:
            # The waiting batches share one schema object.
            schema, own, attrs = state.schema, state.last_batch, state.attrs
        else:
            schema, own = self._resolved(source.schema), source.schema
            attrs = state.attrs.united_with(own.encoded_attrs)
            size += _schema_bytes(own)
        is_large = size > _BUFFER_BYTES // 8
        if is_large or state.waiting.size + size > _BUFFER_BYTES:
            self._write_waiting()
        state = self._state
        if is_large:
            state = state._replace(written=self._write([source], schema))
        else:
            # A copy, since the caller may fill the same arrays again.
            batch = Memory(own, source.length, materialize(source).table)
            if source.table is None:
                check_unaltered(batch)
            state = state._replace(waiting=state.waiting.followed_by(batch, size))
        self._state = state._replace(
            schema=schema,
            rows=state.rows + source.length,
            attrs=attrs,
            has_changes=True,
            last_batch=own,
        )

    def _resolved(self, batch: Schema) -> Schema:
        inputs = {self._state.schema: self._path} if self._state.rows else {}
        inputs.setdefault(batch, "the batch")
        schema = resolve(inputs)
        check_writable(schema)
        return schema

    def commit(self) -> None:
        if self._state.has_changes:
            self._write_waiting()
            state = self._state
            attrs = state.attrs.encoded() if state.rows else state.schema.encoded_attrs
            trailer = self._resumed_encoder().finish(replace(state.schema, encoded_attrs=attrs))
            encoder = self._file.encoder_after(trailer, self._codec)
            self._state = state._replace(
                finished=trailer, encoder=encoder, written=encoder.mark(), has_changes=False
            )
        self._publish()

    def _publish(self) -> None:
        if self._state.finished is not None:
            self._file.publish(self._state.finished)

    def _resumed_encoder(self) -> Encoder:
        self._publish()  # In case the last commit was interrupted.
        encoder, written = self._state.encoder, self._state.written
        encoder.resume(written, self._file.sink_at(written.position))
        return encoder

    def _write(self, sources: list[Source], schema: Schema) -> Mark:
        encoder = self._resumed_encoder()
        add_merged(encoder, sources, schema, Meter())
        return encoder.mark()

    def _write_waiting(self) -> None:
        state = self._state
        if batches := state.waiting.batches[: state.waiting.length]:
            written = self._write(batches, state.schema)
            self._state = state._replace(written=written, waiting=_Waiting([]))


def _schema_bytes(schema: Schema) -> int:
    """About the memory that a schema takes."""
    classes = sum(len(field.classes or ()) for field in schema.fields)
    return _CLASS_BYTES * classes + len(schema.encoded_attrs) + _OBJECT_BYTES * len(schema)
