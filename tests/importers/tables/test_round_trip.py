"""Any set comes back from Arrow and from Parquet as it went, or the export names the field."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from mds import Field, MultiDataSet, Ragged
from tests.support import model, speech
from tests.support.strategies import compressions, datasets, shards


def through_parquet(dataset, **options):
    mds.write_parquet(dataset, file := io.BytesIO(), **options)
    return mds.read_table(io.BytesIO(file.getvalue()))


def is_null_mask(field):
    mask = field.mask
    return isinstance(mask, np.ndarray) and mask.dtype == bool and mask.shape[1:] in ((), (1,))


def with_hidden_values_gone(dataset):
    """What the model expects: under a null, a dense row is padding and a ragged one empty."""
    rows = model.examples(dataset)
    for name, field in dataset.fields.items():
        for row, is_valid in zip(
            rows, field.mask.ravel() if is_null_mask(field) else (), strict=False
        ):
            values, weights = row[name]
            if not is_valid and isinstance(values, list):
                row[name] = [], weights[:0]
            elif not is_valid:
                row[name] = (
                    np.full(values.shape, dataset.schema[name].fill(), values.dtype),
                    weights,
                )
    return rows


def cannot_travel(dataset, in_parquet):
    for spec, field in zip(dataset.schema.fields, dataset.fields.values(), strict=True):
        if in_parquet and 0 in (*spec.shape, *(spec.mask.shape if spec.mask else ())):
            return True
        if spec.classes:
            codes = field.values
            while isinstance(codes, Ragged):
                codes = codes.values
            is_ambiguous = spec.pad_value is not None or (
                is_null_mask(field) and codes is field.values
            )
            if is_ambiguous and (codes == -1).any():
                return True
    return False


def check_comes_back(dataset, travel, in_parquet):
    try:
        back = travel(dataset)
    except mds.SchemaError as error:
        if not (cannot_travel(dataset, in_parquet) and "field '" in str(error)):
            raise
        return
    assert back.schema == dataset.schema
    model.assert_holds(back, model_rows := with_hidden_values_gone(dataset))
    if model.comparable(model_rows) == model.comparable(model.examples(dataset)):
        assert mds.diff(back, dataset) == []


def without_odd_nans(dataset):
    """Widening to float32 does not keep the payload of a signalling NaN, and `==` ignores it."""
    for field in (dataset := dataset.copy()).fields.values():
        items = field.values
        while isinstance(items, Ragged):
            items = items.values
        if items.dtype.kind == "V":
            items[np.isnan(items.astype(np.float32))] = np.nan
    return dataset


@pytest.mark.filterwarnings("ignore:invalid value encountered")
class TestAnySet:
    @given(datasets().map(without_odd_nans), st.booleans())
    def test_through_arrow(self, dataset, as_stream):
        def travel(dataset):
            dataset.to_arrow().validate(full=True)
            return mds.from_table(dataset if as_stream else dataset.to_arrow())

        check_comes_back(dataset, travel, in_parquet=False)

    @given(datasets().map(without_odd_nans), compressions)
    def test_through_parquet(self, dataset, compression):
        check_comes_back(dataset, lambda ds: through_parquet(ds, compression=compression), True)

    @given(shards(least=2), st.sampled_from(["set.mds", "set.zarr"]))
    def test_streaming_row_by_row_gives_the_same(self, tmp_path_factory, sets, name):
        dataset = mds.merge(sets)
        if not cannot_travel(dataset, in_parquet=False):
            table, out = dataset.to_arrow(), tmp_path_factory.mktemp("rows") / name
            by_row = pa.RecordBatchReader.from_batches(table.schema, table.to_batches(1))
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("mds.importers.tables.api.BATCH_BYTES", 1)
                streamed = mds.from_table(by_row, out=out, sync=False)
            assert mds.diff(streamed, mds.from_table(table)) == []


def test_what_each_kind_of_field_becomes():
    data = MultiDataSet(
        {
            "image": Field(np.ones((2, 1, 2), np.uint8), mask=[True, False]),
            "tokens": Field(Ragged([5, 6, 7], [0, 2, 3]), mask=Ragged([0, 1, 1], [0, 2, 3])),
            "fixed": ["a\0b", "c"],
        },
        {"kind": Field([1, -1], classes=["cat", "dog"])},
    )
    table = data.to_arrow()
    assert table.to_pydict() == {
        "image": [[[1, 1]], None],
        "tokens": [[5, 6], [7]],
        "tokens.mask": [[0, 1], [1]],
        "fixed": ["a\0b", "c"],
        "kind": ["dog", None],
    }
    assert table["image"].type == pa.list_(pa.list_(pa.uint8(), 2), 1)
    assert table["tokens"].type == pa.large_list(pa.int64())


@pytest.mark.parametrize(
    "dtype", ["M8[D]", "M8[Y]", "M8[h]", "M8[s]", "M8[10ms]", "m8[D]", "m8[us]"]
)
def test_times_of_any_unit_with_gaps(dtype):
    times = np.array([[3, "NaT"], [-2, 5]], object).astype(dtype)
    data = MultiDataSet({"pair": times, "one": times[:, 1]})
    assert through_parquet(data) == mds.from_table(data) == data


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (Field([0, -100], classes=["a"]), "-100 names no class.*pad_value"),
        (Field([0, -1], classes=["a"], mask=[True, True]), "valid row has no class"),
        (Field([0, 1], classes=["1", 1]), "same name as text"),
        (np.array([1, 2], "m8[Y]"), r"no timedelta64\[Y\]"),
        (np.array([1, 2], "M8[ps]"), "cannot hold"),
        (np.array([1, 2**40], "M8[D]"), "cannot hold"),
        (np.zeros((2, 0)), "Parquet cannot hold"),
    ],
)
def test_what_cannot_travel_is_named_and_leaves_the_old_file(tmp_path, field, words):
    mds.write_parquet(speech(), path := tmp_path / "a.parquet")
    with pytest.raises(mds.SchemaError, match=words) as caught:
        mds.write_parquet(MultiDataSet({"odd": field}), path)
    assert "field 'odd'" in str(caught.value)
    assert (mds.read_table(path), list(tmp_path.iterdir())) == (speech(), [path])


def test_a_name_that_a_mask_needs_is_refused():
    with pytest.raises(mds.SchemaError, match=r"'x\.mask' is taken"):
        MultiDataSet({"x": Field([1], mask=[0.5]), "x.mask": [2]}).to_arrow()


def edited(table, name, array):
    return table.set_column(table.schema.get_field_index(name), name, array)


def test_the_schema_applies_only_where_the_type_still_matches():
    table = (data := speech(3)).to_arrow()
    back = mds.from_table(edited(table, "speaker", pa.array([0.5, 1.5, 2.5])))
    assert (back.features["speaker"].tolist(), back.fields["speaker"].classes) == (
        [0.5, 1.5, 2.5],
        None,
    )
    assert back.schema["audio"] == data.schema["audio"]
    back = mds.from_table(edited(table, "speaker", pc.dictionary_encode(["dee", "cy", None])))
    assert back.fields["speaker"].classes == ("ann", "bo", "cy", "dee")
    assert back.labels["speaker"].tolist() == [3, 2, -1]
    back = mds.from_table(edited(table, "id", pa.array([1, None, 3])).drop_columns("audio.mask"))
    assert (back.labels_masks["id"].tolist(), back.features_masks["audio"]) == ([1, 0, 1], None)


def test_an_edit_that_outgrows_a_fixed_width_is_not_cut():
    table = edited(
        MultiDataSet({"x": ["a"]}).to_arrow(), "x", pa.array(["longer"], pa.large_string())
    )
    assert mds.from_table(table).features["x"].tolist() == ["longer"]


def test_fields_bring_their_masks_and_the_metadata(tmp_path):
    speech().save(tmp_path / "a.mds")
    mds.write_parquet(mds.open(tmp_path / "a.mds"), tmp_path / "a.parquet")
    assert mds.read_table(tmp_path, fields="audio") == mds.load(tmp_path, fields="audio")


def test_a_stream_is_lazy_and_starts_afresh(tmp_path):
    (data := speech().replace(metadata=None)).save(path := tmp_path / "a.mds")
    lazy = mds.open(path)
    assert pa.table(lazy) == pa.table(lazy) == data.to_arrow()
    lazy.close()
    path.unlink()
    stream = pa.RecordBatchReader.from_stream(lazy)
    with pytest.raises(pa.ArrowException, match="replaced or removed"):
        stream.read_next_batch()


def test_exports_that_are_joined_in_arrow_are_masked_as_in_a_merge():
    masks = {"dense": np.array([0, 2], np.uint8), "rows": Ragged([0.5], [0, 0, 1])}
    plain = MultiDataSet({"dense": [1, 2], "rows": Ragged([3], [0, 0, 1])})
    sets = [plain.replace(features_masks=masks), plain]
    table = pa.concat_tables([each.to_arrow() for each in sets], promote_options="default")
    assert mds.diff(mds.from_table(table), mds.merge(sets)) == []


@pytest.mark.parametrize(
    ("items", "columns"),
    [
        ([{"id": "a", "n": 1, "tags": []}, {"id": "b", "tags": ["t"]}], ["id", "n", "tags"]),
        ([{"id": "a"}, {"id": None}], ["id", "mds.metadata"]),
        ([{"id": "a"}, None], ["id", "mds.metadata"]),
        ([{"id": "a", "x": 1}, {}], ["id", "mds.metadata"]),
        ([{"id": 1, "n": 1, "deep": {"a": 1}}, {"id": 2, "n": 1.0}], ["id", "mds.metadata"]),
        ([{}, {}], ["mds.metadata"]),
        (["a", "b"], ["mds.metadata"]),
    ],
)
def test_the_keys_of_the_metadata_are_columns(items, columns):
    data = MultiDataSet({"x": [1, 2]}, metadata=items)
    mds.write_parquet(data, file := io.BytesIO())
    assert data.to_arrow().column_names == ["x", *columns]
    assert mds.from_table(data.to_arrow()) == mds.read_table(io.BytesIO(file.getvalue())) == data


def test_a_column_of_the_metadata_may_be_edited_or_made_a_field():
    table = speech(2).to_arrow()
    back = mds.from_table(edited(table, "utt", [["new", None]]))
    assert list(back.metadata) == [{"utt": "new"}, {}]
    assert mds.from_table(table, labels="utt").labels["utt"].tolist() == ["u0", "u1"]
    frame = speech(2).to_pandas()[["utt"]]
    assert list(mds.from_table(frame, metadata="utt").metadata) == list(speech(2).metadata)
