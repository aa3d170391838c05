"""A file that grows by batches: what has been written to it, and what still waits in memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from mds.base.errors import SchemaError
from mds.base.progress import Meter
from mds.core import messagepack
from mds.core.dtypes import is_unicode
from mds.core.merge.attrs import DropAttrs, UnitedAttrs, changed_attrs
from mds.core.merge.convert import becomes_text
from mds.core.merge.itemless import resolve_leniently
from mds.core.merge.schema import fits
from mds.core.ragged import unnest
from mds.core.schema import Schema
from mds.sources.base import Source
from mds.sources.copying import materialize
from mds.sources.memory import Memory, check_unaltered
from mds.sources.merging import item_count
from mds.sources.streaming import stream, total_bytes
from mds.storage.binary.appender import Appender
from mds.storage.binary.encoder import Encoder, Mark
from mds.storage.binary.merging import add_merged
from mds.storage.binary.records import Trailer
from mds.storage.layout import codecs
from mds.storage.layout.codecs import Encoding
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
    """How far the next commit is written."""
    waiting: _Waiting
    has_changes: bool
    last_batch: Schema | None = None
    """The latest batch's schema, if another batch with the same needs no merging."""
    filled: frozenset[str] = frozenset()
    """The ragged fields to which this writer has added an item."""
    never_text: frozenset[str] = frozenset()
    """The fixed-width fields to which it has added what is not Unicode."""
    has_itemless_parts: bool = False
    """Whether a ragged field has changed its type since a part with no items was written."""
    set_attrs: Mapping[str, Any] = {}
    """Attrs that the caller set, which override those of the batches. None removes a key."""

    def united_attrs(self) -> dict[str, Any]:
        return self.attrs.kept if self.rows else self.schema.attrs | self.attrs.kept


class GrowingFile:
    """Each step builds a new state, and adopts it in one assignment.

    So wherever an interrupt or a signal handler breaks in, the state describes whole batches, and
    the next step writes over whatever the broken one left past it.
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
        self._file = Appender(path, replace=replace, sync=sync)

    def open(self) -> None:
        schema, trailer = self._file.open(), self._file.published
        rows = trailer.rows if trailer else 0
        # With no rows and no fields, the attrs can only have been set, so a first batch keeps them.
        stored = {schema.encoded_attrs: self._path} if rows or not schema.fields else {}
        attrs = UnitedAttrs(self._drop_attrs).united_with(stored)
        encoder = self._file.encoder_after(trailer, self._encoding)
        state = _State(
            schema, rows, attrs, trailer, encoder, encoder.mark(), _Waiting([]), trailer is None
        )
        self._state = state._replace(has_itemless_parts=self._file.has_itemless_parts())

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
            if not (state.rows or state.schema.columns):
                self._state = state._replace(schema=source.schema, has_changes=True)
            return
        size = total_bytes(source) + _OBJECT_BYTES * (1 + len(source.schema.columns))
        if source.schema == state.last_batch:
            # The waiting batches share one schema object.
            schema, own, attrs = state.schema, state.last_batch, state.attrs
        else:
            schema, own = self._resolved(source), source.schema
            attrs = state.attrs.united_with({own.encoded_attrs: "the batch"}, state.set_attrs)
            size += _schema_bytes(own)
        never_text = _never_text(source)
        for name in never_text:
            if becomes_text(own[name], schema[name]):
                raise _not_text(name)
        is_large = size > _BUFFER_BYTES // 8
        if is_large or state.waiting.size + size > _BUFFER_BYTES:
            self._write_waiting()
        state = self._state
        if state.written.rows and _is_retyped(state.schema, schema):
            state = state._replace(has_itemless_parts=True)
        if is_large:
            state = state._replace(written=self._write([source], schema))
        else:
            # A copy, since the caller may fill the same arrays again.
            batch = Memory(own, source.length, materialize(source).table)
            if source.table is None:
                check_unaltered(batch)
            state = state._replace(waiting=state.waiting.followed_by(batch, size))
        # A batch that fitted only for having no items says nothing of the next with its schema.
        is_typical = all(field.column == schema[field.name].column for field in own.ragged_fields)
        unfilled = {field.name for field in own.ragged_fields} - state.filled
        self._state = state._replace(
            schema=schema,
            rows=state.rows + source.length,
            attrs=attrs,
            has_changes=True,
            last_batch=own if is_typical else None,
            never_text=state.never_text | never_text,
            filled=state.filled.union(name for name in unfilled if item_count(source, name)),
        )

    def _resolved(self, batch: Source) -> Schema:
        state = self._state

        def has_items(schema: Schema, name: str) -> bool:
            if schema != state.schema:
                return bool(item_count(batch, name))
            return name in state.filled or bool(
                self.committed_rows and item_count(self._file.committed(), name)
            )

        inputs = {state.schema: self._path} if state.rows else {}
        inputs.setdefault(batch.schema, "the batch")
        schema = resolve_leniently(inputs, has_items)
        check_writable(schema)
        if _class_count(schema) > _class_count(state.schema):
            self._file.check_room_for_classes()
        for field in state.schema.fields if state.rows else ():
            if becomes_text(field, schema[field.name]) and field.name in self._held_never_text():
                raise _not_text(field.name)
        return schema

    def _held_never_text(self) -> set[str]:
        committed = _never_text(self._file.committed()) if self.committed_rows else set()
        return committed | self._state.never_text

    def set_attrs(self, changes: Mapping[str, Any] | None) -> None:
        state = self._state
        if changes is None:
            changes = dict.fromkeys([*state.united_attrs(), *state.set_attrs])
        copy = messagepack.decode(messagepack.encode_attrs(changes))
        self._state = state._replace(set_attrs={**state.set_attrs, **copy}, has_changes=True)

    def commit(self) -> None:
        if self._state.has_changes:
            self._write_waiting()
            state = self._state
            attrs = changed_attrs(state.united_attrs(), state.set_attrs)
            trailer = self._resumed_encoder().finish(
                replace(state.schema, encoded_attrs=attrs),
                has_itemless_parts=state.has_itemless_parts,
            )
            encoder = self._file.encoder_after(trailer, self._encoding)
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


def _never_text(source: Source) -> set[str]:
    fixed = (field for field in source.schema.fields if field.dtype.kind == "U")
    return {
        field.name
        for field in fixed
        if not all(is_unicode(unnest(rows)[1]) for rows in stream(source, field.values_key))
    }


def _not_text(name: str) -> SchemaError:
    return SchemaError(
        f"field {name!r} holds a lone surrogate, which only fixed-width text can",
        "remove it, or keep all of the field fixed-width",
    )


def _is_retyped(old: Schema, new: Schema) -> bool:
    return old is not new and not all(fits(field, new[field.name]) for field in old.ragged_fields)


def _schema_bytes(schema: Schema) -> int:
    """About the memory that a schema takes."""
    classes = _CLASS_BYTES * _class_count(schema)
    return classes + len(schema.encoded_attrs) + _OBJECT_BYTES * len(schema)


def _class_count(schema: Schema) -> int:
    return sum(len(field.classes or ()) for field in schema.fields)
