"""CSV and TSV, as programs write them and as people save or type them."""

import bz2
import csv
import gzip
import io
import lzma
import os
import re

import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Field, MultiDataSet
from tests.support import text

CLEAN = 'id,name,score,day\n007,"Zoë, Z",1.5,2024-03-04\n7,Bo,,2024-11-25\n12,Cy,-2,2023-01-02\n'
EXPECTED = MultiDataSet(
    {
        "id": text("007", "7", "12"),
        "name": text("Zoë, Z", "Bo", "Cy"),
        "score": Field([1.5, 0, -2], mask=[True, False, True]),
        "day": np.array(["2024-03-04", "2024-11-25", "2023-01-02"], "M8[D]"),
    }
)


def saved(**dialect):
    csv.writer(file := io.StringIO(), **dialect).writerows(csv.reader(io.StringIO(CLEAN)))
    return file.getvalue()


@pytest.fixture(params=[None, 1], ids=["one block", "a block a row"])
def read(request, tmp_path, monkeypatch):
    """In memory; or under `out`, where each row is converted before the next is seen."""
    if request.param:
        monkeypatch.setattr("mds.importers.tables.csv.cells.BATCH_BYTES", 1)
        monkeypatch.setattr("mds.importers.tables.csv.text._LINE_BYTES", 1)
        monkeypatch.setattr("mds.importers.tables.api.BATCH_BYTES", 1)
    saving = {"out": tmp_path / "out.mds", "sync": False} if request.param else {}

    def read(content, name="a.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = mds.read_table(tmp_path / name, **options, **saving)
        return found.load() if saving else found

    return read


def column(read, *cells, separator=",", **options):
    lines = (f"{cell}{separator}k\n" for cell in ("x", *cells))
    found = read("".join(lines).replace("k\n", "key\n", 1), **options)
    return found.schema["x"].dtype, found.column("x").tolist()


SAVED_AS = {
    "clean": CLEAN,
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n \n,,,\n , ,,\n"),
    "tabs": saved(delimiter="\t"),
    "bars": saved(delimiter="|"),
    "semicolons": saved(delimiter=";"),
    "decimal commas": saved(delimiter=";").replace("1.5", "1,5"),
    "Excel's hint": "sep=;\n" + saved(delimiter=";"),
    "all in quotes": saved(quoting=csv.QUOTE_ALL),
    "spaces after commas": re.sub(",(?! )", ", ", CLEAN),
    "spaces around numbers": CLEAN.replace("1.5", " 1.5 ").replace(",,", ", ,"),
    "spaces after names": CLEAN.replace("id,name", "id ,name "),
    "a last comma": CLEAN.replace("\n", ",\n"),
    "gzip": gzip.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "zstd in frames": b"".join(map(numcodecs.Zstd().encode, CLEAN.encode().splitlines(True))),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_however_it_was_saved(read, form):
    assert mds.diff(read(SAVED_AS[form]), EXPECTED) == []


def test_its_content_tells_it_from_json():
    assert mds.read_table(io.BytesIO(CLEAN.encode())) == EXPECTED


@pytest.mark.parametrize(
    ("cells", "dtype", "values"),
    [
        (["0", "-3", ""], "i8", [0, -3, None]),
        (["1", str(2**64 - 1)], "u8", [1, 2**64 - 1]),
        (["1", "2", "0.5", "1e3", ".5", "-inf"], "f8", [1, 2, 0.5, 1000, 0.5, -np.inf]),
        (["inf", "1"], "f8", [np.inf, 1]),
        (["1.500", "12"], "f8", [1.5, 12]),
        (["", "TRUE", "false"], "?", [None, True, False]),
        (["", " "], "f8", [None, None]),
        (["2024-01-02", "2024-01-02 03:04"], "M8[us]", ["2024-01-02", "2024-01-02T03:04"]),
        (
            ["2024-01-02T03:04:05Z", "2024-01-02T03:04+01:00"],
            "M8[us]",
            ["2024-01-02T03:04:05", "2024-01-02T02:04"],
        ),
        (
            ["2024-01-02", "2024-01-02T00:00:00.000000001"],
            "M8[ns]",
            ["2024-01-02", "2024-01-02T00:00:00.000000001"],
        ),
    ],
)
def test_a_type_holds_every_cell(read, cells, dtype, values):
    if dtype[0] == "M":
        values = np.array(values, dtype).tolist()
    assert column(read, *cells) == (np.dtype(dtype), values)


@pytest.mark.parametrize(
    "cells",
    [
        *(
            ["1", "2", odd]
            for odd in ("007", "-01", "+49", "0x1F", "1_0", "n/a", "NA", "null", "None")
        ),
        ["1", str(2**64)],
        ["-1", str(2**63)],
        [str(2**53 + 1), "0.5"],
        ["0.5", str(2**53 + 1)],
        ["1.5", "1e999"],
        ["1.5", "01.5"],
        ["Nan", "Inf"],
        ["true", "1"],
        ["1", "2024-01-02"],
        ["03/04/2024"],
        ["2024-02-30"],
        ["2024-01-02T03:04Z", "2024-01-02T03:04"],
        ["9999-01-02", "2024-01-02T00:00:00.000000001"],
        [" a ", "b"],
    ],
    ids=" ".join,
)
def test_what_would_lose_something_stays_text(read, cells):
    assert column(read, *cells) == (text().dtype, cells)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "1,5", "1,500"], [1, 1.5, 1.5]),
        (["1.500", "2.5"], [1.5, 2.5]),
        (["1.500", "12"], ["1.500", "12"]),
        (["1.500", "2,5"], ["1.500", "2,5"]),
        (["2,5", "1.234,5"], ["2,5", "1.234,5"]),
    ],
)
def test_between_semicolons(read, cells, values):
    assert column(read, *cells, separator=";")[1] == values


def test_a_comma_between_tabs_is_no_decimal_sign(read):
    assert column(read, "1,5", "2", separator="\t")[1] == ["1,5", "2"]


def test_a_point_beside_decimal_commas_may_group_thousands(read):
    assert read("a\tb\n1,5\t1.200\n2\t7\n").column("b").tolist() == ["1.200", "7"]
    assert read("a\tb\n1,5\t1.200\n2\t7.5\n").column("b").tolist() == [1.2, 7.5]
    assert read("a\tb\n1,500\t1.200\n2\t7\n").column("b").tolist() == [1.2, 7]


def test_types_and_nulls(read):
    assert column(read, "7", "8", types={"x": str}) == (text().dtype, ["7", "8"])
    assert column(read, "007", "+8", "9.0", " ", types={"x": "int16"}) == ("i2", [7, 8, 9, None])
    assert column(read, "1,5", separator=";", types={"x": "float32"}) == ("f4", [1.5])
    assert column(read, "1", " NA", "2", nulls="NA") == ("i8", [1, None, 2])
    for cells, separator, dtype in [
        (["1", "2", "NA"], ",", float),
        (["1", "2", "1.000"], ",", int),
        (["1.500", "1", "2,5"], ";", float),
    ]:
        with pytest.raises(mds.SchemaError, match=f"a.csv: line 4: column 'x': .*'{cells[2]}'"):
            column(read, *cells, separator=separator, types={"x": dtype})
    with pytest.raises(mds.SchemaError, match=r"line 2: .*'2,5'"):
        column(read, "2,5", "1", "1.500", separator=";", types={"x": float})


def test_an_error_counts_empty_lines_and_those_within_cells(read):
    with pytest.raises(mds.SchemaError, match="line 7: column 'n'"):
        read('t,n\n\n"a\nb\nc",1\n  \nd,x\n', types={"n": int}, skip_rows=0)


@pytest.mark.parametrize(
    ("above", "skip"),
    [
        ("Report\n", 1),
        ("Report,,,\n,,,\n", 2),
        ("Report\nExported,today\n\n", 3),
        ("a,b,c,d\n", 1),
        (",Group,,\n", 1),
    ],
)
def test_a_title_is_refused_with_the_way_out(tmp_path, above, skip):
    (path := tmp_path / "a.csv").write_bytes((above + CLEAN).encode())
    with pytest.raises(mds.FormatError, match=rf"a\.csv: line \d.*title, pass skip_rows={skip}\b"):
        mds.read_table(path)
    assert mds.read_table(path, skip_rows=skip) == EXPECTED


@pytest.mark.parametrize(
    ("content", "words", "options", "expected"),
    [
        ("Report\na;b\n1;2\n", "skip_rows=1", {"skip_rows": 1}, {"a": [1], "b": [2]}),
        (
            "5,cat\n7,dog\n",
            "pass names=",
            {"names": ["n", "k"]},
            {"n": [5, 7], "k": ["cat", "dog"]},
        ),
        ("5,k\n7,dog\n", "skip_rows=0", {"skip_rows": 0}, {"5": [7], "k": ["dog"]}),
        (
            "a\nkg\n1\n2\n",
            "units, pass names= and skip_rows=2",
            {"names": ["a"], "skip_rows": 2},
            {"a": [1, 2]},
        ),
        (
            "a,b\nx,1\nTotal,1\n",
            "line 3 .*totals",
            {"skip_rows": 0},
            {"a": ["x", "Total"], "b": [1, 1]},
        ),
        ("a,b\nx,y\na,b\n", "line 3 repeats", {"skip_rows": 0}, {"a": ["x", "a"], "b": ["y", "b"]}),
        (
            "a,a\n1,2\n",
            "name 'a'.*skip_rows=1",
            {"names": ["a", "b"], "skip_rows": 1},
            {"a": [1], "b": [2]},
        ),
        ("a;b,c\n1;2\n", "separator=';'", {"separator": ";"}, {"a": [1], "b,c": [2]}),
        (
            "a\nx, y\nz, w\n",
            "one column, pass a separator=",
            {"separator": "\t"},
            {"a": ["x, y", "z, w"]},
        ),
        (
            "a\né\n".encode("cp1252"),
            "line 2 is not UTF-8.*cp1252",
            {"encoding": "cp1252"},
            {"a": ["é"]},
        ),
        (
            "a\né\n".encode("utf-16"),
            "line 1 is not UTF-8.*utf-16",
            {"encoding": "utf-16"},
            {"a": ["é"]},
        ),
        (
            'k|t\na|"Go," he\n',
            "line 2: a quote closes.*quotes=False",
            {"quotes": False},
            {"k": ["a"], "t": ['"Go," he']},
        ),
        (
            'k,t\na,"Go\nb,on\n',
            "line 2: a quote is never",
            {"quotes": False},
            {"k": ["a", "b"], "t": ['"Go', "on"]},
        ),
        (
            'k\tt\na\t"Go\nb\ton"\n',
            "quotes=False",
            {"quotes": False},
            {"k": ["a", "b"], "t": ['"Go', 'on"']},
        ),
        (
            'k\tt\na\t"Go\nb\ton"\n',
            "quotes=True",
            {"quotes": True},
            {"k": ["a"], "t": ["Go\nb\ton"]},
        ),
    ],
)
def test_a_doubt_is_named_and_its_way_out_works(tmp_path, content, words, options, expected):
    (path := tmp_path / "a.csv").write_bytes(
        content if type(content) is bytes else content.encode()
    )
    with pytest.raises(mds.MdsError, match=rf"a\.csv: .*{words}"):
        mds.read_table(path, out=tmp_path / "out.mds")
    assert os.listdir(tmp_path) == ["a.csv"]
    assert mds.diff(mds.read_table(path, **options), MultiDataSet(expected)) == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (",a\n0,x\n1,y\n", {"column_1": [0, 1], "a": ["x", "y"]}),
        ("0,1,label\n5,6,7\n", {"0": [5], "1": [6], "label": [7]}),
        ("land,2019,2020\nde,5,6\n", {"land": ["de"], "2019": [5], "2020": [6]}),
        ("word\nthe; a\ntotal\nword\n", {"word": ["the; a", "total", "word"]}),
        ('a,b\n5" disk,x"y"\n', {"a": ['5" disk'], "b": ['x"y"']}),
        ("a,b\nNA,1\n2,2\n3,3\n", {"a": ["NA", "2", "3"], "b": [1, 2, 3]}),
        (",0,1\n0,1,0\n", {"column_1": [0], "0": [1], "1": [0]}),
        ("0,1,k\n0.5,1.5,x\n", {"0": [0.5], "1": [1.5], "k": ["x"]}),
        ("true,guess\n1,0\n", {"true": [1], "guess": [0]}),
        ("a,b\n", {"a": np.zeros(0), "b": np.zeros(0)}),
    ],
)
def test_ordinary_files_raise_no_doubt(read, content, expected):
    assert mds.diff(read(content), MultiDataSet(expected)) == []


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("x", "line 32 has 1 cells, not 2: 'x'.*cut short"),
        ("x,y,z", "line 32 has 3 cells.*in quotes"),
    ],
)
def test_a_row_of_another_width_is_named(read, last, words):
    with pytest.raises(mds.FormatError, match=words):
        read("a,b\n" + "x,y\n" * 30 + last)


def test_what_is_not_csv_is_refused(read):
    with pytest.raises(mds.FormatError, match=r"no separator.*pass separator="):
        read("Just words\nand more\n", "notes.txt")
    assert len(read("Just words\nand more\n", "notes.txt", separator=",")) == 1
    with pytest.raises(mds.SchemaError, match="has no rows"):
        read("\n")
    with pytest.raises(mds.SchemaError, match="names has 1 entries, but line 1 has 4"):
        read(CLEAN, names=["a"])
    for options in ({"separator": ", "}, {"separator": '"'}, {"encoding": "base64"}, {"names": []}):
        with pytest.raises(TypeError, match=next(iter(options))):
            read(CLEAN, **options)


def test_a_cell_may_be_longer_than_a_block():
    long = 'a "line"\n' * 600_000
    content = "t,n\nx,1\n" + '"' + long.replace('"', '""') + '",2\ny,3\n'
    assert mds.read_table(io.BytesIO(content.encode())).column("t").tolist() == ["x", long, "y"]


def test_files_agree_on_types_and_columns(tmp_path):
    for name, content in {"1": "a,b\n1,2\n", "2": "", "3": "c;a\nx;0,5\n"}.items():
        (tmp_path / f"{name}.csv").write_text(content)
    with pytest.raises(mds.SchemaError, match="no column 'd'"):
        mds.read_table(tmp_path, labels="d")
    found = mds.read_table(tmp_path, labels="c")
    assert [found.column(n).tolist() for n in "abc"] == [["1", "0,5"], [2, None], [None, "x"]]


def test_progress_never_falls_when_the_file_is_read_again(read):
    calls = []
    found = read("a,b\n" + "1,2\n" * 50 + "x,0.5\n", progress=lambda *call: calls.append(call))
    assert (found.column("a")[0], found.column("b")[0]) == ("1", 2.0)
    assert [done for done, _ in calls] == sorted(done for done, _ in calls)
    assert calls[-1][0] == calls[-1][1]


@given(
    st.lists(st.tuples(*[st.text('ab ,;\t"\n\r', max_size=5)] * 2), max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from([1, 7, 1000]),
)
def test_what_python_writes_comes_back(rows, separator, block):
    csv.writer(file := io.StringIO(), delimiter=separator).writerows([("x", "y"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mds.importers.tables.csv.cells.BATCH_BYTES", block)
        patch.setattr("mds.importers.tables.csv.text._LINE_BYTES", 2)
        content = io.BytesIO(file.getvalue().encode())
        found = mds.read_table(content, types={"x": str, "y": str}, quotes=True)
    expected = [tuple(c or None for c in row) for row in rows if "".join(row).strip()]
    assert list(zip(*(found.column(name).tolist() for name in "xy"), strict=True)) == expected


@pytest.mark.parametrize(
    ("name", "field", "values"),
    [
        ("comma_in_quotes", "zip", ["08123"]),
        ("comma_in_quotes", "city", ["Anytown, WW"]),
        ("empty", "b", [None, 3]),
        ("newlines_crlf", "a", ["1", "Once upon \na time", "7"]),
        ("utf8", "c", ["3", "ʤ"]),
    ],
)
def test_samples(samples, name, field, values):
    assert mds.read_table(samples / f"csv/{name}.csv").column(field).tolist() == values


@pytest.mark.parametrize(
    "content",
    [
        "0,1,hello\n1,0,bye\n1,1,x\n",
        "1,2,3\n4,5,6\n",
        "0,1,2\n",
        "2019,2020,a\n2001,2005,b\n",
        "True,hello,a\nFalse,bye,b\n",
        ".5,x,a\n.7,y,b\n",
        "nan,x,a\n.7,y,b\n",
        "1,x,a\nNA,y,b\n2,z,c\n",
    ],
)
def test_a_first_row_of_values_is_not_taken_for_the_header(content):
    def read(**options):
        return mds.read_table(io.BytesIO(content.encode()), **options)

    with pytest.raises(mds.FormatError, match=r"line 1 holds a value.*names=.*skip_rows=0"):
        read()
    assert len(read(names=["a", "b", "c"])) == len(read(skip_rows=0)) + 1 == content.count("\n")


def test_a_named_null_is_no_second_header(read):
    found = read("name,age\nAl,NA\nBo,3\nCy,4\n", nulls="NA")
    assert found.column("age").tolist() == [None, 3, 4]


def test_one_column_keeps_its_nulls(read):
    def values(content, **options):
        return read(content, **options).column("y").tolist()

    assert values('y\n""\n1\n""\n3\n""\n\n \n') == [None, 1, None, 3, None]
    assert values('""\na\n', names=["y"]) == [None, "a"]
    for content, options, line, expected in [
        ("y\n1\n\n3\n\n", {}, 3, [1, None, 3, None]),
        ("y\r\n\r\n1\r\n", {"skip_rows": 0}, 2, [None, 1]),
        ("\na\n", {"names": ["y"]}, 1, [None, "a"]),
    ]:
        with pytest.raises(mds.FormatError, match=f"line {line} is blank.*'' in nulls="):
            values(content, **options)
        assert values(content, nulls="", **options) == expected


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        (r'"say \"hi; you\" ok"', 'say "hi; you" ok'),
        (r'"5\""', '5"'),
        ('"a\n\\"b\\",\nc\\\\"', 'a\n"b",\nc\\'),
    ],
)
def test_the_escape_of_spark(read, cell, value):
    rows = f'1,{cell}\n2,C:\\\\dir\n3,""\n'
    with pytest.raises(mds.FormatError, match=r"line 2: .*backslash.*escape='\\\\'"):
        read("id,t\n" + rows)
    for found in (read("id,t\n" + rows, escape="\\"), read(rows, names=["id", "t"], escape="\\")):
        assert found.column("t").tolist() == [value, "C:\\\\dir", None]


@pytest.mark.parametrize(
    ("dtype", "largest"), [("float32", 2**24), ("float16", 2048), ("bfloat16", 256), ("c8", 2**24)]
)
def test_types_round_floats_but_no_integer(read, dtype, largest):
    found = read(f"x\n{largest + 2}\n{largest + 1}.0\n", types={"x": dtype})
    assert found.features["x"].tolist() == [largest + 2, largest]
    with pytest.raises(mds.SchemaError, match=f"line 3: .*cannot hold '{largest + 1}'"):
        read(f"x\n0.1\n{largest + 1}\n", types={"x": dtype})


def test_a_type_needs_a_unit_and_is_in_native_byte_order(read):
    for name in ("datetime64", "timedelta64"):
        with pytest.raises(mds.MdsError, match=rf"types: {name} has no unit.*{name}\[us\]"):
            read(CLEAN, types={"day": name})
    assert read(CLEAN, types={"day": "datetime64[us]"}).schema["day"].dtype == "M8[us]"
    assert read(CLEAN, types={"id": ">i4"}).to_arrow()["id"].to_pylist() == [7, 7, 12]
