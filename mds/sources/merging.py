"""A merge as a source: its inputs end to end, each converted to one schema as it is read."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np

from mds.base.cached import cached
from mds.base.errors import CorruptFileError, MdsError, concerning
from mds.base.progress import Meter
from mds.core import messagepack, ragged
from mds.core.dtypes import BOOL, Array, Ints
from mds.core.field import TimeAxis
from mds.core.merge.attrs import DropAttrs, UnitedAttrs
from mds.core.merge.itemless import resolve_leniently
from mds.core.merge.rows import Conversions
from mds.core.ragged import Ragged
from mds.core.ranges import Ranges
from mds.core.rows import Rows, Steps, as_array, as_index, offsets_of
from mds.core.schema import METADATA, Column, Key, Schema
from mds.sources.base import Access, Source, SubRead, Table, crop
from mds.sources.checkouts import Checkouts, all_of
from mds.sources.copying import copy_dense, copy_rows, join_ragged, order_of
from mds.sources.memory import BlankRow, no_rows
from mds.sources.selection import excerpt, spliced
from mds.sources.side_by_side import SideBySide, origins_in
from mds.sources.streaming import lengths_by_reading

Read = TypeVar("Read", bound=Callable[..., Any])

# A range of rows in this many files is read under one index, which costs less than one for each.
_MANY_FILES = 16

NO_SOURCES = Schema()
"""The schema of a merge of no inputs. Test for it with `is`: an empty schema equals it."""


def merged(
    sources: Sequence[Source],
    *,
    fields: Iterable[str] | None = None,
    time_axis: TimeAxis = None,
    promote: bool = False,
    drop_attrs: DropAttrs = False,
    names: Sequence[str] | None = None,
) -> Source:
    """The merge of the sources, of which no row is read. `names` are theirs in error messages."""
    fields = None if fields is None else list(fields)
    filled = [(number, source) for number, source in enumerate(sources) if source.length]
    filled = filled or [(0, sources[0] if sources else no_rows(NO_SOURCES))]
    inputs: dict[Schema, str] = {}
    # Keyed by `id`: slices of one set have one schema, which many classes make slow to hash.
    chosen: dict[int, Schema] = {}
    for number, source in filled:
        if id(source.schema) not in chosen:
            name = names[number] if names else source.name or f"input {number}"
            with concerning(name), concerning("fields"):
                schema = source.schema if fields is None else source.schema.only(fields)
            chosen[id(source.schema)] = schema
            inputs.setdefault(schema, name)

    def has_items(schema: Schema, name: str) -> bool:
        owners = (source for _, source in filled if chosen[id(source.schema)] == schema)
        return any(item_count(source, name) for source in owners)

    schema = resolve_leniently(inputs, has_items, time_axis=time_axis, promote=promote)
    attrs = UnitedAttrs(drop_attrs).united_with({s.encoded_attrs: n for s, n in inputs.items()})
    schema = replace(schema, encoded_attrs=attrs.encoded())
    only, checkouts = filled[0][1], all_of(source.checkouts for source in sources)
    if len(filled) == 1 and (only.schema, only.checkouts) == (schema, checkouts):
        return only
    return Concat([source for _, source in filled], schema, checkouts)


def item_count(source: Source, name: str) -> int:
    """How many items a ragged field has in all."""
    field = source.schema[name]
    return source.sizes(range(source.length), field.values_key)[field.depth]


def with_blank_row(source: Source) -> Source:
    """The source with a mask on every field, followed by one row that is wholly masked."""
    fields = tuple(replace(f, mask=f.mask or Column(BOOL, ())) for f in source.schema.fields)
    schema = replace(source.schema, fields=fields)
    rows = as_one_input(source) if source.length else no_rows(schema)
    return Concat([rows, BlankRow(Schema(fields))], schema)


def as_one_input(source: Source) -> Source:
    """A view that a merge does not take apart, so that many files keep their one reader."""
    if len(source.inputs()) == 1:
        return source
    return SideBySide(source.schema, source.length, origins_in(source))


def _from_multi_file_if_faster(read: Read) -> Read:
    """Let one reader of many files serve the rows, in place of a read of each file."""

    @wraps(read)
    def either_way(self: "Concat", rows: Rows | Steps, *arguments: Any) -> Any:
        multi_file, own_rows = self._reader_of(rows)
        if multi_file:
            with suppress(CorruptFileError):  # The read below raises it with the file's name.
                return getattr(multi_file, read.__name__)(own_rows, *arguments)
        return read(self, rows, *arguments)

    return cast(Read, either_way)


class Concat(Source):
    """Sources end to end, which must all fit `schema`. A merge among them adds its own inputs.

    `checkouts` are by default those of its inputs.
    """

    _scattered_reads = 0
    """How many sub-reads have come from reads that were scattered over several sources."""

    def __init__(
        self, sources: Sequence[Source], schema: Schema, checkouts: Checkouts | None = None
    ) -> None:
        if checkouts is not None:
            self.checkouts = checkouts
        self._sources = [each for source in sources for each in source.inputs()]
        self._starts = offsets_of([source.length for source in self._sources])
        self.schema, self.length = schema, int(self._starts[-1])
        self.access = max(source.access for source in sources)

    @cached
    def _converted(self) -> list[Source]:
        return each_converted(self._sources, self.schema)

    def pieces(self) -> tuple[Sequence[Source], Ints]:
        """The inputs, each with this schema's columns, and the edges between their rows."""
        return self._converted, self._starts

    @cached
    def _multi_file(self) -> Source | None:
        """The same rows, with the files of each kind under one reader. None if none combine."""
        if whole := _combined(self._sources, self.schema, mapped=True):
            return whole
        kinds = defaultdict[object, list[int]](list)
        for number, source in enumerate(self._sources):
            kinds[_kind_of(source)].append(number)
        pieces, order = list[Source](), list[int]()
        for numbers in kinds.values():
            own = [self._sources[number] for number in numbers]
            reader = self._combined_apart(own) if 1 < len(own) < len(self._sources) else None
            pieces += [reader] if reader else own
            order += numbers
        if len(pieces) == len(self._sources):
            return None
        counts, starts = np.diff(self._starts), np.empty(len(order), np.int64)
        starts[order] = offsets_of(counts[order])[:-1]  # Where each input starts among the pieces.
        return spliced(Concat(pieces, self.schema), Ranges.joined(starts, counts))

    def _combined_apart(self, sources: Sequence[Source]) -> Source | None:
        """Under a schema of their own, since the other inputs may have widened this one."""
        axes = {field.name: field.time_axis for field in self.schema.fields if field.time_axis}
        with suppress(MdsError):
            own = merged(sources, fields=self.schema, time_axis=axes, promote=True, drop_attrs=True)
            return _combined(sources, own.schema, mapped=True)
        return None

    def _reader_of(self, rows: Rows | Steps) -> tuple[Source | None, Rows | Steps]:
        """One reader of the files that have these rows, if it pays; and their numbers in it."""
        if not isinstance(rows, range):
            # Mapping all files costs about as much as one read of each.
            return self._multi_file if self._scattered_reads >= len(self._sources) else None, rows
        if len(self._sources) < _MANY_FILES:
            return None, rows
        first, last = self._starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
        files, origin = self._sources[first : last + 1], int(self._starts[first])
        reader = _combined(files, self.schema, mapped=False) if len(files) >= _MANY_FILES else None
        return reader, range(rows.start - origin, rows.stop - origin)

    def drop_caches(self) -> None:
        self._scattered_reads = 0
        vars(self).pop("_multi_file", None)

    def children(self) -> Sequence[Source]:
        return self._sources

    def inputs(self) -> Sequence[Source]:
        return self._sources

    @_from_multi_file_if_faster
    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        reads = self.sub_reads(rows)
        if len(reads) == 1 and (only := reads[0]).source.access != Access.MEMORY:
            return only.source.take(only.rows, keys)
        return copy_rows(self, reads, rows, keys, None)

    @_from_multi_file_if_faster
    def take_decoded(self, rows: Rows, key: Key) -> Any:
        return super().take_decoded(rows, key)

    @_from_multi_file_if_faster
    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        return super().take_padded(rows, key, fill)

    @_from_multi_file_if_faster
    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        reads = self.sub_reads(steps.rows)
        results = [
            ragged.unnest(source.take_steps(steps.at(positions)._replace(rows=as_array(own)), key))
            for source, own, positions in reads
        ]
        return join_ragged(results, reads, self.schema.columns[key], Meter())

    @_from_multi_file_if_faster
    def lengths(self, rows: Rows, key: Key) -> Ints:
        counts = np.empty((self.schema.columns[key].depth, len(rows)), np.int64)
        for source, own, positions in self.sub_reads(rows):
            counts[:, as_index(positions)] = source.lengths(own, key)
        return counts

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        if not (len(rows) and self.schema.columns[key].depth):
            return super().sizes(rows, key)
        each = (source.sizes(own, key) for source, own, _ in self.sub_reads(rows))
        return [sum(level) for level in zip(*each, strict=True)]

    def sub_reads(self, rows: Rows) -> list[SubRead]:
        if not len(rows):
            return []
        sources = self._converted
        if isinstance(rows, range):
            first, last = self._starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
            reads = []
            bounds = pairwise(self._starts[first : last + 2].tolist())
            for source, (start, stop) in zip(sources[first : last + 1], bounds, strict=True):
                low, high = max(start, rows.start), min(stop, rows.stop)
                positions = range(low - rows.start, high - rows.start)
                reads.append(SubRead(source, range(low - start, high - start), positions))
            return reads
        owners = self._starts.searchsorted(rows, "right") - 1
        order = np.argsort(owners, kind="stable")
        owners = owners[order]
        own = rows[order] - self._starts[owners]
        cuts = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(rows)]
        self._scattered_reads += len(cuts) - 1 if len(cuts) > 2 else 0
        return [SubRead(sources[owners[a]], own[a:b], order[a:b]) for a, b in pairwise(cuts)]

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        reads = self.sub_reads(rows)
        joined = Concat([excerpt(read.source, read.rows) for read in reads], self.schema)
        return joined, range(len(rows)) if isinstance(rows, range) else order_of(reads)


def _combined(sources: Sequence[Source], schema: Schema, mapped: bool) -> Source | None:
    """One reader of these sources, if they are all local files of a format that has one."""
    if all(each.access != Access.NETWORK for each in sources):
        with suppress(MdsError, OSError):  # The reads that need a bad file raise its error.
            return sources[0].combined(sources, schema, mapped)
    return None


def _kind_of(source: Source) -> object:
    """Equal for files that may combine. It opens no remote one."""
    if source.access != Access.NETWORK:
        with suppress(MdsError, OSError):
            return type(source.opened()), source.opened().access
    return None


class Converted(Source):
    """An input of a merge: some of its fields, cast, recoded, padded and masked for `schema`."""

    def __init__(self, source: Source, schema: Schema) -> None:
        self._source, self.schema = source, schema
        self.length, self.access = source.length, source.access

    @cached
    def conversions(self) -> Conversions:
        return Conversions(self._source.schema, self.schema)

    def children(self) -> Sequence[Source]:
        return [self._source]

    def alters(self, key: Key) -> bool:
        """Whether this column differs from the source's."""
        return key not in self.conversions.unchanged

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        unchanged = self.conversions.unchanged
        table = self._source.take(rows, [key for key in keys if key in unchanged])
        if changed := [key for key in keys if key not in unchanged]:
            dense = [key for key in changed if not self.schema.columns[key].depth]
            table |= copy_dense(self, self.sub_reads(rows), dense, Meter())
            table |= {key: self._take_ragged(rows, key) for key in changed if key not in dense}
        return table

    def _take_ragged(self, rows: Rows, key: Key) -> ragged.Values:
        if key == METADATA:
            return messagepack.no_items(len(rows))
        own = self._source.take_decoded(rows, key) if key in self._source.schema.columns else None
        return self._converted(own, key, lambda: self.lengths(rows, key)[0])

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        if key in self.conversions.unchanged:
            return self._source.take_steps(steps, key)
        own = crop(self._source, steps, key) if key in self._source.schema.columns else None
        return self._converted(own, key, lambda: steps.counts)

    def _converted(self, own: Any, key: Key, lengths: Callable[[], Ints]) -> Ragged:
        conversion = self.conversions[key.field]
        if key.kind == "mask":
            return conversion.step_mask(own, lengths())
        values: Ragged = ragged.to_stored(conversion.converted(own))
        return values

    def take_into(self, rows: Rows, out: Table, positions: Rows) -> None:
        taken = self._source.take(rows, [key for key in out if key in self._source.schema.columns])
        for key, column in out.items():
            conversion = self.conversions[key.field]
            if key.kind == "mask":
                conversion.put_mask(taken.get(key), column, as_index(positions))
            else:
                conversion.put_values(taken[key], column, as_index(positions))

    def take_decoded(self, rows: Rows, key: Key) -> Any:
        if key in self.conversions.unchanged:
            return self._source.take_decoded(rows, key)
        return super().take_decoded(rows, key)

    def take_padded(self, rows: Rows, key: Key, fill: Array) -> tuple[Array, Array]:
        if key in self.conversions.unchanged:
            return self._source.take_padded(rows, key, fill)
        return super().take_padded(rows, key, fill)

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if self._keeps_lengths(key):
            return self._source.lengths(rows, key)
        if key == METADATA:
            return np.ones((1, len(rows)), np.int64)  # Absent metadata is one byte a row.
        if key.kind == "mask":
            return self._source.lengths(rows, self.schema[key.field].values_key)[:1]
        return lengths_by_reading(self, rows, key)

    def sizes(self, rows: Rows, key: Key) -> list[int]:
        if self._keeps_lengths(key):
            return self._source.sizes(rows, key)
        return super().sizes(rows, key)

    def _keeps_lengths(self, key: Key) -> bool:
        is_numbers = key.kind == "values" and key not in self.schema.string_columns
        return is_numbers or key in self.conversions.unchanged

    def inputs(self) -> Sequence[Source]:
        return self._source.inputs()

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        return Converted(excerpt(self._source, rows), self.schema), range(len(rows))


def each_converted(sources: Sequence[Source], schema: Schema) -> list[Source]:
    """Each source with exactly the columns of `schema`, wrapped only if it needs to be."""
    # Keyed by `id`: many inputs have one schema, which many classes make slow to hash.
    known: dict[int, Conversions] = {}
    results = []
    for source in sources:
        if (conversions := known.get(id(source.schema))) is None:
            conversions = known[id(source.schema)] = Conversions(source.schema, schema)
        if not conversions.changes_nothing:
            source = Converted(source, schema)
            source.conversions = conversions
        results.append(source)
    return results
