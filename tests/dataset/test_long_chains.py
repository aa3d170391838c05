"""A lazy set that is changed again and again stays shallow, and equals its twin in memory."""

import pickle
import random
from functools import partial
from itertools import islice

import numpy as np
import pytest

import mds
from mds.dataset.sets import source_of
from mds.sources import flattening
from mds.sources.base import Source
from tests.support import model, peak_bytes

NAMES = ["ann", "bo", "cy"]
NORMALIZER = mds.Normalizer.fit(mds.MultiDataSet({"x": np.array([1.0, 5.0])}), "x")


def start():
    rows = np.arange(12)
    return mds.MultiDataSet(
        {
            "x": mds.Field(rows * 1.0, mask=rows % 3 > 0),
            "tokens": mds.Ragged.from_rows([np.arange(row % 4) for row in rows]),
            "text": [f"row {row}" for row in rows],
        },
        {"id": rows, "name": mds.Field(rows % 3, classes=NAMES)},
        metadata=[{"row": int(row)} for row in rows],
    )


def merge(parts):
    return (mds.open if isinstance(parts[0], mds.LazyDataSet) else mds.merge)(list(parts))


def select(data, n):
    return data.shuffle(n)


def replace(data, n):
    return data.shuffle(n).replace(features={"score": np.arange(12) + n})


def rename(data, n):
    return data.shuffle(n).rename({"text": "tokens", "tokens": "text"})


def join_and_drop(data, n):
    other = data.shuffle(n).replace(features=None, labels={"name": None})
    other = other.replace(features={"more": other.labels["id"]})
    joined = data.join(other, on="id", missing="mask")
    return joined.replace(features={"score": joined.fields["more"], "more": None})


def conform(data, n):
    classes = NAMES[n % 3 :] + NAMES[: n % 3]
    return data.conform(mds.MultiDataSet({"name": mds.Field([0], classes=classes)}))


def normalize(data, n):
    return (NORMALIZER.revert if n % 2 else NORMALIZER)(data.shuffle(n))


def split_and_merge(data, n):
    return merge(data.split([0.25, 0.25, 0.5], seed=n))


def rotate(data, n):
    return merge([data.select(slice(5, None)), data.select(slice(5))])


def conform_each_half(data, n):
    return merge([conform(half, n) for half in data.split([0.5, 0.5], seed=n)])


def merge_unlike_halves(data, n):
    """The merge has to recode one half, and to give it a mask and metadata."""
    first, second = data.split([0.5, 0.5], seed=n)
    second = conform(second, n).replace(features_masks={"x": None}, metadata=None)
    return merge([first, second] if n % 5 else [second, first])


def scale_a_new_field(data, n):
    field = mds.Field(np.arange(12.0) + n, mask=np.arange(12) != n % 12)
    return NORMALIZER(data.shuffle(n).replace(features={"x": field}))


ROUNDS = [
    select,
    replace,
    rename,
    join_and_drop,
    conform,
    normalize,
    split_and_merge,
    rotate,
    conform_each_half,
    merge_unlike_halves,
    scale_a_new_field,
]


def mixture(data, n):
    return random.Random(n).choice(ROUNDS)(data, n)


def depth(source):
    return max((1 + depth(child) for child in source.children()), default=0)


def paths(source):
    return sum(map(paths, source.children())) or 1


@pytest.fixture
def lazy(tmp_path):
    mds.reshard(start(), tmp_path / "shards", shards=2, sync=False)
    with mds.open(tmp_path / "shards") as opened:
        yield opened


def check_rounds(change, count, lazy, folder):
    plain = start()
    for n in range(count):
        lazy, plain = change(lazy, n), change(plain, n)
        assert depth(source_of(lazy)) < 30
        assert paths(source_of(lazy)) < 5000
    rows = model.examples(plain)
    model.assert_holds(lazy.load(), rows)
    model.assert_holds(pickle.loads(pickle.dumps(lazy)).load(), rows)
    lazy.save(folder / "out.mds", sync=False)
    assert mds.load(folder / "out.mds") == plain
    assert mds.reshard(lazy, folder / "out", shards=2, sync=False) == plain
    mds.verify(lazy)
    lazy.close()
    feed, resumed = mds.Feed(lazy, 4), mds.Feed(lazy, 4)
    first = list(islice(feed, 2))
    resumed.load_state_dict(feed.state_dict())
    assert [*first, *resumed] == list(mds.Feed(plain, 4))


@pytest.mark.parametrize("change", [*ROUNDS, mixture], ids=lambda change: change.__name__)
def test_many_rounds(change, lazy, tmp_path):
    check_rounds(change, 40, lazy, tmp_path)


@pytest.mark.sweep
def test_thousands_of_rounds(lazy, tmp_path):
    check_rounds(mixture, 2000, lazy, tmp_path)


@pytest.mark.parametrize("change", [replace, join_and_drop, split_and_merge, rotate])
def test_a_set_forgets_the_changes_that_only_moved_its_values(change, lazy):
    sizes = []
    for n in range(120):
        lazy = change(lazy, n)
        sizes.append(len(pickle.dumps(lazy)))
    assert max(sizes[60:]) < 1.1 * max(sizes[:60])


def test_halves_that_were_changed_alike_are_one_leaf_again(lazy):
    for n in range(30):
        lazy = conform_each_half(lazy, n)
    chains = [each for each in source_of(lazy).walk() if isinstance(each, flattening.RewriteChain)]
    assert len(chains) == 1


def test_a_field_with_an_empty_name_is_not_taken_for_the_metadata(monkeypatch):
    monkeypatch.setattr(flattening, "_DEEP", 0)
    sets = [mds.MultiDataSet({"": np.int8([1])}), mds.MultiDataSet({"": [2]}, metadata=["b"])]
    lazy = mds.open([mds.open(each) for each in sets], promote=True)
    assert lazy == mds.merge(sets, promote=True)


def test_ranges_of_a_huge_set_stay_ranges():
    series = mds.Ragged(np.broadcast_to(np.uint8(7), 10**10), [0, 10**10])
    data = mds.MultiDataSet({"x": series}).windows("x", 1)
    for n in range(30):
        data = rotate(data, n).rename({})
    assert len(data) == 10**10
    assert data[-2:].features["x"].tolist() == [[7], [7]]


def test_a_shallow_set_stays_as_it_was_built(lazy):
    """The states that release 1.1 stored hold a digest of each view's row numbers."""
    for n in range(2):
        lazy = replace(split_and_merge(lazy, n), n)
    assert not any(isinstance(each, flattening.Flattened) for each in source_of(lazy).walk())


def test_a_deep_pickle_of_an_earlier_release_loads_and_is_flattened(lazy, monkeypatch):
    plain = start()
    with monkeypatch.context() as patch:
        patch.setattr(flattening, "_is_deep", lambda source: False)
        for n in range(40):
            lazy, plain = split_and_merge(lazy, n), split_and_merge(plain, n)
    loaded = pickle.loads(pickle.dumps(lazy))
    assert loaded == plain
    assert len(source_of(loaded).file_names()) == 2  # There are 3 ** 40 paths to each.
    mds.verify(loaded)
    loaded.close()
    assert depth(source_of(mds.open(loaded))) < 10
    assert mds.open(loaded) == plain


def test_views_that_cannot_be_flattened_end_in_a_clear_error():
    def stack(data):
        for _ in range(200):
            data = data.windows("x", 2)
            assert isinstance(pickle.loads(pickle.dumps(source_of(data))), Source)
        return data

    with pytest.raises(mds.LimitError, match="save it at an earlier step"):
        stack(mds.MultiDataSet({"x": mds.Ragged([1, 2], [0, 2])}))


def scaled_often(data, times=20, normalizer=NORMALIZER):
    for n in range(times):
        data = (normalizer.revert if n % 2 else normalizer)(data)
    return data


@pytest.mark.parametrize("rows", [slice(0), slice(4, 8)], ids=["none", "those in memory"])
def test_files_that_give_no_row_are_still_the_sets_files(tmp_path, rows):
    arrays = {"x": np.arange(4.0), "y": np.arange(4.0)}
    mds.MultiDataSet(arrays).save(tmp_path / "a.mds", sync=False)
    in_memory = NORMALIZER(mds.open(mds.MultiDataSet(arrays)))
    lazy = scaled_often(mds.open([tmp_path / "*.mds", in_memory]).select(rows), 40)
    with pytest.raises(mds.SchemaError, match="one of the sources"):
        lazy.save(tmp_path / "a.mds")
    lazy[:2].features["y"][:] = -1
    assert arrays["y"].tolist() == [0, 1, 2, 3]
    assert pickle.loads(pickle.dumps(lazy)) == mds.reshard(lazy, tmp_path / "b/c", shards=1) == lazy


def test_files_that_give_no_row_are_closed(tmp_path, monkeypatch):
    mds.MultiDataSet({"x": np.arange(4.0)}).save(tmp_path / "a.mds", sync=False)
    (file,), closed = source_of(lazy := mds.open(tmp_path / "a.mds")).leaves(), []
    monkeypatch.setattr(type(file), "close", lambda self: closed.append(self))
    scaled_often(lazy.select(slice(0)), 40).close()
    assert closed == [file]


def test_chains_of_different_files_hash_apart(tmp_path):
    """Or every walk over the sources of many files would take quadratic time."""
    files = [mds.merge(start(), out=tmp_path / f"{n}.mds", sync=False) for n in range(5)]
    source = source_of(scaled_often(mds.open(list(map(NORMALIZER, files)))))
    chains = [each for each in source.walk() if isinstance(each, flattening.RewriteChain)]
    assert len(set(map(hash, chains))) == len(chains) >= 5


def test_a_crop_rewrites_only_its_steps(tmp_path):
    rows = mds.Ragged(np.arange(400_000.0), [0, 200_000, 400_000])
    plain = mds.MultiDataSet(
        {"x": mds.Field(rows, mask=mds.Ragged(rows.values % 3 > 0, rows.offsets))}
    )
    scaled = partial(scaled_often, normalizer=mds.Normalizer.fit(plain, "x"))
    lazy = scaled(mds.merge(plain, out=tmp_path / "a.mds", sync=False))
    expected = list(mds.Feed(scaled(plain), 2, crop={"x": 9}))
    assert list(mds.Feed(lazy, 2, crop={"x": 9})) == expected
    with peak_bytes() as peak:
        lazy.windows("x", 9)[::20_000]
    assert peak() < rows.nbytes / 4


def test_views_that_flattening_would_deepen_are_left_alone(lazy):
    plain = start()
    for n in range(60):
        mask = {"x": np.arange(12) != n % 12}
        lazy, plain = (scaled_often(d.replace(features_masks=mask), 1) for d in (lazy, plain))
    assert lazy == plain == pickle.loads(pickle.dumps(lazy))
