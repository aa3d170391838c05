"""Each call that reads a whole set says how far it has come, and gives what it gives without."""

import threading

import numpy as np
import pytest

import mds

ROWS = 3000


@pytest.fixture(scope="module", params=["memory", "file"])
def data(request, tmp_path_factory):
    """Each of its large columns is several portions."""
    random = np.random.default_rng(0)
    data = mds.MultiDataSet(
        {
            "vector": random.random((ROWS, 500)),
            "text": np.array([f"{row % 2000:4000}" for row in range(ROWS)], object),
            "tokens": mds.Ragged.from_rows(np.arange(row % 9) for row in range(ROWS)),
            "series": mds.Field(
                np.ones((ROWS, 1500), bool), mask=np.ones((ROWS, 1500), bool), time_axis=1
            ),
            "code": mds.Field(np.arange(ROWS) % 2, classes=["a", "b"]),
        },
        metadata=[{"id": row, "note": "x" * 300} for row in range(ROWS)],
    )
    if request.param == "memory":
        return data
    return mds.merge(data, out=tmp_path_factory.mktemp("progress") / "set.mds", sync=False)


def narrow(data):
    return data[:1].replace(features={"vector": np.zeros((1, 500), np.float32)})


CALLS = {
    "column": lambda data, **more: data.column("vector", **more).tolist(),
    "column of a key": lambda data, **more: data.column("id", **more).tolist(),
    "copy": lambda data, **more: data.copy(**more),
    "find": lambda data, **more: data.find("id", [7, 5], **more).tolist(),
    "folds": lambda data, **more: data.folds(2, seed=0, stratify="code", group="id", **more),
    "packed": lambda data, **more: data.packed("tokens", 8, **more),
    "padded": lambda data, **more: mds.open(data).padded(**more),
    "sort by length": lambda data, **more: data.sort("tokens", **more),
    "split": lambda data, **more: data.split(
        [0.5, 0.5], seed=0, stratify="code", group="id", **more
    ),
    "windows": lambda data, **more: data.windows("tokens", 8, **more),
    "windows of a padded field": lambda data, **more: data.windows("series", 1500, **more),
    "conform": lambda data, **more: data.conform(narrow(data), **more),
    "diff": lambda data, **more: mds.diff(data, data.shuffle(seed=0), **more),
    "equals": lambda data, **more: data.equals(data, **more),
    "equals, with an early answer": lambda data, **more: data.equals(data.shuffle(seed=0), **more),
    "filter": lambda data, **more: data.filter(lambda batch: batch.column("id") > 5, **more),
    "fingerprint": lambda data, **more: data.fingerprint(**more),
    "fit": lambda data, **more: mds.Normalizer.fit(data, "vector", **more).state_dict(),
    "join": lambda data, **more: data.join(
        mds.from_table({"id": np.arange(ROWS), "n": np.arange(ROWS)}), on="id", **more
    ),
    "sort by a key": lambda data, **more: data.sort("id", descending=True, **more),
    "stats": lambda data, **more: data.stats("vector", **more).mean.tolist(),
    "to_arrow": lambda data, **more: data.to_arrow(**more),
    "to_pandas": lambda data, **more: data.to_pandas(**more)["text"].tolist(),
    "unique": lambda data, **more: data.unique(**more),
    "unique by text": lambda data, **more: data.unique("text", **more),
}


def check_reports(call, data):
    reports = []
    result = call(data, progress=lambda *report: reports.append((*report, threading.get_ident())))
    done, totals, threads = zip(*reports, strict=True)
    assert 0 < done[0] < done[-1]
    assert list(done) == sorted(set(done))
    assert (set(totals), set(threads)) == ({done[-1]}, {threading.get_ident()})
    return result


@pytest.mark.parametrize("name", CALLS)
def test_progress_rises_to_its_total(data, name, monkeypatch):
    monkeypatch.setattr("mds.ops.row_lengths.ROWS_AT_ONCE", 1000)
    monkeypatch.setattr("mds.arrow.export._BATCH_BYTES", 4 << 20)
    assert check_reports(CALLS[name], data) == CALLS[name](data)


def test_sorting_a_file_by_text_reports_as_it_reads(data, tmp_path):
    lazy = mds.merge(data, out=tmp_path / "set.mds", sync=False)
    assert check_reports(lambda ds, **more: ds.sort("text", **more), lazy) == data.sort("text")


@pytest.mark.parametrize("name", CALLS)
def test_an_error_from_progress_ends_the_call(data, name):
    with pytest.raises(ZeroDivisionError):
        CALLS[name](data, progress=lambda done, total: done / 0)


@pytest.mark.parametrize("name", ["diff", "fingerprint", "sort by a key", "to_arrow", "unique"])
def test_no_work_gives_no_report(data, name):
    reports = []
    CALLS[name](data[:0], progress=lambda *report: reports.append(report))
    assert reports == []
