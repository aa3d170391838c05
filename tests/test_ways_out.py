"""Each message is provoked, and then its way out is followed to the letter."""

import re
import shlex
import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from mds.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MDS_TRACEBACK", "")


@pytest.fixture
def run(capsys):
    """Gives what the command complains of."""

    def run(line):
        with warnings.catch_warnings():
            warnings.simplefilter("always", UserWarning)
            code = main(shlex.split(line))
        complaint = capsys.readouterr().err
        assert bool(code) == ("error" in complaint) or line.startswith("recover")
        return complaint

    return run


def write(text, name="input"):
    Path(name).write_text(text, "utf-8")
    return name


def save(name, **features):
    MultiDataSet(features).save(name, sync=False)
    return name


def message(call, *arguments):
    with pytest.raises((mds.MdsError, UserWarning)) as caught:
        call(*arguments)
    return str(caught.value)


def call_in(advice, **names):
    """Run the call of `from_table` that the advice spells out."""
    code = re.search(r"mds\.from_table\(.*\)", advice)[0]
    return eval(code, {"mds": mds, "pandas": pandas, **names})


@pytest.mark.parametrize("header", ["", "sentence\tlabel\n"])
def test_reversed_columns_are_read_whole(header):
    texts = ['"a warm story', 'a "flat" story', "null"]
    path = write(header + "".join(f"{text}\t1\n" for text in texts))
    advice = message(mds.read_sequences, path)
    data = call_in(advice.replace("))", ", header=0))") if header else advice, path=path)
    assert data.features["text"].tolist() == texts
    assert data.features["label"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("separator", ",;\t")
def test_csv_under_the_name_of_json_is_read_with_its_separator(separator):
    path = write("a,b\n1,2\n".replace(",", separator), "a.json")
    assert f"separator={separator!r}" in message(mds.read_table, path)
    assert list(mds.read_table(path, separator=separator).fields) == ["a", "b"]


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        ("Title\na;b\n1;2\n", "--skip-rows 1"),
        ("a;b,c\n1;2\n", "--separator ';'"),
        ('a|b\nx|"y\n', "--no-quotes"),
        ('{"my id": 1}\n{"my id": "a"}', "--type 'my id=text'"),
        ('{"a": 1}\n{"a": [1]}', "--metadata a"),
        ('{"a": null}\n{"a": [null]}', "--ragged a"),
    ],
)
def test_the_command_names_its_own_flag_for_a_table(run, content, advice):
    assert advice in run(f"import table {write(content, 'a.csv')} -o out.mds")
    assert not run(f"import table a.csv -o out.mds {advice}")


@pytest.mark.parametrize(
    ("read", "wrong", "advice", "mended"),
    [
        (
            mds.read_table,
            "[1, 2]\n[3, 4]\n",
            "write each row as {",
            '{"a": [1, 2]}\n{"a": [3, 4]}\n',
        ),
        (mds.read_vectors, "a 1 2\n. . . 3 4\n", "words of a key with _", "a 1 2\n._._. 3 4\n"),
        (mds.read_vectors, "id x y\na 1 2\n", "remove any header", "a 1 2\n"),
        (mds.read_vectors, "3 2\na 1 2\n", "input: its first line promises", "a 1 2\n"),
        (mds.read_vectors, "0.5 1 2\n", "in [ brackets ]", "0.5 [ 1 2 ]\n"),
        (mds.read_sequences, "1 a b\n", "put one TAB after the label", "1\ta b\n"),
        (mds.read_sequences, '"a"\t"b"\n', "without quotes", "a\tb\n"),
        (mds.read_kaldi, "a [ 1 ]\rb [ 2 ]\r", "with LF", "a [ 1 ]\nb [ 2 ]\n"),
    ],
)
def test_an_edit_to_the_file(read, wrong, advice, mended):
    assert advice in message(read, write(wrong))
    assert len(read(write(mended)))


@pytest.mark.parametrize(
    ("one", "other"), [((1, 2), (1, 3)), ((1, 2, 3), (1, 2, 4)), ((1, 2, 3, 4), (1, 2, 5, 4))]
)
def test_the_time_axis_is_spelled_out(run, one, other):
    sets = [MultiDataSet({"my x": np.ones(shape)}) for shape in (one, other)]
    axes = eval(re.search(r"time_axis=(\{.*\})", message(mds.merge, sets))[1])
    assert mds.merge(sets, time_axis=axes).has_masks
    with mds.Writer("grown.mds", sync=False) as writer:
        writer.append(sets[0])
        assert "where the set is made" in message(writer.append, sets[1])
        writer.append(MultiDataSet(sets[1].features, time_axis=axes))
    for name, data in zip("ab", sets, strict=True):
        data.save(f"{name}.mds", sync=False)
    line = "merge a.mds b.mds -o out.mds "
    assert not run(line + re.search("--time-axis .*", run(line))[0])


@pytest.mark.parametrize(
    ("other", "advice"), [((1, 2), "same number of axes"), ((1, 3, 4), "all axes but one")]
)
def test_no_time_axis_is_advised_where_none_helps(other, advice):
    assert advice in message(mds.merge, [MultiDataSet(np.ones(s)) for s in ((1, 2, 3), other)])


@pytest.mark.parametrize("rows", [[[1], [2, 3]], [[[1], [2, 3]]]])
def test_a_ragged_is_cast(rows):
    ints, floats = Ragged.from_rows(rows), Ragged.from_rows(rows, float)
    one, other = MultiDataSet(ints), MultiDataSet(floats)
    advice = re.search(r"one\.conform\(.*\)", message(mds.merge, [one, other]))[0]
    cast = eval(advice, {"mds": mds, "one": one, "other": other})
    assert mds.merge([cast, other]) == mds.merge([other, other])
    assert Ragged.from_rows(ints, float) == floats


def test_masked_rows_are_filled():
    row = np.ma.array([1, 2], mask=[0, 1])
    assert "a.filled(0)" in message(Ragged.from_rows, [row])
    assert Field(Ragged.from_rows([row.filled(0)])).values[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("line", "advice", "mended"),
    [
        ("merge a.mds narrow.mds", "--promote", "merge a.mds narrow.mds --promote"),
        ("merge a.mds more.mds", "`mds convert --field`", "convert a.mds more.mds --field x"),
        ("import table a.mds", "`mds convert`", "convert a.mds"),
        ("import nd4j a.mds", "`mds convert`", "convert a.mds"),
        ("import arrays a.mds --feature x", "`mds convert`", "convert a.mds"),
        ("import arrays a.zarr --feature x", "`mds convert`", "convert a.zarr"),
        ("import arrays a.parquet --feature x", "`mds import table`", "import table a.parquet"),
        ("import table a.npz", "`mds import arrays`", "import arrays a.npz --feature x"),
        ("import table a.h5", "`mds import arrays`", "import arrays a.h5 --feature x"),
        ("convert a.h5", "`mds import arrays`", "import arrays a.h5 --feature x"),
        (
            "import sequences lines --vocabulary words --unknown error",
            "pass --unknown drop or the word",
            "import sequences lines --vocabulary words --unknown a",
        ),
        (
            "convert more.mds --format nd4j",
            "name only the others in `mds convert --field`",
            "convert more.mds --format nd4j --field x",
        ),
    ],
)
def test_another_command(run, line, advice, mended):
    save("a.zarr", x=[1])
    save("narrow.mds", x=np.int8([1]))
    save("more.mds", x=[1], y=["text"])
    mds.write_parquet(mds.load(save("a.mds", x=[1])), "a.parquet", sync=False)
    np.savez("a.npz", x=[1])
    with h5py.File("a.h5", "w") as file:
        file["x"] = [1]
    write("1\ta b\n", "lines")
    write("a\n", "words")
    assert advice in run(f"{line} -o out.mds")
    assert "error" not in run(f"{mended} -o out.mds")


@pytest.mark.parametrize("unit", ["", " bytes"])
def test_the_memory_that_is_asked_for_is_taken_as_printed(run, unit):
    line = f"reshard {save('a.mds', x=np.ones((2, 45_000)))} -o out --shards 2 --shuffle --memory "
    needed = re.search(r"at least (\d+,[\d,]+) bytes", run(line + "100"))[1]
    assert not run(f"{line}'{needed}{unit}'")


def test_the_rows_of_an_output_among_the_sources_are_kept(run):
    save("a.mds", x=[1])
    said = run(f"merge *.mds -f -o {save('b.mds', x=[2])}")
    assert "write it elsewhere, or list the sources by name" in said
    assert not run("merge *.mds -o out/c.mds") + run("merge a.mds b.mds -o c.mds")
    assert len(mds.load("c.mds")) == len(mds.load("out/c.mds")) == 2


def test_recover_never_advises_itself(run):
    save("a.zarr", x=[1])
    write("{", "a.zarr/zarr.json")
    write("this is no set" * 9, "a.mds")
    for name in ("a.zarr", "a.mds"):
        assert "`mds recover`" in run(f"info {name}")
        assert "`mds recover`" not in (said := run(f"recover {name} -o out.mds"))
        assert "restore it from a copy" in said


@pytest.mark.parametrize("width", [1, 100_000])
def test_a_shard_set_with_a_damaged_manifest(run, width):
    mds.reshard([MultiDataSet(np.ones((2, width)))], "set", shards=2, sync=False).close()
    write("{", "set/mds-shards.json")
    said = run("info set")
    assert ("`mds recover`" in said) == (not run("recover set -o saved.mds")) == (width > 1)
    assert "`mds reshard`" in said
    shards = shlex.join(map(str, sorted(Path("set").glob("*/*.mds"))))
    assert not run(f"reshard {shards} -o again --shards 2")


def test_a_missing_shard(run):
    mds.reshard([MultiDataSet(np.arange(2))], "set", shards=2, sync=False).close()
    min(Path("set").glob("*/*.mds")).unlink()
    assert "`mds recover`" in run("verify set")
    run("recover set -o saved.mds")
    assert mds.load("saved.mds").features[0].tolist() == [1]


def test_an_hdf5_file_that_is_being_written_is_named(monkeypatch):
    def locked(*_):
        raise BlockingIOError(11, "unable to lock file")

    h5py.File("a.h5", "w").close()
    monkeypatch.setattr(h5py, "File", locked)
    with pytest.raises(BlockingIOError, match=r"a\.h5: another program has it open"):
        mds.read_arrays("a.h5", features="x")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_arrays_of_unequal_length_from_map(batch_size):
    def arrays(batch):
        return [np.ones(length, np.int16) for length in batch.features["n"]]

    data = MultiDataSet({"n": [1, 2, 3]})
    advice = message(lambda: data.map(lambda b: {"x": arrays(b)}, batch_size=batch_size))
    assert "mds.Ragged.from_rows(arrays)" in advice
    result = data.map(lambda b: {"x": Ragged.from_rows(arrays(b))}, batch_size=batch_size)
    assert result.features["x"] == Ragged.from_rows(arrays(data))


def test_a_metadata_key_among_the_fields_that_fn_sees():
    def is_first(batch):
        return batch.column("id") == 0

    data = MultiDataSet({"x": [5, 6]}, metadata=[{"id": 0}, {"id": 1}])
    assert "sees the metadata" in message(lambda: data.filter(is_first, fields="id"))
    assert data.filter(is_first, fields=[]) == data[0]


def test_resuming_on_another_split():
    def feed(seed):
        train, _ = data.split([30, 10], seed=seed)
        return mds.Feed(mds.Normalizer.fit(data, "x")(train), 4)

    data = mds.open(save("all.mds", x=np.arange(40.0)))
    next(iter(first := feed(0)))
    assert re.search(
        "are not those.*a seed.*strict=False", message(feed(1).load_state_dict, first.state_dict())
    )
    feed(0).load_state_dict(first.state_dict())
    feed(1).load_state_dict(first.state_dict(), strict=False)

    # A copy of the same rows holds no row numbers, so a sample of them decides.
    mds.Feed(
        mds.Normalizer.fit(data, "x")(data.split([30, 10], seed=0)[0].load()), 4
    ).load_state_dict(first.state_dict())


def test_a_feed_with_no_rank_among_several_processes(monkeypatch):
    data = MultiDataSet({"x": np.arange(8)})
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "rank and world_size (0 and 1" in message(list, mds.Feed(data, 2))
    assert len(list(mds.Feed(data, 2, rank=1, world_size=2))) == 2
    assert len(list(mds.Feed(data, 2, rank=0, world_size=1))) == 4
