import gzip
import struct

import numpy as np
import pytest

import mds
from tests.support import importing, peak_bytes
from tests.support.importing import SAVED_AS, expected_of

write = importing.write

MATRIX = np.arange(12, dtype=np.float32).reshape(4, 3) / 2
MATRIX_TEXT = "a  [\n  0 0.5 1 \n  1.5 2 2.5 ]\nb  [ ]\nc  [\n  3 3.5 4 ]\n"


def integers(*values):
    return b"".join(struct.pack("<bi", 4, value) for value in values)


def binary(array):
    if array.dtype == np.int32:
        return b"\0B" + integers(len(array), *array)
    token = ("F" if array.dtype == np.float32 else "D") + "VM"[array.ndim - 1]
    return f"\0B{token} ".encode() + integers(*array.shape) + array.tobytes()


def ark(**arrays):
    return b"".join(f"{key} ".encode() + binary(array) for key, array in arrays.items())


def set_of(dtype=None, **rows):
    feats = mds.Ragged.from_rows(rows.values(), dtype)
    return mds.MultiDataSet({"feats": feats}, metadata=[{"key": key} for key in rows])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "array",
    [MATRIX, MATRIX.astype("f8"), MATRIX[0], MATRIX[0].astype("f8"), np.int32([4, -10, 2**31 - 1])],
)
def test_binary(write, array, pack):
    rows = {"a": array[:0], "b": array, "ü": array[:1]}
    assert mds.read_kaldi(write(pack(ark(**rows)))) == set_of(**rows)


def test_an_empty_matrix_has_no_say_in_the_shape(write):
    path = write(ark(a=np.empty((0, 0), "f4"), b=MATRIX))
    assert mds.read_kaldi(path) == set_of(a=MATRIX[:0], b=MATRIX)


@pytest.mark.parametrize(
    ("token", "payload", "expected"),
    [
        (b"CM2", np.array([0, 13107, 65535, 0], "<u2").tobytes(), [[-1, 1], [9, -1]]),
        (b"CM3", bytes([0, 51, 255, 0]), [[-1, 1], [9, -1]]),
        (
            b"CM",  # Two columns, each with the percentiles -1, 1, 3 and 9.
            np.array([0, 13107, 26214, 65535] * 2, "<u2").tobytes()
            + bytes([0, 32, 64, 128, 192, 213, 255, 96]),
            [[-1, 3], [0, 5], [1, 9], [2, 1.5]],
        ),
    ],
)
def test_compressed(write, token, payload, expected):
    entry = b"a \0B" + token + b" " + struct.pack("<ffii", -1, 10, len(expected), 2) + payload
    feats = mds.read_kaldi(write(entry * 2)).features["feats"]
    assert feats.dtype == np.float32
    np.testing.assert_allclose(feats.values, expected * 2, atol=1e-6)


@pytest.mark.parametrize("saved", [str, *SAVED_AS.values()], ids=["clean", *SAVED_AS])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (MATRIX_TEXT, set_of(a=MATRIX[:2], b=MATRIX[:0], c=MATRIX[2:3])),
        ("a [ 1 2 ]\nb [3]\n", set_of("f4", a=[1, 2], b=[3])),
        ("a 1 -2 \nb \nc\t3\n", set_of("i4", a=[1, -2], b=[], c=[3])),
        ("a 0 0.5\n", set_of("f4", a=[0, 0.5])),
        ("a 0 1\nb 0 0.5\nc 2\n", set_of("f4", a=[0, 1], b=[0, 0.5], c=[2])),
    ],
)
def test_text_however_it_was_saved(write, saved, text, expected):
    assert mds.read_kaldi(write(saved(text))) == expected


def test_an_empty_file_has_no_examples(write):
    assert len(mds.read_kaldi(write(""))) == 0


def test_text_and_both_precisions_in_one_file(write):
    path = write(b"a [ 0.5 ]\n" + ark(b=np.array([0.1]), c=np.float32([2])))
    assert mds.read_kaldi(path) == set_of("f8", a=[0.5], b=[0.1], c=[2])


def test_a_folder_of_arks_with_speakers(write, tmp_path):
    write(ark(b=MATRIX), "feats.10.ark")
    write(ark(a=MATRIX[:1]), "feats.2.ark")
    data = mds.read_kaldi(tmp_path, labels=write("a zoe\nb max\n", "utt2spk"))
    label = mds.Field(np.array([1, 0], np.int64), classes=["max", "zoe"])
    assert data == set_of(a=MATRIX[:1], b=MATRIX).replace(labels={"label": label})


@pytest.mark.parametrize("saved", [str, *SAVED_AS.values()], ids=["clean", *SAVED_AS])
@pytest.mark.parametrize("name", ["feats.scp", "list"])
def test_scp(write, saved, name):
    first = ark(a=MATRIX[:1])
    whole = write(first + ark(b=MATRIX), "my data/feats.ark")
    write(MATRIX_TEXT, "text.ark")
    write(binary(MATRIX), "one.mat")
    b = f"my data/feats.ark:{len(first) + 2}"
    text = f"b {b}\na {whole}:2\nc text.ark:2\nd one.mat\ne {b}[1:2]\nf {b}[2:5,:]\n"
    assert mds.read_kaldi(write(saved(text), name)) == set_of(
        b=MATRIX, a=MATRIX[:1], c=MATRIX[:2], d=MATRIX, e=MATRIX[1:3], f=MATRIX[2:]
    )


def test_scp_paths_from_the_working_folder(write, tmp_path, monkeypatch):
    write(ark(a=MATRIX), "feats.ark")
    scp = write("a feats.ark:2[:,1:2]\n", "data/feats.scp")
    with pytest.raises(FileNotFoundError, match=r"feats\.scp: key 'a' at line 1: .*feats\.ark"):
        mds.read_kaldi(scp)
    monkeypatch.chdir(tmp_path)
    assert mds.read_kaldi(scp) == set_of(a=MATRIX[:, 1:])
    write(ark(a=MATRIX + 1), "data/feats.ark")
    with pytest.raises(mds.SchemaError, match="as two files"):
        mds.read_kaldi(scp)


@pytest.mark.parametrize("name", ["feats.scp", "feats.ark"])
@pytest.mark.parametrize("command", ["touch {} |", "touch {}|[0:1]", "| touch {}", "-"])
def test_a_command_is_refused(write, tmp_path, name, command):
    with pytest.raises(mds.FormatError, match=r"line 1: .*command"):
        mds.read_kaldi(write(f"a {command.format(tmp_path / 'ran')}\n", name))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("feats.ark:999", r"feats\.ark: byte 999: there is no value"),
        ("feats.ark:4", r"feats\.ark: byte 4: "),
        ("feats.ark:2[0:7]", r"does not fit values of shape \[4, 3\]"),
        ("feats.ark:2[2:1]", "does not fit"),
        ("feats.ark:2[:,0:3]", "does not fit"),
        ("feats.ark:2[:,:,:]", "does not fit"),
        ("", "no path"),
    ],
)
def test_bad_locations(write, location, words):
    write(ark(a=MATRIX), "feats.ark")
    with pytest.raises(mds.MdsError, match=f"feats.scp: key 'a' at line 1: .*{words}"):
        mds.read_kaldi(write(f"a {location}\n", "feats.scp"))


@pytest.mark.parametrize(
    "entry",
    [
        ark(key=MATRIX),
        ark(key=np.int32([1, 2])),
        b"key \0BCM3 " + struct.pack("<ffii", 0, 1, 1, 2) + b"ab",
        b"key  [\n 1 2\n 3 4 ]",
    ],
)
def test_every_cut_inside_an_entry_is_refused(write, entry):
    for end in range(1, len(entry)):
        with pytest.raises(mds.MdsError, match=r"cut\.ark: .*(byte|line) [0-9]"):
            mds.read_kaldi(write(entry + b"\n" + entry[:end], "cut.ark"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a [\n 1 2\n\n 3 ]\n", "key 'a' at line 4: this row has 1 values"),
        ("a [\n 1 2\nb [\n 3 4 ]\n", "key 'a' at line 3: its closing bracket"),
        ("a 1\n\nb 1 x\n", "key 'b' at line 3: 'x' is not a number"),
        ("a 1\nb 1-2\n", "key 'b' at line 2: '1-2' is not a number"),
        ("a 2147483648\n", "key 'a' at line 1: expected 32-bit"),
        ("a 0.5\nb 16777217\n", "key 'b' at line 2: float32 cannot hold"),
        ("a [ 1 0.5 ] [ 2 0.5 ]\n", "key 'a' at line 1: ']' is not a number"),
        ("1 2 3\r4 5 6\r", "key '1' at line 1: .*bare CR"),
        ("a,1,2\n", "line 1: expected a key"),
        ("a 1\n".encode("utf-16"), "line 1: .*UTF-8"),
        (ark(a=MATRIX, b=MATRIX.T), "key 'b' at byte 65: .*4 columns, but .* 3 columns"),
        (ark(a=MATRIX, b=MATRIX[0]), "key 'b' at byte 65: it is a vector"),
        (b"a \0BFM " + integers(-1, 3), "key 'a' at byte 0: .*negative"),
        (b"a \0BFM " + integers(2**31 - 1, 2**31 - 1), "key 'a' at byte 0: .*memory"),
        (b"a \0B<Nnet3> ", "key 'a' at byte 0: expected a vector"),
        (b"a \0B" + integers(1, 1, 5, 0), "key 'a' at byte 0: .*posteriors"),
    ],
)
def test_bad_archives(write, content, words):
    with pytest.raises(mds.MdsError, match=f"bad.ark: {words}"):
        mds.read_kaldi(write(content, "bad.ark"))


def test_a_false_claim_is_not_allocated(write):
    read, path = mds.read_kaldi, write(b"a \0BFM " + integers(10**6, 250))
    with peak_bytes() as peak, pytest.raises(mds.CorruptFileError, match="only 0 follow"):
        read(path)
    assert peak() < 10e6


def test_memory_stays_near_the_result(write):
    read, path = mds.read_kaldi, write(("key [\n" + (" 0.123456" * 40 + "\n") * 50 + "]\n") * 100)
    with peak_bytes() as peak:
        data = read(path)
    assert peak() < 1.3 * data.nbytes


@pytest.mark.parametrize(
    "name",
    [
        "ali.ark",
        "conf.ark",
        "conf_ascii.ark",
        "feats.ark",
        "feats_ascii.ark",
        "feats_compressed.ark",
        "xvector.ark.txt",
        "mini_librispeech/data/raw_mfcc_mini_librispeech2.1.ark",
        "mini_librispeech/feats.scp",
    ],
)
def test_samples(samples, name):
    data = mds.read_kaldi(samples / "kaldi" / name)
    expected, feats = expected_of(samples, f"kaldi/{name}"), data.features["feats"]
    # The index's reader rounds compressed values otherwise than Kaldi, by a float32 step or less.
    is_compressed = "compressed" in name or "librispeech" in name
    slack = feats.values.size * float(np.spacing(feats.values.max())) if is_compressed else 1e-6
    assert feats.values.sum(dtype=float) == pytest.approx(expected.pop("sum"), abs=slack)
    assert expected == {
        "examples": len(data),
        "first_key": data.metadata[0]["key"],
        "shapes": [list(row.shape) for row in feats],
        "dtype": [feats.dtype.name],
    }


def test_sample_decompresses_to_what_kaldi_wrote(samples):
    ours, kaldis = (mds.read_kaldi(samples / f"kaldi/feats{n}.ark") for n in ("_compressed", ""))
    assert ours == kaldis


def test_sample_speakers(samples):
    folder = samples / "kaldi/mini_librispeech"
    data = mds.read_kaldi(folder / "feats.scp", labels=folder / "utt2spk")
    speakers = data.fields["label"].classes
    assert expected_of(samples, "kaldi/mini_librispeech/utt2spk") == {
        "lines": len(speakers),
        "first": [data.metadata[0]["key"], speakers[data.labels["label"][0]]],
    }


@pytest.mark.parametrize(("token", "dtype"), [(b"CM2", "<u2"), (b"CM3", "u1")])
def test_even_compression_rounds_as_kaldi_does(write, token, dtype):
    steps = np.arange(256).astype(dtype)
    spans = np.random.RandomState(0).uniform(1, 50, 400).astype(np.float32)
    heads = (b"a \0B" + token + b" " + struct.pack("<ffii", -3, span, 1, 256) for span in spans)
    feats = mds.read_kaldi(write(b"".join(head + steps.tobytes() for head in heads)))
    increments = (spans.astype(np.float64) * (1.0 / np.iinfo(dtype).max)).astype(np.float32)
    assert np.array_equal(feats.features["feats"].values, -3 + np.outer(increments, steps))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("later", [b"", ark(d=np.float64([0.1]))], ids=["float32", "then float64"])
def test_an_integer_that_later_floats_would_round(write, tmp_path, monkeypatch, streams, later):
    monkeypatch.setattr("mds.importers.pipeline.PART_BYTES", 1)
    saving = {"out": tmp_path / "out.mds", "sync": False} if streams else {}
    path = write(b"a 16777217\nb 1\nc 0.5\n" + later, "mixed.ark")
    words = r"mixed\.ark: key 'c' at line 3: float32 cannot hold 16777217; .*separate sets"
    with pytest.raises(mds.SchemaError, match=words):
        mds.read_kaldi(path, **saving)
    doubles = mds.read_kaldi(write(b"a 16777217\n" + ark(b=np.float64([0.1]))), **saving)
    assert doubles == set_of("f8", a=[16777217], b=[0.1])
