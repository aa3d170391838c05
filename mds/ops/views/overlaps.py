"""Refusing a split that would put a step into two parts, by way of windows that overlap."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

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
    if not has_overlaps(source):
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
    if has_overlaps(source) and _shares_steps(source, np.arange(source.length)):
        raise SchemaError(_OVERLAP, "call split_steps before windows")


class _Uses(NamedTuple):
    """The rows at `positions` have the steps from `starts` to `stops` of these rows of a series."""

    series: object
    positions: Ints
    rows: Ints
    starts: Ints
    stops: Ints


# For windows that were read into memory. An entry goes when its set does.
_of_loaded = WeakKeyDictionary[Source, list[_Uses]]()
# Tokens for the series that windows were cut from, which they must not keep alive.
_tokens = WeakKeyDictionary[Source, object]()


def remember(loaded: Source, origin: Source) -> None:
    """Let a split of rows in memory see the windows of `origin`, which has the same rows."""
    _of_loaded[loaded] = _uses_in(origin)


def has_overlaps(source: Source) -> bool:
    """Whether two of its rows may share a step."""
    views = list(source.walk())
    windows = [each for each in views if isinstance(each, Windows)]
    series = {each.children()[0] for each in windows}
    is_loaded = bool(_of_loaded) and any(each in _of_loaded for each in views)
    return is_loaded or len(series) < len(windows) or any(each.overlaps for each in windows)


def _uses_in(source: Source) -> list[_Uses]:
    found, everything = [], np.arange(source.length)
    waiting = [(source, everything, everything)]
    while waiting:
        view, rows, positions = waiting.pop()
        if isinstance(view, Windows):
            token = _tokens.setdefault(view.children()[0], object())
            found.append(_Uses(token, positions, *view.spans(rows)))
        found += (_of_rows(uses, rows, positions) for uses in _of_loaded.get(view, ()))
        below = (each for each in _below(view, rows) if any(map(_is_cut, each[0].walk())))
        waiting += [(child, as_array(own), positions[as_index(at)]) for child, own, at in below]
    return found


def _is_cut(source: Source) -> bool:
    return isinstance(source, Windows) or source in _of_loaded


def _of_rows(uses: _Uses, rows: Ints, positions: Ints) -> _Uses:
    order = uses.positions.argsort()
    at = (
        order[uses.positions.searchsorted(rows, sorter=order) % len(order)] if len(order) else order
    )
    is_used = uses.positions[at] == rows[: len(at)]
    _, _, *steps = uses
    return _Uses(uses.series, positions[: len(at)][is_used], *(each[at[is_used]] for each in steps))


def _shares_steps(source: Source, part_of: Ints) -> bool:
    by_series = defaultdict[object, list[list[Ints]]](list)
    for series, *arrays in _uses_in(source):
        by_series[series].append(arrays)
    for found in by_series.values():
        positions, rows, starts, stops = map(np.concatenate, zip(*found, strict=True))
        firsts = rows * (int(stops.max(initial=0)) + 1)  # As if the rows lay end to end.
        order = (firsts + starts).argsort()
        is_joined = (firsts + starts)[order[1:]] < np.maximum.accumulate(
            (firsts + stops)[order[:-1]]
        )
        if (is_joined & (np.diff(part_of[positions[order]]) != 0)).any():
            return True
    return False


def _below(view: Source, rows: Ints) -> list[tuple[Source, Rows, Rows]]:
    """The children that these rows come from, their rows there, and which of ours those are."""
    everything = range(len(rows))
    if isinstance(view, Concat):
        return list(view.sub_reads(rows))
    if isinstance(view, ChosenRows | Windows):
        return [(view.children()[0], view.rows_below(rows), everything)]
    return [(child, rows, everything) for child in view.children() if child.length == view.length]
