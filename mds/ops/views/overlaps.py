"""Refusing a split that would put a step into two parts, by way of windows that overlap.

Lazy windows tell which steps they have. Those that were loaded, saved or mapped are plain rows with
a `WindowMark`. If it allows overlaps, any two that may be of one series are taken to share a step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mds.base.errors import SchemaError
from mds.core.dtypes import Ints
from mds.core.merge.window_mark import WINDOWS, mark_of, may_share_steps, series_columns
from mds.core.rows import Rows, as_array, as_index
from mds.ops.distinct import first_alike
from mds.ops.identity import version_of
from mds.ops.views.windows import Windows
from mds.sources.base import Source
from mds.sources.merging import Concat
from mds.sources.selection import ChosenRows
from mds.sources.side_by_side import with_schema

_SHARED = "these windows overlap, so steps of one part would be in another too"
_UNKNOWN = (
    "these windows may overlap, and since they were loaded, saved or mapped, it cannot be told "
    "which of them share steps"
)
_OVERRULE = (
    f"if you know that the parts share none, first use .replace(attrs={{{WINDOWS!r}: None}})"
)


def require_no_shared_step(source: Source, parts: Sequence[Rows], is_grouped: bool) -> None:
    if not _may_overlap(source):
        return
    part_of = np.empty(source.length, np.int64)
    for number, rows in enumerate(parts):
        part_of[as_index(rows)] = number
    uses = list(_uses_in(source))
    remedy = (
        "cut the series in time with split_steps before windows, or keep each series in one part "
        "with group="
    )
    if _shares_steps(uses, part_of):
        raise SchemaError(_SHARED, remedy)
    if _is_traced(source, uses):
        return
    firsts = _first_of_series(source) if is_grouped else np.zeros_like(part_of)
    if (part_of != part_of[firsts]).any():
        if names := list(filter(None, series_columns(source.schema))):
            remedy = f"{remedy} and one of {names!r:.200}"
        elif is_grouped:
            remedy = "cut the series in time with split_steps before windows, or split them first"
        raise SchemaError(_UNKNOWN, f"{remedy}; {_OVERRULE}")


def require_own_steps(source: Source) -> None:
    """For a cut within each row: a late step of one window is an early step of the next."""
    if not _may_overlap(source):
        return
    uses, remedy = list(_uses_in(source)), "call split_steps before windows"
    if _shares_steps(uses, np.arange(source.length)):
        raise SchemaError(_SHARED, remedy)
    if source.length > 1 and not _is_traced(source, uses):
        raise SchemaError(_UNKNOWN, f"{remedy}; {_OVERRULE}")


def marked_if_shared(merge: Source) -> Source:
    """Windows that were cut alike may be the same ones twice, which only their views can tell."""
    if not ((mark := mark_of(merge.schema)) and mark.cut):
        return merge
    # A horizon is a view of its own, which starts at a later step.
    views = (each for each in merge.walk() if isinstance(each, Windows) and not each.offset)
    cut = [(_series_of(view), *view.names) for view in views]
    is_shared = len(set(cut)) < len(cut)
    return with_schema(merge, mark._replace(cut=None).put_on(merge.schema)) if is_shared else merge


def _series_of(view: Windows) -> object:
    (series,) = view.children()
    return version_of(series) or series  # One file may have been opened twice.


def _may_overlap(source: Source) -> bool:
    return may_share_steps(source.schema) or _has_windows(source)


def _has_windows(source: Source) -> bool:
    return any(isinstance(each, Windows) for each in source.walk())


class _Uses(NamedTuple):
    """The rows at `positions` are these `rows` of a view of windows."""

    view: Windows
    rows: Ints
    positions: Ints


def _uses_in(source: Source) -> Iterator[_Uses]:
    everything = np.arange(source.length)
    waiting = [(source, everything, everything)]
    while waiting:
        view, rows, positions = waiting.pop()
        if isinstance(view, Windows):
            yield _Uses(view, rows, positions)
        below = (each for each in _below(view, rows) if _has_windows(each[0]))
        waiting += [(child, as_array(own), positions[as_index(at)]) for child, own, at in below]


def _below(view: Source, rows: Ints) -> list[tuple[Source, Rows, Rows]]:
    """The children that these rows come from, their rows there, and which of ours those are."""
    everything = range(len(rows))
    if isinstance(view, Concat):
        return list(view.sub_reads(rows))
    if isinstance(view, ChosenRows | Windows):
        return [(view.children()[0], view.rows_below(rows), everything)]
    return [(child, rows, everything) for child in view.children() if child.length == view.length]


def _shares_steps(uses: list[_Uses], part_of: Ints) -> bool:
    by_series = defaultdict[object, list[tuple[Ints, ...]]](list)
    for view, rows, positions in uses:
        by_series[_series_of(view)].append((positions, *view.spans(rows)))
    for found in by_series.values():
        positions, rows, starts, stops = map(np.concatenate, zip(*found, strict=True))
        firsts = rows * (int(stops.max(initial=0)) + 1)  # As if the rows lay end to end.
        order = (firsts + starts).argsort()
        reached = np.maximum.accumulate((firsts + stops)[order[:-1]])
        is_joined = (firsts + starts)[order[1:]] < reached
        if (is_joined & (np.diff(part_of[positions[order]]) != 0)).any():
            return True
    return False


def _is_traced(source: Source, uses: list[_Uses]) -> bool:
    """Whether views tell the steps of all rows, if those are marked as overlapping."""
    is_traced = np.full(source.length, not may_share_steps(source.schema))
    for view, _, positions in uses:
        # A view has the mark of the rows that it was cut from.
        is_traced[positions] |= not may_share_steps(view.schema)
    return bool(is_traced.all())


def _first_of_series(source: Source) -> Ints:
    """For each row, the first one that has the same in all that windows repeat."""
    columns = series_columns(source.schema)
    schema = replace(source.schema.only(filter(None, columns)), has_metadata=None in columns)
    return first_alike(source, schema.columns)
