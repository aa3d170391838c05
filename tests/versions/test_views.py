"""Saved views."""

import io
import pickle
import shutil

import fsspec
import numpy as np
import pytest

import mds
from tests.support import flip, numbered, posix_only, speech
from tests.support.media import audio_file
from tests.support.shards import shard_paths


@pytest.fixture
def corpus(tmp_path):
    return speech(12).commit(tmp_path / "lab/corpus", sync=False)


def test_a_view_stays_the_same_set_whatever_is_committed_and_wherever_it_moves(corpus, tmp_path):
    test = corpus.split([0.5, 0.5])[1]
    test.save_view(tmp_path / "lab/views/test.view")
    expected = test.load()
    mds.append(tmp_path / "lab/corpus", speech(3)).shuffle(0).commit(tmp_path / "lab/corpus")
    mds.prune(tmp_path / "lab/corpus")
    test.close()
    view = mds.open(shutil.move(tmp_path / "lab", tmp_path / "moved") / "views/test.view")
    assert view == pickle.loads(pickle.dumps(view)) == expected
    assert view.version == test.version
    view.select([0]).save_view(tmp_path / "one.view")
    assert mds.open(tmp_path / "one.view") == expected[0]
    shards = shard_paths(tmp_path / "moved/corpus")
    with pytest.raises(mds.SourceChangedError, match="moved on to version 3"):
        view.commit(tmp_path / "moved/corpus")
    mds.open(tmp_path / "moved/corpus").shuffle(1).save_view(tmp_path / "new.view")
    view = mds.open(tmp_path / "new.view")
    assert view.commit(tmp_path / "moved/corpus") == view
    assert shard_paths(tmp_path / "moved/corpus") == shards


def test_a_view_of_a_tenth_of_many_rows_takes_kilobytes(tmp_path):
    lazy = numbered(100_000).commit(tmp_path / "corpus", sync=False)
    lazy.split([0.9, 0.1])[1].save_view(tmp_path / "test.view")
    assert (tmp_path / "test.view").stat().st_size < 25_000


def test_a_view_holds_no_key_and_no_absolute_path(tmp_path):
    url, options = f"memory://{tmp_path.name}", {"storage_options": {"secret": "hush-hush"}}
    lazy = speech().commit(f"{url}/corpus", **options)
    lazy.select([3]).save_view(f"{url}/views/a.view", **options)
    stored = fsspec.filesystem("memory").cat_file(f"{url}/views/a.view")
    assert b"../corpus/mds-shards-" in stored
    assert b"hush" not in stored
    assert tmp_path.name.encode() not in stored


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda lazy: lazy.windows("audio", 2), "computed by windows"),
        (lambda lazy: lazy.packed("tokens", 4), "computed by packed"),
        (lambda lazy: lazy.stack(["id"], "ids"), "field 'ids' is computed by stack"),
        (
            lambda lazy: mds.Normalizer.fit(lazy, "audio")(lazy),
            "'audio' is computed by a Normalizer",
        ),
        (lambda lazy: lazy.replace(labels={"n": np.arange(12)}), "field 'n' is in memory"),
        (lambda lazy: mds.open([lazy, speech(1)]), "is in memory, wholly or in part"),
    ],
)
def test_what_no_file_holds_is_refused_by_name(corpus, tmp_path, make, words):
    with pytest.raises(mds.SchemaError, match=f"{words}.*commit or save the set first"):
        make(corpus).save_view(target := tmp_path / "a.view")
    assert not target.exists()
    make(corpus).commit(tmp_path / "lab/corpus", sync=False).save_view(target)
    assert mds.open(target) == make(corpus)


def test_decoding_is_refused_by_name(tmp_path):
    lazy = mds.MultiDataSet({"audio": [audio_file()]}).commit(tmp_path / "corpus", sync=False)
    with pytest.raises(mds.SchemaError, match="decode_audio"):
        lazy.decode_audio("audio").save_view(tmp_path / "a.view")


def test_files_in_another_store_are_refused(corpus, tmp_path):
    speech().save(buffer := io.BytesIO())
    buffer.seek(0)
    remote = speech().commit(f"memory://{tmp_path.name}/corpus")
    for lazy, target in [
        (corpus, f"memory://{tmp_path.name}/a.view"),
        (remote, tmp_path / "a.view"),
        (remote, "memory://another-bucket/a.view"),
        (mds.open(buffer), tmp_path / "a.view"),
    ]:
        with pytest.raises(mds.SchemaError, match=r"no relative path.*same bucket"):
            lazy.save_view(target)


def test_a_view_of_a_folder_with_two_colons_is_saved_as_the_refusal_says(tmp_path):
    rows, folder = mds.MultiDataSet([1, 2]), f"memory://{tmp_path.name}/run::1"
    lazy = rows.commit(folder)
    with pytest.raises(mds.SchemaError, match="no '::'"):
        lazy.save_view(f"memory://{tmp_path.name}/a.view")
    lazy.save_view(f"{folder}/a.view")
    assert mds.load(f"{folder}/a.view") == rows


def test_a_view_does_not_replace_its_own_rows(tmp_path):
    speech().save(path := tmp_path / "a.mds")
    with pytest.raises(mds.SchemaError, match="holds its rows"):
        mds.open(path).select([1]).save_view(path)
    with pytest.raises(mds.SchemaError, match="a view is one file"):
        mds.open(path).save_view(tmp_path / "a.zarr")
    assert mds.open(path) == speech()


def test_a_view_of_a_file_that_has_changed_says_so(path, tmp_path):
    speech().save(path)
    mds.open(path).select([1]).save_view(view := tmp_path / "a.view")
    speech(13).save(path)
    for read in (mds.load, mds.verify):
        with pytest.raises(
            mds.SourceChangedError, match=rf"a\.view is a view of .*{path.name}, which has changed"
        ):
            read(view)
    speech().save(path)
    assert mds.load(view) == speech()[1]


def test_a_view_of_rows_that_were_pruned_says_so(corpus, tmp_path):
    corpus.select([1]).save_view(view := tmp_path / "a.view")
    corpus.select([2]).commit(tmp_path / "lab/corpus")
    mds.prune(tmp_path / "lab/corpus")
    with pytest.raises(mds.SourceChangedError, match="which was pruned"):
        mds.load(view)


def test_a_view_is_no_file_of_rows(corpus, tmp_path):
    corpus.save_view(view := tmp_path / "a.mds")
    uses = [lambda: mds.Writer(view, "a"), lambda: mds.open(io.BytesIO(view.read_bytes()))]
    for use in uses:
        with pytest.raises((mds.FormatError, mds.UnsupportedVersionError), match="it is a view"):
            use()
    with pytest.raises(mds.FormatError, match="it is a view"):
        mds.recover(view, tmp_path / "b.mds")


def test_no_damage_to_a_view_changes_its_rows(corpus, tmp_path):
    corpus.select([5, 1]).save_view(view := tmp_path / "a.view")
    for offset in range(0, view.stat().st_size, 13):
        flip(view, offset)
        try:
            assert mds.load(view) == speech()[[5, 1]]
        except (mds.CorruptFileError, mds.FormatError) as error:
            assert "a.view" in str(error)  # noqa: PT017
        flip(view, offset)


@posix_only("symbolic links")
def test_a_view_is_saved_and_read_through_a_link_to_its_folder(corpus, tmp_path):
    (tmp_path / "deep/down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "deep/down")
    corpus.save_view(tmp_path / "link/a.view")
    assert mds.open(tmp_path / "link/a.view") == mds.open(tmp_path / "deep/down/a.view") == speech()


@posix_only("links")
def test_a_link_to_a_view_opens_it_and_is_saved_through(corpus, tmp_path):
    corpus.save_view(tmp_path / "deep/down/a.view")
    (tmp_path / "link.view").symlink_to(tmp_path / "deep/down/a.view")
    assert mds.open(tmp_path / "link.view") == speech()
    corpus.select([1]).save_view(tmp_path / "link.view")
    assert mds.open(tmp_path / "deep/down/a.view") == speech()[1]
