"""A feed's place as plain JSON, and going on from one under other weights and sources."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple, TypeAlias

import msgspec
import xxhash

from mds.base.errors import SchemaError
from mds.core import messagepack
from mds.core.rows import ceil_divide
from mds.core.schema import Classes
from mds.sampling.plans.laps import Laps
from mds.sampling.plans.mixture import Counts, Mixture
from mds.sampling.plans.plan import Deal, Place
from mds.sampling.row_records import OVERRULE, RowCheck, RowRecord, StoredCount, other_rows

VERSION = 2
"""Raise it with any change to an order. An epoch that an older version began ends in its order."""

Facts: TypeAlias = dict[str, Any]
"""What a state must agree on, by the names that a message gives."""
VIEW = "view"
"""A digest of a lazy view's row numbers, which is all that a state of version 1 knows of rows."""
_SAME = "use the same sets and settings"


class Setup(NamedTuple):
    """What a feed was made from.

    Attributes:
        rows: For each source.
        classes: For each field that has some, those of all sources together.
    """

    settings: Facts
    sources: Mapping[str, Facts]
    rows: Mapping[str, RowCheck]
    classes: Mapping[str, Classes]


class _Source(msgspec.Struct):
    facts: Facts
    weight: StoredCount
    origin: int
    pool: list[int]
    """Its count at the open pool's start, and at each deal."""
    rows: RowRecord | None = None

    @property
    def length(self) -> int:
        return int(self.facts.get("length", 0))


class _State(msgspec.Struct):
    mds_feed: int
    settings: Facts
    sources: dict[str, _Source]
    since: tuple[int, int]
    epoch: StoredCount
    offset: StoredCount
    deals: list[tuple[Annotated[int, msgspec.Meta(ge=1)], StoredCount, StoredCount]]
    classes: dict[str, tuple[StoredCount, str]] = {}
    """How many a field has, and their digest."""


def encode(setup: Setup, mixture: Mixture, place: Place, version: int) -> dict[str, Any]:
    pool = [place.pool_start, *(deal.counts for deal in place.deals)] if place.deals else []
    entries = {
        name: _Source(
            facts,
            mixture.weights[n],
            mixture.origin[n],
            [counts[n] for counts in pool],
            setup.rows[name].record() if name in setup.rows else None,
        )
        for n, (name, facts) in enumerate(setup.sources.items())
    }
    deals = [(deal.world_size, deal.steps, deal.done) for deal in place.deals]
    classes = {name: (len(each), _digest(each)) for name, each in setup.classes.items()}
    state = _State(
        version, setup.settings, entries, mixture.since, place.epoch, place.offset, deals, classes
    )
    return dict(msgspec.json.decode(msgspec.json.encode(state)))


def decode(state: Any, setup: Setup, mixture: Mixture, strict: bool) -> tuple[Mixture, Place, int]:
    """With the state's version. `mixture` has the weights that hold from now on."""
    saved = _parsed(state)
    _check_settings(saved, setup)
    if strict:
        _check_sources(saved, setup)
        _check_classes(saved, setup)
    elif any(_changes(source, setup.sources[name]) for name, source in saved.sources.items()):
        saved = _at_start_of_epoch(saved)  # Its place in the epoch means nothing here.
    absent = _Source({}, 0, 0, [0] * (len(saved.deals) + 1))
    entries = [saved.sources.get(name, absent) for name in setup.sources]
    pool: list[Counts] = list(zip(*(each.pool for each in entries), strict=False))
    deals = tuple(Deal(counts, *deal) for counts, deal in zip(pool[1:], saved.deals, strict=True))
    place = Place(saved.epoch, saved.offset, pool[0] if deals else (), deals)
    if place.offset > mixture.per_epoch:
        raise SchemaError(
            f"its offset is {place.offset}, past an epoch's {mixture.per_epoch} draws"
        )
    return _continued(mixture, saved, list(setup.sources)), place, saved.mds_feed


def _continued(mixture: Mixture, saved: _State, names: list[str]) -> Mixture:
    """The mixture that takes up each source where the saved one left it."""
    pairs = list(zip(names, mixture.ingredients, strict=True))
    kept = {name: (each, saved.sources[name]) for name, each in pairs if name in saved.sources}
    old = Mixture(
        [
            each._replace(laps=Laps(was.length, None), weight=was.weight)
            for each, was in kept.values()
        ],
        tuple(was.origin for _, was in kept.values()),
        saved.since,
    )
    have_same_lengths = all(each.laps.length == was.length for each, was in kept.values())
    if old.weights == mixture.weights and have_same_lengths:
        return replace(mixture, origin=old.origin, since=old.since)
    counts = dict(zip(kept, old.counts(saved.epoch, saved.offset), strict=True))
    for name, (each, was) in kept.items():
        if each.laps.length != was.length:  # Its laps are new ones, so it begins the next.
            counts[name] = ceil_divide(counts[name], max(1, was.length)) * each.laps.length
    origin = tuple(counts.get(name, 0) for name in names)
    return replace(mixture, origin=origin, since=(saved.epoch, saved.offset))


def _parsed(state: Any) -> _State:
    version = state.get("mds_feed") if isinstance(state, Mapping) else None
    if isinstance(version, int) and not 1 <= version <= VERSION:
        raise SchemaError(f"the state has version {version}", "use the release that saved it")
    try:
        saved = msgspec.convert(state, _State)
        if not saved.sources or {len(each.pool) for each in saved.sources.values()} != {
            len(saved.deals) + bool(saved.deals)
        }:
            raise msgspec.ValidationError("its sources do not fit its deals")
        for each in saved.sources.values():
            msgspec.convert(each.facts.get("length"), StoredCount)
    except msgspec.ValidationError as error:
        raise SchemaError(f"state must be what a Feed's state_dict() returned ({error})") from None
    return saved


def _is_between_epochs(saved: _State) -> bool:
    return not (saved.offset or saved.deals)


def _at_start_of_epoch(saved: _State) -> _State:
    sources = {name: msgspec.structs.replace(s, pool=[]) for name, s in saved.sources.items()}
    return msgspec.structs.replace(saved, sources=sources, offset=0, deals=[])


def _check_settings(saved: _State, setup: Setup) -> None:
    require_equal(saved.settings, setup.settings, ["shuffle", "seed"], "", _SAME)
    if not _is_between_epochs(saved):
        remedy = f"{_SAME}, or change these at the end of an epoch"
        require_equal(
            saved.settings, setup.settings, [*saved.settings | setup.settings], "", remedy
        )
    for name in saved.sources.keys() - setup.sources.keys():
        was = f"the source {name!r}" if name else "one set with no name"
        raise SchemaError(
            f"the state has {was}, which this feed lacks",
            f"keep it in data under the name {name!r}; a weight of 0 stops its draws",
        )


def _changes(source: _Source, facts: Facts) -> list[str]:
    """Those of the facts that an epoch's plan rests on which differ."""
    names = [name for name in source.facts | facts if name not in ("schema", VIEW)]
    return [name for name in names if source.facts.get(name) != facts.get(name)]


def _check_sources(saved: _State, setup: Setup) -> None:
    for name, source in saved.sources.items():
        facts, owner = setup.sources[name], f" of {name!r}" if name else ""
        fixed = _changes(source, facts)
        if _is_between_epochs(saved):
            fixed = ["length"] if facts["length"] < source.length else []
        remedy = f"{_SAME}, though at the end of an epoch a set may have grown; or {OVERRULE}"
        require_equal(source.facts, facts, ["schema", *fixed], owner, remedy)
        if source.rows and name in setup.rows:
            if not setup.rows[name].starts_with(source.rows):
                raise other_rows(owner)
        elif VIEW in source.facts and source.length == facts["length"]:
            view = setup.rows[name].view() if name in setup.rows else facts.get(VIEW)
            if view not in (None, source.facts[VIEW]):
                raise other_rows(owner)


def _check_classes(saved: _State, setup: Setup) -> None:
    for name, (count, digest) in saved.classes.items():
        if name in setup.classes and _digest(setup.classes[name][:count]) != digest:
            raise SchemaError(
                f"the classes of {name!r} would get other codes: {setup.classes[name]!r:.200}",
                f"list the sets in the order that they had, and new ones last; or {OVERRULE}",
            )


def _digest(classes: Classes) -> str:
    return xxhash.xxh3_64_hexdigest(messagepack.canonical(list(classes)))


def require_equal(saved: Facts, own: Facts, names: list[str], owner: str, remedy: str) -> None:
    if differences := [
        f"{name}{owner} is {saved.get(name)!r:.60} in the state, but {own.get(name)!r:.60} here"
        for name in names
        if saved.get(name) != own.get(name)
    ]:
        raise SchemaError("; ".join(differences), remedy)
