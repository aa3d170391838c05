"""Tables in memory: Python values, NumPy, pandas and pyarrow."""

import datetime
import decimal
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Field, MultiDataSet, Ragged
from tests.importers.helpers import x
from tests.support import peak_bytes, run_python, text


def by_rows(values, **options):
    return mds.from_table(({"x": value} for value in values), **options)


def by_column(values, **options):
    return mds.from_table({"x": values}, **options)


def by_arrow(values, **options):
    """From the middle of a longer array, so that no buffer starts at its first row."""
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return mds.from_table(
        pa.table({"x": pa.concat_arrays([array] * 3)[len(array) :][: len(array)]}), **options
    )


def by_pandas(values, **options):
    return mds.from_table(pd.DataFrame({"x": pd.Series(values, dtype=object)}), **options)


T, F = True, False
NOON = datetime.datetime(2020, 1, 1, 12)
BERLIN = datetime.timezone(datetime.timedelta(hours=1))
ALIKE = [
    ([2**62 + 1, None], x([2**62 + 1, 0], mask=[T, F])),
    ([1, 2.5], x([1.0, 2.5])),
    ([True, None], x([T, F], mask=[T, F])),
    (["a\0", "", None], x(text("a\0", "", ""), mask=[T, T, F])),
    ([b"\xff\0", None], x(np.array([b"\xff\0", b""], object), mask=[T, F])),
    ([None, None], x([0.0, 0.0], mask=[F, F])),
    ([[1, 2], [3, 4]], x(Ragged([1, 2, 3, 4], [0, 2, 4]))),
    ([[], None, [3]], x(Ragged([3], [0, 0, 0, 1]), mask=[T, F, T])),
    ([[1, None], []], x(Ragged([1, 0], [0, 2, 2]), mask=Ragged([T, F], [0, 2, 2]))),
    ([{}, None], x([0.0, 0.0], mask=[F, F])),
    (
        [[["a"], None]],
        x(Ragged(Ragged(text("a"), [0, 1, 1]), [0, 2]), mask=Ragged([T, F], [0, 2])),
    ),
    ([NOON.replace(tzinfo=BERLIN)], x(np.array(["2020-01-01T11"], "M8[us]"))),
    ([NOON.date(), None], x(np.array(["2020-01-01", 0], "M8[D]"), mask=[T, F])),
    ([decimal.Decimal("0.07")], x([0.07])),
    ([datetime.time(0, 0, 1)], x(np.array([10**6], "m8[us]"))),
    ([datetime.timedelta(seconds=1)], x(np.array([10**6], "m8[us]"))),
    (
        [{"a": 1, "b": {"c": "u"}}, {"a": None, "b": None}],
        MultiDataSet(
            {"x.a": Field([1, 0], mask=[T, F]), "x.b.c": Field(text("u", ""), mask=[T, F])}
        ),
    ),
    (
        [[{"a": 1, "b": 0.5}, {"a": 2}], []],
        MultiDataSet(
            {
                "x.a": Ragged([1, 2], [0, 2, 2]),
                "x.b": Field(Ragged([0.5, 0], [0, 2, 2]), mask=Ragged([T, F], [0, 2, 2])),
            }
        ),
    ),
]


@pytest.mark.parametrize("read", [by_rows, by_column, by_arrow, by_pandas])
@pytest.mark.parametrize(("values", "expected"), ALIKE, ids=[str(case[0])[:30] for case in ALIKE])
def test_every_kind_of_table_reads_alike(read, values, expected):
    assert mds.diff(read(values), expected) == []


@pytest.mark.parametrize("read", [by_rows, by_column, by_arrow, by_pandas])
def test_classes_are_sorted_and_a_null_has_none(read, tmp_path, suffix):
    expected = MultiDataSet(labels={"x": Field([1, -1, 0], classes=["a", "b"], mask=[T, F, T])})
    for out in (None, tmp_path / f"new/set.{suffix}"):
        assert read(["b", None, "a"], labels="x", classes="x", out=out) == expected
    assert os.listdir(tmp_path / "new") == [f"set.{suffix}"]
    assert read([[10, 9], [10]], classes="x") == x(Ragged([1, 0, 1], [0, 2, 3]), classes=[9, 10])


@pytest.mark.parametrize("read", [by_rows, by_column, by_pandas])
def test_numpy_arrays_are_dense_unless_named(read):
    one, two = np.ones((1, 3), np.float32), np.ones((2, 3), np.float32)
    assert read([two, None]) == x(np.stack([two, 0 * two]), mask=[T, F])
    assert (
        read([one, two], ragged="x")
        == read([list(one), list(two)])
        == x(Ragged.from_rows([one, two]))
    )
    assert read([np.array(["a", "bc"])]) == x(text("a", "bc")[None])
    assert read([np.int8(1), np.int16(2)]) == x(np.array([1, 2], np.int16))
    assert read([[], one, np.array([])], ragged="x") == x(Ragged(one, [0, 0, 1, 1]))
    assert read([[], one[:0]], ragged="x") == x(Ragged(one[:0], [0, 0, 0]))
    assert read(list(np.ma.masked_array([1, 2], [F, T]))) == x([1, 0], mask=[T, F])
    assert read([1, 2**63]) == x(np.array([1, 2**63], np.uint64))
    with pytest.raises(mds.SchemaError, match=r"row 1: column 'x'.*shapes.*ragged="):
        read([one, two])


@pytest.mark.parametrize("read", [by_rows, by_column, by_pandas])
@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([0.5, 1, 2**53 + 1], "row 2: column 'x': .*float64.*9007199254740993"),
        ([2**53 + 1, 0.5], "row 0: column 'x': .*9007199254740993"),
        ([2**63, -1], "row 1: column 'x': .*uint64.*-1"),
        ([1, 2**64], "row 1: column 'x': .*cannot hold"),
        ([1, None, "2"], "row 2: column 'x': it holds both numbers and text"),
        ([1, True], "row 1: column 'x': it holds both bools and numbers"),
        ([{"a": [1]}, {"a": 1}], "row 1: column 'x.a': it holds both lists and single"),
        ([[[1]], [[None]]], "row 1: column 'x': a null lies within one step"),
        (["a", "\ud800"], "row 1: column 'x': .*surrogate"),
        ([datetime.timedelta.max], "row 0: column 'x': no dtype holds"),
        ([decimal.Decimal("0.1234567890123456789")], "row 0: column 'x': no dtype holds"),
        ([1, {2}], "row 1: column 'x': a set cannot be stored"),
        ([np.array([2**53 + 1]), np.array([0.5])], "row 1: column 'x': .*int64 beside .*float64"),
    ],
)
def test_a_bad_row_is_named_and_leaves_no_output(read, values, words, tmp_path):
    with pytest.raises(mds.SchemaError, match=words):
        read(values, out=tmp_path / "set.mds")
    assert not os.listdir(tmp_path)


ROWS = st.fixed_dictionaries(
    {"id": st.just(0)},
    optional={
        "number": st.none() | st.integers(0, 3) | st.just(0.5),
        "kind": st.none() | st.sampled_from("abc"),
        "list": st.none() | st.lists(st.none() | st.integers(0, 3) | st.just(0.5), max_size=2),
        "boxes": st.lists(st.dictionaries(st.sampled_from("xy"), st.integers(0, 3)), max_size=2),
    },
)


@given(st.lists(ROWS, min_size=1, max_size=5))
def test_no_type_depends_on_which_rows_came_first(tmp_path_factory, rows):
    rows, out = [*rows, {"kind": "b"}], tmp_path_factory.mktemp("rows") / "set.mds"
    # With `ragged`, null lists may stand beside null steps.
    options = {"classes": "kind", "ragged": {"list", "boxes"} & set().union(*rows)}
    whole = mds.from_table(rows, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mds.importers.tables.rows.BATCH_ROWS", 1)
        patch.setattr("mds.importers.tables.api.BATCH_BYTES", 1)
        backwards = mds.from_table(rows[::-1], out=out, sync=False, **options)[::-1]
    assert whole == MultiDataSet({name: backwards.fields[name] for name in whole.fields})


def test_a_generator_may_fill_the_same_row_again():
    def rows():
        row = {"x": np.zeros(2)}
        for number in range(3):
            row["x"][:] = number
            yield row

    assert mds.from_table(rows()).features["x"][:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, pd.DataFrame])
def test_metadata_takes_whole_columns_and_parts_of_structs(form):
    rows = [
        {"id": "a", "more": {"tags": ["t"], "n": 1}},
        {"id": None, "more": {"tags": [], "n": 2}},
    ]
    data = mds.from_table(form(rows), metadata=["id", "more.tags"], labels="more")
    items = [{"id": "a", "more.tags": ["t"]}, {"id": None, "more.tags": []}]
    assert data == MultiDataSet(labels={"more.n": [1, 2]}, metadata=items)


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        ({"x": [1]}, {"labels": "y"}, r"labels: there is no column 'y'; choose among \['x'\]"),
        ({"x": [1], "y": [1, 2]}, {}, "lengths"),
        ({"x": "text"}, {}, "column 'x' is a str"),
        ({"x": [1.5]}, {"classes": "x"}, "classes are text or integers"),
        ({"x": [1]}, {"labels": "x", "metadata": "x"}, "choose one"),
        ({"x": [{1}]}, {"metadata": "x"}, "row 0: column 'x': a set cannot be stored"),
        ([{"a": {"b": 1}, "a.b": 2}], {}, "two columns have the name 'a.b'"),
        (pa.table([[1], [2]], ["x", "x"]), {}, "two columns have the name 'x'"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), {}, "two columns have the name 'x'"),
        (
            pa.table({"x": [decimal.Decimal("0.1234567890123456789")]}),
            {},
            "column 'x': no dtype holds",
        ),
        ([{"x": 1}, [2]], {}, "row 1 is"),
        (pa.chunked_array([[1]]), {}, "found a ChunkedArray; give a column a name"),
        (pd.DataFrame({"x": pd.period_range("2020", periods=1)}), {}, "column 'x': .*period"),
        (pd.DataFrame({"x": pd.Categorical(["a", 1])}), {}, "column 'x': it does not convert"),
        ([], {}, "no rows"),
        ("a.parquet", {}, "read_table"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_table_is_refused(table, options, words):
    with pytest.raises(mds.SchemaError, match=words):
        mds.from_table(table, **options)


def test_columns_are_converted_a_few_megabytes_at_a_time(tmp_path):
    with peak_bytes() as peak:
        mds.from_table({"text": ["x" * 5000] * 40_000}, out=tmp_path / "set.mds", sync=False)
    assert peak() < 80 << 20


def test_keys_that_are_data_are_refused():
    with pytest.raises(mds.LimitError, match=r"over 10,000 columns.*metadata"):
        mds.from_table({"counts": {str(number): 1}} for number in range(11_000))


GRID = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
PAIRS = pa.list_(pa.int64(), 2)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([[1, 2], None], PAIRS), x([[1, 2], [0, 0]], mask=[T, F])),
        (pa.array([[1, None], None], PAIRS), x([[1, 0], [0, 0]], mask=[[T, F], [F, F]])),
        (
            pa.array([[[1, 2], None]], pa.list_(PAIRS)),
            x(Ragged([[1, 2], [0, 0]], [0, 2]), mask=Ragged([T, F], [0, 2])),
        ),
        (
            pa.array([[[1], []]], pa.list_(pa.list_(pa.int64()), 2)),
            x(Ragged.from_rows([[[1], []]])),
        ),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(GRID), x(GRID)),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(GRID.transpose(0, 2, 1)),
            x(GRID.transpose(0, 2, 1)),
        ),
        (
            pa.DictionaryArray.from_arrays([2, None, 1], ["z", None, "a"]),
            x([1, -1, -1], classes=["z", "a"], mask=[T, F, F]),
        ),
        (pa.array([0.5]).dictionary_encode(), x([0.5])),
        (pa.array(["a", None], pa.string_view()), x(text("a", ""), mask=[T, F])),
        (
            pa.array([[1], None], pa.list_view(pa.int64())),
            x(Ragged([1], [0, 1, 1]), mask=[T, F]),
        ),
        (
            pa.array(np.array([1, 2], "f2"), mask=np.array([F, T])),
            x(np.array([1, 0], "f2"), mask=[T, F]),
        ),
        (pa.array([decimal.Decimal("0.07")]), x([0.07])),
        (pa.array([2**62 + 1], pa.decimal128(38, 0)), x([2**62 + 1])),
        (pa.array([datetime.time(0, 1)], pa.time32("s")), x(np.array([60], "m8[s]"))),
        (pa.RunEndEncodedArray.from_arrays([2], [7]), x([7, 7])),
        (
            pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
            MultiDataSet({"x.key": Ragged(text("k"), [0, 1]), "x.value": Ragged([1], [0, 1])}),
        ),
    ],
    ids=lambda each: str(getattr(each, "type", ""))[:40],
)
def test_arrow_types(array, expected):
    assert mds.diff(by_arrow(array), expected) == []
    empty = mds.from_table(pa.table({"x": array})[:0])
    assert [spec.column for spec in empty.schema.fields] == [
        spec.column for spec in expected.schema.fields
    ]


def test_a_tensor_of_variable_shape_is_ragged_on_its_first_axis():
    def table(shapes):
        storage = pa.struct({"data": pa.list_(pa.int64()), "shape": pa.list_(pa.int32(), 2)})
        marks = {
            "ARROW:extension:name": "arrow.variable_shape_tensor",
            "ARROW:extension:metadata": "{}",
        }
        rows = [{"data": list(range(a * b)), "shape": [a, b]} for a, b in shapes]
        return pa.table([rows], schema=pa.schema([pa.field("x", storage, metadata=marks)]))

    assert mds.from_table(table([(2, 2), (1, 2)])) == x(Ragged([[0, 1], [2, 3], [0, 1]], [0, 2, 3]))
    with pytest.raises(mds.SchemaError, match=r"row 1: column 'x': .*differ in shape"):
        mds.from_table(table([(2, 2), (1, 3)]))


def test_text_that_is_not_utf8_is_refused():
    with pytest.raises(mds.SchemaError, match=r"row 1: column 'x': .*UTF8"):
        mds.from_table(pa.table({"x": pa.array([b"a", b"\xff"]).view(pa.string())}))


def test_columns_of_any_kind_side_by_side():
    masked, tokens = np.ma.masked_array([1, 2], [F, T]), Ragged([1], [0, 0, 1])
    data = mds.from_table(
        {"a": masked, "b": tokens, "c": pa.array([1, 2]), "d": np.array(["u", "v"])}
    )
    assert data == MultiDataSet(
        {"a": Field([1, 0], mask=[T, F]), "b": tokens, "c": [1, 2], "d": text("u", "v")}
    )
    assert mds.from_table({"x": GRID}, ragged="x") == x(Ragged.from_rows(GRID))


def test_pandas_both_ways():
    frame = pd.DataFrame(
        {
            "plain": [1.5, np.nan],
            "gaps": pd.array([2**62 + 1, None], "Int64"),
            "text": ["a", None],
            "kind": pd.Categorical(["lo", "hi"], ["lo", "mid", "hi"]),
            "time": pd.to_datetime(["2020-01-01", None]).as_unit("us"),
        },
        index=pd.Index([7, 8], name="id"),
    )
    expected = MultiDataSet(
        {
            "id": [7, 8],
            "plain": [1.5, np.nan],
            "gaps": Field([2**62 + 1, 0], mask=[T, F]),
            "text": Field(text("a", ""), mask=[T, F]),
            "kind": Field([0, 2], classes=["lo", "mid", "hi"]),
            "time": Field(np.array(["2020-01-01", 0], "M8[us]"), mask=[T, F]),
        }
    )
    assert mds.diff(mds.from_table(frame), expected) == []
    back = expected.to_pandas()
    assert list(map(str, back.dtypes))[:5] == ["Int64", "Float64", "Int64", "string", "category"]
    assert (back["gaps"].tolist(), back["kind"].tolist()) == ([2**62 + 1, pd.NA], ["lo", "hi"])
    assert mds.diff(mds.from_table(back), expected) == []


def test_dicts_and_json_lines_need_no_pyarrow(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": "a"}')
    code = """
        sys.modules["pyarrow"] = None
        data = mds.read_table(sys.argv[1], classes="x")
        print(all(data == mds.from_table(t, classes="x") for t in ({"x": ["a"]}, [{"x": "a"}])))
        try:
            data.to_arrow()
        except ImportError as error:
            print(error)
    """
    assert run_python(code, tmp_path).startswith(
        "True\nthis needs pyarrow, from the extra multidataset[arrow]"
    )


def test_progress_counts_rows():
    for table, totals in (({"x": np.arange(100)}, [100, 100]), (iter([{"x": 1}] * 100), [100])):
        calls = []
        mds.from_table(table, progress=lambda *call, calls=calls: calls.append(call))
        assert [total for _, total in calls] == totals
        assert calls[-1] == (100, 100)


def test_a_table_too_large_for_memory_goes_to_a_file(tmp_path):
    table, limits = {"x": np.arange(100)}, mds.Limits(load_bytes=799)
    with pytest.raises(mds.LimitError, match="pass out="):
        mds.from_table(table, limits=limits)
    assert len(mds.from_table(table, limits=limits, out=tmp_path / "set.mds")) == 100


@pytest.mark.sweep
def test_a_frame_may_have_more_columns_than_rows_of_dicts():
    assert len(mds.from_table(pd.DataFrame(np.zeros((1, 10_001)))).fields) == 10_001


def test_arrays_become_lists_in_the_metadata():
    frame = pd.DataFrame({"x": [1], "tags": [np.array([1, 2])]})
    assert mds.from_table(frame, metadata="tags").metadata == [{"tags": [1, 2]}]


def test_two_levels_of_an_index_with_one_name_are_refused():
    index = pd.MultiIndex.from_arrays([[1], [2]], names=["id", "id"])
    with pytest.raises(mds.SchemaError, match="'id' is used twice"):
        mds.from_table(pd.DataFrame({"x": [3]}, index))


@pytest.mark.parametrize("null", [np.ma.masked, np.ma.array(3, mask=True)], ids=["constant", "own"])
def test_a_masked_value_is_a_null(null):
    rows = [{"x": null, "m": null}, {"x": np.ma.array(1, mask=False), "m": 2}]
    expected = MultiDataSet(
        {"x": Field([0, 1], mask=[False, True])}, metadata=[{"m": None}, {"m": 2}]
    )
    assert mds.from_table(rows, metadata="m") == expected
