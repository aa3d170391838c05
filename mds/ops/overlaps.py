"""Refusing a split that would put a step into two parts, by way of windows that overlap."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import Ints
from mds.core.rows import Rows, as_array, as_index
from mds.ops.views.windows import Windows
from mds.sources.base import Source
from mds.sources.merging import Concat
from mds.sources.selection import ChosenRows

_OVERLAP = "these windows overlap, so steps of one part would be in another too"


def require_no_shared_step(source: Source, parts: Sequence[Rows]) -> None:
    if not _has_overlaps(source):
        return
    part_of = np.empty(source.length, np.int64)
    for number, rows in enumerate(parts):
        part_of[as_index(rows)] = number
    if _shares_steps(source, part_of):
        raise SchemaError(
            _OVERLAP,
            "cut the series in time with split_steps before windows, or keep each series in "
            "one part with group=",
        )


def require_own_steps(source: Source) -> None:
    """For a cut within each row: a late step of one window is an early step of the next."""
    if _has_overlaps(source) and _shares_steps(source, np.arange(source.length)):
        raise SchemaError(_OVERLAP, "call split_steps before windows")


def _shares_steps(source: Source, part_of: Ints) -> bool:
    found = defaultdict[Windows, list[tuple[Ints, Ints]]](list)
    waiting = [(source, np.arange(source.length), part_of)]
    while waiting:
        view, rows, owners = waiting.pop()
        if isinstance(view, Windows) and view.overlaps:
            found[view].append((rows, owners))
        below = (each for each in _below(view, rows) if _has_overlaps(each[0]))
        waiting += [(child, as_array(own), owners[as_index(at)]) for child, own, at in below]
    for view, pairs in found.items():
        rows, owners = map(np.concatenate, zip(*pairs, strict=True))
        order = rows.argsort(kind="stable")
        if (view.shares_steps_with_next(rows[order]) & (np.diff(owners[order]) != 0)).any():
            return True
    return False


def _has_overlaps(source: Source) -> bool:
    return any(isinstance(each, Windows) and each.overlaps for each in source.walk())


def _below(view: Source, rows: Ints) -> list[tuple[Source, Rows, Rows]]:
    """The children that these rows come from, their rows there, and which of ours those are."""
    everything = range(len(rows))
    if isinstance(view, Concat):
        return list(view.sub_reads(rows))
    if isinstance(view, ChosenRows | Windows):
        return [(view.children()[0], view.rows_below(rows), everything)]
    return [(child, rows, everything) for child in view.children() if child.length == view.length]
