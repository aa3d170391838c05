import numpy as np
import pytest

import mds

LENGTHS = np.array([4, 2, 3])
VALID = np.arange(4) < LENGTHS[:, None]
# N=3, T=4, C=2: no two axes can be taken for each other.
VALUES = np.arange(1, 25, dtype=np.float32).reshape(3, 4, 2) * VALID[..., None]
TAGS = np.arange(12).reshape(3, 4)


def ragged(array):
    return mds.Ragged.from_rows([row[:n] for row, n in zip(array, LENGTHS, strict=True)])


FEATURES = {
    "ragged": ragged(VALUES),
    "ntc": mds.Field(VALUES, mask=VALID, time_axis=1),
    "nct": mds.Field(VALUES.swapaxes(1, 2), mask=VALID, time_axis=2),
    "full mask": mds.Field(VALUES.swapaxes(1, 2), mask=VALUES.swapaxes(1, 2), time_axis=2),
}


def test_lengths_3_and_2():
    packed = mds.pack(mds.MultiDataSet(mds.Ragged.from_rows([[1, 2, 3], [4, 5]])), 0)
    assert packed.data.tolist() == [[1, 4], [2, 5], [3, 0]]
    assert packed.clip.tolist() == [[0, 0], [1, 1], [1, 0]]
    assert packed.mask.tolist() == [[1, 1], [1, 1], [1, 0]]
    assert packed.labels is None


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("tags", [ragged(TAGS), mds.Field(TAGS, time_axis=1)])
@pytest.mark.parametrize("steps", [None, 4, 6])
@pytest.mark.parametrize("order", ["time", "batch"])
def test_every_layout_packs_alike(feature, tags, steps, order):
    data = mds.MultiDataSet(FEATURES, {"tags": tags})
    for batch in (data, next(data.batches(3)), mds.open(data)):
        packed = mds.pack(batch, feature, label="tags", steps=steps, order=order)
        arrays = (packed.data, packed.clip, packed.mask, packed.labels)
        assert all(array.flags.c_contiguous and array.flags.writeable for array in arrays)
        assert not np.shares_memory(packed.data, VALUES)
        values, clip, mask, labels = (a.swapaxes(0, 1) if order == "time" else a for a in arrays)
        assert values.shape == (3, steps or 4, 2)
        for row, step in np.ndindex(3, steps or 4):
            valid = step < LENGTHS[row]
            assert values[row, step].tolist() == (VALUES[row, step].tolist() if valid else [0, 0])
            assert (mask[row, step], clip[row, step]) == (valid, valid and step > 0)
            assert labels[row, step] == (TAGS[row, step] if valid else -1)


def test_the_schema_and_not_the_size_tells_labels_apart():
    data = mds.MultiDataSet(FEATURES, {"as wide as time": TAGS, "one": LENGTHS})
    assert np.array_equal(mds.pack(data, "ntc", label="as wide as time").labels, TAGS)
    assert mds.pack(data, "ntc", label=1, steps=9).labels.tolist() == [4, 2, 3]


def test_masked_labels_are_ignored_whatever_their_dtype():
    labels = {
        "one": mds.Field(np.uint8([7, 8, 9]), mask=[1, 0, 1]),
        "tags": mds.Field(TAGS.astype(np.uint8), mask=TAGS % 2, time_axis=1),
        "vectors": mds.Field(VALUES.swapaxes(1, 2), time_axis=2),
        "small": ragged(TAGS.astype(np.int8)),
    }
    data = mds.MultiDataSet(FEATURES, labels)
    assert mds.pack(data, 0, label="one", ignore_label=-100).labels.tolist() == [7, -100, 9]
    tags = mds.pack(data, 0, label="tags", order="batch").labels
    assert tags.tolist() == [[-1, 1, -1, 3], [-1, 5, -1, -1], [-1, 9, -1, -1]]
    vectors = mds.pack(data, 0, label="vectors").labels
    assert np.array_equal(vectors, np.where(VALID[..., None], VALUES, -1).swapaxes(0, 1))
    with pytest.raises(mds.SchemaError, match=r"ignore_label.*int8 cannot hold 255"):
        mds.pack(data, 0, label="small", ignore_label=255)


def test_steps_cut_only_padding_and_pad_with_the_pad_value():
    field = mds.Field([[1, 2, 9], [3, 9, 9]], mask=[[1, 1, 0], [1, 0, 0]], time_axis=1, pad_value=9)
    data = mds.MultiDataSet({"x": field})
    assert mds.pack(data, "x", steps=2).data.tolist() == [[1, 3], [2, 9]]
    assert mds.pack(data, "x", steps=4).data.tolist() == [[1, 3], [2, 9], [9, 9], [9, 9]]
    with pytest.raises(mds.SchemaError, match="row 0 of field 'x' has 2 steps, more than steps=1"):
        mds.pack(data, "x", steps=1)


def test_a_sequence_starts_at_its_first_valid_step():
    data = mds.MultiDataSet(mds.Field(np.ones((2, 3)), mask=[[0, 1, 1], [0, 0, 0]], time_axis=1))
    assert mds.pack(data, 0, order="batch").clip.tolist() == [[0, 0, 1], [0, 0, 0]]
    assert mds.pack(data[:0], 0, steps=5).data.shape == (5, 0)


@pytest.mark.parametrize(
    "clip", [TAGS % 3, ragged(TAGS % 3), mds.Field(TAGS[:, None] % 3, time_axis=2)]
)
def test_a_given_clip(clip):
    packed = mds.pack(mds.MultiDataSet({**FEATURES, "c": clip}), "nct", clip="c", steps=5)
    assert packed.clip.T.tolist() == [[0, 1, 2, 0, 0], [1, 2, 0, 0, 0], [2, 0, 1, 0, 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature": "none"}, "no field 'none'"),
        ({"feature": "plain"}, "a Field with time_axis=1"),
        ({"order": "TNC"}, "order must"),
        ({"steps": 3}, "has 4 steps"),
        ({"label": "uneven"}, "row 1 has 2 steps in field 'ragged', but 1 in field 'uneven'"),
        ({"label": "narrow"}, "the same steps"),
        ({"label": "wide"}, "the same steps"),
        ({"clip": "ntc"}, "one value for each step"),
    ],
)
def test_bad_input(options, message):
    labels = {
        "uneven": mds.Ragged.from_rows([[1] * 4, [1], [1] * 3]),
        "narrow": mds.Field(np.ones((3, 3)), time_axis=1),
        "wide": mds.Field(np.ones((3, 5)), time_axis=1),
    }
    data = mds.MultiDataSet({**FEATURES, "plain": VALUES}, labels)
    with pytest.raises(mds.SchemaError, match=message):
        mds.pack(data, **{"feature": "ragged"} | options)


def test_ragged_labels_past_padded_data_are_refused():
    rows = mds.Ragged.from_rows
    data = mds.MultiDataSet({"x": rows([[1, 2, 3], [4, 5]])}).padded()
    with pytest.raises(mds.SchemaError, match="row 1 has 2 steps"):
        mds.pack(data.replace(labels={"y": rows([[1, 2], [3, 4, 5]])}), "x", label="y")


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool"])
def test_text_is_no_ignore_label_for_numbers(dtype):
    data = mds.MultiDataSet({"x": FEATURES["ragged"]}, {"y": ragged(TAGS.astype(dtype))})
    with pytest.raises(mds.SchemaError, match=f"ignore_label.*{dtype} cannot hold 'none'"):
        mds.pack(data, "x", label="y", ignore_label="none")
