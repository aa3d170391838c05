"""Megatron's `.bin` and `.idx`, and bare files of token ids."""

import gzip
import struct
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds.cli import main

DOCUMENTS = [[[5, 6], [7]], [], [[0x8B1F]]]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mds.importers.pipeline.PART_BYTES", 4)
    monkeypatch.setattr("mds.importers.tokens._DOCUMENTS_AT_ONCE", 2)


def megatron(documents, prefix="a.text", dtype="<u2"):
    """Each document is a list of sequences, as under `--split-sentences`."""
    sequences, size = list(chain(*documents)), np.dtype(dtype).itemsize
    lengths, edges = list(map(len, sequences)), list(accumulate(map(len, documents), initial=0))
    starts = [size * each for each in accumulate(lengths, initial=0)][:-1]
    code = {"<u2": 8, "<i4": 4}[dtype]
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(edges))
    arrays = np.array(lengths, "<i4"), np.array(starts, "<i8"), np.array(edges, "<i8")
    Path(f"{prefix}.idx").write_bytes(head + b"".join(each.tobytes() for each in arrays))
    np.array(list(chain(*sequences)), dtype).tofile(f"{prefix}.bin")


def read(path, **options):
    whole = mds.read_tokens(path, **options)
    with mds.read_tokens(path, out="out.mds", sync=False, **options) as streamed:
        assert streamed == whole
    return [row.tolist() for row in whole.features["input_ids"]]


@given(st.lists(st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=2), max_size=6))
def test_an_example_is_a_document(documents):
    megatron(documents, dtype="<i4")
    assert read("a.text") == [list(chain(*each)) for each in documents]


@pytest.mark.parametrize("name", ["a.text", "a.text.bin", "a.text.idx"])
def test_any_name_of_the_pair(name):
    megatron(DOCUMENTS[::-1])
    assert read(name, dtype="uint16") == [[0x8B1F], [], [5, 6, 7]]
    assert mds.read_tokens(name).schema["input_ids"].dtype == np.uint16


def test_every_cut_and_a_longer_file_are_refused():
    megatron(DOCUMENTS)
    for path in map(Path, ("a.text.idx", "a.text.bin")):
        whole = path.read_bytes()
        contents = [whole[:end] for end in range(len(whole))]
        if path.suffix == ".bin":
            contents.append(whole * 2)
        for content in contents:
            path.write_bytes(content)
            with pytest.raises((mds.CorruptFileError, mds.FormatError), match=path.name):
                mds.read_tokens("a.text")
        path.write_bytes(whole)


@pytest.mark.parametrize("offset", [37, 46, 54, 85], ids=["length", "start", "start 2", "edge"])
def test_an_index_that_contradicts_itself_is_refused(offset):
    megatron(DOCUMENTS)
    content = bytearray(Path("a.text.idx").read_bytes())
    content[offset] ^= 0x80
    Path("a.text.idx").write_bytes(content)
    with pytest.raises(mds.CorruptFileError, match=r"a\.text\.idx: its "):
        mds.read_tokens("a.text")


@pytest.mark.parametrize(
    ("ids", "eos", "expected"),
    [
        ([1, 2, 3, 4, 5, 0, 0, 6], 0, [[1, 2, 3, 4, 5, 0], [0], [6]]),
        ([0x8B1F, 9], 9, [[0x8B1F, 9]]),
        ([1, 2, 3], None, [[1, 2, 3]]),
        ([], 0, []),
    ],
)
def test_a_bare_file_is_cut_after_each_eos(ids, eos, expected):
    np.uint16(ids).tofile("train.bin")
    assert (
        read("train.bin", dtype=np.uint16, eos=eos)
        == read("train", dtype="u2", eos=eos)
        == expected
    )


def test_the_header_of_llm_c_is_no_tokens():
    Path("a.bin").write_bytes(np.int32([20240520, 1, 2, *[0] * 253]).tobytes() + b"\1\0\2\0")
    assert read("a.bin") == [[1, 2]]
    whole = Path("a.bin").read_bytes()
    for content in (whole[:8], whole[:1000], whole[:-4], whole[:-2], whole[:-1], whole * 2):
        Path("a.bin").write_bytes(content)
        with pytest.raises(mds.CorruptFileError, match=r"a\.bin: it"):
            mds.read_tokens("a.bin")


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("train.bin", {}, "no .idx beside it.*pass dtype="),
        ("train.bin", {"dtype": "int32"}, "no multiple"),
        ("train.bin", {"dtype": "uint16", "eos": 7}, "eos=7 is not among its ids"),
        ("train.bin", {"dtype": "uint16", "eos": 100257}, "uint16 cannot hold eos=100257"),
        ("train.bin", {"dtype": float}, "dtype must be an integer type"),
        ("train.gz", {"dtype": "uint8"}, "compressed; unpack it"),
        ("train.npy", {"dtype": "uint8"}, r"np\.load"),
        ("a.text", {"eos": 0}, "leave out eos="),
        ("a.text", {"dtype": "int32"}, "ids are uint16; leave out dtype="),
    ],
)
def test_what_cannot_be_right_is_refused(name, options, words):
    megatron(DOCUMENTS)
    np.uint16([1, 2, 3]).tofile("train.bin")
    np.save("train.npy", [1])
    Path("train.gz").write_bytes(gzip.compress(b"ab"))
    with pytest.raises(mds.MdsError, match=words):
        mds.read_tokens(name, **options)


@pytest.mark.parametrize("name", ["a.text.bin", "a.text.idx"])
@pytest.mark.parametrize(
    "wrong",
    [mds.open, mds.read_table, mds.read_idx, lambda path: mds.read_arrays(path, features="x")],
)
def test_another_reader_names_this_one(name, wrong):
    megatron(DOCUMENTS)
    with pytest.raises(mds.FormatError, match=r"mds\.read_tokens$"):
        wrong(name)


def test_the_command():
    np.uint16([1, 0, 2]).tofile("train.bin")
    assert not main(
        ["import", "tokens", "train.bin", "--dtype", "uint16", "--eos", "0", "-o", "train.mds"]
    )
    assert mds.load("train.mds") == mds.read_tokens("train.bin", dtype="uint16", eos=0)
