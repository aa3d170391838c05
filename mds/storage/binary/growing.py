"""The file behind a `Writer`: merging batches, buffering small ones, and committing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mds.base.errors import SchemaError
from mds.base.progress import Meter
from mds.core import messagepack
from mds.core.dtypes import is_unicode
from mds.core.merge.attrs import DropAttrs, UnitedAttrs, changed_attrs
from mds.core.merge.itemless import resolve_leniently
from mds.core.merge.rows import becomes_text
from mds.core.merge.schema import fits
from mds.core.ragged import unnest
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.copying import materialize
from mds.sources.memory import Memory, check_unaltered
from mds.sources.merging import item_count
from mds.sources.streaming import stream, total_bytes
from mds.storage.binary.appender import Appender
from mds.storage.binary.encoder import Encoder, Savepoint
from mds.storage.binary.merging import add_merged
from mds.storage.binary.records import Trailer
from mds.storage.layout import codecs
from mds.storage.layout.codecs import Encoding
from mds.storage.layout.limits import check_writable

# Small batches are buffered up to this size, so that they share blocks.
_BUFFER_BYTES = 32 << 20
# Python's overhead for each buffered batch, and for each of its columns.
_OBJECT_BYTES = 600
_CLASS_BYTES = 16


class _Pending(NamedTuple):
    """The buffered batches: the first `length` of `batches`.

    States share the list, so that an append need not copy it. Entries past `length` are left from
    an interrupted append.
    """

    batches: list[Source]
    length: int = 0
    size: int = 0

    def followed_by(self, batch: Source, size: int) -> _Pending:
        self.batches[self.length :] = [batch]
        return _Pending(self.batches, self.length + 1, self.size + size)


class _FileState(NamedTuple):
    """All that a `GrowingFile` knows of the batches that it has accepted."""

    schema: Schema
    rows: int
    attrs: UnitedAttrs
    finished: Trailer | None
    """The newest commit that is written in full. It may not be published yet."""
    encoder: Encoder
    written: Savepoint
    """How much of the next commit is on disk."""
    pending: _Pending
    has_changes: bool
    last_schema: Schema | None = None
    """The latest batch's schema, if a batch with an equal one can skip the merge rules."""
    with_items: frozenset[str] = frozenset()
    """The ragged fields to which this writer has added an item."""
    not_unicode: frozenset[str] = frozenset()
    """The fixed-width text fields to which this writer has added invalid Unicode."""
    has_itemless_parts: bool = False
    """Whether a ragged field has changed its type since a part with no items was written."""
    set_attrs: Mapping[str, Any] = {}
    """Attrs that the caller set, which override those of the batches. None removes a key."""

    def united_attrs(self) -> dict[str, Any]:
        return self.attrs.kept if self.rows else self.schema.attrs | self.attrs.kept


class GrowingFile:
    """A file that grows by batches, and stays consistent wherever it is interrupted.

    Each method builds a new state, and adopts it in one assignment. So the state always describes
    whole batches, even in a signal handler. The next write overwrites whatever an interrupted one
    left on disk.
    """

    def __init__(
        self,
        path: str,
        encoding: Encoding,
        *,
        replace: bool,
        sync: bool,
        drop_attrs: DropAttrs = False,
    ) -> None:
        self._path, self._encoding, self._drop_attrs = path, encoding, drop_attrs
        codecs.prepare(encoding.codec)
        self._appender = Appender(path, replace=replace, sync=sync)

    def open(self) -> None:
        schema, trailer = self._appender.open(), self._appender.published
        rows = trailer.rows if trailer else 0
        # A file with no rows and no fields got its attrs from `set_attrs`, so keep those too.
        stored = {schema.encoded_attrs: self._path} if rows or not schema.fields else {}
        attrs = UnitedAttrs(self._drop_attrs).united_with(stored)
        encoder = self._appender.encoder_after(trailer, self._encoding)
        self._state = _FileState(
            schema,
            rows,
            attrs,
            finished=trailer,
            encoder=encoder,
            written=encoder.savepoint(),
            pending=_Pending([]),
            has_changes=trailer is None,
            has_itemless_parts=self._appender.has_itemless_parts(),
        )

    def close(self) -> None:
        self._appender.close()

    @property
    def rows(self) -> int:
        return self._state.rows

    @property
    def committed_rows(self) -> int:
        return self._appender.published.rows if self._appender.published else 0

    def append(self, source: Source) -> None:
        state = self._state
        if source.table is not None:  # A view is checked below, once its rows are copied.
            check_unaltered(source)
        if not source.length:
            if not (state.rows or state.schema.columns):
                self._state = state._replace(schema=source.schema, has_changes=True)
            return
        size = total_bytes(source) + _OBJECT_BYTES * (1 + len(source.schema.columns))
        if source.schema == state.last_schema:
            # Let the buffered batches share one schema object, to save memory.
            schema, batch_schema, attrs = state.schema, state.last_schema, state.attrs
        else:
            schema, batch_schema = self._resolved(source), source.schema
            attrs = state.attrs.united_with(
                {batch_schema.encoded_attrs: "the batch"}, state.set_attrs
            )
            size += _schema_bytes(batch_schema)
        not_unicode = _fields_not_unicode(source)
        for name in not_unicode:
            if becomes_text(batch_schema[name], schema[name]):
                raise _surrogate_error(name)
        is_large = size > _BUFFER_BYTES // 8
        if is_large or state.pending.size + size > _BUFFER_BYTES:
            self._write_pending()
        state = self._state
        if state.written.rows and _is_retyped(state.schema, schema):
            state = state._replace(has_itemless_parts=True)
        if is_large:
            state = state._replace(written=self._write([source], schema))
        else:
            # A copy, since the caller may fill the same arrays again.
            batch = Memory(batch_schema, source.length, materialize(source).table)
            if source.table is None:
                check_unaltered(batch)
            state = state._replace(pending=state.pending.followed_by(batch, size))
        # If a batch fits only because a field has no items, the next of its schema may not.
        has_final_types = all(
            field.column == schema[field.name].column for field in batch_schema.ragged_fields
        )
        itemless = {field.name for field in batch_schema.ragged_fields} - state.with_items
        self._state = state._replace(
            schema=schema,
            rows=state.rows + source.length,
            attrs=attrs,
            has_changes=True,
            last_schema=batch_schema if has_final_types else None,
            not_unicode=state.not_unicode | not_unicode,
            with_items=state.with_items.union(
                name for name in itemless if item_count(source, name)
            ),
        )

    def _resolved(self, batch: Source) -> Schema:
        """The schema of the file with this batch. Raises if they do not merge."""
        state = self._state

        def has_items(schema: Schema, name: str) -> bool:
            if schema != state.schema:
                return bool(item_count(batch, name))
            return name in state.with_items or bool(
                self.committed_rows and item_count(self._appender.committed(), name)
            )

        inputs = {state.schema: self._path} if state.rows else {}
        inputs.setdefault(batch.schema, "the batch")
        schema = resolve_leniently(inputs, has_items)
        check_writable(schema)
        if _class_count(schema) > _class_count(state.schema):
            self._appender.check_schema_copies()
        for field in state.schema.fields if state.rows else ():
            if becomes_text(field, schema[field.name]) and field.name in self._stored_not_unicode():
                raise _surrogate_error(field.name)
        return schema

    def _stored_not_unicode(self) -> set[str]:
        committed = (
            _fields_not_unicode(self._appender.committed()) if self.committed_rows else set()
        )
        return committed | self._state.not_unicode

    def set_attrs(self, changes: Mapping[str, Any] | None) -> None:
        state = self._state
        if changes is None:
            changes = dict.fromkeys([*state.united_attrs(), *state.set_attrs])
        copy = messagepack.decode(messagepack.encode_attrs(changes))
        self._state = state._replace(set_attrs={**state.set_attrs, **copy}, has_changes=True)

    def commit(self) -> None:
        if self._state.has_changes:
            self._write_pending()
            state = self._state
            attrs = changed_attrs(state.united_attrs(), state.set_attrs)
            trailer = self._rolled_back_encoder().finish(
                replace(state.schema, encoded_attrs=attrs),
                has_itemless_parts=state.has_itemless_parts,
            )
            encoder = self._appender.encoder_after(trailer, self._encoding)
            self._state = state._replace(
                finished=trailer, encoder=encoder, written=encoder.savepoint(), has_changes=False
            )
        self._publish()

    def _publish(self) -> None:
        if self._state.finished is not None:
            self._appender.publish(self._state.finished)

    def _rolled_back_encoder(self) -> Encoder:
        """The encoder, without anything that an interrupted write added."""
        self._publish()  # In case the last commit was interrupted.
        encoder, written = self._state.encoder, self._state.written
        encoder.roll_back(written, self._appender.sink_at(written.position))
        return encoder

    def _write(self, sources: list[Source], schema: Schema) -> Savepoint:
        encoder = self._rolled_back_encoder()
        add_merged(encoder, sources, schema, Meter())
        return encoder.savepoint()

    def _write_pending(self) -> None:
        state = self._state
        if batches := state.pending.batches[: state.pending.length]:
            written = self._write(batches, state.schema)
            self._state = state._replace(written=written, pending=_Pending([]))


def _fields_not_unicode(source: Source) -> set[str]:
    """The fixed-width text fields that hold invalid Unicode, and so cannot become `text`."""
    fixed = (field for field in source.schema.fields if field.dtype.kind == "U")
    return {
        field.name
        for field in fixed
        if not all(is_unicode(unnest(rows)[1]) for rows in stream(source, field.values_key))
    }


def _surrogate_error(name: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} holds a lone surrogate, which only fixed-width text can store",
        "remove it, or keep all of the field fixed-width",
    )


def _is_retyped(old: Schema, new: Schema) -> bool:
    """Whether a ragged field has changed to a type that its earlier, itemless parts do not fit."""
    return old is not new and not all(fits(field, new[field.name]) for field in old.ragged_fields)


def _schema_bytes(schema: Schema) -> int:
    """An estimate of the memory that a schema takes."""
    classes = _CLASS_BYTES * _class_count(schema)
    return classes + len(schema.encoded_attrs) + _OBJECT_BYTES * len(schema)


def _class_count(schema: Schema) -> int:
    return sum(len(field.classes or ()) for field in schema.fields)
