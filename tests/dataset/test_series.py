"""From a table of readings to windows, with no step in two parts."""

import datetime
import io
import pickle
from itertools import groupby, pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from tests.support.damage.forge import saved
from tests.support.media import audio_file

READINGS = st.lists(
    st.fixed_dictionaries(
        {
            "sensor": st.sampled_from("cab"),
            "time": st.integers(-5, 30),
            "x": st.sampled_from([1.5, 2.5, None, np.nan]),
            "note": st.sampled_from(["", "é", "long note", None]),
        }
    ),
    max_size=40,
    unique_by=lambda row: (row["sensor"], row["time"]),
)


def steps_of(data, name):
    """For each example its steps, with None where they are masked."""
    field = (data := data.copy()).fields[name]
    masks = field.mask if field.mask is not None else [[True] * len(row) for row in field.values]
    pairs = zip(field.values, masks, strict=True)
    return [[v if ok else None for v, ok in zip(r.tolist(), m, strict=True)] for r, m in pairs]


@pytest.mark.parametrize(
    "roles", [{}, {"classes": "sensor"}, {"metadata": ["sensor", "time"]}], ids=str
)
@given(READINGS, st.sampled_from([None, 1, 3]), st.booleans())
def test_series_are_the_sorted_groups_cut_at_gaps(roles, rows, max_gap, is_lazy):
    rows = [{"sensor": "b", "time": 99, "x": 0.5, "note": "last"}, *rows]
    expected = []
    for _, own in groupby(
        sorted(rows, key=lambda r: (r["sensor"], r["time"])), lambda r: r["sensor"]
    ):
        for before, row in pairwise([None, *own]):
            if before is None or row["time"] - before["time"] > (max_gap or 999):
                expected.append([])
            expected[-1].append(row | {"x": row["x"] if row["x"] == row["x"] else None})
    table = mds.from_table(rows, **roles)
    found = (mds.open(table) if is_lazy else table).series("sensor", time="time", max_gap=max_gap)
    assert isinstance(found, mds.LazyDataSet) == is_lazy
    assert found.column("sensor").tolist() == [each[0]["sensor"] for each in expected]
    for name in ("time", "x", "note"):
        assert steps_of(found, name) == [[row[name] for row in each] for each in expected]
    assert not np.isnan(found.copy().features["x"].values).any()
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize(
    ("times", "max_gap"),
    [
        (np.array([0, 1, 2, 4], np.uint8), 1.5),
        (np.array([-(2**63), 1 - 2**63, 2 - 2**63, 2**63 - 1]), 1),
        *((np.array([0.1, 0.2, 0.3, 0.401], dtype), 0.1) for dtype in ("f4", "f8")),
        *(
            (np.array([0, 1000, 2000, 3001], "M8[ms]"), second)
            for second in (np.timedelta64(1, "s"), datetime.timedelta(0, 1), pd.Timedelta("1s"))
        ),
    ],
)
@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_gap_is_measured_in_the_times_own_kind(times, max_gap):
    found = mds.MultiDataSet({"t": times[::-1]}).series(time="t", max_gap=max_gap)
    assert found.features["t"].lengths.tolist() == [3, 1]


def test_no_rows_give_no_series():
    empty = mds.from_table({"id": [1], "t": [2.0]})[:0].series("id", time="t", max_gap=1)
    assert [len(part) for part in empty.split_steps([0.5, 0.5])] == [0, 0]


@pytest.mark.parametrize(
    ("table", "options", "problem"),
    [
        ({"t": [1, 2, 1]}, {}, "time: rows 0 and 2 of one series both have the time 1; give by="),
        ({"t": [1, None]}, {}, "time: row 1 has no value"),
        ({"t": [1, np.inf]}, {}, "time: row 1 has inf"),
        ({"t": ["2024-01-01"]}, {}, "types="),
        ({"t": [1, 2], "id": ["a", None]}, {"by": "id"}, "by: row 1 has no value"),
        ({"t": [1]}, {"by": "t"}, "both name 't'"),
        ({"t": [1], "x": [[1, 2]], "y": mds.Ragged.from_rows([[1]])}, {}, "has steps already"),
        ({"t": [1]}, {"max_gap": np.timedelta64(1, "s")}, "give a number"),
        ({"t": np.array([1], "M8[s]")}, {"max_gap": 5}, "give a timedelta"),
        ({"t": np.array([1], "M8[s]")}, {"max_gap": np.timedelta64(1, "M")}, "weeks, days"),
        *(
            ({"t": [1]}, {"max_gap": gap}, "max_gap must be")
            for gap in (-1, np.timedelta64(-1, "s"), np.timedelta64("NaT", "s"))
        ),
    ],
)
def test_a_table_that_is_no_series_is_refused(table, options, problem):
    with pytest.raises(mds.SchemaError, match=problem):
        mds.from_table(table).series(time="t", **options)


def counting(*lengths):
    """Each step is a number of its own."""
    steps = mds.Ragged(np.arange(sum(lengths)), np.cumsum([0, *lengths]))
    return mds.MultiDataSet({"step": steps, "series": np.arange(len(lengths))})


@pytest.mark.filterwarnings("ignore:.*(no steps|no windows)")
@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.integers(0, 4), st.integers(0, 3))
def test_no_step_is_in_two_parts_and_no_window_spans_a_cut(lengths, gap, horizon):
    data = counting(*lengths)
    parts = mds.open(data).split_steps([0.6, 0.1, 0.3], gap=gap)
    assert parts == data.split_steps([0.6, 0.1, 0.3], gap=gap)
    for part, shares in zip(parts, pairwise([0, 6, 7, 10]), strict=True):
        expected = []
        for row, steps in zip(steps_of(data, "step"), steps_of(part, "step"), strict=True):
            start, stop = ((len(row) * share + 5) // 10 for share in shares)
            assert steps == row[start + gap * bool(shares[0]) : stop]
            expected += [steps[n : n + 3 + horizon] for n in range(0, len(steps) - 2 - horizon, 2)]
        windows = pickle.loads(pickle.dumps(part.windows("step", 3, stride=2, horizon=horizon)))
        found = windows.load()
        assert list(found.labels) == ["step.next"] * bool(horizon)
        assert np.hstack([found.features["step"], *found.labels.values()]).tolist() == expected
        assert windows.map(lambda batch: batch, batch_size=2) == found or not expected


def test_dense_series_and_text_are_cut_too():
    values = np.arange(40).reshape(2, 2, 10)
    words = mds.Ragged.from_rows([list("abcdefghij")] * 2)
    data = mds.MultiDataSet(
        {"x": mds.Field(values, mask=values[:, 0] != 3, time_axis=2), "w": words}
    )
    with pytest.warns(mds.MdsWarning, match="part 2 has no steps"):
        first, second, none = data.split_steps([0.7, 0.25, 0.05], gap=1)
    assert first.features["x"].tolist() == values[..., :7].tolist()
    assert first.features_masks["x"].tolist() == (values[:, 0, :7] != 3).tolist()
    assert second.features["x"].tolist() == values[..., 8:].tolist()
    assert (steps_of(second, "w"), none.features["x"].shape) == ([["i", "j"]] * 2, (2, 2, 0))


@given(st.lists(st.integers(0, 9), max_size=4), st.integers(0, 2), st.booleans())
def test_padded_series_are_cut_as_ragged_ones_are(lengths, gap, is_lazy):
    data = counting(20, *lengths)
    padded = mds.open(data.padded()) if is_lazy else data.padded()
    pairs = zip(*(each.split_steps([0.6, 0.4], gap=gap) for each in (padded, data)), strict=True)
    for found, expected in pairs:
        assert pickle.loads(pickle.dumps(found))[::-1] == expected.padded()[::-1]


def test_it_is_said_if_no_row_is_long_enough_for_a_window():
    with pytest.warns(mds.MdsWarning, match="one takes 6 steps and the longest row has 5"):
        assert not len(counting(5, 3).windows("step", 4, horizon=2))


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: counting(4).split_steps([3, 1]), "give fractions"),
        (lambda: mds.MultiDataSet([1, 2]).split_steps([0.5, 0.5]), r"series\(\)"),
        (
            lambda: (
                counting(4).replace(features={"y": counting(3).features[0]}).split_steps([0.5, 0.5])
            ),
            "row 0 has 4 steps, but 3 in 'y'",
        ),
        (lambda: counting(4).windows({"step": 2}, 2), "fields"),
        (
            lambda: counting(4).rename({"series": "step.next"}).windows("step", 1, horizon=1),
            "rename",
        ),
    ],
)
def test_what_cannot_be_cut_is_refused(call, problem):
    with pytest.raises(mds.SchemaError, match=problem):
        call()


def as_file(data):
    return io.BytesIO(saved(data))


VIEWS = {
    "plain": lambda data: data,
    "shuffled": lambda data: data.shuffle(0),
    "stacked": lambda data: data.stack(["step", "step"], "x"),
    "scaled": lambda data: mds.Normalizer.fit(data, "step")(data),
    "loaded": lambda data: data.load(),
    "loaded and changed": lambda data: (
        data.padded().shuffle(0).stack(["step"], "x").rename({"x": "y"})
    ),
    "loaded and replaced": lambda data: (
        data[::-1].copy()[1:].replace(attrs={"a": 1}).sort("series")
    ),
    "loaded and merged": lambda data: mds.merge([data[:9], data[9:]]),
    "loaded and pickled": lambda data: pickle.loads(pickle.dumps(data.load())),
    "saved": lambda data: mds.open(as_file(data)),
    "through Arrow": lambda data: mds.from_table(data.to_arrow()),
    "mapped": lambda data: data.map(lambda batch: dict(batch.fields), batch_size=7),
    "with what was mapped": lambda data: data.join(data.map(lambda b: {"n": np.ones(len(b))})),
    "loaded, with new metadata and no attrs": lambda data: data.load().replace(
        metadata=list(range(len(data))), attrs=None
    ),
    "loaded and renamed": lambda data: (
        data.rename({"series": "a"}).load().rename({"a": "b"}).rename({"b": "series"})
    ),
    "half loaded": lambda data: mds.open([data.select(slice(9)), data[9:]]),
    "merged": lambda data: mds.open([data.select(slice(9)), data.select(slice(9, None))]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("options", [{"stride": 2}, {"horizon": 1}], ids=str)
def test_windows_that_overlap_are_split_only_by_series(view, options):
    windows = view(counting(31, 31, 31, 31).windows("step", 3, **options))
    for split in (
        lambda: windows.split([0.8, 0.2]),
        lambda: windows.split([0.8, 0.2], stratify="series"),
        lambda: windows.split([0.8, 0.2], shuffle=False),
        lambda: windows.split([0.8, 0.2], stable_by=np.arange(len(windows))),
        lambda: windows.folds(3),
    ):
        with pytest.raises(mds.SchemaError, match=r"overlap.*split_steps.*group="):
            split()
    assert len(windows.split([0.5, 0.5], group="series")) == len(windows.folds(2, group="series"))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("options", [{"stride": 2}, {"horizon": 1}], ids=str)
def test_windows_that_overlap_are_not_cut_in_time(view, options):
    with pytest.raises(mds.SchemaError, match=r"overlap.*split_steps before windows"):
        view(counting(31, 31).windows("step", 4, **options)).split_steps([0.5, 0.5])
    assert len(view(counting(31, 31).windows("step", 4)).split_steps([0.5, 0.5])) == 2


def test_what_map_writes_of_windows_is_not_split_at_random(tmp_path):
    windows = counting(20, 20).windows("step", 4, stride=1)
    means = windows.map(lambda b: {"mean": b.features["step"].mean(1)}, out=tmp_path / "a.mds")
    for options in ({}, {"group": windows.column("series")}):
        with pytest.raises(mds.SchemaError, match=r"cannot be told.*'mds.windows': None"):
            means.split([0.5, 0.5], **options)
    means = means.replace(attrs={"mds.windows": None})
    assert list(map(len, means.split([0.5, 0.5], group=windows.column("series")))) == [17, 17]


def test_stored_windows_tell_their_series_by_metadata_too():
    data = counting(20, 20).replace(metadata=[{"who": "a"}, {"who": "b"}])
    windows = mds.load(as_file(data.windows("step", 4, stride=1)), fields="step")
    assert list(map(len, windows.split([0.5, 0.5], group="who"))) == [17, 17]


def test_windows_that_repeat_other_fields_are_joined():
    data = counting(20, 20)
    other = mds.MultiDataSet({"y": data.features["step"]}).windows("y", 4, stride=1)
    both = other.join(data.windows("step", 4, stride=1)).load()
    assert list(map(len, both.split([0.5, 0.5], group="series"))) == [17, 17]


def overwrite_in_place(batch):
    batch.features["series"][:] = np.arange(len(batch)) % 2
    return batch


OVERWRITES = {
    "replace": lambda w: w.replace(features={"series": np.arange(34)}),
    "update": lambda w: w.update(
        mds.from_table({"series": np.arange(34)}), on=(np.arange(34),) * 2
    ),
    "join": lambda w: mds.load(w, fields="step").join(mds.from_table({"series": np.arange(34)})),
    "merge": lambda w: mds.merge([w[:9], w[9:].replace(features={"series": np.arange(2, 27)})]),
    "map": lambda w: w.map(lambda b: {"series": np.arange(len(b)) % 2}),
    "map in place": lambda w: w.map(overwrite_in_place),
    "map of fewer rows": lambda w: w.map(lambda b: {"series": np.arange(8) % 2}),
    "map with the attrs": lambda w: w.map(
        lambda b: mds.MultiDataSet({"series": np.arange(8)}, attrs=b.attrs)
    ),
}


@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_a_column_that_was_overwritten_no_longer_tells_the_series(overwrite):
    windows = overwrite(counting(20, 20).windows("step", 4, stride=1).load())
    with pytest.raises(mds.SchemaError, match="cannot be told"):
        windows.split([0.5, 0.5], group="series")


@pytest.mark.parametrize(
    "change",
    [
        lambda w, out: w.rename({"series": "id"}),
        lambda w, out: w.map(lambda b: {"id": b.features["series"]}, batch_size=5, out=out),
        lambda w, out: w.map(lambda b: b.shuffle(0).rename({"series": "id"})),
        lambda w, out: w.rename({"series": "id"}).map(lambda b: {"id": b.features["id"][::2]}),
        lambda w, out: w.map(lambda b: b[1:].rename({"series": "id"}), batch_size=11, out=out),
    ],
)
def test_a_column_that_was_carried_over_still_tells_the_series(change, tmp_path):
    windows = change(counting(20, 20).windows("step", 4, stride=1).load(), tmp_path / "a.mds")
    parts = windows.split([0.5, 0.5], group="id")
    assert sorted(set(part.column("id").tolist()) for part in parts) in ([{0}, {1}], [{1}, {0}])


@pytest.mark.parametrize("merge", [mds.open, mds.merge])
def test_windows_of_a_file_that_was_opened_twice_are_compared(tmp_path, merge):
    counting(20).save(tmp_path / "a.mds")
    both = merge([mds.open(tmp_path / "a.mds").windows("step", 4) for _ in range(2)])
    with pytest.raises(mds.SchemaError, match="overlap"):
        both.split([0.5, 0.5], shuffle=False)


def test_padded_codes_that_have_no_pad_value_are_cut():
    mask, codes = np.arange(4) < np.array([[4], [2]]), np.ones((2, 4), np.uint8)
    data = mds.MultiDataSet(mds.Field(codes, mask=mask, time_axis=1, classes=["a", "b"]))
    assert data.split_steps([0.5, 0.5])[1].features[0].tolist() == [[1, 1], [1, 0]]


@pytest.mark.parametrize("kept", [lambda w: w, lambda w: w.load(), as_file])
@pytest.mark.parametrize("merge", [mds.open, mds.merge])
def test_two_kinds_of_windows_of_one_series_are_compared(merge, kept):
    data = counting(60, 60)
    alike = merge([kept(data[:1].windows("step", 4)), kept(data[1:].windows("step", 4))])
    assert list(map(len, alike.split([0.8, 0.2]))) == [24, 6]
    both = merge([kept(data.windows("step", 4)), kept(data.windows("step", 4, stride=5))])
    with pytest.raises(mds.SchemaError, match="overlap"):
        both.split([0.8, 0.2])
    assert list(map(len, both.split([0.5, 0.5], group="series"))) == [27, 27]


def test_windows_that_share_no_step_are_split_freely():
    overlapping = counting(40).windows("step", 4, stride=2)
    for windows in (
        counting(40).windows("step", 3, stride=4, horizon=1),
        overlapping.select(slice(0, None, 2)),
    ):
        assert list(map(len, windows.split([0.8, 0.2]))) == [8, 2]


def test_a_reading_that_lacks_one_channel_keeps_the_others(tmp_path):
    (tmp_path / "a.csv").write_text("t,a,b\n1,1,10\n2,,20\n3,3,nan\n4,4,40\n")
    series = mds.read_table(tmp_path / "a.csv", out=tmp_path / "a.mds").series(time="t")
    windows = series.windows(["a", "b"], 3, horizon=1).stack(["a", "b"], "x")
    (batch,) = mds.Feed(windows.stack(["a.next", "b.next"], "y"), 1)
    assert batch.features["x"].tolist() == [[[1, 10], [0, 20], [3, 0]]]
    assert batch.features_masks["x"].tolist() == [[[1, 1], [0, 1], [1, 0]]]
    assert batch.labels["y"].tolist() == [[[4, 40]]]


def test_windows_do_not_take_a_broken_recording_for_a_short_one():
    files = mds.MultiDataSet({"audio": [audio_file(), b"junk", audio_file()]})
    with pytest.raises(mds.CorruptFileError, match="row 1"):
        files.decode_audio("audio").windows("audio", 100)


@pytest.mark.parametrize("unit", ["m", "ns"])
def test_a_duration_is_no_count_of_steps(unit):
    duration = np.timedelta64(2, unit)
    with pytest.raises(mds.MdsError, match="gap must be an integer"):
        counting(9).split_steps([0.5, 0.5], gap=duration)
    with pytest.raises(mds.MdsError, match="horizon must be an integer"):
        counting(9).windows("step", 3, horizon=duration)


def test_a_vector_with_a_nan_is_padding_throughout():
    table = mds.MultiDataSet({"t": np.arange(2), "v": np.array([[1, 2], [np.nan, 3]])})
    field = table.series(time="t").fields["v"]
    assert field.values[0].tolist() == [[1, 2], [0, 0]]
    assert field.mask[0].tolist() == [True, False]


def test_two_readings_of_one_time_can_be_mended_as_the_error_says():
    table = mds.from_table({"t": [1, 1, 2], "x": [1, 2, 3]})
    with pytest.raises(mds.SchemaError, match=r"rows 0 and 1.*every field.*select"):
        table.unique().series(time="t")
    assert len(table.select([0, 2]).series(time="t")) == 1


def test_windows_of_a_table_point_to_series():
    with pytest.raises(mds.SchemaError, match=r"series\(\)"):
        mds.from_table({"x": [1, 2, 3]}).windows("x", 2)


def test_a_horizon_is_scaled_with_its_field_and_predictions_are_reverted():
    table = mds.from_table({"t": np.arange(40), "a": 100.0 + np.arange(40), "b": np.arange(40.0)})
    scale = mds.Normalizer.fit(series := table.series(time="t"), ["a", "b"])
    plain, scaled = (each.windows(["a", "b"], 3, horizon=2) for each in (series, scale(series)))
    assert scale(plain) == scaled
    assert scale.revert(scaled).equals(plain, atol=1e-9)
    predicted = scale.revert(mds.MultiDataSet({"a": scaled.labels["a.next"][:, 0]}))
    assert np.allclose(predicted.features["a"], plain.labels["a.next"][:, 0])
    for call, fields in ((scale, ["a", "a.next", "b.next"]), (scale.revert, "t")):
        with pytest.raises(mds.SchemaError, match="lacks the field"):
            call(mds.open(plain, fields=fields))


def test_the_pickle_of_a_series_with_nans_names_no_module():
    series = mds.open(mds.MultiDataSet({"t": [0, 1], "v": [1.0, np.nan]})).series(time="t")
    assert b"mds." not in (pickled := pickle.dumps(series))
    assert pickle.loads(pickled) == series
