"""`types=` and `metadata=`, which take the columns that make no field as they are."""

import datetime
import io
import json
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from tests.importers.helpers import x
from tests.support import text

NOON = datetime.datetime(2020, 1, 2, 12)


def by_rows(values, **options):
    return mds.from_table([{"x": value} for value in values], **options)


def by_column(values, **options):
    return mds.from_table({"x": values}, **options)


def by_parquet(values, **options):
    pq.write_table(pa.table({"x": values}), file := io.BytesIO())
    return mds.read_table(io.BytesIO(file.getvalue()), **options)


@pytest.fixture(params=[by_rows, by_column, by_parquet])
def read(request):
    return request.param


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0.1, None], "float32", x(np.float32([0.1, 0]), mask=[True, False])),
        ([1.0, 2.0], np.uint8, x(np.uint8([1, 2]))),
        ([7, None], str, x(text("7", ""), mask=[True, False])),
        (["007", " 8 "], int, x([7, 8])),
        (["1", "false"], bool, x([True, False])),
        (
            ["2020-01-02", "2020-01-02T03:00+03:00"],
            "M8[s]",
            x(np.array(["2020-01-02"] * 2, "M8[s]")),
        ),
        ([NOON], "datetime64[h]", x(np.array([NOON], "M8[h]"))),
        ([b"\xc3\xa9"], "text", x(text("é"))),
        (["é"], bytes, x([b"\xc3\xa9"])),
        ([[1, 2], []], "int16", x(Ragged.from_rows([[1, 2], []], np.int16))),
        ([None], "int8", x(np.int8([0]), mask=[False])),
        ([Decimal("0.1234567890123456789")], float, x([0.12345678901234568])),
        ([Decimal("0.1234567890123456789")], str, x(text("0.1234567890123456789"))),
    ],
)
def test_types_casts_any_column(read, values, dtype, expected):
    assert mds.diff(read(values, types={"x": dtype}), expected) == []


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 300], "uint8"),
        ([1.0, 1.5], int),
        ([1, 2**24 + 1], "float32"),
        ([1.0, 1e300], "float32"),
        (["1", "one"], float),
        (["1", str(2**53 + 1)], float),
        (["1", "0x1F"], int),
        ([0, 2], bool),
        ([None, 2020], "M8[Y]"),
        ([NOON.replace(hour=0), NOON], "M8[D]"),
        ([b"a", b"\xff"], str),
    ],
)
def test_the_value_that_does_not_fit_is_named(read, values, dtype):
    with pytest.raises(mds.SchemaError, match="row 1: column 'x': types: "):
        read(values, types={"x": dtype})


def test_types_reaches_structs_classes_metadata_and_files_that_disagree(tmp_path):
    rows = [{"a": {"n": 1, "m": 2}, "k": 3, "id": 4}]
    found = mds.from_table(
        rows, types={"a": "i1", "a.m": "f4", "k": str, "id": str}, classes="k", metadata="id"
    )
    features = {"a.n": np.int8([1]), "a.m": np.float32([2]), "k": Field([0], classes=["3"])}
    assert found == MultiDataSet(features, metadata=[{"id": "4"}])
    for name, column in {"1": [1], "2": pa.array(["b"]).dictionary_encode()}.items():
        pq.write_table(pa.table({"x": column}), tmp_path / f"{name}.parquet")
    assert mds.read_table(tmp_path, types={"x": str}) == x(text("1", "b"))
    for types, words in [
        ({"x": str, "y": int}, "no column 'y'"),
        ({"x": "number"}, "'number' is not a dtype"),
    ]:
        with pytest.raises(mds.SchemaError, match=f"types: .*{words}"):
            mds.read_table(tmp_path, types=types)


@pytest.mark.parametrize(
    "values", [[1, "a"], [1, 2**70], [0.5, 2**53 + 1], [Decimal("0.1234567890123456789")]]
)
def test_text_is_the_way_out_for_values_that_share_no_dtype(values):
    with pytest.raises(mds.SchemaError, match=r"types=\{'x': 'text'\}.*metadata='x'"):
        by_rows(values)
    assert by_rows(values, types={"x": "text"}) == x(text(*map(str, values)))


def test_a_chat_with_tool_calls_is_sent_to_the_metadata():
    calls = [{"name": "weather", "args": {"city": "Oslo"}}, {"name": "add", "args": {"n": 2}}]
    parts = [{"role": "user", "content": [{"type": "image"}]}, {"role": "bot", "content": "A cat"}]
    for messages in ([{"role": "user"}, {"role": "bot", "tool_calls": calls}], parts):
        line = json.dumps([row := {"messages": messages}]).encode()
        with pytest.raises(mds.SchemaError, match=r"metadata='messages'$"):
            mds.read_table(io.BytesIO(line))
        assert mds.read_table(io.BytesIO(line), metadata="messages").metadata[0] == row


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (NOON, "2020-01-02T12:00:00"),
        ([NOON.date()], ["2020-01-02"]),
        ({"at": NOON.time()}, {"at": "12:00:00"}),
        (datetime.timedelta(hours=1), "1:00:00"),
        (Decimal("19.990"), "19.990"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ],
)
def test_the_metadata_takes_what_is_not_plain_as_text(read, value, plain):
    assert list(read([value, None], metadata="x").metadata) == [{"x": plain}, {"x": None}]


@pytest.mark.parametrize("values", [[None, [], [1, None]], [[None, 1], *[[2]] * 70_000, None]])
def test_a_null_list_does_not_pass_for_an_empty_one(read, values):
    with pytest.raises(mds.SchemaError, match=r"null lists beside nulls.*ragged='x'.*metadata='x'"):
        read(values)
    lengths = read(values, ragged="x").features["x"].lengths
    assert lengths.tolist() == [len(each or ()) for each in values]


def test_a_column_of_empty_dicts_is_still_a_field():
    for table in ([{"x": {}}], pa.table({"x": [{}]})):
        assert mds.from_table(table, labels="x") == MultiDataSet(
            labels={"x": Field([0.0], mask=[False])}
        )


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([Decimal("19.99"), Decimal(5)], pa.decimal128(18, 2)), x([19.99, 5])),
        (pa.array([Decimal("1.5"), Decimal(0)], pa.decimal128(38, 18)), x([1.5, 0])),
        (pa.array([Decimal(125), None], pa.decimal32(5, 0)), x([125, 0], mask=[True, False])),
        (pa.array([43_200_000]).view(pa.date64()), x(np.array([43_200_000], "M8[ms]"))),
        (
            pa.array([["a", "c"], None], pa.list_(pa.string_view(), 2)),
            x(text("a", "c", "", "").reshape(2, 2), mask=[True, False]),
        ),
        (
            pa.DictionaryArray.from_arrays([1, 0], pa.array([b"a", b"b"], pa.binary_view())),
            x([b"b", b"a"]),
        ),
        (pa.array([[None], [1]], pa.list_(pa.int64(), 1)), x([[0], [1]], mask=[False, True])),
    ],
)
def test_arrows_rarer_types(array, expected):
    with pa.ipc.new_stream(file := io.BytesIO(), pa.schema({"x": array.type})) as writer:
        writer.write_table(pa.table({"x": array}))
    assert mds.diff(mds.read_table(io.BytesIO(file.getvalue())), expected) == []


@pytest.mark.parametrize("value", ["0.1234567890123456789", "1234567890123456.78"])
def test_a_decimal_is_refused_by_its_value(value):
    with pytest.raises(mds.SchemaError, match=f"row 1: column 'x': no dtype holds .*{value}"):
        by_parquet([Decimal(1), Decimal(value)])


def test_map_takes_batches_that_find_no_dicts():
    def find(batch):
        rows = batch.features["n"].tolist()
        spans = [[{"start": n, "end": 9}] * (n > 1) for n in rows]
        return {"spans": spans, "best": [each[0] if each else None for each in spans]}

    data = mds.from_table({"n": [0, 1, 2, 3]})
    assert mds.diff(data.map(find, batch_size=2), data.map(find, batch_size=4)) == []
