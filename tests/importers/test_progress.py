"""The `progress` of every call that reads or writes another format, or reads a whole set."""

import gzip
import json
import lzma
import os
import struct
import threading
from functools import partial
from itertools import pairwise

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import mds
from tests.importers.helpers import idx_of, written
from tests.support import posix_only, sampled

ROWS = 4000
VALUES = np.random.default_rng(0).random((ROWS, 16), np.float32)
KEYS = [f"k{row}" for row in range(ROWS)]
TEXTS = [" ".join(map(str, row)) for row in VALUES]
ARK_HEADER = b"\0BFV \4" + struct.pack("<i", 16)
CONTENTS = {
    "idx": idx_of(VALUES),
    "sequences": "".join(f"1\t{text}\n" for text in TEXTS).encode(),
    "vectors": "".join(map("{} {}\n".format, KEYS, TEXTS)).encode(),
    "kaldi": b"".join(f"k{n} ".encode() + ARK_HEADER + v.tobytes() for n, v in enumerate(VALUES)),
    "table": "".join(json.dumps({"x": text}) + "\n" for text in TEXTS).encode(),
}
PACKERS = {"plain": bytes, "gzip": gzip.compress, "xz": partial(lzma.compress, preset=0)}
CASES = {}
"""Each makes its files in the working folder, and returns a call that lacks only `progress`."""


def case(make):
    CASES[make.__name__] = make
    return make


def one_file(kind, pack):
    return partial(getattr(mds, f"read_{kind}"), written("data", pack(CONTENTS[kind])))


for kind in CONTENTS:
    CASES |= {f"{kind}_{name}": partial(one_file, kind, pack) for name, pack in PACKERS.items()}


@case
def mnist():
    written("train-images-idx3-ubyte.gz", gzip.compress(CONTENTS["idx"]))
    written("train-labels-idx1-ubyte", idx_of(np.zeros(ROWS, "u1")))
    return partial(mds.read_mnist, ".")


@case
def vocabulary():
    words = written("words", "\n".join(KEYS + TEXTS[0].split()).encode())
    return partial(mds.read_sequences, written("data", CONTENTS["sequences"]), words, unknown="k0")


@case
def several_files_and_labels():
    lines = CONTENTS["vectors"].splitlines(keepends=True)
    paths = [written("a", b"".join(lines[:99])), written("b", gzip.compress(b"".join(lines[99:])))]
    labels = written("labels", "".join(f"{key} a\n" for key in KEYS).encode())
    return partial(mds.read_vectors, paths, labels=labels)


@case
def short_scp():
    written("value", ARK_HEADER + VALUES[0].tobytes())
    lines = "".join(f"{key} value:0\n" for key in KEYS[:300])
    return partial(mds.read_kaldi, written("feats.scp", lines.encode()))


@case
def npz():
    np.savez_compressed("data.npz", x=np.asfortranarray(VALUES), y=np.arange(ROWS))
    return partial(mds.read_arrays, "data.npz", features="x", labels={"y": "y", "again": "y"})


def hdf5(values, **options):
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("x", len(values) if "dtype" in options else values.shape, **options)
        file["x"][...] = values
    return partial(mds.read_arrays, "data.h5", features="x")


def plain_zarr(values, **options):
    zarr.open_group("data").create_array("x", data=values, **options)
    return partial(mds.read_arrays, "data", features="x")


WORDS = np.array(KEYS * 10, object)
CASES |= {
    "hdf5": partial(hdf5, VALUES, data=VALUES.astype(">f4")),
    "hdf5_one_row": partial(hdf5, VALUES.reshape(1, -1), data=VALUES.reshape(1, -1)),
    "hdf5_chunks": partial(hdf5, VALUES, data=VALUES, chunks=(ROWS, 3), compression="gzip"),
    "hdf5_array_dtype": partial(hdf5, VALUES, dtype=np.dtype(("f4", (16,)))),
    "hdf5_text": partial(hdf5, WORDS, dtype=h5py.string_dtype()),
    "hdf5_ragged": partial(
        hdf5,
        np.array([np.arange(n % 3) for n in range(30_000)], object),
        dtype=h5py.vlen_dtype(int),
    ),
    "zarr": partial(plain_zarr, VALUES, chunks=(300, 7)),
    "zarr_one_shard": partial(plain_zarr, VALUES, chunks=(500, 16), shards=VALUES.shape),
    "zarr_text": partial(plain_zarr, WORDS.astype("T"), chunks=(3000,)),
}


def read_nd4j(data, **options):
    mds.write_nd4j(data, "data.bin")
    return partial(mds.read_nd4j, "data.bin", **options)


def writing(write, data):
    def call(**options):
        write(data, "out", **options)
        with open("out", "rb") as file:
            return file.read()

    return call


def large():
    return np.zeros((ROWS, 4096), np.uint8)


def with_metadata():
    return mds.MultiDataSet(np.zeros(ROWS, bool), metadata=TEXTS)


def arrow_file(open_writer):
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(large().ravel(), 4096)})
    with open_writer("data", table.schema) as writer:
        writer.write_table(table)
    return partial(mds.read_table, "data", out="out")


CASES |= {
    "nd4j": lambda: read_nd4j(mds.MultiDataSet(VALUES)),
    "nd4j_part": lambda: read_nd4j(mds.MultiDataSet(VALUES, large()), only="features_0"),
    "nd4j_metadata": lambda: read_nd4j(with_metadata()),
    "write_nd4j": lambda: writing(mds.write_nd4j, mds.MultiDataSet(large())),
    "write_nd4j_metadata": lambda: writing(mds.write_nd4j, with_metadata()),
    "write_parquet": lambda: writing(mds.write_parquet, mds.MultiDataSet(large())),
    "parquet_one_row_group": partial(arrow_file, pq.ParquetWriter),
    "arrow_one_batch": partial(arrow_file, pa.ipc.new_file),
    "arrow_stream": partial(arrow_file, pa.ipc.new_stream),
    "columns": lambda: partial(mds.from_table, {"x": large()}, out="out"),
    "dicts": lambda: partial(mds.from_table, [{"x": row} for row in large()], out="out"),
    "generator": lambda: lambda **more: mds.from_table(({"x": row} for row in large()), **more),
}


# With `out`, the same files are read in many parts.
for name in (
    *("idx_gzip", "mnist", "vocabulary", "several_files_and_labels", "kaldi_plain", "npz"),
    *("hdf5", "hdf5_chunks", "hdf5_text", "zarr", "nd4j", "nd4j_metadata"),
):
    CASES[f"{name}_out"] = lambda make=CASES[name]: partial(make(), out="out", sync=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mds.importers.pipeline.PART_BYTES", 100_000)
    monkeypatch.setattr("mds.arrow.export._BATCH_BYTES", 4 << 20)


def recorded(call):
    """The result, and the arguments of each call of `progress`."""
    calls, caller = [], threading.current_thread()

    def progress(done, total):
        assert threading.current_thread() is caller
        assert type(done) is type(total) is int
        calls.append((done, total))

    return call(progress=progress), calls


def open_files(folder):
    """Those in the folder, with or without a name. Only Linux tells."""
    listing = "/proc/self/fd"
    numbers = os.listdir(listing) if os.path.isdir(listing) else []
    paths = (os.path.realpath(f"{listing}/{number}") for number in numbers)
    return [path for path in paths if path.startswith(str(folder))]


@pytest.mark.parametrize("name", sampled(CASES, every=4))
def test_progress_rises_in_steps_to_one_total(name):
    call = CASES[name]()
    result, calls = recorded(call)
    assert result == call()
    (total,), counts = {total for _, total in calls}, [done for done, _ in calls]
    assert counts == sorted(set(counts))
    assert counts[-1] == total
    assert max(after - before for before, after in pairwise([0, *counts])) <= 0.6 * total
    assert len(calls) <= 101


@pytest.mark.parametrize("name", sampled(CASES, every=4))
def test_what_progress_raises_passes_through_and_leaves_nothing(name, tmp_path):
    call, inputs = CASES[name](), os.listdir()
    # Each is of a type that some reader takes for a sign of damage, or rewords.
    kinds = EOFError, ValueError, OSError, mds.FormatError, StopIteration, KeyboardInterrupt
    for number, kind in enumerate(kinds):
        error, left = kind("stop"), [number % 2]

        def cancel(done, total, error=error, left=left, at_end=kind is KeyboardInterrupt):
            left[0] -= 1
            if done == total if at_end else left[0] < 0:
                raise error

        with pytest.raises(kind) as raised:
            call(progress=cancel)
        assert raised.value is error
        assert (error.args, error.__context__) == (("stop",), None)
        assert not open_files(tmp_path)
        assert os.listdir() == inputs


@posix_only("named pipes")
@pytest.mark.parametrize("pack", ["plain", "gzip"])
@pytest.mark.parametrize("kind", CONTENTS)
def test_a_pipe_is_read(kind, pack):
    expected = one_file(kind, PACKERS[pack])()
    os.mkfifo("pipe")
    content = PACKERS[pack](CONTENTS[kind])
    (writer := threading.Thread(target=written, args=("pipe", content), daemon=True)).start()
    result, calls = recorded(partial(getattr(mds, f"read_{kind}"), "pipe"))
    writer.join()
    assert result == expected
    assert {total for _, total in calls} == {calls[-1][0]}


@posix_only("named pipes")
def test_a_long_pipe_gives_chances_to_cancel():
    os.mkfifo("pipe")
    content = idx_of(np.zeros(3 << 20, "u1"))
    threading.Thread(target=written, args=("pipe", content), daemon=True).start()
    _, calls = recorded(partial(mds.read_idx, "pipe"))
    assert calls[:2] == [(0, 1), (0, 1)]
    assert calls[-1] == (1, 1)


@pytest.mark.parametrize("pack", PACKERS)
@pytest.mark.parametrize("kind", ["idx", "kaldi"])
def test_damage_is_described_as_without_progress(kind, pack):
    call = one_file(kind, lambda content: PACKERS[pack](content)[:-9])
    with pytest.raises(mds.CorruptFileError) as plain:
        call()
    with pytest.raises(mds.CorruptFileError) as metered:
        recorded(call)
    assert str(metered.value) == str(plain.value)


class Query:
    """As DuckDB's, which cannot be counted while it is being read."""

    fetchall = None

    def __len__(self):
        raise RuntimeError("the connection is in use")

    def __arrow_c_stream__(self, requested_schema=None):
        return pa.table({"x": [1, 2]}).__arrow_c_stream__(requested_schema)


class Wrapper(list):
    """As tqdm around a generator."""

    def __len__(self):
        return None


@pytest.mark.parametrize("table", [Query(), Wrapper([{"x": 1}, {"x": 2}])], ids=["query", "tqdm"])
def test_a_table_need_not_tell_its_length(table):
    assert recorded(partial(mds.from_table, table)) == (mds.MultiDataSet({"x": [1, 2]}), [(2, 2)])


# Calls that read a whole set

SET_ROWS = 3000


@pytest.fixture(scope="module", params=["memory", "file"])
def data(request, tmp_path_factory):
    """Each of its large columns is several portions."""
    random = np.random.default_rng(0)
    data = mds.MultiDataSet(
        {
            "vector": random.random((SET_ROWS, 500)),
            "text": np.array([f"{row % 2000:4000}" for row in range(SET_ROWS)], object),
            "tokens": mds.Ragged.from_rows(np.arange(row % 9) for row in range(SET_ROWS)),
            "series": mds.Field(
                np.ones((SET_ROWS, 1500), bool), mask=np.ones((SET_ROWS, 1500), bool), time_axis=1
            ),
            "code": mds.Field(np.arange(SET_ROWS) % 2, classes=["a", "b"]),
        },
        metadata=[{"id": row, "note": "x" * 300} for row in range(SET_ROWS)],
    )
    if request.param == "memory":
        return data
    return mds.merge(data, out=tmp_path_factory.mktemp("progress") / "set.mds", sync=False)


def narrow(data):
    return data[:1].replace(features={"vector": np.zeros((1, 500), np.float32)})


CALLS = {
    "column": lambda data, **more: data.column("vector", **more).tolist(),
    "column of a key": lambda data, **more: data.column("id", **more).tolist(),
    "copy": lambda data, **more: data.copy(**more),
    "find": lambda data, **more: data.find("id", [7, 5], **more).tolist(),
    "folds": lambda data, **more: data.folds(2, seed=0, stratify="code", group="id", **more),
    "packed": lambda data, **more: data.packed("tokens", 8, **more),
    "padded": lambda data, **more: mds.open(data).padded(**more),
    "sort by length": lambda data, **more: data.sort("tokens", **more),
    "split": lambda data, **more: data.split(
        [0.5, 0.5], seed=0, stratify="code", group="id", **more
    ),
    "series": lambda data, **more: mds.open(data, fields=["code", "vector"]).series(
        "code", time="id", **more
    ),
    "split_steps": lambda data, **more: mds.open(data, fields="tokens").split_steps(
        [0.5, 0.5], **more
    ),
    "stable split": lambda data, **more: data.split([0.5, 0.5], stable_by="id", **more),
    "windows": lambda data, **more: data.windows("tokens", 8, **more),
    "windows of a padded field": lambda data, **more: data.windows("series", 1500, **more),
    "conform": lambda data, **more: data.conform(narrow(data), **more),
    "diff": lambda data, **more: mds.diff(data, data.shuffle(seed=0), **more),
    "equals": lambda data, **more: data.equals(data, **more),
    "equals, with an early answer": lambda data, **more: data.equals(data.shuffle(seed=0), **more),
    "filter": lambda data, **more: data.filter(lambda batch: batch.column("id") > 5, **more),
    "fingerprint": lambda data, **more: data.fingerprint(**more),
    "fit": lambda data, **more: mds.Normalizer.fit(data, "vector", **more).state_dict(),
    "join": lambda data, **more: data.join(
        mds.from_table({"id": np.arange(SET_ROWS), "n": np.arange(SET_ROWS)}), on="id", **more
    ),
    "sort by a key": lambda data, **more: data.sort("id", descending=True, **more),
    "stats": lambda data, **more: data.stats("vector", **more).mean.tolist(),
    "to_arrow": lambda data, **more: data.to_arrow(**more),
    "to_pandas": lambda data, **more: data.to_pandas(**more)["text"].tolist(),
    "trim_classes": lambda data, **more: data.replace(
        features={"code": mds.Field(np.zeros((SET_ROWS, 500), int), classes=["a", "b"])}
    ).trim_classes(**more),
    "update": lambda data, **more: data.update(
        mds.from_table({"id": [7, 5], "code": ["a", "c"]}), on="id", **more
    ),
    "unique": lambda data, **more: data.unique(**more),
    "unique by text": lambda data, **more: data.unique("text", **more),
}


def check_reports(call, data):
    result, calls = recorded(partial(call, data))
    done, totals = zip(*calls, strict=True)
    assert 0 < done[0] < done[-1]
    assert list(done) == sorted(set(done))
    assert set(totals) == {done[-1]}
    return result


@pytest.mark.parametrize("name", sampled(CALLS, every=4))
def test_progress_rises_to_its_total(data, name, monkeypatch):
    monkeypatch.setattr("mds.ops.row_lengths.ROWS_AT_ONCE", 1000)
    assert check_reports(CALLS[name], data) == CALLS[name](data)


def test_sorting_a_file_by_text_reports_as_it_reads(data, tmp_path):
    lazy = mds.merge(data, out=tmp_path / "set.mds", sync=False)
    assert check_reports(lambda ds, **more: ds.sort("text", **more), lazy) == data.sort("text")


@pytest.mark.parametrize("name", CALLS)
def test_an_error_from_progress_ends_the_call(data, name):
    with pytest.raises(ZeroDivisionError):
        CALLS[name](data, progress=lambda done, total: done / 0)


@pytest.mark.parametrize("name", ["diff", "fingerprint", "sort by a key", "to_arrow", "unique"])
def test_no_work_gives_no_report(data, name):
    assert recorded(partial(CALLS[name], data[:0]))[1] == []
