"""Random chains of operations, in memory and lazily, against a list of examples."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.sources import flattening
from tests.support import flip, model, operations, speech, strategies

pytestmark = [
    pytest.mark.usefixtures("tiny_blocks"),
    pytest.mark.filterwarnings("ignore:invalid value"),
]


def held(draw, sets, folder):
    """Their merge in memory, or as a lazy set of any kind."""
    kind = draw(st.sampled_from(["parts", "memory", "mds", "zarr", "merge"]))
    if kind == "memory":
        return mds.merge(sets, promote=True)
    if kind == "merge":
        return mds.open(sets, promote=True)
    if kind == "parts":
        return mds.merge(sets, promote=True, out=folder / "set.mds", sync=False)
    path = folder / f"set.{kind}"
    mds.merge(sets, promote=True).save(path, compression=draw(strategies.compressions), sync=False)
    return mds.open(path)


def ended(draw, data, folder):
    end = draw(st.sampled_from(["save", "pickle", "reshard", "batches"]))
    if end == "save":
        data.save(path := folder / draw(st.sampled_from(["end.mds", "end.zarr"])), sync=False)
        return mds.load(path)
    if end == "pickle":
        return pickle.loads(pickle.dumps(data))
    if end == "reshard":
        return mds.reshard(data, folder / "shards", shards=3, sync=False)
    assert data.padded() == data.copy().padded()
    return mds.merge(list(data.batches(2, pad=False)) or [data])


@pytest.mark.parametrize("first", operations.STEPS, ids=lambda step: step.__name__)
@given(sets=strategies.shards(most=2, promote=True), choices=st.data())
@pytest.mark.filterwarnings("ignore:there are no windows")
def test_chains(first, sets, choices):
    draw = choices.draw
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        # Flatten after every step, after some, or never.
        patch.setattr(flattening, "_DEEP", draw(st.sampled_from([0, 2, flattening._DEEP])))
        data = held(draw, sets, Path(name))
        for step in [first, *draw(st.lists(st.sampled_from(operations.STEPS), max_size=2))]:
            if len(data) < 30 and (outcome := step(draw, data, data.copy())):
                kind = {"map_": mds.MultiDataSet, "windows": mds.LazyDataSet}.get(
                    step.__name__, type(data)
                )
                data, rows = outcome
                assert type(data) is kind
                model.assert_holds(data.copy(), rows)
                assert data.copy().replace() == data  # The constructor's checks accept it.
        assert mds.diff(ended(draw, data, Path(name)), data) == []
        assert data.nbytes == data.copy().nbytes
        data.close() if isinstance(data, mds.LazyDataSet) else None


@given(sets=strategies.shards(promote=True), choices=st.data())
def test_a_crop_is_that_of_the_whole_row(sets, choices):
    bound = st.none() | st.integers(-5, 5)
    with tempfile.TemporaryDirectory() as name:
        lazy, plain = mds.open(held(choices.draw, sets, Path(name))), mds.merge(sets, promote=True)
        for field in plain.schema.ragged_fields:
            for row in range(len(plain)):
                cut = choices.draw(
                    st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -2]))
                )
                for part in ("values", "mask")[: 1 + field.masks_steps]:
                    found, whole = (
                        getattr(each.fields[field.name], part) for each in (lazy, plain)
                    )
                    assert mds.MultiDataSet([found[row, cut]]) == mds.MultiDataSet(
                        [whole[row][cut]]
                    )
        lazy.close()


@given(sets=strategies.shards(promote=True), cut=st.integers(0, 3))
def test_a_flattened_merge_converts_its_inputs_as_any_merge_does(sets, cut):
    def merged_twice(merge):
        views = [merge(each).shuffle(0) for each in sets]
        inner = [merge(some, promote=True) for some in (views[:cut], views[cut:]) if some]
        return merge([each.shuffle(1) for each in inner], promote=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flattening, "_DEEP", 0)
        lazy = merged_twice(mds.open)
    plain = merged_twice(mds.merge)
    assert mds.diff(lazy, plain) == []
    assert lazy.padded() == plain.padded()
    assert lazy.nbytes == plain.nbytes


VIEWS = {
    "filter": lambda lazy: lazy.filter(lambda batch: batch.labels["id"] >= 0, fields="id"),
    "sort": lambda lazy: lazy.sort("speaker"),
    "unique": lambda lazy: lazy.unique("utt"),
    "rename": lambda lazy: lazy.rename({"tokens": "words"}),
    "replace": lambda lazy: lazy.replace(labels={"more": np.arange(12)}),
    "lent array": lambda lazy: mds.open(speech()).replace(
        features={"tokens": lazy.features["tokens"]}
    ),
    "join": lambda lazy: mds.open(mds.MultiDataSet({"id": [3, 20]})).join(
        lazy, on="id", missing="mask"
    ),
    "conform": lambda lazy: lazy.conform(mds.MultiDataSet({"tokens": [0]})),
    "folds": lambda lazy: mds.open(list(lazy.folds(2, seed=0)[0])),
    "windows": lambda lazy: lazy.windows("tokens", 1),
    "packed": lambda lazy: lazy.packed("tokens", 4),
    "normalized": lambda lazy: mds.Normalizer.fit(speech(), "tokens")(lazy),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_reads_nothing_else_and_hides_no_damage(tmp_path, view):
    speech().save(path := tmp_path / "set.mds")
    flip(path, path.read_bytes().index(np.int32([1, 2, 3, 3, 4, 5]).tobytes()) + 12)
    lazy = view(mds.open(path))
    assert (
        speech().features["audio"][0].tobytes() not in pickle.dumps(lazy)
        or view is VIEWS["lent array"]
    )
    reads = [lazy.load, lazy.fingerprint, lambda: list(lazy.batches(2)), lambda: mds.verify(lazy)]
    for read in [*reads, lambda: lazy.save(tmp_path / "copy.mds"), lambda: lazy.map(lambda b: b)]:
        with pytest.raises(mds.CorruptFileError, match=r"set\.mds.*tokens"):
            read()


def test_a_crop_reads_only_its_own_blocks(path):
    values = np.arange(1000, 1200, dtype=np.int32)
    mds.MultiDataSet({"x": mds.Ragged(values, [0, 200])}).save(path)
    mark = values[100:102].tobytes()
    (file,) = (f for f in [path, *path.rglob("*")] if f.is_file() and mark in f.read_bytes())
    flip(file, file.read_bytes().index(mark))
    lazy = mds.open(path)
    wider = mds.open([lazy, mds.MultiDataSet({"x": mds.Ragged([1], [0, 1])})], promote=True)
    for view in (
        lazy,
        wider.select([0]).rename({}),
        pickle.loads(pickle.dumps(lazy)),
        lazy.conform(wider),
    ):
        assert view.features["x"][0, 10:13].tolist() == [1010, 1011, 1012]
        assert view.features["x"][0, -1] == 1199
        assert view.windows("x", 2)[90].features["x"].tolist() == [[1180, 1181]]
        with pytest.raises(mds.CorruptFileError):
            view.features["x"][0, 99:101]
