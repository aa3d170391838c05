"""What every reader promises of `out=`: the same set, in bounded memory, all or nothing."""

import gzip
import json
import os
import struct
from functools import partial
from pathlib import Path

import fsspec
import h5py
import numpy as np
import pytest
import zarr

import mds
from mds.base.threads import ordered_map
from mds.importers.pipeline import Import
from mds.storage.read.blocks import BlockReader
from tests.importers.helpers import idx_of, written
from tests.support import ROOT, peak_bytes, sampled, speech

CASES = {}
"""Each writes files of so many rows in the working folder, and returns the call that reads them."""


def case(make):
    CASES[make.__name__] = make
    return make


def values(rows, *shape):
    return np.random.default_rng(0).integers(1, 99, (rows, *(shape or (8, 32)))).astype("f4")


@case
def idx(rows):
    return partial(mds.read_idx, written("data", idx_of(values(rows))))


@case
def mnist(rows):
    written("train-images-idx3-ubyte.gz", gzip.compress(idx_of(values(rows).astype("u1")), 1))
    written("train-labels-idx1-ubyte", idx_of(np.arange(rows).astype("u1")))
    return partial(mds.read_mnist, ".", normalize=True)


def npz(rows, save, order="C"):
    x = np.asarray(values(rows), ">f4", order)
    save("data.npz", x=x, y=np.arange(rows), valid=x[:, :, 0] > 9)
    options = {"labels": "y", "masks": {"x": "valid"}, "time_axis": 1}
    return partial(mds.read_arrays, "data.npz", features="x", **options)


def hdf5(arrays, attributes=(), masks=None, **options):
    with h5py.File("data.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options).attrs.update(attributes)
    features = [name for name in arrays if name not in (masks or {}).values()]
    return partial(mds.read_arrays, "data.h5", features=features, masks=masks)


def with_one_gap(array):
    array[len(array) // 2].flat[0] = -1
    return array


def matlab(rows, turn):
    arrays = {"x": turn(values(rows)), "y": turn(values(rows, 1))}
    return hdf5(arrays, {"MATLAB_class": "single"}, chunks=True)


def hdf5_of_any_length(rows):
    ragged = np.array([np.arange(200 + row % 9) for row in range(rows)], object)
    texts = np.array(["é" * (300 + row % 9) for row in range(rows)], object)
    return hdf5({"x": ragged.astype(h5py.vlen_dtype(int)), "t": texts.astype(h5py.string_dtype())})


def plain_zarr(rows):
    group = zarr.open_group("data", mode="w")
    group.create_array("x", data=values(rows), chunks=(70, 3, 32))
    group.create_array("t", data=np.arange(rows).astype("T"), chunks=(150,))
    return partial(mds.read_arrays, "data", features=["x", "t"])


def nd4j(rows, is_fortran=False):
    mds.write_nd4j(mds.MultiDataSet(values(rows), np.arange(rows)), "data")
    if is_fortran:
        c, fortran = struct.pack(">3q", 256, 32, 1), struct.pack(">3q", 1, rows, 8 * rows)
        content = Path("data").read_bytes()
        assert c in content
        written("data", content.replace(c, fortran))
    return partial(mds.read_nd4j, "data")


def sequences(rows, label, **options):
    """New words and classes come until the end, and not in their sorted order."""
    lines = (
        f"{label(9 - 10 * row // rows)}\t{'a b ' * 120} w{20 * row // rows}\n" + "\n" * (row % 2)
        for row in range(rows)
    )
    return partial(mds.read_sequences, written("data", "".join(lines)), **options)


@case
def vectors(rows):
    lines = [f"k{row % 50}{f' {row}' * 200}\n" for row in range(rows)]
    paths = [written("a", "".join(lines[:9])), written("b", "".join(lines[9:]))]
    labels = written("labels", "".join(f"k{key} class{key % 12}\n" for key in range(50)))
    return partial(mds.read_vectors, paths, labels=labels)


@case
def kaldi(rows):
    """The rows are empty at first, then integers, then floats of either width."""
    kinds = [b"\n", b"7 " * 256 + b"\n", b"[ 0.5" + b" 1" * 255 + b" ]\n"]
    kinds.append(b"\0BDV \4" + struct.pack("<i", 128) + np.full(128, 0.1).tobytes())
    entries = (b"k%d " % row + kinds[4 * row // rows] for row in range(rows))
    return partial(mds.read_kaldi, written("data", b"".join(entries)), labels="filename")


def dicts(rows):
    return ({"t": "x" * 1000, "kind": f"c{9 - 10 * row // rows}"} for row in range(rows))


CASES |= {
    "npz": partial(npz, save=np.savez),
    "npz_deflated": partial(npz, save=np.savez_compressed),
    "npz_fortran": partial(npz, save=np.savez, order="F"),
    "hdf5": lambda rows: hdf5({"x": values(rows)}, chunks=(7, 3, 32), compression="gzip"),
    "hdf5_long_chunks": lambda rows: hdf5({"x": values(rows)}, chunks=(rows - 9, 1, 3)),
    "hdf5_gaps": lambda rows: hdf5({"x": with_one_gap(values(rows))}, {"_FillValue": -1}),
    "hdf5_gaps_and_a_mask": lambda rows: hdf5(
        {"x": with_one_gap(values(rows, 1)), "m": np.ones(rows), "wide": values(rows)},
        {"_FillValue": -1},
        masks={"x": "m"},
    ),
    "hdf5_of_any_length": hdf5_of_any_length,
    "matlab_rows": partial(matlab, turn=np.transpose),
    "matlab_columns": partial(matlab, turn=np.asarray),
    "zarr": plain_zarr,
    "nd4j": nd4j,
    "nd4j_fortran": partial(nd4j, is_fortran=True),
    "sequences": partial(sequences, label=int),
    "sequences_named": partial(sequences, label="c{}".format),
    "sequences_nested": partial(sequences, label="c{}".format, nested=True),
    "table": lambda rows: partial(
        mds.read_table, written("data", "\n".join(map(json.dumps, dicts(rows)))), classes="kind"
    ),
    "json_array": lambda rows: partial(mds.read_table, written("data", json.dumps([*dicts(rows)]))),
    "csv": lambda rows: partial(  # Its last cell changes a type.
        mds.read_table, written("data", "t,n\n" + f"{'x' * 1000},1\n" * rows + "x,0.5")
    ),
    "tokens": lambda rows: partial(
        mds.read_tokens, written("data", values(rows).astype("i4").tobytes()), dtype="i4", eos=7
    ),
    "dicts": lambda rows: lambda **more: mds.from_table(dicts(rows), classes="kind", **more),
}


@pytest.fixture(autouse=True)
def small_parts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def set_size(size):
        monkeypatch.setattr("mds.importers.pipeline.PART_BYTES", size)
        for module in ("api", "rows", "json_files", "csv.cells"):
            monkeypatch.setattr(f"mds.importers.tables.{module}.BATCH_BYTES", 4 * size)

    set_size(1000)
    return set_size


def assert_streams_alike(read, out="out.mds", **saving):
    whole, streamed = read(), read(out=out, sync=False, **saving)
    assert (type(whole), type(streamed)) == (mds.MultiDataSet, mds.LazyDataSet)
    assert mds.diff(streamed, whole) == []
    assert streamed.fingerprint() == whole.fingerprint()


@pytest.mark.parametrize("name", CASES)
def test_out_gives_the_same_set(name):
    assert_streams_alike(CASES[name](120))


@pytest.mark.parametrize("name", ["idx", "npz", "zarr", "sequences_nested", "vectors", "kaldi"])
def test_out_gives_the_same_set_of_no_rows(name):
    assert_streams_alike(CASES[name](0))


@pytest.mark.parametrize("name", ["hdf5_gaps", "sequences_named", "kaldi"])
def test_out_takes_the_options_of_save(name):
    assert_streams_alike(read := CASES[name](20), "out.zarr", compression="zstd")
    with pytest.raises(mds.SchemaError, match="pass out= too"):
        read(compression="zstd")


@pytest.mark.parametrize(
    "name", ["dataset-full", "multi-layouts", "multi-masks", "multi-empty-arrays", "metadata-jdk"]
)
def test_what_nd4j_wrote_streams_a_row_at_a_time(name, small_parts):
    small_parts(1)
    assert_streams_alike(partial(mds.read_nd4j, ROOT / f"fixtures/nd4j/{name}.bin"))


@pytest.mark.parametrize("name", sampled(CASES, every=6))
def test_memory_does_not_grow_with_the_file(name, small_parts, monkeypatch):
    small_parts(32 << 10)
    # The fixed buffers of reading, of writing and of the pass that sorts classes must be small too.
    monkeypatch.setattr("mds.importers.streams._FILE_BUFFER_BYTES", 8 << 10)
    monkeypatch.setattr("mds.importers.tables.json_files._READ_CHARACTERS", 8 << 10)
    monkeypatch.setattr("mds.storage.io.sinks.HUGE_PAGE_BYTES", 8 << 10)
    monkeypatch.setattr(BlockReader.split_into_tasks, "__defaults__", (32 << 10,))
    # How many blocks the threads hold at the peak is a matter of chance.
    monkeypatch.setattr(
        "mds.importers.tables.csv.cells.ordered_map", partial(ordered_map, threads=0)
    )
    peaks, sizes = [], []
    for rows in (300, 300, 1500):  # The first run imports modules.
        read = CASES[name](rows)
        with peak_bytes() as peak:
            data = read(out="out.mds", sync=False)
        peaks.append(peak())
        sizes.append(data.nbytes)
    assert peaks[2] - peaks[1] < (sizes[2] - sizes[1]) / 4


@pytest.mark.parametrize("name", ["idx", "nd4j", "kaldi", "sequences", "sequences_named", "table"])
def test_an_error_at_the_end_leaves_the_old_set(name):
    read = CASES[name](40)
    speech().save("out.mds")
    with open("data", "ab") as file:
        file.write(b"\n\0")
    with pytest.raises(mds.MdsError, match="data: "):
        read(out="out.mds")
    assert mds.load("out.mds") == speech()
    assert sorted(os.listdir()) == ["data", "out.mds"]


def test_files_of_unequal_length_are_counted_to_their_ends():
    images = written("images", idx_of(values(30).astype("u1")))
    with pytest.raises(mds.SchemaError, match=r"30 images, but .*labels has 9 labels"):
        mds.read_idx(images, written("labels", idx_of(np.ones(9, "u1"))), out="out.mds")
    assert not os.path.exists("out.mds")


@pytest.mark.parametrize("read", [mds.read_vectors, mds.read_kaldi])
def test_an_out_that_the_inputs_would_match_is_refused(read):
    expected = read(written("a.ark", "key [ 1.5 ]\n"))
    for paths, out in [("*", "new.mds"), (".", "new.ark"), ("a.*", "a.ark")]:
        with pytest.raises(mds.SchemaError, match="one of the sources"):
            read(paths, out=out, format="mds")
    assert os.listdir() == ["a.ark"]
    assert read("*.ark", out="new.mds") == expected


@pytest.mark.parametrize(
    ("name", "paths"),
    [("idx", "data"), ("mnist", ""), ("sequences", "data"), ("vectors", "[a-b]"), ("kaldi", "d*")],
)
def test_urls(name, paths, tmp_path):
    read, url = CASES[name](12), f"memory://{tmp_path.name}"
    for file in os.listdir():
        fsspec.filesystem("memory").pipe(f"{url}/{file}", Path(file).read_bytes())
    assert read.func(f"{url}/{paths}", out=f"{url}/out/a.mds", **read.keywords) == read()


READERS = {
    "open": mds.open,
    "read_arrays": partial(mds.read_arrays, features="x"),
    **{
        f"read_{kind}": getattr(mds, f"read_{kind}")
        for kind in ("idx", "kaldi", "nd4j", "sequences", "table", "vectors")
    },
}


@pytest.mark.parametrize(
    ("own", "write"),
    [
        ("open", lambda: speech().save("file")),
        ("read_table", lambda: mds.write_parquet(speech(), "file")),
        ("read_arrays", lambda: h5py.File("file", "w").close()),
        ("read_idx", lambda: written("file", idx_of(np.ones(9, "u1")))),
        ("read_nd4j", lambda: mds.write_nd4j(mds.MultiDataSet([1]), "file")),
    ],
)
def test_every_other_reader_names_the_right_one(own, write):
    write()
    for name in READERS.keys() - {own}:
        with pytest.raises(mds.FormatError, match=rf"file.*; read it with .*mds\.{own}$"):
            READERS[name]("file")


@pytest.mark.parametrize("name", CASES)
def test_no_input_is_overwritten(name):
    read = CASES[name](12)
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for path in before:
        with pytest.raises(mds.SchemaError, match=r"would overwrite the input|one of the sources"):
            read(out=path, format="mds")
    assert {path: path.read_bytes() for path in before} == before


def test_a_matched_folder_is_not_left_out():
    os.mkdir("jan.ark")
    written("feb.ark", "key [ 1.5 ]\n")
    with pytest.raises(mds.SchemaError, match=r"jan\.ark matches, but is a folder; list it"):
        mds.read_kaldi("*.ark")


def test_text_that_starts_like_another_kind_keeps_its_own_remedy():
    Path("vectors").write_text("<head> 1 2\nb 1,5 2\n")
    with pytest.raises(mds.FormatError, match=r"line 2.*if not, .*decimals with a point"):
        mds.read_vectors("vectors")


def test_files_of_unlike_shapes_are_told_to_be_ragged():
    for width in (2, 3):
        mds.write_parquet(mds.MultiDataSet({"x": np.ones((1, width))}), f"{width}.parquet")
    with pytest.raises(mds.SchemaError, match=r"2\.parquet, .*3\.parquet.*name it in ragged="):
        mds.read_table(["2.parquet", "3.parquet"])
    assert mds.read_table("*.parquet", ragged="x").features["x"].lengths.tolist() == [2, 3]


def test_an_out_that_the_limits_do_not_open_is_said_to_be_written():
    with pytest.raises(mds.LimitError, match=r"out\.mds is written, but does not open"):
        mds.from_table({"a": [1], "b": [2]}, out="out.mds", limits=mds.Limits(fields=1))
    assert list(mds.open("out.mds").fields) == ["a", "b"]


@pytest.mark.parametrize("out", [None, "out.mds"])
def test_an_importer_may_give_no_part_or_parts_with_attrs(out):
    def run(*parts):
        job = Import(out, {}, None)
        job.attrs["own"] = 1
        return job.run(part for part in parts)

    assert (len(empty := run()), empty.attrs) == (0, {"own": 1})
    part = mds.MultiDataSet([1], attrs={"rate": 8000})
    assert run(part, part).attrs == {"rate": 8000, "own": 1}
