"""A corpus that grows and is corrected, beside Lance. Neither side waits for the disk."""

import itertools

import lance
import numpy as np
import pyarrow as pa

import mds
from benchmarks import workloads
from benchmarks.measure import compare, each_of

APPENDS, UPDATES, WIDTH = 1000, 100, 256


class Corpora:
    """The same rows in both. Each call opens its folder anew, as a job would."""

    def __init__(self, folder, rows_each):
        self.ours, self.theirs = folder / "corpus", str(folder / "corpus.lance")
        self.vectors = np.random.default_rng(0).random((rows_each, WIDTH), np.float32)

    def new_rows(self, number):
        ids = np.arange(len(self.vectors)) + number * len(self.vectors)
        return ids, [f"the transcript of clip {each}" for each in ids]

    def append_ours(self, number):
        ids, texts = self.new_rows(number)
        data = mds.MultiDataSet({"id": ids, "text": texts, "vector": self.vectors})
        mds.append(self.ours, data, sync=False)

    def append_theirs(self, number):
        ids, texts = self.new_rows(number)
        vectors = pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), WIDTH)
        table = pa.table({"id": ids, "text": texts, "vector": vectors})
        lance.write_dataset(table, self.theirs, mode="append" if number else "create")

    def corrections(self, number):
        ids = np.random.default_rng(number).choice(APPENDS * len(self.vectors), 100, replace=False)
        return {"id": ids, "text": [f"correction {number}"] * len(ids)}

    def update_ours(self, number):
        fixes = mds.MultiDataSet(self.corrections(number))
        mds.open(self.ours).update(fixes, on="id").commit(self.ours, sync=False)

    def update_theirs(self, number):
        """Faster than `merge_insert`, though it can only set all the rows to one expression."""
        fixes = self.corrections(number)
        where = f"id IN ({', '.join(map(str, fixes['id']))})"
        lance.dataset(self.theirs).update({"text": repr(fixes["text"][0])}, where=where)


def in_turn(job, ours, theirs, numbers):
    """Each side does one of these numbered steps in each round."""
    for_us, for_them = itertools.tee(numbers)
    steps = lambda: ours(next(for_us)), lambda: theirs(next(for_them))
    return compare(job, "Lance", *steps, rounds=len(numbers) - 1)


def versions(folder, size):
    both = Corpora(folder, size // APPENDS // (4 * WIDTH))
    for number in range(APPENDS - 50):
        both.append_ours(number)
        both.append_theirs(number)
    last = range(APPENDS - 50, APPENDS)
    yield in_turn("an append of a thousandth", both.append_ours, both.append_theirs, last)
    yield in_turn("an update of 100 rows", both.update_ours, both.update_theirs, range(UPDATES))
    yield compare(
        "open the thousandth version",
        "Lance",
        lambda: len(mds.open(both.ours, version=APPENDS)),
        lambda: lance.dataset(both.theirs, version=APPENDS).count_rows(),
        rounds=41,
    )
    edited, theirs = mds.open(both.ours), lance.dataset(both.theirs)
    texts = theirs.to_table(["id", "text"]).sort_by("id")["text"].to_pylist()
    assert edited.features["text"][:].tolist() == texts
    plain = mds.reshard(edited, folder / "plain", shards=APPENDS, sync=False)
    batches = workloads.epoch(len(edited))[:20]
    for against, read in [("Lance", theirs.take), ("1,000 plain shards", plain.__getitem__)]:
        each_of(edited.__getitem__, workloads.epoch(len(edited)))()  # It checks each block once.
        each_of(plain.__getitem__, workloads.epoch(len(edited)))()
        yield compare(
            "256 random rows after these",
            against,
            each_of(edited.__getitem__, batches),
            each_of(read, batches),
            per=len(batches),
        )
    large = Corpora(folder / "large", size // 10 // (4 * WIDTH))
    yield in_turn(
        "an append of a tenth of it all", large.append_ours, large.append_theirs, range(8)
    )
    for number in (APPENDS // 10, APPENDS, APPENDS + UPDATES):
        path = both.ours / "mds-versions" / f"{number:08}.json"
        print(f"the manifest of version {number:,} has {path.stat().st_size:,} bytes")
