"""A feed's place as plain JSON, and going on from one under other weights and sources."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeAlias

import msgspec

from mds.core.errors import SchemaError, warn
from mds.sampling.feeding.mixture import Counts, Mixture
from mds.sampling.feeding.plan import Deal, Place

VERSION = 1
"""Raise it with any change to an order, so that older states are refused and not misread."""

Facts: TypeAlias = dict[str, Any]
"""What a state must agree on, by the names that a message gives."""
VIEW = "view"
"""A digest of a view's row numbers. It may differ, as equal rows can be chosen in another way."""
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_SEED_THEM = "give split, shuffle and sample a seed"


class _Source(msgspec.Struct):
    facts: Facts
    weight: _Count
    origin: int
    pool: list[int]
    """Its count at the open pool's start, and at each deal."""


class _State(msgspec.Struct):
    mds_feed: int
    settings: Facts
    sources: dict[str, _Source]
    since: tuple[int, int]
    epoch: _Count
    offset: _Count
    deals: list[tuple[Annotated[int, msgspec.Meta(ge=1)], _Count, _Count]]


def encode(
    settings: Facts, sources: Mapping[str, Facts], mixture: Mixture, place: Place
) -> dict[str, Any]:
    pool = [place.pool_start, *(deal.counts for deal in place.deals)] if place.deals else []
    entries = {
        name: _Source(facts, mixture.weights[n], mixture.origin[n], [counts[n] for counts in pool])
        for n, (name, facts) in enumerate(sources.items())
    }
    deals = [(deal.world_size, deal.steps, deal.done) for deal in place.deals]
    state = _State(VERSION, settings, entries, mixture.since, place.epoch, place.offset, deals)
    return dict(msgspec.json.decode(msgspec.json.encode(state)))


def decode(
    state: Any, settings: Facts, sources: Mapping[str, Facts], mixture: Mixture
) -> tuple[Mixture, Place]:
    """`mixture` has the weights that hold from now on."""
    saved = _parsed(state)
    _require_equal(saved.settings, settings, "")
    for name, source in saved.sources.items():
        if name not in sources:
            was = f"the source {name!r}" if name else "one set with no name"
            raise SchemaError(
                f"the state has {was}, which this feed lacks",
                f"keep it in data under the name {name!r}; a weight of 0 stops its draws",
            )
        _require_equal(source.facts, sources[name], owner := f" of {name!r}" if name else "")
        if (view := source.facts.get(VIEW)) and view != sources[name].get(VIEW, view):
            warn(
                f"the rows{owner} were chosen otherwise when the state was saved, so some may be "
                "repeated or skipped, or have moved between training and test sets",
                _SEED_THEM,
            )
    absent = _Source({}, 0, 0, [0] * (len(saved.deals) + 1))
    entries = [saved.sources.get(name, absent) for name in sources]
    pool: list[Counts] = list(zip(*(each.pool for each in entries), strict=False))
    deals = tuple(Deal(counts, *deal) for counts, deal in zip(pool[1:], saved.deals, strict=True))
    place = Place(saved.epoch, saved.offset, pool[0] if deals else (), deals)
    if place.offset > mixture.per_epoch:
        raise SchemaError(
            f"its offset is {place.offset}, past an epoch's {mixture.per_epoch} draws"
        )
    kept = [
        i._replace(weight=e.weight)
        for i, e in zip(mixture.ingredients, entries, strict=True)
        if e is not absent
    ]
    old = Mixture(kept, tuple(each.origin for each in entries if each is not absent), saved.since)
    if old.weights == mixture.weights:
        return replace(mixture, origin=old.origin, since=old.since), place
    counts = iter(old.counts(place.epoch, place.offset))
    origin = tuple(0 if each is absent else next(counts) for each in entries)
    return replace(mixture, origin=origin, since=(place.epoch, place.offset)), place


def _parsed(state: Any) -> _State:
    version = state.get("mds_feed") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version != VERSION:
        raise SchemaError(f"the state has version {version}", "use the release that saved it")
    try:
        saved = msgspec.convert(state, _State)
        if not saved.sources or {len(each.pool) for each in saved.sources.values()} != {
            len(saved.deals) + bool(saved.deals)
        }:
            raise msgspec.ValidationError("its sources do not fit its deals")
    except msgspec.ValidationError as error:
        raise SchemaError(f"state must be what a Feed's state_dict() returned ({error})") from None
    return saved


def _require_equal(saved: Facts, own: Facts, owner: str) -> None:
    if differences := [
        f"{name}{owner} is {saved.get(name)!r:.60} in the state, but {own.get(name)!r:.60} here"
        for name in {**saved, **own}
        if name != VIEW and saved.get(name) != own.get(name)
    ]:
        raise SchemaError("; ".join(differences), f"use the same sets and settings; {_SEED_THEM}")
