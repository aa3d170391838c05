"""Real polars, DuckDB and Hugging Face datasets, both ways and on their defaults."""

import datetime
from pathlib import Path

import datasets
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from tests.support import run_python, speech, text

DATA = MultiDataSet(
    {
        "text": text("a\0b", "é猫"),
        "blob": np.array([b"\xff\0", b""], object),
        "id": Field([2**62 + 1, 0], mask=[True, False]),
        "tokens": Ragged([1, 2, 3], [0, 1, 3]),
        "image": np.arange(8, dtype=np.uint8).reshape(2, 2, 2),
    },
    {"kind": Field([1, 0], classes=["cat", "dog"])},
)
COLUMNS = {
    "text": ["a\0b", "é猫"],
    "blob": [b"\xff\0", b""],
    "id": [2**62 + 1, None],
    "tokens": [[1], [2, 3]],
    "image": [[[0, 1], [2, 3]], [[4, 5], [6, 7]]],
    "kind": ["dog", "cat"],
}


@pytest.fixture
def lazy(tmp_path):
    return mds.merge(DATA, out=tmp_path / "set.mds")


@pytest.fixture
def parquet(tmp_path):
    mds.write_parquet(DATA, tmp_path / "ours.parquet")
    return str(tmp_path / "ours.parquet")


def test_polars(lazy, parquet, tmp_path):
    for frame in (pl.DataFrame(lazy), pl.read_parquet(parquet)):
        assert frame.to_dict(as_series=False) == COLUMNS
    frame = pl.DataFrame(lazy).cast({"kind": pl.Enum(["cat", "dog"])})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ipc(tmp_path / "a.arrow")
    for name in ("a.parquet", "a.arrow"):
        assert mds.diff(mds.read_table(tmp_path / name, labels="kind"), DATA) == []
    assert (
        mds.from_table(frame, labels="kind")
        == mds.from_table(frame.to_dict(), labels="kind")
        == DATA
    )


def test_what_polars_cannot_give_as_arrow_comes_as_its_values():
    frame = pl.DataFrame([pl.Series("a", ["x"], pl.Object), pl.Series("b", [2**62], pl.Int128)])
    assert mds.from_table(frame) == MultiDataSet({"a": text("x"), "b": [2**62]})


def test_a_transform_of_hugging_face_is_applied():
    hub = datasets.Dataset.from_dict({"a": [1, 2]})
    tenfold = hub.with_transform(lambda batch: {"a": [10 * each for each in batch["a"]]})
    assert mds.from_table(tenfold) == MultiDataSet({"a": [10, 20]})


def test_pandas(lazy, parquet, tmp_path):
    for frame in (lazy.to_pandas(), pd.read_parquet(parquet, dtype_backend="numpy_nullable")):
        assert frame["id"].tolist() == [2**62 + 1, pd.NA]
        assert frame["text"].tolist() == COLUMNS["text"]
    lazy.to_pandas().drop(columns="image").to_parquet(tmp_path / "a.parquet")
    assert mds.read_table(tmp_path / "a.parquet", labels="kind") == DATA.replace(
        features={"image": None}
    )


def test_duckdb(lazy, parquet, tmp_path):
    for query in ("select * from lazy", f"select * from '{parquet}'"):
        assert duckdb.sql(query).to_arrow_table().to_pydict() == COLUMNS
    assert mds.from_table(duckdb.sql("select * from lazy"), labels="kind", classes="kind") == DATA
    sums = mds.from_table(duckdb.sql("select sum(id) as total, 0.1 as share from lazy"))
    assert sums == MultiDataSet({"total": [2**62 + 1], "share": [0.1]})
    duckdb.sql("select * exclude image from lazy").write_parquet(str(tmp_path / "a.parquet"))
    back = mds.read_table(tmp_path / "a.parquet", labels="kind", classes="kind")
    assert back == DATA.replace(features={"image": None})


def test_duckdb_scans_a_set_that_memory_could_not_hold(tmp_path):
    MultiDataSet({"text": text(*["word " * 2000] * 5000)}).save(tmp_path / "set.mds")
    code = """
        import duckdb, resource
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))
        lazy = mds.open([sys.argv[1]] * 80)
        duckdb.sql("set threads = 2")  # Each has buffers of its own, and machines differ.
        duckdb.sql("set enable_progress_bar = false")  # It prints when a query takes two seconds.
        print(lazy.nbytes // 10**9, *duckdb.sql("select sum(strlen(text)) from lazy").fetchall()[0])
    """
    assert run_python(code, tmp_path / "set.mds") == "4 4000000000"


def test_hugging_face_reads_ours(parquet, tmp_path):
    assert datasets.Dataset(DATA.to_arrow()).to_dict() == COLUMNS
    assert datasets.Dataset.from_parquet(parquet, cache_dir=tmp_path).to_dict() == COLUMNS


def test_we_read_hugging_face(tmp_path):
    features = {
        "label": datasets.ClassLabel(names=["neg", "pos"]),
        "tags": datasets.List(datasets.ClassLabel(names=["O", "PER"])),
        "grid": datasets.Array2D((1, 2), "int32"),
        "frames": datasets.Array2D((None, 2), "int32"),
        "image": datasets.Image(decode=False),
    }
    rows = [
        {
            "label": label,
            "tags": [1] * n,
            "grid": [[n, 0]],
            "frames": [[n, n]] * n,
            "image": {"bytes": b"\0" * n, "path": None},
        }
        for n, label in enumerate([0, -1, 1], 1)
    ]
    hub = datasets.Dataset.from_list(rows, datasets.Features(features)).select([2, 1])
    expected = MultiDataSet(
        {
            "tags": Field(Ragged([1] * 5, [0, 3, 5]), classes=["O", "PER"]),
            "grid": np.array([[[3, 0]], [[2, 0]]], np.int32),
            "frames": Ragged(np.array([[3, 3]] * 3 + [[2, 2]] * 2, np.int32), [0, 3, 5]),
            "image.bytes": np.array([b"\0" * 3, b"\0" * 2], object),
            "image.path": Field(text("", ""), mask=[False, False]),
        },
        {"label": Field([1, -1], classes=["neg", "pos"])},
    )
    hub.to_parquet(tmp_path / "a.parquet")
    hub.save_to_disk(tmp_path / "saved")
    for table in (hub, hub.with_format("numpy"), hub.to_iterable_dataset()):
        assert mds.diff(mds.from_table(table, labels="label"), expected) == []
    for path in ("a.parquet", "saved"):
        assert mds.diff(mds.read_table(tmp_path / path, labels="label"), expected) == []
    code = "print(mds.read_table(sys.argv[1], labels='label').fingerprint())"  # Without datasets.
    assert run_python(code, tmp_path / "a.parquet") == expected.fingerprint()
    with pytest.raises(mds.SchemaError, match="choose a split"):
        mds.from_table(datasets.DatasetDict(train=hub))


@pytest.mark.parametrize("has_pyarrow", [True, False])
def test_polars_in_the_constructor(monkeypatch, has_pyarrow):
    monkeypatch.setattr("mds.core.convert.foreign._has_pyarrow", lambda: has_pyarrow)
    big = 2**53 + 1
    for dtype in (pl.Int64, pl.Int128):
        assert mds.MultiDataSet(pl.Series([big, None], dtype=dtype)) == mds.MultiDataSet(
            [big, 0], None, [True, False]
        )
    for exact in (
        pl.Series([1], dtype=pl.Datetime("ns")),
        pl.Series([[1.5, 2]], dtype=pl.Array(pl.Float32, 2)),
        pl.Series([{"a": 1, "b": 0.5}]),
        pl.DataFrame({"a": [True], "b": [0.5], "c": [3]}),
    ):
        assert mds.MultiDataSet(exact) == mds.MultiDataSet(np.asarray(exact))
    assert mds.MultiDataSet(pl.Series(["a", "bc"])) == mds.MultiDataSet(text("a", "bc"))
    assert mds.Field(pl.Series(["a\0"])).values[0] == "a\0"
    for lossy in ({"id": [big], "score": [0.5]}, {"id": [1], "day": [datetime.date(2020, 1, 1)]}):
        with pytest.raises(mds.SchemaError, match="from_table"):
            mds.MultiDataSet(pl.DataFrame(lossy))


def test_a_list_of_polars_widest_integers_is_refused_by_name():
    with pytest.raises(mds.SchemaError, match="column 'ids'"):
        mds.from_table({"ids": pl.Series([[1]], dtype=pl.List(pl.Int128))})


def test_a_polars_array_of_text_may_have_a_null_row():
    frame = pl.DataFrame({"x": pl.Series([["a", "b"], None], dtype=pl.Array(pl.String, 2))})
    assert mds.from_table(frame).features_masks["x"].tolist() == [True, False]


def test_duckdb_selects_a_key_of_the_metadata():
    data = speech(2)  # noqa: F841 (DuckDB finds it by its name)
    assert duckdb.sql("select utt from data where id = 1").fetchall() == [("u1",)]


def test_what_duckdb_writes_by_partition(tmp_path):
    duckdb.sql(
        f"copy (select 1.5::decimal as x, 'de' as lang) to '{tmp_path}/t' "
        "(format parquet, partition_by lang)"
    )
    assert mds.read_table(tmp_path / "t") == mds.MultiDataSet({"x": [1.5], "lang": ["de"]})


def test_duckdb_reads_the_sample_that_pyarrow_refuses(samples):
    path = str(samples / "arrow/incorrect_map_schema.parquet")
    assert len(mds.from_table(duckdb.read_parquet(path))) == 1


def test_a_folder_that_datasets_saved_and_then_mapped(tmp_path):
    datasets.Dataset.from_dict({"n": [1, 2, 3]}).save_to_disk(tmp_path, num_shards=3)
    datasets.Dataset.from_dict({"n": [4, 5]}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"twice": 2 * row["n"]}).train_test_split(1)
    for paths in (tmp_path, tmp_path / "*.arrow"):
        assert mds.read_table(paths) == mds.MultiDataSet({"n": [4, 5]})


def test_images_that_datasets_knows_only_by_their_paths(tmp_path):
    paths = [str(tmp_path / name) for name in ("a.png", "no suffix")]
    for path in paths:
        Path(path).write_bytes(path.encode())
    theirs = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    assert mds.from_table(theirs).column("image.bytes").tolist() == [
        path.encode() for path in paths
    ]
