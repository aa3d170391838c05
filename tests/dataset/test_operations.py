"""Looking up, choosing and combining rows: the edges, and the refusals."""

import datetime
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Field, MultiDataSet, Ragged, SchemaError
from mds.core import sorting
from tests.support import peak_bytes, speech, text

BIG = 2**53 + 1


@pytest.fixture(params=["memory", "lazy"])
def held(request, tmp_path):
    def hold(data):
        if request.param == "memory":
            return data
        data.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.mds", sync=False)
        return mds.open(path)

    return hold


def numbered(column, key="x"):
    """A list is put in the metadata."""
    if isinstance(column, list):
        return MultiDataSet(
            {"n": np.arange(len(column))}, metadata=[{key: each} for each in column]
        )
    field = column if isinstance(column, Field) else Field(column)
    return MultiDataSet({"n": np.arange(len(field.values)), key: field})


def numbers(data):
    return data.features["n"][:].tolist()


# Rows 1 and 3 have no value, and what lies under them equals that of row 2.
GAPS = [
    (Field([5, 0, 0, 0], mask=[1, 0, 1, 0]), [5, 0]),
    (Field(text("b", "", "", ""), mask=[[1], [0], [1], [0]]), ["b", ""]),
    (Field([0, -1, 1, -1], classes=["bo", "ann"]), ["bo", "ann"]),
    (Field(np.uint8([0, 9, 1, 9]), classes=["bo", 7], pad_value=9), ["bo", 7]),
    ([BIG, None, 0, None], [BIG, 0]),
    (["b", None, 2.5, None], ["b", 2.5]),
    ([[2, "b"], None, [], None], [[2, "b"], []]),
    (pa.array([BIG, None, 0, None]), [BIG, 0]),
]


@pytest.mark.parametrize(("column", "values"), GAPS)
def test_a_row_with_no_value_is_never_its_pad_value(held, column, values):
    data = held(numbered(column))
    assert data.column("x").tolist() == [values[0], None, values[1], None]
    for by in ("x", data.column("x")):
        assert data.find(by, values).tolist() == [0, 2]
        assert numbers(data.unique(by)) == [0, 1, 2, 3]
        assert numbers(data.sort(by)) == [2, 0, 1, 3]
        assert numbers(data.sort(by, descending=True)) == [0, 2, 1, 3]
    assert numbers(data.join(data.rename({"n": "m"}), on="x", missing="drop")) == [0, 2]
    assert sorted(numbers(test) for _, test in data.folds(4, group="x")) == [[0], [1], [2], [3]]
    with pytest.raises(KeyError, match="has no value"):
        data.find("x", [None])


def test_a_comparison_with_no_value_chooses_nothing(held):
    data = held(numbered(GAPS[0][0]))
    assert (
        numbers(data[data.column("x") != 5])
        == numbers(data.filter(lambda b: b.column("x") < 1))
        == [2]
    )


@pytest.mark.parametrize(
    "column",
    [["en", None, "de"], ["en", None, 1], Field([0, 0, 1], mask=[1, 0, 1], classes=["en", "de"])],
)
def test_a_row_with_no_value_borrows_none(held, column):
    data = held(numbered(column))
    assert numbers(data.filter(lambda b: np.isin(b.column("x"), ["en"]))) == [0]
    assert numbers(data.filter(lambda b: [each == "en" for each in b.column("x")])) == [0]


def test_columns(held):
    data = held(speech(4))
    assert data.column("speaker").tolist() == ["ann", "bo", "cy", "ann"]
    assert type(data.column("utt")) is np.ndarray
    assert len(data[data.column("speaker") == "ann"]) == 2
    assert data.column("tokens") == speech(4).features["tokens"]
    assert data.column("audio").count() == 3 * (1 + 2 + 3 + 4)
    with pytest.raises(
        SchemaError, match=r"'ut' is neither .* 'speaker'\] or the metadata's \['utt'\]"
    ):
        data.column("ut")
    with pytest.raises(TypeError, match=r"ds.column\('speaker'\)"):
        assert mds.open(data).labels["speaker"] == "ann"


@pytest.mark.parametrize(
    ("column", "key", "near_miss"),
    [
        (np.array([BIG - 1, BIG]), BIG, float(BIG + 2)),
        (np.array([0.5, 2.0]), 2, np.nan),
        (text("a\0b", "a\0c"), "a\0c", "a"),
        (np.array([b"a", b"a\0"], object), b"a\0", "a"),
        (
            np.array(["2020-01-01", "2020-01-02"], "M8[ns]"),
            datetime.date(2020, 1, 2),
            np.datetime64("NaT"),
        ),
        (np.array([1, 2], "m8[s]"), np.timedelta64(2000, "ms"), 2),
        (np.array([[1, 2], [2, 1]]), (2, 1), (2, 2)),
        (Ragged.from_rows([[1], [1, 0]]), (1, 0), ()),
    ],
)
def test_keys_are_exact(held, column, key, near_miss):
    data = held(numbered(column))
    assert data.find("x", [key, key]).tolist() == [1, 1]
    assert len(data.select([0, 1, 1, 0]).unique("x")) == 2
    with pytest.raises(KeyError, match="column 'x': no row has the key"):
        data.find("x", [near_miss])


def test_numpy_integers_are_exact_among_other_keys():
    data = numbered(np.uint64([BIG - 1, BIG, 0]))
    assert data.find("x", [np.uint64(BIG), np.int64(0)]).tolist() == [1, 2]


def test_find(held):
    data = held(speech(4))
    assert data.find("utt", "u2") == data.find("id", np.int8(2)) == data.find("speaker", "cy") == 2
    assert data.find("utt", data.column("utt")[::-1]).tolist() == [3, 2, 1, 0]
    assert data.find("utt", []).tolist() == []
    with pytest.raises(SchemaError, match="rows 0 and 3 both have the key 'ann'"):
        data.find("speaker", "ann")


@given(st.lists(st.text("ab\0é\U0001f642\uffff", max_size=12)), st.booleans())
def test_text_sorts_by_its_bytes(values, descending):
    values += [each + each[:9] for each in values] + values
    expected = sorted(range(len(values)), key=lambda n: values[n].encode(), reverse=descending)
    for few, deepest in ((0, 99), (3, 99), (0, 7)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sorting, "_FEW_TIES", few)
            patch.setattr(sorting, "_DEEPEST", deepest)
            patch.setattr(sorting, "_CACHED_TIES", 6)
            assert numbers(numbered(text(*values)).sort("x", descending=descending)) == expected


def test_sort_refuses_what_has_no_order():
    unmasked = Field(np.ones((2, 2)), time_axis=1)
    for column in (np.ones((2, 2)), unmasked, np.ones(2, complex), [{"a": 1}, {"a": 2}]):
        with pytest.raises(SchemaError, match=r"by: .* no order"):
            numbered(column).sort("x")
    with pytest.raises(SchemaError, match="no order"):
        speech(2).sort([np.ones(2), np.ones(3)])
    with pytest.raises(SchemaError, match="not in a list"):
        speech().sort(["id"])


def test_nan_sorts_last_among_mixed_values():
    data = numbered([None, "a", np.nan, 2, 1])
    assert numbers(data.sort("x")) == [4, 3, 1, 2, 0]
    assert numbers(data.sort("x", descending=True)) == [1, 3, 4, 2, 0]


def test_unique_finds_copies_in_other_shards(held):
    rows = Ragged(np.arange(3_000_000), np.arange(0, 3_000_001, 1000))
    shard = held(MultiDataSet({"x": rows, "n": np.arange(3000)}))
    assert numbers(mds.open([shard, shard]).unique()) == list(range(3000))


def test_unique_compares_the_metadata_of_a_set_that_has_nothing_else():
    chats = mds.from_table([{"chat": [{"user": text}]} for text in "aba"], metadata="chat")
    assert chats.unique() == chats[:2]


def test_unique_tells_examples_apart_by_shape_and_mask():
    rows = [[[1], [2]], [[1, 2]], [[1], [2]], [[1], [2]], [[], [1, 2]]]
    data = MultiDataSet(
        {"x": Field(Ragged.from_rows(rows), mask=[1, 1, 1, 2, 1])}, metadata=range(5)
    )
    assert data.unique().metadata == [0, 1, 3, 4]
    assert data.unique("x").metadata == [0, 1, 3, 4]


@pytest.mark.parametrize("result", [True, [1] * 12, [True], None, np.ones((12, 2), bool)])
def test_filter_takes_a_bool_for_each_row(result):
    with pytest.raises(SchemaError, match=r"filter, on rows 0-11: .* a bool for each row"):
        speech().filter(lambda batch: result)


def test_a_function_cannot_change_the_set(held):
    def spoil(batch):
        assert list(batch.fields) == ["id"]
        batch.labels["id"][:] = 0
        return batch

    data = held(speech()).replace(labels={"id": np.arange(12)})
    data.map(spoil, fields="id")
    assert data.filter(lambda batch: spoil(batch).labels["id"] == 0, fields="id") == speech()
    spoil(mds.open(data, fields="id").load())
    spoil(
        mds.open(data, fields="id").select(slice(3))[:]
        if isinstance(data, mds.LazyDataSet)
        else mds.load(data, fields="id")
    )
    assert data == speech()


def test_replace_checks_lazy_arrays_as_it_checks_others(held):
    data, other = held(speech()), held(speech(first=1))
    for changes, problem in [
        ({"labels": {"speaker": other.labels["id"]}}, "code 3 has no name"),
        ({"labels": {"more": held(speech(3)).labels["id"]}}, "has 3 examples"),
        ({"features": {"audio": other.labels["id"]}}, "time_axis=1 is not an axis"),
        (
            {"features_masks": {"tokens": other.features["tokens"]}},
            "row 0 has 0 steps, but its mask has 1",
        ),
        ({"features_masks": {"tokens": np.ones((12, 2))}}, "does not fit"),
        ({"metadata": [1]}, "has 1 examples"),
    ]:
        with pytest.raises(SchemaError, match=problem):
            data.replace(**changes)
    changes = {
        "features_masks": {"tokens": data.features["tokens"]},
        "metadata": range(12),
        "attrs": {"rate": None},
    }
    assert data.replace(**changes) == speech().replace(**changes)


def test_views_of_views_stay_flat(tmp_path):
    speech().save(tmp_path / "set.mds")
    lazy = mds.open(tmp_path / "set.mds")
    for number in range(1100):
        lazy = lazy.replace(attrs={"number": number}).rename({})
    assert pickle.loads(pickle.dumps(lazy)) == speech().replace(attrs={"number": 1099})


def test_rename_refuses_a_clash_and_a_missing_name():
    for names, problem in [
        ({"id": "audio"}, "would both be 'audio'"),
        ({"no": "x"}, "no field 'no'"),
    ]:
        with pytest.raises(SchemaError, match=problem):
            speech().rename(names)


def test_join(held):
    data, scores = (
        held(speech(3)),
        held(MultiDataSet({"utt": text("u2", "u0"), "score": [2.5, 0.5]}, metadata=[1, 2])),
    )
    masked = data.join(scores, on="utt", missing="mask")
    assert masked.column("score").tolist() == [0.5, None, 2.5]
    assert list(masked.fields) == ["audio", "tokens", "score", "id", "speaker"]
    assert (masked.metadata, masked.attrs) == (data.metadata, data.attrs)
    assert data.join(held(MultiDataSet({"x": [7, 8, 9]}))) == speech(3).replace(
        features={"x": [7, 8, 9]}
    )
    for other, options, problem in [
        (scores, {"on": "utt"}, "no row has the key 'u1'; pass missing="),
        (
            scores.select([0, 0]),
            {"on": "utt", "missing": "drop"},
            "rows 0 and 1 both have the key 'u2'",
        ),
        (scores, {}, "3 examples, but other has 2"),
        (data, {"on": "utt"}, "both sets have a field 'audio'"),
        (
            MultiDataSet({"utt": [0, 1]}),
            {"on": "utt", "missing": "mask"},
            "keys are numbers, but in this set text",
        ),
    ]:
        with pytest.raises(SchemaError, match=problem):
            data.join(other, **options)


def test_a_key_in_the_metadata_outlives_a_join_with_gaps(held):
    some, every = (mds.from_table({"utt": ["u0", "u1"][:n], f"of{n}": range(n)}) for n in (1, 2))
    data = held(speech(2)).join(some, on="utt", missing="mask")
    assert data.join(every, on="utt", missing="mask").column("of2").tolist() == [0, 1]


@pytest.mark.parametrize(
    ("values", "dtype", "blank"),
    [
        (np.array([1, 7, -100]), "u2", 0),
        (np.array([1, 7, np.nan]), "i8", 0),
        (np.array([1, 7, 1e300]), "f2", 0),
        (np.array([1000, 7000, 1], "m8[ms]"), "m8[s]", datetime.timedelta(0)),
        (text("a", "b", "c\0"), "U2", ""),
        (np.array([b"a", b"b", b"long"], object), "S2", b""),
    ],
    ids=str,
)
def test_conform_keeps_each_masked_value_that_fits(held, values, dtype, blank):
    data = held(numbered(Field(values, mask=[1, 0, 0]))).conform(numbered(np.zeros(1, dtype)))
    assert data.features["x"][:].tolist() == [*values[:2].tolist(), blank]


@pytest.mark.parametrize("like", [text("a"), np.array([b"a"], object), np.zeros(1, "M8[s]")])
def test_a_column_of_nulls_conforms_to_any_dtype(held, like):
    data = held(mds.from_table({"x": [None, None]})).conform(numbered(like))
    assert (data.column("x").tolist(), data.schema["x"].dtype) == ([None, None], like.dtype)


@pytest.mark.parametrize(
    "ours",
    [
        Field(np.uint8([0, 9]), classes=["ann"], pad_value=9),
        Field([0, -1], classes=["ann"]),
        Field([0, -100], classes=["ann"], pad_value=-100),
    ],
)
def test_no_class_stays_none_or_is_refused_at_once(held, ours):
    def conformed(dtype, pad):
        like = Field(np.zeros(1, dtype), classes=["bo", "ann"], pad_value=pad)
        return held(numbered(ours)).conform(numbered(like))

    for dtype, pad in [("u1", 255), ("u8", 2**64 - 1), ("i1", 0), ("i1", None), ("i1", 5)]:
        assert conformed(dtype, pad).column("x").tolist() == ["ann", None]
    way_out = "promote=True" if ours.values.dtype.kind == "u" else "with replace"
    for pad in (None, 0):
        with pytest.raises(SchemaError, match=f"to conform: .* uint8 cannot hold -1.*{way_out}"):
            conformed("u1", pad)


def test_conform(held):
    train = MultiDataSet(
        {"x": np.float32([1]), "n": np.int8([1])},
        {"who": Field(np.int8([0]), classes=["ann", "bo"])},
    )
    who = Field([1, 2, -100, 0, 3], mask=[1, 1, 1, 0, 1], classes=["new", "bo", "ann", "odd"])
    test = held(MultiDataSet({"x": np.full(5, 0.1), "n": [0, 1, 2, 3, 300]}, {"who": who}))
    with pytest.raises(SchemaError, match=r"field 'n': int8 cannot hold 300"):
        test.conform(train)
    with pytest.raises(SchemaError, match="field 'who': the class 'odd'"):
        test.replace(features={"n": None}).conform(train)
    conformed = test.filter(lambda batch: batch.features["n"] < 4).conform(train)
    assert conformed.labels["who"][:].tolist() == [1, 0, -100, -1]
    assert mds.merge([train, conformed]).fields["who"].classes == ("ann", "bo")
    both = mds.open([train, test], promote=True)
    assert train.conform(both).schema["who"].classes == test.conform(both).schema["who"].classes
    with pytest.raises(SchemaError, match="U2 cannot hold 'long'"):
        numbered(text("long")).conform(numbered(np.array(["ab"])))


@pytest.mark.parametrize("option", [None, "stratify", "group"])
def test_folds_test_each_row_once(held, option):
    data = held(speech(30))
    options = (
        {}
        if option is None
        else {option: "speaker" if option == "stratify" else np.arange(30) // 3}
    )
    folds = data.folds(5, seed=1, **options)
    assert folds == data.folds(5, seed=1, **options) != data.folds(5, seed=2, **options)
    assert sorted(n for _, test in folds for n in test.column("id")) == list(range(30))
    for train, test in folds:
        assert mds.merge([train, test]).sort("id") == speech(30)
        assert len(test) == 6
        if option == "stratify":
            assert np.bincount(test.labels["speaker"]).tolist() == [2, 2, 2]
        if option == "group":
            assert not {*train.column("id") // 3} & {*test.column("id") // 3}


def test_a_crop_that_cannot_be_is_named():
    data = mds.open(MultiDataSet({"x": Ragged(text("a", "b", "c"), [0, 2, 3])}))
    for index, problem in [
        (np.s_[:, 1:], "one row"),
        (np.s_[[0], 1:], "one row"),
        ((1, 1), "step 1"),
    ]:
        with pytest.raises(IndexError, match=problem):
            data.features["x"][index]


def test_windows_of_several_fields(held):
    steps = Ragged.from_rows([np.arange(5), np.arange(1), np.arange(10, 13)])
    data = MultiDataSet(
        {"x": steps},
        {"y": Field(steps, mask=Ragged(steps.values % 2, steps.offsets)), "n": [0, 1, 2]},
    )
    windows = held(data).windows(["x", "y"], 2, stride=3)
    assert windows.features["x"][:].tolist() == [[0, 1], [3, 4], [10, 11]]
    assert windows.labels_masks["y"][:].tolist() == [[0, 1], [1, 0], [0, 1]]
    assert windows.labels["n"][:].tolist() == [0, 0, 2]
    assert (
        held(data.padded()).windows(["x", "y"], 2, stride=3).labels["y"][:].tolist()
        == windows.labels["y"][:].tolist()
    )
    with pytest.raises(SchemaError, match="row 0 has 5 steps in 'x', but 0 in 'z'"):
        data.replace(features={"z": Ragged([1], [0, 0, 1, 1])}).windows(["x", "z"], 2)


def test_windows_hold_nothing_for_each_window():
    series = Ragged(np.broadcast_to(np.float32(1), 10**12), [0, 10**12])
    windows = MultiDataSet({"x": series}).windows("x", 3, stride=1)
    assert len(windows) == 10**12 - 2
    assert windows[-1].features["x"].tolist() == [[1, 1, 1]]


@given(st.lists(st.integers(0, 12), max_size=60), st.integers(12, 20))
def test_packing_is_best_fit_decreasing(lengths, width):
    rooms = []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        rooms.append((width if room is None else rooms.pop(rooms.index(room))) - length)
    offsets = np.cumsum([0, *lengths])
    packed = MultiDataSet({"x": Ragged(np.ones(offsets[-1]), offsets)}).packed("x", width)
    assert sorted((packed.features["segment_ids"] == 0).sum(axis=1)) == sorted(rooms)


def test_packing_refuses_by_name():
    for name, length, problem in [
        ("tokens", 2, r"row 3 has 3 steps.*overlong="),
        ("audio", 9, "'audio' is float32"),
    ]:
        with pytest.raises(SchemaError, match=problem):
            speech().packed(name, length)


def test_set_attrs(tmp_path):
    with mds.Writer(path := tmp_path / "set.mds") as writer:
        writer.set_attrs({"early": 1})
    with mds.Writer(path, "a") as writer:
        writer.append(speech())
    size = path.stat().st_size
    with mds.Writer(path, "a") as writer:
        writer.set_attrs({"rate": 8000, "steps": (steps := [1])})
        steps.append(2)
        assert mds.open(path).attrs == {"early": 1, "rate": 16000}
    assert mds.load(path) == speech().replace(attrs={"early": 1, "rate": 8000, "steps": [1]})
    assert path.stat().st_size < 1.5 * size
    with mds.Writer(path, "a") as writer:
        writer.set_attrs(None)
        writer.set_attrs({"new": 1, "gone": None})
        writer.append(speech().replace(attrs={"rate": None, "new": 2, "gone": 3}))
    assert mds.open(path).attrs == {"new": 1}
    mds.verify(path)


def test_join_on_a_column_for_each_set(held):
    data, other = held(speech(2)), held(MultiDataSet({"name": text("u1", "u0"), "x": [1, 0]}))
    assert data.join(other, on=("utt", "name")) == speech(2).replace(features={"x": [0, 1]})
    assert data.join(other, on=([1, 1], other.features["x"])).column("name").tolist() == ["u1"] * 2


def test_a_crop_works_alike_in_memory(held):
    assert held(speech()).features["tokens"][3, 1:].tolist() == [4, 5]


def test_logic_on_columns_is_that_of_sql(held):
    pairs = list(itertools.product([True, False, None], repeat=2))
    data = held(mds.from_table([{"a": a, "b": b} for a, b in pairs]))
    a, b, (x, y) = data.column("a"), data.column("b"), map(pa.array, zip(*pairs, strict=True))
    either, both = a.copy(), a.copy()
    either |= b
    both &= b
    for ours, theirs in [
        *((each, pc.or_kleene(x, y)) for each in (a | b, np.logical_or(a, b), either)),
        *((each, pc.and_kleene(x, y)) for each in (a & b, np.logical_and(a, b), both)),
        (~((a != 1) & (b < 1)), pc.or_kleene(x, y)),
        (np.ones(9, bool) | b, pa.array([True] * 9)),
    ]:
        assert ours.tolist() == theirs.to_pylist()
        assert np.asarray(ours).tolist() == theirs.fill_null(False).to_pylist()


def test_numpy_never_takes_no_value_for_zero(held):
    data = held(mds.from_table({"score": [0.0, None, 0.9]}))
    score = data.column("score")
    assert np.isin(score, [0]).tolist() == [True, None, False]
    assert np.isin([0.0, 0.9], score[1:]).tolist() == [False, True]
    assert np.where(score < 0.5, "safe", "toxic").tolist() == ["safe", None, "toxic"]
    assert np.where(score < 0.5)[0].tolist() == np.flatnonzero(score < 0.5).tolist() == [0]
    assert np.concatenate([score, score]).tolist() == [0, None, 0.9] * 2
    assert (np.median(score), np.mean(score), np.count_nonzero(score < 1)) == (0.45, 0.45, 2)
    assert len(data.filter(lambda batch: ~np.isin(batch.column("score"), [0.9]))) == 1
    for function in (np.histogram, np.unique, np.nanmean, lambda a: np.select([a < 1], [1])):
        with pytest.raises(SchemaError, match=r"for zeros.*compressed"):
            function(score)
        function(score.compressed())
    for function in (np.minimum.reduce, np.add.accumulate, lambda a: a @ np.ones(len(a))):
        with pytest.raises(SchemaError, match=r"for zeros.*compressed"):
            function(score)
        function(score.compressed())
    assert b"mds" not in (pickled := pickle.dumps(score))
    assert pickle.loads(pickled).tolist() == score.tolist()


@pytest.mark.parametrize("by", [None, "a"])
@pytest.mark.parametrize(
    "field",
    [
        Field([[1, 7], [1, 8], [2, 8]], mask=[[True, False]] * 3),
        Field([["a", "b"], ["a", "cd"], ["e", "b"]], mask=[[True, False]] * 3),
        Field(Ragged([1, 7, 1, 8, 2, 8], [0, 2, 4, 6]), mask=Ragged([1, 0] * 3, [0, 2, 4, 6])),
    ],
)
def test_unique_ignores_what_a_mask_hides(held, field, by):
    data = MultiDataSet({"a": field})
    assert held(data).unique(by) == data[[0, 2]]


@pytest.mark.parametrize("metadata", [((), ()), ("id", ()), ((), "id"), ("id", "id")])
def test_a_join_by_position_checks_the_columns_that_both_sets_have(held, metadata):
    texts = held(mds.from_table({"id": ["a", "b"], "text": ["go", "stop"]}, metadata=metadata[0]))
    guesses = mds.from_table({"id": ["b", "a"], "guess": ["stop", "go"]}, metadata=metadata[1])
    with pytest.raises(SchemaError, match=r"column 'id', and it differs.*row 0.*on='id'"):
        texts.join(guesses)
    for joined in (texts.join(guesses[::-1]), texts.join(guesses, on="id")):
        assert joined.column("guess").tolist() == joined.column("text").tolist()


def test_equal_ids_of_another_type_or_role_are_kept_once():
    ours, other = (
        MultiDataSet({"id": np.int32([1, 2])}),
        MultiDataSet({"x": [5, 6]}, {"id": [1, 2]}),
    )
    assert ours.join(other) == ours.replace(features={"x": [5, 6]})


def test_two_keys_that_both_sets_have_are_ambiguous():
    ours = mds.from_table({"a": [1, 2], "b": [2, 1]}, metadata=["a", "b"])
    other = ours.replace(features={"x": [5, 6]})
    with pytest.raises(SchemaError, match="one key for each set or a key of two columns"):
        ours.join(other, on=("a", "b"))
    assert ours.join(other, on=(ours.column("a"), other.column("b"))).column("x").tolist() == [6, 5]


def test_a_join_refuses_attrs_that_disagree():
    ours, other = (MultiDataSet({name: [1]}, attrs={"by": name}) for name in "ab")
    with pytest.raises(SchemaError, match="'a' in this set, but 'b' in other"):
        ours.join(other)
    assert ours.join(other, drop_attrs=["by"]).attrs == {}


@pytest.mark.parametrize("call", ["copy", "padded", "to_arrow", "to_pandas"])
def test_every_way_into_memory_keeps_to_the_limit(call):
    with pytest.raises(mds.LimitError, match="load_bytes"):
        getattr(mds.open(speech(), limits=mds.Limits(load_bytes=100)), call)()


@pytest.mark.parametrize("long", [[0] * 100, [[0] * 100]])
def test_the_limit_counts_the_padding(long):
    data = MultiDataSet(Ragged.from_rows([long] + [[]] * 99))
    lazy = mds.open(data, limits=mds.Limits(load_bytes=50_000))
    assert lazy.copy() == data
    with pytest.raises(mds.LimitError, match="90,000"):
        lazy.padded()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("size", lambda data: data.windows("tokens", 10**30)),
        ("stride", lambda data: data.windows("tokens", 1, stride=10**30)),
        ("length", lambda data: data.packed("tokens", 10**30)),
    ],
)
def test_an_absurd_number_of_steps_is_refused_by_name(name, call):
    with pytest.raises(mds.LimitError, match=f"{name}=1,000,.* is past the limit"):
        call(speech())


def test_merge_chooses_fields_as_load_does(tmp_path):
    speech().save(path := tmp_path / "a.mds")
    expected = mds.load([path, speech()], fields="tokens")
    assert list(expected.schema) == ["tokens"]
    assert mds.merge([path, speech()], fields="tokens") == expected
    assert mds.merge([path, speech()], fields="tokens", out=tmp_path / "b.mds") == expected


def test_joining_a_few_rows_to_a_large_set_holds_only_their_keys(tmp_path, monkeypatch):
    monkeypatch.setattr("mds.sources.streaming.portions.__defaults__", (None, 8000))
    MultiDataSet({"id": np.arange(100_000), "x": np.arange(100_000)}).save(tmp_path / "a.mds")
    large, few = mds.open(tmp_path / "a.mds"), MultiDataSet({"id": [7, 3]})
    with peak_bytes() as peak:
        assert few.join(large, on="id").features["x"].tolist() == [7, 3]
    assert peak() < 1_000_000


@pytest.mark.parametrize("times", [1, 9])
def test_only_a_key_that_is_asked_for_may_not_come_twice(times):
    other = MultiDataSet({"id": [1, 2, 2], "x": [4, 5, 6]})
    assert MultiDataSet({"id": [1] * times}).join(other, on="id").features["x"][0] == 4
    with pytest.raises(mds.SchemaError, match="rows 1 and 2 both have the key 2"):
        MultiDataSet({"id": [2] * times}).join(other, on="id")
