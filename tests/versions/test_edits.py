"""`update`, `trim_classes`, `find(missing=)` and `diff(on=)`, in memory and lazily."""

import numpy as np
import pytest

import mds
from tests.support import speech


@pytest.fixture(params=["memory", "lazy"])
def held(request, tmp_path):
    names = iter(range(99))

    def stored(data):
        return data.commit(tmp_path / str(next(names)), sync=False)

    return stored if request.param == "lazy" else lambda data: data


def table(**columns):
    return mds.from_table(
        [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )


def test_update_changes_only_the_matching_rows_of_the_given_fields(held):
    data, new = held(speech(6)), speech(6, steps=7, first=2)[[3, 0]]
    other = held(new.replace(features={"tokens": None}, labels={"speaker": None}))
    result = data.update(other, on="id")
    assert type(result) is type(data)
    expected = mds.merge([speech(6), new])[[0, 1, 7, 3, 4, 6]].fields["audio"]
    assert result == speech(6).replace(features={"audio": expected})
    assert data.update(other.replace(labels=None), on="utt") == result


def test_update_takes_a_table_of_corrections_in_the_types_of_the_set(held):
    data = mds.MultiDataSet(
        {"score": np.float32([1, 2, 3]), "file": ["a", "b", "c"]},
        {"text": mds.Field(["x", "", "z"], mask=[True, False, True]), "count": np.int8([1, 2, 3])},
    ).replace(labels={"speaker": mds.Field(np.int8([0, 1, 0]), classes=["ann", "bo"])})
    fixes = table(
        name=["c", "b"], score=[0.5, 7], text=[None, "y"], count=[9, 8], speaker=["cy", "ann"]
    )
    result = held(data).update(held(fixes), on=("file", "name"))
    assert [(f.name, f.role, f.dtype) for f in result.schema.fields] == [
        (f.name, f.role, f.dtype) for f in data.schema.fields
    ]
    assert {name: result.column(name).tolist() for name in data.schema} == {
        "score": [1, 7, 0.5],
        "file": ["a", "b", "c"],
        "text": ["x", "y", None],
        "count": [1, 8, 9],
        "speaker": ["ann", "ann", "cy"],
    }


def test_update_clears_any_field_with_a_column_of_only_none(held, tmp_path):
    data = speech(3).replace(features={"text": ["a", "secret", "c"]})
    names = ["text", "tokens", "audio", "speaker"]
    result = held(data).update(table(id=[1], **{name: [None] for name in names}), on="id")
    expected = data.rename({name: f"old {name}" for name in names}).join(
        data[[0, 2]], on="id", missing="mask"
    )
    assert result == data.replace(
        features={name: expected.fields[name] for name in names[:3]},
        labels={"speaker": expected.fields["speaker"]},
    )
    assert result.column("text").tolist() == ["a", None, "c"]
    assert result.commit(tmp_path / "corpus", sync=False) == result


def test_update_takes_classes_by_name_and_bare_integers_as_codes(held):
    data = held(speech(3))
    for speaker in (mds.Field([0], classes=["cy"]), [2], ["cy"]):
        result = data.update(mds.MultiDataSet({"id": [0], "speaker": speaker}), on="id")
        assert result.column("speaker").tolist() == ["cy", "bo", "cy"]


def test_update_keeps_the_pad_value_and_changes_every_row_that_has_the_key(held):
    data = mds.MultiDataSet({"who": [1, 2, 1], "age": mds.Field([5.0, 6, 5], pad_value=-1)})
    result = held(data).update(table(who=[1], age=[40.0]), on="who")
    assert result == data.replace(features={"age": np.array([40.0, 6, 40])})
    assert held(data).update(table(who=[1], age=[4.0])[:0], on="who") == data


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (
            {"id": [1, 77, 78], "speaker": [0, 0, 0]},
            "no row has the key 77, nor 1 more.*mds.append",
        ),
        ({"id": [1, 1], "speaker": [0, 1]}, "in other: rows 0 and 1 both have the key 1"),
        ({"id": ["1"], "speaker": [0]}, "the keys are text, but in this set numbers"),
        ({"id": [1], "speeker": [0]}, "other has a field 'speeker'.*use join"),
        ({"id": [1]}, "no field besides the key"),
        ({"id": [1], "speaker": [3]}, "'speaker' of other: the code 3 has no name"),
        ({"id": [1], "tokens": mds.Ragged([2**40], [0, 1])}, "int32 cannot hold"),
        ({"id": [1], "tokens": mds.Ragged(["a"], [0, 1])}, "'tokens'.*int32 in this set"),
        ({"speaker": [0]}, "on='id', in other"),
    ],
)
def test_a_wrong_update_is_refused(held, other, words):
    with pytest.raises(mds.SchemaError, match=words):
        held(speech(3)).update(mds.MultiDataSet(other), on="id")


def test_update_refuses_other_attrs_and_integers_that_may_be_names():
    with pytest.raises(mds.SchemaError, match=r"attrs\['rate'\].*replace\(attrs=None\)"):
        speech(3).update(speech(1).replace(attrs={"rate": 8000}), on="id")
    data = mds.MultiDataSet({"id": [0, 1], "year": mds.Field([0, 1], classes=[1, 2])})
    with pytest.raises(mds.SchemaError, match="may be codes, or the names"):
        data.update(table(id=[0], year=[1]), on="id")


def test_many_updates_stay_one_flat_set(held):
    data = held(mds.MultiDataSet({"id": np.arange(20), "n": np.zeros(20, int)}))
    for n in range(200):
        data = data.update(mds.MultiDataSet({"id": [n % 20], "n": [n]}), on="id")
    assert data.features["n"][:].tolist() == list(range(180, 200))


@pytest.mark.parametrize(
    ("field", "classes", "codes"),
    [
        (mds.Field([3, -1, 1], classes=["a", "b", "c", "d"]), "bd", [1, -1, 0]),
        (mds.Field([3, 0, 1], mask=[1, 0, 1], classes=["a", "b", "c", "d"]), "bd", [1, -1, 0]),
        (mds.Field([3, 1, 1], mask=[1, 0, 1], classes=["a", "b", "c", "d"]), "bd", [1, 0, 0]),
        (mds.Field(np.uint8([3, 9, 3]), pad_value=9, classes=["a", "b", "c", "d"]), "d", [0, 9, 0]),
        (
            mds.Field([3, 3, 3], pad_value=2, classes=["a", "b", "c", "d"]),
            ["<pad>", "d"],
            [1, 1, 1],
        ),
        (mds.Field([3, 3, 3], pad_value=0, classes=[4, 5, 6, 7]), [-1, 7], [1, 1, 1]),
        (mds.Field([3, 2, 3], pad_value=2, classes=["a", "b", "c", "d"]), "cd", [1, 0, 1]),
        (mds.Field(mds.Ragged([2, 0], [0, 0, 2, 2]), classes=["a", "b", "c"]), "ac", [1, 0]),
        (mds.Field([-1, -1, -1], classes=["a"]), "", [-1, -1, -1]),
    ],
)
def test_trim_classes_keeps_the_names_that_rows_have(held, tmp_path, field, classes, codes):
    data = held(mds.MultiDataSet({"y": field}))
    trimmed = data.trim_classes()
    assert type(trimmed) is type(data)
    for each in (trimmed, trimmed.commit(tmp_path / "0", sync=False)):
        found = each.copy().fields["y"]
        assert found.classes == tuple(classes)
        assert getattr(found.values, "values", found.values).tolist() == codes
        assert found.pad_value == {2: 0}.get(field.pad_value, field.pad_value)


def test_trim_classes_takes_the_names_of_fields(held):
    data = held(speech(2).replace(labels={"kind": mds.Field([1, 1], classes=["a", "b"])}))
    assert [f.classes for f in data.trim_classes("kind").schema.fields[-2:]] == [
        ("ann", "bo", "cy"),
        ("b",),
    ]
    for name, words in [("id", "has no classes"), ("gone", "there is no field")]:
        with pytest.raises(mds.SchemaError, match=f"fields: .*{words}"):
            data.trim_classes(name)


def test_find_may_drop_the_keys_that_are_gone(held):
    data = held(speech(5))
    assert data.find("utt", ["u4", "gone", "u1"], missing="drop").tolist() == [4, 1]
    assert (data.find("id", 3, missing="drop"), data.find("id", 9, missing="drop")) == (3, None)
    with pytest.raises(KeyError, match='missing="drop"'):
        data.find("id", [9])
    with pytest.raises(mds.SchemaError, match="the keys are text, but the column has numbers"):
        data.find("id", ["1", "2"], missing="drop")


def test_diff_pairs_rows_by_a_key(held):
    old = held(speech(9))
    new = mds.open([old.select([8, 7, 5, 4, 2, 1]), speech(1, first=10)]).trim_classes()
    new = new.update(mds.MultiDataSet({"id": [5], "tokens": mds.Ragged([6], [0, 1])}), on="id")
    assert mds.diff(old, new, on="utt") == [
        "only in the first: 3 rows: 'u0', 'u3', 'u6'",
        "only in the second: 1 row: 'u10'",
        "field 'speaker': only the first has the classes ['ann']",
        "field 'tokens': 1 of 6 rows differ, first at key 'u5': 5 != 6",
    ]
    assert mds.diff(old, old.shuffle(0), on="id") == []


def test_diff_shows_classes_from_where_they_differ():
    a, b = (mds.MultiDataSet(mds.Field([0], classes=[*range(50), last])) for last in "ab")
    assert mds.diff(a, b) == ["field 'features_0': classes from code 50: ('a',) != ('b',)"]


@pytest.mark.parametrize("seed", range(8))
def test_integer_keys_match_as_their_texts_do(seed):
    random = np.random.RandomState(seed)
    ours, theirs = (random.randint(-9, 30, size) for size in random.randint(0, 12, 2))

    def joined(as_keys):
        other = mds.MultiDataSet({"key": as_keys(theirs), "row": np.arange(len(theirs))})
        try:
            data = mds.MultiDataSet({"key": as_keys(ours.astype(np.int8))})
            return data.join(other, on="key", missing="mask").column("row").tolist()
        except mds.SchemaError as error:
            return str(error).replace("'", "")

    assert joined(np.asarray) == joined(lambda keys: keys.astype("U3"))


def test_a_delivery_may_have_only_whole_numbers_or_only_blanks_in_a_column(tmp_path):
    def delivery(*rows):
        return mds.from_table(
            [dict(zip(["who", "score", "note"], row, strict=True)) for row in rows], classes="who"
        )

    mds.append(tmp_path / "a", delivery(("ann", 1.5, "noisy")), sync=False)
    both = mds.append(tmp_path / "a", delivery(("bo", 2, None)), sync=False)
    assert both == delivery(("ann", 1.5, "noisy"), ("bo", 2, None))
    with pytest.raises(mds.SchemaError, match="9007199254740993"):
        mds.append(tmp_path / "a", delivery(("bo", 2**53 + 1, None)))

    # The other way round, the corpus's nulls take the new type, but its integers are the user's.
    one, other = delivery(("ann", 1, None)).commit(tmp_path / "b"), delivery(("bo", 2.5, "noisy"))
    with pytest.raises(mds.SchemaError, match=r"one.conform.mds.open.other, fields='score'"):
        mds.append(tmp_path / "b", other)
    one.conform(mds.open(other, fields="score")).commit(tmp_path / "b", sync=False)
    assert mds.append(tmp_path / "b", other) == delivery(("ann", 1, None), ("bo", 2.5, "noisy"))


@pytest.mark.parametrize("hidden", [0.0, 2.5])
def test_masked_floats_are_appended_as_a_merge_takes_them(tmp_path, hidden):
    masked = mds.MultiDataSet({"y": mds.Field([hidden], mask=[False])})
    narrow = mds.MultiDataSet({"y": np.float32([1])})
    for number, (first, second) in enumerate([(masked, narrow), (narrow, masked)]):
        first.commit(folder := tmp_path / str(number), sync=False)
        both = mds.append(folder, second, promote=True, sync=False)
        assert both == mds.merge([first, second], promote=True)
    assert masked.conform(narrow).features["y"].tolist() == [hidden]
