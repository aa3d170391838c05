"""Destroying each page of a stored set in turn, and checking what `recover` makes of it."""

import io
import os
import random

import numpy as np

import mds
from mds.dataset.sets import source_of
from mds.storage.read import damage

PAGE = 4096


def rows(first, count, steps=12, classes=("a", "b")):
    """About 1 kB a row. The label `id` numbers the rows from `first`."""
    ids, chance = np.arange(first, first + count), np.random.RandomState(first)
    return mds.MultiDataSet(
        {
            "audio": mds.Field(chance.rand(count, steps, 10), time_axis=1),
            "tokens": mds.Ragged.from_rows([np.arange(i % 9) for i in ids]),
        },
        {"id": ids, "kind": mds.Field(ids % len(classes), classes=classes)},
        metadata=ids.tolist(),
    )


def each_page(file, only=None):
    """Zero or garble each page in turn, and put it back. Yields the range of its bytes."""
    whole, chance = file.read_bytes(), random.Random(0)
    with open(file, "r+b", buffering=0) as stream:
        for start in range(0, len(whole), PAGE):
            page = whole[start : start + PAGE]
            if only is None or only(start, page, len(whole)):
                for wrong in (bytes(len(page)), chance.randbytes(len(page))):
                    os.pwrite(stream.fileno(), wrong, start)
                    yield range(start, start + len(page))
                os.pwrite(stream.fileno(), page, start)


def near_a_manifest(start, page, size):
    marks = (b'{"requires"', b'[{"fields"', b"MDSSPARE", b"\n\x1a\n\rSDM\x89")
    return start == 0 or start > size - 4 * PAGE or any(mark in page for mark in marks)


def recovered(path, good):
    """The rows that `recover` loses. Those that it saves must be right."""
    out = io.BytesIO()
    report = mds.recover(path, out)
    out.seek(0)
    lost, found = {row for some in report.lost for row in some}, mds.load(out)
    kept = [row for row in range(len(good)) if row not in lost]
    assert not report.tail_unknown
    assert found.labels["id"].tolist() == kept
    assert mds.diff(mds.merge([found, good[:1]])[:-1], good[kept]) == []
    return lost


def check_pages_of_file(path, commit_ends=(), only=None):
    """`commit_ends` has the size of the file and its rows after each commit."""
    good, blocks = mds.load(path), _rows_of_blocks(path)
    starts = [(0, 0), *commit_ends]
    small_commits = [
        (range(start, end), range(first, stop))
        for (start, first), (end, stop) in zip(starts, commit_ends, strict=False)
        if end - start < 2 * 10**6
    ]
    assert path.stat().st_size >= 10**6
    for page in each_page(path, only):
        may_lose = {
            row
            for place, held in blocks + small_commits
            if place.start < page.stop and page.start < place.stop
            for row in held
        }
        assert recovered(path, good) <= may_lose, page


def _rows_of_blocks(path):
    """For each block, its bytes and the rows that a reader can no longer read without it."""
    file = source_of(mds.open(path))
    offsets, sizes = file.block_reader.file_index.block_offsets, file.index.blocks.stored
    return [
        (range(offset, offset + size), [row for some in lost for row in some])
        for block, (offset, size) in enumerate(zip(offsets, sizes, strict=True))
        for lost in damage.lost_rows(file.arrays, [block]).values()
    ]


def saved(path):
    rows(0, 1050).save(path, sync=False)
    return ()


def merged(path):
    for number in range(6):
        part = rows(200 * number, 200, 10 + number, ("a", f"c{number}"))
        part.save(path.parent / f"parts/{number}.mds", compression="lz4", sync=False)
    mds.merge(path.parent / "parts", out=path, compression="lz4", sync=False)
    return ()


def appended(path):
    """Large and tiny commits by several writers, with a long list of classes that changes."""
    ends, many = [], tuple(f"class {number}" for number in range(600))
    plan = [[(1, many[:2])] * 8, [(2100, many[:2]), (30, many)], [(1, many)] * 3, [(30, many)] * 2]
    for commits in plan:
        with mds.Writer(path, "a", sync=False) as writer:
            for count, classes in commits:
                first = ends[-1][1] if ends else 0
                writer.append(rows(first, count, classes=classes))
                writer.commit()
                ends.append((path.stat().st_size, first + count))
    return ends


FILES = [saved, merged, appended]
