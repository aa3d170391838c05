"""Every path, fast or plain, against a list of examples."""

import pickle
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mds
from tests.support import model
from tests.support.damage import forge
from tests.support.strategies import chosen, compressions, datasets, indices, shards

pytestmark = [
    pytest.mark.usefixtures("tiny_blocks"),
    pytest.mark.filterwarnings("ignore:invalid value encountered in cast"),
]


def folder():
    return tempfile.TemporaryDirectory()


def assert_reads_like(lazy, dataset, data):
    rows = model.examples(dataset)
    assert (len(lazy), lazy.nbytes) == (len(dataset), dataset.nbytes)
    for _ in range(3):
        index = data.draw(indices(len(rows)))
        model.assert_holds(lazy[index], chosen(rows, index))
        assert lazy[index] == lazy.select(index).load() == dataset[index]
        assert lazy.select(index).padded() == dataset[index].padded()
    model.assert_holds(lazy.load(), rows)
    assert mds.diff(lazy, dataset) == []
    assert lazy.fingerprint() == dataset.fingerprint()


@given(datasets(), st.data())
def test_indexing(dataset, data):
    index = data.draw(indices(len(dataset)))
    model.assert_holds(dataset[index], chosen(model.examples(dataset), index))


@given(datasets())
def test_examples_merge_back(dataset):
    if len(dataset):
        assert mds.merge(dataset.as_list()) == dataset
    assert dataset.copy() == dataset == pickle.loads(pickle.dumps(dataset))


@given(datasets(), st.integers(0, 2**32 - 1))
def test_shuffle(dataset, seed):
    order = np.random.RandomState([seed, 0]).permutation(len(dataset)).tolist()
    model.assert_holds(dataset.shuffle(seed), chosen(model.examples(dataset), order))


@given(datasets())
def test_padding_keeps_every_item_and_marks_the_rest(dataset):
    def unpadded(values, mask, depth):
        if not depth:
            return values
        # A sequence with no items looks like padding, so compare only those that have some.
        return [unpadded(v, m, depth - 1) for v, m in zip(values, mask, strict=True) if m.any()]

    def without_empty(row, depth):
        return row if depth == 1 else [each for each in row if each]

    padded = dataset.replace(features_masks=None, labels_masks=None).padded()
    for spec in (field for field in dataset.schema.fields if field.depth):
        field = padded.fields[spec.name]
        masks = dataset.padded().fields[spec.name].mask
        assert (field.time_axis, masks.dtype) == (1, spec.mask.dtype if spec.mask else bool)
        for number, row in enumerate(model.examples(dataset)):
            found = unpadded(field.values[number], field.mask[number], spec.depth)
            wanted = without_empty(row[spec.name][0], spec.depth)
            exact = lambda item, dtype=spec.dtype: model._exact(np.asarray(item, dtype))  # noqa: E731
            assert model._map(exact, found) == model._map(exact, wanted)
            weights = np.zeros(field.mask.shape[1])
            weights[: len(row[spec.name][1])] = row[spec.name][1]
            assert np.array_equal(masks[number].T, field.mask[number].T * weights)
        valid = field.mask.reshape(field.values.shape[: spec.depth + 1])
        assert (field.values[~valid] == spec.fill()).all()


@given(shards(promote=True))
def test_merge(sets):
    merged = mds.merge(sets, promote=True)
    model.assert_holds(merged, model.merged(sets))
    assert merged.replace() == merged  # The constructor's checks accept it.


@given(datasets(), compressions, st.data())
def test_round_trip(suffix, dataset, compression, data):
    with folder() as name:
        path = Path(name, f"set.{suffix}")
        dataset.save(path, compression=compression, sync=False)
        mds.verify(path)
        assert_reads_like(mds.open(path), dataset, data)
        assert pickle.loads(pickle.dumps(mds.open(path))) == dataset


@given(shards(least=2, promote=True), compressions, st.data())
def test_merge_of_files(suffix, sets, compression, data):
    with folder() as name:
        sources = []
        for number, dataset in enumerate(sets):
            kind = data.draw(st.sampled_from(["mds", "mds", "mds", "mds", "zarr", None]))
            sources.append(Path(name, f"{number}.{kind}") if kind else dataset)
            if kind:
                own = data.draw(st.sampled_from([compression, compression, None]))
                dataset.save(sources[-1], compression=own, sync=False)
        expected = mds.merge(sets, promote=True)
        assert_reads_like(mds.open(sources, promote=True), expected, data)
        out = Path(name, f"out.{suffix}")
        merged = mds.merge(sources, out=out, promote=True, compression=compression, sync=False)
        mds.verify(out)
        assert_reads_like(merged, expected, data)


@given(shards(least=3, most=5, promote=True), st.data())
def test_merge_of_merged_files(sets, data):
    with folder() as name:
        paths = [Path(name, f"{number}.mds") for number in range(len(sets))]
        for dataset, path in zip(sets, paths, strict=True):
            dataset.save(path, sync=False)
        mds.merge(paths[1:], out=Path(name, "rest.mds"), promote=True, sync=False)
        both = [paths[0], Path(name, "rest.mds")]
        merged = mds.merge(both, out=Path(name, "all.mds"), promote=True, sync=False)
        expected = mds.merge([sets[0], mds.merge(sets[1:], promote=True)], promote=True)
        assert_reads_like(merged, expected, data)


@given(shards(least=2, most=6), st.data())
def test_a_writer_gives_the_merge_of_its_batches(sets, data):
    with folder() as name:
        path = Path(name, "set.mds")
        # All is drawn first, since a draw may end the example and so leave the writer open.
        choices = st.tuples(st.sampled_from(["commit", "reopen", "go on"]), compressions)
        steps = [data.draw(choices) for _ in sets]
        writer = mds.Writer(path, data.draw(st.sampled_from("wa")), sync=False)
        for dataset, (step, compression) in zip(sets, steps, strict=True):
            writer.append(dataset)
            if step == "commit":
                writer.commit()
            elif step == "reopen":
                writer.close()
                writer = mds.Writer(path, "a", compression=compression, sync=False)
        writer.close()
        mds.verify(path)
        model.assert_holds(mds.load(path), model.merged(sets))
        assert_reads_like(mds.open(path), mds.load(path), data)


@given(shards(least=2), compressions)
def test_saved_bytes_do_not_depend_on_the_source(sets, compression):
    saved = partial(forge.saved, compression=compression)
    with folder() as name:
        in_parts = mds.merge(sets, out=Path(name, "parts.mds"), sync=False)
        backwards = mds.merge(sets)[::-1].copy()
        assert saved(mds.merge(sets)) == saved(in_parts) == saved(mds.open(sets))
        assert saved(in_parts) == saved(backwards[::-1])
