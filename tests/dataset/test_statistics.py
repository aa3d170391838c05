"""`stats` and `Normalizer`."""

import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Field, MultiDataSet, Normalizer, Ragged, SchemaError
from tests.support import model, peak_bytes, run_python, speech, strategies


@pytest.fixture(autouse=True)
def tiny_portions(monkeypatch):
    monkeypatch.setattr("mds.ops.statistics._BYTES_AT_ONCE", 100)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(strategies.datasets(), st.data())
def test_stats_are_those_of_the_valid_values(data, choices):
    for field in (f for f in data.schema.fields if f.dtype.kind in "biufV"):
        padded = mds.open(data, fields=field.name).padded()
        values = padded.fields[field.name].values
        valid = (
            np.reshape([row[field.name][1] for row in model.examples(padded)], values.shape) != 0
        )
        valid &= values >= 0 if field.classes else True
        steps = set(range(1, field.depth + 1))
        axis = choices.draw(
            st.none()
            | st.sets(st.sampled_from(range(values.ndim))).map(
                lambda s, steps=steps: tuple(s | steps)
            )
        )
        axes = tuple({0, field.time_axis or 0, *steps}) if axis is None else axis
        found, values = mds.open(data).stats(field.name, axis=axis), values.astype(float)
        count = valid.sum(axes)
        assert np.array_equal(found.count, count)
        scale = np.abs(values[valid & np.isfinite(values)]).max(initial=1)
        for name, start in [
            ("mean", {}),
            ("std", {}),
            ("min", {"initial": np.inf}),
            ("max", {"initial": -np.inf}),
        ]:
            expected = np.where(count, getattr(values, name)(axes, where=valid, **start), np.nan)
            if scale < 1e100:  # Above that, squares overflow.
                np.testing.assert_allclose(
                    getattr(found, name), expected, atol=1e-12 * scale, strict=True
                )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_mean_a_million_times_the_spread(dtype):
    values = (1e6 + np.random.RandomState(0).randn(2000)).astype(dtype)
    exact = list(map(Fraction, values.tolist()))
    mean = sum(exact) / len(exact)
    std = float(sum((each - mean) ** 2 for each in exact) / len(exact)) ** 0.5
    data = MultiDataSet({"x": values})
    assert data.stats("x").std == pytest.approx(std, rel=1e-10)
    scaled = Normalizer.fit(data, "x")(data).features["x"]
    assert scaled.dtype == dtype
    np.testing.assert_allclose(
        scaled, [float(each - mean) / std for each in exact], atol=2e-9, rtol=np.finfo(dtype).eps
    )


@pytest.mark.parametrize("kind", ["standard", "minmax"])
def test_scaling_pads_what_is_masked_and_reverts(kind):
    audio = speech().fields["audio"]
    data = speech().replace(
        features={"audio": np.where(audio.mask[..., None], audio.values, np.float32("nan"))}
    )
    fitted = Normalizer.fit(data, ["audio", "tokens"], kind=kind)
    normalizer = Normalizer.from_state(json.loads(json.dumps(fitted.state_dict(), allow_nan=False)))
    scaled = normalizer(mds.open(data))
    assert scaled == fitted(data) == pickle.loads(pickle.dumps(fitted))(data)
    for name in ("audio", "tokens"):
        found = scaled.stats(name)
        pair = (found.mean, found.std) if kind == "standard" else (found.min, found.max)
        np.testing.assert_allclose([pair[0], pair[1] - 1], 0, atol=1e-6)
    assert not scaled.features["audio"][:][~audio.mask].any()
    cleared = speech().replace(features={"audio": audio.values * audio.mask[..., None]})
    assert normalizer(data.padded()) == scaled.padded()
    assert normalizer.revert(scaled).equals(cleared.conform(scaled), atol=1e-6)


@pytest.mark.parametrize("kind", ["standard", "minmax"])
@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_the_unit_does_not_decide_what_is_constant(kind, unit):
    rounded = np.nextafter(np.float32(unit), np.float32([unit, np.inf, unit, np.inf]))
    data = MultiDataSet({"x": np.stack([np.float32([1, 3, 1, 3]) * np.float32(unit), rounded], 1)})
    normalizer = Normalizer.fit(data, "x", kind=kind, axis=0)
    assert normalizer(data).features["x"][:2, 0] == pytest.approx([-(kind == "standard"), 1])
    assert normalizer.state_dict()["fields"]["x"]["scale"][1] == 1


def test_large_values_that_differ_little_are_scaled():
    data = MultiDataSet({"time": np.float32(np.arange(20) * 128 + 1.7e9)})
    assert Normalizer.fit(data, "time")(data).stats("time").std == pytest.approx(1)


def test_stats_of_metadata_and_arrays_are_of_numbers_alone():
    rows = [{"n": 10, "box": [5], "odd": 1, "id": "a"}, {"box": [7], "odd": "n/a"}]
    data = MultiDataSet(metadata=rows)
    assert (data.stats("n").mean, data.stats(np.array([1, 2])).mean) == (10, 1.5)
    for name in ("box", "odd", "id"):
        with pytest.raises(SchemaError, match=f"'{name}' holds .* real numbers"):
            data.stats(name)


@pytest.mark.sweep
def test_scaling_takes_little_more_memory_than_its_result():
    values = np.arange(4_000_000).astype(np.uint8).reshape(-1, 100)
    data = MultiDataSet({"x": Field(values, mask=np.arange(len(values)) % 3)})
    normalizer = Normalizer.fit(data, "x")
    with peak_bytes() as peak:
        scaled = normalizer(data)
    assert peak() < 1.5 * scaled.nbytes
    assert scaled[-5:] == normalizer(data[-5:])


def test_images_by_channel():
    images = MultiDataSet({"x": np.uint8([[[[0, 10]], [[5, 5]]], [[[20, 40]], [[5, 5]]]])})
    scaled = Normalizer.fit(images, "x", kind="minmax", axis=(0, 2, -1))(images).features["x"]
    assert scaled.dtype == np.float32
    assert scaled.tolist() == [[[[0, 0.25]], [[0, 0]]], [[[0.5, 1]], [[0, 0]]]]


def test_a_pickle_loads_in_a_new_process():
    normalizer = Normalizer.fit(speech(), "audio")
    code = "import pickle; n, d = pickle.load(sys.stdin.buffer); print(n.revert(d).fingerprint())"
    lazy = normalizer(mds.open(speech()))
    assert (
        run_python(code, input=pickle.dumps((normalizer, lazy)))
        == normalizer.revert(lazy).fingerprint()
    )


def series(shape, time_axis):
    return MultiDataSet({"x": Field(np.ones(shape), time_axis=time_axis)})


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: Normalizer.fit(speech(), "speaker"), "class codes"),
        (lambda: Normalizer.fit(speech(), "audio", axis=1), "leaves out the examples"),
        (lambda: Normalizer.fit(speech()[:0], "audio"), "no valid value"),
        (lambda: Normalizer.fit(MultiDataSet({"x": [1, np.nan]}), "x"), "NaN or infinity"),
        (lambda: Normalizer.fit(speech(), "audio")(series((1, 2), 1)), "lacks the field 'audio'"),
        (lambda: Normalizer.fit(series((1, 2, 2), 1), "x")(series((1, 2, 2), 2)), "was fitted as"),
        (lambda: Normalizer.fit(series((1, 2, 1), 1), "x")(series((1, 2, 3), 1)), "was fitted as"),
        (lambda: Normalizer.from_state({"mds_normalizer": 2}), "not a Normalizer's"),
        (lambda: speech().stats("tokens", axis=0), "leaves out a ragged axis"),
        (lambda: speech().stats("audio", axis=3), "does not fit"),
        (lambda: MultiDataSet({"x": Ragged.from_rows([["a"]])}).stats("x"), "real numbers"),
    ],
)
def test_refusals(call, problem):
    with pytest.raises(SchemaError, match=problem):
        call()


def test_equal_arrays_of_a_table_have_steps_if_they_are_named_as_ragged():
    rows = [{"x": np.ones((5, 3))}] * 2
    assert mds.from_table(rows).stats("x").mean.shape == (5, 3)
    assert mds.from_table(rows, ragged="x").stats("x").mean.shape == (3,)
