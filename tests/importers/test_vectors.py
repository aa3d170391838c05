import numpy as np
import pytest

import mds
from tests.support import importing, peak_bytes
from tests.support.importing import SAVED_AS, expected_of

write = importing.write

TEXT = "a 1 -2.5 \nb  [ 3e-1 4 ]\n7\t[nan -inf]\n"
VALUES = np.array([[1, -2.5], [0.3, 4], [np.nan, -np.inf]], np.float32)
KEYS = [{"key": key} for key in "ab7"]
CLASSES = "b en\n7\tfr\nunused de\na fr\n"


def test_with_and_without_brackets(write):
    assert mds.read_vectors(write(TEXT)) == mds.MultiDataSet({"vector": VALUES}, metadata=KEYS)


def test_labels_from_a_file_or_a_mapping(write):
    label = mds.Field(np.array([2, 1, 2], np.int64), classes=["de", "en", "fr"])
    expected = mds.MultiDataSet({"vector": VALUES}, {"label": label}, metadata=KEYS)
    mapping = dict(line.split() for line in CLASSES.splitlines())
    assert mds.read_vectors(write(TEXT), labels=write(CLASSES, "classes")) == expected
    assert mds.read_vectors(write(TEXT), labels=mapping) == expected


def test_classes_numbered_from_zero_are_their_own_codes(write):
    data = mds.read_vectors(write(TEXT), labels={"a": 2, "b": 0, "7": 1})
    assert data.labels["label"].tolist() == [2, 0, 1]


def test_a_file_for_each_class(write, tmp_path):
    paths = [write("a 1\nb 2\n", "lang2.txt"), write("a 3\n", "lang10.txt")]
    write("junk", ".DS_Store")
    data = mds.read_vectors(paths, labels="filename")
    assert data.fields["label"].classes == ("lang2", "lang10")
    assert data.labels["label"].tolist() == [0, 0, 1]
    assert mds.read_vectors(tmp_path, labels="filename") == data
    assert mds.read_vectors(tmp_path / "*.txt", labels="filename") == data
    assert mds.read_vectors(paths[::-1], labels="filename") == data[[2, 0, 1]]
    assert mds.merge([mds.read_vectors(path, labels="filename") for path in paths]) == data


def test_nothing_to_read(write, tmp_path):
    assert len(mds.read_vectors(write(""))) == 0
    with pytest.raises(FileNotFoundError, match=r"\*\.vec"):
        mds.read_vectors(tmp_path / "*.vec")
    with pytest.raises(mds.SchemaError, match="empty"):
        mds.read_vectors([])


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(write, saved):
    clean = mds.read_vectors(write(TEXT), labels=write(CLASSES, "classes"))
    assert mds.read_vectors(write(saved(TEXT)), labels=write(saved(CLASSES), "classes")) == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a 1 2\n\nb 3\n", "line 3: 'b' has 1 value, but 'a' in vectors has 2"),
        ("a [ 1 2 ]\nb [ 3 4", "line 2: .*no closing bracket"),
        ("a 1,5 2\n", "line 1: '1,5' is not a number"),
        ("a 1_0 2\n", "line 1: '1_0' is not a number"),
        ("a,1,2\n", "line 1: .*with spaces"),
        ("a 1e40\n", "line 1: float32 cannot hold"),
        ("0.25 0.5 0.75\n", "line 1: .*where a key belongs"),
        ("[ 0.25 0.5 ]\n", "line 1: "),
        (b"a \0BFV \4\0\0\0\0", "line 1: .*binary"),
    ],
)
def test_bad_lines(write, content, words):
    with pytest.raises(mds.MdsError, match=f"vectors: {words}"):
        mds.read_vectors(write(content, "vectors"))


@pytest.mark.parametrize(
    ("classes", "words"),
    [
        ("a en\n", "input: line 2: the key 'b' has no class in .*classes"),
        ("a en\na fr\n", "classes: line 2: .*'en' and 'fr'"),
        ("en a b 7\n", "classes: line 1: expected `key class`"),
    ],
)
def test_bad_labels(write, classes, words):
    with pytest.raises(mds.MdsError, match=words):
        mds.read_vectors(write(TEXT), labels=write(classes, "classes"))


def test_memory_stays_near_the_result(write):
    read, path = mds.read_vectors, write(("key" + " 0.123456" * 400 + "\n") * 500)
    with peak_bytes() as peak:
        data = read(path)
    assert peak() < 1.3 * data.nbytes


def test_sample(samples):
    data = mds.read_vectors(samples / "kaldi/xvector.ark.txt")
    expected, vectors = expected_of(samples, "kaldi/xvector.ark.txt"), data.features["vector"]
    assert [list(vector.shape) for vector in vectors] == expected["shapes"]
    assert data.metadata[0] == {"key": expected["first_key"]}
    assert vectors.sum(dtype=float) == pytest.approx(expected["sum"], abs=1e-6)


@pytest.mark.parametrize("suffix", ["", ".gz", ".xz", ".bz2", ".zst"])
def test_a_class_by_file_name_has_no_suffix_of_compression(write, suffix):
    data = mds.read_vectors(write("a 0.5 1\n", f"anna.txt{suffix}"), labels="filename")
    assert data.fields["label"].classes == ("anna",)
