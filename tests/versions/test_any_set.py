"""Whatever a lazy set is made of, its version and its view are that same set."""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mds
from mds.sources import flattening
from tests.support import operations, sampled, strategies
from tests.support.shards import shard_paths

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")


def _pick(draw, data):
    return draw(st.sampled_from(data.schema.fields))


def _in_its_role(field, what, value):
    return {f"{field.role}s{what}": {field.name: value}}


def drop_mask(draw, data, plain):
    return data.replace(**_in_its_role(_pick(draw, data), "_masks", None)), None


def new_mask(draw, data, plain):
    return data.replace(**_in_its_role(_pick(draw, data), "_masks", np.arange(len(data)) % 2)), None


def new_values(draw, data, plain):
    field = _pick(draw, data)
    return data.replace(**_in_its_role(field, "", plain.fields[field.name].values)), None


def copy_field(draw, data, plain):
    return data.replace(labels={"copy": data.fields[_pick(draw, data).name]}), None


def mask_from_field(draw, data, plain):
    weights = [f for f in data.schema.fields if f.column[1:] == ((), 0) and f.dtype.kind in "biu"]
    if not weights:
        return None
    mask = data.fields[draw(st.sampled_from(weights)).name].values
    return data.replace(**_in_its_role(_pick(draw, data), "_masks", mask)), None


def drop_metadata(draw, data, plain):
    return data.replace(metadata=None), None


def trim(draw, data, plain):
    return data.trim_classes(), None


def update(draw, data, plain):
    keyed = data.replace(labels={"row": np.arange(len(data))})
    other = mds.open(draw(st.sampled_from([data, plain])), fields=_pick(draw, data).name)
    other = other.replace(labels={"row": np.arange(len(data))[::-1]}).select(slice(None, None, 2))
    return keyed.update(other, on="row").replace(labels={"row": None}), None


REFERRED = [
    *(operations.select, operations.rename, operations.split_and_merge),
    *(drop_mask, copy_field, drop_metadata),
]
STEPS = [
    *REFERRED,
    *(operations.replace, operations.join, operations.conform, operations.windows),
    *(operations.normalize, new_mask, new_values, mask_from_field, trim, update),
]


def assert_reads_as(lazy, plain):
    assert mds.diff(lazy, plain) == []
    assert lazy.load() == plain
    rows = np.random.RandomState(0).randint(len(plain), size=9 * bool(len(plain))) if plain else []
    for _ in range(6):  # Enough for one reader of all files to take over.
        assert lazy[rows] == plain[rows]
    assert lazy.padded() == plain.padded()
    assert pickle.loads(pickle.dumps(lazy)) == plain


def is_fitted_by_append(corpus, new):
    """Whether a column has only nulls, or integers for floats. test_edits.py appends those."""

    def is_plain(data, name, dtype):
        return data.schema[name].column == (np.dtype(dtype), (), 0)

    def is_blank(data, name):
        mask = data.fields[name].mask
        return is_plain(data, name, float) and mask is not None and not mask.any()

    return any(
        is_blank(corpus, name)
        or is_blank(new, name)
        or (is_plain(corpus, name, float) and is_plain(new, name, np.int64))
        for name in set(corpus.schema) & set(new.schema)
    )


@pytest.mark.parametrize("first", sampled(STEPS, every=6), ids=lambda step: step.__name__)
@settings(max_examples=max(10, settings().max_examples // 6))  # It has a case for each step.
@given(sets=strategies.shards(least=2, promote=True), choices=st.data())
def test_commits_appends_and_a_prune_keep_every_version(first, sets, choices):
    draw, (*old, new) = choices.draw, sets
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(flattening, "_DEEP", draw(st.sampled_from([flattening._DEEP, 0, 2])))
        folder, versions = Path(name) / "corpus", []
        for each in old:
            data = mds.append(folder, each, promote=True, sync=False)
            versions.append(mds.merge([*versions[-1:], each], promote=True))
        for step in [first, *draw(st.lists(st.sampled_from(STEPS), max_size=3))]:
            if len(data) < 30 and (outcome := step(draw, data, data.copy())):
                data = outcome[0]
            if draw(st.booleans()):
                versions.append(data.copy())
                data = data.commit(folder, sync=False)
        versions.append(data.copy())
        data.commit(folder, sync=False)
        try:
            versions.append(mds.merge([versions[-1], new], promote=True))
        except mds.SchemaError:
            if not is_fitted_by_append(versions[-1], new):
                with pytest.raises(mds.SchemaError):
                    mds.append(folder, new, promote=True, sync=False)
        else:
            mds.append(folder, new, promote=True, sync=False)
        for keep in (len(versions), draw(st.integers(1, len(versions))), 1):
            mds.prune(folder, keep=keep)
            mds.verify(folder)
            for number, plain in list(enumerate(versions, 1))[-keep:]:
                assert_reads_as(mds.open(folder, version=number), plain)
        before = shard_paths(folder)
        mds.prune(folder)
        assert shard_paths(folder) == before


@given(sets=strategies.shards(promote=True), choices=st.data())
def test_a_view_of_any_files_is_the_same_set(sets, choices):
    draw = choices.draw
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(flattening, "_DEEP", draw(st.sampled_from([flattening._DEEP, 0, 2])))
        paths = [
            Path(name) / f"{n}{draw(st.sampled_from(['.mds', '.zarr', '']))}" for n in range(4)
        ]
        for each, path in zip(sets, paths, strict=False):
            each.save(path, sync=False) if path.suffix else each.commit(path, sync=False)
        data = mds.open(paths[: len(sets)], promote=True)
        # What is dropped and then merged in again is computed, so one step may drop.
        steps = draw(st.lists(st.sampled_from([*REFERRED[:2], copy_field]), max_size=3))
        for step in [*steps, draw(st.sampled_from([drop_mask, drop_metadata]))]:
            data = step(draw, data, data.copy())[0]
        data.save_view(view := Path(name) / "views" / "a.view", sync=False)
        assert_reads_as(mds.open(view), data.copy())
        assert mds.open(view).version == data.version
        mds.verify(view)
