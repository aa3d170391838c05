"""Taking a row map apart, and putting one together."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from mds.core.dtypes import Ints
from mds.core.ranges import Moves, Ranges
from mds.core.rows import offsets_of
from mds.core.schema import Key, Schema
from mds.storage.rowmaps.rowmap import (
    ColumnGroup,
    GroupInput,
    ListedFile,
    RowMap,
    edges_of,
    possible_keys,
)

_BLANK = ListedFile("", 1, "")


class Placement(NamedTuple):
    """Some rows of some columns of a set, and where they are stored."""

    keys: dict[Key, Key]
    """For each of those columns, its key in the files."""
    files: list[ListedFile]
    """With none, the rows are blank."""
    moves: Moves
    """From the rows of the files, end to end."""

    def without(self, keys: Container[Key]) -> "Placement":
        return self._replace(keys={key: own for key, own in self.keys.items() if key not in keys})

    def by_file(self) -> tuple[Moves, Ints]:
        """The moves from each file's own rows, and for each the file's position in the list."""
        return self.moves.cut(edges_of(self.files))


def placements_of(rowmap: RowMap, moves: Moves | None = None) -> Iterator[Placement]:
    """The placements of a set that takes these rows of the row map, by default all."""
    moves = Moves.to(Ranges.of(range(rowmap.length))) if moves is None else moves
    for group in rowmap.groups:
        edges = offsets_of([each.length for each in group.inputs])
        own, numbers = moves.through(group.ranges).cut(edges)
        for number, some in own.grouped(numbers):
            input = group.inputs[number]
            yield Placement(dict(zip(group.keys, input.keys, strict=True)), input.files, some)


def rowmap_of(schema: Schema, length: int, placements: Sequence[Placement]) -> RowMap:
    """The row map with the fewest groups and ranges. Each column must be placed in every row."""
    if not length:
        return RowMap.of_files(schema, [])
    numbers_of = defaultdict[Key, list[int]](list)
    for number, placement in enumerate(placements):
        for key in placement.keys:
            numbers_of[key].append(number)
    alike = defaultdict[tuple[int, ...], list[Key]](list)
    for key in filter(numbers_of.__contains__, possible_keys(schema)):
        alike[tuple(numbers_of[key])].append(key)
    groups = [_group(keys, [placements[n] for n in numbers]) for numbers, keys in alike.items()]
    groups = [g for g in _united(schema, groups) if not schema.columns.keys().isdisjoint(g.keys)]
    files = dict.fromkeys(chain.from_iterable(each.files for g in groups for each in g.inputs))
    return RowMap(schema, length, list(files), groups)


def _group(keys: list[Key], placements: list[Placement]) -> ColumnGroup:
    """Columns that all have these placements. Their files come in the order of first use."""
    # An entry is a file under one choice of names, which becomes an input.
    inputs = defaultdict[tuple[tuple[Key, ...], bool], dict[ListedFile, int]](dict)
    sizes, all_moves, all_entries = list[int](), [], []
    for placement in placements:
        known = inputs[tuple(placement.keys[key] for key in keys), bool(placement.files)]
        files = placement.files or [_BLANK]
        new = [file for file in dict.fromkeys(files) if file not in known]
        known.update(zip(new, count(len(sizes)), strict=False))
        sizes += [file.rows for file in new]
        moves, positions = placement.by_file()
        all_moves.append(moves)
        all_entries.append(np.fromiter(map(known.__getitem__, files), np.int64)[positions])
    moves = Moves(*map(np.concatenate, zip(*all_moves, strict=True)))
    order = np.argsort(moves.positions, kind="stable")
    moves, entries = moves.at(order), np.concatenate(all_entries)[order]
    first_use = np.full(len(sizes), -1)
    first_use[entries[::-1]] = np.arange(len(entries))[::-1]
    found, listed = [], list[int]()
    for (own_keys, has_files), known in inputs.items():
        files, own = list(known), np.array(list(known.values()))
        used = np.argsort(first_use[own])[(first_use[own] < 0).sum() :].tolist()
        found.append(GroupInput([files[n] for n in used] if has_files else [], own_keys))
        listed += own[used].tolist()
    starts = np.zeros(len(sizes), np.int64)
    starts[listed] = offsets_of(np.array(sizes)[listed])[:-1]
    ranges = Ranges.joined(starts[entries] + moves.rows, moves.counts)
    return ColumnGroup(tuple(keys), found, ranges)


def _united(schema: Schema, groups: list[ColumnGroup]) -> Iterator[ColumnGroup]:
    """One group for those that have the same rows of the same files."""
    alike = defaultdict[object, list[ColumnGroup]](list)
    for group in groups:
        alike[tuple(tuple(each.files) for each in group.inputs), group.ranges].append(group)
    for first, *others in alike.values():
        keys = [key for group in (first, *others) for key in group.keys]
        in_order = tuple(filter(set(keys).__contains__, possible_keys(schema)))
        inputs = []
        for number, each in enumerate(first.inputs):
            own_keys = (key for group in (first, *others) for key in group.inputs[number].keys)
            own = dict(zip(keys, own_keys, strict=True))
            inputs.append(GroupInput(each.files, tuple(own[key] for key in in_order)))
        yield ColumnGroup(in_order, inputs, first.ranges)
