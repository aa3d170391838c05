"""A folder gives the files that its own tool would read, or an error."""

import gzip
import io
import json
import os
import re
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import mds
from tests.support import posix_only


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content=""):
    """A list is the ids of a table in the name's format. A dict is a JSON document."""
    if isinstance(content, dict):
        content = json.dumps(content)
    elif isinstance(content, list) and ".json" in name:
        content = "".join(json.dumps({"id": each}) + "\n" for each in content)
    elif isinstance(content, list) and ".csv" in name:
        content = "id\n" + "".join(f"{each}\n" for each in content)
    elif isinstance(content, list):
        table, file = pa.table({"id": content}), io.BytesIO()
        if name.endswith(".arrow"):
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        else:
            pq.write_table(table, file)
        content = file.getvalue()
    content = content.encode() if isinstance(content, str) else content
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)


def ids(paths, **options):
    return mds.read_table(paths, **options).column("id").tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["0.jsonl", "1.json.gz", "2.json", "10.jsonl.gz"],
        ["0.parquet", "1.parq", "2.parquet.gzip", "3.snappy.parquet", "4.arrow", "5.PARQUET"],
        ["000000_0", "part-00001-9a-c000"],
        ["a/0.csv", "b/c/1.csv.gz"],
        ["feb.parquet", "jan.parquet/part-0.parquet"],
    ],
)
def test_no_data_file_is_passed_over(names):
    for number, name in enumerate(names):
        put(f"t/{name}", [number])
    for other in ("README.md", "LICENSE", "a.wav", "0.parquet.md5", "s.zarr/zarr.json", "_SUCCESS"):
        put(f"t/{other}", "{}")
    assert ids("t") == list(range(len(names)))


@pytest.mark.parametrize(
    ("other", "words", "pattern", "found"),
    [
        ("1.csv", r"0\.parquet is Parquet, but .*1\.csv is CSV", "t/*.csv", [1]),
        ("1.orc", r"1\.orc is a table in a format that is not read", "t/*.parquet", [0]),
        ("old/0.parquet", "tables in old/, and others above", "t/**/*.parquet", [0, 1]),
        ("test-0.parquet", "splits, such as train-0.parquet and test-0", "t/test*", [1]),
    ],
)
def test_a_folder_of_several_tables_is_refused(other, words, pattern, found):
    put("t/train-0.parquet" if "test" in other else "t/0.parquet", [0])
    put(f"t/{other}", [1])
    with pytest.raises(mds.MdsError, match=f"{words}.*pattern"):
        mds.read_table("t")
    assert ids(pattern) == found


@pytest.mark.parametrize("paths", ["t", "t/**/*.parquet", "t/**", "t/*"])
def test_unfinished_and_hidden_files_are_left_out(paths):
    put("t/day/part-0.parquet", [1])
    for name in ("_temporary/0/part-0", ".staging/part-0", "_part-1", "._part-0"):
        put(f"t/day/{name}.parquet", [9])
    assert ids(paths) == [1]
    assert ids("t/*/_temporary/*/*.parquet") == ids("t/day/_temporary") == [9]


@posix_only("links")
def test_a_link_that_loops_is_followed_once():
    put("t/a/0.parquet", [1])
    os.symlink("..", "t/a/up")
    assert ids("t") == [1]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_partitions_are_columns(suffix):
    folders = [
        "lang=a%2Fb/code=7/n=2",
        "lang=de/code=007/n=10",
        "lang=en/code=7/n=__HIVE_DEFAULT_PARTITION__",
    ]
    for number, folder in enumerate(folders):
        put(f"lr=0.1/t/{folder}/0.{suffix}", [number])
    expected = {
        "id": [0, 1, 2],
        "lang": ["a/b", "de", "en"],
        "code": ["7", "007", "7"],
        "n": [2, 10, None],
    }
    named = [f"lr=0.1/t/{folder}/0.{suffix}" for folder in folders]
    for paths in ("lr=0.1/t", "lr=0.1/t/*", f"lr=0.1/t/**/*.{suffix}", named):
        found = mds.read_table(paths, out="out.mds", sync=False)
        assert {name: found.column(name).tolist() for name in found.fields} == expected
        found.close()
    chosen = mds.read_table(
        "lr=0.1/t", fields="code", types={"code": int}, classes="lang", metadata="n"
    )
    assert list(chosen.fields) == ["lang", "code"]
    assert (chosen.column("code").tolist(), chosen.metadata[0]) == ([7] * 3, {"n": 2})
    assert list(mds.read_table("lr=0.1/t/lang=de").fields) == ["id", "code", "n"]
    assert list(mds.read_table(named[0]).fields) == ["id"]


def test_a_partition_that_the_files_hold_too_and_a_file_outside_any():
    put("t/id=5/0.parquet", [5])
    assert mds.read_table("t") == mds.MultiDataSet({"id": [5]})
    put("u/0.parquet", [0])
    put("u/_k=a/0.parquet", [1])
    assert mds.read_table("u").column("_k").tolist() == [None, "a"]


def test_a_dataset_of_pyarrow_and_a_url(tmp_path):
    table = pa.table({"x": [1, 2, 3], "lang": ["de", "de", "en"]})
    pq.write_to_dataset(table, "t", ["lang"])
    dataset = pyarrow.dataset.dataset("t", partitioning="hive")
    fsspec.filesystem("memory").put("t", url := f"memory://{tmp_path.name}/t", recursive=True)
    assert mds.from_table(dataset) == mds.read_table(url) == mds.from_table(table)
    assert len(mds.from_table(dataset.scanner(filter=pyarrow.dataset.field("x") > 1))) == 2


@pytest.mark.parametrize(
    ("marker", "reader"),
    [("_delta_log/0.json", "DeltaTable"), ("metadata/v1.metadata.json", "pyiceberg")],
)
def test_a_table_with_a_log_is_refused(marker, reader):
    put(f"lake/t/{marker}", {"remove": 1})
    put("lake/t/data/k=1/0.parquet", [1])
    for paths in ("lake", "lake/t", "lake/t/data/k=1", "lake/**/*.parquet", "lake/t/data/*/*"):
        with pytest.raises(mds.FormatError, match=rf"lake.t is a.* table.*from_table\(.*{reader}"):
            mds.read_table(paths)
    assert ids("lake/t/data/k=1/0.parquet") == [1]


def test_a_folder_of_hugging_face_goes_by_its_state():
    for name, content in {"b": [1], "a": [2], "old": [9], "cache-0123456789abcdef": [9]}.items():
        put(f"d/train/{name}.arrow", content)
    put("d/train/state.json", {"_data_files": [{"filename": f"{n}.arrow"} for n in "ba"]})
    put("d/train/dataset_info.json", {})
    put("d/dataset_dict.json", {"splits": ["train"]})
    assert (ids("d/train"), ids("d/*/*.arrow")) == ([1, 2], [2, 1])
    with pytest.raises(mds.SchemaError, match=r"splits \['train'\]; name the folder of one"):
        mds.read_table("d")
    os.remove("d/train/a.arrow")
    with pytest.raises(mds.CorruptFileError, match=r"lists 'a\.arrow', which is gone"):
        mds.read_table("d/train")


@pytest.mark.parametrize("paths", ["t", "t/*.json"])
def test_json_that_describes_a_folder_is_no_row(paths):
    put("t/a.json", [0, 1])
    put("t/b.json", [2])
    put("t/dataset_info.json", {"id": "mine", "features": {"id": {}}, "splits": ["train"]})
    put("t/stats_v2.json", '{\n "rows": 3\n}')
    assert ids(paths) == [0, 1, 2]
    put("t/c.json", {"data": [{"id": 3}]})
    with pytest.raises(mds.FormatError, match=r"c\.json: .*one JSON object"):
        mds.read_table(paths)


def test_a_folder_with_no_table():
    put("t/README.md")
    with pytest.raises(FileNotFoundError, match="No Parquet, Arrow, JSON or CSV file"):
        mds.read_table("t")


@pytest.mark.parametrize(
    "names",
    [
        ["a.csv", "old/b.csv"],
        ["a.csv", "old/b.CSV.gz"],
        ["000000_0", "old/part-00001-9a"],
    ],
)
def test_the_advised_patterns_take_the_tables_and_no_readme(names):
    for number, name in enumerate(names):
        put(f"t/{name}", f"id,x\n{number},a\n")
    put("t/README.md", "Sales, by month\nand, more\n")
    with pytest.raises(mds.SchemaError, match="takes them all") as caught:
        mds.read_table("t")
    assert sorted(ids([f"t/{each}" for each in re.findall("`(.*?)`", str(caught.value))])) == [0, 1]


@pytest.mark.parametrize("paths", ["t", "t/*.json"])
@pytest.mark.parametrize("first", [[], [1, 2]])
@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("part-0000{}-ab-c000.json", {"id": 3, "b": 1}),
        ("part-0000{}-ab-c000.json", {"id": 3, "b": [1], "c": [{"d": 1}]}),
        ("day-{}.json", {"id": 3, "b": 1, "c": 2}),
    ],
)
def test_a_json_part_of_one_row_is_no_description(paths, first, name, row):
    put("t/" + name.format(0), first)
    put("t/" + name.format(1), row)
    assert ids(paths) == [*first, 3]


def test_an_object_that_may_be_a_row_is_refused():
    put("t/a.json", [1, 2])
    put("t/b.json", {"id": 3, "b": 1})
    with pytest.raises(mds.SchemaError, match=r"b\.json .* a row or a description"):
        mds.read_table("t")
    assert ids(["t/a.json", "t/b.json"]) == [1, 2, 3]
    os.rename("t/b.json", "t/b.jsonl")
    assert ids("t") == [1, 2, 3]
    os.rename("t/b.jsonl", "t/_b.json")
    assert ids("t") == [1, 2]
    for number in range(2):
        put(f"t/{number}.json", {"text": "a"})
    with pytest.raises(mds.SchemaError, match=r"0\.json .* a row or a description"):
        mds.read_table("t")


def test_an_empty_part_with_no_suffix_is_of_any_text():
    put("t/000000_0")
    put("t/000001_0", "id,x\nNA,a\n1,b\n")
    assert ids("t", nulls="NA") == [None, 1]


@pytest.mark.parametrize(
    ("suffix", "without", "with_it"),
    [("csv", "id\n1\n", "id,k\n2,{}\n"), ("jsonl", '{"id":1}', '{{"id":2,"k":{}}}')],
)
@pytest.mark.parametrize("values", [("de", "en"), (7, 8), (8, 7)])
def test_a_partition_that_only_some_files_hold(suffix, without, with_it, values):
    put(f"t/k={values[0]}/a.{suffix}", without)
    put(f"t/k={values[1]}/a.{suffix}", with_it.format(json.dumps(values[1])))
    found = mds.read_table("t")
    assert dict(zip(ids("t"), found.column("k").tolist(), strict=True)) == dict(
        enumerate(values, 1)
    )
    assert {each["k"] for each in mds.read_table("t", metadata="k").metadata} == set(values)


@pytest.mark.parametrize("day", ["2024-03-04", "2024-03-04 10%3A00%3A00", "true", "1.5"])
def test_a_partition_has_one_type_in_every_format(day):
    for suffix in ("jsonl", "parquet"):
        put(f"{suffix}/day={day}/a.{suffix}", [1])
    assert mds.diff(mds.read_table("jsonl"), mds.read_table("parquet")) == []


@pytest.mark.parametrize("paths", ["t/**/*", "t/**", "t/*", "t/*/*"])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_pattern_takes_no_readme(paths, suffix):
    put(f"t/readme/license.{suffix}", [1])
    for name in ("README.md", "readme/README", "readme/Readme.txt", "LICENSE", "notes.rst"):
        put(f"t/{name}", "Sales, by month\nand, more\n")
    assert mds.read_table(paths) == mds.MultiDataSet({"id": [1]})
    assert len(mds.read_table("t/README.md")) == 1
