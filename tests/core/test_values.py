"""Building sets, and what they do in memory."""

import copy
import datetime

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import mds
from mds import Field, MultiDataSet, Ragged, SchemaError
from tests.support import speech

X = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
STEPS = np.array([[1, 1, 0, 0], [1, 1, 1, 1]], bool)


def test_the_three_forms_of_arguments():
    assert list(MultiDataSet(X, [X, X]).fields) == ["features_0", "labels_0", "labels_1"]
    assert MultiDataSet([[1, 2], [3, 4], [5, 6]]).features[0].shape == (3, 2)
    assert MultiDataSet([np.float32(1), np.float32(2)]).features[0].shape == (2,)
    by_list = MultiDataSet({"a": X, "b": X}, features_masks=[None, STEPS], time_axis=1)
    assert by_list == MultiDataSet({"a": X, "b": X}, features_masks={"b": STEPS}, time_axis=1)
    assert by_list.features_masks["a"] is None
    assert by_list.features_masks[-1] is STEPS
    assert by_list.has_masks
    assert MultiDataSet(X, features_masks=[1, 0]).features_masks[0].tolist() == [1, 0]


def test_no_masks_equals_a_list_of_absent_masks():
    assert MultiDataSet([X, X], features_masks=[None, None]) == MultiDataSet([X, X])


def test_mappings_are_read_only_and_say_what_they_hold():
    dataset = speech()
    with pytest.raises(TypeError):
        dataset.features["audio"] = X
    with pytest.raises(TypeError):
        dataset.attrs["rate"] = 1
    with pytest.raises(KeyError, match="audio"):
        dataset.features["id"]
    with pytest.raises(IndexError):
        dataset.labels[2]
    with pytest.raises(TypeError, match="unhashable"):
        hash(dataset)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: MultiDataSet({"a": X}, {"b": X[:1]}), "'b' has 1 examples.*'a' has 2"),
        (lambda: MultiDataSet(X, metadata=[1]), "metadata has 1 examples"),
        (lambda: MultiDataSet({"a": X}, features_masks=[np.ones(3)]), "'a'.*mask has 3"),
        (lambda: MultiDataSet({"a": X}, {"a": X}), "both a feature and a label"),
        (lambda: MultiDataSet({1: X}), "not text"),
        (lambda: MultiDataSet({"\ud800": X}), "surrogate"),
        (lambda: MultiDataSet([X, None]), "features_1"),
        (lambda: MultiDataSet([X, X], features_masks=[STEPS]), "1 slots for the 2"),
        (lambda: MultiDataSet(X, features_masks={"x": STEPS}), "names 'x'"),
        (lambda: MultiDataSet(X, features_masks=STEPS), "needs a time_axis"),
        (lambda: MultiDataSet(X, features_masks=STEPS[:, :3], time_axis=1), "does not fit"),
        (lambda: MultiDataSet(Field(X, mask=[1, 1]), features_masks=[1, 1]), "give one"),
        (lambda: MultiDataSet(Field(X, time_axis=1), time_axis={"features_0": 2}), "says 2"),
        (lambda: MultiDataSet(X, time_axis={"typo": 1}), "no field 'typo'"),
        (lambda: MultiDataSet({"a": [[1], [2, 3]]}), "'a'.*Ragged.from_rows"),
        (lambda: MultiDataSet(np.array([{}, {}])), "'object'"),
        (lambda: MultiDataSet(np.zeros(2, "i4,i4")), "cannot be stored"),
        (lambda: MultiDataSet(np.float32(1)), "no axes"),
        (lambda: MultiDataSet([1, "a"]), "mixed items"),
        (lambda: MultiDataSet([2**53 + 1, 0.5]), "mixed items"),
        (lambda: MultiDataSet([2**64 - 1, -1]), "mixed items"),
        (lambda: MultiDataSet(np.ma.array([1, 2], mask=[0, 1])), "lose its mask"),
        (lambda: MultiDataSet(X, metadata={"a": 1, "b": 2}), "one item per example"),
        (lambda: MultiDataSet(X, metadata="ab"), "one item per example"),
        (lambda: MultiDataSet(X, metadata=[0, {1: 2}]), "row 1.*not text"),
        (lambda: MultiDataSet(X, metadata=[2**64, 0]), "row 0.*64"),
        (lambda: MultiDataSet(X, metadata=[np.datetime64(1, "ns"), 0]), "datetime64"),
        (lambda: MultiDataSet(X, attrs={"when": datetime.date.min}), "attrs.*date"),
        (lambda: Field(X, time_axis=0), "time_axis=0"),
        (lambda: Field(X, time_axis=3), "time_axis=3"),
        (lambda: Field(X, mask=np.array(["a", "b"])), "mask holds"),
        (lambda: Field(X, classes=["a"]), "integer codes"),
        (lambda: Field([0, 2], classes=["a", "b"]), "code 2"),
        (lambda: Field([0], classes=["a", "a"]), "twice"),
        (lambda: Field([0], classes={"a", "b"}), "code order"),
        (lambda: Field(np.zeros(1, np.uint8), pad_value=-1), "uint8 cannot hold"),
        (lambda: Field([1], pad_value=0.5), "cannot hold"),
        (lambda: Field([1], pad_value=np.nan), "cannot hold"),
        (lambda: Field(np.array(["a"]), pad_value="<pad>"), "cannot hold"),
        (lambda: Ragged.from_rows([np.int16([9]), np.float32([1])]), "int16 beside .* float32"),
        (lambda: Field([np.uint8([9]), np.float32([1])]), "uint8 beside .* float32"),
        (lambda: Field(X, pad_value=1e300), "cannot hold"),
        (lambda: Field(Ragged.from_rows([[1]]), mask=[[1]]), "does not fit"),
        (lambda: Field(Ragged.from_rows([[1]]), time_axis=1), "takes no time_axis"),
        (lambda: Field([[1]], mask=Ragged.from_rows([[1]])), "does not fit"),
        (lambda: Field(Ragged([1], [0, 1, 1]), mask=Ragged([1], [0, 0, 1])), "row 0 has 1 steps"),
        (lambda: Ragged([1, 2], [0, 1]), "from 0 to 1"),
        (lambda: Ragged([1, 2], [0, 2, 1, 2]), "fall at position 2"),
        (lambda: Ragged([1, 2], [0.0, 2.0]), "float64"),
        (lambda: Ragged.from_rows([1, 2]), "row 0"),
        (lambda: Ragged.from_rows([X[0], X[0].T]), "first axis only"),
        (lambda: Ragged.from_rows([[300]], np.uint8), "cannot hold 300"),
        (lambda: Ragged.from_rows([np.array([1]), np.array(["a"])]), "convert them"),
        (lambda: speech().sample(13), "replace=True"),
        (lambda: speech().shuffle(-1), "seed"),
    ],
)
def test_bad_input_is_refused_with_its_cause(build, words):
    with pytest.raises(SchemaError, match=words):
        build()


def test_a_cycle_in_metadata_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(SchemaError, match="nest deeper"):
        MultiDataSet([1], metadata=[loop])


def test_metadata_becomes_plain_python():
    items = [(np.int8(1), np.float32(0.5), np.True_, np.str_("s")), {"b": np.bytes_(b"x")}]
    metadata = MultiDataSet(X, metadata=items).metadata
    assert repr(list(metadata)) == "[[1, 0.5, True, 's'], {'b': b'x'}]"
    assert metadata == [[1, 0.5, True, "s"], {"b": b"x"}]
    assert metadata[-1:] == [metadata[1]]


def test_other_byte_orders_become_native():
    values = MultiDataSet(X.astype(">f4")).features[0]
    assert values.dtype == np.float32
    assert np.array_equal(values, X)


def test_views_share_memory_and_everything_else_is_its_own():
    dataset = speech()

    def shares(other):
        return np.shares_memory(other.features["audio"], dataset.features["audio"])

    assert MultiDataSet(X).features[0] is X
    assert all(map(shares, [dataset[1], dataset[2:5], dataset[::-2], dataset.select(slice(3))]))
    for own in (
        dataset.copy(),
        dataset.shuffle(),
        dataset[[1]],
        mds.merge([dataset]),
        copy.deepcopy(dataset),
    ):
        assert not shares(own)
        assert not np.shares_memory(
            own.features["tokens"].values, dataset.features["tokens"].values
        )
        assert own.features["audio"].flags.writeable
        assert own.features["tokens"].values.flags.writeable


@pytest.mark.parametrize(
    "index",
    [
        12,
        -13,
        [0, 12],
        np.array([2**64 - 1], np.uint64),
        [True],
        (0, 1),
        "audio",
        1.0,
        [0.5],
        True,
        None,
    ],
)
def test_a_bad_row_is_an_index_error(index):
    with pytest.raises(IndexError):
        speech()[index]


def test_indexing_leaves_the_callers_rows_alone():
    rows = np.array([-1, 0])
    assert speech()[rows].labels["id"].tolist() == [11, 0]
    assert rows.tolist() == [-1, 0]
    assert MultiDataSet(np.arange(300))[np.array([-1], np.int8)].features[0].tolist() == [299]


@pytest.mark.parametrize(
    "dataset",
    [
        MultiDataSet(labels=np.arange(3)),
        MultiDataSet(np.ones((3, 1, 2, 1, 2, 1, 2)), metadata=[1, 2, 3]),
        MultiDataSet([np.ones(3), np.ones(3)], features_masks=[None, np.ones(3)]),
        MultiDataSet(metadata=[1, 2, 3]),
    ],
    ids=["no features, rank 1", "no labels, rank 7", "an absent mask", "only metadata"],
)
def test_every_operation_takes_every_set_and_keeps_its_metadata(dataset):
    assert dataset.copy() == mds.merge(dataset.as_list()) == dataset
    order = np.random.RandomState([5, 0]).permutation(3)
    assert dataset.shuffle(5) == dataset[order]
    assert dataset.nbytes == sum(dataset.memory_footprint(by_field=True).values())


def test_sampling():
    ids = speech().sample(12, seed=1).labels["id"]
    assert sorted(ids) == list(range(12))
    repeated = speech().sample(50, seed=1, replace=True)
    assert [item["utt"] for item in repeated.metadata] == [f"u{i}" for i in repeated.labels["id"]]
    assert speech(99).shuffle() != speech(99).shuffle()


def test_large_copies_take_the_threaded_path():
    dataset = MultiDataSet(np.arange(5_000_000).reshape(5000, 1000))
    order = np.random.RandomState([0, 0]).permutation(5000)
    assert np.array_equal(dataset.shuffle(0).features[0], dataset.features[0][order])
    assert mds.merge([dataset[:1700], dataset[1700:]]) == dataset


def test_ragged():
    ragged = Ragged.from_rows([np.array([1, 2], np.int8), [], np.array([3], np.int8)])
    assert (ragged.dtype, ragged.shape, ragged.lengths.tolist()) == (np.int8, (3, None), [2, 0, 1])
    assert ragged[-1].tolist() == [3]
    assert ragged[1:].offsets.tolist() == [0, 0, 1]
    assert [row.tolist() for row in ragged] == [[1, 2], [], [3]]
    assert Ragged.from_rows([[], [1]]).dtype == np.int64
    assert Ragged.from_rows([X[0, :0]]).shape == (1, None, 3)
    assert Ragged.from_rows([["a"], ["bcd"]], str).values.tolist() == ["a", "bcd"]
    nested = Ragged.from_rows([[[1, 2], [3]], [], [[4]]])
    assert nested[0][1].tolist() == [3]
    assert Ragged.from_rows(list(nested)) == nested
    assert Ragged.from_rows([nested[1]]).shape == (1, None, None)


def test_padding_nested_rows():
    rows = Ragged.from_rows([[X[0, :2], X[0, :1]], [X[1, :1]]])
    field = MultiDataSet(Field(rows, pad_value=-1)).padded().fields[0]
    assert field.values.shape == (2, 2, 2, 3)
    assert field.mask[..., 0].tolist() == [[[1, 1], [1, 0]], [[1, 0], [0, 0]]]
    assert field.values[1, :, :, 0].tolist() == [[12, -1], [-1, -1]]


def test_classes_pad_with_minus_one_if_the_dtype_can():
    def padded(dtype):
        return MultiDataSet(Field(Ragged.from_rows([[0], []], dtype), classes=["a"])).padded()

    assert padded(np.int8).features[0].tolist() == [[0], [-1]]
    with pytest.raises(SchemaError, match="signed dtype or set pad_value"):
        padded(np.uint8)


def test_replace():
    dataset = speech()
    scaled = dataset.replace(features={"audio": dataset.features["audio"] * 2, "new": np.ones(12)})
    assert list(scaled.features) == ["audio", "tokens", "new"]
    assert scaled.fields["audio"].mask is dataset.fields["audio"].mask
    assert (scaled.fields["audio"].time_axis, scaled.metadata) == (1, dataset.metadata)
    assert not dataset.replace(features={"audio": Field(np.ones(12))}).has_masks
    assert not dataset.replace(features_masks={"audio": None}).has_masks
    assert not dataset.replace(features_masks=None).has_masks
    assert dataset.replace(labels_masks={"id": np.ones(12)}).labels_masks["id"].sum() == 12
    assert list(dataset.replace(features={"audio": None}, labels=None).fields) == ["tokens"]
    assert dataset.replace(attrs={"new": 1}).attrs == {"rate": 16000, "new": 1}
    assert dataset.replace(attrs={"rate": None}) == dataset.replace(attrs=None)
    assert dataset.replace(metadata=None).metadata is None
    assert dataset == speech()
    with pytest.raises(SchemaError, match="no feature 'id'"):
        dataset.replace(features={"id": None})
    with pytest.raises(SchemaError, match="has 5 examples"):
        dataset.replace(labels={"id": np.arange(5)})


def one(value, dtype=np.float64, **options):
    return MultiDataSet(np.array([value], dtype), **options)


@pytest.mark.parametrize(
    ("a", "b", "words"),
    [
        (one(1), one(1 + 1e-9), "1 of 1 rows differ, first at row 0: 1.0 != 1.000000001"),
        (one(0.0), one(-0.0), "0.0 != -0.0"),
        (one(1), one(1, np.float32), "dtype: 'float64' != 'float32'"),
        (one(1), MultiDataSet(labels={"features_0": [1.0]}), "role"),
        (one(1), one(1, features_masks=[1]), "mask: None != int64 [N]"),
        (one(1, metadata=[1]), one(1, metadata=[1.0]), "the metadata: 1 of 1"),
        (one(1, metadata=[1]), one(1, metadata=[True]), "1 != True"),
        (one(1), one(1, metadata=[None]), "only the second"),
        (one(1, attrs={"a": 1}), one(1, attrs={"a": 2}), "attrs['a']: 1 != 2"),
        (one(1), MultiDataSet(Field([1.0], pad_value=2)), "pad_value: 0.0 != 2.0"),
        (MultiDataSet({"a": X, "b": X}), MultiDataSet({"b": X, "a": X}), "fields:"),
        (MultiDataSet(X), MultiDataSet(X, time_axis=1), "time_axis"),
        (MultiDataSet(X), MultiDataSet(X[:1]), "examples: 2 != 1"),
        (
            MultiDataSet(Field([0], classes=["a"])),
            MultiDataSet(Field([0], classes=["b"])),
            "classes",
        ),
        (
            MultiDataSet(Ragged([1, 2], [0, 1, 2])),
            MultiDataSet(Ragged([1, 2], [0, 2, 2])),
            "length 1 != 2",
        ),
    ],
)
def test_every_difference_counts(a, b, words):
    assert a != b
    assert a.fingerprint() != b.fingerprint()
    assert words in "\n".join(mds.diff(a, b))


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.complex64, ml_dtypes.bfloat16])
def test_all_nans_are_one_value(dtype):
    a = one(np.nan, dtype, metadata=[{"a": np.nan, "b": 1}])
    b = one(-np.nan, dtype, metadata=[{"b": 1, "a": -np.nan}])
    assert a.features[0].tobytes() != b.features[0].tobytes()
    assert (a == b, mds.diff(a, b), a.fingerprint()) == (True, [], b.fingerprint())


def test_equals_is_as_loose_as_asked():
    assert one(0.0).equals(one(-0.0))
    assert one(1).equals(one(1.05), atol=0.1)
    assert one(100).equals(one(105), rtol=0.1)
    assert not one(1).equals(one(1.2), atol=0.1)
    assert not one(2**62, np.int64).equals(one(2**62 + 1, np.int64))
    assert one(-128, np.int8).equals(one(127, np.int8), atol=255)
    assert not one(-128, np.int8).equals(one(127, np.int8), atol=254)
    assert not one(1, features_masks=[0.0]).equals(one(1, features_masks=[0.01]), atol=0.1)
    assert one(1, metadata=[1]).equals(one(1), metadata=False)
    assert not one(1, metadata=[1]).equals(one(1))
    assert one(1) != np.ones(1)


def test_repr():
    assert repr(speech()).splitlines() == [
        "MultiDataSet: 12 examples, metadata, 1 attr",
        "  feature  audio    float32 [N, 5, 3]  mask bool [N, 5]  time_axis=1",
        "  feature  tokens   int32 [N, *]       no mask",
        "  label    id       int64 [N]          no mask",
        "  label    speaker  int64 [N]          no mask           3 classes",
    ]
    assert "\x1b" not in repr(MultiDataSet({"\x1b[2J": X}))


def test_memory_footprint_counts_values_offsets_and_masks():
    sizes = {"audio": 12 * 5 * (3 * 4 + 1), "tokens": 18 * 4 + 13 * 8, "id": 96, "speaker": 96}
    assert speech().memory_footprint(by_field=True) == sizes


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"a": [2**53 + 1], "b": [0.5]}),
        lambda: [np.ma.array([1, 2], mask=[0, 1])] * 2,
        lambda: [np.int64(2**53 + 1), 0.5],
        lambda: [np.datetime64("2500-01-01"), np.datetime64(1, "ns")],
    ],
)
def test_no_conversion_changes_a_value(make):
    with pytest.raises(SchemaError, match="'x'"):
        MultiDataSet({"x": make()})


def test_conversions_that_lose_nothing():
    assert MultiDataSet(pd.DataFrame({"a": [1], "b": [1e300]})).features[0].tolist() == [[1, 1e300]]
    assert Ragged.from_rows([[2**63 + 1, 5]]).values.tolist() == [2**63 + 1, 5]
    dates = [np.datetime64("2000-01-01"), np.datetime64(1, "ns")]
    assert MultiDataSet(dates).features[0].dtype == "datetime64[ns]"


def test_replace_gives_a_new_array_a_name_that_is_free():
    rest = MultiDataSet([X, X]).replace(features={"features_0": None})
    assert list(rest.replace(features=[X, X]).features) == ["features_1", "features_2"]


def test_a_few_of_very_many_are_sampled_without_ordering_all():
    many = MultiDataSet(np.broadcast_to(np.int8(0), 10**12))
    assert len(many.sample(5, seed=0)) == 5
    chosen = [MultiDataSet(np.arange(64)).sample(4, seed=seed).features[0] for seed in range(200)]
    assert {len(set(rows)) for rows in chosen} == {4}
    assert set(np.concatenate(chosen)) == set(range(64))


def test_plain_integers_and_a_given_dtype_may_go_with_floats():
    rows = [np.float32([0.5]), np.int16([]), [1, 2]]
    assert Ragged.from_rows(rows).values.tolist() == [0.5, 1, 2]
    assert Ragged.from_rows([np.int16([9]), np.float32([1])], np.float32).values.tolist() == [9, 1]
