"""Keeping a lazy set shallow, however often it is changed.

Each change puts a view on top of the set's source. Reading and pickling recurse through the views,
and merging the parts of a split doubles the paths to each file. So once the views are too many,
`flatten_if_deep` traces each column down to its leaves, and builds the same rows in a fixed depth:

    Flattened                 the columns, side by side
      Selection of a Concat   for columns that have one history: which row of which leaf
        RewriteChain          for a field whose values were changed: those changes, in order
          a leaf

A shallow set stays as it was built, which keeps its fast paths and the digests in stored states.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from mds.base import pickling
from mds.base.cached import cached
from mds.base.errors import LimitError
from mds.base.pickling import picklable
from mds.core.dtypes import Ints
from mds.core.ragged import Ragged, to_stored
from mds.core.rows import Rows, Steps, as_array, as_index, offsets_of, pick
from mds.core.schema import METADATA, Key, Schema
from mds.sources.base import Access, Source, Table, crop
from mds.sources.checkouts import Checkouts
from mds.sources.memory import Memory, no_rows, read
from mds.sources.merging import Concat, Converted
from mds.sources.rewritten import Change, Rewritten
from mds.sources.selection import ChosenRows, Selection, excerpt
from mds.sources.side_by_side import Origins, SideBySide, origins_in, plain_schema
from mds.sources.streaming import lengths_by_reading

# A source is flattened once its views are this deep, or one level of them has this many repeats.
_DEEP, _MANY_REPEATS = 16, 32
# Views such as windows cannot be flattened. Not far past this depth, Python's stack would overflow.
_DEEPEST = 150
# Runs of this many rows on average are kept as ranges, which take no memory for each row.
_LONG_RUN = 1024


def flatten_if_deep(source: Source) -> Source:
    if source.is_flat or not _is_deep(source):
        return source
    flat = _assembled(source.schema, source.length, _Tracer().all_runs(source, source.schema))
    # Rewrites that cannot move down to the leaves take more levels than they had.
    result = _in_place_of(source, flat) if _depth(flat) <= max(_depth(source), _DEEP) else source
    if _depth(result) > _DEEPEST:
        raise LimitError(
            f"this lazy set is computed through more than {_DEEPEST} views that cannot be "
            "combined, such as windows of windows, or scalings under changing masks",
            "save it at an earlier step, and go on from the opened file",
        )
    return result


def _in_place_of(original: Source, flat: Source) -> Source:
    """`flat`, with the original's checkouts, and those of its files that it takes nothing from."""
    read_from = set(flat.leaves())
    files = (leaf for leaf in original.leaves() if leaf.access != Access.MEMORY)
    unread = tuple(file for file in files if file not in read_from)
    if not unread and flat.checkouts == original.checkouts:
        return flat
    origins = flat.origins if isinstance(flat, Flattened) else origins_in(flat)
    return Flattened(flat.schema, flat.length, origins, unread, original.checkouts)


def _is_deep(source: Source) -> bool:
    """Judged by the views that were added since the last flattening."""
    level = [source]
    for _ in range(_DEEP):
        below = (each for view in level if not view.is_flat for each in view.children())
        if not (level := [each for each in below if each.children()]):
            return False
        if len(level) - len(set(level)) > _MANY_REPEATS:
            break
    return True


def _depth(source: Source) -> int:
    level, depth = {source}, 0
    while level := {child for each in level for child in each.children()}:
        depth += 1
    return depth


class Flattened(SideBySide):
    """The result of flattening. Views on top of it keep it whole, so that it marks the place.

    `unread` are the files that no row comes from any more. They stay children, so that the set
    still closes them, refuses to overwrite them, and gives copies as a set of files does.
    """

    is_flat = True

    def __init__(
        self,
        schema: Schema,
        length: int,
        origins: Origins,
        unread: tuple[Source, ...] = (),
        checkouts: Checkouts | None = None,
    ) -> None:
        self._unread = unread
        super().__init__(schema, length, origins, checkouts)

    def children(self) -> Sequence[Source]:
        return [*super().children(), *self._unread]

    def origin(self, key: Key) -> tuple[Source, Key]:
        return self, key


@picklable
@dataclass(frozen=True, eq=False)
class Rewrite:
    """What one `Rewritten`, or with no `changes` one `Converted`, does to one field."""

    before: Schema
    after: Schema
    changes: Mapping[Key, Change] | None

    @cached
    def digest(self) -> bytes:
        return pickling.digest(self)

    def applied(self, length: int, columns: Sequence[object]) -> Table:
        """`columns` are the field's values and then its mask, if it has one."""
        batch = Memory(self.before, length, dict(zip(self.before.columns, columns, strict=False)))
        return read(self.view_of(batch), range(length)).table

    def view_of(self, source: Source) -> Source:
        if self.changes is None:
            return Converted(source, self.after)
        return Rewritten(source, self.after, self.changes)


class RewriteChain(Source):
    """One field, which is the source's columns `keys` after each of the rewrites in turn.

    Chains that compute the same are equal, by a `digest` of their rewrites. So the parts of a split
    that were changed alike become one leaf again when they are merged.
    """

    def __init__(
        self, source: Source, keys: tuple[Key, ...], rewrites: tuple[Rewrite, ...], digest: bytes
    ) -> None:
        self._source, self._keys, self._rewrites, self._digest = source, keys, rewrites, digest
        self.schema, self.length, self.access = rewrites[-1].after, source.length, source.access

    @classmethod
    def extending(cls, source: Source, keys: tuple[Key, ...], rewrite: Rewrite) -> "RewriteChain":
        """The rewrite of these columns. If they are a chain's, the result is that chain, longer."""
        earlier, digest = tuple[Rewrite, ...](), b""
        if isinstance(source, cls) and keys == tuple(source.schema.columns)[: len(keys)]:
            earlier, digest, keys = source._rewrites, source._digest, source._keys
            source = source._source
        digest = xxhash.xxh3_128_digest(digest + rewrite.digest)
        return cls(source, keys, (*earlier, rewrite), digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RewriteChain) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[object, ...]:
        return self._digest, self._keys, self._source

    def children(self) -> Sequence[Source]:
        return [self._source]

    def unrolled(self) -> Source:
        """The same field through a view for each rewrite. It may be too deep to read."""
        source, keys = self._source, self._keys
        for rewrite in self._rewrites:
            own = zip(rewrite.before.columns, keys, strict=False)
            before = SideBySide(rewrite.before, self.length, {a: (source, b) for a, b in own})
            source, keys = rewrite.view_of(before), tuple(rewrite.after.columns)
        return source

    def take(self, rows: Rows, keys: Collection[Key]) -> Table:
        own = self._source.take(rows, dict.fromkeys(self._keys))
        table = self._rewritten(len(rows), [own[key] for key in self._keys])
        return {key: table[key] for key in keys}

    def take_steps(self, steps: Steps, key: Key) -> Ragged:
        columns = [to_stored(crop(self._source, steps, own)) for own in self._keys]
        cropped: Ragged = self._rewritten(len(steps.rows), columns)[key]
        return cropped

    def _rewritten(self, length: int, columns: Sequence[object]) -> Table:
        for rewrite in self._rewrites:
            table = rewrite.applied(length, columns)
            columns = [table[key] for key in rewrite.after.columns]
        return table

    def lengths(self, rows: Rows, key: Key) -> Ints:
        if key.kind == "values" and key not in self.schema.string_columns:
            return self._source.lengths(rows, self._keys[0])[: self.schema.columns[key].depth]
        return lengths_by_reading(self, rows, key)

    def narrowed(self, rows: Rows) -> tuple[Source, Rows]:
        source = excerpt(self._source, rows)
        return RewriteChain(source, self._keys, self._rewrites, self._digest), range(len(rows))


class _Run(NamedTuple):
    """These rows of `source` are at `positions` in the result, for some of the result's columns."""

    source: Source
    rows: Rows
    positions: Rows
    keys: dict[Key, Key]
    """For each of those columns, its key in `source`."""


class _Tracer:
    """Follows columns down through the views, as a read would, but reads nothing."""

    def __init__(self) -> None:
        self._altered: dict[tuple[Source, tuple[Key, ...]], Source] = {}

    def all_runs(self, source: Source, schema: Schema) -> list[_Run]:
        """Those of all rows, in the columns that `schema` has."""
        rows = range(source.length)
        return list(self._traced(_Run(source, rows, rows, {key: key for key in schema.columns})))

    def _traced(self, run: _Run) -> Iterator[_Run]:
        if len(run.rows) and run.keys:
            if (below := self._one_level_down(run)) is None:
                yield run
            for each in below or ():
                yield from self._traced(each)

    def _one_level_down(self, run: _Run) -> list[_Run] | None:
        """The same rows and columns as runs of other sources, or None if the trace ends here."""
        source, rows, positions, keys = run
        if isinstance(source, ChosenRows):
            return [_Run(source.children()[0], source.rows_below(rows), positions, keys)]
        # A merge of plain files stays whole, since it has a fast reader for scattered rows.
        if isinstance(source, Concat) and any(child.children() for child in source.children()):
            reads = source.sub_reads(rows)
            return [_Run(child, own, pick(positions, at), keys) for child, own, at in reads]
        if isinstance(source, SideBySide):
            origins = {key: source.origins[own] for key, own in keys.items()}
        elif isinstance(source, Converted | Rewritten):
            origins = {key: (self._provider(source, own), own) for key, own in keys.items()}
        else:
            return None
        by_child = defaultdict[Source, dict[Key, Key]](dict)
        for key, (child, own) in origins.items():
            by_child[child][key] = own
        return [_Run(child, rows, positions, own_keys) for child, own_keys in by_child.items()]

    def _provider(self, view: Converted | Rewritten, key: Key) -> Source:
        """A source that has this column of the view: its child, or the field in flat form."""
        columns = tuple(_field_of(view.schema, key).columns)
        if not any(map(view.alters, columns)):
            return view.children()[0]
        if (view, columns) not in self._altered:
            self._altered[view, columns] = self._flat_field(view, key)
        return self._altered[view, columns]

    def _flat_field(self, view: Converted | Rewritten, key: Key) -> Source:
        """The view's rewrite of one field, moved down onto each leaf that the field comes from."""
        (child,) = view.children()
        before, after, changes = _field_of(child.schema, key), _field_of(view.schema, key), None
        if isinstance(view, Rewritten):
            changes = {each: view.changes[each] for each in after.columns if view.alters(each)}
        rewrite, keys = Rewrite(before, after, changes), tuple(before.columns)
        runs = self.all_runs(child, before)
        if not runs or any(len(run.keys) < len(keys) for run in runs):
            # No leaf has both the values and their mask, so the rewrite cannot move down.
            return RewriteChain.extending(_assembled(before, view.length, runs), keys, rewrite)
        own = {each: each for each in after.columns}
        rewritten = [
            _Run(
                RewriteChain.extending(*_leaf_of(run, keys), rewrite), run.rows, run.positions, own
            )
            for run in runs
        ]
        return _assembled(after, view.length, rewritten)


def _field_of(schema: Schema, key: Key) -> Schema:
    """The schema of just the field that has this column, or of just the metadata."""
    return Schema((), schema.has_metadata) if key == METADATA else Schema((schema[key.field],))


def _leaf_of(run: _Run, keys: Sequence[Key]) -> tuple[Source, tuple[Key, ...]]:
    return run.source, tuple(run.keys[key] for key in keys)


def _assembled(schema: Schema, length: int, runs: list[_Run]) -> Source:
    """The source that the runs describe. Columns that have the same runs are read together."""
    if not length:
        return no_rows(schema)
    groups = defaultdict[tuple[int, ...], list[Key]](list)
    for key in schema.columns:
        groups[tuple(number for number, run in enumerate(runs) if key in run.keys)].append(key)
    origins: dict[Key, tuple[Source, Key]] = {}
    for numbers, keys in groups.items():
        origins |= _gathered(schema, length, keys, [runs[number] for number in numbers])
    return Flattened(schema, length, origins)


def _gathered(schema: Schema, length: int, keys: list[Key], runs: list[_Run]) -> Origins:
    """Where to find these columns, which are all made of the same runs."""
    plain = plain_schema(schema, keys)

    def as_plain(source: Source, own_keys: tuple[Key, ...]) -> Source:
        origins = {key: (source, own) for key, own in zip(plain.columns, own_keys, strict=True)}
        return SideBySide(plain, source.length, origins)

    def end_to_end(sources: Sequence[Source]) -> Source:
        return Concat(sources, plain) if sources[1:] else sources[0]

    leaves = {leaf: as_plain(*leaf) for leaf in dict.fromkeys(_leaf_of(run, keys) for run in runs)}
    are_long = len(runs) == 1 or length >= len(runs) * _LONG_RUN
    if are_long and all(isinstance(run.positions, range) for run in runs):
        in_order = sorted(runs, key=lambda run: run.positions[0])
        source = end_to_end([Selection(leaves[_leaf_of(run, keys)], run.rows) for run in in_order])
    else:
        offsets = offsets_of([leaf.length for leaf in leaves.values()])
        starts, rows = dict(zip(leaves, offsets[:-1], strict=True)), np.empty(length, np.int64)
        for run in runs:
            rows[as_index(run.positions)] = starts[_leaf_of(run, keys)] + as_array(run.rows)
        source = Selection(end_to_end(list(leaves.values())), rows)
    return {key: (source, own) for key, own in zip(keys, plain.columns, strict=True)}
