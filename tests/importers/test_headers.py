"""Text files that are laid out otherwise than their reader assumes."""

import struct

import pytest

import mds
from tests.support import importing
from tests.support.importing import SAVED_AS

write = importing.write
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def keys_and_vectors(data):
    keys = [item["key"] for item in data.metadata]
    return dict(zip(keys, data.features["vector"].tolist(), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        "a warm story\t1\na flat story\t0\n",
        "sentence\tlabel\nwarm\t1\nflat\t0\n",
        "好看\t好\n难看\t差\n太长\t差\n",
        "the\tDET\ndog\tNOUN\n\ncat\tNOUN\n",
        "a warm and very funny story\tvery good\nit is a very flat story\tbad\n",
    ],
)
def test_words_before_the_label(write, content):
    with pytest.raises(mds.FormatError, match=r"input: .* words seem to come first; put the label"):
        mds.read_sequences(write(content))
    swapped = (
        "\t".join(line.split("\t")[::-1]) for line in content.splitlines() if "label" not in line
    )
    assert len(mds.read_sequences(write("\n".join(swapped)))) > 1


def test_a_sentence_that_is_a_number_is_not_blamed(write):
    with pytest.raises(mds.FormatError, match="line 3: the words seem to come before"):
        mds.read_sequences(write("a warm story\t1\na flat story\t0\n1984\t1\n"))


@pytest.mark.parametrize(
    "header",
    ["label\ttext", "Category\tMessage", "v1\tv2", "Our mail\t", "# class_id\tinput words"],
)
def test_a_header_above_named_labels(write, header):
    lines = "keep\tsee you soon\njunk\tclaim a prize\n" * 2
    assert len(mds.read_sequences(write(lines))) == 4
    with pytest.raises(mds.FormatError, match=r"looks like a header.*strict=False"):
        mds.read_sequences(write(f"{header}\n{lines}"))
    assert len(mds.read_sequences(write(f"{header}\n{lines}"), strict=False)) == 5


@pytest.mark.parametrize(
    "content",
    [
        "rare\ta b c\nvery good\td e\nvery good\tf\n",
        "NOUN\tdog\nDET\tthe\nNOUN\tcat\n",
        "a\t1 2\nb\t3\n",
        "01\t5\n02\t6\n",
        "class1\tgood day\nclass2\tsee you\n",
        "10\ta b\n1.0e+01\tc d\n",
    ],
)
def test_ordinary_labels_raise_no_doubt(write, content):
    assert len(mds.read_sequences(write(content))) == content.count("\n")


@pytest.mark.parametrize(
    ("one", "other"), [("01", "001"), ("1", "01"), ("1E2", "100"), ("1", "\u0661")]
)
def test_labels_that_differ_never_become_one(write, one, other):
    with pytest.raises(mds.FormatError, match=f"line 2: the labels {one} and {other}"):
        mds.read_sequences(write(f"{one}\tgrain\n{other}\tore\n"))
    assert (
        len(mds.read_sequences(write(f"c{one}\tgrain\nc{other}\tore\n")).fields["label"].classes)
        == 2
    )


def test_a_blank_line_inside_a_vocabulary(write):
    lines = write("1\tred blue\n")
    with pytest.raises(mds.FormatError, match="words: line 3: it follows the blank line 2"):
        mds.read_sequences(lines, write("red\n\nblue\n", "words"))
    tokens = mds.read_sequences(lines, write("red\nblue\n\n\n", "words")).features[0]
    assert tokens[0].tolist() == [0, 1]


def test_other_spaces_in_a_vocabulary(write):
    words = write("\xa0km\nx\xa0y\nkm\nm\xa0\n", "words")
    assert mds.read_sequences(write("1\tkm m\n"), words).features[0][0].tolist() == [2, 3]


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_a_count_line(write, saved):
    files = [write(saved("2 2\nsun 0.5 1 \n1.5 2 3 \n"), "a"), write(saved("1 2\n7 4 5\n"), "b")]
    assert keys_and_vectors(mds.read_vectors(files)) == {
        "sun": [0.5, 1],
        "1.5": [2, 3],
        "7": [4, 5],
    }


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("2 3\n4 5\n", {"2": [3], "4": [5]}),
        ("1 1\nsun 5\n", {"sun": [5]}),
        ("2 2\n\x85 1 2\nb 3 4\n", {"\x85": [1, 2], "b": [3, 4]}),
        ("utt1 1 2\n", {"utt1": [1, 2]}),
        ("2 1\nthe 1\n\ufeffthe 2\n", {"the": [1], "\ufeffthe": [2]}),
        (
            "km 1\n\xa0km 2\n\u3000 3\nx\x85y 4\n",
            {"km": [1], "\xa0km": [2], "\u3000": [3], "x\x85y": [4]},
        ),
        ("10\xa0000 1 2\nb 3 4\n", {"10\xa0000": [1, 2], "b": [3, 4]}),
        ("a\xa01 2\nb\xa03 4\n", {"a": [1, 2], "b": [3, 4]}),
        ("a\u20031\u20032\n", {"a": [1, 2]}),
    ],
)
def test_where_a_key_ends(write, content, expected):
    assert keys_and_vectors(mds.read_vectors(write(content))) == expected


def test_a_key_with_another_space_finds_its_class(write):
    data = mds.read_vectors(write("x\xa0y 1.5\n"), labels=write("x\xa0y ann\n", "classes"))
    assert data.fields["label"].classes == ("ann",)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("3 2\na 1 2\nb 3 4\n", "promises 3 vectors, but it holds 2"),
        ("1 3\na 1 2\n", "line 2: 'a' has 2 values, but the first line of input has 3"),
    ],
)
def test_a_count_line_is_held_to(write, content, problem):
    with pytest.raises(mds.MdsError, match=problem):
        mds.read_vectors(write(content))


@pytest.mark.parametrize(
    ("content", "doubt"),
    [
        ("id 0 1\na 0.5 2\n", "looks like a header"),
        ("2 1\n7 0.5\n8 0.5\n", "looks like a header"),
        ("0 0.5 1\n0.25 1 2\n1e-05 2 3\n", "keys look like the first values"),
    ],
)
def test_doubts_about_vectors(write, content, doubt):
    with pytest.raises(mds.FormatError, match=doubt):
        mds.read_vectors(write(content))
    assert len(mds.read_vectors(write(content), strict=False)) == content.count("\n")


@pytest.mark.parametrize("read", [mds.read_vectors, mds.read_kaldi])
def test_a_header_above_classes(write, read):
    path, labels = write("a [ 1.5 ]\n"), write("utt_id speaker\na ann\n", "classes")
    with pytest.raises(mds.FormatError, match="'utt_id speaker', looks like a header"):
        read(path, labels=labels)
    assert read(path, labels=labels, strict=False).fields["label"].classes == ("ann", "speaker")


def test_numbered_keys_and_classes_are_no_header(write):
    data = mds.read_vectors(write("utt1 1.5\n"), labels=write("utt1 spk1\n", "classes"))
    assert data.fields["label"].classes == ("spk1",)


def test_examples_with_one_key_are_all_kept(write):
    files = [write("u [ 1 ]\n", "ann.ark"), write("u [ 2 ]\n", "bo.ark")]
    for read in (mds.read_kaldi, mds.read_vectors):
        assert read(files).column("key").tolist() == ["u", "u"]


VECTOR = b"\0BFV \4" + struct.pack("<i2f", 2, 1, 2)


@pytest.mark.parametrize("content", [VECTOR, " [ 1 2 ]\n", " [\n  1 2 ]\n"])
def test_a_kaldi_object_with_no_key(write, content):
    with pytest.raises(mds.FormatError, match="with no key; read an scp file"):
        mds.read_kaldi(path := write(content, "mean.vec"))
    assert mds.read_kaldi(write(f"mean {path}\n", "mean.scp")).features[
        0
    ].values.ravel().tolist() == [1, 2]


@pytest.mark.parametrize("content", [b"u " + VECTOR, b"7 " + VECTOR, "u [ 1 2 ]\n"])
def test_an_scp_entry_with_no_offset(write, content):
    ark = write(content, "u.ark")
    with pytest.raises(mds.FormatError, match=r"u\.ark: byte 0: no vector .* `path:offset`"):
        mds.read_kaldi(write(f"u {ark}\n", "u.scp"))
    assert mds.read_kaldi(write(f"u {ark}:2\n", "u.scp")).features[0][0].tolist() == [1, 2]
