"""Parquet, Arrow and JSON files."""

import bz2
import decimal
import gzip
import io
import json
import os
import re
from functools import partial

import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from mds.cli import main
from mds.core.convert.choices import Choices
from mds.importers.tables.arrow import parquet
from mds.importers.tables.files import open_file
from mds.storage.io.targets import to_location
from mds.tables.batches import BATCH_BYTES
from tests.importers.helpers import x
from tests.support import speech, text
from tests.support.servers import web

ROWS = [{"text": "é\u2028猫", "score": 1, "tokens": [1, 2]}, {"text": "", "score": 0.5}]
EXPECTED = MultiDataSet(
    {
        "text": text("é\u2028猫", ""),
        "score": [1.0, 0.5],
        "tokens": Field(Ragged([1, 2], [0, 2, 2]), mask=[True, False]),
    }
)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def arrow_stream(table, path):
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table)


def json_lines(table, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


WRITERS = {
    "parquet": pq.write_table,
    "feather": feather.write_feather,
    "arrow": arrow_stream,
    "jsonl": json_lines,
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    def write(name, table):
        WRITERS[request.param](pa.table(table), path := tmp_path / f"{name}.{request.param}")
        return path

    return write


def test_paths_patterns_folders_urls_and_file_objects(write, tmp_path):
    for number in (2, 10):
        path = write(number, {"n": [number]})
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / "state.json").write_text("{}")
    with web.server(tmp_path) as server:
        for paths in (
            tmp_path,
            tmp_path / "[0-9]*",
            f"local://{tmp_path}",
            [path.with_stem("2"), f"{server.url}/{path.name}"],
        ):
            assert mds.read_table(paths) == MultiDataSet({"n": [2, 10]})
    assert mds.read_table(io.BytesIO(path.read_bytes())) == MultiDataSet({"n": [10]})
    for missing in ("a.parquet", "*.csv"):
        with pytest.raises(FileNotFoundError, match=re.escape(missing)):
            mds.read_table(tmp_path / missing)


def test_files_agree_on_each_columns_type(write, tmp_path):
    write("a", {"score": [1], "note": [None], "kind": ["z"]})
    write("b", {"kind": ["y"], "score": [0.5], "note": ["n"], "new": [[1]]})
    expected = {
        "score": [1.0, 0.5],
        "note": Field(text("", "n"), mask=[False, True]),
        "kind": Field([1, 0], classes=["y", "z"]),
        "new": Field(Ragged([1], [0, 0, 1]), mask=[False, True]),
    }
    calls = []
    data = mds.read_table(
        tmp_path,
        classes="kind",
        out=tmp_path / "set.mds",
        progress=lambda *call: calls.append(call),
    )
    assert mds.diff(data, MultiDataSet(expected)) == []
    assert calls[0][0] < calls[-1][0] == calls[-1][1]


@pytest.mark.parametrize(
    ("score", "words"),
    [
        ("high", r"'score'.*(b\.\w+;|text)"),
        (2**53 + 1, r"b\.\w+: (row 0|line 1): column 'score'.*9007199254740993"),
    ],
)
def test_files_that_cannot_agree_are_named(write, tmp_path, score, words):
    paths = [write("a", {"score": [0.5], "id": [1]}), write("b", {"score": [score], "id": [2]})]
    with pytest.raises(mds.SchemaError, match=words):
        mds.read_table(paths, out=tmp_path / "set.mds")
    assert sorted(tmp_path.iterdir()) == paths
    assert mds.read_table(paths, fields="id") == MultiDataSet({"id": [1, 2]})


def test_fields_reach_into_structs(write):
    path = write("a", {"audio": [{"rate": 8, "path": "p"}], "y": [1], "other": [2]})
    assert mds.read_table(path, fields="audio.rate", labels="y") == MultiDataSet(
        {"audio.rate": [8]}, {"y": [1]}
    )
    with pytest.raises(mds.SchemaError, match=r"a\.\w+: fields: there is no column 'typo'"):
        mds.read_table(path, fields="typo")


def test_a_cut_file_is_named_and_the_old_set_stays(write, tmp_path):
    path = write("a", {"text": [str(n) for n in range(1000)]})
    path.write_bytes(path.read_bytes()[:-20])
    speech().save(out := tmp_path / "set.mds")
    with pytest.raises((mds.CorruptFileError, mds.FormatError), match=path.name):
        mds.read_table(path, out=out)
    assert mds.load(out) == speech()


def test_damage_to_our_own_parquet_is_found(tmp_path):
    mds.write_parquet(MultiDataSet(np.arange(1000.0)), path := tmp_path / "a.parquet")
    data = bytearray(path.read_bytes())
    data[2000] ^= 1
    path.write_bytes(data)
    with pytest.raises(mds.CorruptFileError, match=r"a\.parquet is damaged"):
        mds.read_table(path)


def test_an_interrupted_export_leaves_nothing(tmp_path):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mds.write_parquet(speech(), tmp_path / "a.parquet", progress=stop)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        LINES,
        LINES.rstrip(),
        b"\xef\xbb\xbf" + LINES,
        LINES.replace(b"\n", b"\r\n"),
        b"\n \n" + LINES.replace(b"\n", b" \n\n"),
        gzip.compress(LINES),
    ],
    ids=["clean", "no last newline", "BOM", "CRLF", "blank lines", "gzip"],
)
def test_json_lines_as_users_save_it(data):
    assert mds.diff(mds.read_table(io.BytesIO(data)), EXPECTED) == []


def test_json_lines_as_python_writes_it():
    data = mds.read_table(io.BytesIO(2 * (json.dumps({"x": [np.nan, np.inf]}) + "\n").encode()))
    assert data == MultiDataSet({"x": Ragged([np.nan, np.inf] * 2, [0, 2, 4])})


@pytest.mark.parametrize("data", [b'{"a": [1, 2], "b": [3, 4]}', b'{"a": [{"b": 3}, {"b": 4}]}'])
def test_one_nested_object_is_a_row_only_if_its_name_says_so(tmp_path, data):
    for name in ("a.txt", "a.jsonl"):
        (tmp_path / name).write_bytes(data)
    for source in (io.BytesIO(data), tmp_path / "a.txt"):
        with pytest.raises(mds.FormatError, match=r"one JSON object.*put \[ and \] around it"):
            mds.read_table(source)
    row = mds.from_table([json.loads(data)])
    assert mds.read_table(io.BytesIO(b"[%b]" % data)) == mds.read_table(tmp_path / "a.jsonl") == row


@pytest.mark.parametrize("content", ['[{"a":1},{"a":2}]', '{"a":1,"b":2}\n{"a":3,"b":4}\n'])
@pytest.mark.parametrize(
    "options",
    [{"encoding": "utf-8"}, {"encoding": "utf-16"}, {"nulls": "NA"}, {"separator": ","}],
    ids=str,
)
def test_an_option_of_csv_does_not_make_json_csv(tmp_path, content, options):
    (path := tmp_path / "a.json").write_bytes(content.encode(options.get("encoding", "utf-8")))
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(mds.SchemaError, match="is JSON; leave out the options of CSV"):
            mds.read_table(source, **options)


def test_csv_may_start_with_a_cell_of_json(tmp_path):
    (path := tmp_path / "a.csv").write_text('{"a":1}\t5\n')
    found = mds.read_table(path, separator="\t", names=["j", "n"])
    assert found == MultiDataSet({"j": text('{"a":1}'), "n": [5]})


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (LINES + b'\n{"text": "cut', "line 4: .*not valid JSON"),
        (LINES + b'\n{"text": 3}', "line 4: column 'text': it holds both numbers and text"),
        (b'{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        (b'{"a": 1}\n[1]', "line 2: .*not a JSON object"),
        (b'{"a": 1}\n{"a": "\xe9"}', "line 2: .*not UTF-8"),
        (b'{"a": ' + b"[" * 10**5, "line 1: .*not valid JSON"),
        (b'{"a": ' + b"[" * 30 + b"]" * 30 + b"}", "line 1: .*nest deeper"),
        (json.dumps(ROWS[0], indent=2).encode(), "one JSON object.*json.load"),
        (b"text,label\nhello,1\n", "CSV.*separator=','"),
        (LINES.decode().encode("utf-16"), "UTF-16"),
        (gzip.compress(LINES)[:-9], "cut short"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_line_is_named(tmp_path, data, words):
    (path := tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(mds.MdsError, match=rf"a\.jsonl.*{words}"):
        mds.read_table(path, out=tmp_path / "set.mds")
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_the_command_both_ways(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_bytes(LINES)
    assert not main(
        ["import", "table", "a.jsonl", "--label", "score", "--metadata", "text", "-o", "a.zarr"]
    )
    assert not main(["convert", "a.zarr", "-o", "a.parquet", "--compression", "zstd"])
    expected = mds.from_table(ROWS, labels="score", metadata="text")
    assert mds.load("a.zarr") == mds.read_table("a.parquet") == expected


def in_files(folder, *tables, **options):
    for number, table in enumerate(tables):
        table = table.to_arrow() if isinstance(table, MultiDataSet) else pa.table(table)
        pq.write_table(table, folder / f"{number}.parquet")
    return mds.read_table(folder, out=folder / "set.mds", **options)


NOON = np.array(["2020-01-01T12"], "M8[us]")
PAIRS = pa.list_(pa.list_(pa.string(), 2))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([2**60], [0.5], x([2.0**60, 0.5])),
        ([decimal.Decimal("1234567.89")], np.ones(1, "f4"), x([1234567.89, 1])),
        (pa.array(["a"], pa.string_view()), ["b"], x(text("a", "b"))),
        (
            pa.array(NOON, pa.timestamp("us", "Europe/Paris")),
            NOON.astype("M8[ms]"),
            x(NOON.repeat(2)),
        ),
        (np.zeros(0), ["b"], x(text("b"))),
        (
            pa.array(["b"]).dictionary_encode(),
            [None],
            x([0, -1], classes=["b"], mask=[True, False]),
        ),
        (
            [[], [None]],
            pa.array([[["a", "b"]]], PAIRS),
            x(
                Ragged(text("", "", "a", "b").reshape(2, 2), [0, 0, 1, 2]),
                mask=Ragged([False, True], [0, 0, 1, 2]),
            ),
        ),
        ([[]], [[[1]]], x(Ragged.from_rows([[], [[1]]]))),
    ],
    ids=lambda each: "",
)
def test_two_files_unite_as_the_rows_of_one_would(tmp_path, first, second, expected):
    assert mds.diff(in_files(tmp_path, {"x": first}, {"x": second}), expected) == []


def test_an_integer_in_a_decimal_is_not_rounded_either(tmp_path):
    with pytest.raises(mds.SchemaError, match="cannot hold 9007199254740993"):
        in_files(tmp_path, {"x": pa.array([2**53 + 1], pa.decimal128(20, 0))}, {"x": [0.5]})


def test_exports_unite_as_their_sets_merge(tmp_path):
    sets = [speech(3, steps=2), speech(2, steps=4).replace(features_masks=None)]
    sets[1] = sets[1].replace(labels={"speaker": Field([0, 1], classes=["dee", "bo"])})
    assert mds.diff(in_files(tmp_path, *sets), mds.merge(sets)) == []


def test_a_field_that_an_export_lacks_is_null(tmp_path):
    def labels(*mask):
        count, mask = len(mask), mask if len(mask) > 1 else None
        return {
            "kind": Field([0, -100][:count], classes=["a"], pad_value=-100, mask=mask),
            "name": Field(["n", "-"][:count], pad_value="-", mask=mask),
        }

    found = in_files(tmp_path, MultiDataSet({"x": [1]}, labels(True)), MultiDataSet({"x": [2]}))
    assert mds.diff(found, MultiDataSet({"x": [1, 2]}, labels(True, False))) == []


def test_an_option_does_not_take_an_exports_mask(tmp_path):
    assert in_files(tmp_path, x([7, 5], mask=[0.5, 0]), classes="x") == x(
        [1, 0], mask=[0.5, 0], classes=[5, 7]
    )
    with pytest.raises(mds.SchemaError, match="column 'audio': it is dense with a mask"):
        mds.from_table(speech(), ragged="audio")


def test_what_is_not_a_field_need_not_agree(tmp_path):
    tables = {"a": [{"x": 1, "y": 1}], "note": [1]}, {"a": [{"x": 2, "y": "b"}], "note": ["n"]}
    found = in_files(tmp_path, *tables, {"a": [{"x": 3}]}, fields="a.x", metadata="note")
    assert found == MultiDataSet({"a.x": [1, 2, 3]}, metadata=[{"note": n} for n in (1, "n", None)])


@pytest.mark.parametrize("ids", [[10, 11, 12], [3, 1, 7]])
def test_an_index_of_pandas_is_a_field_if_it_has_a_name(tmp_path, ids):
    frame = pd.DataFrame({"id": ids, "x": [1, 2, 3]}).set_index("id")
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert mds.read_table(path, labels="id") == MultiDataSet({"x": [1, 2, 3]}, {"id": ids})
    frame.rename_axis(None).to_parquet(path)
    assert mds.read_table(path) == x([1, 2, 3])


def test_an_empty_parquet_file_is_called_so(tmp_path):
    (tmp_path / "9.parquet").touch()
    with pytest.raises(mds.CorruptFileError, match=r"9\.parquet is empty"):
        in_files(tmp_path, {"x": [1]})


def test_fixed_size_lists_that_differ_between_files_can_be_ragged(tmp_path):
    for size in (1, 2):
        column = pa.array([[size] * size], pa.list_(pa.int64(), size))
        pq.write_table(pa.table({"x": column}), tmp_path / f"{size}.parquet")
    assert mds.read_table(tmp_path, ragged="x").features["x"] == Ragged.from_rows([[1], [2, 2]])


def test_classes_unite_a_dictionary_with_plain_text(tmp_path):
    pq.write_table(
        pa.table({"x": pa.array(["b", "a"]).dictionary_encode()}), tmp_path / "1.parquet"
    )
    pq.write_table(pa.table({"x": ["c", "a"]}), tmp_path / "2.parquet")
    with pytest.raises(mds.SchemaError, match=r"with classes in .*1\.parquet"):
        mds.read_table(tmp_path)
    assert mds.read_table(tmp_path, classes="x") == MultiDataSet(
        {"x": Field([1, 0, 2, 0], classes=["a", "b", "c"])}
    )


@pytest.mark.parametrize("number", ["1e400", "-1.5E+0309", "9" * 310 + ".0", "9" * 250 + "e70"])
def test_a_number_past_float64_is_refused(tmp_path, number):
    (path := tmp_path / "t.jsonl").write_text(f'{{"x": [1e300, Infinity]}}\n{{"x": [{number}]}}')
    with pytest.raises(mds.FormatError, match=r"t.jsonl: line 2: float64 cannot hold"):
        mds.read_table(path)
    (path := tmp_path / "t.vec").write_text(f"a inf\nb {number}")
    with pytest.raises(mds.FormatError, match=r"t.vec: line 2: float64 cannot hold"):
        mds.read_vectors(path)


@pytest.mark.parametrize("out", [None, "out/all.mds"])
def test_tables_whose_attrs_disagree(tmp_path, out):
    for rate in (1, 2):
        mds.write_parquet(speech().replace(attrs={"rate": rate}), tmp_path / f"{rate}.parquet")
    with pytest.raises(mds.SchemaError, match=r"1 in .*1.parquet, but 2 in .*2.parquet"):
        mds.read_table(tmp_path, out=out and tmp_path / out)
    assert mds.read_table(tmp_path, out=out and tmp_path / out, drop_attrs=True).attrs == {}
    with pytest.raises(mds.SchemaError, match="one of the sources"):
        mds.read_table(tmp_path / "*", out=tmp_path / "all.mds")


def test_a_named_range_index_that_may_not_fit_the_rows_is_refused():
    frame = pd.DataFrame({"x": [4, 5, 6]}).rename_axis("id")
    with pytest.raises(mds.SchemaError, match=r"index 'id' as a range.*reset_index"):
        mds.from_table(pa.table(frame).slice(1))
    assert mds.from_table(pa.table(frame.reset_index()).slice(1)).column("id").tolist() == [1, 2]


@pytest.mark.parametrize("size", [1, 5, 1 << 18])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_read_a_piece_at_a_time(monkeypatch, size, indent):
    monkeypatch.setattr("mds.importers.tables.json_files._READ_CHARACTERS", size)
    document = f"\ufeff\n{json.dumps(ROWS, indent=indent)}\n".replace("\n", "\r\n").encode()
    for data in (document, bz2.compress(document)):
        assert mds.diff(mds.read_table(io.BytesIO(data)), EXPECTED) == []


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'[{"a": 1},\n{"a": 2},\n{"a" 3}]', "line 3: .*not valid JSON"),
        (b'[{"a": 1},\n{"a": "b"}]', "line 2: column 'a': it holds both"),
        (b'[{"a": 1}\n{"a": 2}]', "line 2: expected a comma"),
        (b'[{"a": 1},\n{"a": 2}', "line 2: the array is cut short"),
        (b'[{"a": 1}]\n[{"a": 2}]', "line 2: expected the end of the file"),
        (b'[{"a": 1e400}]', "line 1: float64 cannot hold"),
        (b'[{"a": "\xe9"}]', "not UTF-8"),
        (b"[]", "has no rows"),
        (b'[{"a": 1},\n]', "line 2: a comma follows the last row"),
        (b'{"data": [{"a": 1}, {"a": 2}]}', "one JSON object"),
    ],
)
def test_a_bad_json_document_is_named(tmp_path, data, words):
    (path := tmp_path / "a.json").write_bytes(data)
    with pytest.raises(mds.MdsError, match=rf"a\.json.*{words}"):
        mds.read_table(path)


def test_a_frame_that_pandas_wrote_by_column_is_not_one_row(tmp_path):
    pd.DataFrame({"x": [1, 2]}).to_json(path := tmp_path / "a.jsonl")
    with pytest.raises(mds.FormatError, match=r"pandas\.read_json\(path\)"):
        mds.read_table(path)
    assert mds.from_table(pd.read_json(path)) == x([1, 2])


@pytest.mark.parametrize("pack", [bz2.compress, numcodecs.Zstd(checksum=True).encode])
def test_damage_under_any_compression_is_named(pack):
    packed = bytearray(pack(LINES * 50))
    with pytest.raises(mds.CorruptFileError, match="cut short"):
        mds.read_table(io.BytesIO(packed[:-5]))
    packed[len(packed) // 2] ^= 1
    with pytest.raises(mds.CorruptFileError, match="is damaged"):
        mds.read_table(io.BytesIO(packed))


def test_members_of_a_list_stay_in_step_across_files(tmp_path):
    tables = [[[{"role": "a"}, {"role": "b"}]], [[]], [[{"role": "c", "weight": 0.5}]]]
    found = in_files(tmp_path, *({"turns": each} for each in tables), labels="turns")
    rows = [{"turns": each[0]} for each in tables]
    assert mds.diff(found, mds.from_table(rows, labels="turns")) == []


@pytest.mark.parametrize("rows", [1, 300])
def test_files_that_were_joined_are_not_cut_short(write, rows):
    first, second = write("a", {"x": [1] * rows}), write("b", {"x": [2]})
    first.write_bytes(first.read_bytes() + second.read_bytes())
    if first.suffix in (".arrow", ".jsonl"):
        assert mds.read_table(first) == x([1] * rows + [2])
    else:
        with pytest.raises(mds.FormatError, match=r"several \w+ files end to end"):
            mds.read_table(first)


def test_a_file_with_indexes_or_with_parquet_inside_is_one_file(tmp_path):
    pq.write_table(pa.table({"x": [1]}), path := tmp_path / "a.parquet")
    table = pa.table({"x": [path.read_bytes()] * 3})
    for write in (
        partial(pq.write_table, compression="none", use_dictionary=False),
        partial(pq.write_table, write_page_index=True, row_group_size=1),
        partial(feather.write_feather, compression="uncompressed"),
    ):
        write(table, path)
        assert mds.read_table(path) == mds.from_table(table)


def spark(path, *times, unit="us"):
    table = pa.table({"x": np.array(times, f"M8[{unit}]")})
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)


def test_int96_times_neither_wrap_nor_lose_nanoseconds(tmp_path):
    spark(tmp_path / "1.parquet", "2020-01-02T00:00:00.000000001", unit="ns")
    assert mds.read_table(tmp_path) == x(np.array(["2020-01-02T00:00:00.000000001"], "M8[ns]"))
    spark(tmp_path / "2.parquet", "9999-12-31", "1605-11-05")
    with pytest.raises(mds.SchemaError, match=r"types=\{'x': 'datetime64\[us\]'\}"):
        mds.read_table(tmp_path)
    expected = x(np.array(["2020-01-02", "9999-12-31", "1605-11-05"], "M8[us]"))
    assert mds.read_table(tmp_path, types={"x": "datetime64[us]"}) == expected
    spark(tmp_path / "1.parquet", "2020-01-02")
    assert mds.read_table(tmp_path) == expected


@pytest.mark.parametrize("nested", [False, True])
def test_a_batch_of_parquet_is_small_however_its_values_repeat(tmp_path, nested):
    values = pa.array(["", "x" * 20_000]).take(np.arange(5000) // 4000)
    column = pa.ListArray.from_arrays(np.r_[[0] * 99, :5001], values) if nested else values
    pq.write_table(pa.table({"x": column}), path := tmp_path / "a.parquet")
    (contents,) = parquet.contents([open_file(to_location(path), is_csv=False)], Choices())
    sizes = [batch.nbytes for batch, _ in contents.ranges[0].read(["x"])]
    assert max(sizes) < 2 * BATCH_BYTES < sum(sizes) / 2


def with_images(*rows):
    features = {
        "image": {"_type": "Image"},
        "more": {"_type": "List", "feature": {"_type": "Image"}},
    }
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table(
        {"image": pa.array(rows, kind), "more": pa.array([[r] for r in rows], pa.list_(kind))}
    )
    return table.replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )


def test_media_that_has_only_a_path_is_read_in(tmp_path):
    for name in ("a.png", "b.flac"):
        (tmp_path / name).write_bytes(name.encode())
    rows = [{"path": "a.png"}, {"path": str(tmp_path / "b.flac")}, {"bytes": b"own", "path": "c"}]
    pq.write_table(with_images(*rows), path := tmp_path / "t.parquet")
    found = mds.read_table(path)
    assert found.column("image.bytes").tolist() == [b"a.png", b"b.flac", b"own"]
    assert found.features["more.bytes"].values.tolist() == [b"a.png", b"b.flac", b"own"]


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("gone.png", "there is no file"),
        ("secret", "only a local"),
        ("memory://a.png", "only a local"),
    ],
)
def test_a_path_in_a_table_reads_nothing_but_media(tmp_path, target, words):
    (tmp_path / "secret").write_text("key")
    pq.write_table(with_images({"path": target}), path := tmp_path / "t.parquet")
    with pytest.raises(mds.SchemaError, match=f"row 0: column 'image': .*{words}.*fields="):
        mds.read_table(path)
    assert mds.read_table(path, fields="image.path").column("image.path").tolist() == [target]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html>\n<title>Sign in</title>", "HTML"),
        (b"Entry not found", "named as Parquet, but starts with b'Entry"),
        (gzip.compress(b"PAR1....", mtime=0), "compressed whole; unpack it"),
    ],
)
def test_what_stands_in_for_a_parquet_file_is_named(tmp_path, content, words):
    (path := tmp_path / "train.parquet").write_bytes(content)
    with pytest.raises(mds.FormatError, match=words):
        mds.read_table(path)


IMPALA = ["int_array_Array", "int_Map_Array", "nested_struct"]


@pytest.mark.parametrize(
    ("name", "rows", "way_out"),
    [
        ("fixed_length_decimal.parquet", 24, {}),
        ("generated_datetime.stream", 17, {}),
        ("generated_decimal64.stream", 17, {"types": dict.fromkeys(["f13", "f14", "f15"], "text")}),
        ("generated_nested.stream", 17, {"ragged": "list_nullable"}),
        ("generated_recursive_nested.stream", 17, {"metadata": ["lists_list", "structs_list"]}),
        (
            "generated_union.stream",
            11,
            {"metadata": ["sparse_1", "sparse_2", "dense_1", "dense_2"]},
        ),
        ("list_columns.parquet", 3, {"ragged": "utf8_list"}),
        ("nested_lists.snappy.parquet", 3, {"metadata": "a"}),
        ("nullable.impala.parquet", 7, {"metadata": IMPALA, "ragged": ["int_array", "int_map"]}),
        ("repeated_no_annotation.parquet", 6, {"ragged": "phoneNumbers"}),
    ],
)
def test_samples_are_read_or_refused_with_a_way_out(samples, name, rows, way_out):
    if way_out:
        with pytest.raises(mds.SchemaError, match=f"{next(iter(way_out))}="):
            mds.read_table(samples / "arrow" / name)
    assert len(mds.read_table(samples / "arrow" / name, **way_out)) == rows


def test_the_samples_that_pyarrow_misreads_or_refuses(samples):
    times = mds.read_table(samples / "arrow/int96_from_spark.parquet").features["a"]
    assert times[[2, 5]].astype(str).tolist() == [
        "9999-12-31T03:00:00.000000",
        "290000-12-30T23:00:00.000000",
    ]
    with pytest.raises(mds.FormatError, match=r"seems whole.*duckdb"):
        mds.read_table(samples / "arrow/incorrect_map_schema.parquet")
