"""`stack`: several dense fields as one."""

import pickle

import numpy as np
import pytest

import mds
from mds import Field, MultiDataSet, Ragged
from tests.support import text


@pytest.fixture(params=["memory", "lazy"])
def made(request, tmp_path):
    def made(*arrays, **options):
        (data := MultiDataSet(*arrays, **options)).save(tmp_path / "set.mds", sync=False)
        return mds.open(tmp_path / "set.mds") if request.param == "lazy" else data

    return made


def test_columns_become_a_vector_in_the_order_given(made):
    features = {
        "id": [1, 2],
        "a": np.int8([3, 4]),
        "b": Field([0.5, 0], mask=[True, False]),
        "c": [True, False],
    }
    data = made(features, {"y": [0, 1]}, metadata=["m", "n"], attrs={"k": 1})
    stacked = data.stack(["b", "a", "c"], "x")
    x = Field([[0.5, 3, 1], [0, 4, 0]], mask=[[True, True, True], [False, True, True]])
    assert type(stacked) is type(data)
    assert mds.diff(stacked, data.replace(features={"a": None, "b": None, "c": None, "x": x})) == []
    assert pickle.loads(pickle.dumps(stacked))[[1]] == stacked[1:]


def test_channels_keep_their_time_axis_masks_and_pad_value(made):
    steps = np.float32([[1, 1, 0], [1, 0, 0]])
    options = {"time_axis": 1, "pad_value": -1}
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    data = made(
        {
            "a": Field(values, mask=steps / 2, **options),
            "b": Field(-values, mask=[False, True], **options),
        }
    )
    mask = np.stack([steps / 2, np.float32([[0] * 3, [1] * 3])], -1)
    expected = MultiDataSet({"a": Field(np.stack([values, -values], -1), mask=mask, **options)})
    assert mds.diff(data.stack(["a", "b"], "a"), expected) == []


def test_text_and_a_single_field(made):
    data = made({"a": text("é", ""), "b": text("long", "x")})
    assert data.stack(["a", "b"], "x").features["x"][:].tolist() == [["é", "long"], ["", "x"]]
    assert data.stack("a", "x").schema["x"].shape == (1,)


def test_no_integer_is_rounded(made):
    data = made({"big": [2**53 + 1], "small": np.uint64([1]), "half": [0.5]})
    assert data.stack(["big", "small"], "x").features["x"][:].tolist() == [[2**53 + 1, 1]]
    with pytest.raises(
        mds.SchemaError, match=r"'big', stacked: float64 cannot hold 9007199254740993"
    ):
        data.stack(["big", "half"], "x")[0]


@pytest.mark.parametrize(
    ("fields", "into", "words"),
    [
        (["a", "wide"], "x", "the shape is"),
        (["a", "rows"], "x", "'rows' is ragged"),
        (["a", "word"], "x", "'word' is text"),
        (["a", "kind"], "x", "the classes is"),
        (["a", "y"], "x", "the role is"),
        (["a", "nope"], "x", "no field 'nope'"),
        ([], "x", "the list is empty"),
        (["a"], "y", "there is a field 'y' already"),
    ],
)
def test_fields_that_do_not_go_together_are_named(fields, into, words):
    features = {
        "a": [1],
        "wide": [[1, 2]],
        "rows": Ragged([1], [0, 1]),
        "word": ["w"],
        "kind": Field([0], classes=["k"]),
    }
    with pytest.raises(mds.SchemaError, match=words):
        MultiDataSet(features, {"y": [1]}).stack(fields, into)
