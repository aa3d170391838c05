"""Packing in strips, the column that is kept, and the size of saved rows."""

import pickle

import numpy as np
import pytest

import mds


def documents(count=3000, longest=60):
    random = np.random.RandomState(0)
    rows = [np.full(n, row, np.uint16) for row, n in enumerate(random.randint(0, longest, count))]
    names = [f"doc {row}" if row % 7 else None for row in range(count)]
    table = {"tokens": mds.Ragged.from_rows(rows), "number": np.arange(count), "name": names}
    table |= {
        "kind": ["ab"[row % 2] for row in range(count)],
        "id": [f"#{n}" for n in range(count)],
    }
    return mds.from_table(table, labels="kind", classes="kind", metadata="id")


DATA = documents()


def members(packed):
    """For each row, the documents in it."""
    starts = (packed.features["position_ids"] == 0) & packed.features_masks["tokens"]
    return [row[own].tolist() for row, own in zip(packed.features["tokens"], starts, strict=True)]


def test_strips_keep_documents_near_and_cost_few_rows():
    whole, near = (DATA.packed("tokens", 64, strip_steps=steps) for steps in (None, 10_000))
    spans = [max(map(np.ptp, members(each))) for each in (near, whole)]
    assert spans[0] < 500 < 2500 < spans[1]
    assert sorted(sum(members(near), [])) == sorted(sum(members(whole), []))  # noqa: RUF017
    assert len(whole) <= len(near) < 1.02 * len(whole)
    assert DATA.packed("tokens", 64) == whole


@pytest.mark.parametrize("column", ["number", "name", "kind", "id"])
@pytest.mark.parametrize("overlong", ["split", "truncate"])
def test_keep_names_the_documents_in_each_row(path, column, overlong):
    DATA.save(path, sync=False)
    options = {"overlong": overlong, "strip_steps": 9000}
    lazy = mds.open(path).packed("tokens", 50, keep=column, **options)
    packed, expected = lazy.load(), DATA.column(column)
    assert packed == DATA.packed("tokens", 50, keep=column, **options)
    assert packed.replace(**{f"{packed.schema[column].role}s": {column: None}}) == DATA.packed(
        "tokens", 50, **options
    )
    found = packed.padded().column(column).tolist()
    for values, rows in zip(found, members(packed), strict=True):
        assert values[: len(rows)] == expected[rows].tolist()
    assert pickle.loads(pickle.dumps(lazy))[[9, 2]] == packed[[9, 2]]
    assert lazy.fields[column].values.lengths.tolist() == list(map(len, members(packed)))


@pytest.mark.parametrize(
    ("column", "problem"), [("tokens", "have 'tokens' already"), ("ids", "neither a field")]
)
def test_what_cannot_be_kept_is_refused(column, problem):
    with pytest.raises(mds.SchemaError, match=f"keep: .*{problem}"):
        DATA.packed("tokens", 64, keep=column)


@pytest.mark.parametrize("way", ["save", "writer", "commit", "merge"])
def test_saved_rows_take_six_bytes_a_token_and_read_as_int64(tmp_path, way):
    packed, path = documents(longest=600).packed("tokens", 2048), tmp_path / "packed"
    if way == "writer":
        with mds.Writer(path) as writer:
            writer.append(packed[:100])
            writer.append(packed[100:])
    else:
        save = {"save": packed.save, "commit": packed.commit}.get(way)
        save(path) if save else mds.merge([packed[:9], packed[9:]], out=path)
    size = sum(each.stat().st_size for each in [path, *path.rglob("*.mds")] if each.is_file())
    assert size < 6.05 * len(packed) * 2048
    assert mds.load(path) == packed
    assert mds.open(path)[[7, 3]] == packed[[7, 3]]


@pytest.mark.parametrize("value", [127, 128, -128, -129, 1 << 15, 1 << 31, -(1 << 63)])
def test_fields_of_those_names_keep_any_value(tmp_path, value):
    field = mds.Field(np.array([[0, value]], np.int64), time_axis=1)
    data = mds.MultiDataSet({"position_ids": field, "segment_ids": field})
    data.save(tmp_path / "set.mds", sync=False)
    assert mds.load(tmp_path / "set.mds") == data


@pytest.mark.parametrize("name", ["labels", "loss_mask", "assistant_masks", "completion_mask"])
def test_what_says_which_tokens_to_learn_is_packed_with_them(name):
    data = mds.from_table({"input_ids": [[5, 6], [7]], name: [[0, 1], [1]], "other": [[1, 1], [1]]})
    assert data.packed("input_ids", 4) == data.packed(["input_ids", name], 4)
    assert name not in mds.open(data, fields="input_ids").packed("input_ids", 4).schema


def test_labels_that_are_not_one_for_each_token_name_the_way_to_drop_them():
    ds = mds.from_table({"input_ids": [[1, 2, 3], [4]], "labels": [[1], [2, 3]]})
    with pytest.raises(mds.SchemaError, match="packed with the tokens") as caught:
        ds.packed("input_ids", 5)
    assert len(eval(str(caught.value).rpartition("pack ")[2]).packed("input_ids", 5)) == 1
