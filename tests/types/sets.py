"""What a user's type checker must find. `.ci/run` gives this file to mypy."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import mds
from mds.sources.accessors import LazyArray

Array = NDArray[Any]
Values = Array | mds.Ragged


def fields(data: mds.MultiDataSet, lazy: mds.LazyDataSet) -> None:
    assert_type(mds.MultiDataSet([[1]]).features[0], Values)
    assert_type(mds.Field([1]).values, Values)
    assert_type(data.labels["y"], Values)
    assert_type(data.features_masks["x"], Values | None)
    assert_type(data.fields["x"].values, Values)
    assert_type(data.padded().shuffle().to_dict(), dict[str, Array])
    assert_type(lazy.features["x"], LazyArray)
    assert_type(lazy.fields["x"].mask, LazyArray | None)
    assert_type(lazy.features["x"][:], Values)
    assert_type(lazy[:2].features.get("x"), Values | None)
    assert_type(mds.Ragged.from_rows([[1]])[:1], mds.Ragged)
    assert_type(mds.read_mnist(".").features["image"], Array)
    data.features["x"].mean()  # type: ignore[union-attr]


def results(lazy: mds.LazyDataSet) -> None:
    assert_type(lazy.column("x"), Array)
    assert_type(lazy.find("id", "a"), int)
    assert_type(lazy.find("id", ["a"]), NDArray[np.int64])
    assert_type(lazy.stats("x").mean, NDArray[np.float64])
    assert_type(lazy.filter(lambda batch: batch.column("x") > 0).unique(), mds.LazyDataSet)
    assert_type(lazy.map(lambda batch: batch, workers=2), mds.MultiDataSet)
    assert_type(lazy.map(lambda batch: batch, out="a.mds"), mds.LazyDataSet)
    assert_type(mds.Normalizer.fit(lazy, "x")(lazy), mds.LazyDataSet)
    assert_type(mds.from_table({}, labels="y"), mds.MultiDataSet)
    assert_type(mds.from_table({}, out="a.mds"), mds.LazyDataSet)
    assert_type(mds.read_table("a.jsonl", fields="x"), mds.MultiDataSet)
    assert_type(mds.read_table("a.jsonl", out="a.mds"), mds.LazyDataSet)
    lazy.filter(lambda batch: batch.colunm("x"))  # type: ignore[attr-defined]


def histories_series_and_media(data: mds.MultiDataSet, lazy: mds.LazyDataSet) -> None:
    assert_type(data.commit("corpus"), mds.LazyDataSet)
    assert_type(mds.append("corpus", data).version, str | None)
    assert_type(mds.versions("corpus")[0].number, int)
    assert_type(lazy.update(data, on="id").trim_classes().stack(["a", "b"], "x"), mds.LazyDataSet)
    assert_type(lazy.series(time="t").split_steps([0.5, 0.5])[0], mds.LazyDataSet)
    assert_type(data.windows("x", 2, horizon=1), mds.LazyDataSet)
    assert_type(data.decode_images("image").decode_audio("audio"), mds.LazyDataSet)
    assert_type(mds.read_folder("."), mds.MultiDataSet)
    assert_type(mds.read_webdataset("a.tar", out="a.mds"), mds.LazyDataSet)
    assert_type(mds.read_tokens("a.bin", out="a.mds"), mds.LazyDataSet)
    assert_type(mds.Feed(lazy, 2).rows_at(0), NDArray[np.int64] | dict[str, NDArray[np.int64]])
    mds.open("corpus", cache="folder")  # type: ignore[arg-type]


def batches(data: mds.MultiDataSet, lazy: mds.LazyDataSet) -> None:
    def flat(batch: mds.MultiDataSet[Array], rng: np.random.Generator) -> dict[str, Array]:
        return batch.to_dict()

    assert_type(next(lazy.batches(2, shuffle=True)).features["x"], Array)
    assert_type(next(lazy.batches(2, pad=False)).features["x"], Values)
    assert_type(next(iter(mds.Feed({"a": data, "b": lazy}, 2))).features_masks["x"], Array | None)
    assert_type(next(iter(mds.Feed(lazy, 2, pad={"x": False}))).features["x"], Values)
    assert_type(next(iter(mds.Feed(lazy, 2, transform=flat))), dict[str, Array])
    mds.Feed(lazy, 2, last="overlap")  # type: ignore[call-overload]
