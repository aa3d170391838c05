import gzip
import re
from collections import Counter

import numpy as np
import pytest

import mds
from tests.support import importing, peak_bytes
from tests.support.importing import SAVED_AS, expected_of

write = importing.write

TEXT = "2  \tthe cat sat\n0\tthe 猫\n-1\t\n"
WORDS = "sat\nthe\n<unk>\n猫\ncat\n"


def rows(values):
    return [rows(row) for row in values] if isinstance(values, mds.Ragged) else values.tolist()


def words_of(data):
    words = data.fields["tokens"].classes
    return [[words[code] for code in row] for row in data.features["tokens"]]


def test_the_vocabulary_is_built_from_the_data(write):
    tokens = mds.Ragged.from_rows([[0, 1, 2], [0, 3], []], np.int32)
    assert mds.read_sequences(write(TEXT)) == mds.MultiDataSet(
        {"tokens": mds.Field(tokens, classes=["the", "cat", "sat", "猫"])},
        {"label": np.array([2, 0, -1], np.int64)},
    )


def test_a_file_a_list_and_a_mapping_agree(write):
    text, words = write(TEXT), WORDS.split()
    data = mds.read_sequences(text, write(WORDS, "words"))
    assert rows(data.features["tokens"]) == [[1, 4, 0], [1, 3], []]
    assert data.padded().features["tokens"].tolist() == [[1, 4, 0], [1, 3, -1], [-1, -1, -1]]
    assert mds.read_sequences(text, data.fields["tokens"].classes) == data
    assert mds.read_sequences(text, {word: words.index(word) for word in sorted(words)}) == data
    assert mds.read_sequences(write(gzip.compress(TEXT.encode())), words) == data


def test_a_mapping_keeps_its_ids_across_gaps(write):
    data = mds.read_sequences(write("1\ta 2\n"), {"a": 3, "2": 1})
    assert rows(data.features["tokens"]) == [[3, 1]]
    assert data.fields["tokens"].classes == (0, "2", 2, "a")


def test_an_exotic_space_holds_its_id(write):
    data = mds.read_sequences(write("1\tb\n"), write("a\n\u2028\nb\n", "words"))
    assert rows(data.features["tokens"]) == [[2]]


def test_shards_with_their_own_vocabularies_merge(write, tmp_path):
    texts = ["neg\ta b c\n", "pos\td c a\nneg\te\n"]
    for number, text in enumerate(texts):
        mds.read_sequences(write(text)).save(tmp_path / f"{number}.mds")
    merged = mds.merge(tmp_path)
    assert words_of(merged) == [["a", "b", "c"], ["d", "c", "a"], ["e"]]
    assert merged == mds.read_sequences(write("".join(texts)))


def test_integers_however_they_are_spelled(write):
    data = mds.read_sequences(write("2.0\ta\n+1\ta\n2E+00\ta\n2\ta\n"))
    assert (data.labels["label"].tolist(), data.fields["label"].classes) == ([2, 1, 2, 2], None)


def test_named_labels_are_sorted(write):
    label = mds.read_sequences(write("c10\ta\nvery bad\ta\nc2\ta\nnan\ta\n"), strict=False).fields[
        "label"
    ]
    assert (label.classes, label.values.tolist()) == (
        ("c2", "c10", "nan", "very bad"),
        [1, 3, 0, 2],
    )


@pytest.mark.parametrize("end", ["", "\n", "\n\n", "\r\n \r\n\r\n"])
def test_nested(write, end):
    data = mds.read_sequences(write(f"\n1\ta b\n2\tc\n \n\n3\tb{end}"), nested=True)
    assert rows(data.features["tokens"]) == [[[0, 1], [2]], [[1]]]
    assert rows(data.labels["label"]) == [[1, 2], [3]]


@pytest.mark.parametrize("nested", [False, True])
def test_an_empty_file_has_no_examples(write, nested):
    assert len(mds.read_sequences(write("\n"), nested=nested)) == 0


def test_unknown_words(write):
    text, words = write("1\ta\n1\tx a y\n1\tx\n", "text"), ["<unk>", "a"]
    with pytest.warns(UserWarning, match="text: dropped 3 unknown words, .*'x', 'y';") as caught:
        assert words_of(mds.read_sequences(text, words, unknown="drop")) == [["a"], ["a"], []]
    assert [each.filename for each in caught] == [__file__]
    mapped = mds.read_sequences(text, words, unknown="<unk>")
    assert rows(mapped.features["tokens"]) == [[1], [0, 1, 0], [0]]
    with pytest.raises(mds.SchemaError, match="text: line 2: the word 'x'"):
        mds.read_sequences(text, words)
    with pytest.raises(mds.SchemaError, match="'UNK' is not in the vocabulary"):
        mds.read_sequences(text, words, unknown="UNK")


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_changes_nothing(write, saved):
    clean = mds.read_sequences(write(TEXT), write(WORDS, "words"))
    words = re.sub(r"(?m)^ ?\n", "", saved(WORDS))  # In a vocabulary, a blank line is an error.
    assert mds.read_sequences(write(saved(TEXT)), write(words, "words")) == clean


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1\ta\n\n2 b c\n", "line 3: expected `label<TAB>words`"),
        ("\ta\n", "line 1: expected"),
        ("17\t1\ta b\n", "line 1: .*one TAB"),
        ("label\ttext\n1\ta\n", "line 2: .*header"),
        ('"2"\t"a b"\n', "line 1: .*quoted"),
        ("0.5\ta\n", "line 1: .*not an integer"),
        ("9" * 19 + "\ta\n", "line 1: .*not an integer"),
        ("1\ta\n2\tcafé\n".encode("latin-1"), "line 2: .*save it as UTF-8"),
        ("1\ta\n".encode("utf-16-le"), "line 1: .*save it as UTF-8"),
    ],
)
def test_bad_lines(write, content, words):
    with pytest.raises(mds.FormatError, match=f"text: {words}"):
        mds.read_sequences(write(content, "text"))


def test_a_line_past_the_limit(write, monkeypatch):
    monkeypatch.setattr("mds.importers.lines.LONGEST_LINE", 8)
    with pytest.raises(mds.LimitError, match="line 2"):
        mds.read_sequences(write("1\ta b c\n1\ta b c d\n"))


@pytest.mark.parametrize(
    ("vocabulary", "words"),
    [
        ("a\nb\na\n", "words: line 3: .*ids 0 and 2"),
        ("a 0\nb 1\n", "words: line 1: expected one word"),
        ({"a": 0, "b": 0}, "id 0 to both"),
        ({"a": -1}, "from 0 up"),
        ({0: "a"}, "from 0 up"),
        ({"a": 2**40}, "unused"),
        ({"a", "b"}, "found a set"),
    ],
)
def test_bad_vocabularies(write, vocabulary, words):
    given = write(vocabulary, "words") if isinstance(vocabulary, str) else vocabulary
    with pytest.raises(mds.MdsError, match=words):
        mds.read_sequences(write(TEXT), given)


def test_memory_stays_near_the_result(write):
    read, path = mds.read_sequences, write(("1\t" + "some word " * 50 + "\n") * 2000)
    with peak_bytes() as peak:
        data = read(path)
    assert peak() < 1.3 * data.nbytes


@pytest.mark.parametrize("name", ["paddle/tour_train_wdseg", "paddle/tour_train_wdseg.nest"])
def test_samples(samples, name):
    expected, nested = expected_of(samples, name), name.endswith(".nest")
    with pytest.warns(UserWarning, match=f"1 unknown word, .*{expected['oov'][0]}"):
        data = mds.read_sequences(
            samples / name, samples / "paddle/tour_dict_phrase.dict", nested=nested, unknown="drop"
        )
    tokens, labels = data.features["tokens"], data.labels["label"]
    lengths = [row.lengths.tolist() if nested else len(row) for row in tokens]
    ids, labels = (tokens.values.values, labels.values) if nested else (tokens.values, labels)
    assert (len(data), lengths) == (expected["examples"], expected["lengths_oov_dropped"])
    assert (len(ids), ids.sum()) == (expected["tokens"], expected["id_sum"])
    assert ids[:6].tolist() == expected["first_ids"]
    assert Counter(map(str, labels)) == expected["label_counts"]
    words = data.fields["tokens"].classes
    assert expected_of(samples, "paddle/tour_dict_phrase.dict") == {
        "words": len(words),
        "id_0": words[0],
    }
