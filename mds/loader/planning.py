"""From the options of `Feed` that decide the order to a bookmark before the first batch."""

import math
import sys
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import xxhash

from mds.base.errors import ArgumentError, SchemaError, concerning, warn
from mds.core.dtypes import Ints
from mds.core.rows import offsets_of
from mds.loader.batching import Shuffle, mean_row_bytes, windows_of
from mds.loader.bookmark import Bookmark
from mds.loader.shapes import Shapes, require_ragged
from mds.loader.state import Facts, Setup
from mds.ops import row_lengths
from mds.ops.columns import row_values
from mds.ops.distinct import first_rows
from mds.ops.identity import SourceRows, digest_of_integers
from mds.sampling.plans.laps import BalancedLaps, BlockLaps, Laps
from mds.sampling.plans.mixture import Ingredient, Mixture
from mds.sampling.plans.plan import InOrder, Last, Plan
from mds.sampling.plans.pools import Pooled
from mds.sampling.plans.quotas import MOST_POOL_ROWS
from mds.sources.base import Source
from mds.sources.compare import schema_digest

# Weights become integers that add up to about this.
_ALL_WEIGHT = 1 << 36


class Order(NamedTuple):
    batch_size: int | None
    max_tokens: Mapping[str, int]
    shuffle: Shuffle
    seed: int
    weights: Mapping[str, float] | None
    balance: Any
    bucket_by: Any
    last: Last
    window_bytes: int

    def bookmark(self, sources: Mapping[str, Source], whole: Source, shapes: Shapes) -> Bookmark:
        """`whole` is the merge of the sources."""
        self._check()
        starts = offsets_of([source.length for source in sources.values()]).tolist()
        spans = dict(zip(sources, map(slice, starts, starts[1:]), strict=True))
        plan, settings, by_row = self._plan(whole, shapes)
        if self.balance is not None:
            by_row["balance"] = _groups(whole, self.balance)
        weights, ingredients, facts = self._weights(sources), [], dict[str, Facts]()
        for name in sorted(sources):  # So that the order of a dict decides nothing.
            own = {what: values[spans[name]] for what, values in by_row.items()}
            if "balance" in own:
                own["balance"] = _numbered(own["balance"], name, weights[name])
            laps = self._laps(name, sources[name], own.get("balance"))
            ingredients.append(Ingredient(laps, spans[name].start, weights[name]))
            facts[name] = {
                "length": sources[name].length,
                "schema": schema_digest(sources[name].schema)[:16],
            }
            facts[name] |= {what: digest_of_integers(values) for what, values in own.items()}
            if isinstance(laps, BlockLaps):
                facts[name]["window"] = list(laps.windows)
        settings |= {"shuffle": self.shuffle, "seed": self.seed}
        rows = {name: SourceRows(source) for name, source in sources.items()}
        classes = {f.name: f.classes for f in whole.schema.fields if f.classes}
        mixture = Mixture(ingredients, (0,) * len(ingredients))
        return Bookmark(plan, mixture, Setup(settings, facts, rows, classes))

    def _check(self) -> None:
        if not (self.batch_size or self.max_tokens):
            raise ArgumentError("a Feed needs the size of a batch", "give batch_size or max_tokens")
        if self.last == "fill" and not (self.weights is None and self.balance is None):
            raise ArgumentError(
                'last="fill" gives each row exactly once, which weights and balance do not',
                "leave one out",
            )

    def _weights(self, sources: Mapping[str, Source]) -> dict[str, int]:
        if self.weights is None:
            return {name: source.length for name, source in sources.items()}
        if self.weights.keys() != sources.keys():
            raise SchemaError(
                f"weights names {list(self.weights)}, but the sets are {list(sources)}",
                "give data as a dict, and a weight for each of its names",
            )
        if not 0 < sum(self.weights.values()) < math.inf:
            raise SchemaError(
                f"weights add up to {sum(self.weights.values())}", "give finite ones, not all 0"
            )
        for name, source in sources.items():
            if self.weights[name] and not source.length:
                raise SchemaError(f"weights: the set {name!r} is empty", "give it the weight 0")
        exact = {name: Fraction(float(weight)) for name, weight in self.weights.items()}
        return {
            name: round(each * _ALL_WEIGHT / sum(exact.values())) for name, each in exact.items()
        }

    def _laps(self, name: str, source: Source, groups: Ints | None) -> Laps:
        key = xxhash.xxh3_64_intdigest(name.encode(), self.seed) >> 1 if self.shuffle else None
        if groups is not None:
            return BalancedLaps(groups, key)
        if windows := windows_of(source, self.shuffle, self.window_bytes):
            return BlockLaps(source.length, key, windows)
        return Laps(source.length, key)

    def _plan(self, whole: Source, shapes: Shapes) -> tuple[Plan, Facts, dict[str, Ints]]:
        """With what a state must agree on: settings, and numbers for each row."""
        if self.bucket_by is None and not self.max_tokens:
            assert self.batch_size
            return InOrder(self.last, self.batch_size, rotates=True), {}, {}
        require_ragged(whole.schema, self.max_tokens, "max_tokens")
        widths = {
            name: shapes.widths(name, shapes.lengths(whole, name))
            for name in sorted(self.max_tokens)
        }
        if self.bucket_by is None:
            lengths = next(iter(widths.values()))
        elif isinstance(self.bucket_by, str) and self.bucket_by in whole.schema:
            lengths = shapes.lengths(whole, self.bucket_by)
            if shapes.pad.get(self.bucket_by) is True:  # Rows of one width may as well mix.
                lengths = shapes.widths(self.bucket_by, lengths)
        else:
            lengths = row_lengths.lengths(whole, self.bucket_by)
        capacities = self._capacities(widths) if widths else int(self.batch_size or 0)
        is_by_blocks = self.shuffle == "blocks"
        most_rows = self.window_bytes // mean_row_bytes(whole) + 1 if is_by_blocks else None
        plan = Pooled(
            self.last,
            capacities,
            self.seed if self.shuffle else None,
            most_rows,
            keeps_order=not self.shuffle and self.bucket_by is None,
            lengths=lengths,
            rotates=True,
        )
        settings = {
            "batch_size": self.batch_size,
            "max_tokens": dict(self.max_tokens),
            "last": self.last,
        }
        by_row = {f"widths in {name!r}": each for name, each in widths.items()}
        return plan, settings, by_row if self.bucket_by is None else by_row | {"bucket_by": lengths}

    def _capacities(self, widths: Mapping[str, Ints]) -> Ints:
        capacities: Any = min(self.batch_size or MOST_POOL_ROWS, MOST_POOL_ROWS)
        for name, own in widths.items():
            if (is_long := own > (budget := self.max_tokens[name])).any():
                raise SchemaError(
                    f"max_tokens: row {is_long.argmax()} takes {own[is_long][0]:,} steps in "
                    f"{name!r}, past the budget "
                    f"of {budget:,} ({is_long.sum():,} of {len(own):,} rows do)",
                    "raise the budget, crop the field, or leave such rows out with filter",
                )
            capacities = np.minimum(capacities, min(budget, sys.maxsize) // np.maximum(own, 1))
        return np.asarray(capacities)


def _groups(source: Source, column: Any) -> Ints:
    with concerning("balance"):
        values = row_values(source, column)
        has_value = values.has_value(range(source.length))
        if not has_value.all():
            warn(
                f"balance: {(~has_value).sum():,} of {source.length:,} rows have no value, and are "
                "never drawn"
            )
        return np.where(has_value, first_rows(values), -1)


def _numbered(groups: Ints, name: str, weight: int) -> Ints:
    """From 0, in the order in which this source has them, whatever the other sources hold."""
    if weight and not (groups >= 0).any():
        raise SchemaError(
            f"balance: no row{f' of {name!r}' * bool(name)} has a value", "name another column"
        )
    values, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    codes = np.where(values < 0, -1, firsts).argsort().argsort() - int((values < 0).any())
    numbered: Ints = codes[inverse]
    return numbered
