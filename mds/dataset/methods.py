"""The methods that look up, choose, combine and reshape the rows of a set."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self, cast, overload

import numpy as np

from mds.base.arguments import OWN_CHECK, Bounds, Count, Names, Positive, Seed, checked, listed
from mds.base.progress import Progress
from mds.core.dtypes import Array, Ints
from mds.core.generics import V
from mds.core.merge.attrs import DropAttrs
from mds.core.rows import Rows, to_rows
from mds.dataset.contents import Contents
from mds.ops import building, finding, reading, selecting, splitting, statistics
from mds.ops.building import KEEP
from mds.ops.views import conforming, joining, packed
from mds.ops.views.packed import Overlong
from mds.sampling import orders
from mds.sources.base import Source
from mds.sources.flattening import flatten_if_deep


class Operations(Contents[V]):
    """A `column` is a field, else a metadata key; an array may stand in its place.

    A row has no value if its per-example mask is zero or its class code negative.
    """

    _described_as = "a MultiDataSet or a LazyDataSet"

    @abstractmethod
    def _selected(self, rows: Rows) -> Self: ...

    @abstractmethod
    def _derived(self, source: Source) -> Self:
        """A set of this kind with the source's rows."""

    def _view(self, source: Source) -> Self:
        """As `_derived`, for a view on top of this set's source."""
        return self._derived(flatten_if_deep(source))

    def select(self, rows: Any) -> Self:
        """As `self[rows]`, but a lazy set stays lazy."""
        chosen = to_rows(rows, len(self))
        return self._selected(chosen if isinstance(chosen, range) else chosen.copy())

    @checked
    def shuffle(self, seed: Seed | None = None) -> Self:
        """The examples in a random order. `None` draws a seed."""
        return self._selected(orders.permutation(len(self), orders.to_seed(seed)))

    @checked
    def sample(self, n: Count, *, seed: Seed | None = None, replace: bool = False) -> Self:
        """`n` random examples."""
        return self._selected(orders.sample(len(self), n, orders.to_seed(seed), replace))

    @checked
    def split(
        self,
        sizes: Annotated[Sequence[float], OWN_CHECK],
        *,
        shuffle: bool = True,
        seed: Seed | None = 0,
        stratify: Any = None,
        group: Any = None,
        progress: Progress | None = None,
    ) -> tuple[Self, ...]:
        """Disjoint sets that cover this one. Each keeps its rows in their present order.

        Args:
            sizes: Counts, or fractions that add up to 1.
            shuffle: Whether rows go to their parts at random.
            seed: The same seed gives the same parts on any machine. `None` draws one.
            stratify: A field's name, a metadata key or an array, whose values every part gets in
                the same proportions.
            group: Likewise; rows with one value stay together, which makes sizes approximate.
        """
        parts = splitting.split_rows(self._source, sizes, shuffle, seed, stratify, group, progress)
        return tuple(map(self._selected, parts))

    @checked
    def column(self, name: Any, *, progress: Progress | None = None) -> Array:
        """A column as an array, with class names for codes, and masked where it has no value.

        A ragged field gives a `Ragged`, which type checkers are not told.
        """
        return cast(Array, reading.column(self._source, name, progress))

    @overload
    def find(
        self,
        column: Any,
        keys: str | bytes | float | np.generic,
        *,
        progress: Progress | None = None,
    ) -> int: ...
    @overload
    def find(
        self, column: Any, keys: Iterable[Any], *, progress: Progress | None = None
    ) -> Ints: ...
    @overload
    def find(self, column: Any, keys: object, *, progress: Progress | None = None) -> int: ...
    @checked
    def find(self, column: Any, keys: Any, *, progress: Progress | None = None) -> Any:
        """The row of each key, or of one. No key may be missing or repeated in the column."""
        return finding.find(self._source, column, keys, progress)

    @checked
    def sort(self, by: Any, *, descending: bool = False, progress: Progress | None = None) -> Self:
        """In a stable order of a column, with missing values last. A sequence sorts by length."""
        return self._selected(selecting.sorted_rows(self._source, by, descending, progress))

    @checked
    def unique(self, by: Any = None, *, progress: Progress | None = None) -> Self:
        """The first row of each value of a column, or of each example without its metadata."""
        return self._selected(selecting.unique_rows(self._source, by, progress))

    def replace(
        self,
        *,
        features: Any = KEEP,
        labels: Any = KEEP,
        features_masks: Any = KEEP,
        labels_masks: Any = KEEP,
        metadata: Any = KEEP,
        attrs: Any = KEEP,
    ) -> Self:
        """A set with the named entries replaced or added. `None` removes; what is left out stays.

        A bare array keeps the mask and options of the field it replaces; a `Field` brings its own.
        The nulls of a list or of a table's column take the place of a per-example mask.
        """
        arrays, masks = (
            building.by_role(features, labels),
            building.by_role(features_masks, labels_masks),
        )
        return self._view(building.rebuild(self._source, arrays, masks, metadata, attrs))

    @checked
    def rename(self, names: Mapping[str, str]) -> Self:
        """With new names for fields, given as `{old: new}`."""
        return self._view(joining.renamed(self._source, names))

    @checked
    def join(
        self,
        other: Operations[Any],
        *,
        on: Any = None,
        missing: joining.Missing = "error",
        drop_attrs: DropAttrs = False,
        progress: Progress | None = None,
    ) -> Self:
        """Both sets' fields side by side, with this set's order and metadata.

        Args:
            on: The column whose keys match the rows, or a tuple of one for each set. By default,
                their positions do, and a column that both sets have must be equal.
            missing: A row whose key `other` lacks is an `"error"`; or `"mask"` or `"drop"` it.
            drop_attrs: As in `open`.
        """
        return self._view(
            joining.joined(self._source, other._source, on, missing, drop_attrs, progress)
        )

    @checked
    def conform(self, like: Operations[Any], *, progress: Progress | None = None) -> Self:
        """The same examples under another set's class codes and dtypes."""
        return self._view(conforming.conformed(self._source, like._source.schema, progress))

    @checked
    def folds(
        self,
        k: Annotated[int, Bounds(2)],
        *,
        seed: Seed | None = 0,
        stratify: Any = None,
        group: Any = None,
        progress: Progress | None = None,
    ) -> Sequence[tuple[Self, Self]]:
        """`k` pairs of a training and a test set. Each row is tested once. See `split`."""
        tests = splitting.fold_rows(self._source, k, seed, stratify, group, progress)
        return splitting.Folds(tests, self._selected)

    @checked
    def packed(
        self,
        fields: Names,
        length: Positive,
        *,
        overlong: Overlong = "error",
        progress: Progress | None = None,
    ) -> Self:
        """These ragged fields packed into masked rows, with `position_ids` and `segment_ids`.

        Args:
            overlong: A sequence past `length` is an `"error"`; or `"split"` or `"truncate"` it.
        """
        return self._view(packed.packed(self._source, listed(fields), length, overlong, progress))

    @checked
    def stats(
        self, name: Any, *, axis: statistics.Axes = None, progress: Progress | None = None
    ) -> statistics.Stats:
        """The count, mean, std, min and max of a column's valid values, over examples and steps.

        Args:
            axis: Pool these axes instead.
        """
        return statistics.column_stats(self._source, name, axis, progress)
