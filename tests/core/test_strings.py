"""Text, bytes and masks on ragged rows, past what the property tests hold to the model."""

import numpy as np
import pandas as pd
import pytest
import xarray
import zarr

import mds
from mds import Field, MultiDataSet, Ragged
from tests.support import text

TEXT = np.dtypes.StringDType()


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.array(["a", "bc"], object), TEXT),
        (pd.Series(["a", "bc"]), TEXT),
        (np.array(["a", "bc"], np.dtypes.StringDType(na_object=None)), TEXT),
        (["a", "bc\0"], TEXT),
        (np.array([b"a", b"bc"], object), object),
        ([b"a", b"bc\0"], object),
        (["a", "bc"], TEXT),
        ((b"a", b"bc"), object),
        (np.array(["a", "bc"]), "U2"),
        (np.array([b"a", b"bc"]), "S2"),
    ],
)
def test_what_becomes_a_string_and_what_stays_fixed(given, dtype):
    values = MultiDataSet(given).features[0]
    assert (values.dtype, values.tolist()) == (dtype, list(given))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (np.array(["a", None], object), "NoneType and str.*from_table"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "NoneType"),
        (np.array(["a", b"b"], object), "bytes and str"),
        (np.array(["\ud800"], object), "surrogate"),
    ],
)
def test_what_is_no_string_is_refused(given, words):
    with pytest.raises(mds.SchemaError, match=f"'features_0'.*{words}"):
        MultiDataSet(given)


def test_an_edit_of_listed_text_is_not_cut():
    data = MultiDataSet({"flat": [["a"], ["b"]], "ragged": Ragged.from_rows([["a"], ["b", "c"]])})
    data.features["flat"][0, 0] = data.features["ragged"][0][0] = "longer"
    assert data.features["flat"][0, 0] == data.features["ragged"][0][0] == "longer"
    assert Ragged.from_rows([["a"], ["bc"]], "U").dtype == "U2"


def test_text_counts_by_its_bytes_and_past_a_nul():
    a, b = MultiDataSet(text("é\0b")), MultiDataSet(text("é\0c"))
    assert a.fingerprint() != b.fingerprint()
    assert not a.equals(b, atol=5)
    assert mds.diff(a, b)[0].endswith("'é\\x00b' != 'é\\x00c'")
    assert Ragged(a.features[0], [0, 1]) != Ragged(b.features[0], [0, 1])
    assert (a.nbytes, Ragged(a.features[0], [0, 1]).nbytes) == (4 + 16, 4 + 32)
    parts = mds.merge([a, b, a, b]).split([0.5, 0.5], group="features_0", shuffle=False)
    assert sorted(part.features[0].tolist() for part in parts) == [["é\0b"] * 2, ["é\0c"] * 2]


def test_a_change_in_place_is_saved_or_refused(path):
    blobs = np.array([b"a", b"b"], object)
    batch = next(MultiDataSet([text("a", "b"), blobs]).batches(2))
    batch.features[0][1] = "changed"
    batch.save(path)
    assert mds.load(path).features[0].tolist() == ["a", "changed"]
    data, blobs[0] = MultiDataSet(blobs), "text"
    with pytest.raises(mds.SchemaError, match="'text' was put in an array of bytes"):
        data.save(path)


def test_text_is_bucketed_by_its_bytes_and_never_padded():
    batches = MultiDataSet(text("aaaa", "b", "ééé", "dd")).batches(2, bucket_by="features_0")
    assert sorted(sorted(batch.features[0]) for batch in batches) == [["aaaa", "ééé"], ["b", "dd"]]


def test_a_lazy_array_of_text_takes_any_index():
    values = text("one", "a text too long to lie in the array itself").reshape(2, 1)
    lazy = mds.open(MultiDataSet(values)).features[0]
    assert lazy[[1, 0]].tolist() == lazy[[1, 0], :].tolist() == values.tolist()[::-1]
    assert lazy[1, 0] == values[1, 0]


def test_rows_of_words_keep_their_lengths_if_asked():
    assert Ragged.from_rows([["a\0"], []], TEXT) == Ragged(text("a\0"), [0, 1, 1])


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
def test_other_zarr_readers_see_text(tmp_path, tiny_blocks, compression):
    words = text("a\0b", "", "é猫🙂" * 9, *[""] * 30, "end")
    pairs = np.concatenate([words.reshape(-1, 2)] * 2)
    data = MultiDataSet({"text": words, "pairs": pairs, "rows": Ragged(words, [0] * 34 + [34])})
    data.save(path := tmp_path / "set.zarr", compression=compression)
    group = zarr.open_group(path, mode="r")
    assert group["text"][:].tolist() == group["rows"][:].tolist() == words.tolist()
    assert group["pairs"][:].tolist() == pairs.tolist()
    assert xarray.open_zarr(path, consolidated=False)["text"].dims == ("N",)
    assert mds.open(path)[::-1] == data[::-1]


def test_recover_loses_only_the_damaged_texts(path, tiny_blocks):
    (data := MultiDataSet(text(*(f"text number {n:08}" for n in range(9))))).save(path)
    for file in filter(lambda each: each.is_file(), [path, *path.rglob("*")]):
        file.write_bytes(file.read_bytes().replace(b"00000004", b"0000000X"))
    (lost,) = mds.recover(path, out := path.with_name("out.mds")).lost
    assert 4 in lost
    assert len(lost) <= 2
    assert mds.load(out) == data[[row for row in range(9) if row not in lost]]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("reopens", [False, True])
def test_a_lone_surrogate_never_lands_under_text(tmp_path, order, reopens):
    first, second = [MultiDataSet(np.array(["\udc80"])), MultiDataSet(text("a"))][::order]
    writer = mds.Writer(path := tmp_path / "set.mds")
    writer.append(first)
    if reopens:
        writer.close()
        writer = mds.Writer(path, "a")
    with writer, pytest.raises(mds.SchemaError, match="lone surrogate"):
        writer.append(second)
    with pytest.raises(mds.SchemaError, match="lone surrogate"):
        mds.merge([path, second], out=path)
    assert mds.load(path) == first


def test_a_loss_mask_is_padded_in_its_own_dtype():
    weights = Ragged(np.array([0, 0.5, 1], np.float16), [0, 2, 3])
    data = MultiDataSet(Ragged([5, 6, 7], [0, 2, 3]), features_masks=weights)
    mask = next(data.batches(2)).features_masks[0]
    assert (mask.dtype, mask.tolist()) == (np.float16, [[0, 0.5], [1, 0]])
    assert mds.pack(data, 0, order="batch").mask.tolist() == [[False, True], [True, False]]
    assert MultiDataSet(dict(mds.open(data).fields)) == data
    weights.offsets[1] = 1
    with pytest.raises(mds.SchemaError, match=r"was changed.*2 steps, but its mask has 1"):
        mds.verify(data)


def boxes(*rows, **options):
    return MultiDataSet({"boxes": Field(Ragged.from_rows(rows), **options)})


def test_a_shard_with_no_boxes_merges(tmp_path, suffix):
    box = np.ones((1, 4), np.int16)
    shards = [
        boxes([], [], mask=Ragged.from_rows([[], []])),
        boxes(box, mask=Ragged([False], [0, 1])),
    ]
    expected = boxes(box[:0], box[:0], box, mask=Ragged([False], [0, 0, 0, 1]))
    for number, shard in enumerate(shards):
        shard.save(tmp_path / f"in/{number}.{suffix}")
    merged = mds.merge(tmp_path / "in", out=tmp_path / "out.mds")
    assert mds.merge(shards) == mds.open(tmp_path / "in")[[0, 1, 2]] == merged == expected
    assert mds.merge(shards[::-1]) == expected[[2, 0, 1]]
    with pytest.raises(mds.SchemaError, match="the shape is"):
        mds.merge([boxes([1.0]), boxes(box)])


def test_what_merged_before_keeps_its_dtype():
    merged = mds.merge([boxes([]), boxes(np.ones(1, np.float32))], promote=True)
    assert merged.schema["boxes"].dtype == np.float64


@pytest.mark.parametrize("step", ["go on", "commit", "reopen"])
def test_a_writer_may_begin_with_no_boxes(tmp_path, step):
    batches = [boxes([]), boxes(np.ones((1, 4), np.int16)), boxes([])]
    writer = mds.Writer(path := tmp_path / "set.mds")
    for batch in batches:
        writer.append(batch)
        if step == "commit":
            writer.commit()
        elif step == "reopen":
            writer.close()
            writer = mds.Writer(path, "a")
    with writer, pytest.raises(mds.SchemaError, match="the shape is"):
        writer.append(boxes([1.0]))
    mds.verify(path)
    assert mds.open(path)[[2, 1, 0]] == mds.merge(batches)[::-1]
    assert (b"itemless-parts" in path.read_bytes()[-400:]) == (step != "go on")
