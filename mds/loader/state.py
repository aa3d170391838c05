"""A position as plain JSON, and resuming from it, perhaps with other weights and sources."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from mds.base.cached import cached
from mds.base.errors import SchemaError
from mds.base.pickling import picklable
from mds.compat.blocks import OldOrder, OldPassesFirst, WindowShuffle, old_order_of, pop_old_order
from mds.compat.schedule import is_old_state
from mds.core import messagepack
from mds.core.dtypes import Classes
from mds.core.rows import ceil_divide
from mds.core.schema import Schema
from mds.ops.row_records import RowRecord, SourceRows
from mds.ops.views.packed import may_be_packed_otherwise, packed_from
from mds.sampling.plans.mixture import Counts, Mixture
from mds.sampling.plans.plan import PoolAssignment, Position
from mds.sampling.plans.source_orders import SourceOrder, StripOrder
from mds.sampling.states import StoredCount, StoredPositive, parsing_state
from mds.sources.base import Source
from mds.sources.compare import schema_digest

VERSION = 2
"""Raise it with any change to an order. An epoch that an older version began ends in its order."""
SCHEMA_DIGITS = 16
"""How much of a schema's digest a state keeps."""

Facts: TypeAlias = dict[str, Any]
"""Values that a state must agree on, under the names that an error gives them."""

# All that a state of version 1 knows of the rows is this fact: a digest of a view's row numbers.
_VIEW = "view"
STRIPS = "the strips by window_bytes"
_SAME = "use the same sets and settings"
_SAME_ROWS = "use the same set, and give shuffle and sample a seed"
_OVERRULE = "to go on all the same, pass strict=False"
_RESTART = "to start the epoch again, pass strict=False"


@picklable
@dataclass(eq=False)
class Description:
    """What a run is made from. Its digests are computed once, when a state first needs them."""

    settings: Facts
    plan_facts: Mapping[str, Facts]
    """For each source, what the plan rests on."""
    sources: Mapping[str, Source]
    """Empty in a feed that release 1.1 pickled, whose `plan_facts` have the schemas' digests."""
    schema: Schema
    """That of all sources together."""
    version: int = VERSION

    @cached
    def source_facts(self) -> dict[str, Facts]:
        schemas = {
            name: {"schema": schema_digest(source.schema)[:SCHEMA_DIGITS]}
            for name, source in self.sources.items()
        }
        return {name: facts | schemas.get(name, {}) for name, facts in self.plan_facts.items()}

    @cached
    def rows(self) -> dict[str, SourceRows]:
        return {name: SourceRows(source) for name, source in self.sources.items()}

    @cached
    def documents(self) -> dict[str, SourceRows]:
        found = {name: packed_from(source) for name, source in self.sources.items()}
        return {name: SourceRows(each) for name, each in found.items() if each}

    @cached
    def classes(self) -> dict[str, Classes]:
        return {field.name: field.classes for field in self.schema.fields if field.classes}

    @cached
    def class_digests(self) -> dict[str, tuple[int, str]]:
        return {name: (len(each), _digest(each)) for name, each in self.classes.items()}


@picklable
class Pace(NamedTuple):
    """What decides the size of a run's steps, so that a resume can tell if they have changed."""

    sizes: tuple[int, ...] = ()
    """Empty until the world size is known."""
    since: StoredCount = 0
    """The first epoch that has had only such steps."""

    def with_sizes(self, sizes: list[int], resumed_at: Position) -> "Pace":
        if self.sizes in ((), tuple(sizes)):
            return Pace(tuple(sizes), self.since)
        return Pace(tuple(sizes), resumed_at.epoch + resumed_at.is_mid_epoch)


class _SourceState(msgspec.Struct):
    facts: Facts
    weight: StoredCount
    origin: int
    pool: list[int]
    """The source's count of draws at the open pool's start, and at each assignment of that pool."""
    rows: RowRecord | None = None
    version: str | None = None
    """The source's own. It is there to be seen, as `rows` decides."""
    opened: list[tuple[StoredCount, str]] = []
    """The number and `version` of each shard set that it reads from."""
    old_order: OldOrder | None = None
    stretch: StoredPositive = 1
    """That of its `StripOrder`, which a copy of the set in another format would not have."""
    documents: RowRecord | None = None
    """What a lazy `packed` was made from. More documents change all of its rows."""

    @property
    def length(self) -> int:
        return int(self.facts.get("length", 0))


class _Assignment(msgspec.Struct, array_like=True):
    """A `PoolAssignment` without its counts."""

    world_size: StoredPositive
    rounds: StoredCount
    done: StoredCount
    rows: StoredCount = 0
    batch_size: StoredCount = 0


class _FeedState(msgspec.Struct, rename={"version": "mds_feed", "assignments": "deals"}):
    version: int
    settings: Facts
    sources: dict[str, _SourceState]
    since: tuple[int, int]
    epoch: StoredCount
    offset: StoredCount
    assignments: list[_Assignment]
    classes: dict[str, tuple[StoredCount, str]] = {}
    """For each field: how many it has, and their digest."""
    step: StoredCount = 0
    pace: Pace = Pace()

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.offset or self.assignments)


def encode(
    own: Description, mixture: Mixture, at: Position, pace: Pace, version: int
) -> dict[str, Any]:
    pool = [at.pool_start, *(each.counts for each in at.assignments)] if at.assignments else []
    sources = {
        name: _SourceState(
            facts,
            mixture.weights[number],
            mixture.origin[number],
            [counts[number] for counts in pool],
            *_rows_in_state(own.rows.get(name)),
            old_order_of(order := mixture.sources[number].order),
            order.stretch if isinstance(order, StripOrder) else 1,
            documents.record() if (documents := own.documents.get(name)) else None,
        )
        for number, (name, facts) in enumerate(own.source_facts.items())
    }
    state = _FeedState(
        version,
        own.settings,
        sources,
        mixture.since,
        at.epoch,
        at.offset,
        [_Assignment(*each[1:]) for each in at.assignments],
        own.class_digests,
        at.step,
        pace,
    )
    return dict(msgspec.json.decode(msgspec.json.encode(state)))


def _rows_in_state(rows: SourceRows | None) -> tuple[Any, Any, Any]:
    if rows is None:
        return None, None, []
    return rows.record(), rows.version, [(each.number, each.version) for each in rows.checkouts]


def decode(
    state: Any, own: Description, mixture: Mixture, strict: bool
) -> tuple[Mixture, Position, Pace, int]:
    """The mixture to go on with, which keeps its weights; the position, pace and version."""
    saved, facts = _parsed(state), own.source_facts
    for name, source in saved.sources.items():
        if STRIPS in facts.get(name, {}) and (old_order := pop_old_order(source.facts)):
            # A state of 1.1 brings its own order, and has no strips to agree on.
            source.old_order, source.facts[STRIPS] = old_order, facts[name][STRIPS]
            saved.settings.setdefault("last", own.settings["last"])
    _check_settings(saved, own)
    if strict:
        if saved.is_mid_epoch and not any(each.rows for each in saved.sources.values()):
            require_old_packing(own)
        _check_sources(saved, own)
        _check_classes(saved, own)
    if _has_other_plan(saved, own):  # In mid-epoch, only `strict=False` gets this far.
        saved = _at_start_of_epoch(saved)
    absent = _SourceState({}, 0, 0, [0] * (len(saved.assignments) + 1))
    entries = [saved.sources.get(name, absent) for name in facts]
    pool: list[Counts] = list(zip(*(each.pool for each in entries), strict=False))
    assignments = tuple(
        PoolAssignment(counts, *msgspec.structs.astuple(each))
        for counts, each in zip(pool[1:], saved.assignments, strict=True)
    )
    if saved.offset > mixture.per_epoch:
        raise SchemaError(
            f"its offset is {saved.offset}, past the {mixture.per_epoch} rows of an epoch"
        )
    pool_start = pool[0] if assignments else ()
    position = Position(saved.epoch, saved.offset, pool_start, assignments, saved.step)
    continued = _continued(mixture, saved, list(facts))
    return (
        _with_saved_orders(continued, saved, entries, list(facts.values())),
        position,
        saved.pace,
        saved.version,
    )


def _with_saved_orders(
    mixture: Mixture, saved: _FeedState, entries: list[_SourceState], facts: list[Facts]
) -> Mixture:
    """The same rows keep their strips, and a pass that version 1 has begun keeps its old order."""
    is_old_epoch = saved.version == 1 and saved.is_mid_epoch
    counts, sources = mixture.counts(saved.epoch + is_old_epoch, 0), []
    for now, was, own, count in zip(mixture.sources, entries, facts, counts, strict=True):
        if isinstance(order := now.order, StripOrder):
            arguments = order.length, order.seed, order.strips
            is_same = saved.version > 1 and was.length == order.length
            is_same = is_same and was.facts.get(STRIPS) == own[STRIPS]
            stretch = was.stretch if is_same else order.stretch
            order = StripOrder(*arguments, stretch=stretch)
            if was.old_order and was.length == order.length:
                *windows, passes = was.old_order
                passes = ceil_divide(count, max(1, order.length)) if saved.version == 1 else passes
                order = OldPassesFirst(*arguments, WindowShuffle(*windows), passes, stretch=stretch)
        sources.append(now._replace(order=order))
    return replace(mixture, sources=sources)


def require_old_packing(own: Description) -> None:
    """For a state of 1.1, which knows too little of its rows to tell."""
    if any(map(may_be_packed_otherwise, own.sources.values())):
        raise SchemaError(
            "the state is from before 2.0, when `packed` gave other rows for a set this large",
            "pack with strip_steps=None, which gives those rows; if the set is in memory, also "
            "pass strict=False",
        )


def seed_in(state: Any) -> int | None:
    """The seed of a state of any release, or `None` if it has no valid one."""
    try:
        seed = state["seed"] if is_old_state(state) else state["settings"]["seed"]
    except (LookupError, TypeError):
        return None
    return seed if type(seed) is int and 0 <= seed < 1 << 32 else None


def _continued(mixture: Mixture, saved: _FeedState, names: list[str]) -> Mixture:
    """The mixture that takes up each source where the saved one left it."""
    pairs = list(zip(names, mixture.sources, strict=True))
    kept = {name: (now, saved.sources[name]) for name, now in pairs if name in saved.sources}
    old = Mixture(
        [
            now._replace(order=SourceOrder(was.length, None), weight=was.weight)
            for now, was in kept.values()
        ],
        tuple(was.origin for _, was in kept.values()),
        saved.since,
    )
    have_same_lengths = all(now.order.length == was.length for now, was in kept.values())
    if old.weights == mixture.weights and have_same_lengths:
        return replace(mixture, origin=old.origin, since=old.since)
    counts = dict(zip(kept, old.counts(saved.epoch, saved.offset), strict=True))
    for name, (now, was) in kept.items():
        if now.order.length != was.length:  # A grown source has new orders, so it starts a pass.
            counts[name] = ceil_divide(counts[name], max(1, was.length)) * now.order.length
    origin = tuple(counts.get(name, 0) for name in names)
    return replace(mixture, origin=origin, since=(saved.epoch, saved.offset))


def _parsed(state: Any) -> _FeedState:
    version = state.get("mds_feed") if isinstance(state, Mapping) else None
    if isinstance(version, int) and not 1 <= version <= VERSION:
        raise SchemaError(f"the state has version {version}", "use the release that saved it")
    with parsing_state():
        saved = msgspec.convert(state, _FeedState)
        counts = len(saved.assignments) + bool(saved.assignments)
        if {len(each.pool) for each in saved.sources.values()} != {counts}:
            raise msgspec.ValidationError("the lengths of `pool` and `deals` disagree")
        for each in saved.sources.values():
            msgspec.convert(each.facts.get("length"), StoredCount)
    return saved


def _has_other_plan(saved: _FeedState, own: Description) -> bool:
    if not saved.is_mid_epoch and saved.settings != own.settings:
        return True
    return any(_changes(source, own.source_facts[name]) for name, source in saved.sources.items())


def _at_start_of_epoch(saved: _FeedState) -> _FeedState:
    """Under another plan, the offset and the steps of earlier epochs would mean nothing."""
    sources = {name: msgspec.structs.replace(s, pool=[]) for name, s in saved.sources.items()}
    pace = saved.pace._replace(since=saved.epoch)
    return msgspec.structs.replace(
        saved, sources=sources, offset=0, assignments=[], step=0, pace=pace
    )


def _check_settings(saved: _FeedState, own: Description) -> None:
    require_equal(saved.settings, own.settings, ["shuffle", "seed"])
    if saved.is_mid_epoch:
        remedy = f"{_SAME}, or change these at the end of an epoch"
        require_equal(saved.settings, own.settings, saved.settings | own.settings, remedy)
    for name in saved.sources.keys() - own.plan_facts.keys():
        was = f"the source {name!r}" if name else "one set with no name"
        raise SchemaError(
            f"the state has {was}, which this feed lacks",
            f"keep it in data under the name {name!r}; a weight of 0 stops its draws",
        )


def _changes(saved: _SourceState, facts: Facts) -> list[str]:
    """The names of the facts that an epoch's plan rests on, and that differ."""
    names = [name for name in saved.facts | facts if name not in ("schema", _VIEW)]
    return [name for name in names if saved.facts.get(name) != facts.get(name)]


def _check_sources(saved: _FeedState, own: Description) -> None:
    for name, source in saved.sources.items():
        facts, owner = own.source_facts[name], f" of {name!r}" if name else ""
        if saved.is_mid_epoch:
            refused = _changes(source, facts)
        else:
            refused = ["length"] if facts["length"] < source.length else []
        overrule = _RESTART if saved.is_mid_epoch and refused else _OVERRULE
        rows = own.rows.get(name)
        reopen = _line_that_reopens(source, rows) if rows else None
        remedy = reopen or f"{_SAME}, though at the end of an epoch a set may have grown"
        require_equal(source.facts, facts, ["schema", *refused], f"{remedy}; or {overrule}", owner)
        if not saved.is_mid_epoch and _has_more_documents(source, own.documents.get(name)):
            continue
        # A sample would miss a few corrected rows.
        is_edited = reopen and source.length == facts["length"]
        if is_edited or _has_other_rows(source, facts, rows):
            raise SchemaError(
                f"the rows{owner} are not those that the state was saved with, or are in another "
                "order",
                f"{reopen or _SAME_ROWS}; or {overrule}",
            )


def _line_that_reopens(saved: _SourceState, rows: SourceRows) -> str | None:
    """The way out, if the source reads from another version of a history than the saved one did."""
    then, now = {version for _, version in saved.opened}, {each.version for each in rows.checkouts}
    gone = [(number, version) for number, version in saved.opened if version not in now]
    others = [each for each in rows.checkouts if each.version not in then and each.newest > 1]
    for (number, version), other in zip(gone, others, strict=False):
        return (
            f"it was saved on version {number} ({version:.40}), not {other.number}, so unless that "
            f"was pruned, keep your options and start from mds.open({other.name!r}, "
            f"version={number})"
        )
    return None


def _has_more_documents(saved: _SourceState, documents: SourceRows | None) -> bool:
    if not (saved.documents and documents):
        return False
    return documents.record().length > saved.documents.length and documents.starts_with(
        saved.documents
    )


def _has_other_rows(saved: _SourceState, facts: Facts, rows: SourceRows | None) -> bool:
    if saved.rows and rows:
        return not rows.starts_with(saved.rows)
    if _VIEW in saved.facts and saved.length == facts["length"]:
        return (rows.view_digest() if rows else facts.get(_VIEW)) not in (None, saved.facts[_VIEW])
    return False


def _check_classes(saved: _FeedState, own: Description) -> None:
    """New classes may follow those that the state knows."""
    for name, (count, digest) in saved.classes.items():
        if name in own.classes and _digest(own.classes[name][:count]) != digest:
            raise SchemaError(
                f"the classes of {name!r} would get other codes: {own.classes[name]!r:.200}",
                f"list the sets in the order that they had, and new ones last; or {_OVERRULE}",
            )


def _digest(classes: Classes) -> str:
    return xxhash.xxh3_64_hexdigest(messagepack.canonical(list(classes)))


def require_equal(
    saved: Mapping[str, Any], own: Facts, names: Iterable[str], remedy: str = _SAME, owner: str = ""
) -> None:
    if differences := [
        f"{name}{owner} is {saved.get(name)!r:.60} in the state, but {own.get(name)!r:.60} here"
        for name in names
        if saved.get(name) != own.get(name)
    ]:
        raise SchemaError("; ".join(differences), remedy)
