import errno
import os
import re
import shlex
import signal
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest

import mds
from mds.cli import main
from mds.cli.app import build
from tests.support import ROOT, flip, python_command, run_python, speech
from tests.support.hostile import FILE_NAME, MARKUP, hostile

RUN_MAIN = "from mds.cli import main; sys.exit(main())"


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def damaged(name="bad.mds"):
    """`speech()` with the audio of row 5 damaged."""
    speech().save(name, sync=False)
    flip(name, Path(name).read_bytes().index(speech().features["audio"][5].tobytes()))


def commands(group=None, prefix=""):
    for name, command in (group or build()).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, command


def test_info_for_people(run):
    text = re.sub(" +", " ", run("info a.mds").out)
    for fact in (
        "examples 12, with metadata",
        "format mds 1.0, uncompressed",
        "audio feature float32 [N, 5, 3] bool [N, 5] 780 B",
        "tokens feature int32 [N, *] none",
        "lengths 1 to 5, mean 2.8",
        "padding 45.0% masked out",
        "3 classes, 4 of each",
        "rate 16000",
    ):
        assert fact in text


def test_info_as_json(run):
    speech(6, steps=9).save("b.zarr", compression="lz4")
    found = run("info . --json").json()
    merged = mds.load(".")
    assert (found["examples"], found["files"], found["memory_bytes"]) == (18, 2, merged.nbytes)
    assert [each["name"] for each in found["formats"]] == ["mds", "zarr"]
    assert found["compressions"] == ["lz4"]
    audio, tokens, _, speaker = found["fields"]
    assert (audio["shape"], audio["mask"]) == ([9, 3], {"dtype": "bool", "shape": [9]})
    assert audio["padding"] == pytest.approx(1 - merged.features_masks["audio"].mean())
    assert (tokens["shape"], tokens["mask"], tokens["lengths"][0]["max"]) == ([None], None, 3)
    assert speaker["classes"] == {"names": ["ann", "bo", "cy"], "counts": [6, 6, 6], "none": 0}
    assert run("info a.mds --json").json()["disk_bytes"] == os.path.getsize("a.mds")


def test_json_is_strict_whatever_the_set_holds(run):
    fields = [mds.Field([[1.0]], pad_value=np.nan), mds.Field([[1j]], pad_value=2j)]
    mds.MultiDataSet(fields, attrs={"x": [-np.inf, b"\xff"]}).save("odd.mds")
    found = run("info odd.mds --json").json()
    assert found["attrs"] == {"x": ["-Infinity", "/w=="]}
    assert [field["pad_value"] for field in found["fields"]] == ["NaN", "2j"]


@pytest.mark.parametrize("empty", [mds.MultiDataSet(), speech()[:0]])
def test_empty_sets(run, empty):
    empty.save("none.mds")
    assert re.search(r"examples +0", run("info none.mds").out)
    assert run("info none.mds --json").json()["examples"] == 0
    assert run("head none.mds").out == "no examples\n"
    assert "0 examples" in run("report none.mds -o none.html").out


def test_head(run):
    assert run("head a.mds -n 2 --field tokens --field speaker").out.splitlines()[4:] == [
        "row 1",
        "  tokens    [1]",
        "  speaker   bo",
        "  metadata  {'utt': 'u1'}",
    ]


def test_head_chooses_rows(run):
    def rows(options):
        lines = run(f"head a.mds --field tokens {options}").out.splitlines()
        return [int(line[4:]) for line in lines if line.startswith("row")]

    assert rows("--row 7 --row -1 --key utt=u3 --key id=10") == [7, 11, 3, 10]
    assert rows("--key speaker=bo -n 3") == [1, 4, 7]
    assert "has 12 examples" in run("head a.mds --row 12", code=1).err
    assert "no row has 'x' in 'id'" in run("head a.mds --key id=x", code=1).err
    mds.MultiDataSet(
        {"tokens": np.float32([1, 0.1]), "day": np.array([1, 0], "M8[D]")},
        metadata=[{"k": "7"}, {"k": True}],
    ).save("a.mds")
    assert "no row has" in run("head a.mds --key tokens={}", code=1).err
    assert rows("--key tokens=0.1 --key day=1970-01-02 --key k=7 --key k=True") == [1, 0, 0, 1]


def test_verify_goes_on_after_a_failure_and_names_the_rows(run, tiny_blocks):
    assert run("verify a.mds").out == "ok: 12 examples, no damage\n"
    assert run("verify a.mds --json").json()["ok"] is True
    damaged()
    assert "field 'audio', row 5" in run("verify bad.mds", code=1).err
    found = run("verify missing.mds bad.mds a.mds --json", code=1).json()
    assert found["ok"] is False
    assert [Path(each["source"]).name for each in found["failed"]] == ["missing.mds", "bad.mds"]
    assert [each["examples"] for each in found["intact"]] == [12]


def test_diff(run):
    a = speech()
    a.save("same.zarr")
    a.replace(features={"audio": a.features["audio"] + np.float32(1e-4)}, attrs=None).save("b.mds")
    assert run("diff a.mds same.zarr --json").json() == {"equal": True, "differences": []}
    expected = mds.diff(a, mds.open("b.mds"))
    assert run("diff a.mds b.mds", code=1).out.splitlines() == expected
    assert run("diff a.mds b.mds --json", code=1).json()["differences"] == expected
    run("diff a.mds b.mds --atol 1e-3", code=1)
    run("diff a.mds b.mds --atol 1e-3 --no-metadata")
    assert "missing.mds" in run("diff a.mds missing.mds --json", code=1).json()["error"]


def test_merge_names_the_flags_that_it_needs(run):
    mds.MultiDataSet(np.ones((2, 3, 4), np.float32)).save("x1.mds")
    mds.MultiDataSet(np.ones((1, 5, 4), np.float64)).save("x2.mds")
    assert "--time-axis" in run("merge x*.mds -o all.mds --promote", code=1).err
    assert "--promote" in run("merge x*.mds -o all.mds --time-axis 1", code=1).err
    expected = mds.merge("x*.mds", time_axis=1, promote=True)
    for axis in ("1", "features_0=1"):
        run(f"merge x*.mds -o all.mds --promote --time-axis {axis} --force")
        assert mds.open("all.mds") == expected


def test_a_warning_is_one_line(run):
    result = run("split a.mds --sizes 0.99,0.01 -o b.mds -o c.mds")
    assert re.fullmatch(r"warning: part 1 .* is empty.*\n", result.err)


def test_merge_names_the_flag_that_drops_an_attr(run):
    speech().replace(attrs={"rate": 8000}).save("b.mds")
    assert "--drop-attr rate" in run("merge a.mds b.mds -o c.mds", code=1).err
    run("merge a.mds b.mds -o c.mds --drop-attr rate")
    assert mds.open("c.mds").attrs == {}


@pytest.mark.parametrize("key", ["raw=True", "a memory= b", 'it\'s "x"; $(y)'])
def test_a_name_that_looks_like_a_keyword_is_not_translated(run, key):
    for name in ("strict=False.mds", "b.mds"):
        speech().replace(attrs={key: name}).save(name)
    said = run("merge strict=False.mds b.mds -o c.mds", code=1).err
    assert " in strict=False.mds" in said.replace(os.getcwd() + os.sep, "")
    run("merge strict=False.mds b.mds -o c.mds " + re.search("--drop-attr .*", said)[0])


def test_the_seed_that_is_printed_repeats_the_result(run, suffix):
    def seed_of(line):
        return int(re.search(r"seed (\d+)", run(line).out)[1])

    seed = seed_of("shuffle a.mds -o mixed.mds")
    assert mds.open("mixed.mds") == speech().shuffle(seed)
    seed = seed_of(f"split a.mds --sizes .75,.25 -o x.{suffix} -o y.{suffix} --stratify speaker")
    parts = speech().split([0.75, 0.25], stratify="speaker", seed=seed)
    assert (mds.open(f"x.{suffix}"), mds.open(f"y.{suffix}")) == parts
    seed = seed_of("reshard a.mds -o shards --shards 3 --shuffle --memory 0.5GiB")
    assert mds.open("shards") == mds.reshard("a.mds", "again", shards=3, shuffle=True, seed=seed)
    assert run("info shards --json").json()["files"] == 3


def test_split_in_order_replaces_its_outputs(run, suffix):
    for first in (10, 3):
        run(f"split a.mds --sizes {first},{12 - first} --no-shuffle -o x.{suffix} -o y.mds -f")
        assert mds.open(f"x.{suffix}") == speech()[:first]
    assert sorted(os.listdir()) == ["a.mds", f"x.{suffix}", "y.mds"]


def test_split_writes_views_and_no_copy_is_named_as_one(run):
    run("split a.mds --sizes 4,8 --no-shuffle -o x.view -o y.mds")
    assert mds.open("x.view") == speech()[:4]
    assert speech().features["audio"][0].tobytes() not in Path("x.view").read_bytes()
    assert "is named as a view" in run("merge a.mds y.mds -o z.view", code=1).err


def test_split_of_overlapping_windows_names_flags_that_work(run):
    series = mds.MultiDataSet({"x": mds.Ragged(np.arange(20), [0, 10, 20]), "id": [0, 1]})
    series.windows("x", 4, stride=1).save("w.mds")
    line = "split w.mds --sizes 0.5,0.5 -o x.mds -o y.mds -f"
    assert re.search(r"with --group and .* --drop-attr mds\.windows", run(line, code=1).err)
    run(f"{line} --group id")
    run(f"{line} --drop-attr mds.windows")


def test_convert_there_and_back(run):
    run("convert a.mds -o a.zarr --compression zstd")
    run("convert a.zarr -o back.mds")
    assert Path("a.zarr/zarr.json").exists()
    assert Path("back.mds").read_bytes() == Path("a.mds").read_bytes()
    run("convert a.mds -o a.mds --compression lz4 --field id --force")
    assert mds.open("a.mds") == mds.open("back.mds", fields="id")


def test_nd4j_there_and_back(run):
    dataset = mds.MultiDataSet(np.arange(24.0).reshape(2, 3, 4), np.eye(2), time_axis=2)
    dataset.save("b.mds")
    run("convert b.mds -o b.bin --format nd4j")
    assert "`mds import nd4j`" in run("info b.bin", code=1).err
    run("import nd4j b.bin -o c.mds")
    assert mds.open("c.mds") == dataset
    run("import nd4j b.bin -o c.mds --only features_0 --time-axis 1 --force")
    assert [field.time_axis for field in mds.open("c.mds").schema.fields] == [1]


def test_recover_writes_the_rest_and_fails_if_rows_were_lost(run, tiny_blocks):
    assert run("recover a.mds -o whole.mds").out == "whole.mds: saved 12 examples, lost none\n"
    damaged()
    assert "lost 1 (row 5)" in run("recover bad.mds -o rest.mds", code=1).out
    assert mds.open("rest.mds") == speech()[np.arange(12) != 5]


@pytest.mark.parametrize(
    ("line", "read"),
    [
        ("mnist . --split test --normalize", lambda: mds.read_mnist(".", "test", normalize=True)),
        (
            "idx t10k-images-idx3-ubyte --labels t10k-labels-idx1-ubyte",
            lambda: mds.read_mnist(".", "test"),
        ),
        (
            "sequences lines --vocabulary words --nested --unknown b",
            lambda: mds.read_sequences("lines", "words", nested=True, unknown="b"),
        ),
        ("vectors v.txt --labels filename", lambda: mds.read_vectors("v.txt", labels="filename")),
        ("kaldi v.txt --labels utt2spk", lambda: mds.read_kaldi("v.txt", labels="utt2spk")),
        (
            "arrays a.npz --feature audio=x --label y --mask audio=m --time-axis 1",
            lambda: mds.read_arrays(
                "a.npz", features={"audio": "x"}, labels="y", masks={"audio": "m"}, time_axis=1
            ),
        ),
    ],
)
def test_import_gives_what_the_reader_gives(run, line, read):
    Path("t10k-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, 2, 1, 2) + b"abcd")
    Path("t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 2) + b"\1\2")
    Path("lines").write_text("1\ta b\n0\tc\n\n1\tb\n")
    Path("words").write_text("b\na\n")
    Path("v.txt").write_text("u1 [ 1.5 2 ]\nu2 [ 3.5 4 ]\n")
    Path("utt2spk").write_text("u1 ann\nu2 bo\n")
    np.savez("a.npz", x=np.ones((2, 3, 4)), y=[0, 1], m=np.tri(2, 3))
    assert run(f"import {line} -o out.mds").out == "wrote 2 examples to out.mds\n"
    assert mds.open("out.mds") == read()


def test_import_table_takes_the_escape_of_csv(run):
    Path("a.csv").write_text('id,words\n1,"say ~"hi~", twice"\n')
    run("import table a.csv --escape '~' -o out.mds")
    assert mds.load("out.mds").column("words").tolist() == ['say "hi", twice']


def test_urls_and_storage_options(run, monkeypatch, folder):
    url, seen, connect = f"memory://{folder.name}", [], fsspec.url_to_fs
    monkeypatch.setattr(
        "fsspec.url_to_fs", lambda name, **options: seen.append(options) or connect(name)
    )
    flags = """-S anon=true -S key=a=b -S 'client={"port": 9}'"""
    run(f"convert a.mds -o {url}/a.mds {flags}")
    run(f"convert a.mds -o {url}/a.mds {flags}", code=2)
    run(f"split {url}/a.mds --sizes 4,8 --no-shuffle -o {url}/p1.mds -o {url}/p2.zarr {flags}")
    run(f"diff a.mds {url}/p* {flags}")
    assert seen == [{"anon": True, "key": "a=b", "client": {"port": 9}}] * max(1, len(seen))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("info missing.mds", 1, "missing.mds: No such file"),
        ("info nothing*.mds", 1, "nothing matches"),
        ("head notes.txt", 1, "notes.txt"),
        ("head a.mds --field nope", 1, "no field 'nope'"),
        ("info a.mds --limit fields=1", 1, "--limit fields=N"),
        ("info nowhere://a.mds", 1, "nowhere://a.mds"),
        ("report bad.mds -o new.html", 1, "damage"),
        ("convert bad.mds -o new.zarr", 1, "damage"),
        ("convert a.mds -o notes.txt/a.mds", 1, "notes.txt"),
        ("split bad.mds --sizes 4,8 --no-shuffle -o new.zarr -o b.mds -f", 1, "damage"),
        ("split a.mds --sizes 4,8 -o b.mds -o theirs.zarr -f", 1, "not an mds store"),
        ("split a.mds --sizes 4,9 -o x.mds -o y.mds", 1, "add up to 13"),
        ("import kaldi notes.txt -o new.mds", 1, "notes.txt"),
        ("import mnist missing -o new.mds", 1, "missing"),
        ("merge a.mds -o new.csv", 1, "for other formats, see `mds convert`"),
        ("frobnicate", 2, "mds --help"),
        ("merge a.mds", 2, "--output"),
        ("merge a.mds -o b.mds", 2, "--force"),
        ("report a.mds -o notes.txt", 2, "--force"),
        ("reshard a.mds --shards 2 -o theirs.zarr", 2, "--force"),
        ("split a.mds --sizes 4,8 -o new.mds -o b.mds", 2, "--force"),
        ("merge a.mds b.mds -o b.mds -f", 2, "also an input"),
        ("shuffle [a-b].mds -o b.mds -f", 2, "also an input"),
        ("report a.mds -o ./a.mds -f", 2, "also an input"),
        ("recover bad.mds -o bad.mds -f", 2, "also an input"),
        ("import vectors notes.txt -o notes.txt -f", 2, "also an input"),
        ("import vectors . -o notes.txt -f", 2, "among the inputs"),
        ("import table *.txt -o notes.txt -f", 1, "one of the sources"),
        ("split a.mds --sizes 4,8 -o a.mds -o new.mds -f", 2, "also an input"),
        ("split a.mds --sizes 4,8 -o x.mds -o ./x.mds", 2, "different paths"),
        ("split a.mds --sizes .5,.6 -o x.mds -o y.mds", 2, "add up to 1"),
        ("split a.mds --sizes nan,half -o x.mds -o y.mds", 2, "add up to 1"),
        ("convert a.mds -o a.npz", 2, "--format"),
        ("convert a.mds -o a.nd4j --compression lz4", 2, "not compressed"),
        ("convert a.mds -o -", 2, "/dev/stdout"),
        ("shuffle a.mds -o new.mds --seed -1", 2, "--seed"),
        ("reshard a.mds -o new --shards 2 --seed 1", 2, "without shuffling"),
        ("reshard a.mds -o new --shards 2 --memory lots", 2, "500MB"),
        ("info a.mds --time-axis last --json", 2, "--time-axis"),
        ("verify a.mds --limit patience=3", 2, "block_bytes"),
        ("verify a.mds -S secret", 2, "--storage-option"),
    ],
)
def test_a_failure_is_one_line_and_changes_nothing(run, tiny_blocks, line, code, message):
    damaged()
    speech(3).save("b.mds", sync=False)
    Path("notes.txt").write_text("Not a set, though it is long enough to be one. " * 9)
    Path("theirs.zarr/thesis").mkdir(parents=True)
    before = contents()
    result = run(line, code=code)
    assert re.fullmatch(f"error: .*{re.escape(message)}.*\n", result.err)
    assert not result.out
    assert contents() == before


def test_a_missing_extra_says_how_to_install_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert 'pip install ".[s3]"' in run("info s3://bucket/a.mds", code=1).err


WRITERS = [
    "merge a.mds -o old.mds -f",
    "convert a.mds -o new.nd4j --field audio",
    "report a.mds -o new.html",
    "reshard a.mds -o new --shards 2",
    "split a.mds --sizes 4,8 --seed 0 -o old.mds -o new.mds -f",
    "split a.mds --sizes 2,2,8 --seed 0 -o new.zarr -o old.zarr -o old.mds -f",
]


@pytest.mark.parametrize("line", WRITERS)
@pytest.mark.parametrize("trouble", ["full disk", signal.SIGINT, signal.SIGTERM])
def test_trouble_at_the_last_write_leaves_nothing(run, monkeypatch, line, trouble):
    def attempt(writes_allowed, code):
        writes = []

        def write(*arguments):
            writes.append(arguments)
            if len(writes) == writes_allowed:
                if trouble == "full disk":
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                signal.raise_signal(trouble)
            write_at(*arguments)

        monkeypatch.setattr("mds.storage.io.syscalls.write_at", write)
        return run(line, code=code), len(writes)

    for name in ("old.mds", "old.zarr", "trial/old.mds", "trial/old.zarr"):
        speech(2).save(name, sync=False)
    speech().save("trial/a.mds", sync=False)
    write_at = mds.storage.io.syscalls.write_at
    with monkeypatch.context() as trial:
        trial.chdir("trial")
        _, needed = attempt(None, 0)
    before = contents()
    result, _ = attempt(needed, 1 if trouble == "full disk" else 128 + trouble)
    assert ("No space left" if trouble == "full disk" else "interrupted") in result.err
    assert contents() == before


def test_a_signal_while_split_publishes_lets_it_finish(run, monkeypatch):
    def rename(old, new):
        os.replace(old, new)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("mds.storage.io.syscalls.rename", rename)
    run("split a.mds --sizes 4,8 --no-shuffle -o x.mds -o y.mds")
    assert mds.open(["x.mds", "y.mds"]) == speech()


@pytest.mark.parametrize(
    ("line", "code"),
    [("info", 0), ("info --json", 0), ("head", 0), ("diff a.mds", 1), ("head --field nope", 1)],
)
def test_hostile_text_stays_text(run, line, code):
    hostile().save(FILE_NAME)
    result = run(line, FILE_NAME, code=code)
    assert MARKUP[2:] in result.out + result.err
    assert (result.out + result.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "code"), [("verify", 1), ("convert a.mds -o", 0), ("report a.mds -o", 0)]
)
def test_a_hostile_file_name_stays_text(run, line, code):
    result = run(line, f"\udcff{FILE_NAME}", code=code)
    assert r"\udcff\x1b[2J[red]<img" in result.out + result.err


def test_help_has_examples_that_parse_as_does_the_manual(run):
    known = dict(commands())
    assert set(known) == {
        *("info", "head", "verify", "diff", "merge", "split", "shuffle", "convert"),
        *("reshard", "recover", "report", "log", "append", "prune"),
        *(f"import {kind}" for kind in ("mnist", "idx", "sequences", "vectors", "kaldi")),
        *("import arrays", "import nd4j", "import table", "import tokens"),
        *("import folder", "import webdataset"),
    }
    manual = (ROOT / "docs/cli.md").read_text("utf-8")
    for name, command in known.items():
        for text in (run(f"{name} --help").out, manual):
            examples = re.findall(rf"^[ $]*mds {name} (.*)", text, re.MULTILINE)
            assert examples, name
            for example in examples:
                command.make_context(name, shlex.split(example, comments=True))
    assert "Commands:" in run("", code=2).out
    assert run("--version").out == f"mds {mds.__version__}\n"


def test_start_up_imports_nothing_heavy():
    loaded = run_python(
        "from mds.cli import main; main(['verify', 'a.mds']); print(*sys.modules)"
    ).split()
    assert "mds.cli.app" in loaded
    assert not {"zarr", "fsspec", "numcodecs", "mds.cli.report", "mds.importers"} & set(loaded)


def test_a_pipe_carries_only_the_data():
    command = [sys.executable, "-m", "mds", "convert", "a.mds", "-o", "/dev/stdout", "--format=mds"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout == Path("a.mds").read_bytes()
    assert done.stderr.startswith(b"wrote 12 examples")


@pytest.mark.parametrize("line", ["head a.mds", "info --help"])
def test_a_closed_pipe_ends_quietly(line):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = python_command(RUN_MAIN, *line.split())
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_closed_streams_do_not_stop_the_work(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["convert", "a.mds", "-o", "b.mds"]) == 0
    assert mds.open("b.mds") == speech()


def test_only_a_terminal_gets_a_progress_bar(run, monkeypatch):
    assert not run("convert a.mds -o b.mds").err
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    mds.cli.terminal._console.cache_clear()
    assert re.search("writing.*100%", run("convert a.mds -o c.mds").err)
    assert re.search("writing.*100%", run("convert a.mds --field audio -o d.nd4j").err)
    assert re.search("reading[^\n]*100%", run("import nd4j d.nd4j -o e.mds").err)


def test_import_nd4j_heeds_its_options(run):
    mds.write_nd4j(series := mds.MultiDataSet(np.ones((3, 2, 4)), time_axis=2), "a.bin")
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("a.bin")
    run("import nd4j zip://a.bin -S fo=all.zip -o b.mds")
    assert mds.load("b.mds") == series
    assert "time_axis=0" in run("import nd4j a.bin --time-axis 0 -o c.mds", code=1).err
