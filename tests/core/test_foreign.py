"""Columns of pandas and Arrow in the constructor: exact values, nulls as masks, or a refusal."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import mds
from mds import Field, MultiDataSet, Ragged, SchemaError
from tests.support import run_python, text

BIG = 2**53 + 1


def field(values, **options):
    return MultiDataSet({"x": Field(values, **options)})


@pytest.mark.parametrize(
    "column",
    [
        pa.array([BIG, None]),
        pa.chunked_array([[BIG], [None]], pa.int64()),
        pa.chunked_array([pa.array([BIG, None]).dictionary_encode()]),
        pa.DictionaryArray.from_arrays([0, 1], [BIG, None]),
        pa.RunEndEncodedArray.from_arrays([1, 2], [BIG, None]),
        pd.Series([BIG, None], dtype="Int64"),
        pd.Series([BIG, None], dtype="int64[pyarrow]"),
        pd.Series([BIG, None], dtype=object),
        pd.array([BIG, None], "Int64"),
        pd.Index([BIG, None], "Int64"),
        pd.Categorical.from_codes([0, -1], [BIG]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_null_is_a_mask_and_rounds_no_neighbour(column):
    assert MultiDataSet({"x": column}) == field([BIG, 0], mask=[True, False])
    with pytest.raises(SchemaError, match="holds nulls"):
        Ragged.from_rows([column])
    with pytest.raises(SchemaError, match="holds nulls"):
        MultiDataSet({"x": [[column], [column]]})
    with pytest.raises(SchemaError, match=r"mask: .* holds nulls"):
        Field([1, 2], mask=column)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, 2], pa.int8()),
        pa.array([1, 2], pa.int8()).dictionary_encode(),
        pa.array([1], pa.timestamp("ms", "Asia/Tokyo")),
        pa.table({"a": [np.inf, 2.0], "b": [1, 2]}),
        pa.record_batch({"a": pa.array([1], pa.uint8()), "b": pa.array([-1], pa.int8())}),
        pd.Series([1.5, np.nan], dtype=np.float32),
        pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01"])),
        pd.Series([3, 4], dtype=np.int16).astype("category"),
        pd.Series(pd.arrays.SparseArray([0, 3])),
        pd.DataFrame({"a": [1, 2], "b": [0.5, np.nan]}),
        pd.DataFrame([[1, 2.5]], columns=["a", "a"]),
    ],
    ids=lambda column: type(column).__name__,
)
def test_what_numpy_converts_exactly_keeps_its_dtype(column):
    assert MultiDataSet({"x": column}) == field(np.asarray(column))


def test_the_dtype_is_not_numpys_where_that_is_a_worse_fit():
    assert field(pd.DataFrame({"a": np.uint64([1]), "b": [-1]})) == field([[1, -1]])
    gaps = pa.array([4, None], pa.int8()).dictionary_encode()
    assert field(gaps) == field(np.int8([4, 0]), mask=[True, False])


def test_the_labels_of_a_series_do_not_make_it_a_table():
    assert Field(pd.Series({"column_names": 1, "columns": 2})).values.tolist() == [1, 2]


def test_a_refused_column_is_not_called_a_table():
    with pytest.raises(SchemaError, match=r"^field 'x': its type is 'pandas\.interval'"):
        MultiDataSet({"x": pd.cut([1, 2], 2)})
    with pytest.raises(SchemaError, match=r"^field 'x': row 2: it holds both numbers and text"):
        MultiDataSet({"x": pd.Series([1, 2, "a", 4])})
    with pytest.raises(SchemaError, match=r"^field 'x': row 1: a null lies within one step"):
        MultiDataSet({"x": pa.array([[[1]], [[None]], []])})
    with pytest.raises(SchemaError, match=r"^field 'x': a set is not an array"):
        MultiDataSet({"x": field([1])})


@pytest.mark.parametrize(
    "chunk",
    [
        pa.array(["a", None]),
        pa.array([[b"a"], None]),
        pa.array([{"a": "u", "b": "v"}]),
        pa.array([["a", "b"], None], pa.list_(pa.string(), 2)),
    ],
)
def test_chunks_too_large_for_offsets_of_32_bits(monkeypatch, chunk):
    expected = field(pa.concat_arrays([chunk, chunk]))
    monkeypatch.setattr("mds.core.convert.arrow._SMALL_BYTES", 0)
    assert field(pa.chunked_array([chunk, chunk])) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (pd.Series([BIG, 1], dtype="Int64"), [BIG, 1]),
        (pd.Series(["a", "b"], dtype="string"), ["a", "b"]),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), np.int8([[1, 2]])),
        (pa.array([BIG, BIG]).dictionary_encode(), [BIG, BIG]),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}), [[1, 0.5], [2, 1.5]]),
    ],
)
def test_a_column_as_the_value_of_one_row(cell, expected):
    assert mds.from_table({"x": [cell, cell]}) == field([expected, expected])


def test_a_null_in_the_value_of_one_row_is_refused():
    with pytest.raises(SchemaError, match=r"row 1: column 'x': .* holds nulls"):
        mds.from_table({"x": [pa.array([1]), pa.array([None], pa.int64())]})


def test_a_field_needs_only_the_core():
    code = """
        import pandas
        mds.Field(pandas.Series(["a", None], dtype="category"))
        print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("mds.")}))
    """
    assert set(run_python(code).split()) <= {"base", "core", "old_names"}


def test_plain_columns_are_not_copied():
    values = np.arange(6.0)
    for column in (
        pa.array(values),
        pd.Series(values, copy=False),
        pd.DataFrame(values.reshape(3, 2), copy=False),
    ):
        assert np.shares_memory(Field(column).values, values)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a\0", None]),
        pa.array([[1, None], []]),
        pa.array([[1.5, None], [2, 3]], pa.list_(pa.float32(), 2)),
        pa.array([1, None], pa.timestamp("s")),
        pa.array([True, None]),
        pd.Series(["b", None, "a"], dtype="category"),
        pd.Series(["a", np.nan]),
        pd.Series([[1], [2, 3]]),
        pd.array([1, None], "Int8"),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_column_is_what_from_table_makes_of_it(column):
    assert MultiDataSet({"x": column}) == mds.from_table({"x": column})


@pytest.mark.parametrize(
    "table",
    [
        pa.table,
        lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
        lambda columns: pa.table(columns).to_struct_array(),
    ],
)
def test_a_table_is_one_array_if_that_is_exact(table):
    assert MultiDataSet(
        {"x": table({"a": [BIG, None], "b": pa.array([1, 2], pa.uint64())})}
    ) == field([[BIG, 1], [0, 2]], mask=[[True, True], [False, True]])
    assert MultiDataSet({"x": table({"a": ["u"], "b": ["v"]})}) == field(text(["u", "v"]))
    for other, problem in (
        ([0.5], "column .*a.*cannot hold 9007199254740993"),
        (["u"], "int64 and text"),
        ([[1]], "one fixed shape"),
    ):
        with pytest.raises(SchemaError, match=f"field 'x'.*{problem}.*mds.from_table"):
            MultiDataSet({"x": table({"a": [BIG], "b": other})})


def test_an_index_of_several_levels_is_a_table():
    assert field(pd.MultiIndex.from_arrays([[1], [2]])) == field([[1, 2]])


def test_nulls_combine_with_a_mask_and_take_the_pad_value():
    column = pa.array([1, None, 0])
    assert field(column, mask=[0.5, 2, 0], pad_value=9) == field(
        [1, 9, 0], mask=[0.5, 0, 0], pad_value=9
    )
    assert field(column, classes=["a", "b"]).features["x"].tolist() == [1, -1, 0]
    steps = field(pa.array([[1, None], [2]]), mask=[True, False]).features_masks["x"]
    assert steps == Ragged.from_rows([[True, False], [False]])
    frame = pa.table({"a": [1, None], "b": [1, 2]})
    assert field(frame, mask=[0, 3]).features_masks["x"].tolist() == [[0, 0], [0, 3]]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("mask", "given", "expected"),
    [
        ([False, True, True], pa.array([1, None, 0]), field([1, 0, 0], mask=[True, False, True])),
        ([False, True, True], [1, None, 0], field([1, 0, 0], mask=[True, False, True])),
        ([False, True, True], [4, 5, 6], field([4, 5, 6])),
        ([False, True, True], [None] * 3, field([0, 0, 0], mask=[False] * 3)),
        ([0, 0.5, 2], [4, 5, None], field([4, 5, 0], mask=[1, 0.5, 0])),
        (None, ["a", None, "b"], field(["a", "", "b"], mask=[True, False, True])),
        ([False, True, True], np.arange(3), field([0, 1, 2], mask=[False, True, True])),
    ],
)
def test_the_nulls_of_a_replacement_take_the_place_of_a_row_mask(mask, given, expected, lazy):
    data = field([1, 2, 3], mask=mask)
    assert (mds.open(data) if lazy else data).replace(features={"x": given}) == expected


def test_a_replacement_keeps_a_mask_of_steps_and_the_pad_value():
    steps = [[True, False], [True, True]]
    replaced = field([[1, 2], [3, 4]], mask=steps, pad_value=9).replace(features=[[5, 6], None])
    assert replaced == field([[5, 6], [9, 9]], mask=[[True, False], [False, False]], pad_value=9)


def test_groups_of_large_ids_stay_apart_beside_a_null():
    ids = pa.array([BIG, BIG - 1, None])
    assert list(map(len, field([0, 1, 2]).split([1, 1, 1], group=ids, seed=0))) == [1, 1, 1]


def test_pandas_needs_no_pyarrow(monkeypatch):
    monkeypatch.setattr("mds.core.convert.foreign._has_pyarrow", lambda: False)
    monkeypatch.setattr("mds.core.convert.columns._arrow_adder", None)
    assert field(pd.array([BIG, None], "Int64")) == field([BIG, 0], mask=[True, False])
    assert field(pd.Categorical(np.int8([4, 5]))) == field(np.int8([4, 5]))


def test_a_mask_is_not_dropped_by_an_object_that_holds_one():
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return np.ma.masked_equal([1, 2], 2)

    for values in (Variable(), [[np.ma.masked_equal([1, 2], 2)]]):
        with pytest.raises(SchemaError, match="would lose its mask"):
            Field(values)


class Sparse:
    def toarray(self):
        return np.eye(2)


IMAGES = [np.ones((2, 3, 1)), np.ones((4, 5, 1))]
RECORDS = np.zeros(2, [("height", "f8"), ("weight", "i4")])
OBJECTS = np.array([1, None], object)


@pytest.mark.parametrize(
    ("wrong", "advice", "mended"),
    [
        (lambda: Field(Sparse()), r"\.toarray\(\)", lambda: Field(Sparse().toarray())),
        (lambda: Field(5), "a value for each example", lambda: Field([5, 5])),
        (lambda: Field({1: 2}.keys()), r"list\(\)", lambda: Field(list({1: 2}.keys()))),
        (lambda: Field(OBJECTS), "from_table", lambda: mds.from_table({"x": OBJECTS})),
        (
            lambda: Field(RECORDS),
            r"'height', 'weight'.*a\[n\] for n in a.dtype.names",
            lambda: mds.from_table({n: RECORDS[n] for n in RECORDS.dtype.names}),
        ),
        (
            lambda: Ragged.from_rows(IMAGES),
            r"row\.tolist\(\)",
            lambda: Ragged.from_rows([row.tolist() for row in IMAGES]),
        ),
        (
            lambda: Ragged.from_rows([np.ones((2, 3)), np.ones((2, 4))]),
            "transpose",
            lambda: Ragged.from_rows([np.ones((2, 3)).T, np.ones((2, 4)).T]),
        ),
    ],
)
def test_the_way_out_works(wrong, advice, mended):
    with pytest.raises(SchemaError, match=advice):
        wrong()
    assert mended()


@pytest.mark.parametrize("names", [[1, 2, 3, 4, 5], list("abcde")])
@pytest.mark.parametrize("export", [MultiDataSet.to_pandas, MultiDataSet.to_arrow])
def test_categories_meet_classes_by_name(names, export):
    data = mds.from_table({"x": [*names, None]}, classes="x")[[2, 0, 5]]
    assert data.replace(features={"x": export(data)["x"]}).column("x").tolist() == [
        *(names[2], names[0], None)
    ]
    backwards = pd.Series(pd.Categorical(names[:2], categories=names[::-1]))
    assert Field(backwards, classes=names).values.tolist() == [0, 1]
    with pytest.raises(SchemaError, match=f"category {names[0]!r} is not among"):
        Field(backwards, classes=names[1:])


def test_integer_categories_under_classes_of_text_are_codes():
    assert Field(pd.Series([1, 0], dtype="category"), classes=["a", "b"]).values.tolist() == [1, 0]


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([7, np.nan]).astype(pd.SparseDtype("int64", np.nan)),
        pd.Series(["2020-01-01", None], dtype="datetime64[s]"),
        pd.Series([1, None], dtype="timedelta64[s]"),
    ],
)
def test_nulls_that_numpy_would_hide_become_a_mask(column):
    assert Field(column).mask.tolist() == [True, False]
    assert Field(column).values[0] == column[0]


def test_from_rows_reads_tables_by_rows():
    columns = {"a": [1, 2, 3], "b": [4, 5, 6]}
    for table in (pa.table(columns), pd.DataFrame(columns)):
        assert Ragged.from_rows(table) == Ragged.from_rows([[1, 4], [2, 5], [3, 6]])
    assert Ragged.from_rows(pa.array([[1], [2, 3]])) == Ragged.from_rows([[1], [2, 3]])
