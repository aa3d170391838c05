"""From the user's options to a plan, and to the facts that a state must agree on."""

import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash

from mds.base.errors import ArgumentError, SchemaError, concerning, warn
from mds.core.dtypes import Ints
from mds.core.schema import FieldSchema
from mds.loader.shapes import Shapes, fields_with_steps, require_ragged
from mds.loader.state import STRIPS, Description, Facts
from mds.loader.strips import Strips
from mds.loader.tracker import Tracker
from mds.ops import row_lengths
from mds.ops.columns import row_values
from mds.ops.distinct import first_rows
from mds.ops.row_records import digest_of_integers
from mds.sampling.plans.mixture import Mixture, WeightedSource
from mds.sampling.plans.plan import Last, Plan, SequentialPlan
from mds.sampling.plans.pools import MOST_POOL_ROWS, PooledPlan
from mds.sampling.plans.source_orders import BalancedOrder, SourceOrder, StripOrder
from mds.sampling.plans.windows import WindowPlan
from mds.sources.base import Source
from mds.sources.memory import Memory

Shuffle: TypeAlias = bool | Literal["blocks"]
_LengthsOf: TypeAlias = Callable[[str], Ints]
"""For a field's name, the steps of each row once it is cropped."""

# A quarter of the default cache, since a window also touches part of a block at each end of each
# strip, in every column.
WINDOW_BYTES = 64 << 20
# Weights become integers that add up to about this.
_TOTAL_WEIGHT = 1 << 36


class EngineOptions(NamedTuple):
    """As `Feed` documents them. Those that `batches` lacks have defaults."""

    batch_size: int | None
    shuffle: Shuffle
    seed: int
    last: Last
    pad: bool | Mapping[str, int | bool]
    bucket_by: Any
    window_bytes: int
    max_tokens: Mapping[str, int] = {}
    weights: Mapping[str, float] | None = None
    balance: Any = None
    crop: Mapping[str, int] = {}
    pad_multiple: int = 1
    transform: "Callable[[Memory, np.random.Generator], Any] | None" = None
    on_damage: Literal["error", "mask"] = "error"
    weigh_by: str | None = None
    with_rows: bool = False


def tracker(
    sources: Mapping[str, Source], whole: Source, shapes: Shapes, options: EngineOptions
) -> Tracker:
    """A tracker before the first batch. `whole` is the merge of the sources."""
    # Several options may need a field's lengths, and each read of them may be a download.
    lengths_of = cache(partial(shapes.lengths, whole))
    _check_fixed_widths(shapes, lengths_of)
    _check(options)
    lengths = [source.length for source in sources.values()]
    spans = dict(
        zip(sources, starmap(slice, pairwise(accumulate(lengths, initial=0))), strict=True)
    )
    weights, strips, groups = _weights(sources, options.weights), {}, {}
    if options.shuffle == "blocks":
        strips = {name: Strips.of(each, options.window_bytes) for name, each in sources.items()}
    if options.balance is not None:
        found = _groups(whole, options.balance)
        groups = {name: _renumbered(found[spans[name]], name, weights[name]) for name in sources}
    orders = {
        name: _order(name, source.length, groups.get(name), strips.get(name), options)
        for name, source in sources.items()
    }
    if options.weigh_by is not None:
        (field,) = fields_with_steps(whole.schema, [options.weigh_by], "weigh_by")
        if options.weights is not None:
            steps = _steps_of_rows(whole, shapes, lengths_of, field)
            means = {n: _mean_steps(steps[spans[n]], orders[n], n) for n in sources if weights[n]}
            weights = _weights(sources, {n: weights[n] / means.get(n, 1) for n in sources})
    window_rows = _window_rows(strips, weights, options)
    plan, settings, by_row = _plan(whole, shapes, lengths_of, window_rows, options)
    mixed, facts = [], {}
    for name in sorted(sources):  # So that the order of a dict decides nothing.
        own = {what: values[spans[name]] for what, values in by_row.items()}
        mixed.append(WeightedSource(orders[name], spans[name].start, weights[name]))
        facts[name] = _facts(orders[name], own | ({"balance": groups[name]} if groups else {}))
    settings |= {"shuffle": options.shuffle, "seed": options.seed}
    description = Description(settings, facts, sources, whole.schema)
    return Tracker(plan, Mixture(mixed, (0,) * len(mixed)), description)


def reseeded(old: Tracker, seed: int) -> Tracker:
    """The tracker that the same shuffled options would give with this seed. It reads nothing."""
    plan = replace(old.plan, seed=seed) if isinstance(old.plan, PooledPlan) else old.plan
    mixed = [
        each._replace(order=replace(each.order, seed=_seed_of_source(name, seed)))
        for name, each in zip(old.description.plan_facts, old.mixture.sources, strict=True)
    ]
    description = replace(old.description, settings=old.description.settings | {"seed": seed})
    return Tracker(plan, Mixture(mixed, (0,) * len(mixed)), description)


def _window_rows(
    strips: Mapping[str, Strips], weights: Mapping[str, int], options: EngineOptions
) -> int | None:
    """How many draws of the mix fit a window. None unless it is shuffled by blocks."""
    if not strips:
        return None
    total = sum(weights[name] * each.row_bytes for name, each in strips.items())
    return options.window_bytes // max(1, total // max(1, sum(weights.values()))) + 1


def _steps_of_rows(
    whole: Source, shapes: Shapes, lengths_of: _LengthsOf, field: FieldSchema
) -> Ints:
    if field.depth or field.masks_steps:
        return lengths_of(field.name)
    return np.full(whole.length, min(field.steps, shapes.crop.get(field.name, field.steps)))


def _mean_steps(steps: Ints, order: SourceOrder, name: str) -> float:
    chances = order.chances()
    mean = int(steps.sum()) / len(steps) if chances is None else math.fsum(steps * chances)
    if not mean:
        raise SchemaError(f"weigh_by: the set {name!r} has no steps", "give it the weight 0")
    return mean


def _check_fixed_widths(shapes: Shapes, lengths_of: _LengthsOf) -> None:
    for name in filter(shapes.is_fixed, shapes.pad):
        lengths, width = lengths_of(name), shapes.pad[name]
        if (is_long := lengths > width).any():
            raise SchemaError(
                f"pad: row {is_long.argmax()} has {lengths[is_long][0]} steps in {name!r}, "
                f"more than {width}",
                "give a greater width, or crop it",
            )


def _check(options: EngineOptions) -> None:
    if not (options.batch_size or options.max_tokens):
        raise ArgumentError("a Feed needs the size of a batch", "give batch_size or max_tokens")
    is_weighted = not (options.weights is None and options.balance is None)
    if options.last in ("fill", "keep") and is_weighted:
        raise ArgumentError(
            f'last="{options.last}" gives each row exactly once, which weights and balance do not',
            "leave one out",
        )


def _weights(sources: Mapping[str, Source], given: Mapping[str, float] | None) -> dict[str, int]:
    if given is None:
        return {name: source.length for name, source in sources.items()}
    if given.keys() != sources.keys():
        raise SchemaError(
            f"weights names {list(given)}, but the sets are {list(sources)}",
            "give data as a dict, and a weight for each of its names",
        )
    if not 0 < sum(given.values()) < math.inf:
        raise SchemaError(f"weights add up to {sum(given.values())}", "give finite ones, not all 0")
    for name, source in sources.items():
        if given[name] and not source.length:
            raise SchemaError(f"weights: the set {name!r} is empty", "give it the weight 0")
    exact = {name: Fraction(float(weight)) for name, weight in given.items()}
    return {name: round(each * _TOTAL_WEIGHT / sum(exact.values())) for name, each in exact.items()}


def _seed_of_source(name: str, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(), seed) >> 1


def _order(
    name: str, length: int, groups: Ints | None, strips: Strips | None, options: EngineOptions
) -> SourceOrder:
    seed = _seed_of_source(name, options.seed) if options.shuffle else None
    if groups is not None:
        return BalancedOrder.of(groups, seed)
    if strips:
        return StripOrder(length, seed, strips.rows, stretch=strips.stretch)
    return SourceOrder(length, seed)


def _facts(order: SourceOrder, by_row: Mapping[str, Ints]) -> Facts:
    facts: Facts = {"length": order.length}
    facts |= {what: digest_of_integers(values) for what, values in by_row.items()}
    if isinstance(order, StripOrder):
        strips = order.strips
        facts[STRIPS] = strips if isinstance(strips, int) else digest_of_integers(strips)
    return facts


def _plan(
    whole: Source,
    shapes: Shapes,
    lengths_of: _LengthsOf,
    window_rows: int | None,
    options: EngineOptions,
) -> tuple[Plan, Facts, dict[str, Ints]]:
    """The plan, and what a state must agree on: its settings, and its numbers for each row."""
    batch_size, max_tokens, bucket_by = options.batch_size, options.max_tokens, options.bucket_by
    has_windows = window_rows and options.balance is None  # Balanced rows come from anywhere.
    seed = options.seed if options.shuffle else None
    if bucket_by is None and not max_tokens:
        assert batch_size
        if not has_windows:
            return SequentialPlan(options.last, batch_size), {}, {}
        no_lengths = np.empty(0, np.int64)
        plan = WindowPlan(options.last, batch_size, no_lengths, seed, window_rows, keeps_order=True)
        return plan, {"last": options.last}, {}
    require_ragged(whole.schema, max_tokens, "max_tokens")
    widths = {name: shapes.widths(name, lengths_of(name)) for name in sorted(max_tokens)}
    by_row = {f"widths in {name!r}": each for name, each in widths.items()}
    if bucket_by is None:
        lengths = next(iter(widths.values()))
    else:
        lengths = by_row["bucket_by"] = _bucket_lengths(whole, shapes, lengths_of, bucket_by)
    pooled = (WindowPlan if has_windows else PooledPlan)(
        options.last,
        _capacities(widths, options) if widths else int(batch_size or 0),
        lengths,
        seed,
        most_rows=window_rows,
        keeps_order=not options.shuffle and bucket_by is None,
    )
    settings = {"batch_size": batch_size, "max_tokens": dict(max_tokens), "last": options.last}
    return pooled, settings, by_row


def _bucket_lengths(whole: Source, shapes: Shapes, lengths_of: _LengthsOf, bucket_by: Any) -> Ints:
    if not (isinstance(bucket_by, str) and bucket_by in whole.schema):
        return row_lengths.lengths(whole, bucket_by)
    lengths = lengths_of(bucket_by)
    if shapes.pad.get(bucket_by) is True:  # Rows that are padded to one width may as well mix.
        lengths = shapes.widths(bucket_by, lengths)
    return lengths


def _capacities(widths: Mapping[str, Ints], options: EngineOptions) -> Ints:
    """For each row, the most rows that a batch which holds it may have."""
    capacities: Any = min(options.batch_size or MOST_POOL_ROWS, MOST_POOL_ROWS)
    for name, own in widths.items():
        if (is_long := own > (budget := options.max_tokens[name])).any():
            raise SchemaError(
                f"max_tokens: row {is_long.argmax()} takes {own[is_long][0]:,} steps in {name!r}, "
                f"past the budget of {budget:,} ({is_long.sum():,} of {len(own):,} rows do)",
                "raise the budget, crop the field, or leave such rows out with filter",
            )
        capacities = np.minimum(capacities, min(budget, sys.maxsize) // np.maximum(own, 1))
    return np.asarray(capacities)


def _groups(source: Source, column: Any) -> Ints:
    """For each row, a number that rows of equal value share, or -1 if it has no value."""
    with concerning("balance"):
        values = row_values(source, column)
        has_value = values.has_value(range(source.length))
        if not has_value.all():
            warn(
                f"balance: {(~has_value).sum():,} of {source.length:,} rows have no value, and are "
                "never drawn"
            )
        return np.where(has_value, first_rows(values), -1)


def _renumbered(groups: Ints, name: str, weight: int) -> Ints:
    """One source's groups from 0, in order of appearance, so that other sources change nothing."""
    if weight and not (groups >= 0).any():
        raise SchemaError(
            f"balance: no row{f' of {name!r}' * bool(name)} has a value", "name another column"
        )
    values, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    codes = np.where(values < 0, -1, firsts).argsort().argsort() - int((values < 0).any())
    numbered: Ints = codes[inverse]
    return numbered
